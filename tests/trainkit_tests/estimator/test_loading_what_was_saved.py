"""What the unchanged script saved, it can load. A script that builds something else cannot."""

import importlib.util
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from trainkit_estimator import Checkpoint

from .restarts import Killed, resumed_and_whole, saved_step, update

# ---- Optimizers and schedulers -------------------------------------------------------------------


def test_a_group_that_is_added_before_the_batches_of_the_interrupted_epoch_is_added_once(path):
    def train(path, stop):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(1, 2).requires_grad_(False), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(net[1].parameters())
        checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer}, every=1)
        for epoch in checkpoint.epochs(3):
            if epoch == 2:
                optimizer.add_param_group({"params": net[0].requires_grad_().parameters()})
            for _ in checkpoint.batches(range(4)):
                if checkpoint.step == stop:
                    raise Killed
                update(optimizer, net(torch.ones(1)).square().sum())
        return net[0].weight.tolist()

    resumed, whole = resumed_and_whole(train, path, stop=7)
    assert resumed == whole


def test_a_script_that_builds_other_groups_is_refused(path):
    net = nn.Linear(1, 1)
    Checkpoint(path, {"net": net, "optimizer": torch.optim.SGD([net.weight], 0.1)}).save()
    optimizer = torch.optim.SGD([{"params": net.weight}, {"params": net.bias}], 0.1)
    with pytest.raises(ValueError, match="has other parameters"):
        Checkpoint(path, {"net": net, "optimizer": optimizer})


def from_timm(name):
    """Import one module of `timm.optim`. The whole package needs torchvision."""
    spec = importlib.util.find_spec("timm") or pytest.skip("needs timm")
    folder = Path(spec.origin).with_name("optim")
    if not (folder / f"{name}.py").exists():
        pytest.skip("needs a later timm")
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    package.__path__ = [str(folder)]
    return importlib.import_module(f"timm_optim.{name}")


TIMMS = {
    "Lookahead": lambda weights: from_timm("lookahead").Lookahead(torch.optim.AdamW(weights)),
    "Adafactor": lambda weights: from_timm("adafactor_bv").AdafactorBigVision(weights, 0.01),
}


@pytest.mark.parametrize("name", TIMMS)
def test_timms_optimizers_resume_and_are_not_taken_for_changed(name, path, caplog):
    def train(path, stop):
        torch.manual_seed(0)
        net = nn.Linear(2, 2)
        optimizer = TIMMS[name](net.parameters())
        for step in Checkpoint(path, {"net": net, "optimizer": optimizer}, every=1).steps(14):
            if step == stop:
                raise Killed
            update(optimizer, net(torch.ones(2)).square().sum())
        return net.weight.tolist()

    resumed, whole = resumed_and_whole(train, path, stop=9)
    assert resumed == whole
    assert "new values take effect" not in caplog.text


def test_two_schedulers_of_one_optimizer_resume_but_refuse_another_schedule(path):
    def train(path, stop, length=10):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        warm_up = lr_scheduler.LinearLR(optimizer, 0.01, total_iters=3)
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, length)
        parts = {"optimizer": optimizer, "warm_up": warm_up, "cosine": cosine}
        for step in Checkpoint(path, parts, every=1).steps(length):
            if step == stop:
                raise Killed
            optimizer.step()
            (warm_up if step <= 3 else cosine).step()
        return optimizer.param_groups[0]["lr"]

    resumed, whole = resumed_and_whole(train, path, stop=7)
    assert resumed == whole
    with pytest.raises(ValueError, match="cosine"):
        train(path, None, length=20)


# ---- Buffers -------------------------------------------------------------------------------------


def with_queue(value, **options):
    net = nn.Module()
    net.register_buffer("queue", value, **options)
    return net


@pytest.mark.parametrize("shape", [None, (4, 1)], ids=str)
def test_a_buffer_that_takes_its_shape_in_the_run_resumes(shape, path):
    for steps in 2, 3, 4:
        net = with_queue(None if shape is None else torch.zeros(shape))
        for step in Checkpoint(path, {"net": net}).steps(steps):
            if step == 1:
                net.queue = torch.zeros(4)
            net.queue[step - 1] = step
    assert net.queue.tolist() == [1, 2, 3, 4]


def test_a_buffer_that_the_script_builds_in_another_shape_is_refused(path):
    Checkpoint(path, {"net": with_queue(torch.zeros(4))}).save()
    with pytest.raises(ValueError, match="does not fit this network"):
        Checkpoint(path, {"net": with_queue(torch.zeros(8))})


def test_a_buffer_that_is_not_saved_may_turn_infinite(path):
    net = with_queue(torch.zeros(2), persistent=False)
    for _ in Checkpoint(path, {"net": net}).steps(1):
        net.queue = torch.full((2,), -torch.inf)
    assert saved_step(path) == 1


# ---- The file ------------------------------------------------------------------------------------


def test_a_background_save_keeps_each_tensors_strides(path):
    state = {"matrix": torch.zeros(3, 3)}
    for _ in Checkpoint(path, {"state": state}, every=1, background=True).steps(2):
        state["matrix"] = state["matrix"].t()
    assert torch.load(path, weights_only=True)["shared"]["state"]["matrix"].stride() == (3, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_save_keeps_the_files_mode(path):
    list(Checkpoint(path, {}).steps(1))
    path.chmod(0o640)
    list(Checkpoint(path, {}).steps(2))
    assert path.stat().st_mode & 0o777 == 0o640
