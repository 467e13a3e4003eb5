"""The numbers, against `statistics` and `math.fsum`."""

import collections
import copy
import itertools
import json
import math
import pickle
import statistics
import tracemalloc
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkit_metrics import MetricLogger, SmoothedValue

from .oracle import assert_statistics, histories


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(histories, st.sampled_from([None, 1, 4, 300]), st.booleans(), st.booleans())
def test_each_statistic_is_right_after_any_history(history, window, skip, through_logger):
    logger = MetricLogger().add_meter("x", SmoothedValue(window, skip_nonfinite=skip))
    given_so_far = []
    for action in history:
        if action == "reset":
            logger.reset()
            given_so_far.clear()
        elif action == "read":
            assert_statistics(logger.x, given_so_far, window, skip)
        elif action == "round trip":
            state, logger = json.dumps(logger.state_dict()), MetricLogger()
            logger.load_state_dict(json.loads(state))
        else:
            value, n, times = action
            for _ in range(times):
                logger.update(n=n, x=value) if through_logger else logger.x.update(value, n)
            given_so_far += [(value, n)] * times
    assert_statistics(logger.x, given_so_far, window, skip)


def test_an_empty_meter_is_all_zero():
    meter = SmoothedValue(fmt="{count} {total} {global_avg} {median} {avg} {min} {max} {value}")
    assert str(meter) == "0" + " 0.0" * 7


def test_the_median_of_an_even_number_is_between_the_middle_two():
    assert SmoothedValue().update_list([1, 2, 3, 4]).median == statistics.median([1, 2, 3, 4])


@pytest.mark.parametrize("values", list(itertools.permutations([math.nan, 1, 2])))
def test_nan_shows_wherever_it_comes(values):
    meter = SmoothedValue().update_list(values)
    assert all(map(math.isnan, [meter.median, meter.min, meter.max, meter.avg, meter.global_avg]))


def test_the_total_is_a_plain_running_sum_however_often_it_is_read():
    values = [math.sin(step) * 10 ** (step % 9) for step in range(1000)]
    meter = SmoothedValue(1)
    totals = [meter.update(value, 3).total for value in values]
    assert totals == list(itertools.accumulate(3 * value for value in values))


def test_with_no_window_each_statistic_is_right_after_each_value():
    values = [round(math.sin(step * step), 1) for step in range(200)]
    meter = SmoothedValue()
    for count, value in enumerate(values, 1):
        meter.update(value)
        so_far = values[:count]
        assert meter.median == statistics.median(so_far)
        assert (meter.min, meter.max) == (min(so_far), max(so_far))
        assert meter.avg == pytest.approx(statistics.fmean(so_far), abs=1e-14)


@pytest.mark.parametrize("statistic", ["median", "avg", "min", "max"])
def test_with_no_window_a_report_reads_only_the_new_values(statistic):
    read = []

    class Watched(collections.UserList):
        def __getitem__(self, index):
            found = self.data[index]
            read.extend(found if isinstance(index, slice) else [found])
            return found

    meter = SmoothedValue(fmt=f"{{{statistic}}}")
    meter._window = Watched()
    for step in range(100):
        str(meter.update(step))
    assert read == list(range(100))


def test_a_copy_does_not_share_what_the_original_has_sorted():
    meter = SmoothedValue(fmt="{median} {max}").update_list([1, 2, 3])
    assert str(meter) == "2.0 3.0"
    twin = copy.copy(meter).update_list([8, 9])
    assert (str(twin), str(meter.update_list([0, 0]))) == ("3.0 9.0", "1.0 3.0")


def test_sums_beyond_float64_are_infinite_not_errors():
    meter = SmoothedValue().update_list([1e308, 1e308])
    assert (meter.total, meter.median, meter.nonfinite) == (math.inf, 1e308, 0)


def test_numbers_of_any_type_become_python_floats():
    np = pytest.importorskip("numpy")
    values = [True, 1, Fraction(1), np.float32(1), np.float64(1), np.bool_(1), np.ones((1, 1), int)]
    meter = SmoothedValue().update_list(values).update(1, n=np.int64(3))
    assert [type(value) for value in meter.deque] == [float] * 8
    assert (meter.count, type(meter.count), meter.total) == (10, int, 10)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((2, "{avg}"), {}),
        ((2,), {"fmt": "{avg}"}),
        ((), {"window_size": 2, "fmt": "{avg}"}),
        (("loss", 2, "{avg}"), {}),
    ],
)
def test_both_dialects_give_a_window_and_a_format(arguments, keywords):
    assert str(SmoothedValue(*arguments, **keywords).update_list([9, 1, 2])) == "1.5"


@pytest.mark.parametrize(
    ("value", "text"),
    [(12345.678, "12345.678"), (1e-4, "1.00e-04"), (-1e-9, "-1.00e-09"), (0, "0.000")],
)
def test_the_default_format_hides_no_value(value, text):
    assert str(SmoothedValue(fmt=None).update(value)) == text


def test_a_format_spec_applies_to_the_global_average():
    meter = SmoothedValue("loss", 1, "{name}={value}").update_list([1, 2])
    assert f"{meter} {meter:.2f}" == "loss=2.0 1.50"


@pytest.mark.parametrize(
    ("spec", "text"),
    [(">6", "   2.0"), ("*^7", "**2.0**"), ("5", "2.0  "), (">6.2f", "  1.50"), ("05", "001.5")],
)
def test_a_spec_that_only_aligns_applies_to_the_meters_own_text(spec, text):
    assert format(SmoothedValue(fmt="{value}").update_list([1, 2]), spec) == text


def test_a_format_computes_only_what_it_names():
    class NoMedian(SmoothedValue):
        median = property(lambda self: 1 / 0)

    assert str(NoMedian(fmt="{max}").update(3)) == "3.0"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("loss", None, "{mean}"), ValueError, "'loss' cannot be filled .'mean'.*may be name"),
        (("loss", None, "{reset}"), ValueError, "'reset'"),
        (("loss", None, "{:.3f}"), ValueError, "cannot be filled"),
        (("loss", None, "{avg:d}"), ValueError, "Unknown format code 'd'"),
        ((0,), ValueError, "window_size must be at least 1, got 0"),
        (("loss", 2.5), TypeError, "window_size must be an integer, got 2.5"),
        ((20, 30), TypeError, "two window sizes, 20 and 30"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        SmoothedValue(*arguments)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_equal_and_independent_even_inside_a_loop(clone):
    logger = MetricLogger(" | ", loss="{median}")
    for _ in logger.log_every([0], verbose=0):
        twin, meter = clone(logger.update(loss=1.0).update(loss=2.0)), clone(logger.loss)
    assert (twin.state_dict(), twin.delimiter) == (logger.state_dict(), " | ")
    twin.update(loss=9.0, new=1.0)
    meter.update(8.0)
    assert [list(one.deque) for one in (logger.loss, twin.loss, meter)] == [
        [1, 2],
        [1, 2, 9],
        [1, 2, 8],
    ]


def test_the_stored_sample_of_version_1_still_loads():
    settings = {"name": "loss", "window_size": 2, "fmt": "{avg}", "skip_nonfinite": True}
    sums = {"synchronized": [6.0, 12.0, 0.0], "since": [2.0, 8.0, 0.0]}
    meter = {"version": 1, "settings": settings, "values": [3.0, 5.0], "nonfinite": 1, **sums}
    logger = MetricLogger().update(loss=7.0, other=1.0)
    held = logger.loss
    logger.load_state_dict({"version": 1, "meters": {"loss": meter}})
    assert (logger.as_dict(), str(held), held.count, held.nonfinite) == ({"loss": 2.5}, "4.0", 8, 1)


def test_the_stored_sample_of_a_logger_that_the_first_release_pickled_still_works():
    logger = pickle.loads(Path(__file__).with_name("logger_v1.pickle").read_bytes())
    assert (logger.as_dict(), str(logger.lr)) == ({"lr": 2.0, "loss": 2.5}, "3.0")
    lines = []
    for loss in logger.log_every([10.0], 1, "", write=lines.append):
        logger.update(loss=loss)
    assert "loss: 3.0000 (4.0000)" in lines[0]
    assert (copy.deepcopy(logger).loss.count, logger.loss.median) == (5, 3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update(version=2), "version 2, and this MetricLogger reads version 1"),
        (lambda state: state["meters"]["b"].update(version=2), "this SmoothedValue reads"),
        (lambda state: state["meters"]["b"].pop("since"), "not from a SmoothedValue's"),
        (lambda state: state.pop("meters"), "not from a MetricLogger's"),
    ],
)
def test_a_bad_state_changes_no_meter(spoil, message):
    logger, state = MetricLogger().update(a=1), MetricLogger().update(a=2, b=3).state_dict()
    spoil(state)
    with pytest.raises(ValueError, match=message):
        logger.load_state_dict(state)
    assert logger.as_dict() == {"a": 1}


@pytest.mark.parametrize(("window", "most"), [(20, 5_000), (None, 9.5 * 50_000)])
def test_memory_is_flat_with_a_window_and_8_bytes_a_value_without(window, most):
    logger = MetricLogger().add_meter("x", SmoothedValue(window))
    tracemalloc.start()
    try:
        for step in range(50_000):
            logger.update(x=step / 3)
        assert tracemalloc.get_traced_memory()[0] < most
    finally:
        tracemalloc.stop()


def test_a_format_of_the_users_own_is_kept_for_a_small_value():
    assert str(SmoothedValue(fmt="{global_avg:.1f}").update(1e-4)) == "0.0"


def test_nonfinite_is_right_as_the_first_statistic_read():
    assert SmoothedValue().update(math.inf).nonfinite == 1


def test_the_median_of_one_tiny_value_is_that_value():
    assert SmoothedValue().update(5e-324).median == 5e-324
