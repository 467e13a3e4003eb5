"""A checkpoint's file among other processes, on odd paths, and damaged."""

import itertools
import os
import random
import re
import zipfile

import pytest
import torch

from trainkit_estimator import Checkpoint

from .models import RegressionEstimator, batches, new_net, quiet, same_weights, table


def test_reading_a_live_jobs_file_harms_nothing(path, monkeypatch):
    def read_meanwhile(file, sync=os.fsync):
        Checkpoint(path, {"notes": (read := {})})
        steps.append(read["step"])
        sync(file)

    notes, steps = {"step": 0}, []
    checkpoint = Checkpoint(path, {"notes": notes}, every=1)
    checkpoint.save()
    monkeypatch.setattr(os, "fsync", read_meanwhile)  # The job's next file is half written then.
    for notes["step"] in checkpoint.steps(2):
        pass
    assert list(dict.fromkeys(steps)) == [0, 1, 2]
    assert Checkpoint(path, {"notes": {}}).step == 2


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("first_saves", [0, 1])
def test_a_save_does_not_overwrite_another_processs(background, first_saves, forks, path):
    checkpoint = Checkpoint(path, {"notes": {"job": 1}}, background=background)
    list(checkpoint.epochs(first_saves))
    (script := path.with_name("other.py")).write_text("""
import trainkit_estimator as kit
checkpoint = kit.Checkpoint("run.pt", {"notes": (notes := {})})
notes["job"] = 2
checkpoint.save()
""")
    forks.run(script)
    with pytest.raises(RuntimeError, match=r"Another process has replaced .*its own path"):
        checkpoint.save()
    assert torch.load(path, weights_only=True)["shared"]["notes"] == {"job": 2}


def test_a_file_that_was_touched_copied_back_or_deleted_is_still_the_jobs(path):
    def copy_back():
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content)

    checkpoint = Checkpoint(path, {})
    for step, change in zip(checkpoint.steps(9), [bool, path.touch, copy_back, path.unlink]):
        change()
        checkpoint.save()
        assert torch.load(path, weights_only=True)["step"] == step


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Checkpoint("~/runs/a.pt", {}).save()
    RegressionEstimator().train(table()).save("~/runs/b.pt")
    RegressionEstimator().load_predictor("~/runs/b.pt")
    files = [file.relative_to(tmp_path).as_posix() for file in sorted(tmp_path.rglob("*.pt"))]
    assert files == ["home/runs/a.pt", "home/runs/b.pt"]


@pytest.mark.parametrize("refusals", [3, 99])
def test_a_rename_that_is_refused_is_tried_again_for_some_seconds(refusals, path, monkeypatch):
    def replace(source, target, real=os.replace):
        if len(waits) < refusals:  # As Windows does while another process has the file open.
            raise PermissionError("Access is denied")
        real(source, target)

    waits = []
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("time.sleep", waits.append)
    if refusals == 3:
        Checkpoint(path, {}).save()
        assert path.exists()
    else:
        with pytest.raises(OSError, match=r"Could not write .*denied"):
            Checkpoint(path, {}).save()
        assert sum(waits) == pytest.approx(5)


def test_one_changed_byte_gives_the_same_state_or_the_error_that_says_so(path):
    def run(is_whole):
        weights = torch.zeros(3)
        checkpoint = Checkpoint(path, {"weights": weights})
        for epoch in checkpoint.epochs(2):
            for batch in checkpoint.batches([4, 5]):
                if epoch == 2:
                    return weights.tolist(), batch, checkpoint.step
                weights += batch * is_whole

    expected, whole = run(True), path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        attributes = [whole.rindex(name.encode()) - 8 for name in archive.namelist()]
        directory = range(archive.start_dir, len(whole))
    rng, count = random.Random(0), int(os.environ.get("TRAINKIT_DRAWS", 25))
    places = [*rng.choices(directory, k=4 * count), *rng.choices(range(len(whole)), k=count)]
    changes = [(at, rng.randrange(1, 256)) for at in places] + [(at, 0x10) for at in attributes]
    outcomes = set()
    for at, bits in changes:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :])
        try:
            outcomes.add(run(False) == expected)
        except ValueError as error:
            outcomes.add("damaged" if "truncated, damaged" in str(error) else error)
    assert outcomes == {True, "damaged"}


@pytest.mark.parametrize("which", range(3))
def test_a_changed_byte_in_one_of_several_equal_tensors_is_found(which, path):
    Checkpoint(path, {"all": [torch.full((50_000,), 7, dtype=torch.uint8) for _ in "abc"]}).save()
    whole = bytearray(path.read_bytes())
    whole[[found.start() for found in re.finditer(b"\x07{50000}", whole)][which] + 9] = 8
    path.write_bytes(whole)
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint.load(path, {"all": []})


@pytest.mark.parametrize("failing", range(1, 5))
def test_one_failed_read_is_not_taken_for_another_job(failing, path, monkeypatch):
    def open_or_fail(*arguments, real=zipfile.ZipFile):
        if next(reads) == failing:
            raise OSError("Stale file handle")
        return real(*arguments)

    reads = itertools.count(1)
    monkeypatch.setattr(zipfile, "ZipFile", open_or_fail)
    assert list(Checkpoint(path, {}, every=1).steps(4)) == [1, 2, 3, 4]
    assert next(reads) > 5


def test_a_folder_that_cannot_rename_is_found_before_the_first_step(path, monkeypatch):
    def replace(source, target):
        raise OSError("Function not implemented")

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match=r"Could not write .*not implemented"):
        next(Checkpoint(path, {}).steps(1))
    assert list(path.parent.iterdir()) == []


def names(path):
    return sorted(file.name for file in path.parent.iterdir())


@pytest.mark.parametrize("background", [False, True])
def test_keep_leaves_the_last_steps_and_copies_nothing(background, path):
    inodes = {}
    for total in 300, 1000:
        checkpoint = Checkpoint(path, {}, every=100, keep=3, background=background)
        for step in checkpoint.steps(total):
            if step % 100 == 1 and step > 100 and not background:
                inodes[step - 1] = path.stat().st_ino
    assert names(path) == ["run-000800.pt", "run-000900.pt", "run.pt"]
    for step in 800, 900:
        kept = path.with_name(f"run-000{step}.pt")
        assert (Checkpoint(kept, {}).step, inodes.get(step)) in [
            (step, None),
            (step, kept.stat().st_ino),
        ]


def test_keep_works_on_a_disk_with_no_links_and_in_a_trainer(path, monkeypatch):
    def link(source, target):
        raise OSError("Operation not supported")

    monkeypatch.setattr(os, "link", link)
    quiet(epochs=4, checkpoint_path=path, keep=2).fit(new_net(), batches())
    assert names(path) == ["run-000015.pt", "run.pt"]


def test_keep_deletes_only_what_this_run_made(path):
    list(Checkpoint(path, {}, every=1, keep=2).steps(3))
    path.with_name("run-000001.pt").write_text("the user's")
    list(Checkpoint(path, {}, every=1, keep=2).steps(5))
    assert names(path) == ["run-000001.pt", "run-000004.pt", "run.pt"]
    path.unlink()
    with pytest.raises(FileExistsError, match="earlier steps of it lie beside it"):
        next(Checkpoint(path, {}, keep=2).steps(9))


def test_load_restores_some_parts_and_writes_nothing(path):
    quiet(checkpoint_path=path).fit(trained := new_net(), batches())
    before = path.read_bytes()
    Checkpoint.load(path, {"network": (net := new_net().eval())})
    assert (same_weights(net, trained), net.training) == (True, False)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at .*rnu.pt"):
        Checkpoint.load(path.with_name("rnu.pt"), {"network": net})
    with pytest.raises(ValueError, match=r"has no part named 'net': choose among .*'network'"):
        Checkpoint.load(path, {"net": net})
    assert (names(path), path.read_bytes()) == (["run.pt"], before)


def test_resumed_says_whether_the_run_began_from_a_file(path):
    (first := Checkpoint(path, {})).save()
    assert (first.resumed, Checkpoint(path, {}).resumed) == (False, True)


def test_a_network_takes_its_weights_straight_from_the_file(path):
    quiet(checkpoint_path=path).fit(trained := new_net(norm=True), batches())
    weights = torch.load(path, weights_only=True)["shared"]["network"]
    (net := new_net(norm=True)).load_state_dict(weights)
    assert same_weights(net, trained)
