"""Trains a network of GluonTS 0.17 on its transforms, and has its evaluators score that."""

import sys
import tempfile
import warnings
from pathlib import Path

from libraries import put_first_on_path

put_first_on_path(
    "gluonts",
    "gluonts==0.17.0 pandas==2.3.3 pytz tzdata lightning==2.6.6 lightning-utilities torchmetrics",
)

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import torch  # noqa: E402
from gluonts import transform  # noqa: E402
from gluonts.dataset.pandas import PandasDataset  # noqa: E402
from gluonts.dataset.split import split  # noqa: E402
from gluonts.ev.metrics import ND  # noqa: E402
from gluonts.evaluation import Evaluator, make_evaluation_predictions  # noqa: E402
from gluonts.model import evaluate_model  # noqa: E402
from gluonts.model.forecast_generator import (  # noqa: E402
    DistributionForecastGenerator,
    SampleForecastGenerator,
)
from gluonts.torch.model.simple_feedforward import SimpleFeedForwardModel  # noqa: E402

import trainkit_estimator as kit  # noqa: E402

CONTEXT, HORIZON = 24, 12


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = SimpleFeedForwardModel(HORIZON, CONTEXT)

    def forward(self, past_target, future_target, future_observed_values):
        return self.model.loss(past_target, future_target, future_observed_values)


def steps(training_sampler, other_sampler):
    """GluonTS's splitter goes by its sampler, and not by `is_train`."""
    fields = "target", "is_pad", "start", "forecast_start"
    splitters = {
        is_train: transform.InstanceSplitter(
            *fields, sampler, CONTEXT, HORIZON, time_series_fields=["observed_values"]
        )
        for is_train, sampler in [(True, training_sampler), (False, other_sampler)]
    }
    return kit.Chain(
        [
            transform.AsNumpyArray("target", expected_ndim=1),
            transform.AddObservedValuesIndicator("target", "observed_values"),
            lambda entries, is_train: splitters[is_train](entries, is_train),
        ]
    )


class FeedForwardEstimator(kit.PTSEstimator):
    def create_transformation(self):
        return steps(
            transform.ExpectedNumInstanceSampler(num_instances=1, min_future=HORIZON),
            transform.ValidationSplitSampler(min_future=HORIZON),
        )

    def create_training_network(self, device):
        return Loss()

    def create_predictor(self, transformation, trained_network, device):
        model = trained_network.model
        last = transform.TestSplitSampler()
        generator = DistributionForecastGenerator(model.distr_output)
        settings = 32, HORIZON, "h", device, steps(last, last)
        return kit.PTSPredictor(model, *settings, forecast_generator=generator)


def dataset():
    rng = np.random.default_rng(0)
    days = np.sin(np.arange(500)[:, None] * np.pi / 12 + rng.uniform(0, 6, 4))
    hours = pd.period_range("2020-01-01", periods=len(days), freq="h")
    table = pd.DataFrame(3 + 2 * days + rng.normal(0, 0.1, days.shape), hours, list("abcd"))
    return PandasDataset(dict(table))


class Repeating(torch.nn.Module):
    def forward(self, past_target):
        return past_target[:, None, :HORIZON].expand(-1, 100, -1)


def check_samples_on_our_windows(whole):
    """Its generator of samples needs the start of each forecast, which `SampleWindows` gives."""
    settings = 32, HORIZON, "h", None, kit.SampleWindows(CONTEXT, HORIZON)
    predictor = kit.PTSPredictor(
        Repeating(), *settings, forecast_generator=SampleForecastGenerator()
    )
    totals, _ = Evaluator([0.5], num_workers=0)(
        *make_evaluation_predictions(whole, predictor)[::-1]
    )
    print(f"GluonTS: ND {totals['ND']:.3f} for the day before, on SampleWindows")
    if not totals["ND"] < 0.1:
        sys.exit("The samples do not line up with the truth")


def main():
    warnings.simplefilter("ignore")  # Of GluonTS's use of pandas.
    warnings.filterwarnings("error", category=RuntimeWarning, module="__main__")  # Ours.
    torch.set_num_threads(1)
    whole = dataset()
    check_samples_on_our_windows(whole)
    validation, template = split(whole, offset=-HORIZON)
    training, _ = split(whole, offset=-2 * HORIZON)
    estimator = FeedForwardEstimator(kit.Trainer(4, 32, 40, 0.005, seed=0, progress=None))
    with tempfile.TemporaryDirectory() as folder:
        estimator.train(list(training), list(validation)).save(Path(folder, "model.pt"))
        predictor = estimator.load_predictor(Path(folder, "model.pt"))

    forecasts, truth = make_evaluation_predictions(whole, predictor)
    totals, by_series = Evaluator([0.5], num_workers=0)(truth, forecasts)
    test_data = template.generate_instances(HORIZON)
    other = evaluate_model(predictor, test_data=test_data, metrics=[ND()]).iloc[0, 0]
    print(f"GluonTS: ND {totals['ND']:.3f} by Evaluator, and {other:.3f} by evaluate_model")
    if not max(totals["ND"], other) < 0.3:  # Forecasting the mean has about 0.4.
        sys.exit("The network has not learned the season")
    if list(by_series["item_id"]) != list("abcd"):
        sys.exit(f"The forecasts have the wrong ids: {list(by_series['item_id'])}")


if __name__ == "__main__":
    main()
