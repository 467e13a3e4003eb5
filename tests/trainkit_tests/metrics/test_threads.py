"""Threads that share meters lose no value."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainkit_metrics import MetricLogger, SmoothedValue

THREADS = 4


def in_threads(function):
    """Run it in each thread. They give way on each line of ours, which no scheduler would."""

    def give_way(frame, event, argument):
        if frame.f_globals.get("__name__") != MetricLogger.__module__:
            return None
        time.sleep(0)
        return give_way

    def run(thread):
        sys.settrace(give_way)
        function(thread)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS)))


@pytest.mark.parametrize("window", [None, 20])
def test_threads_that_update_and_read_lose_no_value(window):
    logger = MetricLogger().add_meter("x", SmoothedValue(window, "{median} {max} {avg}"))

    def work(thread):
        for step in range(30):
            logger.update(n=thread + 1, x=2.0, **{f"new {step // 10}": thread})
            state = logger.x.state_dict()
            assert state["since"][1] == 2 * state["since"][0]
            if step % 10 == 0:
                assert str(logger).startswith("x: 2.0 2.0 2.0 ")

    in_threads(work)
    assert (logger.x.count, logger.x.total, len(logger.x.deque)) == (300, 600, window or 120)
    assert [meter.count for meter in logger.meters.values()] == [300, 100, 100, 100]
    assert logger.as_dict() == {"x": 2, "new 0": 2, "new 1": 2, "new 2": 2}


def test_threads_lose_no_value_that_waits_on_a_device():
    pytest.importorskip("torch")
    from .test_tensors import remote

    meter = SmoothedValue()

    def work(thread):
        for step in range(20):
            meter.update(remote(1.0)).update(2.0, remote(2)).update(3.0)
            if step % 5 == thread:
                assert meter.max == 3

    in_threads(work)
    assert (meter.count, meter.total, len(meter.deque)) == (320, 640, 240)


def test_a_subclass_may_bring_a_lock_of_its_own():
    class Locked(SmoothedValue):
        def __init__(self):
            super().__init__()
            self._lock = threading.Lock()

        def update(self, value, n=1):
            with self._lock:
                return super().update(value, n)

    assert Locked().update(2.0).total == 2
