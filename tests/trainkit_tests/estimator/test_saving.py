import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from trainkit_estimator import Identity, PTSPredictor, SampleWindows, Standardize

from .. import ROOT
from .models import ForecastEstimator, RegressionEstimator, full_disk, results, table, unlabelled

HERE = Path(__file__).parent


@pytest.fixture
def predictor():
    return RegressionEstimator(norm=True).train(table())


@pytest.fixture
def path(predictor, tmp_path):
    predictor.save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_a_renamed_copy_in_a_new_process_predicts_the_same(predictor, path, forks, tmp_path):
    shutil.copy(ROOT / "trainkit_estimator.py", tmp_path / "renamed.py")
    models = (HERE / "models.py").read_text().replace("trainkit_estimator", "renamed")
    (tmp_path / "models.py").write_text(models)
    (tmp_path / "script.py").write_text("""
import sys
sys.modules["trainkit_estimator"] = None
from models import *
predictor = RegressionEstimator(quiet(seed=5), norm=True).load_predictor("model.pt")
print(results(predictor, unlabelled(table())).tolist())
""")
    printed = forks.run(tmp_path / "script.py")
    assert json.loads(printed) == results(predictor, unlabelled(table())).tolist()
    assert torch.load(path, weights_only=True)["version"] == 4


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_the_stored_sample_of_each_version_still_loads(version):
    predictor = RegressionEstimator(width=1).load_predictor(HERE / f"predictor_v{version}.pt")
    # Its means are 1, 2, 3, its deviations 2, its weights 0.5 and its biases 0.25.
    (guess,) = predictor.predict([{"x": [3, 4, 5]}])
    assert guess.item() == pytest.approx(0.5 * np.tanh(3 * 0.5 + 0.25) + 0.25)


def test_the_stored_sample_of_a_chains_state_still_loads():
    scaling = {"version": 1, "field": "target", "mean": [2.0], "std": [4.0]}
    windows = {"version": 1, "context_length": 2, "prediction_length": 1}
    chain = Identity() + Standardize("target") + SampleWindows(2, 1)
    chain.load_state_dict({"version": 1, "steps": [{}, scaling, windows]})
    (window,) = chain([{"target": [[0], [6], [10]]}], is_train=False)
    assert window["past_target"].tolist() == [[1], [2]]


class Learned(Identity):
    state = None

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


class LearnedEstimator(RegressionEstimator):
    def create_transformation(self):
        return Learned()


def test_numpy_values_in_a_users_state_come_back(tmp_path):
    predictor = LearnedEstimator().train(table())
    state = {"array": np.arange(6.0).reshape(2, 3)[:, ::-1], 3: (np.float32(0.5), None, [True])}
    predictor.input_transform.state = state
    predictor.save(tmp_path / "new folder" / "model.pt")
    loaded = LearnedEstimator().load_predictor(tmp_path / "new folder" / "model.pt")
    np.testing.assert_equal(loaded.input_transform.state, state)


@pytest.mark.parametrize(("value", "kind"), [(range(2), "range"), (np.array(["a"]), "ndarray")])
def test_state_that_could_not_be_loaded_is_not_saved(value, kind, tmp_path):
    predictor = LearnedEstimator().train(table())
    predictor.input_transform.state = [value]
    with pytest.raises(TypeError, match=rf"\['state'\]\[0\], a {kind}"):
        predictor.save(tmp_path / "model.pt")
    assert list(tmp_path.iterdir()) == []


def test_a_predictor_may_use_only_part_of_the_transformation(tmp_path):
    class Rescaling(RegressionEstimator):
        def create_transformation(self):
            return Standardize("x") + Standardize("y")

        def create_predictor(self, transformation, trained_network, device):
            x, y = transformation.transformations
            predictor = super().create_predictor(x, trained_network, device)
            mean, std = y.mean.item(), y.std.item()
            predictor.output_transform = lambda batch, outputs: outputs * std + mean
            return predictor

    predictor, entries = Rescaling().train(table()), unlabelled(table())
    predictor.save(tmp_path / "model.pt")
    loaded = Rescaling().load_predictor(tmp_path / "model.pt")
    assert np.array_equal(results(loaded, entries), results(predictor, entries))


def flip_a_weight(path):
    weights = torch.load(path, weights_only=True)["network"]["layers.0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated, damaged"),
        (lambda path: path.write_bytes(b""), "truncated, damaged"),
        (flip_a_weight, "truncated, damaged"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a saved predictor"),
        (lambda path: torch.save(torch.ones(1), path), "not a saved predictor"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a saved predictor"),
        (
            lambda path: torch.save({**torch.load(path, weights_only=True), "version": 5}, path),
            "format version 5, and this file reads version 4",
        ),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_and_not_changed(path, spoil, message):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"model.pt .*{message}"):
        RegressionEstimator(norm=True).load_predictor(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "other", [RegressionEstimator(), RegressionEstimator(norm=True, width=9), ForecastEstimator()]
)
def test_another_estimators_file_is_refused(path, other):
    with pytest.raises(ValueError, match="saved by another estimator, or with other settings"):
        other.load_predictor(path)


def test_windows_of_another_length_are_refused_though_the_weights_fit(tmp_path):
    class Longer(ForecastEstimator):
        def create_transformation(self):
            return SampleWindows(6, 2)

    ForecastEstimator().train([{"target": np.arange(9)}]).save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"other settings.*'context_length': 5"):
        Longer().load_predictor(tmp_path / "model.pt")


class Holding(RegressionEstimator):
    """Its network and its step hold attributes that no weight's shape shows."""

    def __init__(self, on_net=(), on_step=()):
        super().__init__()
        self.on_net, self.on_step = dict(on_net), dict(on_step)

    def create_transformation(self):
        step = Identity()
        vars(step).update(self.on_step)
        return step + Identity()

    def create_training_network(self, device):
        net = super().create_training_network(device)
        vars(net.layers).update(self.on_net)
        return net


@pytest.mark.parametrize(
    ("place", "path"), [("on_net", "Regression.layers"), ("on_step", "Chain.0")]
)
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (np.int64(24), 1),
        ([1, 7], (1, 7, 28)),
        (0.1, 10.0),
        (True, False),
        ("relu", "tanh"),
        (torch.relu, torch.tanh),
        (None, 3),
    ],
)
def test_another_lag_scale_flag_or_name_is_refused_though_the_weights_fit(
    place, path, saved, other, tmp_path
):
    Holding(**{place: {"season": saved}}).train(table()).save(tmp_path / "model.pt")
    Holding(**{place: {"season": saved}}).load_predictor(tmp_path / "model.pt").save(
        tmp_path / "again.pt"
    )
    for name in "model.pt", "again.pt":
        with pytest.raises(ValueError, match=f"its {path}.season is .*strict=False"):
            Holding(**{place: {"season": other}}).load_predictor(tmp_path / name)
    Holding(**{place: {"season": other}}).load_predictor(tmp_path / name, strict=False)


def test_another_activation_is_refused(path):
    class Other(RegressionEstimator):
        def create_training_network(self, device):
            net = super().create_training_network(device)
            net.layers[2] = torch.nn.Sigmoid()
            return net

    with pytest.raises(ValueError, match=r"its Regression.layers.2 is 'Tanh', not 'Sigmoid'"):
        Other(norm=True).load_predictor(path)


def test_settings_that_the_weights_do_not_rest_on_may_differ(tmp_path):
    free = {"device": "cuda", "batch_size": 8, "seed": 1, "num_samples": 10, "_own": 1, "calls": 0}
    predictor = Holding(free, free).train(table())
    predictor.prediction_net.layers.calls = 10  # What changes in training is no setting.
    predictor.save(tmp_path / "model.pt")
    other = {name: type(value)(0) for name, value in free.items()}
    loaded, entries = (
        Holding(other, other).load_predictor(tmp_path / "model.pt"),
        unlabelled(table()),
    )
    assert np.array_equal(results(loaded, entries), results(predictor, entries))


def test_a_full_disk_leaves_the_last_file_whole(predictor, path):
    before, message = path.read_bytes(), r"Could not write .*model.pt.*File too large"
    with full_disk(len(before) // 2), pytest.raises(OSError, match=message):
        predictor.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_synced_before_it_replaces_the_last_and_its_folder_after(
    predictor, path, monkeypatch
):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), path.stat())))
    predictor.save(path)
    if os.name == "posix":
        folder, there = synced.pop()
        assert (folder.st_ino, there.st_ino) == (path.parent.stat().st_ino, path.stat().st_ino)
    new, old = synced[-1]
    assert (new.st_ino, new.st_size) == (path.stat().st_ino, path.stat().st_size)
    assert old.st_ino != new.st_ino


def test_saving_through_a_link_keeps_the_link(predictor, path):
    (link := path.with_name("latest.pt")).symlink_to(path)
    predictor.save(link)
    assert link.is_symlink()


def test_a_module_gets_back_the_version_that_it_was_saved_with(path, monkeypatch):
    def load(self, state, prefix, metadata, *rest):
        versions.append(metadata.get("version"))

    versions = []
    monkeypatch.setattr(torch.nn.BatchNorm1d, "_load_from_state_dict", load)
    RegressionEstimator(norm=True).load_predictor(path)
    assert versions == [torch.nn.BatchNorm1d._version]


def test_a_predictor_made_by_hand_saves_what_its_estimator_loads(predictor, path):
    settings = 4, None, None, predictor.device, predictor.input_transform
    PTSPredictor(predictor.prediction_net, *settings).save(path)
    loaded, entries = RegressionEstimator(norm=True).load_predictor(path), unlabelled(table())
    assert np.array_equal(results(loaded, entries), results(predictor, entries))


def test_a_predictors_own_transformation_and_length_are_saved_too(tmp_path):
    class Separate(RegressionEstimator):
        def create_predictor(self, transformation, trained_network, device):
            return PTSPredictor(trained_network, 4, self.prediction_length, None, None, Learned())

    estimator = Separate()
    predictor = estimator.train(table())
    predictor.input_transform.state = 7
    predictor.save(tmp_path / "model.pt")
    assert estimator.load_predictor(tmp_path / "model.pt").input_transform.state == 7
    estimator.prediction_length = 3
    with pytest.raises(ValueError, match="its prediction_length is None, not 3"):
        estimator.load_predictor(tmp_path / "model.pt")
