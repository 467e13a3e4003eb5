"""Trains, saves, loads and scores eight models of pytorch-ts 0.2.0, on our three classes."""

import importlib.util
import sys
import tempfile
import types
import warnings
from pathlib import Path

from libraries import put_first_on_path

if sys.version_info >= (3, 12):
    print("Skipped: the pandas that pytorch-ts 0.2.0 needs has no build for Python 3.12 or later")
    sys.exit()
put_first_on_path(
    "pytorch-ts",
    "pytorchts==0.2.0 numpy==1.26.4 pandas==1.5.3 pydantic==1.10.22 holidays python-rapidjson pytz",
)

import numpy as np  # noqa: E402
import torch  # noqa: E402

import trainkit_estimator as kit  # noqa: E402

HORIZON, VARIABLES = 12, 4


class SamplingPredictor(kit.PTSPredictor):
    """pytorch-ts's predictor has a default generator, which its models count on."""

    def __init__(self, **arguments):
        from pts.model.forecast_generator import SampleForecastGenerator

        super().__init__(**{"forecast_generator": SampleForecastGenerator(), **arguments})


def substitute():
    """Give pytorch-ts what today's libraries have dropped, and our classes in place of its own."""
    np.int, np.long, np.float = int, int, float
    torch.distributions.Distribution.set_default_validate_args(False)
    sys.modules["torch.utils.tensorboard"] = types.SimpleNamespace(SummaryWriter=None)
    sys.modules["pkg_resources"] = types.SimpleNamespace(
        get_distribution=lambda name: types.SimpleNamespace(version="0.2.0"),
        DistributionNotFound=ImportError,
    )
    pts = importlib.import_module("pts")
    model = importlib.import_module("pts.model")
    pts.Trainer = kit.Trainer
    model.PTSEstimator = kit.PTSEstimator
    model.PTSPredictor = SamplingPredictor


def models():
    """Yield each model's class, and its settings."""
    from pts.model.deepar import DeepAREstimator
    from pts.model.deepvar import DeepVAREstimator
    from pts.model.lstnet import LSTNetEstimator
    from pts.model.n_beats import NBEATSEstimator
    from pts.model.simple_feedforward import SimpleFeedForwardEstimator
    from pts.model.tempflow import TempFlowEstimator
    from pts.model.transformer import TransformerEstimator
    from pts.model.transformer_tempflow import TransformerTempFlowEstimator

    flow = {"input_size": 20, "target_dim": VARIABLES, "hidden_size": 32, "conditioning_length": 16}
    yield SimpleFeedForwardEstimator, {"context_length": 24}
    yield DeepAREstimator, {"input_size": 48}
    yield TransformerEstimator, {"input_size": 30}
    yield NBEATSEstimator, {"num_stacks": 3, "widths": [64]}
    yield TempFlowEstimator, flow
    yield TransformerTempFlowEstimator, flow
    yield DeepVAREstimator, {"input_size": 23, "target_dim": VARIABLES, "rank": 2}
    yield (
        LSTNetEstimator,
        {
            "context_length": 48,
            "num_series": VARIABLES,
            "ar_window": 24,
            "channels": 8,
            "skip_size": 4,
            "output_activation": None,
        },
    )


def dataset(is_multivariate, end=None):
    from pts.dataset import ListDataset

    rng = np.random.default_rng(0)
    days = np.sin(np.arange(500) * np.pi / 12 + rng.uniform(0, 6, (VARIABLES, 1)))
    values = (3 + 2 * days + rng.normal(0, 0.1, days.shape))[:, :end]
    targets = [values] if is_multivariate else values
    entries = [{"start": "2020-01-01", "target": target} for target in targets]
    return ListDataset(entries, "H", one_dim_target=not is_multivariate)


def score(predictor, is_multivariate):
    """Return the normalised deviation, by pytorch-ts's own evaluator."""
    from pts.evaluation import Evaluator, MultivariateEvaluator, make_evaluation_predictions

    torch.manual_seed(0)
    forecasts, truth = make_evaluation_predictions(dataset(is_multivariate), predictor, 20)
    evaluator = MultivariateEvaluator() if is_multivariate else Evaluator(num_workers=0)
    return evaluator(truth, forecasts)[0]["ND"]


def run(model, settings, path):
    def new_estimator():
        trainer = kit.Trainer(4, 32, 40, learning_rate=0.001, seed=0, progress=None)
        return model(freq="H", prediction_length=HORIZON, trainer=trainer, **settings)

    is_multivariate = VARIABLES in (settings.get("target_dim"), settings.get("num_series"))
    estimator = new_estimator()
    predictor = estimator.train(dataset(is_multivariate, -HORIZON))
    if not (estimator.trainer.history and isinstance(predictor, kit.PTSPredictor)):
        sys.exit(f"{model.__name__} did not use our classes")
    predictor.save(path)
    trained = score(predictor, is_multivariate)
    loaded = score(new_estimator().load_predictor(path), is_multivariate)
    print(f"{model.__name__:<30} ND {trained:.3f}, and {loaded:.3f} once loaded", flush=True)
    if not trained == loaded < 0.3:  # Forecasting the mean has about 0.4.
        sys.exit(f"{model.__name__} has not learned the season, or lost it in the file")


def check_that_validation_is_refused(model, settings):
    estimator = model(freq="H", prediction_length=HORIZON, trainer=kit.Trainer(1), **settings)
    try:
        estimator.train(dataset(False, -HORIZON), dataset(False))
    except ValueError as error:
        if "cuts no future" in str(error) and not estimator.trainer.history:
            return
        raise
    sys.exit("Validation through InstanceSplitter was not refused")


def check_the_manuals_validation(model, settings):
    """Let their splitter cut validation windows as it does in training."""

    class Validated(model):
        def create_transformation(self):
            *steps, splitter = super().create_transformation().transformations
            return kit.Chain([*steps, lambda entries, is_train: splitter(entries, True)])

        def create_predictor(self, transformation, trained_network, device):
            theirs = super().create_transformation()
            return super().create_predictor(theirs, trained_network, device)

    trainer = kit.Trainer(4, 32, 40, learning_rate=0.001, seed=0, progress=None)
    estimator = Validated(freq="H", prediction_length=HORIZON, trainer=trainer, **settings)
    predictor = estimator.train(dataset(False, -HORIZON), dataset(False, -HORIZON))
    first, *_, last = (epoch["validation_loss"] for epoch in trainer.history)
    print(f"Validation loss {first:.3f}, then {last:.3f}")
    if not (last < first and score(predictor, False) < 0.3):
        sys.exit("The manual's validation through InstanceSplitter does not work")


def main():
    warnings.simplefilter("ignore")  # Of pytorch-ts's use of pandas and torch.
    warnings.filterwarnings("error", category=RuntimeWarning, module="__main__")  # Ours.
    torch.set_num_threads(1)
    substitute()
    with tempfile.TemporaryDirectory() as folder:
        for model, settings in models():
            run(model, settings, Path(folder, "model.pt"))
    check_that_validation_is_refused(*next(models()))
    check_the_manuals_validation(*next(models()))


if __name__ == "__main__":
    main()
