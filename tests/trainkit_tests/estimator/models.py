"""Small networks, estimators and data that the estimator's tests share."""

import contextlib
import importlib.util
import os
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from trainkit_estimator import (
    Callback,
    PTSEstimator,
    PTSPredictor,
    SampleWindows,
    Standardize,
    Trainer,
)

# The ordinary tests train and predict there. Those with the marker `cpu` are skipped elsewhere.
DEVICE = torch.device(os.environ.get("TRAINKIT_DEVICE", "cpu"))


class Regression(nn.Module):
    def __init__(self, dropout=0.0, norm=False, width=8):
        super().__init__()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.layers = nn.Sequential(
            nn.Linear(3, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1)
        )

    def forward(self, x, y=None):
        guess = self.layers(x)
        return guess if y is None else ((guess - y) ** 2).mean()


class RegressionEstimator(PTSEstimator):
    def __init__(self, trainer=None, dtype=np.float32, **net):
        super().__init__(trainer or quiet(), dtype)
        self.net = net

    def create_transformation(self):
        return Standardize("x")

    def create_training_network(self, device):
        return Regression(**self.net).to(device, getattr(torch, np.dtype(self.dtype).name))

    def create_predictor(self, transformation, trained_network, device):
        settings = 4, None, None, device, transformation
        return PTSPredictor(trained_network, *settings, dtype=self.dtype)


class Forecaster(nn.Linear):
    def forward(self, past_target, future_target=None, future_observed=None):
        guess = super().forward(past_target)
        return guess if future_target is None else (guess - future_target).abs() * future_observed


class ForecastEstimator(PTSEstimator):
    def __init__(self, trainer=None, prediction_length=2):
        super().__init__(trainer or quiet())
        self.prediction_length = prediction_length

    def create_transformation(self):
        return SampleWindows(5, self.prediction_length)

    def create_training_network(self, device):
        return Forecaster(5, self.prediction_length).to(device)

    def create_predictor(self, transformation, trained_network, device):
        return PTSPredictor(trained_network, 3, self.prediction_length, "M", device, transformation)


class Hooks(Callback):
    def __init__(self, step=lambda state: None, epoch=lambda state: None, update=None):
        self.on_step_end, self.on_epoch_end = step, epoch
        self.on_update_end = update or self.on_update_end


class Logger(list):
    def update(self, n, **values):
        self.append((n, values))


class Bar:
    """Notes what happens to it, and draws at each `every` steps."""

    def __init__(self, every=10**9):
        self.events, self.every, self.n = [], every, 0

    def __call__(self, total, unit, initial=0):
        self.total, self.n = total, initial
        return self

    def __bool__(self):
        raise TypeError("as tqdm does when it has no total")

    def update(self, n):
        self.n += n
        return self.n % self.every == 0

    @contextlib.contextmanager
    def paused(self):
        self.events.append("pause")
        yield
        self.events.append("resume")

    def close(self):
        self.events.append("close")


class Stream:
    """A dataset that can be iterated again, but not indexed."""

    def __init__(self, entries):
        self.entries = entries

    def __iter__(self):
        return iter(self.entries)


def interrupt_at(step):
    def hook(state):
        if state.step == step:
            raise KeyboardInterrupt

    return Hooks(hook)


def quiet(**settings):
    defaults = {"epochs": 2, "batch_size": 4, "num_batches_per_epoch": 5, "seed": 0}
    return Trainer(**{**defaults, "progress": None, "device": DEVICE, **settings})


def new_net(**settings):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Regression(**settings)


def batches(sizes=(4, 4, 4, 4, 4), seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(size, 3, generator=generator) for size in sizes]
    return [{"x": x, "y": x.sum(1, keepdim=True)} for x in inputs]


def texts(lengths):
    """Return one batch of padded sequences. A label of -100 is padding."""
    tokens = torch.full((len(lengths), 9), -100)
    for row, length in enumerate(lengths):
        tokens[row, :length] = torch.arange(length) * length % 5
    return tokens


def language_model():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))


def token_loss(net, tokens):
    logits = net(tokens.clamp(min=0)).transpose(1, 2)
    count = (tokens >= 0).sum()
    return {
        "loss": nn.functional.cross_entropy(logits, tokens),
        "weight": count,
        "accuracy": (logits.argmax(1) == tokens).sum() / count,
    }


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, 0.5)


def table(rows=20):
    inputs = np.random.default_rng(0).normal(50, 10, (rows, 3))
    return [{"x": x, "y": [(x.sum() - 150) / 10]} for x in inputs]


def unlabelled(entries):
    return [{"x": entry["x"]} for entry in entries]


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(
        torch.equal(ours[k].cpu(), theirs[k].cpu()) for k in ours
    )


def results(predictor, entries):
    return np.array(list(predictor.predict(entries)))


@contextlib.contextmanager
def full_disk(room):
    """Let no file grow beyond `room` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def timm_schedulers():
    """Import `timm.scheduler` alone. The whole package needs a torchvision built for this torch."""
    if "timm.scheduler" not in sys.modules:
        spec = importlib.util.find_spec("timm") or pytest.skip("needs timm")
        with mock.patch.dict(sys.modules, timm=importlib.util.module_from_spec(spec)):
            return importlib.import_module("timm.scheduler")
    return sys.modules["timm.scheduler"]


def scaling_on_lazy():
    """The lazy device gives float64 gradients to a product of two scalars, also in a bare loop."""

    def share(value, part, whole, real=Trainer.fit.__globals__["_share"]):
        if not torch.is_tensor(value):
            return real(value, part, whole)
        return real(value.expand(2), part, whole).mean()

    return mock.patch.dict(Trainer.fit.__globals__, _share=share)
