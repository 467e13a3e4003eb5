"""MetricLogger beside the copied loggers' design, torchmetrics, ignite and tqdm's postfix."""

import argparse
import collections
import contextlib
import io
import sys
import tempfile
import time
import tracemalloc

import torch
import torch.distributed as dist
import tqdm
from measure import race, report

from trainkit_metrics import MetricLogger, SmoothedValue

UPDATES = 100_000


class BaselineMeter:
    """A deque and a running total, as the widely copied loggers keep."""

    def __init__(self):
        self.window, self.weight, self.sum = collections.deque(maxlen=20), 0, 0.0

    def add(self, number, weight=1):
        self.window.append(number)
        self.weight += weight
        self.sum += number * weight

    def synchronize(self):
        pair = torch.tensor([self.weight, self.sum], dtype=torch.float64)
        dist.barrier()
        dist.all_reduce(pair)
        return pair.tolist()


class BaselineLogger:
    def __init__(self):
        self.meters = collections.defaultdict(BaselineMeter)

    def update(self, **numbers):
        for name, number in numbers.items():
            if isinstance(number, torch.Tensor):
                number = number.item()
            if not isinstance(number, (float, int)):
                raise TypeError(name)
            self.meters[name].add(number)

    def __getattr__(self, name):
        return self.meters[name]


def per_item(loop, items):
    """Return a contender whose time is that of one item, so that slow peers can do fewer."""

    def run():
        start = time.perf_counter()
        loop(items)
        return (time.perf_counter() - start) / items

    return run


def logging(cls, value):
    def loop(items):
        logger = cls()
        for _ in range(items):
            logger.update(loss=value)

    return per_item(loop, UPDATES)


def averaging(cls):
    def loop(items):
        metric = cls()
        for _ in range(items):
            metric.update(0.5)

    return per_item(loop, UPDATES // 50)


def updates(device):
    from ignite.metrics import Average
    from torchmetrics import MeanMetric

    floats = {"baseline": logging(BaselineLogger, 0.5), "trainkit": logging(MetricLogger, 0.5)}
    report("update(loss=float)", race(floats, 31), 1, "at most 0.6 times the baseline")
    peers = {"torchmetrics": averaging(MeanMetric), "ignite": averaging(Average)}
    times = race({"trainkit": floats["trainkit"], **peers})
    report("The same", times, 1, "torchmetrics takes at least 50 times as long")
    loss = torch.tensor(0.5, device=device)
    tensors = {"baseline": logging(BaselineLogger, loss), "trainkit": logging(MetricLogger, loss)}
    report(f"update(loss=tensor on {device})", race(tensors), 1, "none")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def with_postfix(items):
    bar = tqdm.tqdm(range(items), file=Terminal())
    for _ in bar:
        bar.set_postfix(loss=0.5)


def with_log_every(items):
    with contextlib.redirect_stderr(Terminal()), contextlib.redirect_stdout(Terminal()):
        logger = MetricLogger()
        for _ in logger.log_every(range(items)):
            logger.update(loss=0.5)


def short_loops(items):
    for _ in range(items // 1_000):
        with_log_every(1_000)


def loops():
    contenders = {
        "tqdm with set_postfix": per_item(with_postfix, 10_000),
        "trainkit, 1,000 steps": per_item(short_loops, 10_000),
        "trainkit, 1,000,000 steps": per_item(with_log_every, 1_000_000),
    }
    goal = "at most 0.1 times tqdm, and no slower in the long loop"
    report("A step of a loop with one meter and a live line", race(contenders, 7), 1, goal)


def synchronize(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    values = {f"validation/loss_{i}": i / 7 for i in range(20)}
    ours, baseline = MetricLogger(), BaselineLogger()

    def with_trainkit(items):
        for _ in range(items):
            ours.update(**values).synchronize_between_processes()

    def one_by_one(items):
        for _ in range(items):
            baseline.update(**values)
            for meter in baseline.meters.values():
                meter.synchronize()

    contenders = {"trainkit": with_trainkit, "a barrier and a reduce for each": one_by_one}
    times = race({name: per_item(loop, 30) for name, loop in contenders.items()})
    if rank == 0:
        report("Syncing 20 meters over 2 gloo ranks", times, 1, "the peer takes 10 times as long")
    dist.destroy_process_group()


def memory():
    print("\nMemory held after 1,000 and 1,000,000 updates\n  goal: flat; about 8 bytes a value")
    for window in 20, None:
        logger, held = MetricLogger().add_meter("loss", SmoothedValue(window)), []
        tracemalloc.start()
        for step in range(1, 1_000_001):
            logger.update(loss=step / 3)
            if step in (1_000, 1_000_000):
                held.append(f"{tracemalloc.get_traced_memory()[0]:>12,} B")
        tracemalloc.stop()
        print(f"  {f'window_size={window}':<40}", *held)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="of the tensors that are logged")
    updates(parser.parse_args().device)
    loops()
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(synchronize, [f"{folder}/store"], nprocs=2)
    memory()
