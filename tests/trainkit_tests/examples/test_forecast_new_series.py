"""The interval of a series that has too few changes to show how much it varies."""

import numpy as np
import pytest

import forecast

BRIEF = {"epochs": 1, "num_batches_per_epoch": 2, "progress": None}
NAN = np.nan


def widths(histories, horizon=3):
    """Return the narrowest interval of each series."""
    histories = [np.array(history, float) for history in histories]
    quantiles = forecast.quantiles_of(histories, horizon, 7, **BRIEF)
    assert (np.diff(quantiles) >= 0).all()
    return (quantiles[..., 2] - quantiles[..., 0]).min(1)


def without_width(histories, horizon):
    """Return forecasts that repeat each series' last value as all three quantiles."""
    return np.array([np.full((horizon, 3), history[-1], float) for history in histories])


@pytest.mark.parametrize("days", [40, forecast.ENOUGH_VALUES], ids=["small file", "large file"])
def test_a_new_product_gets_about_the_interval_of_an_old_one(days):
    old = np.random.default_rng(0).poisson(20, days)
    new = [[18], [18, 18], [18, 18, 18], [NAN, 18, NAN, NAN, 18], [18, 18.001]]
    noise = 2.56 * np.sqrt(18)  # 80% of such counts lie within 2.56 deviations.
    for width in widths([old, *new])[1:]:
        assert 0.6 * noise < width < 2 * noise


@pytest.mark.parametrize("level", [0.003, 18, -18.5, 2e9])
def test_a_file_of_only_equal_values_gets_an_interval_in_its_own_units(level):
    for width in widths([[level], [level, level]]):
        assert 0.2 * abs(level) < width < 2 * abs(level)


@pytest.mark.parametrize("others", [[], [[0, 0, 3, 0, 0, 0, 0, 0, 1, 0]], [[0.0, 52.17, 0.0, 9.5]]])
def test_a_new_product_that_has_sold_nothing_may_sell_but_not_below_zero(others):
    histories = [np.array(history, float) for history in [[0, 0], *others]]
    low, _, high = forecast.quantiles_of(histories, 3, 7, **BRIEF)[0].T
    assert (low == 0).all()
    assert ((high > 0.5) & (high < 100)).all()


def test_the_interval_narrows_the_longer_a_series_stands_still():
    old = np.random.default_rng(0).poisson(20, 40)
    _, three, six, sixty = widths([old, [18] * 3, [18] * 6, [18] * 60])
    assert three > six > sixty > 0
    assert sixty < 0.1


@pytest.mark.parametrize("kind", ["counts", "walks"])
def test_the_interval_of_one_value_holds_at_any_level_and_step(kind):
    rng = np.random.default_rng(0)
    levels = np.exp(rng.uniform(1, 6, (600, 1)))
    series = rng.poisson(levels, (600, 40))
    if kind == "walks":
        series = levels * np.exp(rng.normal(0, 0.03, (600, 40)).cumsum(1))
    histories = [*series[:100], *series[100:, :1]]
    quantiles = forecast.widened(without_width(histories, 8), histories)[100:]
    for step in 0, 7:
        assert 0.7 < forecast.coverage(quantiles[:, step], series[100:, 1 + step]) < 0.9


def test_medians_and_series_that_show_their_changes_stay_as_they_are():
    histories = [1e9 + np.arange(4), np.array([5.0, 90, 20, 70]), np.array([18.0])]
    before = without_width(histories, 300)
    after = forecast.widened(before, histories)
    assert np.array_equal(after[:2], before[:2])
    assert np.array_equal(after[2, :, 1], before[2, :, 1])
    assert (after[2, :, 2] > 19).all()
