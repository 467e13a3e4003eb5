"""A network under `fully_shard`, its optimizer and its average are parts like any other."""

import json
import pickle
import re
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch

from trainkit_estimator import Checkpoint

SCRIPT = Path(__file__).with_name("sharded.py")
if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
    pytest.skip("this torch has no fully_shard", allow_module_level=True)


def new_net():
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def result(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(scope="module")
def runs(forks, tmp_path_factory):
    """The result of an uninterrupted run, and the folder of one that was killed as it saved."""
    alone, killed = (tmp_path_factory.mktemp("sharded") for _ in range(2))
    forks.run(SCRIPT, alone, 7, ranks=2)
    assert forks.attempt(SCRIPT, killed, 7, "killed", ranks=2).returncode == -signal.SIGKILL
    return result(alone), killed


@pytest.mark.parametrize("ranks", [2, 3, 1])
def test_it_resumes_on_any_ranks_and_leaves_one_folder(ranks, runs, forks, tmp_path):
    expected, killed = runs
    shutil.copytree(killed, folder := tmp_path / "run")
    assert sum(each.is_dir() for each in folder.iterdir()) == 2
    done = forks.attempt(SCRIPT, folder, 7, ranks=ranks)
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
        Checkpoint(path, {"net": new_net()})


@pytest.fixture
def shards(runs, path):
    """The folder of a copy of the killed run's checkpoint, which is at `path`."""
    shutil.copytree(runs[1], path.parent, dirs_exist_ok=True)
    return path.with_name(torch.load(path, weights_only=True)["shards"])


def test_a_changed_byte_gives_the_same_weights_or_the_error_that_says_so(shards, path):
    def weights():
        Checkpoint.load(path, {"net": (net := new_net())})
        return [weight.tolist() for weight in net.parameters()]

    expected, outcomes = weights(), set()
    first = torch.tensor(expected[0][0]).numpy().tobytes()
    for file in shards / ".metadata", shards / "__0_0.distcp":
        whole = file.read_bytes()
        for at in *range(0, len(whole), len(whole) // 25), whole.find(first) % len(whole):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :])
            try:
                outcomes.add((file.name, weights() == expected))
            except ValueError as error:
                outcomes.add((file.name, "damaged" if "is damaged" in str(error) else error))
        file.write_bytes(whole)
    assert outcomes == {
        (".metadata", "damaged"),
        ("__0_0.distcp", "damaged"),
        ("__0_0.distcp", True),
    }


def test_an_index_runs_no_code(shards, path):
    class Touching:
        def __reduce__(self):
            return open, (str(path.with_name("touched")), "w")

    (shards / ".metadata").write_bytes(index := pickle.dumps(Touching()))
    torch.save({**torch.load(path, weights_only=True), "index": zlib.crc32(index)}, path)
    with pytest.raises(ValueError, match=r"is damaged \(its index names _?io.open"):
        Checkpoint(path, {"net": new_net()})
    assert not path.with_name("touched").exists()


def test_a_save_deletes_only_the_shards_of_this_run_that_are_not_kept(shards, path, forks):
    path.rename(path.with_name("renamed.pt"))
    path.with_name("run.pt.step1000.shards").mkdir()
    forks.run(SCRIPT, path.parent, 7, "keep", ranks=2)
    files = "renamed.pt", "run-000006.pt", "run.pt"
    named = [torch.load(path.with_name(name), weights_only=True)["shards"] for name in files]
    found = {each.name for each in path.parent.iterdir()}
    assert found == {*files, *named, "run.pt.step1000.shards", "result.json"}
    for name in files:
        Checkpoint.load(path.with_name(name), {"net": new_net()})


MESHES = """
import os, torch, torch.distributed.nn, trainkit_estimator as kit
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
distributed.init_process_group("gloo")
one, other = (init_device_mesh("cpu", (2,), mesh_dim_names=(name,)) for name in "ab")

def two_meshes():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return nn.Sequential(fully_shard(net[0], mesh=one), fully_shard(net[1], mesh=other))

def tensor_parallel():
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4), nn.Linear(4, 4))
    return parallelize_module(net, one, {"1": ColwiseParallel(), "2": RowwiseParallel()})

def run(new_net, path, steps, **options):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((net := new_net()).parameters(), 0.1, foreach=False)
    for _ in kit.Checkpoint(path, {"net": net, "optimizer": optimizer}, **options).steps(steps):
        optimizer.zero_grad()
        net(inputs := torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
    return [weight.full_tensor().tolist() for weight in net.parameters()], inputs.sum().item()

for new_net in two_meshes, tensor_parallel:
    run(new_net, name := new_net.__name__, 2)
    resumed, whole = run(new_net, name, 4), run(new_net, f"{name}.whole", 4)
    os.write(1, f"{name} {resumed == whole} {resumed[1]}\\n".encode())
run(two_meshes, None, 1, seed=0)
try:
    run(tensor_parallel, None, 1, seed=0)
except ValueError as error:
    os.write(1, f"{error}\\n".encode())
distributed.barrier()
os._exit(0)
"""


def test_two_meshes_resume_and_tensor_parallel_ranks_draw_alike_or_are_refused(forks, tmp_path):
    (tmp_path / "script.py").write_text(MESHES)
    lines = sorted(forks.run(tmp_path / "script.py", ranks=2).splitlines())
    assert lines[::2] == lines[1::2]
    assert "'net' is tensor parallel" in lines[0]
    assert [line.split()[:2] for line in lines[2::2]] == [
        ["tensor_parallel", "True"],
        ["two_meshes", "True"],
    ]
