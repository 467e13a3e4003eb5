"""A file is resumed by the same run. Any other gets an error, and leaves the file as it was."""

import contextlib

import pytest
import torch
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler

from trainkit_estimator import Checkpoint

from .loops import Noisy, new_process
from .models import RegressionEstimator, Stream, batches, new_net, quiet, same_weights, table


@contextlib.contextmanager
def refused(path, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        yield
    assert path.read_bytes() == before


def adam(net=None):
    return torch.optim.Adam((net or new_net()).parameters())


@pytest.mark.parametrize(
    ("parts", "seed", "message"),
    [
        (lambda: {"a": new_net(), "o": adam()}, 1, "its seed is 0, not 1"),
        (lambda: {"o": adam()}, 0, "it has the part 'a'"),
        (lambda: {"a": new_net(), "o": adam(), "b": {}}, 0, "it lacks the part 'b'"),
        (
            lambda: {"a": new_net(), "o": torch.optim.RMSprop(new_net().parameters())},
            0,
            "the Adam 'o'",
        ),
    ],
)
def test_other_parts_or_another_seed_are_refused_by_the_loop_and_by_save(
    parts, seed, message, path
):
    list(Checkpoint(path, {"a": new_net(), "o": adam()}, seed=0).steps(2))
    checkpoint = Checkpoint(path, parts(), seed=seed)  # Reading is no error.
    for use in checkpoint.save, checkpoint.steps(4).__next__, checkpoint.epochs(1).__next__:
        with refused(path, f"is from another run: .*{message}.*strict=False"):
            use()
    assert list(Checkpoint(path, parts(), seed=seed, strict=False).steps(4)) == [3, 4]


@pytest.mark.parametrize(
    ("net", "settings", "message"),
    [
        ({"width": 9}, {}, r"(?s)'network' does not fit this network.*layers.0.weight"),
        ({}, {"optimizer": lambda p: torch.optim.Adam(p[1:])}, "other parameters.*layers.0.weight"),
        ({}, {"scheduler": LinearLR, "scheduler_every": "update"}, "it lacks the LinearLR"),
    ],
)
def test_a_trainer_refuses_another_network_or_optimizer(net, settings, message, path):
    quiet(checkpoint_path=path).fit(new_net(), batches())
    with refused(path, message):
        quiet(epochs=3, checkpoint_path=path, **settings).fit(new_net(**net), batches())


class Slow(Dataset):
    """A dataset of which a fingerprint takes only a few samples."""

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return torch.full((3,), row / 200), torch.ones(1)


def without(fold):
    return [row for row in range(200) if row // 10 != fold]


FOLDS = {
    "list": lambda fold: batches(seed=fold),
    "Subset": lambda fold: DataLoader(Subset(Slow(), without(fold)), 50),
    "sampler": lambda fold: DataLoader(Slow(), 50, sampler=SubsetRandomSampler(without(fold))),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_finished_run_does_not_stand_in_for_the_next_fold(name, path):
    def fit(fold):
        new_process()
        quiet(checkpoint_path=path).fit(net := new_net(), FOLDS[name](fold))
        return net

    assert same_weights(fit(3), fit(3))
    with refused(path, "its dataset has other samples"):
        fit(4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 0.1}, "it finished with another optimizer lr"),
        ({"clip_gradient": 1}, "it has clip_gradient=None, not 1"),
        ({"batch_size": 2}, "its batch size is 4, not 2"),
        ({"epochs": 1}, "it has epochs=2, not 1"),
    ],
)
def test_a_finished_run_does_not_stand_in_for_other_settings(settings, message, path):
    for _ in "trained", "given the same settings":
        RegressionEstimator(quiet(checkpoint_path=path)).train(table())
        new_process()
    with refused(path, message):
        RegressionEstimator(quiet(checkpoint_path=path, **settings)).train(table())


def test_an_estimator_refuses_other_data(path):
    RegressionEstimator(quiet(checkpoint_path=path)).train(table())
    with refused(path, "its dataset has 20 items, not 30"):
        RegressionEstimator(quiet(epochs=3, checkpoint_path=path)).train(table(30))


@pytest.mark.parametrize(
    "run",
    [
        lambda path: list(Checkpoint(path, {}).epochs(2)),
        lambda path: quiet(checkpoint_path=path).fit(new_net(), Stream(batches())),
    ],
)
def test_only_a_new_process_may_find_it_finished(run, path, caplog):
    run(path)
    with refused(path, "this process or another command finished it"):
        run(path)
    new_process()
    run(path)
    assert caplog.messages[-1].startswith("Nothing is left to train")


def test_a_loop_of_epochs_that_shows_its_loader_is_checked_when_finished(path):
    def run(loader):
        new_process()
        checkpoint = Checkpoint(path, {})
        return [list(checkpoint.batches(loader)) for _ in checkpoint.epochs(1, loader)]

    assert (run([1, 2]), run([1, 2])) == ([[1, 2]], [])
    with refused(path, "other samples"):
        run([1, 3])


def test_a_script_in_phases_resumes_in_the_second(path):
    def run(stop=None):
        checkpoint, steps = Checkpoint(path, {}, every=1), []
        for n in 3, 6:
            for step in checkpoint.steps(n):
                if step == stop:
                    return steps
                steps.append(step)
        return steps

    assert run(stop=5) + run() == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore:.*Unless the run changes its own data")
def test_a_dataset_that_the_run_changes_in_each_epoch_stops_no_requeued_job(path):
    def run(stop=None):
        new_process()
        data, checkpoint = Noisy(8), Checkpoint(path, {}, seed=0, every=None)
        for epoch in checkpoint.epochs(4):
            data.x = Noisy(8).x + epoch  # As when negative samples are drawn anew.
            for _ in checkpoint.batches(DataLoader(data, 2)):
                if checkpoint.step == stop:
                    return stop
        return checkpoint.step

    assert [run(stop) for stop in (6, 9, 15, None)] == [6, 9, 15, 16]
