"""Test that a training script resumes exactly.

    python tools/check_resume.py run.pt -- python train.py --epochs 2

It runs the command once uninterrupted. Then it runs it again, stops it by SIGTERM at several steps
that are spread over the run, and resumes it each time. It exits with 0 if the two final checkpoints
are equal, with 1 if they differ or a resumed run fails, and with 2 if it could not tell. It deletes
the checkpoints that it has made.
"""

from __future__ import annotations

import argparse
import glob
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

HASTES = 1, 1, 2, 4, 8  # In each attempt the stops come so much sooner, until all come in time.
SPARE_STARTS = 4  # For signals that come before the first step.


# ---- Running the command -------------------------------------------------------------------------


class Writes:
    """The times at which a folder changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changed = folder.stat().st_mtime_ns
        self.times: list[float] = []

    def watch(self) -> None:
        time.sleep(0.002)
        changed = self.folder.stat().st_mtime_ns
        if changed != self.changed:
            self.changed = changed
            self.times.append(time.monotonic())

    def began_before(self, seconds_ago: float) -> bool:
        return bool(self.times) and self.times[0] <= time.monotonic() - seconds_ago

    def span(self) -> float:
        return self.times[-1] - self.times[0] if self.times else 0


class Job:
    """A command, and the checkpoint that it writes."""

    def __init__(self, command: list[str], path: Path) -> None:
        self.command = command
        self.path = path
        self.users_files = self.files()

    def run(self, stop_after: float = float("inf")) -> float:
        """Run the command, and return the seconds from its first write in the folder to its last.

        A loop begins with a write that probes the folder, so `stop_after` counts from there too.
        """
        writes = Writes(self.path.parent)
        output: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(self.command, start_new_session=True, **output)
        with ThreadPoolExecutor(1) as thread:
            ended = thread.submit(process.communicate)  # It waits for the command's children too.
            try:
                while not ended.done() and not writes.began_before(stop_after):
                    writes.watch()
            finally:
                is_stopped = process.poll() is None
                if is_stopped:
                    os.killpg(process.pid, signal.SIGTERM)
            while not ended.done():  # It finishes its step, and saves.
                writes.watch()
        if process.returncode and not is_stopped:  # After SIGTERM, each launcher has its own.
            tail = ended.result()[0].decode(errors="replace")[-2000:]
            raise ChildProcessError(f"exited with {process.returncode}:\n{tail}")
        return writes.span()

    def step(self) -> int:
        return int(load(self.path)["step"]) if self.path.exists() else 0

    def parts(self) -> dict[str, Any]:
        return parts_of(self.path)

    def files(self) -> set[Path]:
        """Return the checkpoint, the steps that `keep` has left, and the folders of shards."""
        name = glob.escape(self.path.name)
        kept = f"{glob.escape(self.path.stem)}-{'[0-9]' * 6}*{glob.escape(self.path.suffix)}"
        patterns = name, kept, f"{name}.*.shards"
        return {file for pattern in patterns for file in self.path.parent.glob(pattern)}

    def delete_files(self) -> None:
        for file in self.files() - self.users_files:
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()


def interrupt(job: Job, stops: int, timings: dict[int, float], haste: float) -> list[int]:
    """Start and stop the job until it has stopped at `stops` steps, or has none left. Return those.

    Only a save shows the step, so the stops are timed.

    Args:
        timings: The seconds that a start needs for so many steps, up to all. Each start adds its
            own, as the first step may take most of the time, or the first run may fill a cache.
    """
    last_step = max(timings)
    stopped_at: list[int] = []
    step = 0
    for _ in range(stops + SPARE_STARTS):
        stride = (last_step - step) / (stops - len(stopped_at) + 1)
        counts = sorted(timings)
        delay = float(np.interp(stride, counts, [timings[count] for count in counts])) / haste
        seconds = job.run(stop_after=delay)
        taken = min(job.step(), last_step) - step
        timings[taken] = seconds if taken else delay
        step += taken
        if taken and step < last_step:
            stopped_at.append(step)
        if step == last_step or len(stopped_at) == stops:
            break
    return stopped_at


def check(job: Job, stops: int, tolerance: float) -> list[str]:
    """Return how the run that was stopped and resumed differs from the uninterrupted one."""
    seconds = job.run()
    last_step = job.step()
    if last_step == 0:
        raise RuntimeError(f"the command saved no step in {job.path}: check the path")
    too_short = f"the run is too short for {stops} stops: give it more steps, or lower --stops"
    if last_step <= stops:
        raise RuntimeError(too_short)
    whole = job.parts()
    timings = {0: 0.0, last_step: seconds}
    for haste in HASTES:
        job.delete_files()
        try:
            stopped_at = interrupt(job, stops, timings, haste)
            if not stopped_at or job.step() >= last_step:
                continue
            job.run()
        except ChildProcessError as error:
            return [f"Started again at step {job.step()} of {last_step}, the command {error}"]
        found = compare(whole, job.parts(), tolerance)
        if found or len(stopped_at) == stops:
            print(f"Stopped and resumed at {', '.join(map(str, stopped_at))} of {last_step} steps")
            return found
    raise RuntimeError(too_short)


# ---- Comparing two checkpoints -------------------------------------------------------------------


def load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def parts_of(path: Path) -> dict[str, Any]:
    """Return what a checkpoint holds of the script's own, by the names that a message needs."""
    saved = load(path)
    parts = {"the step": saved["step"], **saved["shared"]}
    for name, notes in saved["notes"].items():
        if "loose" in notes:  # Parameters that only an optimizer has.
            parts[f"{name} weights"] = notes["loose"]
    for rank, own in enumerate(saved["ranks"]):
        differing = own.get("differing", {}).get("shared", {})
        for name, state in (differing | own["per_rank"] | own["metrics"]).items():
            parts[f"rank {rank}'s {name}"] = state
    if saved["shards"]:
        parts |= whole_tensors(path.with_name(saved["shards"]))
    return parts


def whole_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Return the sharded tensors in a folder."""
    dcp = importlib.import_module("torch.distributed.checkpoint")  # It takes a second to import.
    reader = dcp.FileSystemReader(folder)
    tensors = {
        where: torch.empty(entry.size, dtype=entry.properties.dtype)
        for where, entry in reader.read_metadata().state_dict_metadata.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(tensors, storage_reader=reader)
    return tensors


def compare(whole: dict[str, Any], resumed: dict[str, Any], tolerance: float) -> list[str]:
    found: list[str] = []
    for name in whole | resumed:
        shared = re.sub(r"^rank \d+'s ", "", name)  # What is as on rank 0 is stored only there.
        expected = whole.get(name, whole.get(shared))
        actual = resumed.get(name, resumed.get(shared))
        found += differences(expected, actual, name, tolerance)
    return found


def untagged(value: Any) -> Any:
    """A file holds an array or a set as a dict with one key, which names the type."""
    if isinstance(value, dict) and len(value) == 1:
        ((tag, content),) = value.items()
        if tag in ("__set__", "__frozenset__"):  # Each process has another order.
            return sorted(content[0], key=repr)
        if tag == "__ndarray__":
            return content
    return value


def widened(value: torch.Tensor | float) -> torch.Tensor:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return value.to_dense().to(torch.complex128 if value.is_complex() else torch.float64)


def differences(whole: Any, resumed: Any, where: str, tolerance: float) -> Iterator[str]:
    whole = untagged(whole)
    resumed = untagged(resumed)
    is_sequence = isinstance(whole, (list, tuple))
    if is_sequence and type(whole) is type(resumed) and len(whole) == len(resumed):
        whole = dict(enumerate(whole))
        resumed = dict(enumerate(resumed))
    if isinstance(whole, dict) and isinstance(resumed, dict):
        for key in whole | resumed:
            inner = f"{where}[{key!r}]"
            yield from differences(whole.get(key), resumed.get(key), inner, tolerance)
    elif isinstance(whole, (torch.Tensor, float)) and isinstance(resumed, (torch.Tensor, float)):
        yield from numeric_difference(widened(whole), widened(resumed), where, tolerance)
    elif is_sequence or type(whole) is not type(resumed) or whole != resumed:
        yield f"{where} is {whole!r:.60}, and resumed {resumed!r:.60}"


def numeric_difference(
    whole: torch.Tensor, resumed: torch.Tensor, where: str, tolerance: float
) -> Iterator[str]:
    if whole.shape != resumed.shape:
        yield f"{where} has the shape {tuple(whole.shape)}, and resumed {tuple(resumed.shape)}"
    elif not torch.allclose(whole, resumed, tolerance, tolerance, equal_nan=True):
        yield f"{where} differs by up to {(whole - resumed).abs().max():.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stops", type=int, default=3, help="how often to stop the run (3)")
    parser.add_argument("--tolerance", type=float, default=0, help="as on a GPU, such as 1e-4")
    parser.add_argument("path", type=Path, help="the checkpoint that the command writes")
    parser.add_argument("command", nargs="+", help="after --")
    args = parser.parse_args()
    path = args.path.expanduser().resolve()
    if args.stops < 1:
        parser.error(f"--stops must be at least 1, got {args.stops}")
    if path.exists():
        parser.error(f"{args.path} exists, and the command would resume it: move it first")
    path.parent.mkdir(parents=True, exist_ok=True)
    job = Job(args.command, path)
    try:
        found = check(job, args.stops, args.tolerance)
    except ChildProcessError as error:
        parser.error(f"the command {error}")
    except (OSError, RuntimeError) as error:
        parser.error(str(error))
    finally:
        job.delete_files()
    advice = "Look for state that is no part, such as a counter, and for an unseeded start"
    print(*found, advice if found else "The resumed run equals the uninterrupted one", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
