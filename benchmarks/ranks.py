"""Saves on two ranks, sharded and not, and resuming with another world size."""

import ctypes
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.nn  # Imported after the group starts, it would keep that from ending.
from device import with_torch_save
from measure import race, report
from resuming import BATCH_SIZE, SAMPLES, Augmented, large_parts
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from trainkit_estimator import Checkpoint


def report_on_rank_0(*arguments):
    if distributed.get_rank() == 0:
        report(*arguments)


def added_megabytes(function):
    """Return the most that a call adds to any rank's resident memory."""

    def status(field):
        return (
            int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
        )

    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed would hide what is added.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = status("VmRSS")
    function()
    added = torch.tensor(status("VmHWM") - before)
    distributed.all_reduce(added, distributed.ReduceOp.MAX)
    return round(added.item())


def sharded(folder):
    def bare_save():
        weights, moments = get_state_dict(net, optimizer)
        dcp.save({"net": weights, "optimizer": moments}, checkpoint_id=folder / "new")
        if distributed.get_rank() == 0:  # It too must keep the last one until this one is whole.
            shutil.rmtree(folder / "bare", ignore_errors=True)
            (folder / "new").rename(folder / "bare")
        distributed.barrier()

    def bare_load():
        weights, moments = get_state_dict(net, optimizer)
        dcp.load({"net": weights, "optimizer": moments}, checkpoint_id=folder / "bare")
        set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=moments)

    def load():
        Checkpoint(folder / "sharded.pt", parts)

    def fresh(function):
        """A process that resumes has an optimizer that has not stepped."""
        return lambda: (optimizer.state.clear(), function())

    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    net = nn.Sequential(*(fully_shard(nn.Linear(1024, 1024), mesh=mesh) for _ in range(48)))
    fully_shard(net, mesh=mesh)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    parts = {"net": net, "optimizer": optimizer}
    save = Checkpoint(folder / "sharded.pt", parts).save
    added = [added_megabytes(save)]
    optimizer.state.clear()
    added.append(added_megabytes(load))
    title = f"of 50M parameters (192 MB) and Adam, on {mesh.size()} ranks"
    times = race({"torch.distributed.checkpoint": bare_save, "trainkit": save}, 7)
    report_on_rank_0(f"A sharded save {title}", times, 1, "at most 1.25", "s")
    times = race({"torch.distributed.checkpoint": fresh(bare_load), "trainkit": fresh(load)}, 7)
    report_on_rank_0(f"A sharded load {title}", times, 1, "at most 1.25", "s")
    if distributed.get_rank() == 0:
        print(
            "  a save adds {} MB to a rank's peak, and a load {} MB with Adam's state".format(
                *added
            )
        )


def replicated(folder):
    def on_rank_0():
        if distributed.get_rank() == 0:
            with_torch_save(parts, folder / "torch.pt")
        distributed.barrier()

    torch.manual_seed(0)  # The same weights on each rank, as under DDP.
    parts = large_parts()
    save = Checkpoint(folder / "replicated.pt", parts).save
    times = race({"torch.save on rank 0, a sync, a rename": on_rank_0, "trainkit": save}, 8)
    title = "A save of 50M parameters and Adam, compared between 2 ranks"
    report_on_rank_0(title, times, 1, "none", "s")


def steps_of(path, seconds, share):
    """Return the batches up to a `share` of the first pass."""
    data = Augmented(seconds)
    loader = DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data))
    return Checkpoint(path, {}, seed=0).steps(int(len(loader) * share), loader)


def first_batch(path):
    distributed.barrier()
    start = time.perf_counter()
    next(batches := steps_of(path, 0.001, 2))
    seconds = time.perf_counter() - start
    batches.close()
    return seconds


def on_each_rank(folder):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    distributed.init_process_group("gloo")
    ranks = distributed.get_world_size()
    list(steps_of(folder / f"{ranks}.pt", 0, 0.9))
    if ranks == 2:
        contenders = {
            "saved on these 2 ranks": lambda: first_batch(folder / "2.pt"),
            "saved on 3": lambda: first_batch(folder / "3.pt"),
        }
        title = f"The first batch at 90% of {SAMPLES} samples of 1 ms"
        report_on_rank_0(title, race(contenders), 1, "as soon on other ranks", "s")
        sharded(folder)
        replicated(folder)
    sys.stdout.flush()
    distributed.barrier()
    os._exit(0)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_each_rank(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as name:
        for count in 3, 2:
            torchrun = f"-m torch.distributed.run --nproc-per-node={count} --local-addr=127.0.0.1"
            meeting = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
            subprocess.run(
                [sys.executable, *f"{torchrun} {meeting}".split(), __file__, name], check=True
            )
