import re

import pytest

from trainkit_progress import PauseAwareTqdm


def test_a_slow_start_does_not_dilute_the_closing_rate(make_bar, clock, out):
    with make_bar(total=100) as bar:
        clock.steps(bar, 1, seconds=60)
        clock.steps(bar, 99)
    assert re.search(r"100/100 \[02:39<00:00,  1\.00(it/s|s/it)\]", out.frames[-1])


@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_initial_items_are_not_in_the_closing_rate(make_bar, clock, out, smoothing):
    with make_bar(total=1000, initial=500, smoothing=smoothing) as bar:
        clock.steps(bar, 10)
    assert "510/1000 [00:10<08:10,  1.00it/s]" in out.frames[-1]


def test_wall_remaining_includes_future_pauses(make_bar, clock):
    bar = make_bar(total=100, bar_format="{remaining} {wall_remaining} {paused} {wall_elapsed}")
    assert str(bar) == "? ? 00:00 00:00"
    for _ in range(5):
        clock.steps(bar, 10)
        clock.pause(bar, 30)
    assert str(bar) == "00:50 03:20 02:30 03:20"
    seconds = [
        bar.format_dict[f"{name}_s"] for name in ("wall_remaining", "paused", "wall_elapsed")
    ]
    assert seconds == pytest.approx([200, 150, 200])


def test_wall_remaining_is_unknown_without_a_total(make_bar, clock):
    bar = make_bar(bar_format="{wall_remaining} {wall_remaining_s:.0f}")
    clock.steps(bar, 3)
    assert str(bar) == "? 0"


def test_a_custom_format_gets_no_marker(make_bar, out):
    with make_bar(total=5, desc="fit", bar_format="{desc} {n}").paused():
        assert out.frames[-1] == "fit 0"


@pytest.mark.parametrize("options", [{}, {"leave": False}, {"position": 2}, {"colour": "red"}])
def test_a_log_gets_plain_lines_at_the_interval_and_the_end(make_bar, clock, out, options):
    with make_bar(total=25, desc="\x1b[1mfit\x1b[0m", log_interval=10, **options) as bar:
        clock.steps(bar, 15)
        bar.write("saved", file=out)
        clock.steps(bar, 10)
    assert out.getvalue().split("\n") == [
        "fit:  40%|####      | 10/25 [00:10<00:15,  1.00it/s]",
        "saved",
        "fit:  80%|########  | 20/25 [00:20<00:05,  1.00it/s]",
        "fit: 100%|##########| 25/25 [00:25<00:00,  1.00it/s]",
        "",
    ]


def test_a_log_does_not_repeat_its_last_line(make_bar, clock, out):
    for _ in make_bar(range(20), log_interval=10):
        clock.wait(1)
    assert re.findall(r"(\d+)/20", out.getvalue()) == ["10", "20"]


def test_the_log_interval_is_wall_time(make_bar, clock, out):
    bar = make_bar(total=25, log_interval=10)
    clock.steps(bar, 2)
    clock.pause(bar, 60)
    assert "2/25 [00:02<" in out.getvalue()


def test_wall_remaining_follows_the_pace_and_leaves_out_initial_items(make_bar, clock):
    bar = make_bar(total=700, initial=500)
    clock.steps(bar, 1, seconds=60)
    clock.steps(bar, 99)
    clock.pause(bar, 100)
    assert bar.format_dict["wall_remaining_s"] == pytest.approx(200)


def test_wall_remaining_is_unknown_before_any_time_and_zero_past_the_total(make_bar, clock):
    bar = make_bar(total=2, bar_format="{wall_remaining}")
    bar.update()
    assert str(bar) == "?"
    clock.steps(bar, 5)
    assert bar.format_dict["wall_remaining_s"] == 0


@pytest.mark.parametrize(("desc", "start"), [(None, "paused:   0%"), ("fit", "fit (paused):   0%")])
def test_the_default_line_says_that_it_is_paused(make_bar, out, desc, start):
    with make_bar(total=5, desc=desc).paused():
        assert out.frames[-1].startswith(start)
    assert "paused" not in out.frames[-1]


def test_a_log_line_reaches_the_file_at_once_even_if_it_repeats(clock, tmp_path):
    options = {"log_interval": 10, "bar_format": "alive"}
    with open(tmp_path / "log", "w") as log, PauseAwareTqdm(file=log, **options) as bar:
        clock.steps(bar, 20)
        assert (tmp_path / "log").read_text() == "alive\n" * 2


@pytest.mark.parametrize("log_interval", [None, 0])
def test_with_no_standard_error_it_counts_and_draws_nothing(log_interval, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", None)
        for _ in (bar := PauseAwareTqdm(range(3), log_interval=log_interval)):
            with bar.paused():
                pass
    assert (bar.n, *capsys.readouterr()) == (3, "", "")
