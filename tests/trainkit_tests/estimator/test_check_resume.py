"""`tools/check_resume.py` tells a script that resumes exactly from one that does not."""

import os
import re
import sys

import pytest
import torch

from .. import ROOT, child_environment, launcher, load_by_path

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")
tool = load_by_path(ROOT / "tools/check_resume.py")
SCRIPT = """
import os, sys, time, torch, trainkit_estimator as kit
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
total, forgotten = torch.zeros(2), 0
checkpoint = kit.Checkpoint("out/run.pt", {"total": total}, seed=0, every=9, keep=2)
for step in checkpoint.steps(int(sys.argv[1])):
    forgotten += 1
    total += torch.rand(2) + ("forgets" in sys.argv) * forgotten * 1e-3
    time.sleep(0.02)
if "RANK" in os.environ:  # Or one of gloo's threads may abort the exit.
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(*arguments, options=(), python=()):
        command = [sys.executable, *python, "train.py", *arguments]
        monkeypatch.setattr(sys, "argv", ["", *options, "out/run.pt", "--", *map(str, command)])
        with pytest.raises(SystemExit) as exit_:
            tool.main()
        return exit_.value.code, "".join(capsys.readouterr())

    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    return run


def test_a_forgotten_counter_is_named_by_what_it_changes(check):
    status, printed = check(40, "forgets")
    assert (status, os.listdir("out")) == (1, [])
    assert re.search(r"Stopped at step \d+ of 40.*\ntotal differs by up to 0\.\d", printed)


@pytest.mark.slow
@pytest.mark.parametrize("python", [(), launcher(2)], ids=["alone", "torchrun"])
def test_a_right_script_passes(python, check):
    status, printed = check(100, python=python)
    assert (status, printed.splitlines()[-1]) == (0, "The resumed run equals the uninterrupted one")


@pytest.mark.slow
def test_a_run_that_is_too_short_to_interrupt_is_refused(check):
    status, printed = check(1)
    assert (status, "too short to interrupt" in printed) == (2, True)


def test_a_path_that_exists_is_refused_and_left_alone(check, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/run.pt").write_text("the user's")
    assert check(40)[0] == 2
    assert (tmp_path / "out/run.pt").read_text() == "the user's"


def test_the_tolerance_covers_tensors_and_floats_but_no_counts():
    one = {"net": {"w": torch.ones(2)}, "log": [0.5, 3], "more": [1]}
    other = {"net": {"w": torch.ones(2) + 2**-16}, "log": [0.50001, 4], "more": [1, 2]}
    counts = ["log[1] is 3, and resumed 4", "more is [1], and resumed [1, 2]"]
    assert list(tool.differences(one, other, "", 1e-4)) == counts
    assert list(tool.differences(one, other, "", 0)) == [
        "net['w'] differs by up to 1.53e-05",
        "log[0] differs by up to 1e-05",
        *counts,
    ]
