import collections
import gc
import io
import itertools
import json
import re
import threading
import time
import zlib
from concurrent.futures import wait

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from trainkit_chunks import Concatenated, ShuffledBatches

from .storage import KINDS, Counted, Zeros, peak_of, ramp, stored

MODULE = ShuffledBatches.__module__  # These tests also run on a copy of that name alone.


def order(batches):
    return np.concatenate(list(batches)).tolist()


@pytest.mark.filterwarnings("ignore:memory is too small")
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(0, 2**32), st.integers(1, 3), st.booleans(), st.booleans())
def test_the_ranks_share_out_each_sample_once_in_equally_many_batches(seed, ranks, shuffle, drop):
    rng = np.random.default_rng(seed)
    length, size, height = (int(rng.integers(2, most)) for most in (120, 9, 30))
    flags = rng.random(length) < rng.choice([0.3, 1])
    assume(flags.sum() >= size * ranks)
    options = {"shuffle": shuffle, "drop_last": drop, "memory": int(rng.choice([0, 999, 10**6]))}
    options.update(mask=[flags, flags.nonzero()][seed % 2], seed=0, world_size=ranks)
    data = Counted(np.arange(length), (height,))
    loaders = [ShuffledBatches(data, size, rank=rank, **options) for rank in range(ranks)]
    batches = [list(loader) for loader in loaders]
    assert {len(each) for each in batches + loaders} == {len(loaders[0])}
    sizes = {len(batch) for each in batches for batch in each}
    seen, wanted = [i for each in batches for i in order(each)], np.flatnonzero(flags).tolist()
    if drop:
        assert sizes == {size}
        assert len(set(seen) & set(wanted)) == len(seen) > len(wanted) - size * ranks
    else:
        assert sizes <= set(range(1, size + 1))
        assert (sorted(seen) if shuffle else seen) == wanted


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_has_the_form_of_the_data_and_its_arrays_line_up(kind):
    pair, images = collections.namedtuple("Pair", "x name"), ramp(30, 2, 3)
    names = np.array([f"n{i}" for i in range(30)])
    with stored(kind, images, (4, 2, 2)) as x:
        forms = pair(x, names), (x, names), {"x": x, "name": names}
        first, second, third = (next(iter(ShuffledBatches(data, 7, seed=0))) for data in forms)
    assert (type(first), type(second), list(third)) == (pair, tuple, ["x", "name"])
    assert np.array_equal(first.x, images[[int(name[1:]) for name in first.name]])


def test_the_order_depends_on_seed_and_epoch_alone():
    one, same, other = (ShuffledBatches(np.arange(99), 8, seed=seed) for seed in (1, 1, 2))
    epochs = [order(one) for _ in range(3)]
    same.set_epoch(1)
    assert [order(same), order(same)] == epochs[1:]
    assert len({*map(tuple, epochs), tuple(order(other))}) == 4


@pytest.mark.parametrize("ranks", [1, 3])
def test_sorted_classes_come_out_mixed_and_each_chunk_is_read_once(ranks):
    labels = Counted(np.repeat(np.arange(10), 5000), (100,))
    entropies = []
    for rank in range(ranks):
        options = {"memory": 40 * 100 * 40, "rank": rank, "world_size": ranks}
        for batch in list(ShuffledBatches(labels, 128, seed=0, **options))[:-1]:
            shares = np.unique(batch, return_counts=True)[1] / len(batch)
            entropies.append(-(shares * np.log2(shares)).sum())
    assert np.mean(entropies) > 3.15
    assert sum(labels.reads.values()) <= 500 + ranks - 1  # Two ranks may meet inside a chunk.


def test_too_few_runs_a_buffer_give_a_warning_with_enough_memory():
    data = Counted(np.zeros((10**5, 8)), (1000, 8))
    with pytest.warns(RuntimeWarning, match=r"memory=\(6, 'MiB'\)"):
        ShuffledBatches(data, 8, memory=(1, "MiB"))
    ShuffledBatches(data, 8, memory=(6, "MiB"))


@pytest.mark.parametrize("chunks", [None, (16, 256)])
def test_memory_stays_inside_the_budget(chunks):
    loader = ShuffledBatches(Zeros((50_000, 256), chunks), 128, memory=(4, "MiB"))
    assert peak_of(lambda: sum(map(len, loader))) < 4 * 2**20


@pytest.mark.parametrize("width", [1, 16, 1024])
def test_a_hundred_million_samples_stay_inside_the_budget_or_the_error_names_one(width):
    def first_batches(mebibytes):
        loader = ShuffledBatches(Zeros((10**8, width), None), 128, memory=(mebibytes, "MiB"))
        assert sum(map(len, itertools.islice(loader, 9))) == 9 * 128

    def refused():
        with pytest.raises(ValueError, match="too small for the tables") as caught:
            first_batches(16)
        budgets.append(int(re.search(r"memory=\((\d+), 'MiB'\)", str(caught.value))[1]))

    budgets = [16]
    if width > 1:
        assert peak_of(refused) < 2**20
    assert peak_of(lambda: first_batches(budgets[-1])) < budgets[-1] * 2**20


def test_a_state_that_was_saved_with_too_little_memory_for_the_tables_still_loads():
    state = {"version": 2, "epoch": 0, "used": 1, "seed": "0", "order": 910043725, "earlier": []}
    state |= {"world_size": 1, "batch_size": 2, "drop_last": False, "memory": 0}
    loader = ShuffledBatches(np.arange(20_000), 500, seed=0)
    loader.load_state_dict(state)
    assert set(range(20_000)) - set(order(loader)) == {8499, 11639}


def test_the_readers_error_reaches_the_caller_and_the_thread_ends_with_the_loop():
    class Failing(Counted):
        def __getitem__(self, index):
            if self.calls > 100:
                raise OSError("bad sector")
            return super().__getitem__(index)

    before = threading.active_count()
    loader = ShuffledBatches(Failing(np.arange(10**4)), 8, memory=10**4)
    for _ in loader:
        assert threading.active_count() == before + 1
        break
    assert threading.active_count() == before
    with pytest.raises(OSError, match="bad sector"):
        list(loader)
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"x": np.ones(5), "y": np.ones(4)}}, r"equally long .*data\['y'\]\": 4"),
        ({"data": (np.ones(5), [1] * 5)}, r"data\[1\] needs shape"),
        ({"batch_size": 0}, "batch_size .* got 0"),
        ({"world_size": 2}, "needs a seed"),
        ({"rank": 2, "world_size": 2, "seed": 0}, "rank .* from 0 to 1, got 2"),
        ({"batch_size": 1, "world_size": 2, "seed": 0}, "5 samples cannot give 2"),
        ({"batch_size": 9, "drop_last": True}, "5 samples cannot"),
        ({"mask": np.zeros(5, bool)}, "0 samples cannot"),
        ({"workers": -1}, "workers .* got -1"),
        ({"transform": 1}, "transform must be callable, got a int"),
        ({"mask": [3, 3]}, "1 repeated"),
        ({"mask": np.ones(4, bool)}, r"mask has the shape \(4,\)"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShuffledBatches(**{"data": np.ones(5), "batch_size": 2, **options})


def test_it_warns_only_if_mixing_suffers_or_a_chunk_is_cut(recwarn):
    data = Counted(np.zeros((10**5, 8)), (1000, 8))
    ShuffledBatches(data, 8, memory=(1, "MiB"), shuffle=False)
    ShuffledBatches(Counted(data.data[:4000], (1000, 8)), 8, memory=(1, "MiB"))
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match="memory is too small"):
        ShuffledBatches(data, 8, memory=10**5, shuffle=False)


def test_unshuffled_ranks_need_no_seed():
    assert order(ShuffledBatches(np.arange(4), 2, shuffle=False, rank=1, world_size=2)) == [2, 3]


def test_data_that_fits_is_read_in_one_call():
    data = Counted(np.arange(1000), (10,))
    assert (sorted(order(ShuffledBatches(data, 8))), data.calls) == (list(range(1000)), 1)


def test_leaving_the_loop_does_not_wait_for_the_next_buffer(monkeypatch):
    class Held(Counted):
        def __getitem__(self, index):
            if self.calls == first_buffer:  # Go on only once the loop is being left.
                reading.set()
                leaving.wait(10)
            return super().__getitem__(index)

    monkeypatch.setattr(f"{MODULE}.wait", lambda reads, _: leaving.set() or wait(reads))
    first_buffer, reading, leaving = 64, threading.Event(), threading.Event()
    data = Held(np.arange(6400), (10,))
    for _ in ShuffledBatches(data, 8, memory=640 * 40):
        assert reading.wait(10)
        break
    assert data.calls == first_buffer + 1


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("collector", ["a reader", "the caller, under a lock"])
def test_a_pass_that_the_collector_frees_ends_quietly(collector, workers, monkeypatch):
    class Locked(Counted):
        def __getitem__(self, index):
            if index[0].start >= 640:  # The second buffer.
                reading.set()
                with lock:
                    gc.collect(0)
            return self.data[index]

    monkeypatch.setattr(f"{MODULE}._CLOSE_SECONDS", 0.01)
    monkeypatch.setattr("sys.unraisablehook", (errors := []).append)
    reading, lock, others = threading.Event(), threading.Lock(), set(threading.enumerate())
    options = {"shuffle": False, "memory": 640 * 40, "workers": workers}
    gc.disable()
    try:
        with lock:
            cycle = [iter(ShuffledBatches(Locked(np.arange(6400), (10,)), 8, **options))]
            cycle.append(cycle)
            next(cycle[0])
            assert reading.wait(10)
            del cycle
            if collector != "a reader":
                gc.collect(0)
        while set(threading.enumerate()) != others:
            time.sleep(0.001)
    finally:
        gc.enable()
    assert errors == []


@pytest.mark.parametrize("kind", ["bytes", "ragged", "record", "numpy's"])
def test_texts_and_ragged_rows_stay_inside_the_budget(kind):
    h5py = pytest.importorskip("h5py")
    texts = np.array(["x" * (row % 7 * 3000) for row in range(400)], object)
    with h5py.File(io.BytesIO(), "w") as file:
        if kind == "numpy's":  # As zarr gives them.
            data = Counted(texts.astype(pytest.importorskip("numpy", "2").dtypes.StringDType()))
        elif kind == "ragged":
            data = file.create_dataset("x", (400,), h5py.vlen_dtype("u1"))
            for row, text in enumerate(texts):
                data[row] = np.ones(len(text), "u1")
        elif kind == "record":
            fields = [("label", "i4"), ("text", h5py.string_dtype())]
            data = file.create_dataset("x", data=np.array(list(enumerate(texts)), fields))
        else:
            data = file.create_dataset("x", data=texts, dtype=h5py.string_dtype())
        loader = ShuffledBatches(data, 4, seed=0, memory=(2, "MiB"))
        assert peak_of(lambda: sum(map(len, loader))) < 2 * 2**20


def test_short_names_beside_the_samples_leave_the_order_of_the_earlier_releases():
    names = Counted(np.array([f"name {row}" for row in range(2000)], object))
    loader = ShuffledBatches((Zeros((2000, 256), None), names), 8, seed=0, memory=340_000)
    assert zlib.crc32(str(order(batch for _, batch in loader)).encode()) == 1394849296


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_a_seed_gives_the_order_of_the_first_release_with_any_workers(workers):
    data = Counted(np.arange(5000), (7,))
    options = {"seed": 3, "mask": np.arange(5000) % 5 > 0, "rank": 1, "world_size": 2}
    loader = ShuffledBatches(data, 64, memory=20_000, workers=workers, **options)
    whole = ShuffledBatches(data, 64, seed=3, workers=workers)
    found = [zlib.crc32(str(order(each)).encode()) for each in (loader, loader, whole)]
    assert found == [1338818239, 225658364, 3198841804]


@pytest.mark.filterwarnings("ignore:memory is too small")
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_a_loaded_position_gives_the_rest_of_its_epoch_and_then_the_next(seed, shuffle, drop):
    def new_loader():
        return ShuffledBatches(np.arange(length), size, shuffle=shuffle, drop_last=drop, **options)

    rng = np.random.default_rng(seed)
    length, size = int(rng.integers(30, 90)), int(rng.integers(2, 9))
    options = {"memory": int(rng.choice([0, 999, 10**6])), "workers": int(rng.integers(3))}
    options |= {"seed": 0, "rank": seed % 3, "world_size": 3} if seed % 2 else {}
    loader, resumed = new_loader(), new_loader()
    list(loader)
    batches = iter(loader)
    for _ in range(rng.integers(len(loader) + 1)):
        next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(1)
    np.testing.assert_equal([list(resumed), list(resumed)], [list(batches), list(loader)])
    assert resumed.state_dict() == loader.state_dict()


def test_the_stored_sample_of_version_1_still_loads():
    state = {"version": 1, "epoch": 2, "used": 3, "seed": "5", "order": 609436976}
    loader, alone = ShuffledBatches(np.arange(9), 2), ShuffledBatches(np.arange(9), 2, seed=5)
    loader.load_state_dict(state)
    alone.set_epoch(2)
    assert order(loader) == order(alone)[6:]
    with pytest.warns(RuntimeWarning, match="in version 1, or other settings"):
        ShuffledBatches(np.arange(9), 3).load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="so the rest of its epoch"):
        ShuffledBatches(np.arange(9), 2, seed=5, world_size=2).load_state_dict(state)
    with pytest.raises(ValueError, match="format version 3"):
        loader.load_state_dict({**state, "version": 3})


def test_so_does_that_of_version_2():
    settings = {"drop_last": False, "memory": 2**28}
    state = {"version": 2, "epoch": 2, "used": 1, "seed": "5", "order": 2422270164}
    state |= {"elastic": True, "world_size": 2, "batch_size": 3, **settings}
    state |= {"earlier": [{"world_size": 3, "batch_size": 2, "used": 2, **settings}]}
    found = []
    for ranks, size in (2, 3), (1, 4):
        loader = ShuffledBatches(np.arange(24), size, seed=5, world_size=ranks)
        loader.load_state_dict(state)
        assert (loader.state_dict() == state) == (ranks == 2)
        found.append(order(loader))
    assert found == [[17, 11, 2], [6, 22, 11, 17, 7, 2]]


def all_ranks(data, ranks, state=None, **options):
    loaders = [ShuffledBatches(data, rank=r, world_size=ranks, **options) for r in range(ranks)]
    for loader in loaders:
        loader.set_epoch(1)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.mark.filterwarnings("ignore:memory is too small")
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_each_sample_comes_once_however_often_the_ranks_change(seed, shuffle, drop):
    rng = np.random.default_rng(seed)
    data = Counted(np.arange(rng.integers(60, 150)), (int(rng.integers(1, 9)),))
    flags = rng.random(data.shape) < rng.choice([0.7, 1])
    seen, state = [], None
    for is_last in False, False, False, True:
        ranks = int(rng.integers(1, 5))
        options = {"shuffle": shuffle, "drop_last": drop, "mask": flags, "seed": 0, "workers": 0}
        options |= {"batch_size": rng.integers(2, 6), "memory": rng.choice([200, 999, 10**6])}
        calls = data.calls
        loaders = all_ranks(data, ranks, state, **options)
        assert data.calls == calls
        passes = [iter(loader) for loader in loaders]
        steps = None if is_last else rng.integers(5)
        used = [list(itertools.islice(each, steps)) for each in passes]
        assert len({len(batches) for batches in used}) == 1
        seen += [sample for batches in used for batch in batches for sample in batch]
        state = loaders[rng.integers(ranks)].state_dict()
        assert state["world_size"] == ranks
        if state["epoch"] == 2:
            break
        twin = all_ranks(data, ranks, state, **options)[-1]  # The same ranks keep their order.
        np.testing.assert_equal(list(twin), list(passes[-1]))
    assert len(set(seen)) == len(seen) == flags[seen].sum()
    assert flags.sum() - len(seen) < (20 if drop else ranks)
    fresh = all_ranks(data, ranks, **options)[0]
    fresh.set_epoch(2)
    assert order(loaders[0]) == order(fresh)


@pytest.mark.parametrize(("used", "left"), [(0, 7), (1, 5), (3, 2), (4, 0)])
def test_only_a_tail_of_fewer_samples_than_ranks_is_left_out(used, left):
    (old,) = all_ranks(np.arange(21), 1, batch_size=5, seed=0)
    list(itertools.islice(old, used))
    for loader in all_ranks(np.arange(21), 3, old.state_dict(), batch_size=1, seed=0):
        assert list(map(len, loader)) == [1] * left


@pytest.mark.parametrize("ran_out", [False, True])
def test_an_epoch_that_has_ended_stays_so_with_another_world_size(ran_out):
    options = {"seed": 0, "drop_last": True}
    old = all_ranks(np.arange(29), 3, batch_size=5, **options)[0]
    list(itertools.islice(old, len(old) + ran_out))
    (new,) = all_ranks(np.arange(29), 1, old.state_dict(), batch_size=2, **options)
    fresh = ShuffledBatches(np.arange(29), 2, **options)
    fresh.set_epoch(2)
    assert ran_out or list(new) == []
    assert order(new) == order(fresh)


@pytest.mark.parametrize("change", [{"seed": 1}, {"shuffle": False}, {"mask": np.arange(30) > 0}])
def test_another_order_gets_a_warning_but_not_between_epochs(change):
    options = {"batch_size": 2, "seed": 0}
    old = all_ranks(np.arange(30), 3, **options)[0]
    all_ranks(np.arange(30), 2, old.state_dict(), **options | change)
    next(iter(old))
    between = all_ranks(np.arange(30), 1, old.state_dict(), **options)[0]
    for state in old.state_dict(), between.state_dict():
        with pytest.warns(RuntimeWarning, match="another seed, shuffle, mask or data"):
            all_ranks(np.arange(30), 2, state, **options | change)


def test_a_checkpoint_resumes_it_without_reading_the_used_buffers(tmp_path):
    pytest.importorskip("torch")
    kit = pytest.importorskip("trainkit_estimator")

    def run(path, until=None):
        data, seen = Counted(np.arange(6400), (10,)), []
        loader = ShuffledBatches(data, 64, memory=640 * 40, transform=jitter, seed=0)
        checkpoint = kit.Checkpoint(path, {}, seed=0, every=10)
        for _ in checkpoint.epochs(2):
            for batch in checkpoint.batches(loader):
                if checkpoint.step == until:
                    return None
                seen.append(batch.tolist())
        return seen, len(data.reads)

    def jitter(batch):
        return batch + np.random.rand()

    run(tmp_path / "run.pt", until=195)
    assert run(tmp_path / "run.pt") == (run(None)[0][190:], 64)


def test_workers_read_at_the_same_time_and_with_none_the_caller_does():
    class Meeting(Counted):
        def __getitem__(self, index):
            if threading.get_ident() not in readers:
                readers.add(threading.get_ident())
                barrier.wait()
            return self.data[index]

    for workers in 4, 0:
        readers, barrier = set(), threading.Barrier(workers or 1, timeout=20)
        list(ShuffledBatches(Meeting(np.arange(6400), (10,)), 8, memory=25600, workers=workers))
        assert (len(readers), threading.get_ident() in readers) == (workers or 1, not workers)


def test_small_labels_in_one_chunk_are_decoded_once_and_large_ones_are_not_held():
    labels = Counted(np.arange(20_000), (20_000,))
    data = Zeros((20_000, 256), (16, 256)), labels
    found = order(y for _, y in ShuffledBatches(data, 128, memory=(2, "MiB")))
    assert (sorted(found), labels.calls) == (list(range(20_000)), 1)
    loader = ShuffledBatches((Zeros((20_000, 256), None), labels), 128, memory=500_000, workers=0)
    next(iter(loader))
    assert labels.calls > 32


@pytest.mark.parametrize("length", [50, 150])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Concatenated([data])])
def test_an_array_that_has_changed_its_length_is_an_error(length, wrap):
    with stored("zarr", np.arange(100), (10,)) as data:
        loader = ShuffledBatches(wrap(data), 8)
        data.resize((length,))
        with pytest.raises(ValueError, match=rf"has grown or shrunk to \(?{length}"):
            iter(loader)


def test_so_is_one_that_shrinks_in_a_pass():
    data = Counted(np.arange(1000))
    batches = iter(ShuffledBatches(data, 8, shuffle=False, memory=4000, workers=0))
    next(batches)
    data.data, data.shape = data.data[:500], (500,)
    with pytest.raises(ValueError, match="shrunk to 500"):
        list(batches)


def test_each_chunk_of_concatenated_files_is_read_once():
    files = [Counted(part, (10,)) for part in np.split(np.arange(5000), [1003, 1003, 2777])]
    assert sorted(order(ShuffledBatches(Concatenated(files), 8, memory=20_000))) == list(
        range(5000)
    )
    assert {count for file in files for count in file.reads.values()} == {1}
