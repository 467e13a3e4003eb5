"""`Checkpoint` as a loop of one's own sees it."""

import gc
import io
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

from .loops import Noisy, assert_resumes, global_seed, new_process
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


def test_with_steps_the_loader_continues_and_starts_again():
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


def test_a_loop_left_by_break_and_then_saved_continues_from_there(path):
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
    for _, left in zip(checkpoint.epochs(2), [[], [5, 6]]):
        assert list(checkpoint.batches(Stream([5, 6]))) == left
        checkpoint.save()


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
        ({"keep": 0}, ValueError, "keep must be at least 1"),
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
    with pytest.raises(TypeError, match="loader is a dict: pass one loader, or give steps"):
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
    with pytest.raises(ValueError, match="loader gave no batches in its pass 2"):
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
    """Holds each `torch.save` in the background back until it is set."""

    def save(*arguments, save=torch.save):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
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


def test_the_loop_continues_while_the_end_of_an_epoch_is_written(path, gate):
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
    with full_disk(len(before) - 100), pytest.raises(OSError, match="Could not write"):
        seen(Checkpoint(path, {}, every=every, background=True), range(3))
    assert path.read_bytes() == before
    gc.collect()  # The error is in a cycle, which keeps the comprehension's loop open.


def test_the_trainers_new_arguments_are_checked():
    with pytest.raises(ValueError, match="checkpoint_in_background=True needs a checkpoint_path"):
        quiet(checkpoint_in_background=True)
    with pytest.raises(ValueError, match="steps_per_epoch must be at least 1"):
        quiet(steps_per_epoch=0)


def test_a_finished_run_says_that_nothing_is_left(path, caplog):
    for _ in range(2):
        new_process()
        seen(Checkpoint(path, {}), [7])
        quiet(checkpoint_path=path.with_name("fit.pt")).fit(new_net(), batches())
    assert [message.split(":")[0] for message in caplog.messages] == [
        "Nothing is left to train"
    ] * 2


def test_a_second_for_continues_the_same_loop(path):
    epochs = Checkpoint(path, {}).epochs(5)
    assert [next(epochs), next(epochs), list(epochs)] == [1, 2, [3, 4, 5]]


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
def test_a_loop_that_was_left_with_a_batch_in_hand_does_not_continue_without_it(is_kept, path):
    checkpoint = Checkpoint(path, {})
    for _ in checkpoint.epochs(1):
        next(left := checkpoint.batches([7, 8]))
        left = left if is_kept else None
        break
    with pytest.raises(RuntimeError, match=r"left at step 1.*build a new Checkpoint"):
        seen(checkpoint, [7, 8])
    checkpoint.save()
    assert seen(Checkpoint(path, {}), [7, 8], epochs=1) == [(1, 2, 8)]


def test_steps_go_through_the_loader_again_and_again_and_a_larger_n_continues(path):
    assert list(Checkpoint(path, {}).steps(4, ["a", "b", "c"])) == list("abca")
    assert saved_step(path) == 4
    new_process()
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
    with pytest.raises(TypeError, match=r"loader\['x'\] must be a collection"):
        Checkpoint(None, {}).steps(1, {"x": 1})


@pytest.mark.parametrize(("every", "seconds"), [({}, 250), ({"every": timedelta(minutes=1)}, 25)])
def test_a_save_follows_the_step_in_which_its_time_has_passed(every, seconds, path, monkeypatch):
    now, saved = [0], []
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for _ in Checkpoint(path, {}, **every).steps(8):
        now[0] += seconds
        saved.append(path.exists() and saved_step(path))
    assert saved == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_run_that_is_given_more_epochs_leaves_a_renewed_generator_alone(is_constant, path):
    def orders(path, epochs):
        checkpoint, found = Checkpoint(path, {}, seed=0), []
        for epoch in checkpoint.epochs(epochs):
            generator = torch.Generator().manual_seed(0 if is_constant else epoch)
            loader = DataLoader(range(9), 9, shuffle=True, generator=generator)
            found += [batch.tolist() for batch in checkpoint.batches(loader)]
        return found

    assert orders(path, 1) + orders(path, 3) + orders(path, 4) == orders(None, 4)


def test_a_loop_has_the_whole_length_and_the_index_that_it_starts_at(path):
    def indices(stop, **options):
        checkpoint, found = Checkpoint(path, {}, every=1), []
        for _ in checkpoint.epochs(1):
            left = checkpoint.batches(DataLoader(range(12), 2), **options)
            for index, _ in enumerate(left, left.start_index):
                if index == stop:
                    return found
                found.append((index, len(left)))
        return found

    assert indices(2) == [(0, 6), (1, 6)]
    assert indices(None, group=2) == [(1, 3), (2, 3)]
    steps = Checkpoint(path, {}).steps(10)
    assert (steps.start_index, len(steps)) == (6, 10)


def test_a_stream_gives_a_loop_no_length():
    checkpoint = Checkpoint(None, {})
    for _ in checkpoint.epochs(1):
        with pytest.raises(TypeError, match="no length"):
            len(left := checkpoint.batches(Stream([1])))
        assert list(left) == [1]


def test_each_of_several_loaders_keeps_its_own_position(path):
    def run(path, n):
        loaders = {
            "labelled": DataLoader(Noisy(6), 2, shuffle=True),
            "other": DataLoader(Noisy(20), 4, shuffle=True),
        }
        steps = Checkpoint(path, {}, seed=0).steps(n, loaders)
        return [{name: x.tolist() for name, (x, _) in batch.items()} for batch in steps]

    whole = run(None, 11)
    assert run(path, 4) + run(path, 6) + run(path, 11) == whole
    assert [len(x) for x in whole[0].values()] == [2, 4]
    assert len({str(batch["labelled"]) for batch in whole}) == 11
    with pytest.raises(ValueError, match=r"its loaders are \['labelled', 'other'\], not \[None\]"):
        list(Checkpoint(path, {}, seed=0).steps(12, [1]))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("stop", [2, 6, 11, 13])
def test_a_save_waits_for_the_optimizers_step(stop, by_hand, path):
    def run(path, stop=None):
        net = new_net()
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        every = None if by_hand else 1
        checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer}, every=every)
        for _ in checkpoint.epochs(2):
            left = checkpoint.batches(batches([4] * 10))  # Two are carried into the next epoch.
            for index, batch in enumerate(left, left.start_index):
                if checkpoint.step == stop:
                    return None
                net(**batch).backward()
                if index % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()
                if by_hand:
                    checkpoint.save()
        return net

    run(path, stop)
    assert (path.exists() and saved_step(path)) == min(stop // 4 * 4, 8)
    assert same_weights(run(path), run(None))


def test_a_group_keeps_batches_that_the_loader_refills():
    def refilling():
        batch = {"x": np.zeros(1)}
        for batch["x"][0] in range(3):
            yield batch

    ((*_, group),) = seen(Checkpoint(None, {}), refilling(), 1, group=3)
    assert [batch["x"].item() for batch in group] == [0, 1, 2]


def test_an_error_in_the_loader_skips_no_batch():
    class Flaky(Stream):
        def __iter__(self):
            for entry in self.entries:
                if entry == 2 and not failed:
                    failed.append(entry)
                    raise OSError
                yield entry

    failed, checkpoint, loader = [], Checkpoint(None, {}, seed=0), Flaky(range(5))
    with pytest.raises(OSError):  # noqa: PT011
        list(checkpoint.steps(4, loader))
    assert list(checkpoint.steps(4, loader)) == [2, 3]


@pytest.mark.parametrize("library", ["trainkit_progress", "trainkit_metrics"])
def test_a_bar_and_a_logger_start_where_the_run_is_and_its_end_is_saved(library, path, capsys):
    kit = pytest.importorskip(library)
    list(Checkpoint(path, {}).steps(20))
    checkpoint = Checkpoint(path, {}, every=2)
    if library == "trainkit_progress":
        bar = kit.PauseAwareTqdm(checkpoint.steps(25))
        checkpoint.around_save = bar.paused
        assert (bar.n, bar.total, list(bar), bar.n) == (20, 25, [21, 22, 23, 24, 25], 25)
    else:
        steps = kit.MetricLogger().log_every(checkpoint.steps(25), 100, "", 25, checkpoint.step)
        assert list(steps) == [21, 22, 23, 24, 25]
    assert saved_step(path) == 25
