"""The bar around a loop that has a `start_index`, as a checkpoint's does."""

import pytest


class Steps:
    """Yields the numbers from 17 to 25, and saves before each and at the end."""

    start_index = 17

    def __init__(self, save=int):
        self.numbers = iter(range(17, 25))
        self.save = save

    def __len__(self):
        return 25

    def __iter__(self):
        return self

    def __next__(self):
        self.save()
        return next(self.numbers)


class Batches:
    start_index = 17

    def __len__(self):
        raise TypeError("no length")

    def __iter__(self):
        yield from range(17, 25)


@pytest.mark.parametrize(
    ("loop", "options", "first", "last"),
    [
        (Steps, {}, "17/25", "25/25"),
        (Steps, {"initial": 0}, "0/25", "8/25"),
        (Steps, {"initial": 117, "total": 200}, "117/200", "125/200"),
        (Batches, {}, "17it", "25it"),
    ],
)
def test_the_total_and_the_start_come_from_the_iterable_unless_given(
    make_bar, out, loop, options, first, last
):
    assert list(make_bar(loop(), **options)) == list(range(17, 25))
    assert (first in out.frames[0].split(), last in out.frames[-1].split()) == (True, True)


def test_a_start_index_that_is_no_integer_is_ignored(make_bar):
    class Page(list):
        def start_index(self):
            return 11

    assert make_bar(Page("ab")).n == 0


def test_the_iterable_can_pause_the_bar(make_bar, clock, out):
    bar = make_bar(Steps(lambda: clock.pause(bar, 60)))
    for _ in bar:
        clock.wait(1)
    assert any(frame.startswith("paused:  80%") for frame in out.frames)
    assert out.frames[-1] == "100%|##########| 25/25 [00:08<00:00,  1.00it/s]"
    assert bar.paused_seconds == 9 * 60
