import io

import pytest
import tqdm.std

from trainkit_progress import PauseAwareTqdm


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds

    def steps(self, bar, count, seconds=1):
        for _ in range(count):
            self.wait(seconds)
            bar.update()

    def pause(self, bar, seconds):
        with bar.paused():
            self.wait(seconds)


class Output(io.StringIO):
    @property
    def frames(self):
        return [frame.strip() for frame in self.getvalue().split("\r") if frame.strip()]


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(tqdm.std, "time", clock)
    return clock


@pytest.fixture
def out():
    return Output()


@pytest.fixture
def make_bar(clock, out):
    bars = []

    def make(*args, **kwargs):
        bars.append(PauseAwareTqdm(*args, file=out, **kwargs))
        return bars[-1]

    yield make
    for bar in bars:
        bar.close()
