"""`Checkpoint` as a loop of one's own sees it."""

import gc
import io
import itertools
import random
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from trainkit_estimator import Checkpoint

from .loops import Noisy, assert_resumes, global_seed
from .models import (
    Bar,
    Hooks,
    Stream,
    batches,
    full_disk,
    interrupt_at,
    new_net,
    quiet,
    same_weights,
)


def seen(checkpoint, loader, epochs=2, **options):
    return [
        (epoch, checkpoint.step, batch)
        for epoch in checkpoint.epochs(epochs)
        for batch in checkpoint.batches(loader, **options)
    ]


def saved_step(path):
    return torch.load(path, weights_only=True)["step"]


def test_epochs_count_from_1_and_only_those_that_are_left_come(path):
    assert seen(Checkpoint(path, {}), [7, 8]) == [(1, 1, 7), (1, 2, 8), (2, 3, 7), (2, 4, 8)]
    assert seen(Checkpoint(path, {}), [7, 8], epochs=1) == []
    assert seen(again := Checkpoint(path, {}), [7, 8], epochs=3) == [(3, 5, 7), (3, 6, 8)]
    assert seen(again, [7, 8], epochs=4) == [(4, 7, 7), (4, 8, 8)]


def test_with_steps_the_loader_goes_on_and_starts_again():
    assert [batch for *_, batch in seen(Checkpoint(None, {}), range(3), 3, steps=2)] == [
        0,
        1,
        2,
    ] * 2


def test_groups_end_with_what_is_left_of_an_epoch():
    assert seen(Checkpoint(None, {}), range(3), 1, group=2) == [(1, 2, [0, 1]), (1, 3, [2])]
    assert seen(Checkpoint(None, {}), range(2), 2, steps=3, group=2) == [
        (1, 2, [0, 1]),
        (1, 3, [0]),
        (2, 5, [1, 0]),
        (2, 6, [1]),
    ]


def test_a_save_comes_at_the_first_groups_end_after_every_so_many(path):
    checkpoint = Checkpoint(path, {}, every=3)
    steps = [
        path.exists() and saved_step(path)
        for _ in checkpoint.epochs(1)
        for _ in checkpoint.batches(range(9), group=2)
    ]
    assert steps == [False, False, 4, 6, 6]


def test_a_save_in_the_body_counts_the_batch_in_hand_and_changes_no_draw(path):
    def run(checkpoint, save_at=None, stop_at=None):
        draws = []
        for _ in checkpoint.epochs(2):
            for x, _ in checkpoint.batches(DataLoader(Noisy(), 4, shuffle=True)):
                if checkpoint.step == stop_at:
                    return draws
                draws.append(x.sum().item() + random.random())
                if checkpoint.step == save_at:
                    checkpoint.save()
        return draws

    whole = run(Checkpoint(None, {}, seed=0))
    assert run(Checkpoint(path, {}, seed=0), save_at=7, stop_at=9) == whole[:8]
    checkpoint = Checkpoint(path, {}, seed=0)
    assert run(checkpoint, stop_at=10) == whole[7:9]
    checkpoint.save()  # After the loop, which was left with the batch of step 10 in hand.
    assert saved_step(path) == 10


def test_a_loop_left_by_break_and_then_saved_goes_on_from_there(path):
    def run(checkpoint, most):
        draws = []
        for _ in checkpoint.epochs(2):
            for x, _ in checkpoint.batches(DataLoader(Noisy(), 4, shuffle=True)):
                draws.append(x.sum().item())
                if checkpoint.step == most:
                    return draws
        return draws

    first = run(checkpoint := Checkpoint(path, {}, seed=0), 7)
    checkpoint.save()
    assert first + run(Checkpoint(path, {}, seed=0), 99) == run(Checkpoint(None, {}, seed=0), 99)


def test_a_break_from_the_batches_ends_that_epochs_pass(path):
    for epochs in 1, 3:
        checkpoint = Checkpoint(path, {})
        firsts = [next(checkpoint.batches(range(5))) for _ in checkpoint.epochs(epochs)]
    assert (firsts, checkpoint.step) == ([0, 0], 3)


def test_batches_that_were_left_and_are_closed_late_do_not_disturb_the_next_epoch():
    checkpoint, left = Checkpoint(None, {}), []
    for _ in checkpoint.epochs(2):
        left.clear()
        left.append(checkpoint.batches(range(5)))
        assert next(left[0]) == 0


def test_a_save_after_the_batches_resumes_with_none_left(path):
    checkpoint = Checkpoint(path, {})
    for _ in checkpoint.epochs(2):
        assert list(checkpoint.batches(Stream([5, 6]))) == [5, 6]
        checkpoint.save()
        break
    checkpoint = Checkpoint(path, {})
    assert [list(checkpoint.batches(Stream([5, 6]))) for _ in checkpoint.epochs(2)] == [[], [5, 6]]


def test_a_seed_leaves_the_global_rngs_as_they_were(path):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with global_seed(1):
        expected = draws()
    with global_seed(1):
        seen(Checkpoint(path, {}, seed=0), DataLoader(Noisy(), 4, shuffle=True))
        assert draws() == expected


def test_parts_are_restored_as_the_checkpoint_is_built(path):
    net, wrapped = new_net(), torch.nn.DataParallel(new_net())
    torch.nn.init.ones_(net.layers[0].weight)
    Checkpoint(path, {"net": net}).save()
    Checkpoint(path, {"net": wrapped})
    assert same_weights(net, wrapped.module)


def test_a_part_that_comes_or_goes_gets_a_warning_and_one_renamed_an_error(path):
    Checkpoint(path, {"a": new_net()}).save()
    for parts in {}, {"a": new_net(), "b": new_net()}:
        with pytest.warns(RuntimeWarning, match=r"another set of parts: it has \['a'\]"):
            Checkpoint(path, parts)
    with pytest.raises(ValueError, match=r"it has \['a'\], and this run has \['b'\]"):
        Checkpoint(path, {"b": new_net()})


def test_another_class_of_optimiser_is_refused(path):
    def parts(optimizer):
        return {"net": (net := new_net()), "g_optimizer": optimizer(net.parameters())}

    Checkpoint(path, parts(torch.optim.Adam)).save()
    with pytest.raises(ValueError, match="another g_optimizer: it has Adam, and this run has RMS"):
        Checkpoint(path, parts(torch.optim.RMSprop))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"path": 3}, TypeError, "path must be a file's path, got 3"),
        ({"path": "."}, ValueError, "path is the folder"),
        ({"parts": [new_net()]}, TypeError, "parts must be a dict"),
        ({"path": "s3://bucket/run.pt"}, ValueError, "path must be on a disk, got the address"),
        ({"path": Path("gs://bucket/run.pt")}, ValueError, "path must be on a disk"),
        ({"per_rank": {"n": 3}}, TypeError, r"per_rank\['n'\] is a int.*in a dict"),
        ({"every": timedelta(0)}, ValueError, "every must be a time above 0"),
        ({"per_rank": {"batches": new_net()}}, ValueError, "rename it"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"every": 0}, ValueError, "every must be at least 1"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Checkpoint(**{"path": tmp_path / "new/run.pt", "parts": {}, **arguments})
    assert not list(tmp_path.iterdir())


def test_misuse_of_the_loop_is_refused_at_the_call():
    checkpoint = Checkpoint(None, {})
    with pytest.raises(TypeError, match="n must be an integer"):
        checkpoint.epochs(2.0)
    with pytest.raises(RuntimeError, match="inside the loop over epochs"):
        checkpoint.batches([1])
    next(epochs := checkpoint.epochs(2))
    with pytest.raises(TypeError, match="loader must be a collection, got one dict"):
        checkpoint.batches({"x": 1})
    with pytest.raises(ValueError, match="group must be at least 1"):
        checkpoint.batches([1], group=0)
    assert list(checkpoint.batches([1, 2], steps=1)) == [1]
    with pytest.raises(RuntimeError, match="once in each epoch"):
        checkpoint.batches([1])
    next(epochs)
    with pytest.raises(ValueError, match="this is another one: build it once"):
        checkpoint.batches([1, 2], steps=1)


@pytest.mark.parametrize("steps", [None, 3])
def test_a_loader_that_does_not_start_again_is_an_error(steps):
    with pytest.raises(ValueError, match="loader gave no batches in epoch"):
        seen(Checkpoint(None, {}), iter([1, 2]), steps=steps)


def test_the_trainer_takes_steps_per_epoch_from_an_endless_stream_and_resumes(path):
    def endless():
        for seed in range(10**9):
            yield from batches([4], seed)

    def run(*callbacks, **options):
        trainer = quiet(epochs=3, steps_per_epoch=3, accumulate_batches=2, **options)
        trainer.callbacks = callbacks
        trainer(net := new_net(dropout=0.3), None, endless(), batches())
        return net

    used, bar = [], Bar()
    whole = run(Hooks(epoch=lambda state: used.append(state.step)), progress=bar)
    assert (used, bar.total) == ([3, 6, 9], 9)
    for step in 3, 4, 7:
        with pytest.raises(KeyboardInterrupt):
            run(interrupt_at(step), checkpoint_path=path, checkpoint_every=1)
    assert same_weights(run(checkpoint_path=path), whole)


def test_a_background_run_resumes_to_the_same_bits(path):
    assert_resumes(path, lambda: DataLoader(Noisy(), 4, shuffle=True), [2, 5, 8], background=True)


@pytest.fixture
def gate(monkeypatch):
    """Holds each `torch.save` back until it is set."""

    def save(*arguments, save=torch.save):
        assert gate.wait(60)
        save(*arguments)

    gate = threading.Event()
    monkeypatch.setattr(torch, "save", save)
    yield gate
    gate.set()


def test_a_background_save_holds_the_state_of_its_moment(path, gate):
    net = torch.nn.Linear(1, 1)
    checkpoint = Checkpoint(path, {"net": net}, background=True)
    for value in 1, 2:  # The second reuses the first's memory.
        gate.clear()
        torch.nn.init.constant_(net.weight, value)
        checkpoint.save()
        torch.nn.init.zeros_(net.weight)
        gate.set()
        Checkpoint(path, {"net": net})
        assert net.weight.item() == value


def test_the_loop_goes_on_while_the_end_of_an_epoch_is_written(path, gate):
    checkpoint = Checkpoint(path, {}, background=True)
    for _ in checkpoint.epochs(2):
        list(checkpoint.batches(range(3)))
        assert not path.exists()
        if checkpoint.step == 6:
            gate.set()
    assert saved_step(path) == 6


@pytest.mark.parametrize("every", [None, 1])
def test_a_failed_background_write_raises_in_the_loop(every, path):
    seen(Checkpoint(path, {}), range(3), epochs=1)
    before = path.read_bytes()
    with full_disk(999), pytest.raises(OSError, match="Could not write"):
        seen(Checkpoint(path, {}, every=every, background=True), range(3))
    assert path.read_bytes() == before


def test_the_trainers_new_arguments_are_checked():
    with pytest.raises(ValueError, match="checkpoint_in_background=True needs a checkpoint_path"):
        quiet(checkpoint_in_background=True)
    with pytest.raises(ValueError, match="steps_per_epoch must be at least 1"):
        quiet(steps_per_epoch=0)


def test_a_run_that_a_callback_stopped_says_so_when_it_is_started_again(path, caplog):
    for _ in range(2):
        quiet(checkpoint_path=path, callbacks=[Hooks(lambda state: True)])(
            new_net(), None, batches()
        )
    assert caplog.messages[0].startswith("A callback stopped the run")


def test_a_finished_run_says_that_nothing_is_left(path, caplog):
    for _ in range(2):
        seen(Checkpoint(path, {}), [7])
        quiet(checkpoint_path=path.with_name("fit.pt")).fit(new_net(), batches())
    assert [message.split(":")[0] for message in caplog.messages] == [
        "Nothing is left to train"
    ] * 2


def test_a_second_for_goes_on_with_the_same_epochs(path):
    epochs = Checkpoint(path, {}).epochs(5)
    assert [list(itertools.islice(epochs, 2)), next(epochs), list(epochs)] == [[1, 2], 3, [4, 5]]


def test_an_interrupted_loop_that_is_collected_later_leaves_the_next_ones_draws_alone(path):
    def cell(path, stop=None):
        draws = []
        checkpoint = Checkpoint(path, {"draws": draws}, seed=0, every=1)
        kept.append(tqdm(checkpoint.epochs(3), file=io.StringIO()))
        for _ in kept[-1]:
            for _ in checkpoint.batches(range(3)):
                if checkpoint.step == stop:
                    raise KeyboardInterrupt
                draws.append(random.random())
                del kept[:-1]
                gc.collect(0)
        return draws

    kept = []
    with pytest.raises(KeyboardInterrupt):
        cell(path, stop=5)
    assert cell(path) == cell(None)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_loop_that_was_left_with_a_batch_in_hand_does_not_go_on_without_it(is_kept, path):
    checkpoint = Checkpoint(path, {})
    for _ in checkpoint.epochs(1):
        next(left := checkpoint.batches([7, 8]))
        left = left if is_kept else None
        break
    with pytest.raises(RuntimeError, match=r"left at step 1.*build a new Checkpoint"):
        seen(checkpoint, [7, 8])
    checkpoint.save()
    assert seen(Checkpoint(path, {}), [7, 8], epochs=1) == [(1, 2, 8)]


def test_steps_go_through_the_loader_again_and_again_and_a_larger_n_goes_on(path):
    assert list(Checkpoint(path, {}).steps(4, ["a", "b", "c"])) == list("abca")
    assert saved_step(path) == 4
    assert list(Checkpoint(path, {}).steps(4, ["a", "b", "c"])) == []
    assert list(Checkpoint(path, {}).steps(9, ["a", "b", "c"], group=2)) == [
        ["b", "c"],
        ["a", "b"],
        ["c"],
    ]


def test_with_no_loader_steps_are_their_numbers(path):
    assert list(Checkpoint(path, {}).steps(2)) == [1, 2]
    assert list((checkpoint := Checkpoint(path, {})).steps(5, group=2)) == [[3, 4], [5]]
    assert list(checkpoint.steps(6)) == [6]


@pytest.mark.parametrize("has_file", [False, True])
def test_steps_in_several_calls_draw_as_in_one(has_file, path):
    def draws(checkpoint, *stops):
        loader = DataLoader(Noisy(), 4, shuffle=True)
        return [x.sum() + random.random() for n in stops for x, _ in checkpoint.steps(n, loader)]

    in_parts = draws(Checkpoint(path if has_file else None, {}, seed=0), 2, 5, 12)
    assert in_parts == draws(Checkpoint(None, {}, seed=0), 12)


def test_steps_checks_its_arguments_at_the_call():
    with pytest.raises(TypeError, match="n must be an integer"):
        Checkpoint(None, {}).steps(1e5)
    with pytest.raises(TypeError, match="loader must be a collection"):
        Checkpoint(None, {}).steps(1, {"x": 1})


def test_a_save_comes_in_the_step_after_its_time_has_passed(path, monkeypatch):
    def tick(state):
        now[0] += 25
        saved.append(path.exists() and saved_step(path))

    now, saved = [0], []
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    options = {"checkpoint_path": path, "checkpoint_every": timedelta(minutes=1)}
    quiet(epochs=1, callbacks=[Hooks(tick)], **options).fit(new_net(), batches([4] * 9))
    assert saved == [0, 0, 0, 0, 4, 4, 4, 4, 8]


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_run_that_is_given_more_epochs_leaves_a_renewed_generator_alone(is_constant, path):
    def orders(path, epochs):
        checkpoint, found = Checkpoint(path, {}), []
        for epoch in checkpoint.epochs(epochs):
            generator = torch.Generator().manual_seed(0 if is_constant else epoch)
            loader = DataLoader(range(9), 9, shuffle=True, generator=generator)
            found += [batch.tolist() for batch in checkpoint.batches(loader)]
        return found

    assert orders(path, 2) + orders(path, 3) + orders(path, 4) == orders(None, 4)
    orders(short := path.with_name("short.pt"), 1)
    if is_constant:  # One epoch cannot show that it is built anew.
        with pytest.warns(RuntimeWarning, match="renews its loader's generator in each epoch"):
            orders(short, 3)
    else:
        assert orders(short, 3) == orders(None, 3)[1:]
