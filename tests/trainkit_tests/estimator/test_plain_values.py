"""Dicts, lists, tensors, arrays and generators are parts, and come back as they were."""

import collections
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from trainkit_estimator import Checkpoint

from .models import new_net, same_weights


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
def test_a_generator_continues(new, draw, path):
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
        ({"w": torch.zeros(3)}, r"part\['w'\] is .*\[2\].* in the checkpoint, and .*\[3\]"),
        ({"v": torch.zeros(2)}, r"part\['v'\] is NoneType in the checkpoint"),
        ([], "part is dict in the checkpoint, and list here"),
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
        (lambda: nn.Linear, "is a type, which cannot"),
        (
            lambda: {"nets": [new_net()]},
            "holds an object with a state_dict: make that a part of its own",
        ),
        (lambda: list(new_net().parameters()), "lists parameters.*name each in a dict"),
        (lambda: sgd().state_dict(), "would go stale: pass the object itself"),
        (lambda: {"a": torch.optim.lr_scheduler.StepLR(sgd(), 1).state_dict()}, "would go stale"),
        (lambda: nn.Sequential(FullyShardedDataParallel()), "saved wrongly: use fully_shard"),
    ],
)
def test_what_would_not_come_back_is_refused_with_the_fix(part, message, path):
    with pytest.raises(TypeError, match=f"part.*{message}"):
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


@pytest.mark.parametrize("is_like_cuda", [False, True])
def test_an_accelerators_generator_is_seeded_and_put_back(is_like_cuda, lazy, path, monkeypatch):
    def draws(path, stop=None):
        parts = {"mean": torch.ones(1, device=lazy), "draws": (drawn := [])}
        checkpoint = Checkpoint(path, parts, seed=0, every=1)
        for _ in checkpoint.epochs(2):
            for _ in checkpoint.batches(range(3)):
                if checkpoint.step == stop:
                    return None
                drawn.append(torch.rand((), generator=rng).item())
        return drawn

    rng = torch.Generator()
    backend = types.SimpleNamespace(
        get_rng_state=rng.get_state, set_rng_state=rng.set_state, manual_seed=rng.manual_seed
    )
    if is_like_cuda:
        backend = types.SimpleNamespace(init=bool, default_generators=[rng])
    monkeypatch.setitem(Checkpoint.__init__.__globals__, "_ACCELERATORS", ("lazy",))
    monkeypatch.setitem(sys.modules, "torch.lazy", backend)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda self: id(self))  # A lazy one has none.
    whole = draws(None)
    before = rng.manual_seed(5).get_state()
    for stop in 2, 4, 6:
        draws(path, stop)
    assert (draws(path), len(set(whole))) == (whole, 6)
    assert torch.equal(rng.get_state(), before)


def test_what_the_run_replaced_is_replaced_and_not_filled(path):
    def run(is_first):
        net = new_net()
        best = {"weights": net.state_dict(), "sum": torch.tensor(0)}
        checkpoint = Checkpoint(path, {"net": net, "best": best})
        if is_first:
            best["weights"] = {name: weight + 1 for name, weight in net.state_dict().items()}
            best["sum"] = best["sum"] + 0.5
        checkpoint.save()
        return net, best

    for is_first in True, False, False:
        net, best = run(is_first)
        assert same_weights(net, new_net())
        assert torch.equal(best["weights"]["layers.0.bias"], net.layers[0].bias + 1)
        assert best["sum"].item() == 0.5


def test_an_array_is_filled_in_place(path):
    Checkpoint(path, {"returns": np.arange(3.0), "buffer": {"seen": np.ones(2, bool)}}).save()
    returns, seen = np.zeros(3), np.zeros(2, bool)
    Checkpoint(path, {"returns": returns, "buffer": {"seen": seen}})
    assert (returns.tolist(), seen.tolist()) == ([0, 1, 2], [True, True])


def test_bytes_sets_and_large_integers_come_back(path):
    saved = {"a": bytes(range(256)), "b": {1, (2, "c")}, "c": frozenset([b"x"]), "d": -(2**1999)}
    saved |= {"e": bytearray(b"y"), "f": torch.bfloat16, "g": torch.Size([2])}
    Checkpoint(path, {"notes": saved}).save()
    Checkpoint(path, {"notes": (notes := {})})
    assert notes == saved
    assert list(map(type, notes.values())) == list(map(type, saved.values()))


def test_a_slice_is_stored_without_the_rest_of_its_tensor(path):
    data = torch.arange(10.0**6)
    Checkpoint(path, {"fixed": data[:8]}).save()
    Checkpoint(path, {"fixed": (fixed := torch.zeros(8))})
    assert (fixed.tolist(), path.stat().st_size < 10**4) == (list(range(8)), True)


def nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


def holding_itself():
    value = {}
    value["a"] = value["b"] = [value, value]
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (holding_itself, "holds itself"),
        (lambda: nested(5000, 1), "nests over 100 deep"),
        (lambda: 2**5000, "an integer of over 2000 bits"),
        (lambda: {b"key": 1}, "the keys of"),
        (lambda: np.ma.masked_all(2), "a MaskedArray"),
    ],
)
def test_what_could_not_be_read_again_is_refused_by_name_before_the_first_step(
    value, message, path
):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        next(Checkpoint(path, {"notes": {"odd": value()}}).steps(1))
    assert "['notes']['odd']" in str(caught.value)
    assert list(path.parent.iterdir()) == []


def test_a_list_that_is_in_many_places_is_stored_once(path):
    Checkpoint(path, {"notes": {"tree": nested(60, 2)}}).save()
    Checkpoint(path, {"notes": (notes := {})})
    assert notes["tree"][0] is notes["tree"][1]


def test_the_gpus_generator_is_seeded_when_all_parameters_are_offloaded(path, monkeypatch):
    rng = torch.Generator()
    stand_ins = {"is_initialized": lambda: True, "current_device": int, "init": bool}
    for name, value in {**stand_ins, "default_generators": [rng]}.items():
        monkeypatch.setattr(torch.cuda, name, value)

    def draws(path, n):
        steps = Checkpoint(path, {"net": new_net()}, seed=0).steps(n)
        return [torch.rand((), generator=rng).item() for _ in steps]

    assert draws(path, 2) + draws(path, 4) == draws(None, 4)
    assert len(set(draws(None, 4))) == 4
