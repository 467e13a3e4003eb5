"""The same command continues its own unfinished file. Other data stops only another run."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainkit_estimator import Checkpoint

from .loops import Noisy
from .models import quiet
from .restarts import TERMINATED, Script

LISTED = """
    data = list(range(8))
    if CASE == "reversed":  # As from a glob that is not sorted.
        data.reverse()
    if CASE == "grown":
        data += [8, 9]
    checkpoint = Checkpoint("run.pt", {}, seed=int(CASE == "reseeded"), every=1)
    for _ in checkpoint.steps(8, data):
        if (CASE, checkpoint.step) == ("killed", 4):
            os._exit(9)
    report(checkpoint.step)
"""


@pytest.fixture
def listed(forks, path):
    return Script(forks, path, LISTED)


@pytest.mark.parametrize("case", ["reversed", "grown"])
def test_the_same_command_continues_on_other_data_with_a_warning(case, listed):
    listed.start("killed")
    done = listed.start(case)
    assert (done.returncode, "bits will differ" in done.stderr) == (0, True), done.stderr
    assert listed.reported() == 8


def test_other_data_under_another_command_and_another_seed_are_refused(listed, path):
    listed.start("killed")
    before = path.read_bytes()
    assert "has other samples" in listed.start("reversed", arguments=["--fold=2"]).stderr
    assert "its seed is 0, not 1" in listed.start("reseeded").stderr
    assert path.read_bytes() == before


def test_a_finished_file_answers_only_its_own_command_on_its_own_data(listed):
    assert [listed.report(), listed.report()] == [8, 8]
    other_data = listed.start("reversed")
    assert (other_data.returncode, "has other samples" in other_data.stderr) == (1, True)
    sweep = listed.start(arguments=["--dropout=0.5"])
    assert (sweep.returncode, "from another run" in sweep.stderr) == (1, True)


def test_other_data_is_refused_in_the_process_that_wrote_the_file(path):
    list(Checkpoint(path, {}).steps(2, [1, 2, 3]))
    with pytest.raises(ValueError, match="has other samples"):
        list(Checkpoint(path, {}).steps(4, [1, 2, 4]))


def test_a_sweep_in_one_process_is_not_answered_with_its_first_run(path):
    def fit(dropout, **options):
        net = nn.Sequential(nn.Linear(1, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        trainer = quiet(compute_loss=lambda net, x: net(x).mean(), checkpoint_path=path, **options)
        trainer.fit(net, [torch.ones(4, 1)] * 2)
        return trainer.history

    first = fit(0.0)
    with pytest.raises(ValueError, match="from another run"):
        fit(0.5)
    assert fit(0.5, strict=False) == first


def test_a_curriculum_that_dies_as_its_data_changes_resumes(forks, path):
    source = """
        checkpoint = Checkpoint("run.pt", {}, seed=0)
        for epoch in checkpoint.epochs(4):
            for _ in checkpoint.batches([1, 2] if epoch < 3 else [3, 4]):
                if (CASE, epoch) == ("killed", 3):
                    os._exit(9)
        report(checkpoint.step)
    """
    script = Script(forks, path, source)
    assert script.start("killed").returncode == 9
    assert script.report() == 8


def test_a_trainer_resumes_after_sigterm_in_a_callback_that_changes_the_data(forks, path):
    source = """
        class Harder(Callback):
            level = 1

            def on_epoch_end(self, state):
                if state.epoch == 2:
                    self.load_state_dict({"level": 2})
                    if CASE == "preempted":
                        terminate()

            def state_dict(self):
                return {"level": self.level}

            def load_state_dict(self, state):
                self.level = state["level"]
                data[:] = [torch.ones(2, 1) * self.level] * 4

        data = [torch.ones(2, 1)] * 4
        options = {"callbacks": [Harder()], "progress": None, "checkpoint_path": "run.pt"}
        trainer = Trainer(4, compute_loss=lambda net, x: net(x).square().mean(), **options)
        trainer.fit(nn.Linear(1, 1), data)
        report(len(trainer.history))
    """
    script = Script(forks, path, source)
    assert script.start("preempted").returncode == TERMINATED
    assert script.report() == 4


def test_samples_are_loaded_for_the_comparison_once_and_not_in_each_epoch(path):
    data, loads = Noisy(16), []
    checkpoint = Checkpoint(path, {}, seed=0)
    for _ in checkpoint.epochs(3):
        data.loaded.clear()
        list(checkpoint.batches(DataLoader(data, 4)))
        loads.append(len(data.loaded))
    assert loads[1:] == [16, 16]
