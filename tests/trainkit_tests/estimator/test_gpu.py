"""What must hold on a GPU. Where a test can, it also runs on the CPU and the lazy device."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainkit_estimator import Checkpoint, Identity, TrainDataLoader

from .models import (
    Hooks,
    RegressionEstimator,
    batches,
    interrupt_at,
    language_model,
    new_net,
    plain_sgd,
    quiet,
    results,
    table,
    texts,
    token_loss,
    unlabelled,
)
from .restarts import TERMINATED, Killed, resumed_and_whole, saved_step

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Deterministic kernels need it, and cuBLAS reads it as it starts.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(params=["cpu", "lazy", CUDA])
def device(request):
    if request.param == "lazy":
        request.getfixturevalue("lazy")
    return request.param


def square(net, x):
    return net(x).float().square().mean()


# ---- Training ------------------------------------------------------------------------------------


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
def test_a_step_with_metrics_and_a_logger_does_not_wait_for_the_gpu():
    def guard(state):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.step < 6 else "default")

    def with_no_weight(net, tokens):  # A weight is read on the host, and that waits.
        return {name: value for name, value in token_loss(net, tokens).items() if name != "weight"}

    logger = pytest.importorskip("trainkit_metrics").MetricLogger()
    options = {"compute_loss": with_no_weight, "accumulate_batches": 2, "clip_gradient": 1}
    trainer = quiet(epochs=1, device="cuda", callbacks=[Hooks(guard)], logger=logger, **options)
    try:
        trainer.fit(language_model(), [texts([2, 9]).cuda()] * 6)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logger.train_accuracy.count == 12


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.gpu
def test_a_weight_on_the_gpu_counts_as_it_does_on_the_cpu(accumulate):
    def fit(device):
        options = {"compute_loss": token_loss, "optimizer": plain_sgd}
        trainer = quiet(device=device, accumulate_batches=accumulate, **options)
        trainer.fit(net := language_model(), [texts([2, 9]), texts([1, 3])] * 2)
        return net.cpu().state_dict(), trainer.history

    (weights, history), (expected_weights, expected_history) = fit("cuda"), fit("cpu")
    torch.testing.assert_close(weights, expected_weights, rtol=1e-3, atol=1e-4)
    assert history == [pytest.approx(row, rel=1e-3) for row in expected_history]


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


# ---- Batches -------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("device", "is_pinned"),
    [
        ("cpu", False),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
        pytest.param("cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_a_loader_may_refill_its_buffer(device, is_pinned):
    class Refilling:
        def __iter__(self):
            buffer = torch.zeros(4, 1, pin_memory=is_pinned)
            return (buffer.fill_(number) for number in range(8))

    def compute_loss(net, x):
        seen.append(x[0, 0].clone())
        if device == "cuda":
            torch.cuda._sleep(10**8)  # The host runs ahead of the device.
        return square(net, x)

    seen = []
    quiet(epochs=1, device=device, compute_loss=compute_loss).fit(nn.Linear(1, 1), Refilling())
    assert torch.stack(seen).tolist() == list(range(8))


@pytest.mark.gpu
def test_a_batch_that_is_a_slice_pins_no_more_than_itself():
    def most_pinned():
        stats = torch.cuda.host_memory_stats()
        return max((n for key, n in stats.items() if "bytes" in key and "peak" in key), default=0)

    if not hasattr(torch.cuda, "host_memory_stats"):
        pytest.skip("needs a later torch")
    tokens, net = torch.zeros(32, 2**21), nn.Linear(64, 1).cuda()
    before = most_pinned()
    slices = [tokens[:, start : start + 64] for start in range(0, 256, 64)]
    quiet(epochs=1, device="cuda", compute_loss=square).fit(net, slices)
    assert most_pinned() - before < 2**25


@pytest.mark.gpu
def test_a_pageable_batch_is_sent_from_pinned_memory_with_no_wait(monkeypatch):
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


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_device_may_be_torchs_default(device, path):
    with torch.device(device):
        loader = DataLoader(torch.ones(8, 2), 4, shuffle=True, generator=torch.Generator(device))
        checkpoint = Checkpoint(path, {"net": nn.Linear(2, 2)}, seed=0)
        seen = [x for _ in checkpoint.epochs(1) for x in checkpoint.batches(loader)]
    assert [x.device.type for x in seen] == [device] * 2


# ---- Resuming ------------------------------------------------------------------------------------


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


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


NETWORKS = {
    "dropout": lambda: nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3), nn.Linear(32, 32)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(16, 16, 3), nn.BatchNorm1d(16), nn.Dropout(0.3)),
    "attention": lambda: nn.TransformerEncoderLayer(32, 2, 64, 0.3, batch_first=True),
    "lstm": lambda: Recurrent(32, 32, 2, dropout=0.3, batch_first=True),
}


@pytest.fixture
def deterministic_kernels():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_kernels")
@pytest.mark.filterwarnings("ignore:`torch.cuda.amp.GradScaler")  # torch 2.0 has no other.
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", None),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", NETWORKS)
def test_with_deterministic_kernels_a_run_resumes_to_equal_bits(kind, device, dtype, path):
    def train(path, stop):
        torch.manual_seed(0)
        data, net = torch.randn(32, 16, 32), NETWORKS[kind]().to(device)
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        scaler = torch.cuda.amp.GradScaler(enabled=dtype == torch.float16)
        parts = {"net": net, "optimizer": optimizer, "scaler": scaler}
        checkpoint = Checkpoint(path, parts, seed=0, every=1)
        for _ in checkpoint.epochs(3):
            for x in checkpoint.batches(DataLoader(data, 8, shuffle=True)):
                if checkpoint.step == stop:
                    raise Killed
                with torch.autocast(device, dtype, enabled=dtype is not None):
                    loss = square(net, x.to(device))
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return [parameter.tolist() for parameter in net.parameters()]

    resumed, whole = resumed_and_whole(train, path, stop=7)
    assert resumed == whole


@pytest.mark.parametrize("device", ["lazy", CUDA], indirect=True)
def test_tensors_that_the_run_made_come_back_on_their_device(device, path):
    class Average:
        shadow = None

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, state):
            self.shadow = state["shadow"]

    for _ in range(2):
        average, carried, replay = Average(), {"hidden": None, "host": None}, []
        net = nn.Linear(1, 1).to(device)
        parts = {"net": net, "average": average, "carried": carried, "replay": replay}
        checkpoint = Checkpoint(path, parts)
        if not checkpoint.resumed:
            average.shadow = torch.ones(2, device=device)
            carried.update(hidden=torch.ones(2, device=device), host=torch.ones(2))
            replay.append(torch.ones(2, device=device))
            checkpoint.save()
    assert {t.device.type for t in (average.shadow, carried["hidden"], replay[0])} == {device}
    assert carried["host"].is_cpu
    assert torch.load(path, weights_only=True)["shared"]["carried"]["hidden"].is_cpu


def test_a_learning_rate_that_is_a_tensor_stays_the_scripts_tensor(device, path):
    for _ in range(2):  # A CUDA graph reads that very tensor.
        net = nn.Linear(2, 2).to(device)
        learning_rate = torch.tensor(0.5, device=device)
        optimizer = torch.optim.Adam(net.parameters(), learning_rate, capturable=device == "cuda")
        checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer})
        if not checkpoint.resumed:
            learning_rate.fill_(0.25)
            checkpoint.save()
    assert optimizer.param_groups[0]["lr"] is learning_rate
    assert learning_rate.item() == 0.25


@pytest.mark.gpu
def test_a_background_save_is_whole_and_takes_no_gpu_memory(path):
    net = nn.ModuleList(nn.Linear(2048, 2048, bias=False) for _ in range(4)).cuda()
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in Checkpoint(path, {"net": net}, background=True, every=1, keep=3).steps(3):
        torch.cuda._sleep(10**8)  # The update is still queued as the save begins.
        for parameter in net.parameters():
            parameter.detach().add_(1)  # Each weight is now the step's number.
    assert torch.cuda.max_memory_allocated() - before < 2**23
    saves = [torch.load(file, weights_only=True) for file in path.parent.glob("*.pt")]
    weights = [torch.cat([*saved["shared"]["net"].values()]) for saved in saves]
    assert sorted(each.unique().tolist() for each in weights) == [[1], [2], [3]]


@pytest.mark.gpu
def test_resuming_takes_no_more_gpu_memory_than_starting(path):
    def peak(path, epochs):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        net = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))
        trainer = quiet(epochs=epochs, compute_loss=square, device="cuda", checkpoint_path=path)
        trainer.fit(net, [torch.ones(8, 2048)] * 2, [torch.ones(4, 2048)])
        return torch.cuda.max_memory_allocated() - before

    peak(None, 1)  # cuBLAS keeps its workspaces.
    fresh = peak(path, 1)
    assert peak(path, 2) <= fresh + 2**22


@pytest.mark.gpu
def test_a_step_that_is_replayed_as_a_graph_is_saved(path):
    def step():
        square(net, x).backward()
        optimizer.step()

    net, x = nn.Linear(2, 2).cuda(), torch.ones(4, 2, device="cuda")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    found = []
    for _ in Checkpoint(path, {"net": net, "optimizer": optimizer}, every=1).steps(4):
        found.append(saved_step(path))
        graph.replay()
    assert found == [None, 1, 2, 3]


# ---- Several ranks -------------------------------------------------------------------------------


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_over_nccl_two_ranks_train_save_on_sigterm_and_resume(forks, tmp_path):
    script = Path(__file__).with_name("signalled.py")
    forks.run(script, tmp_path / "alone", '{"device": "cuda"}', ranks=2)
    done = forks.attempt(script, tmp_path / "stopped", '{"device": "cuda", "when": 7}', ranks=2)
    assert (done.returncode, "SIGTERM: saved" in done.stderr) == (TERMINATED, True)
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


@pytest.mark.parametrize("device", ["cpu", CUDA])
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
