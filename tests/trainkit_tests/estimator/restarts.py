"""Two ways to stop a program and start it again: in this process, and in new ones."""

import json
import signal
import textwrap

import pytest
import torch

TERMINATED = 128 + signal.SIGTERM  # The exit status.
PRELUDE = """
import atexit, json, os, pathlib, random, signal, sys, time
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader
from trainkit_estimator import Callback, Checkpoint, Trainer

signal.alarm(60)  # A hang ends with its traceback.
CASE = pathlib.Path("case").read_text()
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if RANKS > 1:
    distributed.init_process_group("gloo")

def terminate():
    signal.raise_signal(signal.SIGTERM)

def report(value):
    pathlib.Path(f"{RANK}.json").write_text(json.dumps(value))
"""
EPILOGUE = """
if RANKS > 1:
    distributed.barrier()
    os._exit(0)  # Or one of gloo's threads may abort the exit.
"""


class Killed(BaseException):
    """Stands for a crash."""


class Script:
    """A program's text, which follows `PRELUDE` and runs in the folder of `path`.

    It gets its case as `CASE`, and not as an argument, so each start has the same command.
    """

    def __init__(self, forks, path, source):
        self.forks = forks
        self.file = path.with_name("train.py")
        self.file.write_text(PRELUDE + textwrap.dedent(source) + EPILOGUE)

    def start(self, case="", *, arguments=(), ranks=1):
        self.file.with_name("case").write_text(case)
        return self.forks.attempt(self.file, *arguments, ranks=ranks)

    def reports(self, case="", *, ranks):
        """Start it, and return what each rank has reported. It must succeed."""
        done = self.start(case, ranks=ranks)
        assert done.returncode == 0, done.stderr
        return [self.reported(rank) for rank in range(ranks)]

    def report(self, case=""):
        return self.reports(case, ranks=1)[0]

    def reported(self, rank=0):
        file = self.file.with_name(f"{rank}.json")
        value = json.loads(file.read_text())
        file.unlink()
        return value


def saved_step(path):
    return torch.load(path, weights_only=True)["step"] if path.exists() else None


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def resumed_and_whole(train, path, stop):
    """Return what `train(path, stop)` gives when it is killed and resumed, and when it is not."""
    with pytest.raises(Killed):
        train(path, stop)
    return train(path, None), train(path.with_name("whole.pt"), None)
