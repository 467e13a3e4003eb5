"""What a checkpoint holds comes back to the right part, also when the script has changed."""

import collections
import functools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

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
)


def stop_and_resume(path, run, step):
    """Return what `run(*callbacks, **options)` gives when left alone, and when resumed."""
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
@pytest.mark.parametrize("version", [1, 2])
def test_the_optimisers_state_follows_the_names_when_layers_are_swapped(width, version, path):
    straight, swapped = Two(["first", "second"], width), Two(["second", "first"], width)
    quiet(epochs=2)(straight, None, batches())
    quiet(epochs=1, checkpoint_path=path)(Two(["first", "second"], width), None, batches())
    if version == 1:
        as_version_1(path)
    quiet(epochs=2, checkpoint_path=path)(swapped, None, batches())
    assert same_weights(straight, swapped)


def as_version_1(path):
    """Cut a file from an epoch's end down to what version 1 held."""
    new = torch.load(path, weights_only=True)
    old = {key: new[key] for key in ("format", "settings", "shared", "ranks")}
    updater = old["shared"]["updater"]
    updater["optimizer"] = {key: updater["optimizer"][key] for key in ("state", "param_groups")}
    updater.get("scheduler", {}).pop("initial checksums", None)
    old["ranks"][0]["batches"] = {"rng": new["ranks"][0]["batches"]["rng"], "generator": None}
    torch.save({**old, "version": 1}, path)


def test_an_optimiser_of_other_parameters_is_refused_before_a_weight_changes(path):
    quiet(checkpoint_path=path)(new_net(), None, batches())
    trainer = quiet(checkpoint_path=path, optimizer=lambda weights: torch.optim.Adam(weights[1:]))
    with pytest.raises(ValueError, match=r"another optimizer: .*layers.0.weight.* in group 0"):
        trainer(net := new_net(), None, batches())
    assert same_weights(net, new_net())


def test_a_parameter_that_only_the_optimiser_has_is_saved_too(path):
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


@pytest.mark.parametrize("new", [Hooks, Another])
def test_a_callback_keeps_its_state_when_a_new_one_is_put_first(new, path):
    quiet(checkpoint_path=path, callbacks=[Counter()])(new_net(), None, batches())
    first, old = new(), Counter()
    quiet(epochs=3, checkpoint_path=path, callbacks=[first, old])(new_net(), None, batches())
    assert (old.count, getattr(first, "count", 1)) == (3, 1)


@pytest.mark.parametrize(("key", "count"), [("count", 3), ("other", 1)])
def test_a_renamed_callback_keeps_its_state_and_a_replacement_starts_afresh(key, count, path):
    quiet(checkpoint_path=path, callbacks=[Counter()])(new_net(), None, batches())
    quiet(epochs=3, checkpoint_path=path, callbacks=[new := Another(key)])(
        new_net(), None, batches()
    )
    assert new.count == count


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
def test_what_a_callback_changed_in_the_network_or_the_optimiser_stays(change, path):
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
    assert not torch.equal(net.layers[0].weight, new_net().layers[0].weight)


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
        callbacks=[note, first, *callbacks],
        **options,
    )
    trainer(new_net(), None, batches())
    return rates


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.0's SequentialLR calls that.
@pytest.mark.parametrize("version", [1, 2])
def test_a_sequence_of_schedules_resumes_in_its_warm_up(version, path):
    schedule = functools.partial(warm_up, then=lambda o: lr_scheduler.MultiStepLR(o, [2, 4]))
    rates_of(schedule, epochs=1, checkpoint_path=path)
    if version == 1:
        as_version_1(path)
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
@pytest.mark.parametrize(("name", "version"), [*((name, 2) for name in SCHEDULES), ("cosine", 1)])
def test_a_longer_schedule_goes_on_from_the_current_step_with_one_warning(name, version, path):
    schedule = SCHEDULES[name]
    rates_of(schedule(10), epochs=2, checkpoint_path=path)
    if version == 1:
        as_version_1(path)
    with pytest.warns(RuntimeWarning, match="the new schedule, from its step 10"):
        third = rates_of(schedule(20), epochs=3, checkpoint_path=path)
    fourth = rates_of(schedule(20), epochs=4, checkpoint_path=path)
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


@pytest.mark.parametrize("schedule", [Halving, WarmUp])
def test_a_scheduler_with_no_state_or_with_another_in_it_resumes(schedule, path):
    whole = rates_of(schedule, epochs=3)
    for epochs in 1, 2, 3:
        resumed = rates_of(schedule, epochs=epochs, checkpoint_path=path)
    assert resumed == {"used": whole[10], **{step: whole[step] for step in range(11, 16)}}


def test_a_schedules_checksums_are_those_that_version_2_has(path):
    def schedule(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 99))

    rates_of(schedule, checkpoint_path=path)
    state = torch.load(path, weights_only=True)["shared"]["updater"]["scheduler"]
    assert state["initial checksums"]["_last_lr"] == 4181301294  # By 0.2.0, of numpy's 0.01.


def test_a_scheduler_in_another_may_change_too(path):
    longer = functools.partial(WarmUp, length=30)
    rates_of(WarmUp, epochs=2, checkpoint_path=path)
    with pytest.warns(RuntimeWarning, match=r"differs from the checkpoint's in \['then'\]"):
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


@pytest.mark.parametrize("schedule", [SCHEDULES["cosine"](20), Halving, WarmUp])
def test_a_new_rate_under_a_scheduler_goes_on_from_the_current_step_with_a_warning(schedule, path):
    rates_of(schedule, epochs=2, checkpoint_path=path)
    with pytest.warns(RuntimeWarning, match="another learning rate.*from its step 10"):
        third = rates_of(schedule, epochs=3, rate=0.02, checkpoint_path=path)
    fourth = rates_of(schedule, epochs=4, rate=0.02, checkpoint_path=path)
    whole = rates_of(schedule, epochs=4, rate=0.02)
    assert fourth | third == {"used": whole[10], **{step: whole[step] for step in range(11, 21)}}


def own_optimizer(path, rate, *, scheduled=False, optimizer=None):
    optimizer = optimizer or torch.optim.SGD([nn.Parameter(torch.ones(1))], rate)
    scheduler = lr_scheduler.StepLR(optimizer, 9) if scheduled else None
    return optimizer, Checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler})


def test_a_new_rate_in_ones_own_loop_gets_the_line_that_makes_it_hold(path):
    own_optimizer(path, 0.1)[1].save()
    with pytest.warns(RuntimeWarning, match="the checkpoint's holds") as caught:
        optimizer, _ = own_optimizer(path, 0.5)
    assert optimizer.param_groups[0]["lr"] == 0.1
    line = str(caught.pop(RuntimeWarning).message).split("the Checkpoint: ")[1]
    exec(line, {"optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_loop_that_sets_its_own_rate_gets_no_warning(path):
    optimizer, checkpoint = own_optimizer(path, 0.1)
    optimizer.param_groups[0]["lr"] = 0.03
    checkpoint.save()
    optimizer.param_groups[0]["lr"] = 0.02
    for again in None, optimizer:  # In a new process, and in a notebook's next cell.
        assert own_optimizer(path, 0.1, optimizer=again)[0].param_groups[0]["lr"] == 0.03


def test_a_new_rate_under_ones_own_scheduler_gets_that_ones_warning_alone(path):
    own_optimizer(path, 0.1, scheduled=True)[1].save()
    with pytest.warns(RuntimeWarning, match="the new schedule") as caught:
        optimizer, _ = own_optimizer(path, 0.5, scheduled=True)
    told = [warning for warning in caught if "TypedStorage" not in str(warning.message)]
    assert (len(told), optimizer.param_groups[0]["lr"]) == (1, 0.5)


@pytest.mark.parametrize("first", [False, True])
def test_a_submodule_may_be_compiled_in_one_run_and_not_in_the_other(first, path):
    def run(epochs, is_compiled, **options):
        net = new_net(norm=True)
        if is_compiled:
            net.layers = torch.compile(net.layers, backend="eager")
        freeze = Hooks(epoch=lambda state: list(net.parameters())[1].requires_grad_(False) is None)
        trainer = quiet(epochs=epochs, learning_rate=0.5, callbacks=[freeze], **options)
        trainer.fit(net, batches(), batches(seed=1))
        return [weight.tolist() for weight in net.state_dict().values()], trainer.history

    run(2, first, checkpoint_path=path)
    assert run(2, not first, checkpoint_path=path) == run(2, False)  # The best weights too.
    assert run(4, not first, checkpoint_path=path) == run(4, False)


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


def test_a_run_continued_without_validation_ends_with_its_last_weights(path):
    quiet(checkpoint_path=path)(new_net(), None, batches(), batches(seed=1))
    quiet(epochs=4)(straight := new_net(), None, batches())
    for _ in "to the end", "once more, with nothing left to do":
        quiet(epochs=4, checkpoint_path=path)(net := new_net(), None, batches())
        assert same_weights(net, straight)


def test_patience_counts_from_when_validation_starts(path):
    quiet(epochs=3, checkpoint_path=path)(new_net(), None, batches())
    trainer = quiet(epochs=5, patience=2, checkpoint_path=path)
    trainer(new_net(), None, batches(), batches(seed=1))
    assert len(trainer.history) == 5


@pytest.mark.parametrize(
    ("data", "differences"),
    [
        (table(30), ["dataset size: it has 20, and this run has 30", "transformation"]),
        ([{**entry, "x": entry["x"] * 2} for entry in table()], ["transformation"]),
    ],
)
def test_a_finished_estimator_says_what_differs_in_new_data(data, differences, path):
    estimator = RegressionEstimator(quiet(checkpoint_path=path))
    for _ in "trained", "given the same data, with no warning":
        estimator.train(table())
    with pytest.warns(RuntimeWarning) as caught:
        estimator.train(data)
    ours = [warning for warning in caught if warning.category is RuntimeWarning]
    assert len(ours) == len(differences)
    for warning, difference in zip(ours, differences):
        assert f"another {difference}" in str(warning.message)
        assert warning.filename == __file__


class Holder(Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("is_resumed", [False, True])
def test_state_that_cannot_be_saved_is_found_before_the_first_step(is_resumed, path):
    if is_resumed:
        quiet(epochs=1, checkpoint_path=path)(new_net(), None, batches())
    callbacks = [Holder({"log": {1, 2}}), Hooks(lambda state: pytest.fail("It took a step"))]
    with pytest.raises(TypeError, match=r"Cannot save callback 0\['log'\], a set"):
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


def test_a_long_list_of_floats_that_version_2_stored_as_a_tensor_comes_back(path):
    values = [math.sqrt(i) for i in range(5000)]
    stored = {"floats": {"__floats__": torch.tensor(values, dtype=torch.float64)}}
    Checkpoint(path, {}, per_rank={"meter": Holder(stored)}).save()
    Checkpoint(path, {}, per_rank={"meter": (holder := Holder(None))})
    assert repr(holder.state) == repr({"floats": values})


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


def shuffled_with_dropout(*callbacks, **options):
    """Three epochs of 5 steps, on whole numbers, which every machine adds up alike."""

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.randint(2, x.shape)).sum()

    net = Net(3, 1, bias=False)
    nn.init.zeros_(net.weight)
    data = TensorDataset(torch.arange(60.0).reshape(20, 3))
    loader = DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(3))
    sgd = functools.partial(torch.optim.SGD, lr=1, momentum=0.5)
    trainer = quiet(epochs=3, optimizer=sgd, callbacks=callbacks, **options)
    trainer(net, None, loader)
    return net.weight.tolist()


@pytest.mark.cpu
def test_version_1_resumes_in_an_epoch_to_the_weights_of_its_release(path):
    shutil.copy(Path(__file__).with_name("checkpoint_v1_shuffled.pt"), path)  # After step 7.
    options = {"checkpoint_path": path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        shuffled_with_dropout(interrupt_at(9), **options)
    assert torch.load(path, weights_only=True)["version"] == 3
    released = [[-1399.00244140625, -1640.452392578125, -1653.9276123046875]]  # By 0.1.0.
    assert shuffled_with_dropout(**options) == released


@pytest.mark.cpu
def test_the_keys_of_version_1_keep_their_meaning(path):
    old = torch.load(Path(__file__).with_name("checkpoint_v1_shuffled.pt"), weights_only=True)
    with pytest.raises(KeyboardInterrupt):
        shuffled_with_dropout(interrupt_at(8), checkpoint_path=path, checkpoint_every=1)
    new = torch.load(path, weights_only=True)
    assert old["settings"].items() <= new["settings"].items()
    assert old["shared"]["position"].items() <= new["shared"]["position"].items()
    assert torch.equal(old["shared"]["network"]["weight"], new["shared"]["network"]["weight"])
    assert old["shared"]["updater"].keys() <= new["shared"]["updater"].keys()
    assert torch.equal(*(file["ranks"][0]["batches"]["rng"]["cpu"] for file in (old, new)))
    assert old["ranks"][0]["losses"].items() <= new["ranks"][0]["losses"].items()
