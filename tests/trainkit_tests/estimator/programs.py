"""Training programs that are drawn at random, and can be stopped and started again."""

import contextlib
import importlib.util
import math
import random
import signal
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

import trainkit_estimator as kit

from .loops import Noisy, global_seed
from .models import DEVICE, Hooks, Stream, new_net, quiet
from .restarts import TERMINATED, Killed


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class OwnNoise(Noisy):
    def __init__(self, size, rng):
        super().__init__(size)
        self.rng = rng

    def noise(self):
        return self.rng.random()


class Flowing(IterableDataset):
    def __init__(self, size):
        self.data = Noisy(size)

    def __iter__(self):
        return (self.data[row] for row in range(len(self.data)))


class Drawing:
    """A sampler that draws each index only as it is asked for."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (random.randrange(self.size) for _ in range(self.size))


class Reshuffling:
    """A sampler that shuffles its own list, so each order depends on the one before."""

    def __init__(self, size):
        self.rows = list(range(size))

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class Prefetching:
    """A wrapper that stays one batch ahead, as timm's and accelerate's do."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = []
        for batch in self.loader:
            yield from held
            held = [batch]
        yield from held


def ours(size, kind, noise, batches):
    def load(entry):
        return {"x": x[entry["row"]] + noise(), "y": x[entry["row"]].sum(0, keepdim=True)}

    x = Noisy(size).x
    entries = kind([{"row": row} for row in range(size)])
    return kit.TrainDataLoader(entries, kit.AdhocTransform(load), 4, None, batches)


def sampled(size):
    return DataLoader(data := Noisy(size), 4, sampler=RandomSampler(data, generator=seeded(2)))


def shared_out(size):
    data = Noisy(size * world_size())
    return DataLoader(data, 4, sampler=DistributedSampler(data, world_size(), rank()))


def torchdata(size):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(size), 4, shuffle=True, generator=seeded(4))


def chunks(size):
    from trainkit_chunks import ShuffledBatches

    x = Noisy(size).x
    return ShuffledBatches((x, x[:, :1]), 4, seed=0, workers=0, transform=as_tensors)


def as_tensors(batch):
    return [torch.as_tensor(part) for part in batch]


def with_workers(size, **options):
    return DataLoader(Noisy(size), 4, shuffle=True, num_workers=1, **options)


def torch_noise():
    return torch.rand(()).item()


# Each is built from the number of its samples.
LOADERS = {
    "list": lambda size: list(DataLoader(OwnNoise(size, random.Random(0)), 4)),
    "shuffled": lambda size: DataLoader(Noisy(size), 4, shuffle=True),
    "generator": lambda size: DataLoader(Noisy(size), 4, shuffle=True, generator=seeded(1)),
    "sampler's generator": sampled,
    "dataset's generator": lambda size: DataLoader(OwnNoise(size, np.random.default_rng(0)), 4),
    "workers": with_workers,
    "workers and generator": lambda size: with_workers(size, generator=seeded(1)),
    "ours": lambda size: ours(size, list, torch_noise, 4),
    "ours, one pass": lambda size: ours(size, list, random.random, None),
    "torchdata": torchdata,
    "chunks": chunks,
    "workers and dataset's generator": lambda size: DataLoader(
        OwnNoise(size, np.random.default_rng(0)), 4, num_workers=1
    ),
    "wrapper": lambda size: Prefetching(DataLoader(Noisy(size), 4, shuffle=True)),
    "lazy sampler": lambda size: DataLoader(Noisy(size), 4, sampler=Drawing(size)),
    "reshuffling sampler": lambda size: DataLoader(Noisy(size), 4, sampler=Reshuffling(size)),
    "distributed sampler": shared_out,
    "iterable dataset": lambda size: DataLoader(Flowing(size), 4),
    "our stream": lambda size: ours(size, Stream, float, 4),
    "our random stream": lambda size: ours(size, Stream, torch_noise, 4),
    "our random stream, one pass": lambda size: ours(size, Stream, np.random.rand, None),
}
NEEDS = {"torchdata": "torchdata", "chunks": "trainkit_chunks"}
# These have no length, so nobody knows that a batch is the last, and a resumed epoch may be empty.
ENDS_UNSEEN = "lazy sampler", "iterable dataset", "our random stream, one pass"
VALIDATIONS = None, "list", "shuffled", "generator", "dataset's generator", "chunks", "ours"
# For a loop that gives each epoch a loader of its own.
RENEWALS = {
    "by epoch": lambda size, epoch: DataLoader(Noisy(size), 4, True, generator=seeded(epoch)),
}


class Stop(NamedTuple):
    epoch: int
    share: float  # Of the epoch's batches. With 1 it is in the last, and with more in validation.
    how: str  # By a "crash" of all ranks, by "SIGTERM" to all, or by "SIGTERM to the last rank".


def draw_stop(rng, program, epochs):
    how = rng.choice(["crash", "crash", "SIGTERM", "SIGTERM to the last rank"])
    if program["validation"] and program["loop"] != "steps" and rng.random() < 0.4:
        # There SIGTERM ends a rank at once, and here no launcher would end the other.
        return Stop(rng.choice(epochs), 2, how.removesuffix(" to the last rank"))
    return Stop(rng.choice(epochs), rng.choice([rng.random(), 1]), how)


def draw(seed):
    """Return a program's settings, and for each of its runs the length and the stop."""
    rng = random.Random(seed)
    loop = rng.choice(["trainer", "trainer", "epochs", "epochs", "epochs", "steps"])
    program = {
        "loop": loop,
        "ranks": rng.choice([1, 1, 2]),
        "loader": rng.choice(list(LOADERS)),
        "size": rng.choice([9, 12, 18]),
        "validation": rng.choice(VALIDATIONS if loop == "trainer" else VALIDATIONS[:4]),
        "has validation block": rng.random() < 0.5,
        "group": rng.choice([1, 1, 2, 3]),
        "steps": rng.choice([None, None, 2, 5]),
        "every": rng.choice([None, 1, 1, 2, 3]),
        "background": rng.random() < 0.2,
        "dropout": rng.choice([0, 0.3]),
        "drifts": rng.random() < 0.7,
        "shares buffers": rng.random() < 0.4,
        "seed": rng.choice([0, 0, 0, None]),
    }
    if loop == "epochs" and rng.random() < 0.25:
        program |= {"loader": rng.choice(list(RENEWALS)), "steps": None}
    runs, done = [], 0
    for length in sorted(rng.choices([1, 2, 3, 4], k=rng.choice([1, 2, 3]))):
        epochs = range(done + 1, length + 1)  # With none, the run is found finished.
        count = rng.choice([0, 1, 2, 3]) if epochs else 0
        stops = sorted(draw_stop(rng, program, epochs) for _ in range(count))
        runs += [(length, stop) for stop in [*stops, None]]
        done = length
    return program, runs


def missing_libraries(program):
    needed = (NEEDS.get(program[name]) for name in ("loader", "validation"))
    return [name for name in needed if name and not importlib.util.find_spec(name)]


class Course:
    """Follows a run and stops it. From the uninterrupted run it learns where the epochs end."""

    def __init__(self, stop, last_steps):
        self.stop = stop
        self.last_steps = last_steps  # By epoch.

    def in_steps(self, epoch, first, last):
        if self.stop is None:
            self.last_steps[epoch] = max(last, self.last_steps.get(epoch, 0))
        elif self.stop.epoch == epoch:
            start = self.last_steps.get(epoch - 1, 0)
            step = start + math.ceil(self.stop.share * (self.last_steps[epoch] - start))
            if first <= step <= last:
                self.stop_now()

    def in_validation(self, epoch):
        if self.stop and self.stop.epoch == epoch and self.stop.share > 1:
            self.stop_now()

    def stop_now(self):
        if self.stop.how == "crash":
            raise Killed
        if self.stop.how == "SIGTERM" or rank() == world_size() - 1:
            assert callable(signal.getsignal(signal.SIGTERM)), "It would end the tests"
            signal.raise_signal(signal.SIGTERM)


def new_network(program):
    """Return the network, and what trains it on these ranks."""

    def drift(layers, arguments):  # In validation too, and otherwise on each rank.
        (x,) = arguments
        layers.drift += 0.01 * (x.mean() + rank())
        return x + layers.drift

    net = new_net(dropout=program["dropout"], norm=program["size"] == 12 and world_size() == 1)
    if program["drifts"]:
        net.layers.register_buffer("drift", torch.zeros(()))
        net.layers.register_forward_pre_hook(drift)
    net.to(DEVICE)
    if world_size() == 1 or (program["loop"] == "trainer" and program["shares buffers"]):
        return net, net
    return net, DistributedDataParallel(net, broadcast_buffers=program["shares buffers"])


def fit(program, path, length, course, net, wrapped):
    def on_step(state):
        now["epoch"] = state.epoch
        course.in_steps(state.epoch, state.step, state.step)

    def after_forward(*_):
        if not net.training:
            course.in_validation(now["epoch"])

    now = {"epoch": None}
    net.register_forward_hook(after_forward)
    saves = {
        "checkpoint_every": program["every"],
        "checkpoint_in_background": program["background"],
    }
    trainer = quiet(
        epochs=length,
        seed=program["seed"],
        learning_rate=0.05,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        scheduler_every="update",
        accumulate_batches=program["group"],
        steps_per_epoch=program["steps"],
        callbacks=[Hooks(on_step)],
        checkpoint_path=path,
        **saves,
    )
    validation = program["validation"] and LOADERS[program["validation"]](8)
    trainer.fit(wrapped, LOADERS[program["loader"]](program["size"]), validation)
    return trainer.history


def own_loop(program, path, length, course, net, wrapped):
    def loss_of(network, batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return network(x.to(DEVICE) + augmenting.random(), y.to(DEVICE)).mean()

    def update(epoch, group):
        course.in_steps(epoch, checkpoint.step - len(group) + 1, checkpoint.step)
        optimizer.zero_grad()
        for batch in group:
            # On the lazy device, a product of two scalars would have float64 gradients.
            loss = (notes["scale"] * local["scale"] * loss_of(wrapped, batch).expand(2)).mean()
            loss.backward()
            losses.append(loss.item())
            notes["total"] += loss.detach()
        optimizer.step()

    @torch.no_grad()
    def validate(epoch, batches):
        bias = net.layers[0].bias
        trained = bias.clone()
        bias.zero_()  # As an average is swapped in.
        for batch in batches:
            losses.append(loss_of(net, batch).item())
            course.in_validation(epoch)
        bias.copy_(trained)

    optimizer, local = torch.optim.Adam(net.parameters(), 0.05), {"scale": 1}
    losses, augmenting = [], random.Random(5)
    notes = {"scale": 1, "total": torch.zeros((), device=DEVICE)}
    validation = program["validation"] and LOADERS[program["validation"]](8)
    has_block = validation is not None and program["has validation block"]
    parts = {"net": wrapped, "optimizer": optimizer, "losses": losses, "notes": notes}
    parts |= {"augmenting": augmenting, "order": getattr(validation, "generator", None)}
    options = {name: program[name] for name in ("seed", "every", "background")}
    size, group = program["size"], program["group"]
    renew = RENEWALS.get(program["loader"])
    loader = None if renew else LOADERS[program["loader"]](size)
    checkpoint = kit.Checkpoint(path, parts, **options)
    if program["loop"] == "steps":
        for batches in checkpoint.steps(length * 2 * group, loader, group=group):
            update(math.ceil(checkpoint.step / (2 * group)), batches)
        return losses, notes["total"].item()
    for epoch in checkpoint.epochs(length):
        notes["scale"] *= 0.9  # The code before `batches` runs again in a resumed epoch.
        local["scale"] = 1 + random.random() + augmenting.random()
        loader = renew(size, epoch) if renew else loader
        step_before = checkpoint.step
        for batches in checkpoint.batches(loader, steps=program["steps"], group=group):
            update(epoch, batches)
        notes["scale"] *= 1 + augmenting.random()  # So does this, if the run stops in the block.
        if has_block:
            with checkpoint.validation(validation) as batches:
                validate(epoch, batches)
        else:
            assert checkpoint.step > step_before or program["loader"] in ENDS_UNSEEN, "It is empty"
            validate(epoch, validation or ())
    return losses, notes["total"].item()


@contextlib.contextmanager
def as_a_process(seed):
    """Stand for a process that a crash or SIGTERM may end. Its handlers end with it."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGCHLD") if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        with global_seed(seed), contextlib.suppress(Killed):
            yield
    except SystemExit as exit_:
        if exit_.code != TERMINATED:
            raise
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run(program, path, length, course, process):
    """Return this rank's weights, buffers and history, or None if it was stopped."""
    if world_size() > 1:
        distributed.barrier()  # Rank 0 has written the file by now.
    is_new = not path.exists()
    net, wrapped = new_network(program)
    loop = fit if program["loop"] == "trainer" else own_loop
    with as_a_process(0 if is_new else process):
        history = loop(program, path, length, course, net, wrapped)
        return [weight.cpu().tolist() for weight in net.state_dict().values()], history
    return None


def outcome(program, runs, path):
    """Return whether the runs ended as an uninterrupted one does, and what they were warned of."""
    last_steps = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        alone = run(program, path.with_suffix(".whole"), runs[-1][0], Course(None, last_steps), 0)
        for process, (length, stop) in enumerate(runs, 1):
            resumed = run(program, path, length, Course(stop, last_steps), process)
    told = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return [alone is not None and resumed == alone, told]
