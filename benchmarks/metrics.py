"""MetricLogger beside the copied loggers' design, torchmetrics, ignite and tqdm's postfix."""

import argparse
import collections
import contextlib
import gc
import io
import itertools
import math
import sys
import tempfile
import time
import tracemalloc

import torch
import torch.distributed as dist
import tqdm
from measure import race, report

from trainkit_metrics import MetricLogger, SmoothedValue

UPDATES = 20_000


class BaselineMeter:
    """A deque and a running total, as the widely copied loggers keep."""

    def __init__(self):
        self.window = collections.deque(maxlen=20)
        self.weight = 0
        self.sum = 0.0

    def update(self, number, weight=1):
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

    def update(self, n=1, **numbers):
        for name, number in numbers.items():
            if isinstance(number, torch.Tensor):
                number = number.item()
            if not isinstance(number, (float, int)):
                raise TypeError(name)
            self.meters[name].update(number, n)

    def __getattr__(self, name):
        return self.meters[name]


def per_item(loop, items):
    """Return a contender whose time is that of one item, so that slow peers can do fewer."""

    def run():
        start = time.perf_counter()
        loop(items)
        return (time.perf_counter() - start) / items

    return run


def logging(cls, value, weights=(1,)):
    def loop(items):
        logger = cls()
        for n in itertools.islice(itertools.cycle(weights), items):
            logger.update(n=n, loss=value)

    return per_item(loop, UPDATES)


def logging_three(cls, loss):
    def loop(items):
        logger = cls()
        for _ in range(items):
            logger.update(n=32, loss=loss, accuracy=0.5, lr=1e-3)

    return per_item(loop, UPDATES)


def metering(cls):
    def loop(items):
        logger = cls()
        for _ in range(items):
            logger.meters["accuracy"].update(0.5, 32)

    return per_item(loop, UPDATES)


def averaging(cls):
    def loop(items):
        metric = cls()
        for _ in range(items):
            metric.update(0.5)

    return per_item(loop, UPDATES // 10)


def updates(device):
    from ignite.metrics import Average
    from torchmetrics import MeanMetric

    gc.freeze()  # Or the collection before each turn would walk through all that was imported.
    loggers = {"baseline": BaselineLogger, "trainkit": MetricLogger}
    loss = torch.tensor(0.5, device=device)
    cases = {
        "update(loss=float)": (0.5, [1]),
        "update(n=32, loss=float)": (0.5, [32]),
        "update(n=1024, loss=float)": (0.5, [1024]),
        "update(n=rows, loss=float), 1 to 1,000 rows": (0.5, range(1, 1001)),
        "update(n=fraction, loss=float)": (0.5, [0.25, 0.5]),
        f"update(loss=tensor on {device})": (loss, [1]),
    }
    for title, (value, weights) in cases.items():
        times = race({name: logging(cls, value, weights) for name, cls in loggers.items()}, 61)
        report(title, times, 1, "at most 1.5 times the baseline")
    times = race({name: logging_three(cls, loss) for name, cls in loggers.items()}, 61)
    report("update(n=32) with a tensor and two floats", times, 1, "at most 1.5 times the baseline")
    times = race({name: metering(cls) for name, cls in loggers.items()}, 61)
    report("meters[name].update(float, rows), with no logger between", times, 1, "none")
    peers = {"torchmetrics": averaging(MeanMetric), "ignite": averaging(Average)}
    times = race({"trainkit": logging(MetricLogger, 0.5), **peers})
    report("update(loss=float), beside the libraries", times, 1, "none")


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
    goal = "at most 0.125 times tqdm, and no slower in the long loop"
    report("A step of a loop with one meter and a live line", race(contenders, 7), 1, goal)


def with_median(items):
    logger = MetricLogger(loss="{median:.3f}")
    for step in logger.log_every(range(items), 10, write=len):
        logger.update(loss=math.sin(step))


def medians():
    contenders = {f"{steps:,} steps": per_item(with_median, steps) for steps in (10_000, 100_000)}
    title = "A step of a loop that reports the median of all its values every 10 steps"
    report(title, race(contenders, 5), 1, "no slower in the long loop")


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
    medians()
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(synchronize, [f"{folder}/store"], nprocs=2)
    memory()
