import pytest


@pytest.fixture(autouse=True)
def no_timed_saves(monkeypatch):
    """A save by the clock writes unfinished chunks, so a slow machine would count other writes."""
    monkeypatch.setattr("trainkit_chunks._SAVE_SECONDS", 1000)
