"""Reads a CSV file of dated values into regular series, for `forecast_csv.py`."""

from __future__ import annotations

import argparse
import csv
import re
import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)
WEEK = 7 * DAY
MONTH = 30.44 * DAY
WEEKDAYS = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
SEPARATORS = "\t;|,^~: "  # If the header has several, the first of these counts.
MISSING = "", ".", "..", "na", "n/a", "#n/a", "nan", "null", "none"
ORDERS = "day-first", "month-first"
DECIMAL_MARKS = {"point": ".", "comma": ","}


def refuse(found: pd.Series | pd.DataFrame, message: str) -> None:
    """Raise an error about the first row that was found, if any. Rows are indexed by line."""
    if len(found):
        raise ValueError(f"Line {found.index[0]}: {message.format(found.iloc[0])}")


# ---- From text to a table ------------------------------------------------------------------------


def read_table(args: argparse.Namespace) -> pd.DataFrame:
    """Return the columns id, date and value of `args.file`, in order."""
    try:
        text = args.file.read_text("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeError as error:
        raise ValueError(f"{error}. Save it as UTF-8") from error
    cells = read_cells(text, {args.time.casefold(), args.value.casefold()})
    header = list(cells.iloc[0].str.casefold())

    def column(flag: str, name: str) -> pd.Series:
        if header.count(name.casefold()) != 1:
            raise ValueError(f"Its header, {header}, needs one column {name!r}: set {flag}")
        return cells.iloc[1:, header.index(name.casefold())]

    has_id = args.id or "unique_id" in header
    ids = column("--id", args.id or "unique_id") if has_id else args.value
    date_texts, value_texts = column("--time", args.time), column("--value", args.value)
    refuse_split_numbers(cells.loc[:, value_texts.name :])
    dates, values = read_dates(date_texts, args.date_format), read_values(value_texts, args.decimal)
    if values.isna().all():
        raise ValueError(f"The column {args.value!r} is empty: set --value")
    future = date_texts[values.notna() & (dates.dt.year > pd.Timestamp.now().year)]
    is_short = [str(dates[line].year) not in date for line, date in future.items()]
    refuse(future[is_short], "The year of {!r} has two digits, and no century: write all four")
    table = pd.DataFrame({"id": ids, "date": dates, "value": values}).sort_values(["id", "date"])
    refuse(table[table.id == ""], "The row has no id: fill it in")
    repeats = table[table.duplicated(["id", "date"])]
    refuse(repeats, "{0.id!r} has the date {0.date} twice: keep one row, or set --id")
    return table


def read_cells(text: str, names: set[str]) -> pd.DataFrame:
    """Return the rows from the header on, by line number, as text so that `007` stays `007`."""

    def header_score(line: str) -> tuple[int, int, int]:
        """Count the `names` that are cells, then those that are words, then the cells of text."""
        cells = {cell.strip(' "\n') for cell in re.split("[\t;|,]", line)}
        words = set(re.split(r"\W", line))
        return len(names & cells), len(names & words), sum(cell[:1].isalpha() for cell in cells)

    lines = [line + "\n" for line in text.split("\n")]
    start = lines.index(max(lines[:100], key=lambda line: header_score(line.casefold())))
    sniffer, rows = csv.Sniffer(), {}
    sniffer.preferred = list(SEPARATORS)
    try:
        separator = sniffer.sniff(lines[start].rstrip(" \n"), SEPARATORS).delimiter
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        for row in reader:
            rows[start + reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        fix = "It needs a header with commas or semicolons, and quotes in pairs"
        raise ValueError(f"Line {max(rows, default=start) + 1}: {error}. {fix}") from error
    filled = pd.Series({line: row for line, row in rows.items() if any(row)})
    if len(filled) < 2:
        raise ValueError("It has no rows under a header: export it again")
    width = len(filled.iloc[0])
    too_long = filled[filled.map(len) > width]
    refuse(too_long, "The row has more cells than the header: put quotes around a cell like 1,000")
    return pd.DataFrame([row + [""] * (width - len(row)) for row in filled], filled.index)


def refuse_split_numbers(cells: pd.DataFrame) -> None:
    """Refuse `1,000` with no quotes, which spills into an empty column. The values come first."""
    cells = cells.loc[:, (cells.iloc[1:] != "").any()]
    if cells.shape[1] > 1 and (cells.iloc[:, -1] == "").any():
        longest = cells.iloc[1:][cells.iloc[1:, -1] != ""]
        joined = longest.iloc[:, 0] + "," + longest.iloc[:, 1]
        if joined.str.fullmatch(r"[-+]?[1-9]\d?\d?,\d\d\d(\.\d*)?").all():
            refuse(joined, "{!r} may be one number: put it in quotes, or delete the last column")


def only_reading(texts: pd.Series, readings: dict[str, pd.Series], unreadable: str) -> pd.Series:
    """Return the one way to read all the texts. Each of the `readings` is under its flag."""
    best, *others = sorted(readings, key=lambda flag: readings[flag].isna().sum())
    refuse(texts[readings[best].isna()], unreadable)
    for other in others:
        differs = readings[other] != readings[best]
        if readings[other].notna().all() and differs.any():
            row = differs.idxmax()
            ways = [f"{flag} to read {spelled(readings[flag][row])}" for flag in (best, other)]
            refuse(texts[[row]], "{!r} is ambiguous: set " + ", or ".join(ways))
    return readings[best]


def spelled(value: float | pd.Timestamp) -> str:
    return f"{value.day} {value:%B %Y}" if isinstance(value, pd.Timestamp) else f"{value:.12g}"


def read_dates(texts: pd.Series, date_format: str | None) -> pd.Series:
    """A date that starts with its year is read in that order. Any other must have one reading."""
    refuse(texts[texts == ""], "The row has no date: remove rows of totals, units or notes")
    ways = [date_format] if date_format else ORDERS
    if ways[0] in ORDERS:
        texts = texts.str.replace(r"(?i)^(Q[1-4])\W?(\d{4})$", r"\2\1", regex=True)
        quarter = r"(?i)^(\d{4})\W?Q([1-4])$"
        texts = texts.str.replace(quarter, lambda q: f"{q[1]}-{3 * int(q[2]) - 2:02}", regex=True)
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


def parse_dates(texts: pd.Series, way: str) -> pd.Series:
    """Return the dates in UTC, with NaT for a text that cannot be read in this way."""
    if way not in ORDERS:
        return pd.to_datetime(texts, format=way, errors="coerce", utc=True)
    day_first = way == "day-first"
    dates = pd.to_datetime(texts, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
    # pandas swaps a day and a month that do not fit, and makes up the year if there is none.
    months = texts.str.extract(r"\b(\d\d?)[-./](\d\d?)[-./]\d")[int(day_first)].astype(float)
    return dates.mask((months > 12) | (dates.dt.year == 1))


def read_values(texts: pd.Series, decimal: str | None) -> pd.Series:
    """Return the numbers, with NaN for a missing one. One decimal mark must fit them all."""
    given = texts[~texts.str.casefold().isin(MISSING)]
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


class Calendar:
    """The dates that a table can have: a `step` apart, on its own days and in its own hours."""

    def __init__(self, table: pd.DataFrame) -> None:
        gaps = table.groupby("id").date.diff().dropna()
        if gaps.empty:
            raise ValueError("No series has two dates, so the frequency is unknown: add rows")
        counts = gaps.value_counts()
        gap = counts.index[counts > counts.max() / 4].min()  # Absent rows make the longer ones.
        self.length = DAY if DAY < gap < WEEK and (gaps % gap).any() else gap
        in_months = step_in_months(table.date, gaps, gap) if gap >= 4 * WEEK else None
        self.step = in_months or self.length
        self.months = round(gap / MONTH) if in_months else 0
        # A day of the week, or a time of day, is closed if the table has missed it twice.
        span = table.date.max() - table.date.min()
        has_days = self.length <= DAY and span >= 2 * WEEK
        self.days = sorted(set(table.date.dt.day_of_week) if has_days else range(7))
        times = sorted(set(table.date.dt.time))
        self.times = times if span >= 2 * DAY and not DAY % gap and len(times) < DAY // gap else []
        if self.months:  # The season is how many steps make a year, a day or a week.
            self.season = max(12 // self.months, 1)
        elif gap < DAY:
            self.season = len(self.times) or DAY // gap
        else:
            self.season = {DAY: len(self.days), WEEK: 52}.get(self.length, 1)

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


def step_in_months(dates: pd.Series, gaps: pd.Series, gap: pd.Timedelta) -> pd.DateOffset | None:
    """Return the step that leads from most dates to the next, or None if `gap` does it best."""
    months = round(gap / MONTH)
    steps = [
        pd.offsets.MonthEnd(months),
        pd.DateOffset(months=months, day=int(dates.dt.day.mode().max())),
        pd.DateOffset(months=months),  # Each series on a day of its own.
        pd.offsets.BMonthEnd(months),
        pd.offsets.BMonthBegin(months),
        None,
    ]
    pairs = set(zip(dates[gaps.index] - gaps, dates[gaps.index]))
    return max(steps, key=lambda step: sum(last + (step or gap) == date for last, date in pairs))


def regular_series(
    table: pd.DataFrame, calendar: Calendar, absent: str | None = None
) -> Iterator[tuple[str, pd.Series]]:
    """Yield each id and its series, up to its last value. `absent` rows are a "zero" or a "gap"."""
    end = table.dropna().date.max()
    refuse_long_spans(table.date[table.date <= end].sort_values(), calendar.length)
    slack = 6 * DAY if calendar.months else 0 * DAY  # A holiday moves a month's date.
    for name, rows in table.groupby("id"):
        if rows.value.isna().all():
            print(f"Skipped {name!r}, which has no values", file=sys.stderr)
            continue
        first, last = rows.date.min(), end if absent == "zero" else rows.dropna().date.max()
        rows = rows[rows.date <= last]
        if calendar.months and first - calendar.step.rollback(first) <= slack:
            first = calendar.step.rollback(first)
        grid = calendar.keep_open(pd.date_range(first, last + slack, freq=calendar.step))
        positions = pd.Index(grid.get_indexer(rows.date, "nearest", tolerance=slack))
        message = "{0.id!r} has the date {0.date}, out of step with the others: resample it"
        refuse(rows[(positions < 0) | positions.duplicated()], message)
        if absent is None and len(rows) < 0.8 * len(grid):
            raise ValueError(
                f"{name!r} has a row for only {len(rows)} of its {len(grid)} dates: set "
                "--absent-as-zero if the others are 0, as in sales, and else --absent-as-gap"
            )
        values = rows.value.set_axis(grid[positions])
        values = values.reindex(grid, fill_value=0 if absent == "zero" else np.nan)
        yield name, values[: values.last_valid_index()]


def refuse_long_spans(dates: pd.Series, step: pd.Timedelta) -> None:
    """Refuse sorted dates that would leave a vast number of gaps, as a mistyped year does."""
    periods = (dates.diff() / max(step, 366 * DAY) > 10).cumsum()
    message = "The date {} is over 10 years from the others: correct it, or delete those rows"
    refuse(dates[periods != periods.mode().max()], message)
    message = "The date {} is over 10 million steps after the first: resample the file"
    refuse(dates[(dates - dates.min()) / step > 10_000_000], message)


def summary(series: dict[str, pd.Series], calendar: Calendar) -> str:
    """Say what was read, which shows a misreading that no rule can catch."""
    values = pd.concat(series.values()).sort_index()
    first, last = (str(date).removesuffix(" 00:00:00") for date in values.index[[0, -1]])
    return (
        f"Read {len(series)} series, with a season of {calendar.season} steps: {first} to {last}, "
        f"a step of {calendar}, values from {spelled(values.min())} to "
        f"{spelled(values.max())}, gaps: {values.isna().sum()}"
    )
