"""Reads a CSV file of dated values into regular series, for `forecast_csv.py`."""

from __future__ import annotations

import argparse
import csv
import datetime
import io
import re
import sys
from collections.abc import Iterator
from typing import Union

import numpy as np
import pandas as pd

Step = Union[pd.Timedelta, pd.DateOffset]

DAY = pd.Timedelta(days=1)
WEEK = 7 * DAY
MONTH = 30.44 * DAY
WEEKDAYS = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
MISSING = "", ".", "..", "na", "n/a", "#n/a", "nan", "null", "none"
ORDERS = "day-first", "month-first"
DECIMAL_MARKS = {"point": ".", "comma": ","}


def refuse(found: pd.Series | pd.DataFrame, message: str) -> None:
    """Raise an error that shows the first of what was found, if anything was."""
    if len(found):
        raise ValueError(message.format(found.iloc[0]))


# ---- From text to a table ------------------------------------------------------------------------


def read_table(args: argparse.Namespace, decimal: str | None = None) -> pd.DataFrame:
    """Return the columns id, date and value of `args.file`, in order."""
    try:
        text = args.file.read_text("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeError as error:
        raise ValueError(f"{error}. Save it as UTF-8") from error
    cells, separator = read_cells(text, {args.time.casefold(), args.value.casefold()})
    header = list(cells.iloc[0].str.casefold())

    def column(flag: str, name: str) -> pd.Series:
        if header.count(name.casefold()) != 1:
            raise ValueError(f"Its header, {header}, needs one column {name!r}: set {flag}")
        return cells.iloc[1:, header.index(name.casefold())]

    has_id = args.id or "unique_id" in header
    ids = column("--id", args.id or "unique_id") if has_id else args.value
    dates = read_dates(column("--time", args.time), args.date_format)
    values = read_values(column("--value", args.value), decimal, separator)
    table = pd.DataFrame({"id": ids, "date": dates, "value": values}).sort_values(["id", "date"])
    refuse(table[table.id == ""], "The row of {0.date} has no id: fill it in")
    repeats = table[table.duplicated(["id", "date"])]
    refuse(repeats, "{0.id!r} has the date {0.date} twice: keep one row, or set --id")
    return table


def read_cells(text: str, names: set[str]) -> tuple[pd.DataFrame, str]:
    """Return the rows from the header on, as text so that `007` stays `007`, and their separator.

    The header is the first line that splits into most of the `names`, and then into most cells.
    """
    lines = text.split("\n")

    def likeness(choice: tuple[int, str]) -> tuple[int, int]:
        number, separator = choice
        row = next(csv.reader([lines[number]], delimiter=separator, skipinitialspace=True), [])
        cells = {cell.strip().casefold() for cell in row} - {""}
        return len(names & cells), len(cells) if separator in ",;\t|" else 0  # Not a title's words.

    choices = [
        (number, mark)
        for number, line in enumerate(lines[:100])
        for mark in dict.fromkeys([",", *re.findall(r'[^\w"]', line)])
    ]
    options = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True}
    try:
        start, separator = max(choices, key=likeness)
        rest = "\n" * start + "\n".join(lines[start:])  # So errors have the file's line numbers.
        cells = pd.read_csv(io.StringIO(rest), sep=separator, engine="python", **options)
    except (ValueError, csv.Error) as error:
        fix = "It needs a header, and quotes around any cell that holds the separator"
        raise ValueError(f"{error}. {fix}") from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) < 2:
        raise ValueError("It has no rows under a header: export it again")
    return cells, separator


def only_reading(texts: pd.Series, readings: dict[str, pd.Series], unreadable: str) -> pd.Series:
    """Return the one way to read all the texts. Each of the `readings` is under its flag."""
    best, *others = sorted(readings, key=lambda flag: readings[flag].isna().sum())
    refuse(texts[readings[best].isna()], unreadable)
    for other in others:
        differs = readings[other] != readings[best]
        if readings[other].notna().all() and differs.any():
            row = differs.idxmax()
            ways = [f"{flag} to read {spelled(readings[flag][row])}" for flag in (best, other)]
            raise ValueError(f"{texts[row]!r} is ambiguous: set {', or '.join(ways)}")
    return readings[best]


def spelled(value: float | pd.Timestamp) -> str:
    return f"{value.day} {value:%B %Y}" if isinstance(value, pd.Timestamp) else f"{value:.12g}"


def read_dates(texts: pd.Series, date_format: str | None) -> pd.Series:
    """A date that starts with its year is read in that order. Any other must have one reading."""
    refuse(texts[texts == ""], "A row has no date: remove rows of totals, units or notes")
    ways = [date_format] if date_format else ORDERS
    if ways[0] in ORDERS:
        texts = texts.str.replace(r"(?i)^(Q[1-4])\W?(\d{4})$", r"\2\1", regex=True)
        texts = texts.str.replace(r"(?i)^(\d{4})\W?Q([1-4])$", first_month, regex=True)
        ways = ["ISO8601"] if texts.str.match(r"\d{4}").any() else ways
    readings = {f"--date-format {way}": parse_dates(texts, way) for way in ways}
    fix = "write it like 2024-01-31, or set --date-format to its pattern, such as %Y%m or %b-%y"
    utc = only_reading(texts, readings, "The date {!r} is unreadable, or unlike the others: " + fix)

    zones = texts.str.extract(r":.*?(?:([-+]\d\d?):?(\d\d)?|(Z))$")
    if zones.isna().all(axis=None):
        return utc.dt.tz_localize(None)
    offsets = pd.to_timedelta(zones[0].fillna("0") + ":" + zones[1].fillna("00") + ":00")
    local = (utc + offsets).dt.tz_localize(None)
    # Across a change of the clocks, days keep their local time, and hours stay apart only in UTC.
    keeps_local_time = local.dt.time.nunique() < max(utc.dt.time.nunique(), 2)
    return local if keeps_local_time and offsets.any() else utc


def first_month(quarter: re.Match[str]) -> str:
    return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"


def parse_dates(texts: pd.Series, way: str) -> pd.Series:
    """Return the dates in UTC, with NaT for a text that cannot be read in this way."""
    if way not in ORDERS:
        return pd.to_datetime(texts, format=way, errors="coerce", utc=True)
    day_first = way == "day-first"
    dates = pd.to_datetime(texts, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
    # pandas swaps a day and a month that do not fit, and makes up the year if there is none.
    months = texts.str.extract(r"\b(\d\d?)[-./](\d\d?)[-./]\d")[int(day_first)].astype(float)
    return dates.mask((months > 12) | (dates.dt.year == 1))


def read_values(texts: pd.Series, decimal: str | None = None, separator: str = ",") -> pd.Series:
    """Return the numbers, with NaN for a missing one. One decimal mark must fit them all."""
    given = texts[~texts.str.casefold().isin(MISSING)]
    # In 1.085, 1.091 and so on the point is decimal, unless semicolons hint at a decimal comma.
    if not decimal and separator != ";" and given.str.fullmatch(r"-?\d+\.\d+").all():
        decimal = "point"
    names = [decimal] if decimal else DECIMAL_MARKS
    readings = {f"--decimal {name}": parse_numbers(given, DECIMAL_MARKS[name]) for name in names}
    unreadable = "The value {!r} is no plain number, or unlike the others: write it like 1234.5"
    return only_reading(given, readings, unreadable + ", or leave it empty").reindex(texts.index)


def parse_numbers(texts: pd.Series, mark: str) -> pd.Series:
    """Return NaN for a text that is no number with this decimal mark."""
    texts = texts.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    texts = texts.str.replace(r"^\((.+)\)$|^(.+)-$", r"-\1\2", regex=True)  # As accounts do.
    if mark == ",":
        texts = texts.str.translate(str.maketrans(",.", ".,"))
    group = "[, '\N{RIGHT SINGLE QUOTATION MARK}]"
    has_thousands = texts.str.fullmatch(rf"[-+]?[1-9]\d?\d?({group}\d\d\d?)*{group}\d\d\d(\.\d*)?")
    plain = texts.mask(has_thousands, texts.str.replace(group, "", regex=True))
    values = pd.to_numeric(plain, errors="coerce").astype(float)
    return values.where(np.isfinite(values))


# ---- From a table to regular series --------------------------------------------------------------


def step_and_season(table: pd.DataFrame) -> tuple[Step, int]:
    """Return the step between dates, and how many make a day, a week or a year."""
    gaps = table.groupby("id").date.diff().dropna()
    if gaps.empty:
        raise ValueError("No series has two dates, so the frequency is unknown: add rows")
    counts = gaps.value_counts()
    gap = counts.index[counts > counts.max() / 4].min()  # Absent rows make the longer ones.
    if gap < DAY:
        return gap, len(open_times(table, gap)) or DAY // gap
    if gap == DAY or (gap < WEEK and (gaps % gap).any()):
        days = open_days(table)
        working_day = pd.offsets.CustomBusinessDay(weekmask=" ".join(WEEKDAYS[day] for day in days))
        return DAY if len(days) == 7 else working_day, len(days)
    if gap < 4 * WEEK:
        return gap, 52 if gap == WEEK else 1

    months = round(gap / MONTH)
    steps = [
        pd.offsets.MonthEnd(months),
        pd.DateOffset(months=months, day=int(table.date.dt.day.mode().max())),
        pd.DateOffset(months=months),  # Each series on a day of its own.
        pd.offsets.BMonthEnd(months),
        pd.offsets.BMonthBegin(months),
        gap,
    ]
    pairs = set(zip(table.date[gaps.index] - gaps, table.date[gaps.index]))
    step = max(steps, key=lambda step: sum(before + step == date for before, date in pairs))
    return step, 1 if step is gap else max(12 // months, 1)


def open_days(table: pd.DataFrame) -> list[int]:
    """Return the table's days of the week, or all if it is too short to have missed one twice."""
    is_long = table.date.max() - table.date.min() >= 2 * WEEK
    return sorted(set(table.date.dt.day_of_week) if is_long else range(7))


def open_times(table: pd.DataFrame, step: pd.Timedelta) -> list[datetime.time]:
    """Return the table's times of day if it has missed another twice, and else none."""
    times = sorted(set(table.date.dt.time))
    is_long = table.date.max() - table.date.min() >= 2 * DAY
    return times if is_long and not DAY % step and len(times) < DAY // step else []


class Calendar:
    """The dates that a table can have: a `step` apart, on its own days and in its own hours."""

    def __init__(self, table: pd.DataFrame, step: Step) -> None:
        self.step = pd.tseries.frequencies.to_offset(step)
        is_fixed = isinstance(step, pd.Timedelta)
        is_short = is_fixed and step < DAY
        skips_days = is_short or isinstance(step, pd.offsets.BusinessDay)
        self.days = open_days(table) if skips_days else range(7)
        self.times = open_times(table, step) if is_short else []
        first = table.date.min() + self.step
        length = first + self.step - first
        self.length = step if is_fixed else DAY if skips_days else length
        self.months = 0 if is_fixed or length < 4 * WEEK else round(length / MONTH)

    def __str__(self) -> str:
        step = str(self.length.to_pytimedelta()).removesuffix(", 0:00:00")
        if self.months:
            step = "1 month" if self.months == 1 else f"{self.months} months"
        if len(self.days) < 7:
            step += " on " + " ".join(WEEKDAYS[day] for day in self.days)
        if self.times:
            step += f" from {self.times[0]} to {self.times[-1]}"
        return step

    def keep_open(self, dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
        dates = dates[dates.day_of_week.isin(self.days)]
        return dates[pd.Index(dates.time).isin(self.times)] if self.times else dates

    def after(self, last: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """Return the next `count` dates."""
        periods = count + 1
        while len(dates := self.keep_open(pd.date_range(last, None, periods, self.step))) <= count:
            periods *= 2
        return dates[1 : count + 1]


def regular_series(
    table: pd.DataFrame, step: Step, absent_as_zero: bool = False
) -> Iterator[tuple[str, pd.Series]]:
    """Yield each id and its series. A date with no row is NaN, or 0 up to the table's end."""
    calendar = Calendar(table, step)
    slack = 6 * DAY if calendar.months else 0 * DAY  # A holiday moves a month's date.
    end = table.date.max()
    for name, rows in table.groupby("id"):
        first, last = rows.date.min(), end if absent_as_zero else rows.date.max()
        if calendar.months and first - calendar.step.rollback(first) <= slack:
            first = calendar.step.rollback(first)
        grid = calendar.keep_open(pd.date_range(first, last + slack, freq=step))
        places = pd.Index(grid.get_indexer(rows.date, "nearest", tolerance=slack))
        message = "{0.id!r} has the date {0.date}, out of step with the others: resample it"
        refuse(rows[(places < 0) | places.duplicated()], message)
        if rows.value.isna().all():
            print(f"Skipped {name!r}, which has no values", file=sys.stderr)
        else:
            values = rows.value.set_axis(grid[places])
            yield name, values.reindex(grid, fill_value=0 if absent_as_zero else np.nan)


def summary(table: pd.DataFrame, series: dict[str, pd.Series], step: Step, season: int) -> str:
    """Say what was read, which shows a misreading that no rule can catch."""
    values = pd.concat(series.values())
    first, last = (str(date).removesuffix(" 00:00:00") for date in table.date.agg(["min", "max"]))
    text = (
        f"Read {len(series)} series, with a season of {season} steps: {first} to {last}, "
        f"a step of {Calendar(table, step)}, values from {spelled(values.min())} to "
        f"{spelled(values.max())}, gaps: {values.isna().sum()}"
    )
    if values.isna().sum() > table.value[table.id.isin(series)].isna().sum():
        text += "\nSome dates have no row. If that means 0, as in sales, set --absent-as-zero."
    return text
