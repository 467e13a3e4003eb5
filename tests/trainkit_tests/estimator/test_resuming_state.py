"""What a checkpoint holds comes back to the right part, also when the script has changed."""

import collections
import functools
import re

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from trainkit_estimator import Callback, Checkpoint

from .models import (
    Hooks,
    RegressionEstimator,
    batches,
    interrupt_at,
    new_net,
    quiet,
    same_weights,
    table,
    timm_schedulers,
)


def stop_and_resume(path, run, step):
    """Return what `run(*callbacks, **options)` gives when uninterrupted, and when resumed."""
    options = {"checkpoint_path": path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at(step), **options)
    return run(), run(**options)


class Two(nn.Module):
    def __init__(self, order, width):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layers = {"first": nn.Linear(3, width), "second": nn.Linear(width, 3)}
        for name in order:
            self.add_module(name, layers[name])

    def forward(self, x, y):
        return (self.second(self.first(x).tanh()) - y) ** 2


@pytest.mark.parametrize("width", [3, 7])
def test_the_optimizers_state_follows_the_names_when_layers_are_swapped(width, path):
    straight, swapped = Two(["first", "second"], width), Two(["second", "first"], width)
    quiet(epochs=2)(straight, None, batches())
    quiet(epochs=1, checkpoint_path=path)(Two(["first", "second"], width), None, batches())
    quiet(epochs=2, checkpoint_path=path)(swapped, None, batches())
    assert same_weights(straight, swapped)


def test_a_parameter_that_only_the_optimizer_has_is_saved_too(path):
    for steps in 1, 0:
        temperature = nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([temperature], 1.0)
        checkpoint = Checkpoint(path, {"optimizer": optimizer})
        for _ in range(steps):
            temperature.backward()
            optimizer.step()
            checkpoint.save()
    assert temperature.item() == -1


class Counter(Callback):
    def __init__(self, key="count"):
        self.key, self.count = key, 0

    def on_epoch_end(self, state):
        self.count += 1

    def state_dict(self):
        return {self.key: self.count}

    def load_state_dict(self, state):
        self.count = state[self.key]


class Another(Counter):
    pass


def test_callbacks_keep_their_states_in_another_order(path):
    callbacks = [Counter(), Another("other")]
    quiet(checkpoint_path=path, callbacks=callbacks).fit(new_net(), batches())
    callbacks = [Hooks(), Another("other"), Counter()]
    quiet(epochs=3, checkpoint_path=path, callbacks=callbacks).fit(new_net(), batches())
    assert [callback.count for callback in callbacks[1:]] == [3, 3]


@pytest.mark.parametrize(
    ("kinds", "counts"), [([], []), ([Another], [1]), ([Another, Counter], [1, 3])]
)
def test_other_stateful_callbacks_need_strict_false(kinds, counts, path):
    quiet(checkpoint_path=path, callbacks=[Counter()]).fit(new_net(), batches())
    options = {"epochs": 3, "checkpoint_path": path, "callbacks": [kind() for kind in kinds]}
    with pytest.raises(ValueError, match=r"it has stateful callbacks=\['Counter 1'\], not"):
        quiet(**options).fit(new_net(), batches())
    options["callbacks"] = [kind() for kind in kinds]
    quiet(strict=False, **options).fit(new_net(), batches())
    assert [callback.count for callback in options["callbacks"]] == counts


def unfreeze(state):
    state.net.layers[0].requires_grad_(True)


def add_group(state):
    unfreeze(state)
    state.optimizer.add_param_group({"params": state.net.layers[0].parameters(), "lr": 0.1})


@pytest.mark.parametrize(
    "change",
    [unfreeze, lambda state: state.net.layers[1].eval(), add_group],
    ids=lambda change: change.__name__,
)
def test_what_a_callback_changed_in_the_network_or_the_optimizer_stays(change, path):
    def trained(weights):
        return torch.optim.Adam([p for p in weights if p.requires_grad or change is not add_group])

    def run(*callbacks, **options):
        net = new_net(norm=True)
        net.layers[0].requires_grad_(False)
        hooks = Hooks(lambda state: change(state) and None if state.step == 2 else None)
        quiet(optimizer=trained, callbacks=[hooks, *callbacks], **options)(net, None, batches())
        return net

    assert same_weights(*stop_and_resume(path, run, step=8))


def test_a_layer_that_the_script_unfreezes_for_a_second_run_is_trained(path):
    net = new_net()
    net.layers[0].requires_grad_(False)
    quiet(checkpoint_path=path)(net, None, batches())
    quiet(epochs=3, checkpoint_path=path)(net := new_net(), None, batches())
    assert not torch.equal(net.layers[0].weight.cpu(), new_net().layers[0].weight)


def test_an_added_group_that_could_not_be_restored_is_an_error_at_the_first_save(path):
    add = Hooks(
        epoch=lambda s: s.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    )
    with pytest.raises(ValueError, match="add_param_group was given a parameter of no saved"):
        quiet(checkpoint_path=path, callbacks=[add])(new_net(), None, batches())
    assert not path.exists()


def warm_up(optimizer, then):
    first = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=7)
    return lr_scheduler.SequentialLR(optimizer, [first, then(optimizer)], [7])


def rates_of(schedule, *callbacks, rate=0.01, **options):
    rates = {}
    note = Hooks(lambda state: rates.update({state.step: state.optimizer.param_groups[0]["lr"]}))
    first = Hooks(lambda state: rates.setdefault("used", state.metrics["learning_rate"]) and None)
    trainer = quiet(
        optimizer=lambda weights: torch.optim.SGD(weights, rate, momentum=0.9),
        scheduler=schedule,
        scheduler_every="update",
        callbacks=[note, first, *callbacks],
        **options,
    )
    trainer(new_net(), None, batches())
    return rates


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.0's SequentialLR calls that.
def test_a_sequence_of_schedules_resumes_in_its_warm_up(path):
    schedule = functools.partial(warm_up, then=lambda o: lr_scheduler.MultiStepLR(o, [2, 4]))
    rates_of(schedule, epochs=1, checkpoint_path=path)
    resumed, whole = (
        rates_of(schedule, epochs=3, checkpoint_path=path),
        rates_of(schedule, epochs=3),
    )
    assert resumed == {"used": whole[5], **{step: whole[step] for step in range(6, 16)}}


SCHEDULES = {
    "cosine": lambda steps: lambda o: lr_scheduler.CosineAnnealingLR(o, steps),
    "sequence": lambda steps: lambda o: warm_up(o, SCHEDULES["cosine"](steps - 7)),
    "chain": lambda steps: (
        lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.PolynomialLR(o, steps)])
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_longer_schedule_continues_from_the_current_step_and_is_logged(name, path, caplog):
    schedule = SCHEDULES[name]
    rates_of(schedule(10), epochs=2, checkpoint_path=path)
    third = rates_of(schedule(20), epochs=3, checkpoint_path=path)
    fourth = rates_of(schedule(20), epochs=4, checkpoint_path=path)
    assert caplog.text.count("The script's new values take effect: scheduler") == 1
    whole = rates_of(schedule(20), epochs=4)
    assert fourth | third == {"used": whole[10], **{step: whole[step] for step in range(11, 21)}}


def test_a_new_function_for_the_rate_takes_over_after_one_update(path):
    def schedule(steps):
        return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    rates_of(schedule(10), epochs=2, checkpoint_path=path)
    resumed = rates_of(schedule(20), epochs=3, checkpoint_path=path)
    whole = rates_of(schedule(20), epochs=3)
    assert resumed == {"used": 0, **{step: whole[step] for step in range(11, 16)}}


class Halving:
    """A scheduler with no state_dict."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] /= 2 if self.steps % 4 == 0 else 1


class WarmUp(lr_scheduler.LRScheduler):
    """Its state holds the scheduler that follows it, as that of several libraries does."""

    def __init__(self, optimizer, length=12):
        self.then = lr_scheduler.CosineAnnealingLR(optimizer, length)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 3:
            self.then.step()
            return self.then.get_last_lr()
        return [rate * (self.last_epoch + 1) / 4 for rate in self.base_lrs]


def test_a_scheduler_with_no_state_is_refused_only_with_a_path(path):
    with pytest.raises(TypeError, match="Halving could not resume: give it state_dict"):
        rates_of(Halving, checkpoint_path=path)
    assert rates_of(Halving)[10] == 0.0025


def test_a_scheduler_with_another_in_it_resumes(path):
    whole = rates_of(WarmUp, epochs=3)
    for epochs in 1, 2, 3:
        resumed = rates_of(WarmUp, epochs=epochs, checkpoint_path=path)
    assert resumed == {"used": whole[10], **{step: whole[step] for step in range(11, 16)}}


def test_a_scheduler_in_another_may_change_too(path):
    longer = functools.partial(WarmUp, length=30)
    rates_of(WarmUp, epochs=2, checkpoint_path=path)
    resumed = rates_of(longer, epochs=3, checkpoint_path=path)
    assert resumed[15] == rates_of(longer, epochs=3)[15]


def test_other_first_weights_do_not_make_it_another_schedule(path):
    for steps in 2, 4:
        optimizer = torch.optim.SGD(nn.Linear(9, 9).parameters(), 0.1)
        scheduler = WarmUp(optimizer)
        for _ in Checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler}).steps(steps):
            optimizer.step()
            scheduler.step()
    assert (scheduler.last_epoch, scheduler.then.last_epoch) == (4, 1)


@pytest.mark.parametrize("schedule", [SCHEDULES["cosine"](20), WarmUp])
def test_a_new_rate_under_a_scheduler_continues_from_the_current_step(schedule, path):
    rates_of(schedule, epochs=2, checkpoint_path=path)
    third = rates_of(schedule, epochs=3, rate=0.02, checkpoint_path=path)
    fourth = rates_of(schedule, epochs=4, rate=0.02, checkpoint_path=path)
    whole = rates_of(schedule, epochs=4, rate=0.02)
    assert fourth | third == {"used": whole[10], **{step: whole[step] for step in range(11, 21)}}


def own_optimizer(path, *, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD([nn.Parameter(torch.ones(1))], **options)
    return optimizer, Checkpoint(path, {"optimizer": optimizer})


@pytest.mark.parametrize("name", ["lr", "weight_decay", "momentum"])
def test_a_hyperparameter_that_the_script_changed_takes_effect_and_is_logged(name, path, caplog):
    options = {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.3}
    optimizer, checkpoint = own_optimizer(path, **options)
    optimizer.param_groups[0].update(changed := {key: value / 2 for key, value in options.items()})
    list(checkpoint.steps(1))
    optimizer, checkpoint = own_optimizer(path, **options | {name: 0.9})
    list(checkpoint.steps(2))
    assert {key: optimizer.param_groups[0][key] for key in options} == changed | {name: 0.9}
    assert caplog.messages[-1] == f"The script's new values take effect: optimizer {name}"


def test_a_longer_cosine_of_timms_takes_effect_at_once(path):
    def rates(path, epochs):
        optimizer, found = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1), []
        scheduler = timm_schedulers().CosineLRScheduler(optimizer, epochs)
        for epoch in Checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler}).epochs(
            epochs
        ):
            found.append(optimizer.param_groups[0]["lr"])
            scheduler.step(epoch)
        return found

    rates(path, 3)
    assert rates(path, 6) == rates(None, 6)[3:]


def test_a_loop_that_sets_its_own_learning_rate_keeps_it(path):
    optimizer, checkpoint = own_optimizer(path, lr=0.1)
    optimizer.param_groups[0]["lr"] = 0.03
    checkpoint.save()
    optimizer.param_groups[0]["lr"] = 0.02
    for again in None, optimizer:  # In a new process, and in a notebook's next cell.
        assert own_optimizer(path, lr=0.1, optimizer=again)[0].param_groups[0]["lr"] == 0.03


def test_a_compiled_submodule_resumes_if_it_stays_compiled(path):
    def run(epochs, is_compiled, **options):
        net = new_net(norm=True)
        if is_compiled:
            net.layers = torch.compile(net.layers, backend="eager")
        freeze = Hooks(epoch=lambda state: list(net.parameters())[1].requires_grad_(False) is None)
        trainer = quiet(epochs=epochs, learning_rate=0.5, callbacks=[freeze], **options)
        trainer.fit(net, batches(), batches(seed=1))
        return [weight.tolist() for weight in net.state_dict().values()], trainer.history

    run(2, True, checkpoint_path=path)
    assert run(4, True, checkpoint_path=path) == run(4, False)
    with pytest.raises(ValueError, match=r"(?s)does not fit this network.*_orig_mod"):
        run(5, False, checkpoint_path=path)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_buffers_that_take_their_shapes_in_training_resume(path):
    def run(epochs, **options):
        net = new_net()
        net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        quantization.prepare_qat(net, inplace=True)
        quiet(epochs=epochs, **options).fit(net, batches())
        return net

    quantization = pytest.importorskip("torch.ao.quantization")
    run(1, checkpoint_path=path)
    assert same_weights(run(2, checkpoint_path=path), run(2))


def test_patience_counts_from_when_validation_starts(path):
    quiet(epochs=3, checkpoint_path=path)(new_net(), None, batches())
    trainer = quiet(epochs=5, patience=2, checkpoint_path=path)
    trainer(new_net(), None, batches(), batches(seed=1))
    assert len(trainer.history) == 5


class Holder(Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_state_that_cannot_be_saved_is_found_before_the_first_step(path):
    callbacks = [Holder({"log": range(2)}), Hooks(lambda state: pytest.fail("It took a step"))]
    with pytest.raises(TypeError, match=r"Cannot save .*\['Holder 1'\]\['log'\], a range"):
        quiet(checkpoint_path=path, callbacks=callbacks)(new_net(), None, batches())


def test_a_path_that_cannot_be_written_is_found_before_the_first_step(path):
    path.touch()
    callbacks = [Hooks(lambda state: pytest.fail("It took a step"))]
    with pytest.raises(OSError, match=r"Could not write .*inner.pt"):
        quiet(checkpoint_path=path / "inner.pt", callbacks=callbacks)(new_net(), None, batches())


def test_a_callback_may_have_no_state_before_its_first_step(path):
    class Late(Holder):
        def __init__(self):
            pass

        def on_step_end(self, state):
            self.state = getattr(self, "state", 0) + 1

    for epochs in 1, 2:
        quiet(epochs=epochs, checkpoint_path=path, callbacks=[late := Late()])(
            new_net(), None, batches()
        )
    assert late.state == 10


def test_a_rank_with_no_world_size_is_one_process(path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    trainers = [quiet(checkpoint_path=path), quiet()]
    RegressionEstimator(trainers[0]).train(table())
    monkeypatch.delenv("RANK")
    RegressionEstimator(trainers[1]).train(table())
    assert path.exists()
    assert trainers[0].history == trainers[1].history


@pytest.mark.parametrize("background", [False, True])
def test_a_frozen_backbone_is_stored_once(background, path):
    def run(epochs):
        net = new_net(width=2**15)
        net.layers[0].requires_grad_(False)
        options = {"checkpoint_every": 1, "checkpoint_in_background": background}
        sgd = functools.partial(torch.optim.SGD, lr=1e-5)
        trainer = quiet(epochs=epochs, optimizer=sgd, checkpoint_path=path, **options)
        trainer(net, None, batches(), [{"x": x, "y": -y} for x, y in map(dict.values, batches())])
        return net

    best = run(1)
    assert same_weights(run(3), best)
    frozen, head = 4 * 2**15 * 4, 2**15 * 4
    assert frozen + 2 * head < path.stat().st_size < frozen + 3 * head


def test_a_dtype_a_size_and_the_class_of_a_dict_come_back(path):
    counts = collections.defaultdict(int, a=1)
    state = {"type": torch.bfloat16, "size": torch.Size([2]), "counts": counts}
    Checkpoint(path, {"part": Holder(state)}).save()
    Checkpoint(path, {"part": (holder := Holder({"counts": collections.defaultdict(int)}))})
    assert repr(holder.state) == repr(state)


@pytest.mark.parametrize(("setting", "value"), [("save.compute_crc32", False), ("load.mmap", True)])
def test_torchs_settings_for_files_do_not_matter(setting, value, path):
    config = pytest.importorskip("torch.utils.serialization").config
    with config.patch({setting: value}):
        for epochs in 1, 2:
            estimator = RegressionEstimator(quiet(epochs=epochs, checkpoint_path=path))
            estimator.train(table()).save(path.with_name("model.pt"))
        net = estimator.load_predictor(path.with_name("model.pt")).prediction_net
    assert same_weights(net, RegressionEstimator().train_model(table()).trained_net)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_metric_of_torchmetrics_continues(is_inside, path):
    def run(path, n):
        metrics = library.MetricCollection(
            {"mean": library.MeanMetric(), "sum": library.SumMetric(), "all": library.CatMetric()}
        )
        part = nn.ModuleDict({"metrics": metrics}) if is_inside else metrics
        for step in Checkpoint(path, {"part": part}).steps(n):
            metrics.update(torch.tensor(float(step)))
        return {name: value.tolist() for name, value in metrics.compute().items()}

    library = pytest.importorskip("torchmetrics")
    run(path, 2)
    assert run(path, 4) == {"mean": 2.5, "sum": 10, "all": [1, 2, 3, 4]}


def adam_in_8_bits(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters, 0.01)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("new", "dtype"), [(torch.optim.NAdam, torch.bfloat16), (adam_in_8_bits, torch.float32)]
)
@pytest.mark.parametrize("background", [False, True])
def test_an_optimizers_state_keeps_its_types(new, dtype, background, path, monkeypatch):
    def run(path, n):
        net = new_net(width=2**12).to(dtype)
        optimizer = new(net.parameters())
        parts = {"net": net, "optimizer": optimizer}
        for _ in Checkpoint(path, parts, seed=0, background=background).steps(n):
            optimizer.zero_grad()
            net(torch.randn(4, 3, dtype=dtype), 1).backward()
            optimizer.step()
        states = optimizer.state.values()
        return net, [(type(value), value.dtype) for state in states for value in state.values()]

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # It takes a minute.
    run(path, 3)
    assert len(torch.load(path, weights_only=True)["shared"]["optimizer"]["state"]) == 4
    (resumed, types), (whole, expected) = run(path, 6), run(None, 6)
    assert (same_weights(resumed, whole), types) == (True, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["trained['bias']", "net.layers.1.running_var", "parameter 0"])
def test_what_has_turned_nan_or_infinite_does_not_replace_the_file(name, value, path):
    net, bias, loose = new_net(norm=True), nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))
    net.register_buffer("mask", torch.full((2,), -torch.inf))  # It is meant so.
    parts = {"net": net, "trained": {"bias": bias}, "optimizer": torch.optim.SGD([loose], 1)}
    (checkpoint := Checkpoint(path, parts)).save()
    before = path.read_bytes()
    {"t": bias, "n": net.layers[1].running_var, "p": loose}[name[0]].detach().fill_(value)
    with pytest.raises(FloatingPointError, match=re.escape(f"{name} is NaN or infinite")):
        checkpoint.save()
    assert path.read_bytes() == before
