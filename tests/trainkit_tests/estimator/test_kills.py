"""Real processes, really killed."""

import json
import signal
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("killable.py")


@pytest.mark.parametrize(
    ("ranks", "loader", "kills"),
    [
        (1, "torch", ["step", "validation", "saving"]),
        (2, "shuffled", ["saving"]),
        (3, "ours", ["step"]),
    ],
)
def test_a_killed_run_ends_with_the_same_bits(ranks, loader, kills, forks, tmp_path):
    if loader == "shuffled":
        pytest.importorskip("trainkit_chunks")
    alone, killed = tmp_path / "alone", tmp_path / "killed"
    forks.run(SCRIPT, alone, loader, ranks=ranks)
    for when in kills:
        done = forks.attempt(SCRIPT, killed, loader, when, ranks=ranks)
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert not (killed / "0.json").exists()
    done = forks.attempt(SCRIPT, killed, loader, ranks=ranks)
    assert (done.returncode, done.stderr.count("Resuming from")) == (0, 1), done.stderr

    expected = (alone / "0.json").read_text()
    assert 2 < len(json.loads(expected)[0]) < 30  # It stopped early.
    results = {path.name: path.read_text() for path in killed.iterdir() if path.name != "run.pt"}
    assert results == {f"{rank}.json": expected for rank in range(ranks)}
