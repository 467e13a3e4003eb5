"""Each kind of loader goes back to its place: exactly, without loading what was used, checked."""

import itertools
import math
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from trainkit_estimator import AdhocTransform, Checkpoint, SampleWindows, TrainDataLoader

from .loops import Noisy, assert_resumes, interrupted, new_process, train
from .models import Stream
from .programs import Flowing

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated",  # torchdata's call of torch.
    "ignore:This DataLoader will create",  # On a machine with one core.
    "ignore:.*use of fork",
)
SOME_STEPS = 1, 3, 5, 8
OTHER_BITS = "cannot be seeded from outside, so the bits will differ"
PROBES = 8  # The samples that a fingerprint takes.


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


class OwnNoise(Noisy):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def noise(self):
        return self.rng.random()


class Counting(Noisy):
    """Has state that no checkpoint can see."""

    calls = 0

    def noise(self):
        self.calls += 1
        return self.calls / 100


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.full((3,), i / 50), torch.ones(1)) for i in itertools.count())


class Placed:
    """The plainest loader with a state: it starts after the batches that it was told of."""

    def __init__(self):
        self.batches = list(DataLoader(OwnNoise(random.Random(0)), 4))
        self.start = self.used = self.loads = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.used in range(start + 1, 6):
            self.loads += 1
            yield self.batches[self.used - 1]

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.start = self.used = state["used"]


class Unsaveable(Placed):
    def state_dict(self):
        return {"file": object()}


def stateful(*arguments, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(*arguments, **options)


def with_sampler(sampler, **options):
    data = Noisy()
    return DataLoader(data, 4, sampler=sampler(data), **options)


def nested():
    data = Noisy()
    return DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, 1, 0), 4, False))


class Pairs(TrainDataLoader):
    def __iter__(self):
        return ((batch["x"], batch["y"]) for batch in super().__iter__())


def ours(data, kind=list, batches=5):
    def load(entry):
        return dict(zip("xy", data[entry["row"]]))

    return Pairs(kind([{"row": i} for i in range(20)]), AdhocTransform(load), 4, None, batches)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "weighted": lambda: with_sampler(lambda _: WeightedRandomSampler([1, 2] * 10, 20)),
    "nested samplers": nested,
    "no batching": lambda: DataLoader(Placed().batches, None, shuffle=True),
    "old numpy in the dataset": lambda: DataLoader(OwnNoise(np.random.RandomState(0)), 4),
    "Python in the dataset": lambda: DataLoader(OwnNoise(random.Random(0)), 4),
    "plain state": Placed,
    "state that cannot be saved": Unsaveable,
    "stream": lambda: Stream(Placed().batches),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_resumes_in_and_between_passes(name, path):
    assert_resumes(path.with_name("epochs.pt"), LOADERS[name], [1, 5, 9, 10])
    assert_resumes(path, LOADERS[name], [2, 3, 5, 6, 10], steps=3, epochs=4)


WITH_WORKERS = {
    "seeded": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "generator in the dataset": lambda: DataLoader(
        OwnNoise(np.random.default_rng(0)), 4, num_workers=2
    ),
    "torchdata, with no augmentation": lambda: stateful(
        [(x, x[:1]) for x in Noisy().x], 4, True, num_workers=2, generator=seeded()
    ),
    "stream": lambda: DataLoader(Flowing(10), 4, num_workers=2),
}


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_augment_as_in_an_uninterrupted_run(name, path):
    assert_resumes(path, WITH_WORKERS[name], SOME_STEPS, epochs=2)


def test_workers_resume_with_no_seed_too(path):
    assert_resumes(path, WITH_WORKERS["seeded"], [1, 8], epochs=2, seed=None)


def test_an_endless_stream_and_a_generator_resume(tmp_path):
    assert_resumes(tmp_path / "a.pt", lambda: DataLoader(Endless(), 4), [2, 4, 7], steps=4)
    assert_resumes(tmp_path / "b.pt", lambda: iter(DataLoader(Endless(), 4)), [2, 4, 7], steps=4)


def test_a_new_loader_in_each_epoch_resumes(path):
    def new_loader(epoch):
        return DataLoader(Noisy(16 + 4 * epoch), 4, shuffle=True, generator=seeded(epoch))

    expected, _ = train(None, new_loader)
    interrupted(path, new_loader, 7, every=None)
    new_process()
    with pytest.warns(RuntimeWarning, match="Unless the run changes its own data"):
        interrupted(path, new_loader, 13)
    new_process()
    with pytest.warns(RuntimeWarning, match="Unless the run changes its own data"):
        assert train(path, new_loader)[0] == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: DataLoader(data, 4, shuffle=True),
        lambda data: stateful(data, 4, shuffle=True),
        ours,
        lambda data: ours(data, batches=None),
    ],
    ids=["torch", "torchdata", "ours", "ours, one pass"],
)
def test_no_sample_that_was_used_is_loaded_again(wrap, path):
    interrupted(path, wrap(first := Noisy()), 3, epochs=1)
    train(path, wrap(second := Noisy()), epochs=1)
    assert sorted(first.loaded[-16:-4] + second.loaded[-8:]) == list(range(20))
    assert len(second.loaded) <= 8 + PROBES


@pytest.mark.skipif(not hasattr(os, "fork"), reason="its workers inherit a file")
def test_nor_in_workers_which_still_see_the_users_dataset(path):
    class Logged(Noisy):
        def __getitem__(self, row):
            assert get_worker_info().dataset is self
            os.write(log, bytes([row]))
            return super().__getitem__(row)

    loader = DataLoader(Logged(), 4, num_workers=2, multiprocessing_context="fork")
    before = dict(vars(loader))
    for run in (
        lambda: interrupted(path, loader, 3, epochs=1),
        lambda: train(path, loader, epochs=1),
    ):
        log = os.open(path.with_name("log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        run()
        os.close(log)
    assert sorted(path.with_name("log").read_bytes()[PROBES:]) == list(range(12, 20))
    assert vars(loader) == before


def test_a_loader_with_a_state_is_asked_for_its_position(path):
    interrupted(path, Placed(), 3, epochs=1)
    train(path, loader := Placed(), epochs=1)
    assert loader.loads == 2


def test_windows_that_were_used_are_not_made_again(path):
    def run(stop):
        made = []
        steps = SampleWindows(2, 1) + AdhocTransform(lambda entry: made.append(1) or entry)
        loader = TrainDataLoader([{"target": np.arange(9.0)}], steps, 4, None, 10)
        checkpoint = Checkpoint(path, {}, seed=0, every=1)
        for _ in checkpoint.epochs(1):
            for _ in checkpoint.batches(loader):
                if checkpoint.step == stop:
                    return None
        return len(made)

    run(stop=9)
    assert run(stop=None) == 2 * 4


def test_seeded_batches_differ_by_batch_pass_and_seed_but_not_by_the_number_of_workers():
    def noise(workers, seed):
        data = Noisy(3)
        data.x.zero_()
        checkpoint, loader = Checkpoint(None, {}, seed=seed), DataLoader(data, num_workers=workers)
        return [x[0, 0].item() for _ in checkpoint.epochs(2) for x, _ in checkpoint.batches(loader)]

    drawn = noise(workers=1, seed=0)
    assert drawn == noise(workers=2, seed=0)
    assert len({*drawn, *noise(workers=1, seed=1)}) == 12


def test_spawned_workers_are_seeded_even_if_they_cannot_import_this_file(forks, tmp_path):
    (tmp_path / "script.py").write_text("""
import importlib.util, random, torch

def noise(samples):
    return random.random()

if __name__ == "__main__":
    origin = importlib.util.find_spec("trainkit_estimator").origin
    spec = importlib.util.spec_from_file_location("nowhere", origin)
    spec.loader.exec_module(kit := importlib.util.module_from_spec(spec))
    for way in "spawn", None:
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, collate_fn=noise, multiprocessing_context=way
        )
        checkpoint = kit.Checkpoint(None, {}, seed=0)
        print([list(checkpoint.batches(loader)) for _ in checkpoint.epochs(1)])
""")
    spawned, default = forks.run(tmp_path / "script.py").splitlines()
    assert spawned == default


def changed():
    data = Noisy()
    data.x += 1
    return data


@pytest.mark.parametrize("every", [1, None])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: DataLoader(data, 4),
        lambda data: DataLoader(data, 4, num_workers=1),
        lambda data: stateful(data, 4),
        lambda data: list(DataLoader([(x, x[:1]) for x in data.x], 4)),
    ],
    ids=["torch", "workers", "torchdata", "list"],
)
def test_other_data_needs_strict_false(wrap, every, path):
    interrupted(path, wrap(Noisy()), 7, every=every)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"its dataset has other samples.*strict=False"):
        train(path, wrap(changed()))
    assert path.read_bytes() == before
    assert len(train(path, wrap(changed()), strict=False)[1]) == (8 if every else 10)


def test_a_dataset_that_another_machine_rounds_otherwise_or_keeps_elsewhere_is_the_same(path):
    def steps(n, error, folder):
        data = [{"x": x * (1 + error), "file": str(folder / "a.png")} for x in Noisy().x]
        return len(list(Checkpoint(path, {}).steps(n, DataLoader(data, 4))))

    assert steps(2, 0, path / "job 1") + steps(4, 3e-7, path / "job 2") == 4


def test_a_stream_that_replays_otherwise_gets_a_warning(path, caplog):
    interrupted(path, Stream(Placed().batches), 3)
    with pytest.warns(RuntimeWarning, match="The replayed pass begins with another batch"):
        train(path, Stream(Placed().batches[::-1]))
    assert "Replaying 3 batches of the loader" in caplog.messages


class Augmented(Noisy):
    def __init__(self):
        super().__init__()
        library = pytest.importorskip("albumentations")
        self.transform = library.Compose([library.GaussNoise(p=0.5)], seed=1)

    def __getitem__(self, row):
        return row, self.transform(image=np.full((4, 4, 3), 0.5, np.float32))["image"]


class Numbered(Counting):
    def __getitem__(self, row):
        return row, super().__getitem__(row)


class NumberedNoise(Noisy):
    def __getitem__(self, row):
        return row, super().__getitem__(row)


UNSEEDED = {
    "albumentations": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "albumentations in workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "a counter": lambda: DataLoader(Numbered(), 4, shuffle=True),
    "torchdata's workers": lambda: stateful(NumberedNoise(), 4, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_randomness_out_of_reach_resumes_with_each_sample_once_and_a_warning(
    name, path, monkeypatch
):
    def rows(n):
        steps = Checkpoint(path, {}, seed=0).steps(n, UNSEEDED[name]())
        return [row for rows, _ in steps for row in rows.tolist()]

    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Else it asks a server for its version.
    first = rows(2)
    with pytest.warns(RuntimeWarning, match=OTHER_BITS) as caught:
        assert sorted(first + rows(5)) == list(range(20))
    assert [w.filename for w in caught if w.category is RuntimeWarning] == [__file__]


def test_workers_get_another_base_seed_in_each_epoch():
    loader = DataLoader([0], num_workers=1, collate_fn=initial_seed)
    assert len(set(Checkpoint(None, {}, seed=0).steps(3, loader))) == 3


def initial_seed(samples):
    return torch.initial_seed(), get_worker_info().seed


def test_a_generator_that_the_ranks_share_draws_alike_under_other_seeds():
    class Shuffling(IterableDataset):
        def __init__(self):
            self.rng = random.Random(1)

        def __iter__(self):
            return iter(self.rng.sample(range(9), 9))

    orders = [
        list(Checkpoint(None, {}, seed=seed).steps(18, DataLoader(Shuffling(), None)))
        for seed in (0, 1)
    ]
    assert orders[0] == orders[1]
    assert orders[0][:9] != orders[0][9:]


@pytest.mark.parametrize("every", [1, None])
def test_a_state_is_not_given_to_a_loader_that_could_not_read_it(every, path):
    def new_loader(workers):
        return stateful([(x, x[:1]) for x in Noisy().x], 4, num_workers=workers)

    interrupted(path, new_loader(workers=1), 7, every=every)
    assert len(train(path, new_loader(workers=0))[1]) == (8 if every else 10)


@pytest.mark.parametrize("sizes", [(4, 3, 5), (2, 7, 1)])
@pytest.mark.parametrize(
    "sampler", [lambda data: None, lambda data: DistributedSampler(data, 1, 0)]
)
def test_another_batch_size_keeps_the_position_in_samples(sizes, sampler, path):
    rows, starts = [], []
    for size, most in zip(sizes, (2, 1, 99)):
        checkpoint, order = Checkpoint(path, {}, every=1), sampler(range(30))
        for _ in checkpoint.epochs(1):
            left = checkpoint.batches(DataLoader(range(30), size, order is None, order))
            starts.append((left.start_index, math.ceil(len(rows) / size)))
            rows += [row for batch in itertools.islice(left, most) for row in batch.tolist()]
            checkpoint.save()
            break
    assert sorted(rows) == list(range(30)) != rows
    assert all(start == expected for start, expected in starts)


def test_set_epoch_reaches_every_sampler_and_an_iterable_dataset_once():
    class Told(IterableDataset):
        def __iter__(self):
            return iter([0])

        def set_epoch(self, epoch):
            told.append(epoch)

    def passes(loader):
        checkpoint = Checkpoint(None, {})
        return [list(checkpoint.batches(loader)) for _ in checkpoint.epochs(2)]

    told = []
    passes(DataLoader(Told()))
    passes(DataLoader([1], sampler=Told()))
    assert told == [0, 1, 0, 1]
    sampler = BatchSampler(DistributedSampler(range(9), 1, 0), 9, False)
    first, second = passes(DataLoader(range(9), batch_sampler=sampler, collate_fn=list))
    assert first != second


def test_a_loader_with_no_set_epoch_keeps_its_own_count_of_passes(path):
    class Counted(Placed):
        passes = 0

        def __iter__(self):
            yield from ((x + self.passes, y) for x, y in super().__iter__())
            self.passes += 1
            self.used = 0

        def state_dict(self):
            return {"used": self.used, "passes": self.passes}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.passes = state["passes"]

    assert_resumes(path, Counted, [5, 10], every=None)


@pytest.mark.skipif(not hasattr(DataLoader([0]), "in_order"), reason="this torch has no in_order")
def test_a_loader_that_need_not_keep_its_order_keeps_it():
    loader = DataLoader(range(6), num_workers=2, in_order=False, collate_fn=slow_at_first)
    assert list(Checkpoint(None, {}, seed=0).steps(6, loader)) == list(range(6))


def slow_at_first(samples):
    time.sleep(0.2 * (samples == [0]))
    return samples[0]
