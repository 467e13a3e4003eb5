"""The forecasting example's accuracy: on three large sets, and on small files beside ETS."""

import argparse
import time

import numpy as np
import torch

import forecast

FILES = {1: 100, 5: 30}  # For each number of series in a file, how many files.
# The horizon, and the lengths at which the files take turns.
SMALL = {"monthly": (12, [24, 36, 48, 60, 72]), "quarterly": (8, [12, 16, 24, 32, 48])}


def load(name: str, development: bool, horizon: int = 0) -> tuple[list, np.ndarray, int]:
    histories, truth, season = forecast.load(name)
    horizon = horizon or truth.shape[1]
    if development:
        ends = np.array([one[-horizon:] for one in histories])
        return [one[:-horizon] for one in histories], ends, season
    return histories, truth[:, :horizon], season


def large_sets(development: bool) -> None:
    """Three seeds on each set, trained on the whole histories."""
    print(
        f"{'set':<19}{'MASE':>6}  {'each seed':<19}{'naive':>6}{'published':>11}{'in 80%':>8}  CPU"
    )
    for name, published in forecast.PUBLISHED.items():
        histories, truth, season = load(name, development)
        horizon = truth.shape[1]
        published = np.nan if development else published
        data, start, runs = forecast.entries(histories), time.process_time(), []
        for seed in range(3):
            estimator = forecast.MLPEstimator(horizon, season, seed, progress=None)
            runs.append(np.array(list(estimator.train(data).predict(data))))
        seconds = (time.process_time() - start) / len(runs)
        points = [run[..., 1] for run in runs]
        points.append(forecast.seasonal_naive(histories, horizon, season))
        *scores, naive = (forecast.mase(one, histories, truth, season) for one in points)
        each = " ".join(f"{score:.3f}" for score in scores)
        print(
            f"{name:<19}{np.mean(scores):>6.3f}  {each:<19}{naive:>6.3f}{published:>11.3f}"
            f"{forecast.coverage(np.array(runs), truth):>8.1%}  {seconds:.0f} s"
        )


def ets(history: np.ndarray, horizon: int, season: int) -> np.ndarray:
    from statsforecast.models import AutoETS

    result = AutoETS(season_length=season).forecast(history, horizon, level=[80])
    return np.column_stack([result["lo-80"], result["mean"], result["hi-80"]])


def small_files(development: bool) -> None:
    """Each file has the last values of a few random series, and gets a model of its own."""
    print(f"{'files':<39}{'MASE':>6}{'ETS':>7}{'naive':>7}  {'ours - ETS':<16}in 80%    ETS")
    for name in "m3-monthly", "tourism-monthly", "m3-quarterly", "tourism-quarterly":
        horizon, lengths = SMALL[name.split("-")[1]]
        whole, future, season = load(name, development, horizon)
        for size, count in FILES.items():
            scores = []
            files = np.random.default_rng(size).choice(len(whole), (count, size), replace=False)
            for number, rows in enumerate(files):
                histories = [whole[row][-lengths[number % len(lengths)] :] for row in rows]
                ours = forecast.quantiles_of(histories, horizon, season, progress=None)
                theirs = np.array([ets(history, horizon, season) for history in histories])
                naive = forecast.seasonal_naive(histories, horizon, season)
                points = ours[..., 1], theirs[..., 1], naive
                errors = [forecast.mase(one, histories, future[rows], season) for one in points]
                held = [forecast.coverage(one, future[rows]) for one in (ours, theirs)]
                scores.append([*errors, errors[0] - errors[1], *held])
            mase, their_mase, naive_mase, difference, inside, their_inside = np.mean(scores, 0)
            margin = 2 * np.std(scores, 0, ddof=1)[3] / np.sqrt(count)  # Two standard errors.
            label = f"{count} of {size} series, {name}"
            print(
                f"{label:<39}{mase:>6.3f}{their_mase:>7.3f}{naive_mase:>7.3f}"
                f"  {difference:+.3f} +- {margin:.3f}{inside:>7.1%}{their_inside:>7.1%}",
                flush=True,
            )


def main() -> None:
    parts = {"large": large_sets, "small": small_files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--development",
        action="store_true",
        help="score the ends of the histories, not the test values: use this to choose settings",
    )
    parser.add_argument("--only", choices=parts, help="the small files need statsforecast")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in [args.only] if args.only else parts:
        parts[name](args.development)


if __name__ == "__main__":
    main()
