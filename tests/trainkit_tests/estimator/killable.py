"""A training script for `test_kills.py`, alone or on several ranks.

Usage: killable.py FOLDER LOADER [WHEN]. At WHEN, one rank dies of SIGKILL.
"""

import io
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_estimator import Identity, TrainDataLoader
from trainkit_tests.estimator.models import Hooks, batches, new_net, quiet

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
folder, kind, when = Path(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def loader():
    (whole,) = batches([60])
    x, y = whole["x"], whole["y"]
    if kind == "ours":
        return TrainDataLoader([{"x": a, "y": b} for a, b in zip(x, y)], Identity(), 4, None, 5)
    if kind == "shuffled":
        from trainkit_chunks import ShuffledBatches

        return ShuffledBatches((x, y), 4, seed=0, rank=RANK, world_size=RANKS)
    data = TensorDataset(x, y)
    order = {"sampler": DistributedSampler(data, RANKS, RANK)} if RANKS > 1 else {"shuffle": True}
    return DataLoader(data, 4, num_workers=1, collate_fn=jitter, **order)


def jitter(samples):
    x, y = map(torch.stack, zip(*samples))
    return x + 0.01 * torch.randn_like(x) + 0.01 * np.random.rand(), y


class Validation(list):
    def __iter__(self):
        if when == "validation" and len(trainer.history) == 1 and RANK == RANKS - 1:
            die()
        return super().__iter__()


def save_half(content, file, save=torch.save, **options):
    if when != "saving" or len(trainer.history) < 2 or "shared" not in content:
        return save(content, file, **options)
    save(content, whole := io.BytesIO())
    file.write(whole.getvalue()[: whole.tell() // 2])
    file.flush()
    die()


def on_step(state):
    if when == "step" and state.step == 9 and RANK == RANKS - 1:
        die()


if __name__ == "__main__":
    torch.save = save_half
    trainer = quiet(
        epochs=30,
        learning_rate=0.1,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98),
        scheduler_every="update",
        accumulate_batches=2,
        patience=2,
        callbacks=[Hooks(on_step)],
        checkpoint_path=folder / "run.pt",
        checkpoint_every=3,
    )
    net = new_net(dropout=0.2, norm=True, width=64)
    trainer(net, None, loader(), Validation(batches([3, 3, 3, 1], seed=1)[RANK::RANKS]))
    weights = {name: value.tolist() for name, value in net.state_dict().items()}
    (folder / f"{RANK}.json").write_text(json.dumps([trainer.history, weights]))
