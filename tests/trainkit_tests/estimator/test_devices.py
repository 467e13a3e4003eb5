"""Every path that is not the CPU's, on torch's lazy device."""

import dataclasses
import types
import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from trainkit_estimator import Checkpoint, Trainer

from .models import (
    Hooks,
    Logger,
    RegressionEstimator,
    batches,
    interrupt_at,
    language_model,
    new_net,
    plain_sgd,
    quiet,
    results,
    scaling_on_lazy,
    table,
    texts,
    token_loss,
    unlabelled,
)


def run_queued(state=None):
    torch._lazy.mark_step()


def on_cpu(net):
    return {name: value.cpu() for name, value in net.state_dict().items()}


@pytest.mark.parametrize("background", [False, True])
def test_a_run_with_weights_and_metrics_resumes_and_matches_the_cpus(background, lazy, path):
    def run(device, *callbacks, **options):
        net, logger = language_model(), metrics.MetricLogger()
        data = [texts(lengths) for lengths in ([0, 0], [1, 2], [9, 3], [4, 4], [2, 0])]
        trainer = quiet(
            device=device,
            compute_loss=token_loss,
            optimizer=plain_sgd,
            accumulate_batches=2,
            clip_gradient=1,
            logger=logger,
            callbacks=[Hooks(run_queued), *callbacks],
            **options,
        )
        with scaling_on_lazy():
            trainer.fit(net, data, data)
        return on_cpu(net), trainer.history, logger.as_dict(), trainer.evaluate(net, data)

    metrics = pytest.importorskip("trainkit_metrics")
    options = {"checkpoint_path": path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        run(lazy, interrupt_at(8), checkpoint_in_background=background, **options)
    torch.testing.assert_close(run(lazy, **options), run("cpu"), rtol=1e-4, atol=1e-5)


def test_a_loop_of_ones_own_resumes(lazy, path):
    def run(path, epochs):
        net = new_net().to(lazy)
        optimizer = torch.optim.Adam(net.parameters())
        checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer}, seed=0)
        for _ in checkpoint.epochs(epochs):
            for x, y in checkpoint.batches([[v.to(lazy) for v in b.values()] for b in batches()]):
                optimizer.zero_grad()
                net(x, y).mean().backward()
                optimizer.step()
                run_queued()
        return on_cpu(net)

    run(path, 1)
    torch.testing.assert_close(run(path, 2), run(None, 2))


def test_an_estimator_trains_there_and_its_predictor_loads_on_the_cpu(lazy, path):
    trainer = quiet(device=lazy, callbacks=[Hooks(run_queued)])
    predictor, entries = RegressionEstimator(trainer).train(table(), table()), unlabelled(table())
    predictor.save(path)
    loaded = RegressionEstimator().load_predictor(path)
    np.testing.assert_allclose(results(loaded, entries), results(predictor, entries), atol=1e-5)


def test_a_bad_weight_is_refused(lazy):
    def compute_loss(net, batch):
        return {"loss": net(**batch), "weight": -batch["y"].abs().sum()}

    with pytest.raises(ValueError, match=r"from 0 up, got -.* at batch 1"):
        quiet(device=lazy, compute_loss=compute_loss).evaluate(new_net(), batches())


@dataclasses.dataclass(frozen=True)
class Frozen:
    name: str
    x: torch.Tensor


def encoding(x):
    return pytest.importorskip("transformers").BatchEncoding({"x": x})


CONTAINERS = {
    "OrderedDict": lambda x: OrderedDict(x=x),
    "defaultdict": lambda x: defaultdict(list, x=x),
    "UserDict": lambda x: UserDict(x=x),
    "BatchEncoding": encoding,
    "named tuple": lambda x: namedtuple("Named", "name x")("a", x),
    "dataclass": lambda x: Frozen("a", x),
    "namespace": lambda x: types.SimpleNamespace(x=x),
}


def x_of(container):
    return container.x if hasattr(container, "x") else container["x"]


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("rule", ["by names", "compute_loss"])
def test_a_container_is_moved_and_counted_and_the_users_stays_as_it_was(name, rule, lazy):
    class Net(nn.Linear):
        def forward(self, inputs):
            seen.append(inputs)
            return super().forward(x_of(inputs)).mean()

    seen, container = [], CONTAINERS[name](torch.ones(3, 2))
    compute_loss = Net.__call__ if rule == "compute_loss" else None
    trainer = quiet(epochs=1, device=lazy, compute_loss=compute_loss, logger=Logger())
    trainer.fit(Net(2, 1), [container if compute_loss else {"inputs": container}])
    assert (type(seen[0]), trainer.logger[0][0]) == (type(container), 3)
    assert x_of(container).is_cpu


def test_what_can_move_itself_does(lazy):
    def compute_loss(net, batch):
        seen.extend([batch[0].data.device.type, batch[0].batch_sizes.device.type])
        return net.weight.sum()

    seen, packed = [], nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    quiet(device=lazy, compute_loss=compute_loss).evaluate(nn.Linear(1, 1), [(packed,)])
    assert seen == ["lazy", "cpu"]


def test_an_updates_batches_go_to_the_device_one_at_a_time(lazy):
    class Batch:
        def to(self, device):
            moved.add(result := Batch())
            return result

    def compute_loss(net, batch):
        counts.append(len(moved))
        return net.weight.sum()

    moved, counts = weakref.WeakSet(), []
    options = {"compute_loss": compute_loss, "optimizer": plain_sgd, "accumulate_batches": 16}
    quiet(epochs=1, device=lazy, **options).fit(nn.Linear(1, 1), [Batch()] * 16)
    assert counts == [1] * 16


def test_the_workers_load_a_whole_update_ahead(monkeypatch):
    def start(loader, real=DataLoader._get_iterator):
        depths.append(loader.prefetch_factor * loader.num_workers)
        return real(loader)

    depths, loader = [], DataLoader(batches(), None, num_workers=1)
    monkeypatch.setattr(DataLoader, "_get_iterator", start)
    for accumulate in 1, 8:
        quiet(epochs=1, accumulate_batches=accumulate).fit(new_net(), loader)
    assert (depths, loader.prefetch_factor) == ([2, 8], 2)


def test_the_best_weights_are_kept_on_the_cpu(lazy, monkeypatch):
    def load(weights):
        devices.update(weight.device.type for weight in weights.values())

    devices, net = set(), new_net()
    monkeypatch.setattr(net, "load_state_dict", load)
    quiet(device=lazy, optimizer=plain_sgd).fit(net, batches(), batches())
    assert devices == {"cpu"}


def test_with_no_device_a_network_stays_where_it_is(lazy):
    trainer, net = Trainer(1, optimizer=plain_sgd, progress=None), new_net().to(lazy)
    trainer.fit(net, batches())
    trainer.evaluate(net, batches())
    assert next(net.parameters()).device == lazy
    Trainer(1, device="cpu", progress=None).fit(net, batches())
    assert next(net.parameters()).is_cpu


def test_the_default_bar_waits_for_a_device_only_once_a_second(lazy, monkeypatch):
    def init(bar, real=tqdm.__init__, **options):
        real(bar, **options)
        intervals.append(bar.mininterval)

    intervals = []
    monkeypatch.setattr(tqdm, "__init__", init)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for device in "cpu", lazy:
        quiet(epochs=1, device=device, optimizer=plain_sgd, progress=tqdm).fit(new_net(), batches())
    assert intervals == [0.1, 1]


def test_float64_goes_to_mps_as_float32(monkeypatch):
    def to(tensor, device):
        raise LookupError(tensor.dtype, device.type)

    monkeypatch.setattr(nn.Module, "to", lambda net, device: net)
    monkeypatch.setattr(torch.Tensor, "to", to)
    with pytest.raises(LookupError, match=r"float32, 'mps'"):
        quiet(device="mps").evaluate(nn.Linear(1, 1), [torch.ones(1, 1, dtype=torch.float64)])


def test_accumulated_gradients_leave_the_memory_that_a_cuda_graph_would_reuse(lazy):
    def note(gradient):
        firsts.append(weight.grad)

    net, firsts, later = new_net().to(lazy), [], []
    weight = net.layers[0].weight
    if not hasattr(weight, "register_post_accumulate_grad_hook"):
        pytest.skip("needs torch 2.1")
    weight.register_post_accumulate_grad_hook(note)
    hooks = [Hooks(lambda state: later.append(weight.grad))]
    options = {"optimizer": plain_sgd, "accumulate_batches": 2, "callbacks": hooks}
    with scaling_on_lazy():
        quiet(epochs=1, device=lazy, **options).fit(net, batches([4, 4]))
    assert later[0] is later[1] is not firsts[0]
