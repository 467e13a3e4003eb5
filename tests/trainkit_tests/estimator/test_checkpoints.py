"""Resuming, with an exception in place of the kill so that every step can be tried."""

import numpy as np
import pytest
import torch

from trainkit_estimator import Callback

from .loops import new_process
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


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_finished_run_continues_when_it_is_given_more_epochs(kind, path, caplog):
    data = [{"target": np.sin(np.arange(30.0) * k)} for k in range(1, 7)]
    straight, longer = quiet(epochs=4), quiet(epochs=4, checkpoint_path=path)
    histories = [{"target": entry["target"][:-2]} for entry in data]
    ForecastEstimator(quiet(checkpoint_path=path)).train(kind(histories), data)
    nets = [ForecastEstimator(t).train_model(kind(histories), data)[1] for t in (straight, longer)]
    assert same_weights(*nets)
    assert straight.history == longer.history
    assert caplog.messages == [f"Resuming from {path}: epoch 2, step 10"]


def test_a_stopped_run_stays_stopped_until_it_is_given_more_epochs(path):
    lengths = []
    for epochs, callbacks in (3, [Hooks(lambda state: True)]), (3, []), (4, []):
        new_process()
        trainer = quiet(epochs=epochs, callbacks=callbacks, checkpoint_path=path)
        trainer(new_net(), None, batches())
        lengths.append(len(trainer.history))
    assert lengths == [1, 1, 4]


def test_the_logger_the_callbacks_and_the_bar_continue_from_where_they_were(path):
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
    assert bar.events == ["pause", "resume"] * 3 + ["close"]  # Two saves, and the hooks.


def spoil_gradient(state):
    if state.step == 2:
        next(state.net.parameters()).register_hook(lambda gradient: gradient * torch.nan)


def test_weights_that_turn_nan_are_not_saved(path):
    trainer = quiet(checkpoint_path=path, checkpoint_every=1, callbacks=[Hooks(spoil_gradient)])
    with pytest.raises(FloatingPointError, match="after step 3"):
        trainer(new_net(), None, batches())
    assert torch.load(path, weights_only=True)["step"] == 2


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
        (rewrite(lambda content: content.update(version=6)), "format version 6"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_and_not_changed(path, spoil, message):
    quiet(checkpoint_path=path)(new_net(), None, batches())
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        quiet(epochs=3, checkpoint_path=path)(new_net(), None, batches())
    assert path.read_bytes() == before


def test_a_stream_that_has_become_shorter_than_its_used_part_stops_no_requeued_job(path):
    trainer = quiet(checkpoint_path=path, checkpoint_every=1, callbacks=[interrupt_at(5)])
    with pytest.raises(KeyboardInterrupt):
        trainer(new_net(), None, Stream(batches()))
    with pytest.raises(ValueError, match="4 batches into a pass, but the loader has 3"):
        trainer(new_net(), None, Stream(batches()[:3]))
    new_process()
    trainer.callbacks = []
    with pytest.warns(RuntimeWarning, match="the loader has 3, so the bits will differ"):
        trainer(new_net(), None, Stream(batches()[:3]))
    assert len(trainer.history) == 2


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
        new_process()
        quiet(checkpoint_path=path)(net, None, [torch.ones(2, 3)])
    assert same_weights(*nets)
