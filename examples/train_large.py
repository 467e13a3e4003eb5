"""Trains a classifier from an HDF5 file several times its memory budget, then scores the file.

Run it with `python`, or with `torchrun --standalone --nproc-per-node=2`. Kill it at any time:
started again, it goes on from its checkpoint, and ends with the same weights. After SIGTERM it
loses no step.
"""

import argparse
import functools
import gc
import os
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed.nn  # Imported after the group starts, it would keep that from ending.
from torch import nn

from trainkit_chunks import ShuffledBatches, map_chunks
from trainkit_estimator import Trainer
from trainkit_metrics import MetricLogger
from trainkit_progress import PauseAwareTqdm

FEATURES, CLASSES = 256, 10


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, CLASSES)
        )

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.layers(x), y)


def make_file(path, samples):
    """Write noisy samples, sorted by class: the worst order for a shuffle buffer."""
    rng, unfinished = np.random.default_rng(0), path.with_suffix(".tmp")
    centres = rng.normal(0, 0.25, (CLASSES, FEATURES))
    labels = np.arange(samples) * CLASSES // samples
    with h5py.File(unfinished, "w") as file:
        file["y"] = labels
        options = {"chunks": (32, FEATURES), "compression": "lzf"}
        x = file.create_dataset("x", (samples, FEATURES), "f4", **options)
        for start in range(0, samples, 4096):
            x[start : start + 4096] = rng.normal(centres[labels[start : start + 4096]])
    unfinished.replace(path)


def score(net, file, held_out, path, **options):
    @torch.no_grad()
    def classify(block):
        return net.layers(torch.from_numpy(block)).argmax(1)

    net.cpu().eval()
    with h5py.File(path, "w") as scores:
        guesses = scores.create_dataset("guess", file["y"].shape, "u1")
        map_chunks(classify, file["x"], guesses, **options)
        return np.mean((guesses[...] == file["y"][...])[held_out])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=100_000, help="of 1 kB, in a new file")
    parser.add_argument("--memory", type=float, default=16, help="each loader's budget, in MiB")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="or auto, or cuda")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    args = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.set_num_threads(1)

    if rank == 0 and not (args.out / "large.h5").exists():
        args.out.mkdir(parents=True, exist_ok=True)
        make_file(args.out / "large.h5", args.samples)
    logger, bar = MetricLogger(), functools.partial(PauseAwareTqdm, log_interval=30)
    trainer = Trainer(
        args.epochs,
        device=args.device,
        seed=0,
        progress=bar,
        logger=logger,
        checkpoint_path=args.out / f"large-{ranks}.pt",
        checkpoint_every=200,
    )
    if ranks > 1:  # The trainer would start the group, but the others must wait for the file.
        is_cuda = trainer.device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(trainer.device)  # Else each rank's barrier is on GPU 0.
        torch.distributed.init_process_group("nccl" if is_cuda else "gloo")
        torch.distributed.barrier()

    with h5py.File(args.out / "large.h5") as file:
        data, memory = {"x": file["x"], "y": file["y"]}, (args.memory, "MiB")
        tenth = np.arange(len(file["y"])) // 32 % 10  # By chunks: a split reads only its own.
        shared = {"seed": 0, "memory": memory, "rank": rank, "world_size": ranks}
        training = ShuffledBatches(data, 128, mask=tenth > 1, **shared)
        validation = ShuffledBatches(data, 512, mask=tenth == 1, shuffle=False, **shared)
        torch.manual_seed(0)  # For the first weights.
        net = Classifier()
        trainer.fit(net, training, validation)
        logger.synchronize_between_processes()
        if ranks > 1:
            gc.collect()  # Frees the DDP wrapper: one that outlives the group can hang.
            torch.distributed.destroy_process_group()
        if rank == 0:
            print(f"Means over the run: {logger}")
            scores = args.out / "large-scores.h5"
            accuracy = score(net, file, tenth == 0, scores, memory=memory, progress=bar)
            print(f"Accuracy on the unseen tenth: {accuracy:.2%}. Wrote {scores}")


if __name__ == "__main__":
    main()
