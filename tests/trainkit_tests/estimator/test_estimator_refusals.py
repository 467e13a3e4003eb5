"""An estimator that would learn or predict wrongly is refused. The nearest right one passes."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from trainkit_estimator import (
    AdhocTransform,
    InferenceDataLoader,
    MapTransformation,
    PTSPredictor,
    SampleWindows,
    Standardize,
    TrainDataLoader,
)

from .models import (
    ForecastEstimator,
    Hooks,
    RegressionEstimator,
    Stream,
    quiet,
    results,
    table,
    unlabelled,
)

WAVES = [{"target": 5 + np.sin(np.arange(40) / 2 + phase)} for phase in range(4)]
HISTORIES = [{"target": entry["target"][:-2]} for entry in WAVES]


def never():
    return quiet(callbacks=[Hooks(lambda state: pytest.fail("It took a step"))])


def forecaster(transformation=None, forward=None, trainer=None, **predicting):
    class Net(torch.nn.Linear):
        pass

    class Estimator(ForecastEstimator):
        def create_transformation(self):
            return transformation() if transformation else super().create_transformation()

        def create_training_network(self, device):
            return Net(5, 2).to(device) if forward else super().create_training_network(device)

        def create_predictor(self, transformation, net, device):
            return PTSPredictor(net, 1, 2, None, device, transformation, **predicting)

    Net.forward = forward
    return Estimator(trainer)


def linear(net, past):
    return functional.linear(past, net.weight, net.bias)


def test_a_long_series_gives_no_window_with_padding():
    (batch,) = TrainDataLoader(WAVES, SampleWindows(12, 4), 500, None, 1)
    assert batch["past_observed"].cpu().all()


def standardized():
    drop_axis = AdhocTransform(lambda entry: {"target": entry["target"][:, 0]})
    return Standardize("target") + drop_axis + SampleWindows(5, 2)


def test_a_standardized_target_needs_the_way_back():
    data = [{"target": entry["target"][:, None]} for entry in WAVES]
    with pytest.raises(ValueError, match=r"Standardize\('target'\).* an output_transform"):
        forecaster(standardized, trainer=never()).train(data)
    predictor = forecaster(standardized, output_transform=lambda _, out: out + 5).train(data)
    assert results(predictor, data).shape == (4, 2)


def test_so_does_any_other_label():
    class Estimator(RegressionEstimator):
        def create_transformation(self):
            return Standardize("x") + Standardize("y")

    with pytest.raises(ValueError, match=r"Standardize\('y'\).* an output_transform"):
        results(Estimator().train(table()), unlabelled(table()))


def test_a_time_step_is_no_feature():
    with pytest.raises(ValueError, match=r"each time step for a feature.*\(time, 1\)"):
        forecaster(lambda: Standardize("target") + SampleWindows(5, 2), trainer=never()).train(
            WAVES
        )


class Vocabulary(MapTransformation):
    def estimate(self, entries):
        self.size = len(list(entries))

    def map_transform(self, entry, is_train):
        return entry


class SavedVocabulary(Vocabulary):
    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


def test_what_a_transform_has_learned_must_be_saved(path):
    predictor = forecaster(lambda: Vocabulary() + SampleWindows(5, 2)).train(WAVES)
    with pytest.raises(TypeError, match="What Vocabulary has learned in estimate"):
        predictor.save(path)
    assert not path.exists()
    estimator = forecaster(lambda: SavedVocabulary() + SampleWindows(5, 2))
    estimator.train(WAVES).save(path)
    assert estimator.load_predictor(path).input_transform.transformations[0].size == 4


@pytest.mark.parametrize(
    ("training", "validation"),
    [(WAVES, WAVES), (WAVES, [dict(WAVES[2])]), (stream := Stream(WAVES), stream)],
)
def test_validation_series_that_are_all_trained_on(training, validation):
    with pytest.raises(ValueError, match="Every series of validation_data is in training_data"):
        forecaster(trainer=never()).train(training, validation)


def test_a_forecast_in_eval_mode_is_no_validation_loss():
    def switching(net, past_target, future_target=None):
        guess = linear(net, past_target)
        return (guess - future_target) ** 2 if net.training else guess

    def dropping(net, past_target, future_target=None):
        return (
            linear(net, functional.dropout(past_target, 0.5, net.training)) - future_target
        ) ** 2

    with pytest.raises(ValueError, match="uses 'future_target' only in train mode"):
        forecaster(forward=switching, trainer=never()).train(HISTORIES, WAVES)
    forecaster(forward=dropping, trainer=(trainer := quiet())).train(HISTORIES, WAVES)
    assert trainer.history[-1]["validation_loss"] > 0


def test_kwargs_get_every_field_in_training_and_in_prediction():
    def forward(net, past_target, **others):
        seen.add(tuple(sorted(others)))
        return linear(net, past_target)

    seen = set()
    results(forecaster(forward=forward).train(WAVES), WAVES)
    assert seen == {("future_observed", "future_target", "past_observed"), ("past_observed",)}


@pytest.mark.parametrize("kind", ["covariates", "past_covariates"])
def test_nan_in_a_covariate(kind):
    entry = {"target": [1, 2, 3], "price": [None, 5, 6]}
    with pytest.raises(ValueError, match="'price' of entry 0 holds NaN: fill it"):
        list(SampleWindows(1, 1, **{kind: "price"})([entry], True))


def test_a_past_covariate_gives_no_future_and_needs_none():
    windows = SampleWindows(2, 1, past_covariates=["rain"])
    for is_train in True, False:
        (window,) = windows([{"target": [1, 2, 3], "rain": [4, 5, 6]}], is_train)
        assert window["past_rain"].tolist() == (window["past_target"] + 3).tolist()
        assert "future_rain" not in window
    with pytest.raises(ValueError, match="past_covariates must not name"):
        SampleWindows(2, 1, covariates=["rain"], past_covariates=["rain"])


def test_a_training_target_with_time_last():
    target = np.random.default_rng(0).random((4, 500))
    with pytest.raises(ValueError, match=r"the shape \(4, 500\).* put time first"):
        TrainDataLoader([{"target": target}], SampleWindows(12, 4), 2, None, 1)
    for right in target.T, np.ones((20, 500)):
        (batch,) = TrainDataLoader([{"target": right}], SampleWindows(12, 4), 2, None, 1)
        assert batch["past_target"].shape == (2, 12, right.shape[1])


@pytest.mark.parametrize(
    "draw", [np.random.rand, np.random.default_rng(0).random, lambda: np.random.rand() < 1e-9]
)
def test_a_random_transform_before_the_windows(draw):
    before = AdhocTransform(lambda entry: {"target": entry["target"] + draw()})
    with pytest.raises(ValueError, match="move it after SampleWindows"):
        TrainDataLoader(WAVES, before + SampleWindows(5, 2), 2, None, 1)
    assert len([*TrainDataLoader(Stream(WAVES), before + SampleWindows(5, 2), 2, None, 1)]) == 1


@pytest.mark.parametrize(("trained", "given"), [(0.5, 1), (1, 1.0)])
def test_a_field_comes_in_the_type_that_it_had_in_training(trained, given, path):
    def forward(net, past_target, past_price):
        types.add(past_price.dtype)
        return linear(net, past_target)

    def priced(price):
        return [{**entry, "price": [price] * 42} for entry in WAVES]

    types = set()
    estimator = forecaster(lambda: SampleWindows(5, 2, covariates=["price"]), forward)
    estimator.train(priced(trained)).save(path)
    results(estimator.load_predictor(path), priced(given))
    assert types == {torch.float32 if trained == 0.5 else torch.int64}


def test_a_series_with_a_start_gives_the_start_of_its_forecast():
    start = pytest.importorskip("pandas").Period("2020-01", "M")
    (batch,) = InferenceDataLoader(
        [{"target": [1, 2, 3], "start": start}], SampleWindows(2, 1), 1, None
    )
    assert list(map(str, batch["forecast_start"])) == ["2020-04"]
