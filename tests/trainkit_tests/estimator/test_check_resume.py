"""`tools/check_resume.py` tells a script that resumes exactly from one that does not."""

import os
import re
import sys

import numpy as np
import pytest
import torch

from trainkit_estimator import Checkpoint

from .. import ROOT, child_environment, launcher, load_by_path

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")
tool = load_by_path(ROOT / "tools/check_resume.py")
EQUAL = "The resumed run equals the uninterrupted one"
SCRIPT = """
import os, sys, time, torch, trainkit_estimator as kit
class Tokens:  # Its state lacks what earlier starts have counted.
    earlier = own = 0
    def state_dict(self):
        return {"own": self.own} if checkpoint.step < steps else {}
    def load_state_dict(self, state):
        self.earlier = state["own"]
rank, steps, fault = int(os.environ.get("RANK", 0)), int(sys.argv[1]), sys.argv[2]
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
total, tokens, forgotten = torch.zeros(2), Tokens(), 0
parts = {"total": total, "tokens": tokens}
checkpoint = kit.Checkpoint("out/run.pt", parts, seed=0, every=9, keep=2)
assert not (fault == "crashes" and checkpoint.resumed), "it cannot resume"
for step in checkpoint.steps(steps):
    forgotten += 1
    tokens.own += 1
    total += torch.rand(2)
    total += 1e-3 * forgotten * (fault == f"rank {rank} forgets")
    total += (tokens.earlier + tokens.own) * (fault == "miscounts")
    time.sleep(0.02)
if "RANK" in os.environ:  # Or one of gloo's threads may abort the exit.
    torch.distributed.destroy_process_group()
"""
SHARDED = """
import os, time, torch, trainkit_estimator as kit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
for forgotten, _ in enumerate(kit.Checkpoint("out/run.pt", {"net": net}).steps(100)):
    net.bias.detach().add_(forgotten)
    time.sleep(0.02)
torch.distributed.barrier()
os._exit(0)
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(steps, fault="", *, options=(), ranks=1, script=SCRIPT):
        (tmp_path / "train.py").write_text(script)
        command = [sys.executable, *launcher(ranks), "train.py", str(steps), fault]
        monkeypatch.setattr(sys, "argv", ["", *options, "out/run.pt", "--", *command])
        with pytest.raises(SystemExit) as exit_:
            tool.main()
        return exit_.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    return run


class Simulated:
    """A job of 100 steps on a virtual clock. A signal in its set-up ends it with no save."""

    def __init__(self, set_up=0, first_step=1, first_run=1):
        self.set_up, self.first_step, self.slowness = set_up, first_step, first_run
        self.saved = 0

    def run(self, stop_after=np.inf):
        ends = self.slowness * (self.set_up + self.first_step + np.arange(100 - self.saved))
        self.slowness = 1
        if stop_after < self.set_up:
            return stop_after
        ends = ends[: np.searchsorted(ends, stop_after) + 1]
        self.saved += len(ends)
        return ends[-1]

    def step(self):
        return self.saved

    def parts(self):
        return {"the step": self.saved}

    def delete_files(self):
        self.saved = 0


def stops_in(printed):
    return [int(step) for step in re.search(r"resumed at (.*) of", printed)[1].split(", ")]


@pytest.mark.parametrize(("stops", "expected"), [(1, [50]), (3, [25, 50, 75])])
def test_the_stops_are_spread_over_the_run(stops, expected, capsys):
    assert tool.check(Simulated(), stops, 0) == []
    assert stops_in(capsys.readouterr().out) == expected


@pytest.mark.parametrize("pace", [{"set_up": 100}, {"first_step": 900}, {"first_run": 5}], ids=str)
def test_a_slow_start_or_a_cold_cache_does_not_crowd_the_stops(pace, capsys):
    assert tool.check(Simulated(**pace), 3, 0) == []
    first, second, third = stops_in(capsys.readouterr().out)
    assert 0 < first < second < third < 100
    assert third - first > 30


def test_a_forgotten_counter_is_named_and_only_the_checks_own_files_are_deleted(check, tmp_path):
    (tmp_path / "out/run.pt.01234567.shards").mkdir(parents=True)
    status, printed = check(40, "rank 0 forgets", options=["--stops=1"])
    assert (status, os.listdir("out")) == (1, ["run.pt.01234567.shards"])
    assert re.search(r"resumed at \d+ of 40 steps\ntotal differs by up to 0\.\d", printed)


@pytest.mark.slow
def test_a_fault_that_one_stop_misses_is_found_by_default(check):
    status, printed = check(100, "miscounts", options=["--stops=1"])
    assert (status, printed.splitlines()[-1]) == (0, EQUAL)
    status, printed = check(100, "miscounts")
    assert (status, "total differs" in printed) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_right_script_passes(ranks, check):
    status, printed = check(100, ranks=ranks)
    assert (status, printed.splitlines()[-1], len(stops_in(printed))) == (0, EQUAL, 3)


@pytest.mark.slow
def test_a_fault_on_another_rank_than_0_is_found(check):
    status, printed = check(100, "rank 1 forgets", options=["--stops=1"], ranks=2)
    assert status == 1
    assert printed.splitlines()[1].startswith("rank 1's total differs")


@pytest.mark.slow
def test_shards_are_compared_and_deleted(check):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no fully_shard")
    status, printed = check(100, options=["--stops=1"], ranks=2, script=SHARDED)
    assert (status, os.listdir("out")) == (1, [])
    assert ("['bias'] differs" in printed, "weight" in printed) == (True, False)


@pytest.mark.slow
def test_a_script_that_crashes_on_resuming_fails_with_its_error(check):
    status, printed = check(100, "crashes")
    assert (status, "it cannot resume" in printed, os.listdir("out")) == (1, True, [])


@pytest.mark.slow
def test_a_run_that_is_too_short_to_interrupt_is_refused(check):
    status, printed = check(3)
    assert (status, "too short for 3 stops" in printed) == (2, True)


@pytest.mark.parametrize(
    ("script", "message"), [("1 / 0", "ZeroDivisionError"), ("", "saved no step")]
)
def test_a_command_that_fails_or_saves_nothing_gets_no_verdict(script, message, check):
    status, printed = check(40, script=script)
    assert (status, message in printed) == (2, True)


def test_a_path_that_exists_is_refused_and_left_alone(check, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/run.pt").write_text("the user's")
    assert check(40)[0] == 2
    assert (tmp_path / "out/run.pt").read_text() == "the user's"


def test_no_stops_are_refused(check):
    status, printed = check(40, options=["--stops=0"])
    assert (status, "--stops must be at least 1, got 0" in printed) == (2, True)


def test_arrays_and_an_optimizers_own_weights_are_compared_and_a_sets_order_is_not(tmp_path):
    def parts(number, members):
        optimizer = torch.optim.SGD([torch.full((1,), float(number), requires_grad=True)], 1)
        values = {"array": np.full(2, number), "seen": set(members)}
        Checkpoint(path := tmp_path / f"{number}.pt", {"sgd": optimizer, "values": values}).save()
        return tool.parts_of(path)

    assert tool.compare(parts(1, [0, 8]), parts(3, [8, 0]), 0) == [
        "values['array'] differs by up to 2",
        "sgd weights['parameter 0'] differs by up to 2",
    ]


def test_a_part_that_is_as_on_rank_0_in_only_one_run_is_compared_with_that():
    whole, resumed = {"net": torch.ones(1)}, {"net": torch.ones(1), "rank 1's net": torch.zeros(1)}
    assert tool.compare(whole, resumed, 0) == ["rank 1's net differs by up to 1"]


def test_the_tolerance_covers_tensors_and_floats_but_no_counts():
    one = {"net": {"w": torch.ones(2)}, "log": [0.5, 3], "more": [1]}
    other = {"net": {"w": torch.ones(2) + 2**-16}, "log": [0.50001, 4], "more": [1, 2]}
    counts = ["log[1] is 3, and resumed 4", "more is [1], and resumed [1, 2]"]
    assert tool.compare(one, other, 1e-4) == counts
    assert tool.compare(one, other, 0) == [
        "net['w'] differs by up to 1.53e-05",
        "log[0] differs by up to 1e-05",
        *counts,
    ]
