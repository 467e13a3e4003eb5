"""Run by `test_ranks.py` on several ranks. Each writes what each case gave it, as JSON."""

import json
import os
import random
import sys
import types
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as recomputed
from torch.utils.data import DataLoader, DistributedSampler

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_estimator import Checkpoint, Identity, SampleWindows, TrainDataLoader
from trainkit_tests.estimator.models import (
    Bar,
    ForecastEstimator,
    Hooks,
    RegressionEstimator,
    Stream,
    batches,
    language_model,
    new_net,
    plain_sgd,
    quiet,
    table,
    texts,
    token_loss,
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
    validation = [{"target": [*s["target"], 0, 1]} for s in data] if data is SERIES else data
    net = cls(trainer).train_model(data, validation).trained_net
    return [trainer.history, [x for weight in net.parameters() for x in weight.flatten().tolist()]]


def steps(data, *callbacks, **settings):
    seen = []
    quiet(callbacks=[Hooks(seen.append), *callbacks], **settings)(
        new_net(), None, data, data[:rank]
    )
    return len(seen)


def exchanges(wrap=lambda net: net):
    """Return how often a network that the user wrapped shares its gradients in 2 updates."""

    def hook(calls, bucket):
        calls.append(1)
        return default_hooks.allreduce_hook(None, bucket)

    calls, net = [], DistributedDataParallel(new_net(norm=True))
    net.register_comm_hook(calls, hook)
    quiet(epochs=1, accumulate_batches=2).fit(wrap(net), batches([4] * 4, rank), batches()[:rank])
    return len(calls)


def after_validation():
    """Return BatchNorm's means, and the validation rows that the logger was told of."""
    net, calls = new_net(norm=True), []
    logger = types.SimpleNamespace(update=lambda n, **values: calls.append((n, *values)))
    quiet(epochs=1, logger=logger)(net, None, batches(seed=rank), batches([3])[:rank])
    return net.layers[1].running_mean.tolist(), [n for n, name in calls if name != "train_loss"]


def flat(net):
    return [x for weight in net.parameters() for x in weight.flatten().tolist()]


def by_tokens(rank, ranks, accumulate):
    """Six texts of 1 to 9 tokens are one update. Only rank 1 has a batch to evaluate."""
    net, lengths = language_model(), [1, 9, 2, 3, 8, 1][rank::ranks]
    data = [texts(lengths[start::accumulate]) for start in range(accumulate)]
    trainer = quiet(compute_loss=token_loss, optimizer=plain_sgd, accumulate_batches=accumulate)
    trainer.fit(net, data, data)
    means = trainer.evaluate(net, [texts([4, 5])] * (rank == min(1, ranks - 1)))
    return [*flat(net), *trainer.history[-1].values(), *means.values()]


def by_elements(rank, ranks):
    """Each rank has one row, of its own length. The loss comes from a part of the network."""
    net, rows = new_net(), batches([1, 9, 2, 3, 8, 1])[rank::ranks]
    batch = {name: torch.cat([row[name] for row in rows])[None] for name in "xy"}
    trainer = quiet(
        compute_loss=lambda net, b: (net.layers(b["x"]) - b["y"]) ** 2, optimizer=plain_sgd
    )
    trainer.fit(net, [batch])
    return [*flat(net), trainer.history[-1]["train_loss"]]


def unfrozen(rank, ranks, wrap=lambda net: net):
    net, (whole,) = new_net(), batches([6])
    net.layers[0].requires_grad_(False)
    thaw = Hooks(lambda state: net.requires_grad_() is None)
    trainer = quiet(callbacks=[thaw], optimizer=plain_sgd, accumulate_batches=2)
    trainer.fit(wrap(net), [{name: rows[rank::ranks] for name, rows in whole.items()}] * 4)
    return flat(net)


def grown():
    def grow(state):
        if state.epoch == 1:
            net.layers.append(torch.nn.Linear(1, 1))
            state.optimizer.add_param_group({"params": net.layers[-1].parameters()})

    net = new_net()
    torch.manual_seed(rank)
    options = {"checkpoint_path": f"{sys.argv[1]}/grown.pt", "seed": None}
    quiet(callbacks=[Hooks(epoch=grow)], **options).fit(net, batches(seed=rank))
    return flat(net)


def watched():
    """Only rank 0 knows the monitored value."""

    def add(state):
        if rank == 0:
            state.history[-1]["f1"] = [1, 3, 2, 4][state.epoch - 1]

    trainer = quiet(epochs=4, monitor="f1", maximize=True, patience=1, callbacks=[Hooks(epoch=add)])
    trainer.fit(new_net(), batches(seed=rank))
    return len(trainer.history)


def own_buffers():
    net = new_net(norm=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.13 has a second name for it.
        parallel = DistributedDataParallel(net, broadcast_buffers=False)
    quiet().fit(parallel, batches(seed=rank))
    return net.layers[1].running_mean.tolist()


def masked(rank, ranks):
    """Only rank 1 has elements that count."""

    def compute_loss(net, batch):
        mask = torch.full((4, 1), float(rank == 1))
        return {"loss": (net(**batch) * mask).sum() / mask.sum(), "weight": mask.sum()}

    quiet(compute_loss=compute_loss, optimizer=plain_sgd, epochs=1).fit(
        net := new_net(), batches()[:2]
    )
    return flat(net)


def with_temperature(rank, ranks):
    """The optimizer has a parameter outside the network, which each rank starts otherwise."""
    net, scale, (whole,) = new_net(), torch.nn.Parameter(torch.tensor(1.0 + rank)), batches([6])
    trainer = quiet(
        compute_loss=lambda net, b: (scale * net(b["x"]) - b["y"]) ** 2,
        optimizer=lambda parameters: torch.optim.SGD([*parameters, scale], 0.05),
    )
    trainer.fit(net, [{name: rows[rank::ranks] for name, rows in whole.items()}] * 2)
    return [*flat(net), scale.item()]


def padded_validation():
    """One sample in five is right, and it is the one that the sampler would pad with."""
    data = [1.0, 0.0, 0.0, 0.0, 0.0]
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False))
    trainer = quiet(epochs=1, compute_loss=lambda net, b: {"loss": net.bias.sum(), "accuracy": b})
    trainer.fit(net := torch.nn.Linear(1, 1), [torch.ones(1)], loader)
    return trainer.history[0]["validation_accuracy"], trainer.evaluate(net, loader)["accuracy"]


def refusal(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, RuntimeError, KeyError) as error:
        return f"{type(error).__name__}: {error}"


def stage(path, where):
    """Each rank has a layer of its own, under the same names. Return its weight, restored."""
    for value in float(rank), -1:
        layer = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(layer.weight, value)
        optimizer = torch.optim.SGD(layer.parameters(), 1)
        parts = {"parts": {}, where: {"stage": layer, "optimizer": optimizer}}
        Checkpoint(path, **parts).save()
    return layer.weight.item()


def failing_validation(path):
    class Failing(list):
        def __iter__(self):
            raise KeyError("missing")

    message = refusal(quiet(checkpoint_path=path).fit, new_net(), batches(), Failing(batches()))
    return message, torch.load(path, weights_only=True)["step"]


def saves_alone(path, every):
    checkpoint = Checkpoint(path, {}, every=every)
    try:
        for _ in checkpoint.steps(3):
            if rank == 0:
                checkpoint.save()
    except RuntimeError as error:
        return str(error)


def timed(path):
    """Rank 0's clock jumps in step 2, and the others' in step 4. Return the step that is saved."""
    now, exchanges = [0], []
    counting = mock.patch.object(
        torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce
    )
    with mock.patch("time.monotonic", side_effect=lambda: now[0]), counting as all_reduce:
        checkpoint = Checkpoint(path, {}, every=timedelta(minutes=1))
        for step in checkpoint.steps(9):
            now[0] += 60 * (step == (4 if rank else 2))
            exchanges.append(all_reduce.call_count)
            if step == 7:
                break
    return torch.load(path, weights_only=True)["step"], exchanges[-1] - exchanges[-2]


class Shards:
    def __iter__(self):
        shards = random.sample(range(30), 30)
        rows = (20 * shard + row for shard in shards for row in np.random.permutation(20))
        return ({"x": [row] * 3, "y": [0.0]} for row in map(float, rows))


def from_shards(count):
    """Return the rows that this rank trains on, and those that it validates on."""
    seen = {True: [], False: []}

    def note(net, batch):
        seen[net.training] += batch["x"][:, 0].tolist()
        return net(**batch)

    class Plain(RegressionEstimator):
        def create_transformation(self):
            return Identity()

    trainer = quiet(epochs=1, batch_size=50, num_batches_per_epoch=count, compute_loss=note)
    Plain(trainer).train(Shards(), Shards())
    return list(seen.values())


def recomputing(reentrant, wrap=lambda net: net):
    class Net(torch.nn.Sequential):
        def forward(self, x, y):
            return (recomputed(self[1], self[0](x), use_reentrant=reentrant) - y).square().mean()

    net = Net(new_net().layers[0], new_net().layers[-1])
    quiet().fit(wrap(net), batches(seed=rank))
    return flat(net)


def own_loop(path, until=None):
    """Return the weights of a network too large to be pickled whole, and a part of this rank's."""
    torch.manual_seed(0)
    net, seen = torch.nn.Linear(100, 100), torch.nn.BatchNorm1d(100)
    net.unused = torch.nn.Parameter(torch.zeros(1))  # If DDP finds none, it warns.
    parallel = DistributedDataParallel(net, find_unused_parameters=True)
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
    results["one more batch"] = steps(batches([4] * (5 + rank % 2), rank), accumulate_batches=2)
    results["one stops"] = steps(
        batches(seed=rank), Hooks(lambda state: rank == 1 and state.step == 3)
    )
    results["one stops later"] = steps(
        batches(seed=rank), Hooks(epoch=lambda _: rank == 1), progress=bar
    )
    results["bar"] = bar.n
    results["exchanges"] = [exchanges()]
    results["after validation"] = after_validation()
    results["by tokens"] = [by_tokens(rank, ranks, accumulate) for accumulate in (1, 2)]
    results["by elements"] = [by_elements(rank, ranks)]
    results["unfrozen"] = [unfrozen(rank, ranks), unfrozen(rank, ranks, DistributedDataParallel)]
    results["grown"] = grown()
    results["watched"] = watched()
    results["temperature"] = [with_temperature(rank, ranks)]
    results["padded"] = padded_validation()
    uneven = batches([4] * (2 if rank else 10))
    results["uneven"] = [refusal(quiet().fit, new_net(), data) for data in (uneven, Stream(uneven))]
    split = table()[rank::ranks]
    results["split"] = [
        refusal(RegressionEstimator().train, data) for data in (split, Stream(split))
    ]
    results["shared stage"] = refusal(stage, f"{sys.argv[1]}/shared.pt", "parts")
    results["own stage"] = stage(f"{sys.argv[1]}/stage.pt", "per_rank")
    results["failing validation"] = failing_validation(f"{sys.argv[1]}/failing.pt")
    results["own buffers"] = own_buffers()
    results["masked"] = masked(rank, ranks)
    results["saves alone"] = [saves_alone(f"{sys.argv[1]}/{n}.pt", n) for n in (None, 1)]
    results["timed"] = timed(f"{sys.argv[1]}/timed.pt")
    results["shards"] = [*from_shards(None), *from_shards(12 // ranks)]
    results["recomputing"] = [recomputing(False), recomputing(True, DistributedDataParallel)]
    results["exchanges"].append(exchanges(lambda net: torch.compile(net, backend="eager")))
    own_loop(f"{sys.argv[1]}/run.pt", until=5)
    results["own loop"] = [own_loop(f"{sys.argv[1]}/run.pt"), own_loop(None)]
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))

    data = batches(seed=rank)
    data[2]["y"][0] = np.nan if rank == 1 else 0
    steps(data)
