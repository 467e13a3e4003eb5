"""`log_every` around a loop that has a `start_index`, as a checkpoint's does."""

import itertools

import pytest

from trainkit_metrics import MetricLogger

from .test_dialects import positions


class Steps:
    """Yields the numbers from `start_index` to `stop`, and saves when asked for one more."""

    def __init__(self, start_index, stop, length, save=None):
        self.start_index = start_index
        self.stop = stop
        self.length = length
        self.save = save or int
        self.saved = False

    def __len__(self):
        if self.length is None:
            raise TypeError("no length")
        return self.length

    def __iter__(self):
        yield from range(self.start_index, self.stop)
        self.save()
        self.saved = True


def run(steps, *counts, **options):
    lines = []
    items = list(MetricLogger().log_every(steps, 10, "", *counts, write=lines.append, **options))
    return items, positions(lines)


@pytest.mark.parametrize(
    ("length", "reported"), [(25, ["20/25", "24/25"]), (None, ["20", "24"])], ids=["len", "no len"]
)
def test_the_total_and_the_start_come_from_the_iterable(length, reported):
    steps = Steps(17, 25, length)
    assert run(steps) == (list(range(17, 25)), reported)
    assert steps.saved


def test_a_length_that_is_too_short_does_not_cut_a_resumed_loop():
    assert run(Steps(17, 25, 20))[0] == list(range(17, 25))


@pytest.mark.parametrize("start", [0, 17, 25])
@pytest.mark.parametrize("gives_start", [True, False])
def test_a_loop_that_ends_at_n_iterations_runs_to_its_end(start, gives_start):
    steps = Steps(start, 25, 25)
    assert run(steps, 25, *[start] * gives_start)[0] == list(range(start, 25))
    assert steps.saved


@pytest.mark.parametrize("length", [25, None, 20])
def test_a_longer_loop_stops_at_n_iterations(length):
    steps = Steps(17, 25, length)
    assert run(steps, 20) == ([17, 18, 19], ["19/20"])
    assert not steps.saved


def test_no_item_is_taken_from_a_longer_loop_after_the_last():
    class Counter(itertools.count):
        def __len__(self):
            return 25

    counter = Counter()
    assert (run(counter, 3)[0], next(counter)) == ([0, 1, 2], 3)


def test_explicit_counts_win():
    assert run(Steps(17, 25, 25), start_iteration=0)[1] == ["0/25", "7/25"]
    steps = Steps(17, 25, 25)
    assert run(steps, 125, 117)[1] == ["120/125", "124/125"]
    assert steps.saved


def test_a_start_index_that_is_no_integer_is_ignored():
    class Page(list):
        def start_index(self):
            return 11

    assert run(Page("ab")) == (["a", "b"], ["0/2", "1/2"])


def test_the_iterable_can_pause_the_timings(wait):
    logger, lines = MetricLogger(), []
    steps = Steps(17, 25, 25, logger.paused()(lambda: wait(60)))
    for _ in logger.log_every(steps, 10, "", 25, write=lines.append):
        wait(1)
    assert lines[0].startswith("[20/25]  eta: 0:00:04")
    assert (steps.saved, lines[-1]) == (True, "total time: 8.000 s")
