"""Resuming, with an exception in place of the kill so that every step can be tried."""

import random
import shutil
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainkit_estimator import Callback, Identity, TrainDataLoader

from .models import (
    Bar,
    ForecastEstimator,
    Hooks,
    RegressionEstimator,
    Stream,
    batches,
    full_disk,
    interrupt_at,
    new_net,
    quiet,
    same_weights,
    table,
)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def torch_loader(**options):
    return DataLoader(TensorDataset(*batches([20])[0].values()), 4, shuffle=True, **options)


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_finished_run_goes_on_when_it_is_given_more_epochs(kind, path, caplog):
    data = [{"target": np.sin(np.arange(30.0) * k)} for k in range(1, 7)]
    straight, longer = quiet(epochs=4), quiet(epochs=4, checkpoint_path=path)
    ForecastEstimator(quiet(checkpoint_path=path)).train(kind(data), data)
    nets = [ForecastEstimator(t).train_model(kind(data), data)[1] for t in (straight, longer)]
    assert same_weights(*nets)
    assert straight.history == longer.history
    assert caplog.messages == [f"Resuming from {path}: epoch 2, step 10"]


def test_a_stopped_run_stays_stopped_until_it_is_given_more_epochs(path):
    lengths = []
    for epochs, callbacks in (3, [Hooks(lambda state: True)]), (3, []), (4, []):
        trainer = quiet(epochs=epochs, callbacks=callbacks, checkpoint_path=path)
        trainer(new_net(), None, batches())
        lengths.append(len(trainer.history))
    assert lengths == [1, 1, 4]


def test_the_logger_the_callbacks_and_the_bar_go_on_from_where_they_were(path):
    class Counter(Callback):
        count = 0

        def update(self, n, **values):
            self.count += 1

        def on_epoch_end(self, state):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    for epochs in 2, 3:
        logger, callback, bar = Counter(), Counter(), Bar()
        options = {"logger": logger, "callbacks": [callback], "progress": bar}
        quiet(epochs=epochs, checkpoint_path=path, checkpoint_every=4, **options)(
            new_net(), None, batches()
        )
    assert (logger.count, callback.count, bar.n, bar.total) == (15, 3, 15, 15)
    assert bar.events == ["pause", "resume"] * 2 + ["close"]  # After step 12, and at the end.


def spoil_gradient(state):
    if state.step == 2:
        next(state.net.parameters()).register_hook(lambda gradient: gradient * torch.nan)


def test_weights_that_turn_nan_are_not_saved(path):
    trainer = quiet(checkpoint_path=path, checkpoint_every=1, callbacks=[Hooks(spoil_gradient)])
    with pytest.raises(FloatingPointError, match="after step 3"):
        trainer(new_net(), None, batches())
    assert torch.load(path, weights_only=True)["shared"]["position"]["step"] == 2


def rewrite(change):
    def spoil(path):
        content = torch.load(path, weights_only=True)
        change(content)
        torch.save(content, path)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "truncated"),
        (lambda path: RegressionEstimator().train(table()).save(path), "not a saved checkpoint"),
        (rewrite(lambda content: content.update(version=4)), "format version 4"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_and_left_alone(path, spoil, message):
    quiet(checkpoint_path=path)(new_net(), None, batches())
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        quiet(epochs=3, checkpoint_path=path)(new_net(), None, batches())
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("net", "settings", "message"),
    [
        ({"width": 9}, {}, r"another network: it has \{'layers.0.weight': \[8, 3\]"),
        ({"norm": True}, {}, r"another network: it has \{'layers.1.weight': None"),
        ({}, {"optimizer": torch.optim.RMSprop}, "another optimizer: it has Adam"),
        ({}, {"scheduler": halving}, "another scheduler: it has None"),
    ],
)
def test_another_runs_checkpoint_changes_no_weight(path, net, settings, message):
    quiet(checkpoint_path=path)(new_net(), None, batches())
    other = new_net(**net)
    with pytest.raises(ValueError, match=message):
        quiet(checkpoint_path=path, **settings)(other, None, batches())
    assert same_weights(other, new_net(**net))


@pytest.mark.parametrize(
    ("settings", "sizes", "message"),
    [
        ({"seed": 1}, (4, 5), "another seed: it has 0, and this run has 1"),
        ({}, (2, 5), "another batch size: it has 4, and this run has 2"),
        ({}, (4, 6), "another epoch length: it has 5, and this run has 6"),
    ],
)
def test_a_run_that_draws_other_batches_resumes_with_a_warning(path, settings, sizes, message):
    def loader(batch_size, length):
        return TrainDataLoader(table(), Identity(), batch_size, None, length)

    quiet(checkpoint_path=path)(new_net(), None, loader(4, 5))
    trainer = quiet(epochs=3, checkpoint_path=path, **settings)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        trainer(new_net(), None, loader(*sizes))
    assert (caught.pop(RuntimeWarning).filename, len(trainer.history)) == (__file__, 3)


def test_an_epoch_that_has_become_shorter_than_its_used_part_is_an_error(path):
    trainer = quiet(checkpoint_path=path, checkpoint_every=1, callbacks=[interrupt_at(5)])
    with pytest.raises(KeyboardInterrupt):
        trainer(new_net(), None, Stream(batches()))
    with pytest.raises(ValueError, match="4 batches into an epoch, but train_iter has fewer"):
        trainer(new_net(), None, Stream(batches()[:3]))


def test_a_new_learning_rate_takes_effect_and_an_unchanged_one_keeps_a_callbacks_change(path):
    def halve(state):
        state.optimizer.param_groups[0]["lr"] /= 2
        rates.append(state.optimizer.param_groups[0]["lr"])

    rates, options = [], {"callbacks": [Hooks(epoch=halve)], "checkpoint_path": path}
    for epochs, rate in (1, 0.8), (2, 0.8), (3, 0.01), (4, 0.01):
        quiet(epochs=epochs, learning_rate=rate, **options)(new_net(), None, batches())
    assert rates == [0.4, 0.2, 0.005, 0.0025]


def test_a_full_disk_leaves_the_last_checkpoint_whole(path):
    quiet(checkpoint_path=path)(new_net(), None, batches())
    before = path.read_bytes()
    with full_disk(len(before) // 2), pytest.raises(OSError, match="Could not write"):
        quiet(epochs=3, checkpoint_path=path)(new_net(), None, batches())
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("ignore:Lazy")
def test_a_lazy_network_resumes(path):
    nets = [torch.nn.LazyLinear(1) for _ in range(2)]
    for net in nets:
        quiet(checkpoint_path=path)(net, None, [torch.ones(2, 3)])
    assert same_weights(*nets)


class Notes(Callback):
    """Notes the weight and a random number at each step."""

    def __init__(self):
        self.rows = np.empty((0, 2))

    def on_step_end(self, state):
        self.rows = np.vstack([self.rows, [state.net.weight.item(), random.random()]])

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def go_down_a_slope(*callbacks, **checkpoints):
    """Two epochs of 3 steps. The slope is 1 in training, and -1 in validation."""
    net, notes = torch.nn.Linear(1, 1, bias=False), Notes()
    torch.nn.init.zeros_(net.weight)
    trainer = quiet(
        optimizer=lambda parameters: torch.optim.SGD(parameters, 1, momentum=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
        callbacks=[notes, *callbacks],
        **checkpoints,
    )
    trainer(net, None, [torch.ones(1, 1)] * 3, [-torch.ones(1, 1)])
    return net.weight.item(), trainer.history, notes.rows.tolist()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_sample_of_each_version_still_resumes(version, path):
    shutil.copy(Path(__file__).with_name(f"checkpoint_v{version}.pt"), path)  # After step 4.
    seen = []
    best, history, notes = resumed = go_down_a_slope(Hooks(seen.append), checkpoint_path=path)
    assert [state.step for state in seen] == [5, 6]
    assert [weight for weight, _ in notes] == [-1, -2.5, -4.25, -6.125, -8.0625, -9.046875]
    assert (best, [epoch["validation_loss"] for epoch in history]) == (-4.25, [4.25, 9.046875])
    assert resumed == go_down_a_slope()


def test_an_accelerators_rng_is_seeded_saved_and_put_back(path, monkeypatch):
    class Net(torch.nn.Linear):
        def to(self, device):
            return self

        def forward(self):
            draws.append(torch.rand((), generator=rng).item())
            return self.weight.sum()

    rng, draws = torch.Generator(), []
    functions = {"get_rng_state": rng.get_state, "set_rng_state": rng.set_state}
    stand_in = types.SimpleNamespace(manual_seed=rng.manual_seed, **functions)
    monkeypatch.setattr(torch, "mps", stand_in, raising=False)
    options = {"device": "mps", "optimizer": lambda parameters: torch.optim.SGD(parameters, 1)}
    quiet(epochs=1, **options)(Net(1, 1), None, [()] * 3)

    before = rng.manual_seed(5).get_state()
    options.update(epochs=1, checkpoint_path=path, checkpoint_every=1)
    with pytest.raises(KeyboardInterrupt):
        quiet(callbacks=[interrupt_at(2)], **options)(Net(1, 1), None, [()] * 3)
    quiet(**options)(Net(1, 1), None, [()] * 3)
    first, second, third = draws[:3]
    assert draws[3:] == [first, second, second, third]
    assert torch.equal(rng.get_state(), before)


def test_a_loaders_generator_and_a_callbacks_state_may_come_and_go(path):
    class Other(list):
        generator = np.random.default_rng()

    loaders = [
        Other(batches()),
        torch_loader(generator=torch.Generator().manual_seed(3)),
        Other(batches()),
    ]
    for epochs, (loader, callback) in enumerate(zip(loaders, [Hooks(), Notes(), Hooks()]), 1):
        callback.on_step_end = lambda state: None
        trainer = quiet(epochs=epochs, callbacks=[callback], checkpoint_path=path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*another batch size")
            trainer(new_net(), None, loader)
    assert len(trainer.history) == 3
