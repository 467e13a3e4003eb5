"""Forecasts each series of a CSV file that has a row for each id and date."""

import argparse
import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from forecast import naive_error, quantiles_of, seasonal_naive
from read_series import (  # noqa: F401 (programs import the reader's parts from here too)
    DAY,
    DECIMAL_MARKS,
    Calendar,
    read_dates,
    read_table,
    read_values,
    refuse,
    regular_series,
    step_and_season,
    summary,
)

ORIGINS = 3


def backtest(whole: Sequence[np.ndarray], horizon: int, season: int) -> str:
    """Train without the series' last steps and score what follows, from several origins."""
    # The origins are a horizon apart, or closer if the first would leave under half of a series.
    spare = int(np.median([len(one) for one in whole])) // 2 - horizon
    stride = min(max(spare // (ORIGINS - 1), 1), horizon)
    scores, hits, scored, origins = [], [], set(), 0
    for held_back in range(horizon, horizon + ORIGINS * stride, stride):
        usable = [
            number
            for number, one in enumerate(whole)
            if naive_error(one[:-held_back], season) > 0
            and np.isfinite(one[-held_back:][:horizon]).any()
        ]
        if not usable:
            continue
        histories = [whole[number][:-held_back] for number in usable]
        truth = np.array([whole[number][-held_back:][:horizon] for number in usable])
        low, median, high = np.moveaxis(quantiles_of(histories, horizon, season), 2, 0)
        errors = np.abs([median, seasonal_naive(histories, horizon, season)] - truth)
        units = [naive_error(history, season) for history in histories]
        scores.extend((np.nanmean(errors, 2) / units).T)
        hits.extend(((low <= truth) & (truth <= high))[~np.isnan(truth)])
        scored.update(usable)
        origins += 1
    if not scores:
        return "No backtest: without its last steps, each series is too short or repeats exactly"
    ours, naive = np.mean(scores, 0)
    text = (
        f"Backtest on {len(scored)} series from {origins} origin{'s' * (origins > 1)}: "
        f"MASE {ours:.3f}, seasonal naive {naive:.3f}. "
        f"The 80% interval held {np.mean(hits):.0%} of {len(hits)} true values."
    )
    if naive < ours:
        text += "\nSeasonal naive wins: on this file, repeating the last season beat the model."
    return text


def draw(path: Path, series: dict[str, pd.Series], forecasts: dict[str, pd.DataFrame]) -> None:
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


def as_text(name: str) -> str:
    """Keep a spreadsheet from running it as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--horizon", type=int, required=True, help="steps to forecast")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    parser.add_argument("--id", help="column of the ids: unique_id, or none for one series")
    parser.add_argument("--time", default="ds", help="column of the dates: ds")
    parser.add_argument("--value", default="y", help="column of the values: y")
    parser.add_argument("--date-format", help="day-first, month-first, or such as %%b-%%y")
    parser.add_argument("--decimal", choices=DECIMAL_MARKS, help="the values' decimal mark")
    parser.add_argument("--absent-as-zero", action="store_true", help="a date with no row is 0")
    args = parser.parse_args()
    written, picture = args.out / "forecast.csv", args.out / "forecast.png"
    if args.horizon < 1:
        parser.error(f"--horizon must be at least 1, got {args.horizon}")
    if written.resolve() == args.file.resolve() or args.out.is_file():
        parser.error(f"--out {args.out} would overwrite a file that is no result: choose another")
    try:
        table = read_table(args, args.decimal)
        step, season = step_and_season(table)
        series = dict(regular_series(table, step, args.absent_as_zero))
    except (OSError, ValueError) as error:
        sys.exit(f"{args.file}: {error}")
    if not series:
        sys.exit(f"{args.file}: The column {args.value!r} is empty: set --value")

    torch.set_num_threads(1)
    histories = [one.to_numpy() for one in series.values()]
    print(summary(table, series, step, season), flush=True)
    print(backtest(histories, args.horizon, season), flush=True)
    calendar = Calendar(table, step)
    forecasts = {}
    for (name, one), values in zip(series.items(), quantiles_of(histories, args.horizon, season)):
        dates = calendar.after(one.index[-1], args.horizon)
        forecasts[name] = pd.DataFrame(values, dates, ["q10", "q50", "q90"])

    args.out.mkdir(parents=True, exist_ok=True)
    names = [as_text(args.id or "unique_id"), as_text(args.time)]
    result = pd.concat(forecasts.values(), keys=list(map(as_text, forecasts)), names=names)
    result.reset_index().to_csv(written, index=False, quoting=csv.QUOTE_NONNUMERIC)
    draw(picture, series, forecasts)
    print(f"Wrote {written} and {picture}")


if __name__ == "__main__":
    main()
