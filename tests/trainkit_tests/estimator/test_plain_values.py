"""Dicts, lists, tensors and generators are parts, and are restored in place."""

import collections
import random

import numpy as np
import pytest
import torch
from torch import nn

from trainkit_estimator import Checkpoint

from .models import new_net


def test_containers_and_tensors_are_filled_and_the_rest_is_replaced(path):
    saved = {"best": 0.9, "mean": torch.ones(2), "inner": {"mean": torch.ones(1), "tag": "a"}}
    Checkpoint(path, {"notes": saved, "losses": [3.0, 2.0], "ema": torch.ones(3)}).save()
    mean, inner, losses, ema = torch.zeros(2), torch.zeros(1), [9.0], torch.zeros(3)
    notes = {"best": None, "mean": mean, "inner": {"mean": inner}, "gone": 1}
    Checkpoint(path, {"notes": notes, "losses": losses, "ema": ema, "scaler": None})
    assert repr(notes) == repr(saved)
    assert (mean.tolist(), inner.tolist(), losses, ema.tolist()) == ([1, 1], [1], [3, 2], [1] * 3)


def test_a_counter_and_a_defaultdict_keep_their_ways(path):
    Checkpoint(path, {"a": collections.Counter(x=2), "b": {"x": [1]}}).save()
    parts = {"a": collections.Counter(x=5), "b": collections.defaultdict(list)}
    Checkpoint(path, parts)
    assert (parts["a"]["x"], parts["b"]["x"], parts["b"]["new"]) == (2, [1], [])


@pytest.mark.parametrize(
    ("new", "draw"),
    [
        (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
        (random.Random, random.Random.random),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.rand),
    ],
)
def test_a_generator_goes_on(new, draw, path):
    draw(first := new())
    Checkpoint(path, {"rng": first}).save()
    Checkpoint(path, {"rng": (second := new())})
    assert draw(second) == draw(first)


def test_only_the_trained_parameters_need_be_saved(path):
    def run(path, steps):
        net = new_net(width=2**12)
        net.layers[0].requires_grad_(False)
        trained = {name: p for name, p in net.named_parameters() if p.requires_grad}
        optimizer = torch.optim.SGD(trained.values(), 1e-4, momentum=0.9)
        for _ in Checkpoint(path, {"trained": trained, "optimizer": optimizer}, seed=0).steps(
            steps
        ):
            optimizer.zero_grad()
            net(torch.randn(4, 3), 1).mean().backward()
            optimizer.step()
        return net.layers[-1].weight.tolist()

    run(path, 2)
    assert run(path, 4) == run(None, 4)
    head = 2**12 * 4  # With its momentum, and the RNGs. The frozen layer has four times as much.
    assert path.stat().st_size < 6 * head


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"w": torch.zeros(3)}, r"another part\['w'\]: it has .*\[2\].*this run has .*\[3\]"),
        ({"v": torch.zeros(2)}, r"another part\['v'\]: it has NoneType"),
        ([], "another part: it has dict, and this run has list"),
    ],
)
def test_a_tensor_must_match_by_key_and_shape(part, message, path):
    Checkpoint(path, {"part": {"w": torch.ones(2)}}).save()
    with pytest.raises(ValueError, match=message):
        Checkpoint(path, {"part": part})


def sgd():
    return torch.optim.SGD(new_net().parameters(), 1)


class FullyShardedDataParallel(nn.Module):
    """The real one needs an accelerator."""


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda: 0.5, "is a float, which cannot be restored in place: put a plain value in a dict"),
        (lambda: np.zeros(2), "is a ndarray, which cannot"),
        (lambda: nn.Linear, "is a type, which cannot"),
        (lambda: {"nets": [new_net()]}, "holds a Regression: make that a part of its own"),
        (lambda: list(new_net().parameters()), "lists parameters.*name each in a dict"),
        (lambda: sgd().state_dict(), "would go stale: pass the object itself"),
        (lambda: {"a": torch.optim.lr_scheduler.StepLR(sgd(), 1).state_dict()}, "would go stale"),
        (lambda: nn.Sequential(FullyShardedDataParallel()), "saved wrongly: use fully_shard"),
    ],
)
def test_what_would_not_come_back_is_refused_with_the_fix(part, message, path):
    with pytest.raises(TypeError, match=rf"parts\['part'\] .*{message}"):
        Checkpoint(path, {"part": part()})


def test_a_tensor_comes_back_on_the_device_that_it_is_on(lazy, path):
    class Holder:
        def __init__(self, value):
            self.mean = torch.full((2,), value, device=lazy)

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    Checkpoint(path, {"holder": Holder(1.0), "list": [Holder(1.0).mean]}).save()
    Checkpoint(path, {"holder": (holder := Holder(0.0)), "list": (held := [holder.mean])})
    assert [(t.device, t.cpu().tolist()) for t in (holder.mean, *held)] == [(lazy, [1, 1])] * 2


def test_the_rng_of_any_parts_device_is_saved(lazy, path, monkeypatch):
    rng = torch.Generator()
    stand_in = {"get_rng_state": lambda device: rng.get_state(), "manual_seed": rng.manual_seed}
    monkeypatch.setitem(Checkpoint.__init__.__globals__, "_ACCELERATORS", ("lazy",))
    monkeypatch.setattr(torch, "lazy", type("Backend", (), stand_in), raising=False)
    monkeypatch.setattr(
        torch.Tensor, "data_ptr", lambda self: id(self)
    )  # A lazy tensor has no address.
    Checkpoint(path, {"notes": {"mean": torch.ones(1, device=lazy)}}).save()
    assert "lazy" in torch.load(path, weights_only=True)["ranks"][0]["batches"]["rng"]
