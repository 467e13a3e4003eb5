"""`tools/upgrade.py` migrates what each release wrote, and the run continues in its old order."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from trainkit_estimator import Callback, Checkpoint

from .. import ROOT, load_by_path, try_python
from .models import Hooks, quiet

tool = load_by_path(ROOT / "tools/upgrade.py")
HERE = Path(__file__).parent
RELEASES = {1: "c56b1dd", 2: "bacc903", 3: "047edc8", 4: "9ef4c55"}


class Notes(Callback):
    """Notes the weight at each step."""

    def __init__(self):
        self.rows = np.empty((0, 2))

    def on_step_end(self, state):
        self.rows = np.vstack([self.rows, [state.net.weight.item(), 0]])

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def go_down_a_slope(*callbacks, **checkpoints):
    """Two epochs of 3 steps. The slope is 1 in training, and -1 in validation."""
    net, notes = torch.nn.Linear(1, 1, bias=False), Notes()
    torch.nn.init.zeros_(net.weight)
    trainer = quiet(
        optimizer=lambda parameters: torch.optim.SGD(parameters, 1, momentum=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
        scheduler_every="update",
        callbacks=[notes, *callbacks],
        **checkpoints,
    )
    trainer(net, None, [torch.ones(1, 1)] * 3, [-torch.ones(1, 1)])
    return net.weight.item(), trainer.history, notes.rows[:, 0].tolist()


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_the_stored_sample_of_each_version_resumes(version, path):
    shutil.copy(HERE / f"checkpoint_v{version}.pt", path)  # After step 4.
    tool.upgrade(path)
    seen = []
    best, history, weights = resumed = go_down_a_slope(Hooks(seen.append), checkpoint_path=path)
    assert [state.step for state in seen] == [5, 6]
    assert weights == [-1, -2.5, -4.25, -6.125, -8.0625, -9.046875]
    assert (best, [epoch["validation_loss"] for epoch in history]) == (-4.25, [4.25, 9.046875])
    assert resumed == go_down_a_slope()


def test_format_4_needs_no_command(path):
    shutil.copy(HERE / "checkpoint_v4.pt", path)
    assert "opens as it is" in tool.upgrade(path)
    assert path.read_bytes() == (HERE / "checkpoint_v4.pt").read_bytes()


def test_the_error_gives_the_command_which_keeps_the_original_and_runs_once(path):
    shutil.copy(HERE / "checkpoint_v3.pt", path)
    with pytest.raises(ValueError, match=r"older format 3.*python tools/upgrade.py .*run.pt"):
        Checkpoint(path, {})
    assert "Upgraded" in try_python(ROOT / "tools/upgrade.py", path).stdout
    upgraded = path.read_bytes()
    assert "opens as it is" in tool.upgrade(path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["run.pt", "run.pt.v3"]
    assert path.with_name("run.pt.v3").read_bytes() == (HERE / "checkpoint_v3.pt").read_bytes()
    assert path.read_bytes() == upgraded
    shutil.copy(HERE / "checkpoint_v3.pt", path)
    with pytest.raises(FileExistsError, match=r"run.pt.v3 is in the way"):
        tool.upgrade(path)


def release(version, folder):
    command = ["git", "-C", ROOT, "show", f"{RELEASES[version]}:trainkit_estimator.py"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        pytest.skip("needs the repository's history")
    (folder / "released.py").write_bytes(done.stdout)
    return folder / "released.py"


KINDS = "shuffled", "generator", "persistent", "numpy", "distributed", "batch sampler", "ours"
FITS = [f"fit on {kind}" for kind in KINDS]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("version", "ranks", "names"),
    [
        (1, 1, FITS),
        (2, 1, [*FITS, "loop on shuffled"]),
        (3, 1, [*FITS, "plain loop on shuffled", "loop on ours"]),
        (3, 2, ["fit on distributed", "plain loop on distributed"]),
        (4, 1, [*FITS, "plain loop on shuffled", "loop on ours"]),
        (4, 2, ["fit on distributed", "plain loop on distributed"]),
    ],
)
def test_a_run_of_each_release_ends_as_it_would_have_there(version, ranks, names, forks, tmp_path):
    if ranks > 1 and not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no fully_shard")
    script, old = HERE / "released.py", release(version, tmp_path)
    forks.run(script, old, tmp_path / "whole", 0, *names, ranks=ranks)
    forks.run(script, old, tmp_path / "run", 8, *names, ranks=ranks)
    for name in names:
        tool.upgrade(tmp_path / "run" / f"{name}.pt")
    done = forks.attempt(
        script, ROOT / "trainkit_estimator.py", tmp_path / "run", 0, *names, ranks=ranks
    )
    assert (done.returncode, done.stderr.count("epoch 2, step 7")) == (0, len(names)), done.stderr
    assert "RuntimeWarning" not in done.stderr
    for name in names:
        whole, run = (
            json.loads((tmp_path / each / f"{name}.json").read_text()) for each in ("whole", "run")
        )
        assert run == whole, name
