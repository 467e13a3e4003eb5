"""A network under `fully_shard`, its optimiser and its average are parts like any other."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from trainkit_estimator import Checkpoint

SCRIPT = Path(__file__).with_name("sharded.py")
if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
    pytest.skip("this torch has no fully_shard", allow_module_level=True)


def result(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(scope="module")
def runs(forks, tmp_path_factory):
    """The result of a run left alone, and the folder of one that was killed as it saved."""
    alone, killed = (tmp_path_factory.mktemp("sharded") for _ in range(2))
    forks.run(SCRIPT, alone, 7, ranks=2)
    assert forks.attempt(SCRIPT, killed, 7, "killed", ranks=2).returncode == -signal.SIGKILL
    return result(alone), killed


@pytest.mark.parametrize(("ranks", "way"), [(2, "background"), (3, ""), (1, "")])
def test_it_resumes_on_any_ranks_and_leaves_one_folder(ranks, way, runs, forks, tmp_path):
    expected, killed = runs
    shutil.copytree(killed, folder := tmp_path / "run")
    assert len(list(folder.glob("*.shards"))) == 2
    done = forks.attempt(SCRIPT, folder, 7, way, ranks=ranks)
    assert (done.returncode, done.stderr.count("epoch 1, step 2")) == (0, 1), done.stderr
    assert [
        line for line in done.stderr.splitlines() if re.search("Warning: (?!Typed)", line)
    ] == []
    assert result(folder) == (expected if ranks == 2 else pytest.approx(expected, abs=1e-5))
    named = torch.load(folder / "run.pt", weights_only=True).get("shards")
    assert {file.name for file in folder.iterdir()} == {"run.pt", "result.json", named} - {None}


def test_each_rank_has_written_its_shard_and_the_file_holds_no_weight(runs):
    saved = torch.load(runs[1] / "run.pt", weights_only=True)
    assert len(list((runs[1] / saved["shards"]).glob("*.distcp"))) == 2
    assert not any(map(torch.is_tensor, saved["shared"]["net"].values()))


def test_a_file_without_its_folder_says_so(runs, path):
    shutil.copy(runs[1] / "run.pt", path)
    with pytest.raises(FileNotFoundError, match="keep that folder beside the file"):
        Checkpoint(path, {})
