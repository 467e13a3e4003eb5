"""Resuming and saving, beside torchdata, accelerate, `torch.save` and `torch.load`."""

import argparse
import functools
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.nn  # Imported after the group starts, it would keep that from ending.
from measure import peak_megabytes, print_peak, race, report
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainkit_estimator import Checkpoint
from trainkit_metrics import MetricLogger

SAMPLES, BATCH_SIZE = 20_000, 32
USED = SAMPLES * 9 // 10 // BATCH_SIZE


# ---- The first batch at 90% of an epoch ----------------------------------------------------------


class Augmented(Dataset):
    """A sample takes `seconds` to load, and draws a random number."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return SAMPLES

    def __getitem__(self, row):
        if self.seconds:
            time.sleep(self.seconds)
        return row + torch.rand((), dtype=torch.float64)


def ours(path, new_loader):
    checkpoint = Checkpoint(path, {}, seed=0)
    for _ in checkpoint.epochs(1):
        for batch in checkpoint.batches(new_loader(DataLoader, seconds=0)):
            if checkpoint.step == USED:
                checkpoint.save()
            elif checkpoint.step > USED:
                return batch, functools.partial(resume_ours, path, new_loader)


def resume_ours(path, new_loader):
    checkpoint = Checkpoint(path, {}, seed=0)
    for _ in checkpoint.epochs(1):
        yield from checkpoint.batches(new_loader(DataLoader))


def with_torchdata(path, new_loader):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def resume():
        loader = new_loader(StatefulDataLoader)
        saved = torch.load(path)
        loader.load_state_dict(saved["loader"])
        batches = iter(loader)
        torch.set_rng_state(saved["rng"])
        yield from batches

    loader = new_loader(StatefulDataLoader, seconds=0)
    for step, batch in enumerate(loader, 1):
        if step == USED:
            torch.save({"loader": loader.state_dict(), "rng": torch.get_rng_state()}, path)
        elif step > USED:
            return batch, resume


def with_accelerate(path, new_loader):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(**options):
        torch.manual_seed(0)
        seedable = DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = Accelerator(cpu=True, dataloader_config=seedable)
        return accelerator, accelerator.prepare(new_loader(DataLoader, **options))

    def resume():
        accelerator, loader = prepared()
        accelerator.load_state(path)
        yield from accelerator.skip_first_batches(loader, USED)

    accelerator, loader = prepared(seconds=0)
    for step, batch in enumerate(loader, 1):
        if step == USED:
            accelerator.save_state(path)
        elif step > USED:
            return batch, resume


def first_batch(folder, workers):
    def new_loader(kind, seconds=0.001):
        return kind(Augmented(seconds), BATCH_SIZE, shuffle=True, num_workers=workers)

    def timed(name, expected, resume):
        start = time.perf_counter()
        batch = next(batches := resume())
        seconds = time.perf_counter() - start
        batches.close()
        is_exact[name] = torch.equal(batch, expected)
        return seconds

    is_exact = {}
    ways = {"torchdata": with_torchdata, "trainkit": ours, "accelerate": with_accelerate}
    contenders = {
        name: functools.partial(timed, name, *way(folder / f"{name} {workers}", new_loader))
        for name, way in ways.items()
    }
    title = f"The first batch at 90% of {SAMPLES} samples of 1 ms, with {workers} workers"
    report(title, race(contenders), 1, "at most twice torchdata", "s")
    print(f"  the same batch as in an uninterrupted run: {is_exact}")


# ---- A save of 50M parameters and Adam -----------------------------------------------------------


def large_parts():
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    return {"net": net, "optimizer": optimizer}


def background_memory(folder):
    """`device.py` times the saves."""
    Checkpoint(folder / "plain.pt", large_parts()).save()
    size = (folder / "plain.pt").stat().st_size / 2**20
    peaks = [peak_megabytes(__file__, "--peak", kind, folder) for kind in ("plain", "background")]
    print(
        f"\nThree background saves add {peaks[1] - peaks[0]:.0f} MB, for a state of {size:.0f} MB"
    )


def loads(folder):
    def bare():
        saved = torch.load(folder / "plain.pt", weights_only=True)["shared"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parts = large_parts()
    contenders = {"torch.load": bare, "trainkit": lambda: Checkpoint(folder / "plain.pt", parts)}
    report("A load of that file, with our checksums", race(contenders, 11), 1, "at most 1.25", "s")


def three_saves(folder, background):
    checkpoint = Checkpoint(folder / f"peak {background}.pt", large_parts(), background=background)
    for _ in checkpoint.epochs(3):
        pass
    print_peak()


def ranks_resume(folder):
    torchrun = (
        f"{sys.executable} -m torch.distributed.run --nproc-per-node=3 --local-addr=127.0.0.1"
    )
    command = [*torchrun.split(), "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", __file__]
    for _ in "save", "resume":
        done = subprocess.run(
            [*command, "--peak", "ranks", folder], check=True, capture_output=True
        )
    size = (folder / "ranks.pt").stat().st_size / 2**20
    added = [round(float(line) / size, 2) for line in done.stdout.split()]
    print(
        f"\nResuming on 3 ranks adds to each one's peak memory, in files of {size:.0f} MB: {added}"
    )


def on_each_rank(folder):
    def peak():
        return next(int(line.split()[1]) for line in status.open() if "VmHWM" in line) / 2**10

    status = Path("/proc/self/status")
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)  # The same weights on each rank, as under DDP.
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    before = peak()
    checkpoint = Checkpoint(folder / "ranks.pt", {"net": net})
    os.write(1, f"{peak() - before}\n".encode())
    checkpoint.save()
    torch.distributed.destroy_process_group()


def long_logger(folder):
    logger = MetricLogger()
    for step in range(1_000_000):
        logger.update(loss=1 / (1 + step))
    contenders = {
        "torch.save of its state": lambda: torch.save(logger.state_dict(), folder / "meters.pt"),
        "trainkit": Checkpoint(folder / "logger.pt", {}, per_rank={"logger": logger}).save,
    }
    report("A save of a MetricLogger after 1M steps", race(contenders, 5), 1, "under 0.2 s", "s")


# ---- A step --------------------------------------------------------------------------------------


def steps(folder):
    from estimator import BATCHES, EPOCHS, MLP, adam, bare_loop, ready_batches, step

    def with_checkpoint():
        net = MLP()
        optimizer = adam(net)
        (folder / "steps.pt").unlink(missing_ok=True)
        checkpoint = Checkpoint(folder / "steps.pt", {"net": net, "optimizer": optimizer}, seed=0)
        for _ in checkpoint.epochs(1):
            for batch in checkpoint.batches(batches * EPOCHS):
                step(net, optimizer, batch)

    batches = ready_batches("cpu")
    times = race({"bare loop": lambda: bare_loop(batches), "in a Checkpoint": with_checkpoint}, 21)
    title = f"A step on a 16-32-4 MLP, with one save in {EPOCHS * BATCHES} steps"
    report(title, times, EPOCHS * BATCHES, "at most 1.12")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", UserWarning)
    if args.peak and args.peak[0] == "ranks":
        return on_each_rank(Path(args.peak[1]))
    if args.peak:
        return three_saves(Path(args.peak[1]), background=args.peak[0] == "background")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first_batch(folder, workers=0)
        first_batch(folder, workers=2)
        steps(folder)
        long_logger(folder)
        background_memory(folder)
        loads(folder)
        if sys.platform == "linux":
            ranks_resume(folder)


if __name__ == "__main__":
    main()
