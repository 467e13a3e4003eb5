"""The forecasting example's accuracy: three seeds on each set, trained on the whole histories."""

import argparse
import time

import numpy as np
import torch

import forecast


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--development",
        action="store_true",
        help="score the ends of the histories, not the test values: use this to choose settings",
    )
    development = parser.parse_args().development
    torch.set_num_threads(1)
    print(
        f"{'set':<19}{'MASE':>6}  {'each seed':<19}{'naive':>6}{'published':>11}{'in 80%':>8}  CPU"
    )
    for name, published in forecast.PUBLISHED.items():
        histories, truth, season = forecast.load(name)
        horizon = truth.shape[1]
        if development:
            truth, published = np.array([one[-horizon:] for one in histories]), np.nan
            histories = [one[:-horizon] for one in histories]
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


if __name__ == "__main__":
    main()
