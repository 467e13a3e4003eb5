"""A program that would train wrongly is refused. Beside each, the nearest right one passes."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from .models import Hooks, batches, new_net, plain_sgd, quiet, same_weights, timm_schedulers


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers = new_net().layers
        self.forward = forward.__get__(self)


def assert_refused(net, match, **settings):
    before = [weight.tolist() for weight in net.parameters()]
    with pytest.raises((TypeError, ValueError), match=match):
        quiet(**settings).fit(net, batches())
    assert [weight.tolist() for weight in net.parameters()] == before


def assert_trains(net, **settings):
    trainer = quiet(**settings)
    trainer.fit(net, batches())
    assert trainer.history[1]["train_loss"] < trainer.history[0]["train_loss"]


PREDICTIONS = {
    "logits, loss": lambda net, x, y: (guess := net.layers(x), functional.mse_loss(guess, y)),
    "labels left out": lambda net, x: net.layers(x),
    "rescaled": lambda net, x, y: 2 * net.layers(x).sigmoid().squeeze(1) + 1,
}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_under_fit_forward_must_return_one_number(name):
    assert_refused(net := Custom(PREDICTIONS[name]), "as one number.* a compute_loss")
    with pytest.raises(TypeError, match="as one number"):
        quiet().evaluate(net, batches())


def test_with_input_names_the_loss_may_be_unreduced():
    quiet()(ours := Custom(lambda net, x, y: (net.layers(x) - y) ** 2), ["x", "y"], batches())
    quiet().fit(theirs := new_net(), batches())
    assert same_weights(ours, theirs)


def test_a_forecast_in_eval_mode_is_no_validation_loss():
    def forward(net, x, y):
        return functional.mse_loss(net.layers(x), y) if net.training else net.layers(x)

    with pytest.raises(TypeError, match="as one number, also in eval mode"):
        quiet().fit(Custom(forward), batches(), batches())


def test_kwargs_get_every_field_unless_the_user_has_chosen():
    def forward(net, x, **others):
        seen.append(list(others))
        return net.layers(x).mean()

    seen, data = [], [{**batches()[0], "mask": torch.ones(4), "id": torch.arange(4)}]
    quiet(epochs=1).fit(Custom(forward), data)
    quiet(epochs=1)(Custom(forward), ["x", "mask"], data)
    assert seen == [["y", "mask", "id"], ["mask"]]


@pytest.mark.parametrize("layer", [{"dropout": 0.1}, {"norm": True}, {}])
def test_a_network_in_eval_mode(layer):
    assert_refused(new_net(**layer).eval(), "The network is trained in eval mode.* net.train()")


def with_backbone(**layers):
    net = new_net(**layers)
    net.layers = nn.Sequential(net.layers[:4], net.layers[4])
    return net, net.layers[0]


def test_a_pretrained_part_in_eval_mode_under_a_new_head():
    net, backbone = with_backbone(dropout=0.1)
    backbone.eval().config = {}
    assert_refused(net, "layers.0 is trained in eval mode")


@pytest.mark.parametrize(
    "case", ["frozen", "not optimized", "norm", "backbone's norm", "dropout", "probe"]
)
def test_eval_mode_on_purpose_passes(case):
    net, backbone = with_backbone(dropout=0.1, norm=True)
    layers = {"norm": backbone[1], "dropout": backbone[3], "probe": net}
    layers.get(case, backbone).eval()
    backbone.requires_grad_(case not in ("frozen", "probe"))
    chosen = slice(-2, None) if case == "not optimized" else slice(None)
    quiet(optimizer=lambda parameters: torch.optim.Adam(parameters[chosen])).fit(net, batches())
    assert not torch.equal(net.layers[1].weight.cpu(), new_net().layers[4].weight)


def test_a_monitored_key_that_is_no_loss_needs_maximize():
    with pytest.raises(ValueError, match=r"maximize must be True or False.*'validation_accuracy'"):
        quiet(monitor="validation_accuracy")
    assert_trains(new_net(), monitor="train_loss")


def after_warm_up(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 30)]
    return lr_scheduler.SequentialLR(optimizer, parts, [50])


@pytest.mark.parametrize(
    "scheduler",
    [
        functools.partial(lr_scheduler.StepLR, step_size=30),
        functools.partial(lr_scheduler.MultiStepLR, milestones=[30]),
        functools.partial(lr_scheduler.ExponentialLR, gamma=0.9),
        functools.partial(lr_scheduler.CosineAnnealingLR, T_max=2),
        functools.partial(lr_scheduler.CosineAnnealingLR, T_max=1000),
        functools.partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=10),
        functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.95**epoch),
        lr_scheduler.PolynomialLR,
        after_warm_up,
    ],
)
def test_a_scheduler_that_may_count_epochs_needs_scheduler_every(scheduler):
    assert_refused(new_net(), "scheduler_every='epoch' or 'update'", scheduler=scheduler)
    assert_trains(new_net(), scheduler=scheduler, scheduler_every="epoch")


@pytest.mark.parametrize(
    "scheduler",
    [
        functools.partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=11),
        functools.partial(lr_scheduler.CyclicLR, base_lr=1e-3, max_lr=0.1, cycle_momentum=False),
    ],
)
def test_a_cycle_steps_by_update(scheduler):
    rates = []
    note = Hooks(update=lambda state: rates.append(state.metrics["learning_rate"]))
    assert_trains(new_net(), scheduler=scheduler, callbacks=[note])
    assert len(set(rates)) == 10


def test_a_scheduler_whose_step_needs_an_argument():
    timm = timm_schedulers()
    assert_refused(
        new_net(), "step needs an argument", scheduler=lambda o: timm.CosineLRScheduler(o, 9)
    )


@pytest.mark.parametrize("setting", ["learning_rate", "weight_decay"])
def test_a_setting_that_the_users_optimizer_ignores(setting):
    assert_refused(
        new_net(), f"{setting}=1e-05 is unused", optimizer=torch.optim.AdamW, **{setting: 1e-5}
    )


def test_the_same_learning_rate_in_both_places_passes():
    trainer = quiet(learning_rate=0.5, optimizer=plain_sgd)
    trainer.fit(new_net(), batches([4]))
    assert len(trainer.history) == 2


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_validation_that_raises_loses_no_step(error, path):
    class Failing(list):
        def __iter__(self):
            if len(steps) == 10:
                raise error
            return super().__iter__()

    def run(validation, **options):
        hooks = [Hooks(lambda state: steps.append(state.step))]
        trainer = quiet(epochs=3, callbacks=hooks, **options)
        trainer.fit(new_net(dropout=0.3), batches(), validation)
        return trainer.history

    steps = []
    with pytest.raises(error):
        run(Failing(batches(seed=1)), checkpoint_path=path)
    resumed = run(batches(seed=1), checkpoint_path=path)
    assert steps == list(range(1, 16))
    assert resumed == run(batches(seed=1))
