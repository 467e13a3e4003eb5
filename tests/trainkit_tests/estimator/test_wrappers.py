"""The loaders, optimizers and schedulers of accelerate and Fabric resume to the same bits."""

import importlib.util
import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("wrapped.py")


@pytest.mark.parametrize(("ranks", "workers"), [pytest.param(1, 1, marks=pytest.mark.slow), (2, 0)])
@pytest.mark.parametrize("library", ["accelerate", "lightning_fabric"])
def test_an_accumulating_loop_resumes_with_no_replay(library, ranks, workers, forks, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    done = forks.attempt(SCRIPT, tmp_path, library, workers, ranks=ranks)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Resuming from") == 3
    assert "epoch 2, step 26" in done.stderr
    assert "RuntimeWarning" not in done.stderr
    for rank in range(ranks):
        (whole, _), (resumed, loaded) = json.loads((tmp_path / f"{rank}.json").read_text())
        assert resumed == whole
        assert loaded == (0 if workers else 8 + 2 * 4)  # The fingerprint, and the last two batches.
