"""Run by `test_other_ranks.py`, on another number of ranks each time. Usage: FOLDER STAGE.

Each drawn program is killed at each stage but the last. Each rank writes what it saw, as JSON.
"""

import importlib.util
import json
import logging
import os
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.nn
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_estimator import Checkpoint, Identity, TrainDataLoader
from trainkit_tests.estimator.models import Stream, new_net, quiet

STAGES = 2, 3, 1, 2  # The ranks.
EXACT = (
    "sampler",
    "workers",
    "nested",
    "ours",
    "ours by count",
    "stream",
    "stream by count",
    "chunks",
)
EPOCHS = 2
DRAWS = int(os.environ.get("TRAINKIT_DRAWS", 25)) * 3 // 5


class Killed(BaseException):
    pass


def draw(seed):
    rng, kinds = random.Random(seed), (*EXACT, "other")
    is_alike = seed // len(kinds) % 2 == 0  # The batch over all ranks stays 6.
    return {
        "loader": kinds[seed % len(kinds)],
        "loop": rng.choice(["trainer", "epochs", "steps"] if is_alike else ["trainer", "epochs"]),
        "is_alike": is_alike,
        "size": 48 if is_alike else rng.choice([48, 53, 61]),
        "batch sizes": {n: 6 // n if is_alike else rng.choice([2, 3, 4]) for n in (1, 2, 3)},
        "steps": [rng.choice([0, 1, 2, 3]) for _ in STAGES[1:]],  # That each killed stage takes.
    }


def new_loader(kind, size, batch_size, rank, ranks):
    entries = [{"row": row} for row in range(size)]
    if kind == "chunks":
        from trainkit_chunks import ShuffledBatches

        data = {"row": torch.arange(size).numpy()}
        return ShuffledBatches(data, batch_size, seed=0, rank=rank, world_size=ranks)
    if kind.startswith(("ours", "stream")):
        count = size // (batch_size * ranks) if kind.endswith("count") else None
        data = entries if kind.startswith("ours") else Stream(entries)
        return TrainDataLoader(data, Identity(), batch_size, None, count)
    sampler = DistributedSampler(entries, ranks, rank)
    if kind == "nested":
        return DataLoader(entries, batch_sampler=BatchSampler(sampler, batch_size, False))
    if kind == "other":
        return DataLoader(entries[rank::ranks], batch_size, shuffle=True)
    return DataLoader(entries, batch_size, sampler=sampler, num_workers=int(kind == "workers"))


def run(program, path, batch_size, most, rank=0, ranks=1):
    """Take at most `most` steps. Return the rows of each by epoch, random numbers, and results."""

    def compute_loss(net, batch):
        if len(seen) == most:
            raise Killed
        rows = torch.as_tensor(batch["row"])
        seen.append([epoch_now(), rows.tolist()])
        draws.extend([random.random(), torch.rand((), dtype=torch.float64).item()])
        x = (rows[:, None] * torch.tensor([1, 2, 3])).sin()
        return {"loss": net(x, x[:, :1]).mean(), "row": rows.double().mean()}

    def update(batch):
        optimizer.zero_grad()
        compute_loss(net, batch)["loss"].backward()
        for parameter in net.parameters() if ranks > 1 else ():
            distributed.all_reduce(parameter.grad.div_(ranks))
        optimizer.step()
        notes["updates"] += 1

    def epoch_now():
        return len(trainer.history) + 1 if program["loop"] == "trainer" else notes["epoch"]

    loader = new_loader(program["loader"], program["size"], batch_size, rank, ranks)
    net, seen, draws, notes = new_net(), [], [], {"updates": 0, "epoch": 1}
    saves = {"checkpoint_path": path, "checkpoint_every": 1} if path else {}
    trainer = quiet(epochs=EPOCHS, compute_loss=compute_loss, learning_rate=0.01, **saves)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    try:
        if program["loop"] == "trainer":
            trainer.fit(net, loader)
        else:
            parts = {"net": net, "optimizer": optimizer, "notes": notes}
            checkpoint = Checkpoint(path, parts, seed=0, every=1)
            if program["loop"] == "steps":
                for batch in checkpoint.steps(EPOCHS * 8, loader):
                    notes["epoch"] = (checkpoint.step + 7) // 8
                    update(batch)
            else:
                for notes["epoch"] in checkpoint.epochs(EPOCHS):
                    for batch in checkpoint.batches(loader):
                        update(batch)
    except Killed:
        pass
    weights = [x for weight in net.parameters() for x in weight.flatten().tolist()]
    return {"seen": seen, "draws": draws, "weights": weights, "history": trainer.history}


def own_parts(path):
    mine = {"rank": None}
    checkpoint = Checkpoint(path, {}, per_rank={"mine": mine})
    found, mine["rank"] = mine["rank"], rank
    return {"rank": found, "steps": list(checkpoint.steps(2 * stage + 2))}


def noting(function, *arguments):
    """Return what the function does, with what it warns of and what it logs."""
    lines = []
    logger = logging.getLogger("trainkit_estimator")
    logger.filters = [lambda record: lines.append(record.getMessage())]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments) or {}
    told = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return {**result, "told": told, "logged": lines}


if __name__ == "__main__":
    folder, stage = Path(sys.argv[1]), int(sys.argv[2])
    rank, ranks = int(os.environ.get("RANK", 0)), STAGES[stage]
    if ranks > 1:
        distributed.init_process_group("gloo")
    results = {}
    for seed in range(DRAWS):
        program = draw(seed)
        if program["loader"] != "chunks" or importlib.util.find_spec("trainkit_chunks"):
            most = [*program["steps"], None][stage]
            settings = folder / f"{seed}.pt", program["batch sizes"][ranks], most, rank, ranks
            results[seed] = noting(run, program, *settings)
    results["own parts"] = noting(own_parts, folder / "own.pt")
    (folder / f"{stage} {rank}.json").write_text(json.dumps(results))
    if ranks > 1:
        distributed.barrier()
    os._exit(0)
