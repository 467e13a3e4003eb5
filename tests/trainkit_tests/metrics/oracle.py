"""Random histories of a meter, and what its statistics must be after them."""

import math
import statistics

import pytest
from hypothesis import strategies as st

finite = st.floats(-1e6, 1e6, width=32)
values = st.one_of(finite, finite, finite, finite, st.sampled_from([math.nan, math.inf, -math.inf]))
updates = st.tuples(
    values, st.sampled_from([1, 1, 0, 0.5, 32, 1000]), st.sampled_from([1, 1, 1, 310])
)
actions = st.sampled_from(["read", "read", "round trip", "reset"])
histories = st.lists(st.one_of(updates, updates, actions), max_size=12)


def total_of(terms):
    return math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)


def assert_statistics(meter, given, window_size, skip):
    given = [(value, n) for value, n in given if n]
    kept = [(value, n) for value, n in given if math.isfinite(value) or not skip]
    count, total = sum(n for _, n in kept), total_of([value * n for value, n in kept])
    window = [value for value, _ in kept][-(window_size or len(kept)) :]
    ordered = [math.nan] if any(map(math.isnan, window)) else window or [0]
    exact = {
        "count": count,
        "nonfinite": sum(not math.isfinite(value) for value, _ in given),
        "median": statistics.median(ordered),
        "min": min(ordered),
        "max": max(ordered),
        "value": window[-1] if window else 0,
        "last_value": window[-1] if window else 0,
    }
    found = {name: getattr(meter, name) for name in exact}
    assert found == pytest.approx(exact, rel=0, abs=0, nan_ok=True)
    assert list(meter.deque) == pytest.approx(window, rel=0, abs=0, nan_ok=True)
    largest = max((abs(value) for value in window if math.isfinite(value)), default=0)
    mean = total_of(window) / (len(window) or 1)
    assert meter.avg == pytest.approx(mean, rel=0, abs=1e-14 * largest, nan_ok=True)
    # Each addition to a running sum may round its last bit.
    rounding = len(kept) * 2**-52 * sum(abs(value) * n for value, n in kept if math.isfinite(value))
    assert meter.total == pytest.approx(total, rel=0, abs=rounding, nan_ok=True)
    assert meter.global_avg * count == pytest.approx(total, rel=0, abs=2 * rounding, nan_ok=True)
