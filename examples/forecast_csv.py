"""Forecasts each series of a CSV file that has a row for each id and date."""

import argparse
import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from forecast import MAX_LENGTH, device_named, naive_error, quantiles_of, seasonal_naive
from read_series import DECIMAL_MARKS, Calendar, read_table, regular_series, summary

ORIGINS = 3


def backtest(whole: Sequence[np.ndarray], horizon: int, season: int, **options: Any) -> str:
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
        quantiles = quantiles_of(histories, horizon, season, **options)
        low, median, high = np.moveaxis(quantiles, 2, 0)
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
        interval = ahead.index, ahead.q10, ahead.q90
        if len(ahead) > 1:
            panel.fill_between(*interval, fc="C3", alpha=0.2, label="80%")
        else:
            panel.vlines(*interval, color="C3", linewidth=8, alpha=0.2, label="80%")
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
    parser.add_argument("--device", type=device_named, default="cpu", help="such as cuda, or auto")
    parser.add_argument("--id", help="column of the ids: unique_id, or none for one series")
    parser.add_argument("--time", default="ds", help="column of the dates: ds")
    parser.add_argument("--value", default="y", help="column of the values: y")
    parser.add_argument("--date-format", help="day-first, month-first, or such as %%b-%%y")
    parser.add_argument("--decimal", choices=DECIMAL_MARKS, help="the values' decimal mark")
    absent = parser.add_mutually_exclusive_group()
    for word, meaning in ("zero", "0, as in a list of sales"), ("gap", "unknown"):
        options = {"dest": "absent", "action": "store_const", "const": word}
        absent.add_argument(f"--absent-as-{word}", help=f"an absent row is {meaning}", **options)
    args = parser.parse_args()
    written, picture = args.out / "forecast.csv", args.out / "forecast.png"
    if not 1 <= args.horizon <= MAX_LENGTH:
        parser.error(f"--horizon must be from 1 to {MAX_LENGTH:,}, got {args.horizon}")
    if written.resolve() == args.file.resolve() or args.out.is_file():
        parser.error(f"--out {args.out} would overwrite a file that is no result: choose another")
    try:
        table = read_table(args)
        calendar = Calendar(table)
        series = dict(regular_series(table, calendar, args.absent))
        dates = [calendar.after(one.index[-1], args.horizon) for one in series.values()]
    except (OSError, ValueError) as error:
        sys.exit(f"{args.file}: {error}")
    season = calendar.season
    if season > MAX_LENGTH:
        sys.exit(f"{args.file}: A day may have {MAX_LENGTH:,} steps, not {season:,}: resample it")

    torch.set_num_threads(1)
    histories = [one.to_numpy() for one in series.values()]
    print(summary(series, calendar), flush=True)
    if args.absent is None and sum(map(len, histories)) > len(table):
        print("A few dates have no row, and are gaps. If they are 0, set --absent-as-zero.")
    print(backtest(histories, args.horizon, season, device=args.device), flush=True)
    quantiles = quantiles_of(histories, args.horizon, season, device=args.device)
    forecasts = {}
    for name, index, values in zip(series, dates, quantiles):
        forecasts[name] = pd.DataFrame(values, index, ["q10", "q50", "q90"])

    args.out.mkdir(parents=True, exist_ok=True)
    names = [as_text(args.id or "unique_id"), as_text(args.time)]
    result = pd.concat(forecasts.values(), keys=list(map(as_text, forecasts)), names=names)
    result.reset_index().to_csv(written, index=False, quoting=csv.QUOTE_NONNUMERIC)
    draw(picture, series, forecasts)
    print(f"Wrote {written} and {picture}")


if __name__ == "__main__":
    main()
