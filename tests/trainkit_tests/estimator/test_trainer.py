"""The loop, against a bare torch loop."""

import copy
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit_estimator import Callback, PTSPredictor, Trainer

from .models import DEVICE, Hooks, RegressionEstimator, batches, new_net, quiet, same_weights, table


def adam(parameters):
    fused = {"cuda": True, "cpu": torch.__version__ >= "2.4"}.get(DEVICE.type)
    return torch.optim.Adam(parameters, 1e-3, fused=fused or None)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


class Remembering(torch.optim.SGD):
    def zero_grad(self):
        """Keep the gradients."""


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def bare_loop(
    net, data, optimizer=adam, scheduler=None, clip_gradient=None, accumulate_batches=1, **autocast
):
    optimizer = optimizer(net.to(DEVICE).parameters())
    scheduler = scheduler and scheduler(optimizer)
    for _ in range(2):
        for start in range(0, len(data), accumulate_batches):
            group = data[start : start + accumulate_batches]
            optimizer.zero_grad()
            for batch in group:
                with torch.autocast(DEVICE.type, torch.bfloat16) if autocast else nullcontext():
                    loss = net(**{name: value.to(DEVICE) for name, value in batch.items()})
                (loss.mean() / len(group)).backward()
            if clip_gradient:
                nn.utils.clip_grad_norm_(net.parameters(), clip_gradient)
            optimizer.step()
            if scheduler:
                scheduler.step()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": sgd},
        {"optimizer": lambda parameters: Remembering(parameters, 0.01)},
        {"optimizer": sgd, "scheduler": decay},
        {"optimizer": sgd, "clip_gradient": 0.1},
        {"optimizer": sgd, "accumulate_batches": 3, "scheduler": decay, "clip_gradient": 0.5},
        {"autocast_dtype": torch.bfloat16},
    ],
    ids="+".join,
)
def test_weights_equal_a_bare_loops_bit_for_bit(settings):
    ours, theirs = (new_net(dropout=0.3, norm=True) for _ in range(2))
    torch.manual_seed(1)
    quiet(seed=None, scheduler_every="update", **settings)(ours, ["x", "y"], batches())
    torch.manual_seed(1)
    bare_loop(theirs, batches(), **settings)
    assert same_weights(ours, theirs)
    assert not same_weights(ours, new_net(dropout=0.3, norm=True))


def test_accumulating_uneven_batches_equals_one_large_batch():
    parts = batches([7, 1, 4])
    whole = {name: torch.cat([part[name] for part in parts]) for name in "xy"}
    ours, theirs = new_net(), new_net()
    quiet(optimizer=sgd, accumulate_batches=3)(ours, None, parts)
    quiet(optimizer=sgd)(theirs, None, [whole])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 scaling on the CPU")
def test_float16_scales_a_loss_whose_gradient_would_vanish():
    net, before = new_net(), new_net()
    net.register_forward_hook(lambda module, inputs, loss: loss * 1e-9)
    quiet(autocast_dtype=torch.float16)(net, None, batches())
    assert not same_weights(net, before)


@pytest.mark.parametrize(
    "form",
    [
        lambda batch: (batch["x"], batch["y"]),
        lambda batch: [batch["x"].numpy(), batch["y"].double().numpy()],
        lambda batch: {"y": batch["y"].numpy(), "name": ["unused"], "x": batch["x"]},
    ],
    ids=["tuple", "numpy", "extra field"],
)
def test_each_form_of_batch_trains_alike(form):
    ours, theirs = new_net(), new_net()
    quiet()(ours, ["x", "y"], [form(batch) for batch in batches()])
    quiet()(theirs, ["x", "y"], batches())
    assert same_weights(ours, theirs)


def test_fields_with_other_names_than_the_parameters_go_by_position():
    ours, theirs = new_net(), new_net()
    quiet()(ours, ["a", "b"], [{"b": batch["y"], "a": batch["x"]} for batch in batches()])
    quiet()(theirs, None, batches())
    assert same_weights(ours, theirs)


@pytest.mark.parametrize(
    "form", [lambda loss: (loss, "extra"), lambda loss: {"a": 0, "loss": loss}]
)
def test_the_loss_is_found_among_other_outputs(form):
    ours, theirs = new_net(), new_net()
    ours.register_forward_hook(lambda module, inputs, loss: form(loss))
    for net in ours, theirs:
        quiet()(net, None, batches())
    assert same_weights(ours, theirs)


@pytest.mark.parametrize(("output", "kind"), [({"logits": 0}, "dict"), ((0.5,), "float")])
def test_an_output_with_no_loss_tensor_is_refused(output, kind):
    net = new_net()
    net.register_forward_hook(lambda *_: output)
    with pytest.raises(TypeError, match=f"must return the loss as one number.* made a {kind}"):
        quiet()(net, None, batches())


def test_what_is_no_network_is_refused_wherever_one_is_taken():
    class Forgetful(RegressionEstimator):
        def create_training_network(self, device):
            new_net()

    for call in (
        lambda: quiet()(nn.Linear, None, batches()),
        lambda: Forgetful().train(table()),
        lambda: PTSPredictor(None, 1, None, None, None, None),
    ):
        with pytest.raises(TypeError, match=r"must be an instance of torch.nn.Module, got [<N]"):
            call()


def test_history_weighs_batches_by_rows_and_holds_the_latest_run():
    net, train, validation = new_net(), batches([7, 1]), batches([2, 5], seed=1)
    trainer = quiet(learning_rate=0)
    trainer(net, None, train)
    trainer(net, None, train, validation)
    net.cpu()
    errors = [[(net(b["x"]) - b["y"]) ** 2 for b in data] for data in (train, validation)]
    expected = [torch.cat(each).mean().item() for each in errors]
    losses = dict(zip(["train_loss", "validation_loss"], expected))
    assert trainer.history == [pytest.approx({"epoch": epoch, **losses}) for epoch in (1, 2)]


class Scripted(nn.Module):
    """Its validation losses are those given, and its weight counts the steps."""

    def __init__(self, losses):
        super().__init__()
        self.losses, self.weight = iter(losses), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return -self.weight if self.training else torch.tensor(float(next(self.losses)))


@pytest.mark.parametrize(("patience", "epochs", "best"), [(1, 3, 2), (2, 4, 2), (3, 7, 5)])
def test_patience_stops_the_run_and_the_best_weights_come_back(patience, epochs, best):
    net, data = Scripted([5, 3, 3, 4, 1, 2, 2]), [torch.zeros(1)]
    trainer = quiet(epochs=7, patience=patience, optimizer=lambda p: torch.optim.SGD(p, 1))
    trainer(net, None, data, data)
    assert (len(trainer.history), net.weight.item()) == (epochs, best)


def test_each_submodule_keeps_its_mode_and_a_frozen_batchnorm_its_statistics():
    net = new_net(norm=True, dropout=0.5)
    frozen = copy.deepcopy(net.layers[1].eval())
    modes, seen = [module.training for module in net.modules()], set()
    net.layers[3].register_forward_hook(
        lambda module, *_: seen.add((module.training, torch.is_grad_enabled()))
    )
    quiet()(net, None, batches(), batches())
    assert [module.training for module in net.modules()] == modes
    assert torch.equal(net.layers[1].running_mean.cpu(), frozen.running_mean)
    assert seen == {(True, True), (False, False)}


def test_a_seed_fixes_dropout_and_leaves_the_global_rngs_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_all(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    nets, inside = [new_net(dropout=0.5) for _ in range(3)], []
    for outer, (seed, net) in enumerate(zip([7, 7, 8], nets)):
        seed_all(outer)
        quiet(seed=seed, callbacks=[Hooks(epoch=lambda _: inside.append(draws()))])(
            net, None, batches()
        )
        after = draws()
        seed_all(outer)
        assert after == draws()
    assert same_weights(nets[0], nets[1])
    assert not same_weights(nets[0], nets[2])
    assert inside[:2] == inside[2:4]
    assert len(set(np.ravel(inside))) == 12


def test_callbacks_see_each_step_and_epoch():
    seen = []
    hooks = Hooks(
        lambda state: seen.append((state.epoch, state.step, state.loss.requires_grad)),
        lambda state: seen.append(sorted(state.history[-1])),
    )
    quiet(callbacks=[Callback(), hooks])(new_net(), None, batches([4, 4]), batches())
    end = ["epoch", "train_loss", "validation_loss"]
    assert seen == [(1, 1, False), (1, 2, False), end, (2, 3, False), (2, 4, False), end]


@pytest.mark.parametrize(("hook", "epochs", "steps"), [("step", 2, 7), ("epoch", 2, 10)])
def test_a_callback_can_stop_the_run(hook, epochs, steps):
    seen = []
    stop = Hooks(**{hook: lambda state: state.step >= 7})
    trainer = quiet(epochs=9, callbacks=[stop, Hooks(seen.append)])
    trainer(new_net(), None, batches())
    assert (len(trainer.history), len(seen)) == (epochs, steps)


def test_each_epoch_is_announced_to_the_loader():
    class Loader(list):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs = []
    quiet(epochs=3)(new_net(), None, Loader(batches()))
    assert epochs == [0, 1, 2]


@pytest.mark.cpu
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_names_its_step_and_spoils_no_weight(bad):
    net, data = new_net(), batches()
    data[2]["y"][0] = bad
    with pytest.raises(FloatingPointError, match=f"{bad} at step 3"):
        quiet()(net, None, data)
    assert all(parameter.isfinite().all() for parameter in net.parameters())


def test_a_missing_field_lists_those_there_are():
    with pytest.raises(ValueError, match=r"needs \['x'\].*\['input', 'y'\]"):
        quiet()(new_net(), None, [{"input": torch.ones(1, 3), "y": torch.ones(1, 1)}])


@pytest.mark.filterwarnings("ignore:Lazy")
def test_a_lazy_network_trains():
    net = new_net()
    net.layers[0] = nn.LazyLinear(8)
    trainer = quiet(epochs=5, learning_rate=0.05)
    trainer(net, None, batches())
    assert trainer.history[-1]["train_loss"] < trainer.history[0]["train_loss"] / 2


@pytest.mark.parametrize(
    ("train", "validation", "error", "message"),
    [
        ([], None, ValueError, "The loader gave no batches"),
        (batches(), [], ValueError, "validation_iter gave no batches"),
        (iter(batches()), None, TypeError, "train_iter is a list_iterator.*only once"),
        (batches(), (b for b in batches()), TypeError, "validation_iter is a generator"),
        (batches()[0], None, TypeError, "train_iter must be a collection"),
    ],
)
def test_batches_that_cannot_fill_each_epoch_are_refused(train, validation, error, message):
    with pytest.raises(error, match=message):
        quiet()(new_net(), None, train, validation)


def test_patience_without_validation_is_refused():
    with pytest.raises(ValueError, match="patience=2 needs validation"):
        quiet(patience=2)(new_net(), None, batches())


class Misspelt(Callback):
    def on_epoch_ends(self, state):
        return True


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", 0),
        ("epochs", 2.5),
        ("batch_size", True),
        ("num_batches_per_epoch", -1),
        ("learning_rate", math.nan),
        ("learning_rate", "1e-3"),
        ("device", "gpu"),
        ("seed", -1),
        ("optimizer", sgd(new_net().parameters())),
        ("scheduler", "cosine"),
        ("clip_gradient", 0),
        ("clip_gradient", "1"),
        ("accumulate_batches", 0),
        ("autocast_dtype", torch.int8),
        ("patience", 0),
        ("callbacks", Callback),
        ("callbacks", Misspelt()),
        ("callbacks", print),
        ("progress", True),
        ("logger", print),
        ("checkpoint_path", True),
        ("checkpoint_path", "."),
        ("checkpoint_every", 5),
        ("compute_loss", "mse"),
        ("monitor", 1),
        ("maximize", "max"),
        ("scheduler_every", "step"),
        ("weight_decay", -1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises((TypeError, ValueError), match=name) as caught:
        Trainer(**{name: value})
    assert repr(value) in str(caught.value)


@pytest.mark.parametrize("seed", [None, 5])
def test_shuffled_batches_keep_their_own_order_under_any_trainer(seed):
    chunks = pytest.importorskip("trainkit_chunks")
    (whole,), nets = batches([20]), [new_net(), new_net()]
    ours, theirs = (chunks.ShuffledBatches(whole, 4, seed=1) for _ in nets)
    quiet(epochs=1, seed=seed)(nets[0], None, ours)
    quiet(epochs=1)(nets[1], None, list(theirs))
    assert same_weights(*nets)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 scaling on the CPU")
def test_float16_clips_the_true_gradient_and_backs_off_from_an_overflow():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    options = {"optimizer": lambda p: torch.optim.SGD(p, 1), "autocast_dtype": torch.float16}
    # At the first scale, 65,536, the gradient is too large for float16, and that step is skipped.
    quiet(epochs=1, clip_gradient=0.5, **options)(net, None, [torch.ones(1, 1)] * 3)
    assert net.weight.item() == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize(
    "weight",
    [torch.ones(2, 2, dtype=torch.complex64), torch.ones(2, 3).T],
    ids=["complex", "strided"],
)
def test_the_default_optimizer_is_not_fused_for_a_weight_that_its_kernel_cannot_take(weight):
    class Net(nn.Module):
        def forward(self, x):
            return self.weight.abs()

    net, seen = Net(), []
    net.weight = nn.Parameter(weight)
    quiet(callbacks=[Hooks(seen.append)])(net, None, [torch.ones(1)])
    assert seen[0].optimizer.defaults["fused"] is None
    assert (net.weight.abs() < 1).all()


def test_a_module_whose_train_does_more_than_set_the_flag_is_told_afterwards():
    class Merging(nn.Linear):
        def train(self, mode=True):
            modes.append(mode)
            return super().train(mode)

    modes = []
    quiet(epochs=1)(Merging(1, 1), None, [torch.ones(1)], [torch.ones(1)])
    assert modes == [False, True]


@pytest.mark.parametrize(
    ("gpus", "mps", "device"),
    [(4, True, "cuda:3"), (1, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")],
)
def test_auto_is_the_best_device_there_is_by_local_rank(gpus, mps, device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert Trainer(device="auto").device == torch.device(device)


def test_under_torchrun_auto_does_not_pick_a_device_that_gloo_cannot_serve(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Trainer(device="auto").device == torch.device("cpu")


@pytest.mark.parametrize(("validates", "rates"), [(True, [1, 1, 0.5, 0.25]), (False, [1] * 4)])
def test_a_plateau_scheduler_follows_the_epochs_losses_and_resumes(validates, rates, tmp_path):
    net, data, seen = Scripted([5, 3, 3, 4]), [torch.zeros(1)] * 2, []
    for epochs in 2, 4:
        trainer = quiet(
            epochs=epochs,
            optimizer=lambda parameters: torch.optim.SGD(parameters, 1),
            scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
            callbacks=[
                Hooks(epoch=lambda state: seen.append(state.optimizer.param_groups[0]["lr"]))
            ],
            checkpoint_path=tmp_path / "run.pt",
        )
        trainer(net, None, data, data[:1] if validates else None)
    assert seen == rates
