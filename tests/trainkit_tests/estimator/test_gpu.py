import numpy as np
import pytest
import torch

from .models import (
    Hooks,
    RegressionEstimator,
    batches,
    language_model,
    new_net,
    quiet,
    results,
    table,
    texts,
    token_loss,
    unlabelled,
)


def test_a_cpu_run_does_not_initialise_cuda(forks, tmp_path):
    (tmp_path / "script.py").write_text("""
import torch, trainkit_estimator as kit
torch.cuda._lazy_init = lambda: print("initialised")
torch.cuda.manual_seed_all = lambda seed: print("seeded")
net = torch.nn.Linear(2, 1)
# Not Adam, which itself asks for the current stream wherever there is a GPU.
trainer = kit.Trainer(1, seed=0, optimizer=lambda parameters: torch.optim.SGD(parameters, 1))
trainer.fit(net, [torch.ones(3, 2)], [torch.ones(3, 2)])
print(torch.cuda.is_initialized())
""")
    assert forks.run(tmp_path / "script.py") == "False\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")
def test_asking_for_absent_cuda_is_an_error():
    with pytest.raises(ValueError, match="CUDA is not available"):
        quiet(device="cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_does_not_wait_for_the_gpu():
    def guard(state):
        if state.step == 4:
            with pytest.raises(RuntimeError, match="synchroniz"):
                state.loss.item()
        torch.cuda.set_sync_debug_mode("error" if state.step < 4 else "default")

    data = [{name: value.cuda() for name, value in batch.items()} for batch in batches()]
    try:
        quiet(epochs=1, device="cuda", callbacks=[Hooks(guard)])(new_net(), None, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nor_does_one_with_a_weight_metrics_and_a_logger():
    def guard(state):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.step < 6 else "default")

    logger = pytest.importorskip("trainkit_metrics").MetricLogger()
    options = {"compute_loss": token_loss, "accumulate_batches": 2, "clip_gradient": 1}
    trainer = quiet(epochs=1, device="cuda", callbacks=[Hooks(guard)], logger=logger, **options)
    try:
        trainer.fit(language_model(), [texts([2, 9]).cuda()] * 6)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logger.train_accuracy.count == 66


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_a_predictor_trained_on_the_gpu_loads_on_the_cpu(dtype, tmp_path):
    trainer = quiet(epochs=20, learning_rate=0.02, device="auto", autocast_dtype=dtype)
    predictor = RegressionEstimator(trainer).train(table())
    assert predictor.device.type == "cuda"
    assert trainer.history[-1]["train_loss"] < trainer.history[0]["train_loss"] / 2
    predictor.save(tmp_path / "model.pt")
    loaded, entries = RegressionEstimator().load_predictor(tmp_path / "model.pt"), table()
    expected = results(predictor, unlabelled(entries))
    np.testing.assert_allclose(results(loaded, unlabelled(entries)), expected, atol=1e-4)


@pytest.mark.gpu
def test_a_run_on_the_gpu_resumes(tmp_path):
    def run(epochs, **options):
        net = new_net(dropout=0.3)
        quiet(epochs=epochs, device="cuda", **options)(net, None, batches(), batches())
        return net.state_dict()

    run(2, checkpoint_path=tmp_path / "run.pt")
    torch.testing.assert_close(run(4, checkpoint_path=tmp_path / "run.pt"), run(4))
