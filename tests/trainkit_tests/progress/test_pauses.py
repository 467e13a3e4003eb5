import functools
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tqdm import TMonitor


def test_nested_pauses_count_once(make_bar, clock, out):
    bar = make_bar(total=100)
    clock.steps(bar, 10)
    with bar.paused(), bar.paused():
        clock.wait(60)
    assert (bar.format_dict["elapsed"], bar.paused_seconds) == (10, 60)
    clock.steps(bar, 1)
    assert "11/100 [00:11<01:29,  1.00it/s]" in out.frames[-1]


def test_pauses_that_overlap_between_threads_count_once(make_bar, clock):
    bar = make_bar(total=200)
    clock.steps(bar, 100)
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with bar.paused():
            entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=other)
    with bar.paused():
        clock.wait(5)
        thread.start()
        assert entered.wait(10)
        clock.wait(30)
    clock.wait(7)
    may_leave.set()
    thread.join()
    assert (bar.format_dict["elapsed"], bar.paused_seconds) == (100, 42)


def test_a_for_loop_counts_each_item_once_around_pauses(make_bar, clock, out):
    bar = make_bar(range(400), miniters=1)
    for item in bar:
        assert bar.n <= item
        clock.wait(1 / 32)  # Less than mininterval, so most items do not draw.
        if item % 100 == 50:
            clock.pause(bar, 60)
    assert "400/400 [00:12<00:00, 32.00it/s]" in out.frames[-1]


@pytest.mark.parametrize("action", ["set_postfix", "write", "refresh"])
def test_elapsed_time_stands_still_in_a_pause(make_bar, clock, out, action):
    bar = make_bar(total=100)
    clock.steps(bar, 10)
    with bar.paused():
        clock.wait(60)
        before = len(out.frames)
        bar.write("saved", file=out) if action == "write" else getattr(bar, action)()
        assert len(out.frames) > before
        assert "[00:10<01:30" in out.frames[-1]
        assert bar.paused_seconds == 60


@pytest.mark.parametrize("mininterval", [0, 0.1])
def test_items_counted_in_a_pause_do_not_spike_the_rate(make_bar, clock, out, mininterval):
    bar = make_bar(total=100, mininterval=mininterval)
    clock.steps(bar, 10)
    with bar.paused():
        clock.wait(60)
        bar.update(50)
    clock.steps(bar, 1)
    assert "61/100 [00:11<00:39,  1.00it/s]" in out.frames[-1]


def test_reset_in_a_pause_starts_from_nothing(make_bar, clock, out):
    bar = make_bar(total=600, initial=500)
    clock.steps(bar, 10)
    with bar.paused():
        clock.wait(60)
        bar.reset(total=50)
        clock.wait(5)
    clock.steps(bar, 3)
    assert "3/50 [00:03<00:47,  1.00it/s]" in out.frames[-1]
    assert bar.format_dict["wall_elapsed_s"] == 8
    assert bar.format_dict["wall_remaining_s"] == pytest.approx(47 * 8 / 3)


def test_unpause_in_a_pause_drops_no_work(make_bar, clock, out):
    bar = make_bar(total=100)
    clock.steps(bar, 10)
    clock.wait(1)
    with bar.paused():
        clock.wait(60)
        bar.unpause()
    bar.update()
    assert "11/100 [00:11<01:29,  1.00it/s]" in out.frames[-1]


def test_close_in_a_pause_writes_the_last_line(make_bar, clock, out):
    bar = make_bar(total=10)
    clock.steps(bar, 10)
    with bar.paused():
        clock.wait(60)
        bar.close()
    assert out.frames[-1] == "100%|##########| 10/10 [00:10<00:00,  1.00it/s]"
    assert out.getvalue().endswith("\n")


def test_an_exception_ends_the_pause_and_propagates(make_bar, clock):
    bar = make_bar(total=10)
    with pytest.raises(KeyError), bar.paused():
        raise KeyError
    clock.steps(bar, 2)
    assert bar.format_dict["elapsed"] == 2


def test_a_pause_draws_nothing_before_the_delay(make_bar, clock, out):
    bar = make_bar(total=10, delay=5)
    clock.steps(bar, 2)
    clock.pause(bar, 60)
    bar.close()
    assert out.getvalue() == ""


def test_decorator_pauses_each_call(make_bar, clock):
    bar = make_bar(total=10)

    @bar.paused()
    def validate(depth):
        clock.wait(10)
        return validate(depth - 1) if depth else "done"

    assert (validate(1), validate(0), validate.__name__) == ("done", "done", "validate")
    assert (bar.format_dict["elapsed"], bar.paused_seconds) == (0, 30)


def generator():
    yield


async def coroutine():
    pass


async def async_generator():
    yield


@pytest.mark.parametrize("function", [generator, coroutine, async_generator])
def test_decorator_refuses_a_body_that_runs_later(make_bar, function):
    bar = make_bar(total=10)
    with pytest.raises(TypeError, match=r"with bar\.paused"):
        bar.paused()(function)
    disguised = bar.paused()(functools.wraps(function)(lambda: function()))
    with pytest.raises(TypeError, match=r"with bar\.paused"):
        disguised()


def test_sync_charges_queued_work_to_the_side_that_queued_it(make_bar, clock):
    queued = [3, 20]
    bar = make_bar(total=10, sync=lambda: clock.wait(queued.pop(0)))
    with bar.paused(), bar.paused():
        pass
    assert (bar.format_dict["elapsed"], bar.paused_seconds, queued) == (3, 20, [])


@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_failing_sync_leaves_the_clock_running(make_bar, clock, good_calls):
    bar = make_bar(total=10, sync=([None] * good_calls).pop)
    with pytest.raises(IndexError):
        clock.pause(bar, 60)
    clock.steps(bar, 2)
    assert bar.format_dict["elapsed"] == 2


def run_monitor_once(bar, clock, monkeypatch):
    class WakesOnce(threading.Event):
        wakes = 1

        def wait(self, timeout):
            self.wakes -= 1
            if self.wakes < 0:
                self.set()

    monkeypatch.setattr(TMonitor, "_test", {"time": clock, "Event": WakesOnce})
    TMonitor(type(bar), 10).join()


def test_the_monitor_does_not_take_a_pause_for_a_stall(make_bar, clock, monkeypatch):
    bar = make_bar(total=100, miniters=50, maxinterval=10)
    with bar.paused():
        clock.wait(60)
        run_monitor_once(bar, clock, monkeypatch)
    run_monitor_once(bar, clock, monkeypatch)
    assert (bar.miniters, bar.maxinterval) == (50, 10)
    clock.wait(11)
    run_monitor_once(bar, clock, monkeypatch)
    assert bar.miniters == 1


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(["enter", "leave", "update"]), st.integers(0, 99))))
def test_every_second_is_either_work_or_pause(make_bar, clock, events):
    with make_bar() as bar:
        pause, depth, spent = bar.paused(), 0, {True: 0, False: 0}
        for action, seconds in events:
            if action == "enter":
                pause.__enter__()
                depth += 1
            elif action == "leave" and depth:
                pause.__exit__(None, None, None)
                depth -= 1
            else:
                bar.update()
            clock.wait(seconds)
            spent[depth > 0] += seconds
            assert (bar.format_dict["elapsed"], bar.paused_seconds) == (spent[False], spent[True])


def test_a_draw_that_fails_as_a_pause_opens_leaves_the_clock_running(make_bar, clock):
    bar = make_bar(total=10)
    bar.bar_format = "{pased}"
    with pytest.raises(KeyError, match="pased"):
        clock.pause(bar, 60)
    bar.bar_format = None
    clock.steps(bar, 2)
    assert bar.format_dict["elapsed"] == 2


def test_unpause_outside_a_pause_drops_the_idle_time_as_in_tqdm(make_bar, clock):
    bar = make_bar(total=100)
    clock.steps(bar, 10)
    clock.wait(60)
    bar.unpause()
    assert bar.format_dict["elapsed"] == 10


def test_a_closed_bar_does_not_sync_again(make_bar, clock):
    calls = []
    with make_bar(total=10, sync=lambda: calls.append("sync")) as bar:
        clock.pause(bar, 1)
    clock.pause(bar, 1)
    assert len(calls) == 2


def test_a_thread_that_pauses_while_another_syncs_waits_its_turn(make_bar, clock):
    def sync():
        syncs.append(threading.current_thread())
        if len(syncs) == 1:
            other.start()
            other.join(0.2)  # Time enough to get in, were it allowed.

    syncs, bar = [], make_bar(total=10, sync=sync)
    other = threading.Thread(target=bar.paused().__enter__)
    with bar.paused():
        other.join()
    assert syncs == [threading.current_thread()]


@pytest.mark.parametrize("mininterval", [0.1, 1])
def test_a_pause_in_each_quick_step_keeps_to_mininterval(make_bar, clock, out, mininterval):
    for _ in (bar := make_bar(range(5000), mininterval=mininterval)):
        clock.wait(0.001)
        with bar.paused():
            clock.pause(bar, 0.001)
        assert "paused" not in out.getvalue().rpartition("\r")[2]
    marked = sum("paused" in frame for frame in out.frames)
    assert 0 < marked <= 10 / mininterval
    assert len(out.frames) - 2 * marked <= 5 / mininterval + 2  # tqdm's own, in 5 s of work.


def test_a_pause_is_shown_right_after_a_draw_or_a_long_pause(make_bar, clock, out):
    bar = make_bar(total=10)
    clock.steps(bar, 1)
    for _ in range(2):
        with bar.paused():
            assert out.frames[-1].startswith("paused")
            clock.wait(60)


def test_a_mark_that_another_call_drew_is_taken_off(make_bar, clock, out):
    bar = make_bar(total=10)
    clock.pause(bar, 0)
    with bar.paused():
        bar.set_postfix(loss=1)
    assert ["paused" in frame for frame in out.frames[-2:]] == [True, False]
