"""The model helpers."""

import functools
import gc
import inspect
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import trainkit_estimator
from trainkit_estimator import (
    Callback,
    ModuleMode,
    get_module_forward_input_names,
    get_torchvision_model,
    is_overridden,
    restricted_classmethod,
)

from .. import load_by_path
from .models import RegressionEstimator, batches, new_net, quiet


def wrapped(function):
    return functools.wraps(function)(lambda *args: function(*args))


def own_hook(self, state):
    return True


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        wrapped,
        lambda function: wrapped(wrapped(wrapped(function))),
        functools.partial,
        lambda function: Mock(wraps=function),
        lambda function: functools.partial(Mock(wraps=wrapped(function))),
    ],
)
def test_wrappers_are_seen_through(wrap):
    for function, expected in (Callback.on_step_end, False), (own_hook, True):
        on_class = type("Child", (Callback,), {"on_step_end": wrap(function)})()
        on_instance = Callback()
        on_instance.on_step_end = wrap(function.__get__(on_instance))
        assert is_overridden("on_step_end", on_class) is expected
        assert is_overridden("on_step_end", on_instance) is expected


def test_properties_and_callable_objects_are_compared_without_being_run():
    class Parent:
        size = property(lambda self: 1 / 0)
        hook = nn.Sequential()

    class Child(Parent):
        size = property(lambda self: 1 / 0)
        hook = nn.Sequential()

    for name in "size", "hook":
        assert is_overridden(name, Child(), Parent)
        assert not is_overridden(name, Parent(), Parent)


def test_the_parent_is_inferred_for_our_base_classes():
    assert is_overridden("create_predictor", RegressionEstimator())
    assert not is_overridden("train", RegressionEstimator())
    assert not is_overridden("absent", RegressionEstimator())
    assert not is_overridden("train", None)
    assert is_overridden("__call__", quiet(), nn.Module)  # A parent that is given comes first.
    with pytest.raises(ValueError, match="pass it as parent"):
        is_overridden("forward", new_net())
    with pytest.raises(ValueError, match="Module has no 'layers'"):
        is_overridden("layers", new_net(), nn.Module)


def test_an_instance_of_another_copy_names_both_modules():
    vendored = load_by_path(trainkit_estimator.__file__, "vendored")
    for parent in None, Callback:
        with pytest.raises(TypeError, match="vendored, another copy of trainkit_estimator"):
            is_overridden("on_step_end", vendored.Callback(), parent)

    # Everything else takes the other copy's objects as they are.
    class Mixed(RegressionEstimator):
        def create_transformation(self):
            return vendored.Identity() + vendored.Standardize("x")

    trained = Mixed(quiet(callbacks=[vendored.Callback()])).train_model(batches([1]))
    assert trained.transformation.transformations[1].mean.shape == (3,)


def test_modes_are_restored_by_name_though_children_come_and_go():
    net = nn.ModuleDict({"frozen": nn.Dropout().eval(), "live": nn.Dropout(), "gone": nn.ReLU()})
    modes = ModuleMode()
    modes.capture(net)
    del net["gone"]
    net["new"] = nn.Dropout()
    net.eval()["frozen"].train()
    modes.restore(net)
    flags = {name: module.training for name, module in net.named_modules()}
    assert flags == {"": True, "frozen": False, "live": True, "new": False}


class Loadable(nn.Module):
    @restricted_classmethod
    def load(cls, path):  # noqa: N805
        """Return a new one."""
        return cls, path

    def forward(self, x):
        return x + 1


def test_a_restricted_classmethod_refuses_only_a_call_on_an_instance():
    child = type("Child", (Loadable,), {})
    assert child.load("a") == (child, "a")
    assert dict(inspect.getmembers(Loadable()))["load"].__doc__ == "Return a new one."
    with pytest.raises(TypeError, match=r"Loadable\.load cannot be called on an instance"):
        Loadable().load("a")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_module_with_a_restricted_classmethod_can_be_scripted():
    scripted = torch.jit.script(Loadable())
    assert scripted(torch.ones(1)).item() == 2
    assert get_module_forward_input_names(scripted) == ["x"]


@pytest.mark.filterwarnings("ignore")  # Whatever importing torch's compiler warns of.
def test_input_names_are_found_through_wrappers(tmp_path):
    class Net(nn.Linear):
        def forward(self, a, b=None, *rest, c, **more):
            return a

    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(Net(1, 1))
        for net in Net(1, 1), parallel, torch.compile(parallel, backend="eager"):
            assert get_module_forward_input_names(net) == ["a", "b", "c"]
        del net, parallel
    finally:
        gc.collect()  # Frees the DDP wrapper: one that outlives the group can hang.
        torch.distributed.destroy_process_group()


def test_a_missing_torchvision_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ModuleNotFoundError, match="torchvision is not installed"):
        get_torchvision_model("resnet18")


def test_a_broken_torchvision_is_named(monkeypatch, tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('no such operator')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvision", raising=False)
    with pytest.raises(ImportError, match=r"installed but broken \(no such operator\)"):
        get_torchvision_model("resnet18")


@pytest.mark.filterwarnings("ignore:Failed to load image Python extension")
def test_the_real_torchvision_builds_a_model():
    pytest.importorskip("torchvision")
    assert get_torchvision_model("resnet18", num_classes=3).fc.out_features == 3
