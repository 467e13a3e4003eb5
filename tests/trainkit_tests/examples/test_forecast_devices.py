"""The forecaster on other devices, and with its training steps replayed as graphs."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import forecast

SERIES = 50 + np.arange(30) % 4 + np.random.default_rng(0).normal(size=(5, 30))
DATA = forecast.entries(SERIES)
BRIEF = {"epochs": 2, "num_batches_per_epoch": 3, "progress": None}

needs_compile = pytest.mark.skipif(not hasattr(torch.nn.Module, "compile"), reason="old torch")
# Compiling imports parts of torch that warn of each other.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def trained(**options):
    """Return the losses and the predictor."""
    estimator = forecast.MLPEstimator(2, 4, **BRIEF, **options)
    predictor = estimator.train(forecast.entries(SERIES[:, :-2]), DATA)
    history = estimator.trainer.history
    return [[epoch["train_loss"], epoch["validation_loss"]] for epoch in history], predictor


@pytest.mark.parametrize("device", ["meta", "cpu"])  # meta hides a tensor made from a list.
def test_a_training_step_copies_nothing_from_or_to_the_host(device):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            items, _ = tree_flatten([args, result])
            # torch wraps a Python number in a tensor with no dimensions, and does not copy it.
            vectors = [item for item in items if isinstance(item, torch.Tensor) and item.ndim]
            devices.update(vector.device.type for vector in vectors)
            names.add(operation.overloadpacket.__name__)
            return result

    net, devices, names = forecast.Ensemble(6, 2, 4).to(device), set(), set()
    batch = [torch.ones(3, length).double().to(device) for length in (18, 18, 18, 2, 2, 2, 2)]
    with Watching():
        net(*batch)
    assert devices == {device}
    assert not names & {"lift_fresh", "_local_scalar_dense"}  # From Python's numbers, and to them.


@needs_compile
def test_only_cuda_uses_graphs():
    devices = [None, *map(torch.device, ["cpu", "mps", "cuda", "cuda:1"])]
    assert list(map(forecast.uses_graphs, devices)) == [False, False, False, True, True]


@needs_compile
def test_graphs_that_reuse_their_outputs_train_alike_and_prediction_needs_none(
    monkeypatch, tmp_path
):
    def reusing(graph, example_inputs):
        """Like CUDA graphs, let each call overwrite what the last one returned."""

        def replay(*inputs):
            for output in returned:
                output.data.fill_(np.nan)
            returned[:] = graph(*inputs)
            return tuple(returned)

        graphs.append(graph)
        return replay

    def compile_for_the_cpu(net, backend, **options):
        assert backend == "cudagraphs"
        torch_compile(net, backend=reusing, fullgraph=True, **options)

    eager_losses, eager = trained()
    graphs, returned, torch_compile = [], [], torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", compile_for_the_cpu)
    monkeypatch.setattr(forecast, "uses_graphs", lambda device: True)
    losses, predictor = trained()
    np.testing.assert_allclose(losses, eager_losses, rtol=1e-3)

    predictor.save(tmp_path / "model.pt")
    loaded = forecast.MLPEstimator(2, 4).load_predictor(tmp_path / "model.pt")
    for one, data in (predictor, DATA), (loaded, DATA[:2]):
        np.testing.assert_allclose(list(one.predict(data)), list(eager.predict(data)), rtol=1e-3)
    assert len(graphs) == 2  # One for training, and one for validation.


@pytest.mark.gpu
@pytest.mark.filterwarnings("default")
def test_on_cuda_it_trains_as_on_the_cpu_and_its_file_opens_there(tmp_path):
    cpu_losses, _ = trained()
    for _ in range(2):  # A backtest trains several networks in one process.
        losses, predictor = trained(device="cuda")
        np.testing.assert_allclose(losses, cpu_losses, rtol=0.02)
    predictor.save(tmp_path / "model.pt")
    on_cpu = forecast.MLPEstimator(2, 4).load_predictor(tmp_path / "model.pt")
    np.testing.assert_allclose(list(on_cpu.predict(DATA)), list(predictor.predict(DATA)), rtol=1e-3)
