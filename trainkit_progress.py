# SPDX-License-Identifier: MIT-0
# trainkit_progress: one file of trainkit. Copy it, rename it, change it.
# Needs Python 3.9+ and tqdm 4.60+.
"""A tqdm bar whose clock stops for validation and checkpoints.

Use it as you use `tqdm.auto.tqdm`, and put whatever is not the loop's own work in a pause:

>>> import time
>>> with PauseAwareTqdm(range(100)) as bar:
...     for step in bar:
...         if step == 50:
...             with bar.paused():
...                 time.sleep(0.2)  # validate, or save a checkpoint
>>> bar.paused_seconds > 0.1
True

Elapsed time, rate and remaining time then describe the work alone. To see when the run will
end, pauses included, put `{wall_remaining}` in `bar_format`. For a cluster's log file, pass
`log_interval=60`. On a GPU, pass `sync=torch.cuda.synchronize`.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from tqdm import TMonitor
from tqdm.auto import tqdm

__version__ = "0.5.0"
__all__ = ["PauseAwareTqdm"]

if TYPE_CHECKING:
    _Tqdm = tqdm[Any]
else:
    _Tqdm = tqdm
_Function = TypeVar("_Function", bound=Callable[..., Any])

_TQDM_INTERNALS = ("_time", "start_t", "last_print_t", "last_print_n")
_CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x1b\r]")


# ---- The bar -------------------------------------------------------------------------------------


class PauseAwareTqdm(_Tqdm):
    """A `tqdm.auto.tqdm` with `paused()`, whose last line keeps the rate last shown.

    `bar_format` gains `{paused}`, `{wall_elapsed}` and `{wall_remaining}`. With the suffix `_s`
    they are in seconds.

    Args:
        iterable: As in tqdm, and so are all arguments that are not listed here. If it has a
            `start_index`, as a resumed loop does, that is the default for `initial`.
        log_interval: Seconds between plain lines, when the output is neither a terminal nor a
            notebook. `None` draws the usual bar there too.
        sync: Called just before the clock stops and just before it restarts, so that queued
            GPU work is charged to the side that queued it.
    """

    disable = True  # Until tqdm sets it: a bar whose constructor failed has nothing to close.

    def __init__(
        self,
        iterable: Any = None,
        *args: Any,
        log_interval: float | None = None,
        sync: Callable[[], object] | None = None,
        **kwargs: Any,
    ) -> None:
        if log_interval is not None:
            _check_log_interval(log_interval)
        if sync is not None and not callable(sync):
            raise TypeError(f"sync must be a function like torch.cuda.synchronize, got {sync!r}")
        has_file = kwargs.get("file") is not None or len(args) >= 4  # The 4th would be `file`.
        if sys.stderr is None and not has_file:  # As under pythonw.
            kwargs["file"] = types.SimpleNamespace(write=len, flush=bool)
        start_index = getattr(iterable, "start_index", None)
        if isinstance(start_index, int) and len(args) < 16:  # The 16th would be `initial`.
            kwargs.setdefault("initial", start_index)
        self._log_interval = log_interval
        self._sync = sync
        self._stopwatch = _Stopwatch(time.time)
        self._can_pause = False  # Until we have tqdm's clock, so never in a disabled bar.
        self._pause_lock = threading.RLock()
        self._pause_depth = 0
        self._paused_before_reset = 0.0
        self._shows_pause = False  # The line on the screen says "paused".
        self._pause_drawn_at = float("-inf")
        self._closing_rate: float | None = None
        self._logged_at = float("inf")  # No plain line is due while tqdm's constructor draws.
        self._logged_line = ""
        try:
            super().__init__(_Unstarted.wrap(iterable), *args, **kwargs)
            if not self.disable:
                self._take_over_clock()
        except BaseException:
            with suppress(Exception):  # Free its row; the constructor's error is the one to see.
                super().close()
            raise
        self.iterable = iterable

    def paused(self) -> _Pause:
        """Return a context manager and decorator that stops the bar's clock.

        Pauses may nest, and overlap between threads: the clock runs when none is open.
        """
        return _Pause(self)

    @property
    def paused_seconds(self) -> float:
        """The time paused since the start or the last `reset`, the open pause included."""
        return self._stopwatch.lag() - self._paused_before_reset

    def _take_over_clock(self) -> None:
        """Replace tqdm's clock with a stopwatch that runs on it."""
        for name in _TQDM_INTERNALS:
            if not hasattr(self, name):
                raise RuntimeError(f"This tqdm has no {name}, which pauses need: install tqdm 4.70")
        self._stopwatch = _Stopwatch(self._time)
        self._time: Callable[[], float] = self._stopwatch.read
        self._can_pause = True
        self._logged_at = self._stopwatch.wall()

    def _change_pause_depth(self, change: int) -> None:
        """Open a pause with +1, or close one with -1. The clock runs while none is open."""
        if not self._can_pause:
            return
        with self._pause_lock:
            if self._pause_depth == 0:
                self._stop_clock()
            self._pause_depth += change
            if self._pause_depth == 0:
                self._restart_clock()

    def _stop_clock(self) -> None:
        self._synchronize()
        self._stopwatch.stop()
        self._n_at_pause = self.n
        self._miniters_at_pause = self.miniters

    def _restart_clock(self) -> None:
        """Let the clock run again, even if `sync` fails."""
        try:
            self._synchronize()
        finally:
            if self.n != self._n_at_pause:  # Items that took no time would spike the rate.
                self.last_print_n = self.n
                self.last_print_t = self._time()
                self.miniters = self._miniters_at_pause
            self._stopwatch.start()

    def _synchronize(self) -> None:
        """Wait for the device through the user's `sync`, unless the bar is closed."""
        if self._sync is not None and not self.disable:
            self._sync()

    def _redraw(self) -> None:
        """Show a pause at most once in `mininterval`, and always take its mark off again."""
        if not self._can_pause:
            return
        if self.last_print_t < self.start_t + (self.delay or 0):  # tqdm has drawn nothing yet.
            return
        now = self._stopwatch.wall()
        is_due = now - self._pause_drawn_at >= self.mininterval
        is_stale = self._shows_pause and not self._pause_depth
        if is_due and self._pause_depth:
            self._pause_drawn_at = now
        if is_due or is_stale:
            self.refresh(lock_args=self.lock_args)

    @functools.cached_property
    def _writes_log(self) -> bool:
        """Whether plain lines replace the bar: `log_interval` is set, and nobody watches."""
        if self._log_interval is None:
            return False
        in_notebook = self.gui or hasattr(self.fp, "parent_header")  # A widget, or kernel output.
        in_terminal = getattr(self.fp, "isatty", bool)()
        return not (in_notebook or in_terminal)

    def _write_log_line(self) -> None:
        """Write a plain line if one is due. The last is always due, unless it says nothing new."""
        now = self._stopwatch.wall()
        is_last = self.disable  # tqdm's `close` sets it before the last draw.
        is_due = is_last or now - self._logged_at >= (self._log_interval or 0)
        if not is_due:
            return
        line = _CONTROL_CODES.sub("", str(self))
        is_repeated = is_last and line == self._logged_line
        if not is_repeated:
            self.fp.write(line + "\n")
            getattr(self.fp, "flush", bool)()
        self._logged_at = now
        self._logged_line = line

    # What follows overrides tqdm. `update` and `__iter__` stay its own, and so keep its speed.

    @property
    def format_dict(self) -> Any:
        """tqdm's fields, and those of the wall clock."""
        fields: Any = super().format_dict
        fields["rate"] = self._closing_rate or fields["rate"]
        is_paused = self._pause_depth > 0 and not self.disable
        if is_paused and not fields["bar_format"]:
            # In front, where a narrow terminal does not cut it off.
            name = (fields["prefix"] or "").removesuffix(": ")
            fields["prefix"] = f"{name} (paused)" if name else "paused"
        paused = self.paused_seconds
        times = {
            "paused": paused,
            "wall_elapsed": fields["elapsed"] + paused,
            "wall_remaining": _wall_remaining(fields, paused),
        }
        for name, seconds in times.items():
            fields[name] = "?" if seconds is None else self.format_interval(seconds)
            fields[f"{name}_s"] = seconds or 0.0
        return fields

    @property
    def maxinterval(self) -> float:
        """As in tqdm. Its monitor thread, which reads the wall clock, also allows for pauses."""
        is_monitor = isinstance(threading.current_thread(), TMonitor)
        return self._maxinterval + self._stopwatch.lag() if is_monitor else self._maxinterval

    @maxinterval.setter
    def maxinterval(self, seconds: float) -> None:
        self._maxinterval = seconds

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> Any:
        """As in tqdm, but an error in drawing does not keep the lock from other threads."""
        if nolock or lock_args or self.disable:
            return super().refresh(nolock, lock_args)
        with self.get_lock():  # type: ignore[no-untyped-call]
            return super().refresh(nolock=True)

    def display(self, *args: Any, **kwargs: Any) -> Any:
        """Draw the bar, or write a plain line if one is due."""
        if not hasattr(self, "fp"):  # Disabled from the start.
            return False
        self._shows_pause = self._pause_depth > 0
        if self._writes_log:
            self._write_log_line()
            return False
        return super().display(*args, **kwargs)

    def clear(self, *args: Any, **kwargs: Any) -> None:
        """Erase the bar. Plain lines stay."""
        if not self.disable and not self._writes_log:
            super().clear(*args, **kwargs)

    def unpause(self) -> None:
        """As in tqdm, but inside `paused()` there is no idle time to drop."""
        if not self._pause_depth:
            super().unpause()

    def reset(self, total: float | None = None) -> None:
        """Start again from no items, no time and no pauses."""
        self._paused_before_reset = self._stopwatch.lag()
        self.initial = 0
        self._n_at_pause = 0
        super().reset(total)

    def close(self) -> None:
        """Write the last line, with the rate last shown in place of tqdm's overall average."""
        if self.disable:
            return
        self._closing_rate = super().format_dict["rate"]
        if self._writes_log:
            self.leave = False  # `display` ends the line itself.
        super().close()


def _check_log_interval(seconds: float) -> None:
    if not isinstance(seconds, numbers.Real):
        raise TypeError(f"log_interval must be seconds or None, got {seconds!r}")
    if not seconds >= 0:  # NaN too.
        raise ValueError(f"log_interval must be at least 0 seconds, got {seconds!r}")


def _wall_remaining(fields: dict[str, Any], paused: float) -> float | None:
    """Return the time to the end, with future pauses estimated from the pauses so far."""
    done = fields["n"] - (fields["initial"] or 0)
    if not fields["total"] or done <= 0 or not fields["elapsed"]:
        return None
    rate = fields["rate"] or done / fields["elapsed"]
    items_left = max(fields["total"] - fields["n"], 0)
    seconds_each = 1 / rate + paused / done
    return float(items_left * seconds_each)


# ---- The machinery -------------------------------------------------------------------------------


class _Pause:
    """What `paused()` returns. It can be reused, as the bar counts the open pauses."""

    def __init__(self, bar: PauseAwareTqdm) -> None:
        self._bar = bar

    def __enter__(self) -> None:
        self._bar._change_pause_depth(+1)
        try:
            self._bar._redraw()
        except BaseException:
            self._bar._change_pause_depth(-1)
            raise

    def __exit__(self, *exception: object) -> None:
        self._bar._change_pause_depth(-1)
        self._bar._redraw()

    def __call__(self, function: _Function) -> _Function:
        """Return a function that runs `function` inside a pause."""
        refusal = (
            f"paused() cannot decorate {function!r}, whose body runs after the call returns: "
            "write `with bar.paused():` inside it"
        )
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(test(function) for test in lazy):
            raise TypeError(refusal)

        @functools.wraps(function)
        def run_paused(*args: object, **kwargs: object) -> object:
            with self:
                result = function(*args, **kwargs)
            # Another decorator can hide what kind of function this is.
            if inspect.isgenerator(result) or inspect.iscoroutine(result):
                result.close()  # Or Python would warn that it was never awaited.
                raise TypeError(refusal)
            if inspect.isasyncgen(result):
                raise TypeError(refusal)
            return result

        return cast(_Function, run_paused)


class _Stopwatch:
    """A clock that can stop: `read()` is `wall()` less the time spent stopped."""

    def __init__(self, wall: Callable[[], float]) -> None:
        self.wall = wall
        self._lag = 0.0
        self._stopped_at: float | None = None

    def read(self) -> float:
        stopped_at = self._stopped_at  # Looked up once: another thread may start the clock.
        return self.wall() - self._lag if stopped_at is None else stopped_at

    def lag(self) -> float:
        """Return the time spent stopped."""
        stopped_at = self._stopped_at
        return self._lag if stopped_at is None else self.wall() - stopped_at

    def stop(self) -> None:
        self._stopped_at = self.read()

    def start(self) -> None:
        self._lag = self.lag()
        self._stopped_at = None


class _Loader(Protocol):
    """What a bar loops over. If `len()` raises a TypeError, tqdm goes without a total."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[object]: ...


class _Unstarted:
    """A lazy wrapper for `tqdm.auto`'s constructor, whose `iter()` would start workers."""

    def __init__(self, iterable: _Loader) -> None:
        self._iterable = iterable

    @classmethod
    def wrap(cls, iterable: Any) -> Any:
        """Wrap what `iter()` would start. An iterator or an async source is returned as it is."""
        is_stream = any(hasattr(iterable, name) for name in ("__next__", "__aiter__", "__anext__"))
        return iterable if iterable is None or is_stream else cls(iterable)

    def __len__(self) -> int:
        return len(self._iterable)

    def __iter__(self) -> Iterator[object]:
        yield from self._iterable
