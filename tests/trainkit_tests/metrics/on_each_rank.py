"""Run by `test_ranks.py` as each rank of a gloo group. Prints what each case gave, as JSON."""

import contextlib
import datetime
import io
import json
import sys
import tempfile
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist

from trainkit_metrics import MetricLogger, SmoothedValue

store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
collectives, results = [], {}


def counted(collective):
    return lambda *args, **kwargs: collectives.append(1) or collective(*args, **kwargs)


def case(function):
    logger, printed = MetricLogger(), io.StringIO()
    collectives.clear()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        function(logger)
    results[function.__name__] = {
        "means": logger.as_dict(),
        "counts": {name: meter.count for name, meter in logger.meters.items()},
        "windows": {name: list(meter.deque) for name, meter in logger.meters.items()},
        "collectives": len(collectives),
        "printed": printed.getvalue(),
    }


timeout = datetime.timedelta(seconds=60)
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timeout)
for name in dir(dist):
    if name.startswith(("all_", "barrier", "broadcast", "gather", "reduce_", "scatter")):
        setattr(dist, name, counted(getattr(dist, name)))


@case
def other_order(logger):
    values = [("loss", torch.tensor(1.0)), ("acc", 100)]
    logger.update(**dict(values[:: -1 if rank else 1])).synchronize_between_processes()


@case
def extra_meter_and_empty_loader(logger):
    for _ in logger.log_every(range(rank * 2)):
        logger.update(loss=rank, **({"extra é": 7} if rank == 1 else {}))


@case
def twice(logger):
    for _ in logger.log_every(range(10), "Epoch"):
        logger.update(loss=rank)
    logger.synchronize_between_processes()


@case
def two_epochs(logger):
    for loss in 4, 0:
        logger.update_list(loss=[loss] * 5).synchronize_between_processes()


@case
def twenty(logger):
    logger.update(**{f"validation/loss_{i}": rank / 3 + i / 7 for i in range(20)})
    logger.synchronize_between_processes()


@case
def five_hundred_on_one_rank(logger):
    logger.update(**{f"{'long ' * 20}{i}": i for i in range(500 if rank == 1 else 1)})
    logger.synchronize_between_processes()


@case
def fractions_and_nan(logger):
    logger.update(n=0.5, half=rank).update(n=0, half=float("nan"))
    logger.update(bad=float("inf") if rank == 1 else 1).synchronize_between_processes()


@case
def one_meter(logger):
    logger.add_meter("x", SmoothedValue(f"rank {rank}").update(rank, n=rank + 1))
    logger.x.synchronize_between_processes()


@case
def resumed(logger):
    saved = MetricLogger().update(everywhere=2, on_rank_0=2)
    saved.synchronize_between_processes()
    logger.load_state_dict(saved.state_dict())
    if rank:
        logger.on_rank_0.reset()
    logger.update(everywhere=4, on_rank_0=4).synchronize_between_processes()


@case
def not_synchronized(logger):
    for _ in logger.log_every(range(3)):
        break
    with contextlib.suppress(ZeroDivisionError):
        for item in logger.log_every(range(3)):
            logger.update(loss=1 / item)
    list(logger.log_every(range(3), sync=False))
    list(logger.log_every(range(3), 1))


@case
def with_a_bar(logger):
    def bar(**options):
        print("bar")
        return types.SimpleNamespace(update=lambda n: None, close=int)

    list(logger.log_every(range(3), verbose=0, progress=bar))


@case
def torchvision_with_sync(logger):
    for _ in logger.log_every(range(3), 1, sync=True):
        logger.update(loss=rank)


@case
def written_and_dumped(logger):
    with tempfile.TemporaryDirectory() as folder:
        logger.output_file = Path(folder, "metrics.json")
        for _ in logger.log_every(range(3), 2, "", write=lambda line: print("written")):
            logger.update(loss=rank)
        for file in Path(folder).iterdir():
            print([json.loads(line)["iteration"] for line in file.read_text().splitlines()])


time.sleep(0.05)  # Else torch 2.0 can hang: see docs/scaling.md.
dist.destroy_process_group()
print(json.dumps(results))
