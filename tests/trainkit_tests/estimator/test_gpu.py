import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from trainkit_estimator import Identity, TrainDataLoader

from .models import (
    Hooks,
    RegressionEstimator,
    batches,
    interrupt_at,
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
trainer.fit(net, [torch.ones(2)], [torch.ones(2)])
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
@pytest.mark.parametrize(
    "options",
    [{}, {"autocast_dtype": torch.float16}, {"checkpoint_in_background": True}],
    ids="+".join,
)
def test_a_run_on_the_gpu_resumes(options, path):
    def run(*callbacks, **saves):
        net, seen = new_net(dropout=0.3), []
        hooks = [Hooks(seen.append), *callbacks]
        trainer = quiet(epochs=3, device="cuda", callbacks=hooks, **saves, **options)
        trainer.fit(net, batches(), batches())
        return [state.step for state in seen], net.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at(8), checkpoint_path=path, checkpoint_every=1)
    steps, weights = run(checkpoint_path=path)
    assert steps == list(range(8, 16))
    torch.testing.assert_close(weights, run(checkpoint_path=path.with_name("alone.pt"))[1])


@pytest.mark.gpu
def test_batches_are_pinned_so_that_their_copies_do_not_wait(monkeypatch):
    def to(tensor, *arguments, real=torch.Tensor.to, **options):
        if options.get("non_blocking"):
            pinned.append(tensor.is_pinned())
        return real(tensor, *arguments, **options)

    pinned = []
    monkeypatch.setattr(torch.Tensor, "to", to)
    quiet(epochs=1, device="cuda").fit(new_net(), [{k: v.numpy() for k, v in batches()[0].items()}])
    list(TrainDataLoader(table(), Identity(), 4, "cuda", 1))
    assert pinned == [True] * 4


@pytest.mark.gpu
def test_an_update_of_many_batches_holds_few_on_the_gpu():
    def compute_loss(net, batch):
        peaks.append(torch.cuda.memory_allocated())
        return net.weight.sum() + batch[0]

    peaks, before, size = [], torch.cuda.memory_allocated(), 2**24
    trainer = quiet(epochs=1, device="cuda", compute_loss=compute_loss, accumulate_batches=16)
    trainer.fit(torch.nn.Linear(1, 1), [torch.zeros(size // 4)] * 16)
    assert size <= max(peaks) - before < 3 * size


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_compiled_network_trains_as_a_plain_one(mode, accumulate):
    torch._dynamo.reset()
    plain, compiled = new_net().cuda(), new_net().cuda()
    trainers = [quiet(device="cuda", accumulate_batches=accumulate) for _ in range(2)]
    trainers[0].fit(plain, batches([4] * 6), batches())
    trainers[1].fit(torch.compile(compiled, mode=mode), batches([4] * 6), batches())
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    assert trainers[1].history == [pytest.approx(row, rel=1e-3) for row in trainers[0].history]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_over_nccl_two_ranks_train_save_on_sigterm_and_resume(forks, tmp_path):
    script = Path(__file__).with_name("signalled.py")
    forks.run(script, tmp_path / "alone", '{"device": "cuda"}', ranks=2)
    done = forks.attempt(script, tmp_path / "stopped", '{"device": "cuda", "when": 7}', ranks=2)
    assert (done.returncode, "SIGTERM: saved" in done.stderr) == (-signal.SIGTERM, True)
    done = forks.attempt(script, tmp_path / "stopped", '{"device": "cuda"}', ranks=2)
    assert (done.returncode, "epoch 2, step 8" in done.stderr) == (0, True)
    assert len({file.read_text() for file in tmp_path.glob("*/result *")}) == 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_over_nccl_an_error_on_one_rank_ends_its_process(forks, tmp_path):
    (tmp_path / "script.py").write_text("""
import os, torch, trainkit_estimator as kit
class Fail(kit.Callback):
    def on_step_end(self, state):
        assert os.environ["RANK"] == "0"
kit.Trainer(device="cuda", callbacks=[Fail()]).fit(torch.nn.Linear(1, 1), [torch.ones(1)])
""")
    done = forks.attempt(tmp_path / "script.py", ranks=2)
    assert (done.returncode, "AssertionError" in done.stderr) == (1, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fully_shard_resumes_on_one_rank(device, forks, tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no fully_shard")
    (tmp_path / "script.py").write_text(f"""
import os, torch, trainkit_estimator as kit
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
backend = "gloo" if "{device}" == "cpu" else "cpu:gloo,cuda:nccl"
distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("{device}", (1,))
def run(path, steps, policy):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    fully_shard(net, mesh=mesh, offload_policy=policy)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in kit.Checkpoint(path, {{"net": net, "optimizer": optimizer}}, seed=0).steps(steps):
        optimizer.zero_grad()
        net(torch.randn(3, 4, device="{device}")).square().mean().backward()
        optimizer.step()
    return net.state_dict()["0.weight"].to_local().tolist()
for name, policy in ("a.pt", OffloadPolicy()), ("b.pt", CPUOffloadPolicy(pin_memory=False)):
    run(name, 2, policy)
    print(run(name, 4, policy) == run(None, 4, policy), flush=True)
os._exit(0)
""")
    assert forks.run(tmp_path / "script.py").split() == ["True", "True"]
