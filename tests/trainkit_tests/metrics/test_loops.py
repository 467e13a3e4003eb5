"""`log_every`, on a virtual clock, into files."""

import contextlib
import io
import logging
import re
import sys
import types

import pytest

from trainkit_metrics import MetricLogger


class Bar:
    def __init__(self):
        self.events = []

    def __call__(self, **options):
        return self

    def update(self, n):
        self.events.append(n)

    @contextlib.contextmanager
    def paused(self):
        self.events.append("pause")
        yield
        self.events.append("resume")

    def close(self):
        self.events.append("close")


def test_a_loop_in_trojanzoos_style(wait, capsys):
    def loader():
        for size in 3, 1:
            wait(10)
            yield size

    logger = MetricLogger(meter_length=16, indent=4)
    logger.create_meters(loss=None, top1="{global_avg:.1f}")
    for epoch in range(2):
        logger.reset()
        for size in logger.log_every(loader(), f"Epoch {epoch}", False, "Batch", verbose=2):
            wait(25)
            logger.update(n=size, loss=size + epoch).update_list(top1=[100.0] * size)
    out, err = capsys.readouterr()
    assert out.splitlines()[1] == (
        "    Epoch 1  loss: 3.500     top1: 100.0     iter: 35.000 s  data: 10.000 s  "
        "total time: 01:10"
    )
    assert (err, logger.iter_time.count, logger.memory.count) == ("", 2, 0)


@pytest.mark.parametrize(
    ("items", "counts"),
    [(range(10), ["[ 3/10]", "[ 6/10]", "[ 9/10]"]), (iter(range(10)), ["[3]", "[6]", "[9]"])],
)
def test_a_file_gets_a_plain_line_every_30_seconds(items, counts, wait, capsys):
    logger = MetricLogger(indent=2)
    for _ in logger.log_every(items, "Train", verbose=0):
        wait(10)
        logger.update(loss=1.0)
    out, err = capsys.readouterr()
    assert [line[: 8 + len(counts[0])] for line in err.splitlines()] == [
        f"  Train {count}" for count in counts
    ]
    assert (err.count("loss: 1.000\n"), out) == (3, "")
    assert not {"\r", "\x1b"} & set(err)


def test_write_gets_the_plain_lines_and_the_summary(wait, capsys, caplog):
    caplog.set_level(logging.INFO)
    logger = MetricLogger(" ", 0, indent=2, accuracy="{global_avg:.0%}")
    for _ in logger.log_every(range(4), "Train", write=logging.getLogger().info):
        wait(10)
        logger.update(accuracy=0.5)
    assert caplog.messages == [
        "  Train [3/4] eta: 00:10 accuracy: 50%",
        "  Train accuracy: 50% total time: 40.000 s",
    ]
    assert capsys.readouterr() == ("", "")


def test_without_tqdm_write_gets_only_the_summary(wait):
    lines = []
    for _ in MetricLogger(tqdm=False).log_every(range(4), write=lines.append):
        wait(10)
    assert lines == ["total time: 40.000 s"]


def test_a_pause_is_left_out_of_the_timings_and_reaches_the_bar(wait, capsys):
    logger, bar = MetricLogger(), Bar()
    for _ in logger.log_every(range(2), progress=bar):
        wait(1)
        with contextlib.suppress(OSError), logger.paused():
            wait(60)
            with logger.paused():
                wait(60)
    assert (list(logger.iter_time.deque), capsys.readouterr().out) == (
        [1, 1],
        "total time: 2.000 s\n",
    )
    assert bar.events == ["pause", "pause", "resume", "resume", 1] * 2 + ["close"]


def test_items_taken_inside_a_pause_give_no_negative_time(wait):
    logger = MetricLogger()
    loop = logger.log_every(range(3), verbose=0)
    next(loop)
    with logger.paused():
        wait(60)
        next(loop)
    list(loop)
    assert list(logger.iter_time.deque) == [0, 0, 0]


def test_a_loop_inside_another_keeps_its_own_timings(wait):
    logger = MetricLogger()
    for _ in logger.log_every(range(2), verbose=0):
        wait(1)
        with logger.paused():
            for _ in logger.log_every(range(3), verbose=0):
                wait(5)
        assert list(logger.iter_time.deque) == [5, 5, 5]
    assert list(logger.iter_time.deque) == [1, 1]


def test_leaving_early_closes_the_bar_and_prints_no_summary(capsys):
    logger, bar = MetricLogger(), Bar()
    for _ in logger.log_every(range(9), progress=bar):
        break
    with pytest.raises(ZeroDivisionError):
        [1 / item for item in logger.log_every([1, 0], progress=bar)].clear()
    with logger.paused():
        assert bar.events == ["close", 1, "close"]
    assert capsys.readouterr() == ("", "")


def test_the_timings_stay_bounded():
    logger = MetricLogger()
    assert sum(logger.log_every(range(1000), verbose=0)) == 499500
    assert (logger.iter_time.count, len(logger.iter_time.deque)) == (1000, 20)


@pytest.mark.parametrize(("in_use", "field"), [(False, ""), (True, "max mem: 3 MB")])
def test_memory_is_read_only_if_cuda_is_in_use(in_use, field, monkeypatch, capsys):
    peak = {"max_memory_allocated": lambda: 3 * 2**20} if in_use else {}
    cuda = types.SimpleNamespace(is_initialized=lambda: in_use, **peak)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    list(MetricLogger().log_every([0], verbose=3))
    assert "".join(re.findall("max mem: .* MB", capsys.readouterr().out)) == field


def test_memory_is_read_at_the_end_and_shown_only_if_asked_for(monkeypatch, capsys):
    peaks = iter(range(2**20, 2**30, 2**20))
    cuda = types.SimpleNamespace(is_initialized=lambda: True, max_memory_allocated=peaks.__next__)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    logger = MetricLogger()
    list(logger.log_every([0], verbose=0))
    assert logger.memory.max == 1
    list(logger.log_every([0], print_freq=1, verbose=2))
    step, summary = capsys.readouterr().out.splitlines()
    assert step.endswith("max mem: 2")
    assert "mem" not in summary


def test_it_takes_an_indexable_with_a_short_length_and_no_header(wait, capsys):
    class Loader:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return "ab"[index]

    for _ in MetricLogger("|", 0).log_every(Loader(), 1, None, verbose=0):
        wait(5)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:18] for line in lines] == ["[0/1]|eta: 0:00:00", "[1/1]|eta: 0:00:00"]


def test_a_name_that_the_pipes_encoding_lacks_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252"))
    logger = MetricLogger()
    for _ in logger.log_every(range(2), 1, "é"):
        logger.update(**{"λ": 1.0})
    assert pipe.getvalue().decode("cp1252").count("é") == pipe.getvalue().count(rb"\u03bb: ") == 3


@pytest.mark.parametrize("has_stdout", [True, False])
@pytest.mark.parametrize("print_freq", [None, 1])
def test_with_no_standard_error_a_loop_runs(print_freq, has_stdout, wait, monkeypatch):
    out, lines = io.StringIO(), []
    monkeypatch.setattr("sys.stderr", None)
    monkeypatch.setattr("sys.stdout", out if has_stdout else None)
    for write in None, lines.append:
        for _ in MetricLogger().log_every(range(2), print_freq=print_freq, write=write):
            wait(30)
    assert (len(lines), lines[-1]) == (3, "total time: 01:00")
    on_stdout = lines if print_freq else lines[-1:]
    assert out.getvalue().splitlines() == (on_stdout if has_stdout else [])
