"""Training programs that are drawn at random, and can be killed and started again."""

import random
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import trainkit_estimator as kit

from .loops import Noisy, global_seed
from .models import DEVICE, Hooks, Stream, new_net, quiet


class Killed(BaseException):
    pass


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
    "iterable dataset": lambda size: DataLoader(Flowing(size), 4),
    "our stream": lambda size: ours(size, Stream, float, 4),
    "our random stream": lambda size: ours(size, Stream, torch_noise, 4),
    "our random stream, one pass": lambda size: ours(size, Stream, np.random.rand, None),
}
NEEDS = {"torchdata": "torchdata", "chunks": "trainkit_chunks"}
VALIDATIONS = None, "list", "shuffled", "generator", "dataset's generator", "chunks", "ours"
# For a loop that gives each epoch a loader of its own.
RENEWALS = {
    "by epoch": lambda size, epoch: DataLoader(Noisy(size), 4, True, generator=seeded(epoch)),
}


def draw(seed):
    """Return a program's settings, and for each of its runs the length and the step of its kill."""
    rng = random.Random(seed)
    loop = rng.choice(["trainer", "trainer", "epochs", "epochs", "steps"])
    program = {
        "loop": loop,
        "loader": rng.choice(list(LOADERS)),
        "size": rng.choice([9, 12, 18]),
        "validation": rng.choice(VALIDATIONS if loop == "trainer" else VALIDATIONS[:4]),
        "group": rng.choice([1, 1, 2, 3]),
        "steps": rng.choice([None, None, 2, 5]),
        "every": rng.choice([None, 1, 1, 2, 3]),
        "background": rng.random() < 0.2,
        "dropout": rng.choice([0, 0.3]),
        "seed": rng.choice([0, 0, 0, None]),
    }
    if loop == "epochs" and rng.random() < 0.25:
        program |= {"loader": rng.choice(list(RENEWALS)), "steps": None}
    lengths = sorted(rng.choices([1, 2, 3, 4], k=rng.choice([1, 2, 3])))
    runs = []
    for length in lengths:
        kills = sorted(rng.choices(range(1, 4 * length + 1), k=rng.choice([0, 1, 2])))
        runs += [(length, kill) for kill in [*kills, None]]
    return program, runs


def fit(program, path, length, kill, net):
    def on_step(state):
        if state.step == kill:
            raise Killed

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
    trainer.fit(net, LOADERS[program["loader"]](program["size"]), validation)
    return trainer.history


def own_loop(program, path, length, kill, net):
    def loss_of(batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return net(x.to(DEVICE) + augmenting.random(), y.to(DEVICE)).mean()

    def update(group):
        if checkpoint.step - len(group) < (kill or 0) <= checkpoint.step:
            raise Killed
        optimizer.zero_grad()
        loss = notes["scale"] * local["scale"] * sum(map(loss_of, group))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        notes["total"] += loss.detach()

    optimizer, local = torch.optim.Adam(net.parameters(), 0.05), {"scale": 1}
    losses, notes, augmenting = (
        [],
        {"scale": 1, "total": torch.zeros((), device=DEVICE)},
        random.Random(5),
    )
    validation = program["validation"] and LOADERS[program["validation"]](8)
    parts = {"net": net, "optimizer": optimizer, "losses": losses, "notes": notes}
    parts |= {"augmenting": augmenting, "order": getattr(validation, "generator", None)}
    options = {name: program[name] for name in ("seed", "every", "background")}
    size, group = program["size"], program["group"]
    renew = RENEWALS.get(program["loader"])
    loader = None if renew else LOADERS[program["loader"]](size)
    checkpoint = kit.Checkpoint(path, parts, **options)
    if program["loop"] == "steps":
        for batches in checkpoint.steps(length * 2 * group, loader, group=group):
            update(batches)
        return losses, notes["total"].item()
    for epoch in checkpoint.epochs(length):
        notes["scale"] *= 0.9  # The code before `batches` runs again in a resumed epoch.
        local["scale"] = 1 + random.random() + augmenting.random()
        loader = renew(size, epoch) if renew else loader
        for batches in checkpoint.batches(loader, steps=program["steps"], group=group):
            update(batches)
        with torch.no_grad():
            losses += [loss_of(batch).item() for batch in validation or ()]
    return losses, notes["total"].item()


def run(program, path, length, kill, process):
    """Return the weights and the history, or None if it was killed."""
    net = new_net(dropout=program["dropout"], norm=program["size"] == 12).to(DEVICE)
    is_new = not path.exists()
    with global_seed(0 if is_new else process):
        try:
            history = (fit if program["loop"] == "trainer" else own_loop)(
                program, path, length, kill, net
            )
        except Killed:
            return None
    return [weight.cpu().tolist() for weight in net.state_dict().values()], history


def outcome(program, runs, path):
    """Return whether the runs ended as an uninterrupted one does, and what they were warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        alone = run(program, path.with_suffix(".whole"), runs[-1][0], None, 0)
        for process, (length, kill) in enumerate(runs, 1):
            resumed = run(program, path, length, kill, process)
    told = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return resumed == alone, told
