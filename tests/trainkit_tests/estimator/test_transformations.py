import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trainkit_estimator import (
    AdhocTransform,
    Chain,
    Identity,
    MapTransformation,
    SampleWindows,
    Standardize,
)

from .models import Stream


def add(amount):
    return AdhocTransform(lambda entry: {"x": entry["x"] + amount})


class Total(Identity):
    """Learns in a generator, and knows the result only at the end."""

    def estimate(self, entries):
        total = 0
        for entry in entries:
            total += entry["x"]
            yield entry
        self.total = total


def test_chains_run_in_order_and_flatten():
    double = AdhocTransform(lambda entry: {"x": entry["x"] * 2})
    chain = (add(1) + Identity()).chain(Chain([double, add(10)]))
    assert list(chain([{"x": 1}, {"x": 2}], False)) == [{"x": 14}, {"x": 16}]
    assert len(chain.transformations) == 4


def test_a_chain_with_a_call_of_its_own_is_not_taken_apart():
    class TrainingOnly(Chain):
        def __call__(self, entries, is_train):
            return super().__call__(entries, True) if is_train else iter(entries)

    chain = TrainingOnly([add(1)]) + add(10)
    assert [next(chain([{"x": 0}], is_train))["x"] for is_train in (True, False)] == [11, 10]


@pytest.mark.parametrize("kind", [list, iter])
def test_estimate_runs_to_the_end_and_sees_what_the_steps_before_make(kind):
    first, second, data = Total(), Total(), [{"x": 1.0}, {"x": 5.0}]
    passed = Chain([add(1), first, Standardize("x"), add(3), second]).estimate(kind(data))
    assert (first.total, second.total) == (8, 6)
    assert list(passed) == data


def test_a_map_may_change_its_entry_in_place():
    class Clear(MapTransformation):
        def map_transform(self, entry, is_train):
            entry["x"][:] = is_train
            del entry["name"]
            return entry

    entry = {"x": np.zeros(2), "name": "a"}
    np.testing.assert_equal(list(Clear()([entry], True)), [{"x": [1, 1]}])
    np.testing.assert_equal(entry, {"x": [0, 0], "name": "a"})


def test_steps_that_are_not_transformations_are_refused():
    with pytest.raises(TypeError, match=r"use AdhocTransform\(function\)"):
        Identity() + abs
    with pytest.raises(TypeError, match="must be a Transformation instance, got <class"):
        Chain([Identity])
    with pytest.raises(TypeError, match="must return the entry, got None"):
        list(AdhocTransform(lambda entry: None)([{}], True))


values = st.floats(-1e3, 1e3, width=32) | st.just(np.nan)
tables = st.lists(arrays(float, st.tuples(st.integers(0, 4), st.just(2)), elements=values))


@settings(derandomize=True, database=None, deadline=None)
@given(tables.filter(len), st.sampled_from([0, 1e9]))
def test_standardize_learns_what_numpy_computes(parts, offset):
    entries, whole = [{"x": part + offset} for part in parts], np.concatenate(parts) + offset
    step = Standardize("x")
    step.estimate(entries)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a feature with no values.
        mean, std = np.nan_to_num([np.nanmean(whole, 0), np.nanstd(whole, 0)])
    np.testing.assert_allclose(step.mean, mean, atol=1e-9, rtol=1e-12)
    np.testing.assert_allclose(step.std, std, atol=1e-9 + offset * 2e-13)
    scaled = np.concatenate([entry["x"] for entry in step(entries, True)])
    np.testing.assert_allclose(scaled * np.where(step.std, step.std, 1) + step.mean, whole, 0, 1e-6)


def test_a_constant_feature_is_only_shifted():
    step, entries = Standardize("x"), [{"x": [0.1, float(i)]} for i in range(7)]
    step.estimate(entries)
    (scaled,) = step([{"x": [1.1, 5]}], False)
    np.testing.assert_allclose(scaled["x"], [1, 1])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [1, 2, 3]}, "'x' of entry 1 has 3 features on its last axis, not 2"),
        ({"x": [1, np.inf]}, "'x' of entry 1 holds inf"),
        ({"x": ["1", "2"]}, "'x' of entry 1 must hold real numbers"),
        ({"z": 1}, r"'x' of entry 1 is missing: it has only \['z'\]"),
    ],
)
def test_standardize_names_the_entry_that_it_cannot_use(second, message):
    with pytest.raises(ValueError, match=message):
        Standardize("x").estimate([{"x": [1, 2]}, second])


def test_standardize_must_learn_before_it_runs():
    with pytest.raises(RuntimeError, match=r"run estimate\(\)"):
        list(Standardize("x")([{"x": 1}], True))


def test_state_carries_what_a_chain_learned():
    learned, fresh = (add(1) + Standardize("x") for _ in range(2))
    learned.estimate([{"x": 1}, {"x": 5}])
    fresh.load_state_dict(learned.state_dict())
    assert next(fresh([{"x": 7}], False)) == {"x": 2}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Chain([Identity(), Identity()]), "Identity has no load_state_dict"),
        (Chain([Identity()]), "2 transforms, not 1"),
        (Identity() + Standardize("z"), "field 'x', not 'z'"),
    ],
)
def test_the_state_of_another_chain_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict((Identity() + Standardize("x")).state_dict())


def test_only_outside_training_may_an_entry_lack_the_field():
    step = Standardize("y")
    step.estimate([{"y": 1}])
    assert list(step([{"x": 1}], False)) == [{"x": 1}]
    with pytest.raises(ValueError, match="'y' of entry 0 is missing"):
        list(step([{"x": 1}], True))


@pytest.mark.parametrize(("entries", "message"), [([], "no entries"), ([{"x": []}], "0 features")])
def test_standardize_needs_something_to_learn_from(entries, message):
    with pytest.raises(ValueError, match=message):
        Standardize("x").estimate(entries)


def test_only_a_step_that_learns_costs_a_pass_and_it_need_return_nothing():
    class Count(Identity):
        def estimate(self, entries):
            self.count = len(list(entries))

    calls, count = [], Count()
    noted = AdhocTransform(lambda entry: calls.append(1) or entry)
    (noted + Identity() + count).estimate([{"x": 1}] * 3)
    assert (len(calls), count.count) == (3, 3)


def test_a_map_gets_its_own_copy_of_a_tensor():
    entry = {"x": torch.ones(1, requires_grad=True)}
    (result,) = AdhocTransform(lambda entry: {"x": entry["x"].zero_()})([entry], True)
    assert (entry["x"].item(), result["x"].item(), result["x"].requires_grad) == (1, 0, False)


def test_standardize_passes_on_the_entries_of_an_iterator_as_it_learns():
    step, entries = Standardize("x"), [{"x": 1}, {"x": 5}]
    assert (list(step.estimate(iter(entries))), step.mean) == (entries, [3])


@pytest.mark.parametrize("step", [Chain([]), Standardize("x"), SampleWindows(1, 1)], ids=type)
def test_a_state_of_a_later_format_is_refused(step):
    with pytest.raises(ValueError, match="format version 2, and this file reads version 1"):
        step.load_state_dict({**step.state_dict(), "version": 2})


def test_a_chain_learns_from_a_dataset_without_holding_it():
    data = Stream([{"x": 1}])
    assert Chain([Standardize("x")]).estimate(data) is data


def test_a_state_with_nothing_learned_stays_so():
    step = Standardize("x")
    step.load_state_dict(Standardize("x").state_dict())
    assert step.mean is step.std is None
