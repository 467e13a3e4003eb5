"""Run by `test_ranks.py` under torchrun. Each rank writes what each case gave it, as JSON."""

import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_estimator import Checkpoint, Identity, SampleWindows, TrainDataLoader
from trainkit_tests.estimator.models import (
    Bar,
    ForecastEstimator,
    Hooks,
    RegressionEstimator,
    Stream,
    batches,
    new_net,
    quiet,
    table,
)

SERIES = [{"target": np.sin(np.arange(30.0) * k)} for k in range(1, 11)]
ESTIMATORS = {
    "windows": (ForecastEstimator, SERIES, {}),
    "stream": (RegressionEstimator, Stream(table(10)), {"accumulate_batches": 2}),
    "uneven last batch": (RegressionEstimator, table(10), {"num_batches_per_epoch": None}),
}


def train(name, batch_size):
    """Return the history and the weights."""
    cls, data, settings = ESTIMATORS[name]
    trainer = quiet(batch_size=batch_size, learning_rate=0.01, seed=1, **settings)
    net = cls(trainer).train_model(data, data).trained_net
    return [trainer.history, [x for weight in net.parameters() for x in weight.flatten().tolist()]]


def steps(data, *callbacks, **settings):
    seen = []
    quiet(callbacks=[Hooks(seen.append), *callbacks], **settings)(
        new_net(), None, data, data[:rank]
    )
    return len(seen)


def exchanges():
    """Return how often a network that the user wrapped shares its gradients in 2 updates."""

    def hook(calls, bucket):
        calls.append(1)
        return default_hooks.allreduce_hook(None, bucket)

    calls, net = [], torch.nn.parallel.DistributedDataParallel(new_net(norm=True))
    net.register_comm_hook(calls, hook)
    quiet(epochs=1, accumulate_batches=2)(net, None, batches([4] * 4), batches()[:rank])
    return len(calls)


def after_validation():
    """Return BatchNorm's means, and the validation rows that the logger was told of."""
    net, calls = new_net(norm=True), []
    logger = types.SimpleNamespace(update=lambda n, **values: calls.append((n, *values)))
    quiet(epochs=1, logger=logger)(net, None, batches(seed=rank), batches([3])[:rank])
    return net.layers[1].running_mean.tolist(), [n for n, name in calls if name != "train_loss"]


def own_loop(path, until=None):
    """Return the weights of a network too large to be pickled whole, and a part of this rank's."""
    torch.manual_seed(0)
    net, seen = torch.nn.Linear(100, 100), torch.nn.BatchNorm1d(100)
    net.unused = torch.nn.Parameter(torch.zeros(1))  # If DDP finds none, it warns.
    parallel = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    optimizer = torch.optim.Adam(net.parameters())
    parts = {"net": parallel, "optimizer": optimizer}
    checkpoint = Checkpoint(path, parts, per_rank={"seen": seen}, seed=0, every=2)
    for _ in checkpoint.epochs(2):
        for scale in checkpoint.batches([1, 2, 3]):
            if checkpoint.step == until:
                return None
            optimizer.zero_grad()
            parallel(seen(scale * torch.randn(4, 100))).square().mean().backward()
            optimizer.step()
    return net.weight.sum(1).tolist(), seen.running_mean.tolist()


if __name__ == "__main__":
    rank, ranks, bar = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Bar()
    results = {name: train(name, 6 // ranks) for name in ESTIMATORS}
    entries = [{"id": i, "target": [1, 2]} for i in range(12)]
    results["shares"] = [
        [i for batch in TrainDataLoader(data, step, 2, None, None) for i in batch["id"].tolist()]
        for data in (entries, Stream(entries))
        for step in (Identity(), SampleWindows(1, 1))
    ]
    results["one more batch"] = steps(batches([4] * (5 + rank % 2)), accumulate_batches=2)
    results["one stops"] = steps(batches(), Hooks(lambda state: rank == 1 and state.step == 3))
    results["one stops later"] = steps(batches(), Hooks(epoch=lambda _: rank == 1), progress=bar)
    results["bar"] = bar.n
    results["exchanges"] = exchanges()
    results["after validation"] = after_validation()
    own_loop(f"{sys.argv[1]}/run.pt", until=5)
    results["own loop"] = [own_loop(f"{sys.argv[1]}/run.pt"), own_loop(None)]
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))

    data = batches()
    data[2]["y"][0] = np.nan if rank == 1 else 0
    steps(data)
