"""From a dataset to a predictor, and from a predictor to results."""

import copy
import itertools

import numpy as np
import pytest
import torch

from trainkit_estimator import (
    AdhocTransform,
    DummyEstimator,
    Estimator,
    Identity,
    Predictor,
    PTSPredictor,
    Transformation,
)

from .models import (
    ForecastEstimator,
    RegressionEstimator,
    Stream,
    new_net,
    quiet,
    results,
    same_weights,
    table,
    unlabelled,
)


def predictor_of(net, transform=None, **options):
    return PTSPredictor(net, 4, None, None, None, transform or Identity(), **options)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_trained_predictor_fits_its_data(kind, dtype):
    estimator = RegressionEstimator(quiet(epochs=40, learning_rate=0.03), dtype)
    transformation, net, predictor = estimator.train_model(kind(table()), kind(table(7)))
    guesses, truth = results(predictor, unlabelled(table())), [e["y"] for e in table()]
    assert guesses.dtype == dtype
    assert np.mean((guesses - truth) ** 2) < 0.05 * np.var(truth)
    assert (predictor.input_transform, predictor.prediction_net) == (transformation, net)


def test_the_seed_fixes_weights_order_and_windows():
    data = [{"target": np.arange(20.0) * scale} for scale in range(1, 9)]
    before = torch.get_rng_state()
    nets = [ForecastEstimator(quiet(seed=seed)).train_model(data).trained_net for seed in (1, 1, 2)]
    assert same_weights(nets[0], nets[1])
    assert not same_weights(nets[0], nets[2])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_users_own_trainer_gets_validation_only_if_there_is_some():
    calls = []
    estimator = RegressionEstimator(lambda **arguments: calls.append(arguments))
    estimator.train(table())
    estimator.train(table(), table(3))
    assert [sorted(call) for call in calls] == [
        ["input_names", "net", "train_iter"],
        ["input_names", "net", "train_iter", "validation_iter"],
    ]
    assert calls[0]["input_names"] == ["x", "y"]
    assert [len(batch["x"]) for batch in calls[1]["validation_iter"]] == [3]


def test_a_dummy_estimator_builds_its_predictor_at_once():
    class Constant(Predictor):
        def predict(self, dataset):
            return (0 for _ in dataset)

    estimator = DummyEstimator(Constant, prediction_length=3, freq="D")
    assert estimator.train(None) is estimator.predictor
    assert (estimator.prediction_length, estimator.freq) == (3, "D")
    with pytest.raises(TypeError, match="abstract"):
        Estimator()


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "training_data is empty"),
        (Stream([]), ValueError, "training_data is empty"),
        ((entry for entry in table()), TypeError, "training_data is a generator"),
        (table()[0], TypeError, "training_data must be a collection"),
        (5, TypeError, "training_data must be a collection, got one int"),
        ([np.ones(3)], TypeError, "Entry 0 must be a dict"),
    ],
)
def test_unusable_training_data_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        RegressionEstimator().train(data)


@pytest.mark.parametrize(
    "series", [[3.0], [1, 2], [1, np.nan, np.nan, 4, np.nan], [5] * 12, [0] * 12], ids=str
)
def test_short_gappy_and_constant_series_give_finite_forecasts(series):
    data = [{"target": series}]
    forecasts = results(ForecastEstimator().train(data, [{"target": [*series, 1]}]), data)
    assert forecasts.shape == (1, 2)
    assert np.isfinite(forecasts).all()


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "form",
    [
        lambda values: values.tolist(),
        lambda values: values.astype(int),
        lambda values: values.astype(np.float64),
        lambda values: values.astype(">f4"),
        lambda values: values[::-1].copy()[::-1],
        lambda values: pytest.importorskip("pandas").Series(values, index=range(30, 10, -1)),
        lambda values: torch.tensor(values, requires_grad=True),
        read_only,
    ],
)
def test_each_form_of_target_gives_the_same_forecast(form):
    clean, other = (
        [{"target": make(np.arange(20, dtype=np.float32) % 7)}] for make in (np.array, form)
    )
    forecasts = [results(ForecastEstimator().train(data), data) for data in (clean, other)]
    assert np.array_equal(*forecasts)


def test_training_and_predicting_leave_the_entries_as_they_were():
    class InPlace(RegressionEstimator):
        def create_transformation(self):
            def double(entry):
                entry["x"] *= 2
                return entry

            return AdhocTransform(double) + super().create_transformation()

    data = table()
    before = copy.deepcopy(data)
    results(InPlace().train(data, data), unlabelled(data))
    np.testing.assert_equal(data, before)


def test_results_come_in_order_one_for_each_entry():
    net, entries = new_net(), unlabelled(table(10))
    expected = net(torch.tensor(np.array([e["x"] for e in entries])).float()).detach()
    np.testing.assert_allclose(results(predictor_of(net), entries), expected, rtol=1e-5)
    assert list(predictor_of(net).predict([])) == []


def test_prediction_reads_only_as_far_as_it_is_asked():
    counter = itertools.count()
    endless = ({"x": np.ones(3)} for _ in counter)
    assert next(predictor_of(new_net()).predict(endless)).shape == (1,)
    assert next(counter) == 4


def test_between_two_results_the_caller_has_gradients_and_dropout():
    net, entries = new_net(dropout=0.9), [{"x": np.ones(3)}] * 9
    running = predictor_of(net).predict(entries)
    first = next(running)
    assert torch.is_grad_enabled()
    assert net.layers[3].training
    np.testing.assert_allclose(list(running), [first] * 8, rtol=1e-5)


def test_output_transform_gets_the_batch_and_the_outputs():
    entries = [{"x": np.ones(3), "shift": [10.0 * i]} for i in range(6)]
    shifted = predictor_of(new_net(), output_transform=lambda batch, out: out + batch["shift"])
    gaps = results(shifted, entries) - results(predictor_of(new_net()), entries)
    np.testing.assert_allclose(gaps.ravel(), range(0, 60, 10), atol=1e-4)


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda batch, out: out.mean(), ValueError, "needs 4 rows"),
        (lambda batch, out: (out, out), TypeError, "is a tuple: have output_transform"),
    ],
)
def test_outputs_that_do_not_match_the_entries_are_refused(transform, error, message):
    with pytest.raises(error, match=message):
        results(predictor_of(new_net(), output_transform=transform), table())


def test_a_transformation_that_drops_entries_in_prediction_is_an_error():
    class EveryOther(Transformation):
        def __call__(self, entries, is_train):
            return itertools.islice(entries, 0, None, 2)

    with pytest.raises(ValueError, match="made 10 entries out of 20"):
        results(predictor_of(new_net(), EveryOther()), unlabelled(table()))


def test_other_unusable_arguments_are_named_at_the_call():
    with pytest.raises(ValueError, match="validation_data is empty"):
        RegressionEstimator().train(table(), [])
    with pytest.raises(TypeError, match="dataset must be a collection, got one dict"):
        predictor_of(new_net()).predict(table()[0])
    with pytest.raises(TypeError, match=r"func must be a function .* got 3"):
        AdhocTransform(3)
    with pytest.raises(TypeError, match=r"trainer must be an instance .*<class"):
        RegressionEstimator(type(quiet()))
    with pytest.raises(TypeError, match=r"trainer must be an instance .* got 3"):
        RegressionEstimator(3)
    with pytest.raises(ValueError, match="prediction_length must be at least 1, got 0"):
        PTSPredictor(new_net(), 4, 0, None, None, Identity())
    with pytest.raises(ValueError, match=r"dtype must be .* got torch.float32"):
        RegressionEstimator(dtype=torch.float32)


def test_bfloat16_results_come_as_float32():
    predictor = predictor_of(new_net(), output_transform=lambda batch, out: out.bfloat16())
    assert results(predictor, unlabelled(table())).dtype == np.float32
