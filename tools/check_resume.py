"""Test that a training script resumes exactly.

    python tools/check_resume.py run.pt -- python train.py --epochs 2

It runs the command once uninterrupted, and once stopped by SIGTERM and resumed. It exits with 0 if
the two final checkpoints are equal, with 1 if they differ, and with 2 if it could not tell. It
deletes the checkpoints that it has made.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import trainkit_estimator as kit

ATTEMPTS = 6  # To stop the run between its first step and its last.


def run(command: list[str], path: Path, stop_after: float | None = None) -> float:
    """Run the command. Return the seconds from its first write beside `path` to its last."""
    changed = path.parent.stat().st_mtime_ns
    first = last = None
    output: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, start_new_session=True, **output)
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(process.communicate)  # It waits for the command's children too.
        try:
            while not ended.done():
                if changed != (changed := path.parent.stat().st_mtime_ns):
                    last = time.monotonic()
                    first = first or last  # A loop begins with a probe of the folder.
                if first and stop_after is not None and time.monotonic() >= first + stop_after:
                    break
                time.sleep(0.002)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    if stop_after is None and (process.returncode or not path.exists()):
        tail = ended.result()[0].decode(errors="replace")[-2000:]
        raise RuntimeError(
            f"the command exited with {process.returncode}, or saved no {path}:\n{tail}"
        )
    return last - first if first and last else 0


def read(path: Path) -> Any:
    """Return a checkpoint's content. A sharded tensor comes whole."""

    def new_shard(where: str, like: str, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        return shards.setdefault(where, torch.empty(shape, dtype=dtype))

    shards: dict[str, torch.Tensor] = {}
    content, _ = kit._read_file(path, "checkpoint", kit._CHECKPOINT_VERSION)
    saved = kit._unpack(content, __shard__=new_shard, __subclass__=lambda *fields: fields)
    if shards:
        kit._load_shards(shards, path.with_name(saved["shards"]), saved["index"], kit._Ranks())
    return saved


def parts_of(saved: dict[str, Any]) -> dict[str, Any]:
    parts = {"the step": saved["step"], **saved["shared"]}
    parts |= {f"{name} weights": n["loose"] for name, n in saved["notes"].items() if "loose" in n}
    for rank, own in enumerate(saved["ranks"]):
        parts |= {f"rank {rank}'s {k}": v for k, v in (own["per_rank"] | own["metrics"]).items()}
    return parts


def take(path: Path) -> dict[str, Any]:
    """Return a checkpoint's parts, and delete it with its shards and the steps that it has kept."""
    saved = read(path)
    for step, folder in saved["saves"][path.name]:
        if folder:
            kit._remove(path.with_name(folder))
        if step != saved["step"]:
            kit._File(path, kit._Ranks()).kept_path(step).unlink(missing_ok=True)
    path.unlink()
    return parts_of(saved)


def differences(one: Any, other: Any, where: str, tolerance: float) -> Iterator[str]:
    if type(one) is type(other) and isinstance(one, (list, tuple)) and len(one) == len(other):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            inner = f"{where}[{key!r}]" if where else key
            yield from differences(one.get(key), other.get(key), inner, tolerance)
    elif all(isinstance(value, (torch.Tensor, np.ndarray, float)) for value in (one, other)):
        one, other = (
            torch.as_tensor(np.float64(v) if type(v) is float else v) for v in (one, other)
        )
        one, other = (
            t.to_dense().cdouble() if t.is_complex() else t.to_dense().double()
            for t in (one, other)
        )
        if one.shape != other.shape:
            yield f"{where} has the shape {tuple(one.shape)}, and resumed {tuple(other.shape)}"
        elif not torch.allclose(one, other, tolerance, tolerance, equal_nan=True):
            yield f"{where} differs by up to {(one - other).abs().max():.3g}"
    elif type(one) is not type(other) or isinstance(one, (list, tuple)) or one != other:
        yield f"{where} is {one!r:.60}, and resumed {other!r:.60}"


def check(command: list[str], path: Path, tolerance: float) -> list[str]:
    earliest, latest = 0.0, run(command, path)
    whole = take(path)
    for _ in range(ATTEMPTS):
        run(command, path, middle := (earliest + latest) / 2)
        step = read(path)["step"] if path.exists() else 0
        if 0 < step < whole["the step"]:
            print(f"Stopped at step {step} of {whole['the step']}, and resuming", flush=True)
            run(command, path)
            return list(differences(whole, take(path), "", tolerance))
        earliest, latest = (earliest, middle) if step else (middle, latest)
        if path.exists():
            take(path)
    raise RuntimeError("the run is too short to interrupt: give it more steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tolerance", type=float, default=0, help="as on a GPU, such as 1e-4")
    parser.add_argument("path", type=Path, help="the checkpoint that the command writes")
    parser.add_argument("command", nargs="+", help="after --")
    args = parser.parse_args()
    if (path := args.path.expanduser().resolve()).exists():
        parser.error(f"{args.path} exists, and the command would resume it: move it first")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        found = check(args.command, path, args.tolerance)
    except (OSError, RuntimeError) as error:
        parser.error(str(error))
    advice = "Look for state that is no part, such as a counter, and for an unseeded start"
    print(*found, advice if found else "The resumed run equals the uninterrupted one", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
