"""A guess that looks wrong gets one warning. A right program gets none: any would fail its test."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from .models import batches, new_net, quiet


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers = new_net().layers
        self.forward = forward.__get__(self)


def one_warning(net, data, match, **settings):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        quiet(**settings).fit(net, data)
    (warning,) = [each for each in caught if each.category is RuntimeWarning]
    assert warning.filename == __file__


def with_loss(guess, y):
    return guess, functional.mse_loss(guess, y)


def log_density(guess, y):
    """An unreduced loss that is negative."""
    return (guess - 5) + (guess - y) ** 2 / 100


PREDICTIONS = {
    "logits, loss": lambda net, x, y: with_loss(net.layers(x), y),
    "labels ignored": lambda net, x, y: net.layers(x),
    "labels left out": lambda net, x: net.layers(x),
    "probabilities": lambda net, x, y: net.layers(x).sigmoid().squeeze(1),
    "sequences": lambda net, x, y: net.layers(x.expand(2, 4, 3).transpose(0, 1))[:, -1],
}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_prediction_in_the_place_of_the_loss(name):
    one_warning(Custom(PREDICTIONS[name]), batches(), "looks like a prediction")


def test_a_label_of_another_name_is_named_with_the_parameter():
    data = [{"x": batch["x"], "label": batch["y"]} for batch in batches()]
    one_warning(new_net(), data, r"takes \['x', 'y'\], and not the batch's \['label'\]")


def with_its_mean(loss):
    return loss, loss.mean()


LOSSES = {
    "unreduced": lambda net, x, y, mask=None: (net.layers(x) - y) ** 2,
    "negative": lambda net, x, y: (net.layers(x) - y).square().mean() - 100,
    "unreduced and negative": lambda net, x, y, mask=None: log_density(net.layers(x), y),
    "with its mean": lambda net, x, y: with_its_mean(log_density(net.layers(x), y)),
    "with its terms": lambda net, x, y: (log_density(guess := net.layers(x), y), guess.std()),
    "with the logits": lambda net, x, y: with_loss(net.layers(x), y)[::-1],
    "with no labels": lambda net, x: log_density(net.layers(x), x).sum(1),
    "weighted by a matrix": lambda net, x, y: (net.layers(x) - y).square() @ x.new_ones(1, 1),
    "takes kwargs": lambda net, x, y, **kwargs: (net.layers(x) - y) ** 2,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_with_an_unused_id_is_silent(name):
    data = [{**batch, "id": torch.arange(4), "name": list("abcd")} for batch in batches()]
    trainer = quiet(learning_rate=0.01)
    trainer.fit(Custom(LOSSES[name]), data)
    assert trainer.history[1]["train_loss"] < trainer.history[0]["train_loss"]


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = new_net()

    def forward(self, x, **kwargs):
        return self.inner(x, **kwargs).square()


def test_tensors_that_kwargs_would_have_taken_are_named_unless_the_user_has_chosen():
    data = [{"x": b["x"], "y": torch.ones(4, 1), "type_ids": torch.ones(4, 2)} for b in batches()]
    one_warning(Wrapper(), data, r"takes \*\*kwargs.* not \['y', 'type_ids'\]")
    quiet()(Wrapper(), ["x", "y"], data)
    quiet(compute_loss=lambda net, batch: net(batch["x"])).fit(Wrapper(), data)


def test_a_network_in_eval_mode():
    one_warning(new_net(dropout=0.1).eval(), batches(), "The network is trained in eval mode")


@pytest.mark.parametrize(
    "case", ["frozen", "not optimised", "norm", "backbone's norm", "dropout", "no matter", "probe"]
)
def test_eval_mode_on_purpose_is_silent(case):
    dropout = 0 if case in ("backbone's norm", "no matter") else 0.1
    net = new_net(dropout=dropout, norm=case != "no matter")
    backbone = net.layers[:4]
    net.layers = nn.Sequential(backbone, net.layers[4])
    {"norm": backbone[1], "dropout": backbone[3], "no matter": net, "probe": net}.get(
        case, backbone
    ).eval()
    backbone.requires_grad_(case not in ("frozen", "probe"))
    chosen = slice(-2, None) if case == "not optimised" else slice(None)
    quiet(optimizer=lambda parameters: torch.optim.Adam(parameters[chosen])).fit(net, batches())
    assert not torch.equal(net.layers[1].weight, new_net().layers[4].weight)


def test_a_loss_plus_a_number_as_a_script_adds_it_is_no_prediction():
    def forward(self, x, y):
        return torch.ops.aten.add.Scalar((self.layers(x) - y) ** 2, 1.0)

    trainer = quiet()
    trainer.fit(Custom(forward), batches())
    assert trainer.history[-1]["train_loss"] > 1
