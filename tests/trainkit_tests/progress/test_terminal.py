import pytest

from ..terminal import screens

LOOP = """
from trainkit_progress import PauseAwareTqdm
with PauseAwareTqdm(range(20), desc="train", {options}) as bar:
    for step in bar:
        if step == 10:
            with bar.paused():
                for _ in PauseAwareTqdm(range(5), desc="validate", leave=False):
                    wait(12)
                bar.write("saved")
                look()
            look()
        wait(1)
"""


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_the_line_says_paused_only_in_the_pause(columns):
    paused, resumed, end = screens(LOOP.format(options=""), columns)
    assert [screen[0] for screen in (paused, resumed, end)] == ["saved"] * 3
    assert [len(screen) for screen in (paused, resumed, end)] == [2, 2, 2]
    assert paused[1].startswith("train (paused):  50%|")
    assert resumed[1].startswith("train:  50%|")
    assert "10/20 [00:10<00:10" in resumed[1]
    assert "20/20 [00:20<00:00" in end[1]


def test_log_interval_changes_nothing_on_a_terminal():
    assert screens(LOOP.format(options="log_interval=3")) == screens(LOOP.format(options=""))
