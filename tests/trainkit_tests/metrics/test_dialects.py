"""`log_every` as torchvision's and DINOv2's scripts call it, on a virtual clock."""

import itertools
import json
import math
import pickle
import re

import pytest

from trainkit_metrics import MetricLogger, SmoothedValue


def positions(lines):
    return re.findall(r"\[ *(\d+/?\d*)\]", "\n".join(lines))


def first_line(logger):
    lines = []
    list(logger.log_every([0], 1, write=lines.append))
    return lines[0]


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


# ---- torchvision, DETR, DeiT and MAE -------------------------------------------------------------


def test_a_loop_in_torchvisions_style_prints_its_line(wait, capsys):
    class Loader(list):
        def __iter__(self):
            for item in super().__iter__():
                wait(0.5)
                yield item

    logger = MetricLogger(delimiter="  ")
    logger.add_meter("lr", SmoothedValue(window_size=1, fmt="{value}"))
    for loss in logger.log_every(Loader(range(25)), 10, "Epoch: [0]"):
        wait(1.5)
        logger.update(loss=loss, lr=0.1)
        logger.meters["acc1"].update(50.0, n=32)
    logger.synchronize_between_processes()
    out, err = capsys.readouterr()
    *lines, summary = out.splitlines()
    rest = "acc1: 50.0000 (50.0000)  time: 2.0000  data: 0.5000"
    assert lines == [
        f"Epoch: [0]  [ 0/25]  eta: 0:00:48  lr: 0.1  loss: 0.0000 (0.0000)  {rest}",
        f"Epoch: [0]  [10/25]  eta: 0:00:28  lr: 0.1  loss: 5.0000 (5.0000)  {rest}",
        f"Epoch: [0]  [20/25]  eta: 0:00:08  lr: 0.1  loss: 10.5000 (10.0000)  {rest}",
        f"Epoch: [0]  [24/25]  eta: 0:00:00  lr: 0.1  loss: 14.5000 (12.0000)  {rest}",
    ]
    assert " ".join(summary.split()) == (
        "Epoch: [0] lr: 0.1 loss: 12.000 acc1: 50.000 total time: 50.000 s"
    )
    assert err == ""


def test_a_jump_shows_in_the_line_and_the_meter_stays_as_it_is(wait):
    logger = MetricLogger()
    lines = []
    for loss in logger.log_every([0.1] * 70 + [5.0] * 25, 10, write=lines.append):
        wait(loss)
        logger.update(loss=loss)
    assert lines[-2] == "[94/95]  eta: 0:00:00  loss: 5.0000 (1.3895)  time: 5.0000  data: 0.0000"
    assert (str(logger), logger.loss.median, len(logger.loss.deque)) == ("loss: 1.389", 0.1, 95)


class Shouting(SmoothedValue):
    def __str__(self):
        return f"{self.value}!"


@pytest.mark.parametrize(
    ("meter", "text"),
    [
        (SmoothedValue(), "89.5000 (49.5000)"),
        (SmoothedValue(fmt=None), "89.5000 (49.5000)"),
        (SmoothedValue(3), "98.0000 (49.5000)"),
        (SmoothedValue(window_size=50), "74.5000 (49.5000)"),
        (SmoothedValue(fmt="{global_avg:.3f}"), "49.500"),
        (SmoothedValue(1, "{value:.0f}"), "99"),
        (Shouting(), "99.0!"),
    ],
)
def test_the_line_keeps_a_users_window_and_format_in_a_copy_and_after_loading(meter, text):
    logger = MetricLogger().add_meter("x", meter).update_list(x=range(100))
    assert f"  x: {text}  " in first_line(logger)
    assert f"  x: {text}  " in first_line(pickle.loads(pickle.dumps(logger)))
    logger.load_state_dict(json.loads(json.dumps(logger.state_dict())))
    assert f"  x: {text}  " in first_line(logger)


def test_a_meter_that_a_state_brings_has_no_format_of_the_users():
    logger = MetricLogger()
    logger.load_state_dict(MetricLogger().update_list(x=[1, 2, 6]).state_dict())
    assert "  x: 2.0000 (3.0000)  " in first_line(logger)


@pytest.mark.parametrize(
    ("items", "reported"),
    [
        (range(5), ["0/5", "2/5", "4/5"]),
        (range(4), ["0/4", "2/4", "3/4"]),
        (iter(range(4)), ["0", "2", "3"]),
        ([], []),
    ],
)
def test_the_last_item_gets_one_line(items, reported):
    lines = []
    list(MetricLogger().log_every(items, 2, write=lines.append))
    assert positions(lines) == reported


@pytest.mark.parametrize(
    "call",
    [
        lambda logger: logger.log_every("abc", 2, header="Test:"),
        lambda logger: logger.log_every("abc", print_freq=2, header="Test:"),
        lambda logger: logger.log_every(iterable="abc", header="Test:", print_freq=2, tqdm=False),
        lambda logger: logger.log_every("abc", 2, "Test:", None),
    ],
)
def test_each_spelling_of_torchvisions_call_works(call, capsys):
    assert list(call(MetricLogger())) == ["a", "b", "c"]
    lines = capsys.readouterr().out.splitlines()
    assert [line[:12] for line in lines] == ["Test:  [0/3]", "Test:  [2/3]", "Test:  total"]


# ---- DINOv2 --------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((10, "Training", 50, 20), {}),
        ((10, "Training", 50), {"start_iteration": 20}),
        ((10, "Training"), {"n_iterations": 50, "start_iteration": 20}),
        ((), {"print_freq": 10, "header": "Training", "n_iterations": 50, "start_iteration": 20}),
    ],
)
def test_dinov2s_call_counts_from_the_start_and_stops(arguments, keywords, wait, capsys):
    endless = itertools.count()
    taken = []
    for item in MetricLogger().log_every(endless, *arguments, **keywords):
        wait(1)
        taken.append(item)
    assert (taken, next(endless)) == (list(range(30)), 30)
    lines = capsys.readouterr().out.splitlines()
    assert positions(lines) == ["20/50", "30/50", "40/50", "49/50"]
    assert lines[0] == "Training  [20/50]  eta: 0:00:29  time: 1.0000  data: 0.0000"


@pytest.mark.parametrize(
    ("counts", "items", "reported"),
    [
        ((3,), "abc", ["0/3", "2/3"]),
        ((9,), "abcde", ["0/9", "4/9"]),
        ((None, 3), "ab", ["4/5"]),
        ((5, 5), "", []),
        ((5, 7), "", []),
        ((0,), "", []),
    ],
)
def test_a_loop_ends_at_n_iterations_or_with_its_items(counts, items, reported):
    lines = []
    assert "".join(MetricLogger().log_every("abcde", 10, "", *counts, write=lines.append)) == items
    assert positions(lines) == reported


def test_the_output_file_gets_a_json_line_for_each_report(wait, tmp_path):
    path = tmp_path / "metrics.json"
    path.write_text('{"earlier": 1}\n')
    logger = MetricLogger(delimiter="  ", output_file=str(path), unused=None)
    logger.add_meter("lr", SmoothedValue(1, "{value}"))
    for step in logger.log_every(itertools.count(), 20, "Training", 50, 20):
        wait(2)
        logger.update(loss=step, lr=step / 10)
        assert len(records(path)) == 1 + (step > 0) + (step > 20)
    timings = {"iter_time": 2, "data_time": 0}
    assert records(path) == [
        {"earlier": 1},
        {"iteration": 20, **timings, "lr": 0, "loss": 0},
        {"iteration": 40, **timings, "lr": 2, "loss": 10.5},
        {"iteration": 49, **timings, "lr": 2.9, "loss": 19.5},
    ]
    assert list(logger.meters) == ["unused", "lr", "loss"]


@pytest.mark.parametrize("tqdm", [True, False])
def test_without_print_freq_it_gets_one_every_30_seconds_and_at_the_end(tqdm, wait, tmp_path):
    logger = MetricLogger(tqdm=tqdm, output_file=tmp_path / "metrics.json")
    for _ in logger.log_every(range(7)):
        wait(10)
    assert [record["iteration"] for record in records(logger.output_file)] == [2, 5, 6]


def test_a_nonfinite_value_is_written_as_null(tmp_path):
    logger = MetricLogger(output_file=tmp_path / "metrics.json")
    for _ in logger.log_every([0]):
        logger.update(a=math.nan, b=math.inf, c=-math.inf, d=1.0)
    (record,) = records(logger.output_file)
    assert [record[name] for name in "abcd"] == [None, None, None, 1]


def test_a_meter_does_not_replace_the_index_or_a_timing(wait, tmp_path):
    logger = MetricLogger(output_file=tmp_path / "metrics.json")
    for _ in logger.log_every(range(3)):
        wait(1)
        logger.update(iteration=70, iter_time=80, data_time=90)
    own = {"iteration": 2, "iter_time": 1, "data_time": 0}
    meters = {"meter/iteration": 70, "meter/iter_time": 80, "meter/data_time": 90}
    assert records(logger.output_file) == [{**own, **meters}]


def test_no_output_file_makes_no_meter():
    assert MetricLogger(output_file=None).meters == {}


@pytest.mark.parametrize("name", ["missing/metrics.json", "."])
def test_a_path_that_cannot_be_a_file_is_refused_before_the_loop(name, tmp_path):
    logger = MetricLogger(output_file=tmp_path / name)
    with pytest.raises(ValueError, match=f"output_file .* folder that exists.*{tmp_path.name}"):
        logger.log_every(range(3), 1)
    assert list(tmp_path.iterdir()) == []
