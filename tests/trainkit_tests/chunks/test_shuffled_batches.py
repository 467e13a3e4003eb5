import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from trainkit_chunks import ShuffledBatches

from .storage import KINDS, Counted, Zeros, peak_of, ramp, stored


def order(batches):
    return np.concatenate(list(batches)).tolist()


@pytest.mark.filterwarnings("ignore:memory is too small")
@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, 2**32), st.integers(1, 3), st.booleans(), st.booleans())
def test_the_ranks_share_out_each_sample_once_in_equally_many_batches(seed, ranks, shuffle, drop):
    rng = np.random.default_rng(seed)
    length, size, height = (int(rng.integers(2, most)) for most in (200, 9, 30))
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

    def shutdown(pool, wait, real=ThreadPoolExecutor.shutdown):
        leaving.set()
        real(pool, wait)

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown)
    first_buffer, reading, leaving = 64, threading.Event(), threading.Event()
    data = Held(np.arange(6400), (10,))
    for _ in ShuffledBatches(data, 8, memory=640 * 40):
        assert reading.wait(10)
        break
    assert data.calls == first_buffer + 1
