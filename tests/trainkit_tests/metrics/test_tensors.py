"""Tensors: on the CPU, on two stand-ins for an accelerator, and on a real one."""

import collections
import gc
import io
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkit_metrics import MetricLogger, SmoothedValue

from .. import launcher, run_python
from .oracle import assert_statistics, histories

torch = pytest.importorskip("torch")


class Remote(torch.Tensor):
    """Acts as if on an accelerator, and counts what would wait for one."""

    is_cpu, reads = False, 0
    waits = "item tolist cpu numpy nonzero masked_select __float__ __int__ __bool__"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Remote.reads += function.__name__ in cls.waits.split()
        return super().__torch_function__(function, types, args, kwargs)


def remote(value, dtype=None):
    return torch.tensor(value, dtype=dtype).as_subclass(Remote)


each_device = pytest.mark.parametrize("tensor", [torch.tensor, remote])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(histories, st.sampled_from([None, 1, 4, 300]), st.booleans(), st.randoms())
def test_tensors_among_floats_give_the_right_statistics(history, window, skip, random):
    meter, given_so_far = SmoothedValue(window, skip_nonfinite=skip), []
    for action in history:
        if isinstance(action, str):
            assert_statistics(meter, given_so_far, window, skip)
            continue
        (value, n, times), reads = action, Remote.reads
        item = random.choice([remote, remote, float])(value)
        weight = random.choice([n, remote(n, torch.float64)])
        for _ in range(times):
            meter.update(item, weight)
        given_so_far += [(value, n)] * times
        assert Remote.reads == reads
    assert_statistics(meter, given_so_far, window, skip)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_updates_work_on_tensors_that_cannot_be_read(window, skip):
    logger = MetricLogger().add_meter("loss", SmoothedValue(window, skip_nonfinite=skip))
    for step in range(600):
        logger.update(n=step % 3, loss=torch.empty(1, 1, device="meta"), lr=0.1).update(loss=1.0)
    logger.update_list(each=torch.empty(3, device="meta"))
    assert logger.lr.count == 600
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        str(logger.loss)


def test_a_loop_reads_only_when_it_reports():
    logger, reads = MetricLogger(), Remote.reads
    for _ in logger.log_every(range(1000), 500):
        logger.update(loss=remote(1.0))
    assert Remote.reads - reads == 3  # After the items 0, 500 and 999.


def test_with_a_window_the_device_holds_a_bounded_amount():
    meter = SmoothedValue(20)
    for _ in range(5000):
        meter.update(remote(1.0))
    gc.collect()
    held = [item.untyped_storage().nbytes() for item in gc.get_objects() if type(item) is Remote]
    assert len(held) < 300
    assert sum(held) < 5000
    assert meter.count == 5000


@each_device
def test_a_value_is_copied_and_its_graph_let_go(tensor):
    leaf = tensor(1.0, dtype=torch.float64).requires_grad_()
    loss, watcher = leaf * 2, weakref.ref(leaf)
    meter = SmoothedValue().update(loss)
    loss.detach().zero_()
    del leaf, loss
    assert watcher() is None
    assert meter.value == 2


@each_device
def test_narrow_and_mixed_types_are_not_rounded(tensor):
    for value, dtype in (1, torch.bfloat16), (100, torch.float16):
        assert SmoothedValue().update_list([tensor(value, dtype=dtype)] * 1000).global_avg == value
    mixed = [tensor(1, dtype=torch.float16), tensor(2**40 + 1), tensor(True), 0.1]
    assert list(SmoothedValue().update_list(mixed).deque) == [1, 2**40 + 1, 1, 0.1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_mixed_types_stay_exact_on_a_real_second_device(dtype, lazy):
    mixed = [torch.tensor(0.5, dtype=dtype), torch.tensor([2**24 + 1]), torch.tensor([[True]])]
    meter = SmoothedValue()
    for number in mixed:
        meter.update(number.to(lazy), number.to(lazy))
    assert list(meter.deque) == [0.5, 2**24 + 1, 1]
    assert meter.count == 2**24 + 2.5


def operations_of(work):
    """Count the operations that `work` would launch on a device, by name. A view launches none."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view:
                counts[operation.overloadpacket.__name__] += 1
            return operation(*args, **(kwargs or {}))

    counts = collections.Counter()
    with Counting():
        work()
    return counts


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
def test_an_update_is_one_copy_on_the_device_and_a_weight_there_one_more(dtype):
    meter, value = SmoothedValue(), torch.empty(1, dtype=dtype, device="meta")
    assert operations_of(lambda: meter.update(value, 32)) == {"_to_copy": 1}
    assert operations_of(lambda: meter.update(value, value)) == {"_to_copy": 2}
    assert operations_of(lambda: meter.update(0.5, 32)) == {}


@pytest.mark.parametrize("window", [None, 20])
def test_packing_adds_few_operations_to_a_long_loop(window):
    def loop():
        for step in range(1280):
            logger.update(n=32 if step % 50 else 7, loss=loss)

    logger = MetricLogger().add_meter("loss", SmoothedValue(window))
    loss = torch.empty((), device="meta")
    assert 1280 < sum(operations_of(loop).values()) < 1.3 * 1280


def test_a_device_with_no_float64_is_not_asked_for_it(monkeypatch):
    class Apple(Remote):
        device = torch.device("mps")

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            assert result is not torch.float64
            assert function.__name__ == "__get__" or getattr(result, "dtype", 0) != torch.float64
            return result

    def full(shape, number, dtype, device):
        return torch.tensor(number, dtype=dtype).as_subclass(Apple)

    monkeypatch.setattr(torch, "full", full)
    value = torch.tensor(100, dtype=torch.float16).as_subclass(Apple)
    assert SmoothedValue(5).update_list([value] * 1000).total == 100_000


@each_device
@pytest.mark.parametrize(
    ("value", "message"), [([1.0, 2.0], r"shape \(2,\)"), ([], r"shape \(0,\)"), (1j, "real")]
)
def test_a_tensor_that_is_not_one_real_number_changes_no_meter(tensor, value, message):
    logger = MetricLogger()
    with pytest.raises((TypeError, ValueError), match=f"'b' .*{message}"):
        logger.update(a=tensor(1.0), b=tensor(value))
    assert logger.meters == {}


def test_state_loads_with_weights_only():
    logger, file = MetricLogger().update(n=torch.tensor(3), loss=remote(2.0)), io.BytesIO()
    torch.save(logger.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == logger.state_dict()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("skip", [False, True])
def test_an_update_does_not_wait_for_a_real_gpu(skip):
    logger = MetricLogger().add_meter("loss", SmoothedValue(20, skip_nonfinite=skip))
    loss = torch.ones((), device="cuda", dtype=torch.float16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(600):
            logger.update(n=1 + step % 2, loss=loss).update(loss=1.0)
        with pytest.raises(RuntimeError, match="synchroniz"):
            loss.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (logger.loss.count, logger.loss.global_avg, logger.loss.median) == (1500, 1, 1)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_meters_synchronize_over_nccl(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, torch
from trainkit_metrics import MetricLogger
torch.cuda.set_device(rank := int(os.environ["RANK"]))
torch.distributed.init_process_group("nccl")
logger = MetricLogger().update(n=1 + 2 * rank, loss=torch.tensor(4.0 * rank, device="cuda"))
logger.synchronize_between_processes()
os.write(1, f"<{logger.as_dict()}>".encode())
torch.distributed.destroy_process_group()
""")
    assert run_python(*launcher(2), "script.py", cwd=tmp_path).count("<{'loss': 3.0}>") == 2


def test_floats_and_tensors_keep_their_order_through_the_logger():
    logger = MetricLogger()
    for value in 1.0, 2.0, remote(3.0), 4.0:
        logger.update(x=value)
    assert list(logger.x.deque) == [1, 2, 3, 4]


def test_values_from_two_devices_are_never_joined():
    class Second(Remote):
        device = torch.device("cpu", 1)

    meter, reads = SmoothedValue().update(remote(1.0)), Remote.reads
    meter.update(torch.tensor(2.0).as_subclass(Second))
    assert (Remote.reads - reads, list(meter.deque)) == (1, [1, 2])


def test_a_weight_is_one_number_and_a_list_is_not():
    with pytest.raises(ValueError, match=r"weight n .* must be one number"):
        SmoothedValue().update(1.0, n=torch.ones(2))
    with pytest.raises(TypeError, match="needs a list"):
        SmoothedValue().update_list(torch.tensor(1.0))


@pytest.mark.parametrize(
    ("backend", "device"),
    [("gloo", "cpu"), ("nccl", "cuda"), ("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")],
)
def test_a_sync_goes_through_a_device_that_the_backend_serves(backend, device, monkeypatch):
    class Sent(Exception):  # noqa: N818
        pass

    def to(tensor, where):
        raise Sent(where)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backend, raising=False)
    monkeypatch.setattr(torch.Tensor, "to", to)
    with pytest.raises(Sent, match=device):
        SmoothedValue().synchronize_between_processes()


def test_skipped_values_do_not_push_others_out_of_the_window():
    values = [remote(value) for value in (1.0, 2.0, 3.0, float("nan"), float("inf"))]
    assert list(SmoothedValue(2, skip_nonfinite=True).update_list(values).deque) == [2, 3]


@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_a_bad_weight_on_the_device_is_an_error_when_it_is_read(bad):
    logger = MetricLogger().update(n=remote(bad), loss=1.0)
    with pytest.raises(ValueError, match="n for the meter 'loss' must be from 0 up"):
        str(logger)


def test_a_weight_of_0_on_the_device_adds_nothing():
    meter = SmoothedValue(2).update(1.0).update(remote(3.0), remote(3))
    meter.update(remote(float("nan")), remote(0))
    assert (list(meter.deque), meter.global_avg, meter.nonfinite) == ([1, 3], 2.5, 0)


@pytest.mark.parametrize(
    ("current", "memory", "device"),
    [(0, [0, 0, 9], "cuda:2"), (1, [9, 1, 0], "cuda:1"), (1, [0, 0, 0], "cuda:1")],
)
def test_over_nccl_a_sync_goes_through_the_gpu_in_use(current, memory, device, monkeypatch):
    def to(tensor, where):
        raise LookupError(where)

    cuda = {
        "is_initialized": lambda: True,
        "current_device": lambda: current,
        "device_count": lambda: len(memory),
        "memory_reserved": memory.__getitem__,
    }
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "nccl", raising=False)
    monkeypatch.setattr(torch.Tensor, "to", to)
    with pytest.raises(LookupError, match=device):
        SmoothedValue().synchronize_between_processes()


@pytest.mark.parametrize("window", [None, 3])
def test_meters_work_on_a_real_second_device(window, lazy):
    ours, theirs = (SmoothedValue(window, skip_nonfinite=True) for _ in range(2))
    for step, value in enumerate([1.0, float("nan"), 4.0, 2.5] * 70):
        ours.update(torch.tensor(value).to(lazy), torch.tensor(step % 3).to(lazy))
        ours.update(value)
        theirs.update(value, step % 3).update(value)
    assert ours.state_dict() == theirs.state_dict()
