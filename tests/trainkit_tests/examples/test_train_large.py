import re
import signal
import subprocess
import sys
import time

import pytest

from .. import ROOT, child_environment, run_python, try_python
from .two_ranks import run_on_two_ranks

pytest.importorskip("h5py")
COMMAND = ROOT / "examples/train_large.py", "--samples=20000", "--memory=4", "--epochs=8"


def accuracy(printed):
    (percent,) = re.findall(r"unseen tenth: ([\d.]+)%", printed)
    return float(percent)


def inode(path):
    """Each save is a new file."""
    return path.stat().st_ino if path.exists() else None


@pytest.mark.slow
def test_killed_and_started_again_it_prints_what_it_would_have(tmp_path):
    expected = run_python(*COMMAND, "--out=alone", cwd=tmp_path)
    assert accuracy(expected) > 90
    options = {"cwd": tmp_path, "env": child_environment(), "stderr": subprocess.PIPE}
    file, saved_at = tmp_path / "out/large-1.pt", None
    for number in signal.SIGKILL, signal.SIGTERM:
        with subprocess.Popen([sys.executable, *COMMAND], **options) as run:
            while run.poll() is None and inode(file) == saved_at:
                time.sleep(0.01)
            run.send_signal(number)
            last_words = run.stderr.read().decode()
        assert run.returncode == (-number if number == signal.SIGKILL else 128 + number)
        saved_at = inode(file)
    (place,) = re.findall(r"SIGTERM: saved out/large-1.pt at (.*)", last_words)
    done = try_python(*COMMAND, cwd=tmp_path)
    assert f"Resuming from out/large-1.pt: {place}\n" in done.stderr
    assert done.stdout == expected.replace("alone", "out")


@pytest.mark.slow
def test_it_runs_under_torchrun_and_only_rank_0_reports(tmp_path):
    assert accuracy(run_on_two_ranks(*COMMAND, cwd=tmp_path)) > 90
