"""Forecasts each series of a CSV file that has a row for each id and date."""

import argparse
import csv
import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from forecast import MLPEstimator, entries, naive_error, seasonal_naive

DAY = pd.Timedelta(days=1)


def refuse(found, message):
    """Raise an error that shows the first of what was found, if anything was."""
    if len(found):
        raise ValueError(message.format(found.iloc[0]))


def read_table(args):
    """Return the columns id, date and value. All is read as text, so that `007` stays `007`."""
    options = {"header": None, "dtype": str, "keep_default_na": False}
    try:
        text = args.file.read_text("utf-8-sig").lstrip("\n").replace("\N{NO-BREAK SPACE}", " ")
        cells = pd.read_csv(io.StringIO(text), sep=None, engine="python", **options)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{error}. Save it as UTF-8, with no title above the header") from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    header = list(cells.iloc[0].str.casefold()) if len(cells) else []

    def column(flag, name):
        if header.count(name.casefold()) != 1:
            fix = f"set {flag}, or remove any title above the header"
            raise ValueError(f"Its header, {header}, needs one column {name!r}: {fix}")
        return cells.iloc[1:, header.index(name.casefold())]

    has_id = args.id or "unique_id" in header
    ids = column("--id", args.id or "unique_id") if has_id else args.value
    dates = read_dates(column("--time", args.time), args.date_format)
    values = read_values(column("--value", args.value))
    table = pd.DataFrame({"id": ids, "date": dates, "value": values}).sort_values(["id", "date"])
    refuse(table[table.id == ""], "The row of {0.date} has no id: fill it in")
    repeats = table[table.duplicated(["id", "date"])]
    refuse(repeats, "{0.id!r} has the date {0.date} twice: keep one row, or set --id")
    return table


def read_dates(texts, date_format):
    """A date that starts with its year is read in that order. Any other must have one reading."""
    ways = [{"format": date_format or "ISO8601"}]
    if not date_format and not texts.str.match(r"\d{4}").any():
        ways = [{"dayfirst": True}, {"dayfirst": False}]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns of the guesses that are compared here.
        readings = [pd.to_datetime(texts, errors="coerce", utc=True, **way) for way in ways]
    best, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    fix = "set --date-format, such as %d/%m/%Y"
    refuse(texts[texts == ""], "A row has no date: remove rows of totals, units or notes")
    refuse(texts[best.isna()], "The date {!r} is unreadable, or unlike the others: " + fix)
    for other in others:
        if other.notna().all():
            refuse(texts[other != best], "The date {!r} is ambiguous: " + fix)
    has_zone = texts.str.contains(r":.*(?:[-+]\d|Z$)").any()
    return best if has_zone else best.dt.tz_localize(None)


def read_values(texts):
    """A comma is a decimal mark, unless all commas could also separate thousands."""
    texts = texts.str.replace("\N{MINUS SIGN}", "-")
    commas = texts[texts.str.contains(",")]
    is_decimal = not (commas.str.contains(r",\d{3}$").all() or texts.str.contains(r"\.").any())
    values = pd.to_numeric(texts.str.replace(",", ".") if is_decimal else texts, errors="coerce")
    is_gap = texts.str.casefold().isin(["", "na", "n/a", "#n/a", "nan", "null", "none"])
    unread = texts[~np.isfinite(values) & ~is_gap]
    refuse(unread, "The value {!r} is no plain number: write it like 1234.5, or leave it empty")
    return values.astype(float)


def step_and_season(table):
    """Return the commonest step between dates, and how many make a day, a week or a year."""
    gaps = table.groupby("id").date.diff().dropna()
    if gaps.empty:
        raise ValueError("No series has two dates, so the frequency is unknown: add rows")
    gap, dates = gaps.mode()[0], table.date.dt
    if gap > 28 * DAY:
        months = round(gap / DAY / 30.44)
        at_end = dates.is_month_end.all()
        step = pd.offsets.MonthEnd(months) if at_end else pd.DateOffset(months=months)
        return step, max(12 // months, 1)
    if gap == DAY and (dates.day_of_week < 5).all() and (gaps == 3 * DAY).sum() > 2:
        return pd.offsets.BDay(), 5
    return gap, {DAY: 7, 7 * DAY: 52}.get(gap, max(DAY // gap, 1))


def regular_series(table, step):
    """Yield each id and its series, in which an absent date is NaN."""
    for name, rows in table.groupby("id"):
        grid = pd.date_range(rows.date.min(), rows.date.max(), freq=step)
        message = "{0.id!r} has the date {0.date}, out of step with the others: resample it"
        refuse(rows[~rows.date.isin(grid)], message)
        if rows.value.isna().all():
            print(f"Skipped {name!r}, which has no values", file=sys.stderr)
        else:
            yield name, rows.set_index("date").value.reindex(grid)


def quantiles_of(histories, horizon, season):
    predictor = MLPEstimator(horizon, season).train(entries(histories))
    floors = [0 if np.nanmin(history) >= 0 else -np.inf for history in histories]
    return np.array(list(map(np.maximum, predictor.predict(entries(histories)), floors)))


def backtest(whole, horizon, season):
    """Train without each series' last steps, and score those."""
    pairs = [(one[:-horizon], one[-horizon:]) for one in whole if np.isfinite(one[-horizon:]).any()]
    pairs = [(history, end) for history, end in pairs if naive_error(history, season) > 0]
    if not pairs:
        return "No backtest: no series varies before its last steps"
    histories, truth = zip(*pairs)
    units = [naive_error(history, season) for history in histories]
    ours = quantiles_of(histories, horizon, season)[..., 1]
    ours, naive = (
        np.mean(np.nanmean(np.abs(points - truth), 1) / units)
        for points in (ours, seasonal_naive(histories, horizon, season))
    )
    return f"Backtest on {len(pairs)} series: MASE {ours:.3f}, seasonal naive {naive:.3f}"


def draw(path, series, forecasts):
    shown = list(series)[:6]
    figure = Figure(figsize=(10, 0.6 + 2.2 * len(shown)), layout="constrained")
    for panel, name in zip(figure.subplots(len(shown), squeeze=False).flat, shown):
        ahead = forecasts[name]
        panel.plot(series[name].iloc[-max(5 * len(ahead), 50) :], "k.-", markersize=3)
        panel.plot(ahead.q50, "C3.-", markersize=3, label="median")
        panel.fill_between(ahead.index, ahead.q10, ahead.q90, fc="C3", alpha=0.2, label="80%")
        panel.set_title(name, parse_math=False)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def as_text(name):
    """Keep a spreadsheet from running it as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--horizon", type=int, required=True, help="steps to forecast")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    parser.add_argument("--id", help="column of the ids: unique_id, or none for one series")
    parser.add_argument("--time", default="ds", help="column of the dates: ds")
    parser.add_argument("--value", default="y", help="column of the values: y")
    parser.add_argument("--date-format", help="such as %%d/%%m/%%Y")
    args = parser.parse_args()
    written, picture = args.out / "forecast.csv", args.out / "forecast.png"
    if args.horizon < 1:
        parser.error(f"--horizon must be at least 1, got {args.horizon}")
    if written.resolve() == args.file.resolve() or args.out.is_file():
        parser.error(f"--out {args.out} would overwrite a file that is no result: choose another")
    try:
        table = read_table(args)
        step, season = step_and_season(table)
        series = dict(regular_series(table, step))
    except (OSError, ValueError) as error:
        sys.exit(f"{args.file}: {error}")
    if not series:
        sys.exit(f"{args.file}: The column {args.value!r} is empty: set --value")

    torch.set_num_threads(1)
    histories = [one.to_numpy() for one in series.values()]
    print(f"{len(series)} series, with a season of {season} steps")
    print(backtest(histories, args.horizon, season))
    forecasts = {}
    for (name, one), values in zip(series.items(), quantiles_of(histories, args.horizon, season)):
        dates = pd.date_range(one.index[-1], periods=args.horizon + 1, freq=step)[1:]
        forecasts[name] = pd.DataFrame(values, dates, ["q10", "q50", "q90"])

    args.out.mkdir(parents=True, exist_ok=True)
    names = [as_text(args.id or "unique_id"), as_text(args.time)]
    result = pd.concat(forecasts.values(), keys=list(map(as_text, forecasts)), names=names)
    result.reset_index().to_csv(written, index=False, quoting=csv.QUOTE_NONNUMERIC)
    draw(picture, series, forecasts)
    print(f"Wrote {written} and {picture}")


if __name__ == "__main__":
    main()
