import re
import subprocess
import sys
import time

import pytest

from .. import ROOT, child_environment, launcher, run_python, try_python

pytest.importorskip("h5py")
COMMAND = ROOT / "examples/train_large.py", "--samples=20000", "--memory=4", "--epochs=8"


def accuracy(printed):
    (percent,) = re.findall(r"unseen tenth: ([\d.]+)%", printed)
    return float(percent)


def test_killed_and_started_again_it_prints_what_it_would_have(tmp_path):
    expected = run_python(*COMMAND, "--out=alone", cwd=tmp_path)
    assert accuracy(expected) > 90
    with subprocess.Popen([sys.executable, *COMMAND], cwd=tmp_path, env=child_environment()) as run:
        while run.poll() is None and not (tmp_path / "out/large-1.pt").exists():
            time.sleep(0.01)
        run.kill()
    done = try_python(*COMMAND, cwd=tmp_path)
    assert "Resuming from" in done.stderr
    assert done.stdout == expected.replace("alone", "out")


def test_it_runs_under_torchrun_and_only_rank_0_reports(tmp_path):
    assert accuracy(run_python(*launcher(2), *COMMAND, cwd=tmp_path)) > 90
