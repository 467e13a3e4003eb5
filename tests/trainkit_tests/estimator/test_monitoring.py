"""Which weights are kept, when the scheduler steps, and which optimizers will do."""

import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR

from .models import Hooks, batches, new_net, plain_sgd, quiet, same_weights

SCORES = [1, 5, 4, 0, 3]


def run(*callbacks, validates=True, **settings):
    """The weight counts the epochs. The loss is best in the last, and the score in the second."""

    def compute_loss(net, batch):
        score = SCORES[round(net.weight.item()) - 1]
        return {"loss": -net.weight.sum(), "score": score}

    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    settings = {"epochs": 5, "optimizer": lambda p: torch.optim.SGD(p, 1), **settings}
    trainer = quiet(compute_loss=compute_loss, callbacks=callbacks, **settings)
    trainer.fit(net, [0], [0] if validates else None)
    return net.weight.item(), len(trainer.history)


def adding(name, values):
    return Hooks(epoch=lambda state: state.history[-1].update({name: values[state.epoch - 1]}))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (5, 5)),
        ({"monitor": "validation_score", "maximize": False}, (4, 5)),
        ({"monitor": "validation_score", "maximize": True}, (2, 5)),
        ({"monitor": "validation_score", "maximize": True, "patience": 2}, (2, 4)),
        ({"monitor": "train_score", "maximize": True, "patience": 2, "validates": False}, (3, 5)),
        ({"monitor": None, "maximize": True}, (5, 5)),
    ],
)
def test_the_monitored_key_picks_the_weights_and_counts_for_patience(settings, expected):
    assert run(**settings) == expected


@pytest.mark.parametrize("name", ["f1", "validation_loss"])
@pytest.mark.parametrize(("patience", "epochs"), [(None, 5), (2, 4)])
def test_a_callback_may_add_it_and_nan_is_never_best(name, patience, epochs):
    callback = adding(name, [math.nan, torch.tensor(1), math.nan, 2, 3])
    assert run(callback, monitor=name, maximize=False, patience=patience, validates=False) == (
        2,
        epochs,
    )


@pytest.mark.parametrize(
    ("callbacks", "settings", "message"),
    [
        ([], {"monitor": "score"}, r"'score' is not in epoch 1 .*'validation_score'"),
        ([], {"monitor": "validation_score", "validates": False}, "needs validation data"),
        ([Hooks()], {"patience": 1, "validates": False}, "'validation_loss' is not in epoch 1"),
        ([], {"monitor": None, "patience": 1}, "patience=1 needs a monitor"),
        ([adding("f1", [[1, 2]])], {"monitor": "f1"}, r"one number, got \[1, 2\]"),
    ],
)
def test_a_key_that_cannot_be_monitored_is_an_error(callbacks, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(*callbacks, maximize=False, **settings)


def test_the_best_weights_resume(path):
    options = {"monitor": "validation_score", "maximize": True, "checkpoint_path": path}
    run(epochs=3, **options)
    assert run(**options) == (2, 5)


@pytest.mark.parametrize(
    ("settings", "difference", "expected"),
    [
        ({"monitor": "validation_score", "maximize": False}, "monitor='validation_loss'", (4, 5)),
        ({"monitor": None}, "monitor='validation_loss', not None", (5, 5)),
        ({"maximize": True}, "maximize=False, not True", (3, 5)),
        ({"validates": False}, "validation=True, not False", (5, 5)),
    ],
)
def test_what_would_lose_the_best_weights_needs_strict_false(settings, difference, expected, path):
    run(epochs=2, checkpoint_path=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"another run: it has {difference}.*strict=False"):
        run(checkpoint_path=path, **settings)
    assert path.read_bytes() == before
    assert run(checkpoint_path=path, strict=False, **settings) == expected


def rates(scheduler, *callbacks, **settings):
    seen = []
    note = Hooks(update=lambda state: seen.append(state.metrics["learning_rate"]))
    trainer = quiet(
        optimizer=plain_sgd, scheduler=scheduler, callbacks=[note, *callbacks], **settings
    )
    trainer.fit(new_net(), batches([4, 4]))
    return seen


def test_a_scheduler_can_step_by_epoch_and_resumes_only_so(path):
    def halving(optimizer):
        return StepLR(optimizer, 1, 0.5)

    options = {"scheduler_every": "epoch", "checkpoint_path": path}
    assert rates(halving, epochs=2, **options) == [0.5, 0.5, 0.25, 0.25]
    assert rates(halving, epochs=3, **options) == [0.125, 0.125]
    with pytest.raises(ValueError, match="it has scheduler_every='epoch', not 'update'"):
        rates(halving, epochs=4, scheduler_every="update", checkpoint_path=path)


def test_a_plateau_scheduler_follows_the_monitored_key_if_their_directions_agree():
    class Plateau(ReduceLROnPlateau):
        def step(self, value):
            given.append(value)

    given, options = [], {"monitor": "f1", "maximize": True}
    for mode in "max", "min":
        rates(lambda o, mode=mode: Plateau(o, mode), adding("f1", [-1, -2]), **options)
    assert given[:2] == [-1, -2]
    assert [loss > 0 for loss in given[2:]] == [True, True]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 scaling on the CPU")
@pytest.mark.parametrize("optimizer", [None, plain_sgd], ids=["fused", "plain"])
def test_an_update_that_float16_skips_steps_no_scheduler_and_calls_no_hook(optimizer):
    seen, schedulers = [], []
    quiet(
        epochs=1,
        optimizer=optimizer,
        scheduler=lambda o: schedulers.append(ExponentialLR(o, 0.5)) or schedulers[0],
        scheduler_every="update",
        autocast_dtype=torch.float16,
        callbacks=[Hooks(update=lambda state: seen.append(state.step))],
    )(nn.Linear(1, 1), None, [torch.ones(1, 1)] * 3)  # The first scale is too large for float16.
    assert (seen, schedulers[0].last_epoch) == ([2, 3], 2)


def test_weight_decay_is_adams():
    ours, theirs = new_net(), new_net()
    fused = torch.__version__ >= "2.4" or None
    quiet(weight_decay=0.5).fit(ours, batches())
    quiet(optimizer=lambda p: torch.optim.Adam(p, weight_decay=0.5, fused=fused)).fit(
        theirs, batches()
    )
    assert same_weights(ours, theirs)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.LBFGS, lambda p: [plain_sgd(p[:1]), plain_sgd(p[1:])]]
)
def test_several_optimizers_or_lbfgs_are_sent_to_a_loop_of_ones_own(optimizer):
    with pytest.raises(TypeError, match=r"got a (LBFGS|list).* loop of your own with Checkpoint"):
        quiet(optimizer=optimizer).fit(new_net(), batches())
