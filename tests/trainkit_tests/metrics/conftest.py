import time

import pytest


@pytest.fixture
def wait(monkeypatch):
    """A function that moves a virtual clock on by so many seconds."""
    now = [1000.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)
