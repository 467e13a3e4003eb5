"""ShuffledBatches beside a DataLoader that reads one sample at a time."""

import functools
import itertools
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from measure import peak_megabytes, print_peak, race, report

from trainkit_chunks import ShuffledBatches

SAMPLES, FEATURES, BATCH = 50_000, 256, 128
GZIP = {"chunks": (256, FEATURES), "compression": "gzip", "compression_opts": 1}
SMALL = 32, "MiB"


def store(path, times=1, **options):
    values = np.random.default_rng(0).normal(size=(SAMPLES, FEATURES)).astype(np.float32)
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (times * SAMPLES, FEATURES), "f4", **options)
        for start in range(0, len(x), SAMPLES):
            x[start : start + SAMPLES] = values
        file["y"] = np.arange(len(x)) * 10 // len(x)
    return path


def epoch(path, **options):
    """Return the seconds for a batch, over a whole epoch."""
    with h5py.File(path) as file:
        start = time.perf_counter()
        count = sum(1 for _ in ShuffledBatches(file["x"], BATCH, **options))
        return (time.perf_counter() - start) / count


def per_sample(path, batches):
    """Likewise, but over the first few batches: each costs the same."""
    from torch.utils.data import DataLoader

    with h5py.File(path) as file:
        loader = iter(DataLoader(file["x"], BATCH, shuffle=True))
        next(loader)
        start = time.perf_counter()
        count = sum(1 for _ in itertools.islice(loader, batches))
        return (time.perf_counter() - start) / count


def resuming(path):
    def first_batch(ranks):
        with h5py.File(path) as file:
            loader = ShuffledBatches(file["x"], BATCH, seed=0, memory=SMALL, world_size=ranks)
            start = time.perf_counter()
            loader.load_state_dict(state)
            batches = iter(loader)
            next(batches)
            return time.perf_counter() - start

    with h5py.File(path) as file:
        old = ShuffledBatches(file["x"], BATCH, seed=0, memory=SMALL, world_size=8)
        sum(map(len, itertools.islice(old, len(old) // 2)))
        state = old.state_dict()
    runs = {f"on {ranks} ranks": functools.partial(first_batch, ranks) for ranks in (8, 6)}
    report("The first batch after half an epoch on 8 ranks", race(runs), 1, "1", "s")


def entropy(batches):
    shares = [np.unique(labels, return_counts=True)[1] / len(labels) for labels in batches]
    return np.mean([-(share * np.log2(share)).sum() for share in shares])


def main(folder):
    for name, options, batches, goal in ("contiguous", {}, 300, 20), ("gzip", GZIP, 10, 150):
        path = store(folder / f"{name}.h5", **options)
        contenders = {
            "trainkit": functools.partial(epoch, path),
            "trainkit, in 32 MiB": functools.partial(epoch, path, memory=SMALL),
            "DataLoader": functools.partial(per_sample, path, batches),
        }
        title, goal = f"A batch from {name} HDF5", f"the DataLoader takes {goal} times as long"
        report(title, race(contenders, rounds=7), 1, goal)

    for memory in SMALL, (256, "MiB"):
        runs = {
            f"{n} workers": functools.partial(epoch, path, memory=memory, workers=n) for n in (2, 1)
        }
        title = f"A batch from gzip HDF5, in {memory[0]} MiB"
        report(title, race(runs, rounds=7), 1, "1 worker takes 1.5 times as long")

    tenfold = store(folder / "tenfold.h5", 10, **GZIP)
    resuming(tenfold)
    print("\nTen sorted classes in gzip chunks, in 32 MiB\n  goal: 3.15 bits a batch; 32 MB")
    idle = peak_megabytes(__file__, path, "idle")
    for each in path, tenfold:
        with h5py.File(each) as file:
            loader = ShuffledBatches((file["x"], file["y"]), BATCH, seed=0, memory=SMALL)
            bits, count = entropy(labels for _, labels in loader), len(file["y"])
        peak = peak_megabytes(__file__, each, "epoch") - idle
        print(f"  {count:>9,} samples: {bits:.2f} bits; peak memory {peak:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        with h5py.File(sys.argv[1], rdcc_nbytes=0) as file:  # HDF5's cache is not in our budget.
            loader = ShuffledBatches(file["x"], BATCH, memory=SMALL)
            sum(map(len, loader if sys.argv[2] == "epoch" else [file["x"][0]]))
        print_peak()
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
