"""A checkpoint's file among other processes, on odd paths, and damaged."""

import os
import random
import zipfile

import pytest
import torch

from trainkit_estimator import Checkpoint

from .models import RegressionEstimator, table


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
    assert steps == [0, 1, 2]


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
    with pytest.raises(RuntimeError, match=r"Another process has replaced .*a path of its own"):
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
        assert archive.comment
        attributes = [whole.rindex(name.encode()) - 8 for name in archive.namelist()]
        directory = range(archive.start_dir, len(whole))
    rng, count = random.Random(0), int(os.environ.get("TRAINKIT_DRAWS", 60))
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
