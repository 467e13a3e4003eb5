"""What a person sees."""

import pytest

from ..notebook import printed, widget_changes
from ..terminal import raw_output, screens

SCRIPT = """
from trainkit_metrics import MetricLogger
logger = MetricLogger(delimiter={delimiter!r}, indent=2)
for step in logger.log_every(range(10), "Epoch 1", tqdm_header="It"):
    if step == 4:
        look()
    wait(1)
    logger.update(loss=0.5, accuracy=12345.678, lr=1e-4)
"""


@pytest.mark.parametrize(
    ("columns", "delimiter", "meters"),
    [
        (40, "", "loss: 0.500"),
        (60, "\t", "loss: 0.500  accuracy: 12345.678"),
        (72, "", "loss: 0.500  accuracy: 12345.678  lr: 1.00e-04"),
        (77, " | ", "loss: 0.500 | accuracy: 12345.678 | lr: 1.00e-04"),
        (200, "", "loss: 0.500  accuracy: 12345.678  lr: 1.00e-04"),
    ],
)
def test_the_live_line_has_the_whole_meters_that_fit(columns, delimiter, meters):
    during, after = screens(SCRIPT.format(delimiter=delimiter), columns)
    assert during == [f"  It 4/10, {meters} [00:04<00:06]"]
    assert after[0].startswith("  Epoch 1 ")
    summary = "Epoch 1 loss: 0.500 accuracy: 12345.678 lr: 1.00e-04 total time: 10.000 s"
    assert "".join("".join(after).replace("|", "").split()) == summary.replace(" ", "")


def test_a_terminal_too_narrow_for_any_meter_gets_the_count():
    assert screens(SCRIPT.format(delimiter=""), 24)[0] == ["  It 4/10 [00:04<00:06]"]


@pytest.mark.parametrize(
    ("no_color", "term", "colored"),
    [("", "xterm", True), ("1", "xterm", False), ("", "dumb", False)],
)
def test_names_are_colored_unless_the_user_says_no(no_color, term, colored, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", term)
    output = raw_output(SCRIPT.format(delimiter="") + "print(repr(str(logger)))", 200)
    live, summary = output.split(b"Epoch 1")
    assert [b"\x1b[32mloss\x1b[0m" in part for part in (live, summary)] == [colored] * 2
    assert b"'loss: 0.500 " in output


@pytest.mark.parametrize("progress", ["None", "tqdm.tqdm"])
def test_tqdm_disable_turns_off_the_live_line_and_keeps_the_summary(progress, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.setenv("NO_COLOR", "1")
    script = SCRIPT.format(delimiter="").replace('tqdm_header="It"', f"progress={progress}")
    summary = b"Epoch 1 loss: 0.500 accuracy: 12345.678 lr: 1.00e-04 total time: 10.000 s"
    during, after = raw_output(script, 200).split(b"\0")
    assert (during, after.split()) == (b"", summary.split())


def test_tqdm_disable_set_to_0_keeps_the_live_line(monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "0")
    assert screens(SCRIPT.format(delimiter=""), 24)[0] == ["  It 4/10 [00:04<00:06]"]


def test_write_gets_lines_without_color_beside_the_live_line():
    script = """
from trainkit_metrics import MetricLogger
logger = MetricLogger(" ", 0)
for step in logger.log_every(range(6), "Train", write=lambda line: print(repr(line))):
    if step == 5:
        look()
    wait(8)
    logger.update(loss=0.5)
"""
    during, after = screens(script)
    plain = "'Train [4/6] eta: 00:16 loss: 0.500'"
    assert during == [plain, "Iter 5/6, loss: 0.500 [00:40<00:08]"]
    assert after == [plain, "'Train loss: 0.500 total time: 48.000 s'"]


def test_the_live_line_counts_from_start_iteration():
    script = """
import itertools
from trainkit_metrics import MetricLogger
for step in MetricLogger().log_every(itertools.count(), n_iterations=50, start_iteration=20):
    if step == 4:
        look()
    wait(1)
"""
    assert screens(script) == [["Iter 24/50 [00:04<00:26]"], ["total time: 30.000 s"]]


def test_an_inner_loops_summary_does_not_spoil_the_outer_line():
    script = """
from trainkit_metrics import MetricLogger
logger = MetricLogger()
for step in logger.log_every(iter(range(2)), "Outer", verbose=0):
    wait(1)
    for _ in logger.log_every(range(2), "Inner"):
        wait(1)
    look()
"""
    _, second, _ = screens(script)
    assert second == ["Inner  total time: 2.000 s"] * 2 + ["Iter 1 [00:06]"]


def test_a_bar_that_can_pause_shows_only_the_work():
    pytest.importorskip("trainkit_progress")
    script = """
from trainkit_metrics import MetricLogger
from trainkit_progress import PauseAwareTqdm
logger = MetricLogger()
for step in logger.log_every(range(4), progress=PauseAwareTqdm):
    look()
    wait(1)
    with logger.paused():
        wait(60)
"""
    assert screens(script)[3] == ["Iter 3/4 [00:03<00:01]"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")
def test_a_notebook_gets_a_live_widget_and_a_plain_summary(run_cell):
    clock = "import time; look, wait = int, lambda seconds: time.sleep(0.03)"
    status, messages = run_cell(clock + SCRIPT.format(delimiter=""))
    assert status == "ok"
    assert any("/10, loss: 0.500 " in text for text in widget_changes(messages, "value"))
    assert printed(messages).startswith("  Epoch 1  loss: 0.500 ")
