"""`SampleWindows`, against cutting one window at a time with lists."""

import cProfile
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkit_estimator import (
    AdhocTransform,
    Identity,
    InferenceDataLoader,
    SampleWindows,
    TrainDataLoader,
)

from .models import ForecastEstimator, Stream

FIELDS = "past_target", "past_observed", "future_target", "future_observed"


def window(series, cut, past, future):
    steps = [
        series[t] if 0 <= t < len(series) else math.nan for t in range(cut - past, cut + future)
    ]
    values = [0 if math.isnan(step) else step for step in steps]
    seen = [not math.isnan(step) for step in steps]
    return [values[:past], seen[:past], values[past:], seen[past:]]


def rows(loader, fields=FIELDS):
    return [
        [batch[name][row].tolist() for name in fields]
        for batch in loader
        for row in range(len(batch["past_target"]))
    ]


def validation_loader(data, transformation):
    class Estimator(ForecastEstimator):
        def create_transformation(self):
            return transformation

    given = {}
    Estimator(given.update).train([{"target": [0.5, 0.5]}], data)
    return given["validation_iter"]


series = st.lists(st.integers(1, 99).map(float) | st.just(math.nan), min_size=1, max_size=12)
collections = st.lists(series.filter(lambda s: not np.isnan(s).all()), min_size=1, max_size=4)


@settings(derandomize=True, database=None, deadline=None)
@given(
    collections,
    st.integers(1, 6),
    st.integers(1, 4),
    st.sampled_from([list, Stream]),
    st.booleans(),
)
def test_each_cut_equals_a_window_cut_by_hand(collection, past, future, kind, has_later_step):
    data = kind([{"target": values, "id": i} for i, values in enumerate(collection)])
    transform = SampleWindows(past, future)
    transform = transform + Identity() if has_later_step else transform

    predicted = rows(InferenceDataLoader(data, transform, 3, None), FIELDS[:2])
    assert predicted == [window(s, len(s), past, future)[:2] for s in collection]

    validated = rows(validation_loader(data, transform))
    assert validated == [window(s, max(len(s) - future, 1), past, future) for s in collection]

    for *drawn, index in rows(TrainDataLoader(data, transform, 5, None, 2), [*FIELDS, "id"]):
        values = collection[index]
        possible = [window(values, cut, past, future) for cut in range(1, len(values) + 1)]
        useful = [cut for cut in possible if any(cut[1]) and any(cut[3])]
        assert drawn in (useful or possible)


@pytest.mark.parametrize(
    ("context", "least", "first", "last"),
    [(4, {}, 4, 7), (4, {"min_future": 1}, 4, 9), (4, {"min_past": 2}, 2, 7), (8, {}, 1, 7)],
)
def test_training_draws_each_allowed_cut_about_equally(context, least, first, last):
    torch.manual_seed(0)
    transform = SampleWindows(context, 3, **least)
    (batch,) = TrainDataLoader([{"target": np.arange(10)}], transform, 9000, None, 1)
    cuts, counts = batch["future_target"][:, 0].unique(return_counts=True)
    assert cuts.tolist() == list(range(first, last + 1))
    assert counts.max() < 1.25 * counts.min()


def test_several_variables_are_observed_one_by_one():
    (cut,) = SampleWindows(3, 1)([{"target": [[1, np.nan], [3, 4]]}], False)
    assert cut["past_target"].tolist() == [[0, 0], [1, 0], [3, 4]]
    assert cut["past_observed"].tolist() == [[0, 0], [1, 0], [1, 1]]


def test_covariates_are_cut_alike_and_other_fields_carried():
    entry = {"target": np.arange(6.0), "day": np.arange(8), "name": "a", "size": [2.5]}
    transform = SampleWindows(3, 2, covariates=["day"])
    (batch,) = TrainDataLoader([entry], transform, 20, None, 1)
    for side in "past", "future":
        assert batch[f"{side}_day"].tolist() == batch[f"{side}_target"].tolist()
    assert (batch["name"], batch["size"].tolist()) == (["a"] * 20, [[2.5]] * 20)
    (batch,) = InferenceDataLoader([entry], transform, 1, None)
    assert (batch["past_day"].tolist(), batch["future_day"].tolist()) == ([[3, 4, 5]], [[6, 7]])
    assert batch["future_day"].dtype == torch.int64
    assert "future_target" not in batch


def test_a_covariate_that_does_not_reach_the_forecast_is_an_error():
    transform = SampleWindows(3, 2, covariates=["day"])
    with pytest.raises(ValueError, match=r"'day' of entry 0 has shape \(6,\).*at least 8 steps"):
        list(transform([{"target": np.arange(6), "day": np.arange(6)}], False))


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([np.nan, np.nan], "has nothing observed"),
        ([], "has nothing observed"),
        (np.ma.masked_all(3), "has nothing observed"),
        ([1, np.inf], "holds inf"),
        ([1, 1e300], "holds inf, or a value too large for float32"),
        ([[1, 2]], r"has shape \(1, 2\)"),
        (3.0, r"has shape \(\)"),
        (["a"], "must hold real numbers"),
    ],
)
def test_an_unusable_target_is_named(kind, target, message):
    data = [{"target": [1, 2, 3], "item_id": "good"}] * 5 + [{"target": target, "item_id": "bad"}]
    expected = r"'target' of entry 5 \('bad'\) " + message
    with pytest.raises(ValueError, match=expected):
        ForecastEstimator().train(kind(data))
    with pytest.raises(ValueError, match=expected):
        list(ForecastEstimator().train(data[:1]).predict(kind(data)))


def test_steps_before_the_windows_run_once_and_steps_after_on_each_window():
    before, after = [], []
    transform = (
        AdhocTransform(lambda entry: before.append(1) or entry)
        + SampleWindows(2, 1)
        + AdhocTransform(lambda entry: after.append(entry["past_target"].shape) or entry)
    )
    loader = TrainDataLoader([{"target": np.arange(9)}] * 50, transform, 4, None, 3)
    assert len(before) == 50 + 2 * 8  # A few run twice more, to show that they are not random.
    assert len([*loader, *loader]) == 6
    assert (len(before), after) == (66, [(2,)] * 24)


def test_other_steps_see_that_validation_is_not_training():
    class Flag(Identity):
        def __call__(self, entries, is_train):
            return ({**entry, "flags": [*entry.get("flags", []), is_train]} for entry in entries)

    (batch,) = validation_loader([{"target": [1, 2, 3]}], Flag() + SampleWindows(2, 1) + Flag())
    assert (batch["flags"].tolist(), batch["future_target"].tolist()) == ([[False, False]], [[3]])


def test_changing_a_batch_does_not_change_the_next():
    loader = TrainDataLoader([{"target": [1, 2], "size": [3.0]}], SampleWindows(1, 1), 1, None, 3)
    for batch in loader:
        assert [value.item() for value in batch.values()] == [3, 1, 2, 1, 1]
        for value in batch.values():
            value.zero_()


@pytest.mark.parametrize("purpose", ["training", "validation"])
def test_a_batch_of_windows_takes_no_python_work_for_each(purpose):
    data, transform = [{"target": np.arange(9)}] * 500, SampleWindows(2, 1)
    loader = TrainDataLoader(data, transform, 500, None, 1)
    loader = loader if purpose == "training" else validation_loader(data, transform)
    with cProfile.Profile() as profile:
        assert sum(len(batch["past_target"]) for batch in loader) == 500
    assert max(entry.callcount for entry in profile.getstats()) < 500


def test_called_directly_it_cuts_at_random():
    transform = SampleWindows(1, 1, covariates="price")
    windows = list(transform([{"target": [1, 2, 3], "price": [4, 5, 6]}] * 64, True))
    assert {(*w["past_price"], *w["future_target"]) for w in windows} == {(4, 2), (5, 3)}


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_series_shorter_than_the_future_is_cut_everywhere_and_needs_no_later_covariates(kind):
    torch.manual_seed(0)
    data = kind([{"target": [1, 2, 3], "day": [1, 2, 3]}])
    (batch,) = TrainDataLoader(data, SampleWindows(1, 5, covariates=["day"]), 50, None, 1)
    assert set(batch["past_target"].ravel().tolist()) == {1, 2}


def test_nan_in_a_covariate_beyond_any_window_is_no_fault():
    entry = {"target": [1, 2], "price": [1, 2, 3, np.nan]}
    (window,) = SampleWindows(1, 1, covariates="price")([entry], False)
    assert window["future_price"].tolist() == [3]


class Doubled(SampleWindows):
    def __call__(self, entries, is_train):
        for window in super().__call__(entries, is_train):
            yield {**window, "past_target": 2 * window["past_target"]}


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_subclass_with_its_own_call_runs_in_each_loader(kind):
    data, transform = kind([{"target": [1, 1 + 1e-12]}]), Doubled(1, 1)
    sides = "past_target", "future_target"
    training = TrainDataLoader(data, transform, 1, None, 1, np.float64)
    assert rows(training, sides) == [[[2], [1 + 1e-12]]]
    assert rows(validation_loader(data, transform), sides) == [[[2], [1]]]
    assert rows(InferenceDataLoader(data, transform, 1, None), sides[:1]) == [[[2]]]
    assert "future_target" not in next(transform(data, False))


def test_covariates_of_mixed_types_keep_their_values():
    days = [True, False], np.array([100, 3], np.int8), [70_000, 1], [0.5, 2], [True, False]
    for count in range(1, len(days) + 1):
        data = [{"target": [1], "day": day} for day in days[:count]]
        (batch,) = InferenceDataLoader(data, SampleWindows(1, 1, covariates="day"), 9, None)
        assert batch["past_day"].ravel().tolist() == [day[0] for day in days[:count]]
        assert batch["future_day"].ravel().tolist() == [day[1] for day in days[:count]]
        assert batch["past_day"].dtype == (torch.int64 if count < 4 else torch.float32)


def test_series_with_one_checksum_are_told_apart(monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda *_: 0)
    data = [{"target": values} for values in ([1, 2], [1, 3], [1, 2])]
    (batch,) = InferenceDataLoader(data, SampleWindows(2, 1), 3, None)
    assert batch["past_target"].tolist() == [[1, 2], [1, 3], [1, 2]]


def test_the_loader_holds_the_series_about_once_and_a_shared_calendar_once_in_all():
    rng = np.random.default_rng(0)
    targets, calendar = rng.random((200, 2000), np.float32), rng.random((2020, 6), np.float32)
    targets[rng.random(targets.shape) < 0.1] = np.nan
    data = [{"target": target, "calendar": calendar} for target in targets]
    tracemalloc.start()
    try:
        TrainDataLoader(data, SampleWindows(40, 20, covariates="calendar"), 8, None, 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert targets.nbytes < peak < 2 * targets.nbytes


@pytest.mark.parametrize("name", ["observed", "target"])
def test_a_covariate_cannot_take_the_name_of_a_field_that_is_made(name):
    with pytest.raises(ValueError, match=rf"covariates must not name .* got \['a', '{name}'\]"):
        SampleWindows(3, 1, covariates=["a", name])


def test_signed_and_unsigned_covariates_stay_integers():
    data = [{"target": [1], "code": np.full(2, 2**24 + 1, kind)} for kind in (np.int64, np.uint64)]
    windows = SampleWindows(1, 1, covariates=["code"])(data, is_train=False)
    assert [window["past_code"].tolist() for window in windows] == [[2**24 + 1]] * 2
