import collections
import itertools
import types

import numpy as np
import pytest
import torch

from trainkit_estimator import (
    AdhocTransform,
    Identity,
    InferenceDataLoader,
    SampleWindows,
    TrainDataLoader,
)

from .models import Stream, new_net, quiet, same_weights, table


def numbered(count):
    return [{"id": i, "target": [1.0, 2.0]} for i in range(count)]


def ids(loader):
    return [i for batch in loader for i in batch["id"].tolist()]


class Keep(Identity):
    def __init__(self, wanted):
        self.wanted = wanted

    def __call__(self, entries, is_train):
        return (entry for entry in entries if entry["id"] in self.wanted)


each_kind = pytest.mark.parametrize("kind", [list, Stream])
each_transform = pytest.mark.parametrize("transform", [Identity(), SampleWindows(1, 1)], ids=type)


@each_kind
@each_transform
def test_one_pass_has_each_entry_once_in_a_new_order(kind, transform):
    loader = TrainDataLoader(kind(numbered(50)), transform, 8, None, None)
    first, second = ids(loader), ids(loader)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert [len(batch["id"]) for batch in loader] == [8] * 6 + [2]


@each_kind
@each_transform
@pytest.mark.parametrize("size", [3, 10, 100])
def test_a_fixed_epoch_has_full_batches_and_favours_no_entry(kind, transform, size):
    loader = TrainDataLoader(kind(numbered(size)), transform, 8, None, 4)
    assert [len(batch["id"]) for batch in loader] == [8] * len(loader) == [8] * 4
    loader.set_epoch(0)
    counts = collections.Counter(ids(loader))
    assert set(counts.values()) <= {32 // size, 32 // size + 1}


def test_the_length_of_a_pass_is_given_only_where_it_is_known():
    assert len(TrainDataLoader(numbered(50), Identity(), 8, None, None)) == 7
    for data, transform in (Stream(numbered(9)), Identity()), (numbered(9), Keep([1])):
        with pytest.raises(TypeError, match="set num_batches_per_epoch"):
            len(TrainDataLoader(data, transform, 8, None, None))


def test_an_epoch_draws_from_all_of_a_huge_dataset_and_reads_only_what_it_draws():
    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, row):
            reads.append(row)
            return {"id": row}

    reads = []
    torch.manual_seed(0)
    drawn = ids(TrainDataLoader(Huge(), Identity(), 10, None, 10))
    assert drawn == reads
    assert {row * 4 // 10**12 for row in drawn} == {0, 1, 2, 3}


def test_short_epochs_continue_through_a_long_stream():
    loader = TrainDataLoader(Stream(numbered(6000)), Identity(), 100, None, 10)
    drawn = [i for _ in range(6) for i in ids(loader)]
    assert sorted(drawn) == list(range(6000))
    assert np.std(drawn[:100]) > 500


def test_a_stream_may_refill_the_entry_that_it_yielded():
    class Refilling:
        def __iter__(self):
            entry = {"id": np.zeros((), int)}
            for entry["id"][...] in range(9):
                yield entry

    assert sorted(ids(TrainDataLoader(Refilling(), Identity(), 4, None, None))) == list(range(9))


@each_kind
@pytest.mark.parametrize("batches", [None, 3])
@pytest.mark.parametrize(
    "transform", [Keep([]), Keep([]) + SampleWindows(1, 1), SampleWindows(1, 1) + Keep([])]
)
def test_a_transformation_that_drops_everything_is_an_error(kind, batches, transform):
    with pytest.raises(ValueError, match=r"drop(s|ped) them all"):
        ids(TrainDataLoader(kind(numbered(5)), transform, 2, None, batches))


@each_kind
def test_a_transformation_that_drops_nearly_everything_still_fills_the_epoch(kind):
    assert ids(TrainDataLoader(kind(numbered(2000)), Keep([77]), 2, None, 2)) == [77] * 4


def test_a_stream_that_does_not_start_again_is_an_error():
    with pytest.raises(ValueError, match="does not start again"):
        ids(TrainDataLoader(Stream(iter(numbered(5))), Identity(), 2, None, 9))


def test_a_batch_holds_tensors_of_the_right_types_and_labels_as_lists():
    entry = {
        "real": [1.5],
        "whole": np.int32(2),
        "pixels": np.ones(2, np.uint8),
        "flag": True,
        "tensor": torch.ones(2, dtype=torch.float64),
        "name": "a",
        "nothing": None,
    }
    first, last = InferenceDataLoader([entry] * 3, Identity(), 2, None)
    assert [getattr(value, "dtype", value) for value in first.values()] == [
        *(torch.float32, torch.int64, torch.uint8, torch.bool, torch.float32),
        *(["a", "a"], [None, None]),
    ]
    assert last["real"].tolist() == [[1.5]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": [1, 2, 3]}, r"has shape \(3,\), but entry 4 has shape \(2,\)"),
        ({"x": "two"}, "has labels, but entry 4 has shape"),
        ({}, "is missing"),
    ],
)
def test_entries_that_cannot_stack_are_named(odd, message):
    with pytest.raises(ValueError, match=f"'x' of entry 5 {message}"):
        list(InferenceDataLoader([{"x": [1, 2]}] * 5 + [odd], Identity(), 4, None))


def test_inference_takes_a_generator_once():
    loader = InferenceDataLoader(({"id": i} for i in range(5)), Identity(), 2, None)
    assert ids(loader) == list(range(5))
    with pytest.raises(TypeError, match="only once"):
        iter(loader)


def test_an_endless_stream_trains():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"id": i} for i in itertools.count())

    assert len(set(ids(TrainDataLoader(Endless(), Identity(), 4, None, 5)))) == 20


@pytest.mark.parametrize(("data", "message"), [([], "is empty"), (iter([{}]), "only once")])
def test_a_training_loader_refuses_an_unusable_dataset_at_once(data, message):
    with pytest.raises((TypeError, ValueError), match=f"dataset .*{message}"):
        TrainDataLoader(data, Identity(), 2, None, 2)


def test_inference_refuses_one_entry_for_a_dataset():
    with pytest.raises(TypeError, match="put it in a list"):
        iter(InferenceDataLoader({"x": 1}, Identity(), 2, None))


@each_transform
def test_a_stream_with_a_length_is_neither_indexed_nor_read_ahead(transform):
    class Sized(Stream):
        def __len__(self):
            return 10_000

        def __iter__(self):
            return (reads.append(1) or entry for entry in self.entries)

    reads = []
    assert len(ids(TrainDataLoader(Sized(numbered(10_000)), transform, 2, None, 2))) == 4
    assert len(reads) < 5000


def test_a_pass_over_windows_counts_the_series_that_reach_them():
    loader = TrainDataLoader(numbered(50), Keep(range(9)) + SampleWindows(1, 1), 4, None, None)
    assert len(loader) == len(list(loader)) == 3


def test_a_step_that_keeps_few_windows_at_random_still_fills_the_epoch():
    class Rare(Identity):
        def __call__(self, entries, is_train):
            return (entry for entry in entries if next(counter) % 100 == 99)

    counter = itertools.count()
    assert ids(TrainDataLoader(numbered(1), SampleWindows(1, 1) + Rare(), 2, None, 2)) == [0] * 4


def test_with_no_seed_the_order_follows_torchs_rng():
    orders = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        orders.append(ids(TrainDataLoader(numbered(50), Identity(), 8, None, None)))
    assert orders[0] == orders[1] != orders[2]


def test_a_stream_continues_after_an_error():
    class Flaky(Stream):
        def __iter__(self):
            if next(passes) == 1:
                raise OSError("lost")
            return super().__iter__()

    passes = itertools.count()
    loader = TrainDataLoader(Flaky(numbered(4)), Identity(), 2, None, 2)
    with pytest.raises(OSError, match="lost"):
        ids(loader)
    assert sorted(ids(loader)) == [0, 1, 2, 3]


@pytest.mark.skipif(not hasattr(torch, "uint64"), reason="this torch has no uint64")
def test_a_large_unsigned_id_keeps_its_value():
    assert ids(InferenceDataLoader([{"id": np.uint64(2**63)}], Identity(), 1, None)) == [2**63]


def test_batches_go_to_the_device():
    (batch,) = InferenceDataLoader(numbered(2), Identity(), 2, "meta")
    assert batch["target"].is_meta


def test_inference_is_lazy_and_whole_on_every_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = InferenceDataLoader([*numbered(4), {}], SampleWindows(1, 1), 2, None)
    assert ids(itertools.islice(loader, 2)) == [0, 1, 2, 3]


def test_a_stream_is_not_read_again_for_the_epoch_that_comes_next():
    class Counting(Stream):
        def __iter__(self):
            starts.append(1)
            return super().__iter__()

    starts = []
    loader = TrainDataLoader(Counting(numbered(50)), Identity(), 2, None, 2)
    starts.clear()
    for epoch in range(5):
        loader.set_epoch(epoch)
        assert len(ids(loader)) == 4
    assert len(starts) == 1


def test_a_trainers_seed_chooses_the_order():
    nets = [new_net() for _ in range(2)]
    for seed, net in enumerate(nets):
        quiet(seed=seed)(net, None, TrainDataLoader(table(), Identity(), 4, None, 5))
    assert not same_weights(*nets)


def test_a_step_that_yields_no_dict_is_named_with_its_entry():
    class Unwrap(Identity):
        def __call__(self, entries, is_train):
            return (entry["id"] or entry for entry in entries)

    with pytest.raises(TypeError, match="must yield dicts, got 1 for entry 1"):
        list(InferenceDataLoader(numbered(2), Unwrap(), 2, None))


@pytest.mark.parametrize("rank", ["0", "2"])
def test_no_rank_gets_a_last_batch_that_another_would_lack(rank, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "3")
    loader = TrainDataLoader(numbered(14), Identity(), 2, None, None)
    assert len(ids(loader)) == 2 * len(loader) == 4


def test_an_epoch_smaller_than_the_dataset_repeats_no_entry():
    assert len(set(ids(TrainDataLoader(numbered(50), Identity(), 7, None, 7)))) == 49


def test_torchs_two_kinds_of_dataset_are_told_apart():
    class Indexed(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, row):
            return {"id": row}

    class Streamed(torch.utils.data.IterableDataset):
        __len__ = Indexed.__len__

        def __iter__(self):
            return iter(numbered(3))

    for data in Indexed(), Streamed():
        assert ids(InferenceDataLoader(data, Identity(), 2, None)) == [0, 1, 2]
        assert sorted(ids(TrainDataLoader(data, Identity(), 2, None, None))) == [0, 1, 2]


def test_a_group_that_no_launcher_started_gives_the_rank(monkeypatch):
    for name, value in ("is_initialized", True), ("get_rank", 1), ("get_world_size", 2):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "gloo")
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_: None)
    assert len(ids(TrainDataLoader(numbered(12), Identity(), 2, None, None))) == 6


@each_kind
@pytest.mark.parametrize("batches", [None, 3])
@pytest.mark.parametrize(
    "transform",
    [Identity(), SampleWindows(1, 1), SampleWindows(1, 1) + Identity(), Keep(range(0, 20, 2))],
    ids=["identity", "windows", "after windows", "filter"],
)
def test_a_new_loader_continues_from_any_state_of_another(kind, transform, batches):
    def new_loader():
        return TrainDataLoader(kind(numbered(20)), transform, 4, None, batches)

    def drawn(loader, epochs):
        for epoch in epochs:
            torch.manual_seed(epoch)
            loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch["id"].tolist(), loader.state_dict()

    with torch.random.fork_rng(devices=[]):
        whole = list(drawn(new_loader(), range(3)))
        for place, (epoch, _, state) in enumerate(whole, 1):
            other = new_loader()
            other.load_state_dict(state)
            assert list(drawn(other, range(epoch, 3))) == whole[place:]


def test_a_state_from_the_end_of_a_pass_starts_the_next():
    loader = TrainDataLoader(Stream(numbered(20)), Identity(), 4, None, 2)
    other = TrainDataLoader(Stream(numbered(20)), Identity(), 4, None, 2)
    ids(loader)
    other.load_state_dict(loader.state_dict())
    assert ids(other) == ids(loader)


@pytest.mark.parametrize(
    "more",
    [
        {"version": 1},
        {"version": 2, "elastic": True, "taken": 2, "plan": (2, None), "buffer": None},
    ],
)
def test_the_stored_sample_of_the_loaders_state_still_loads(more):
    loader = TrainDataLoader([{"x": x} for x in range(6)], Identity(), 2, None, None)
    state = {"epoch": 1, "used": 1, "epoch_seed": 900450186894289455, "stream_seed": None}
    loader.load_state_dict(state | more)
    assert [batch["x"].tolist() for batch in loader] == [[3, 4], [2, 0]]


@pytest.mark.parametrize("count", [3, None])
def test_a_stream_whose_held_back_entries_come_out_otherwise_is_told(count):
    def new_loader():
        noise = AdhocTransform(lambda entry: {**entry, "id": rng.random() * (entry["id"] == 7)})
        return TrainDataLoader(Stream(numbered(20)), noise, 2, None, count)

    rng = np.random.default_rng(0)
    first, second = new_loader(), new_loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="The stream gives other entries"):
        iter(second)


@each_transform
def test_a_slice_of_a_pandas_series_is_read_by_place(transform):
    entries = pytest.importorskip("pandas").Series(numbered(14))[10:]
    assert sorted(ids(TrainDataLoader(entries, transform, 2, None, None))) == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "values",
    [
        [2**62 + 1, 2**63 + 1],
        [2**62 + 1, np.nan],
        [[-1, 2**63 + 1]],
        [torch.tensor(2**62 + 1), 0.5],
    ],
)
@each_transform
def test_integers_that_would_be_rounded_are_refused(values, transform):
    data = [{"id": value, "target": [1, 2]} for value in values]
    with pytest.raises(ValueError, match=r"'id' of entry 0 holds \d+, which shares no integer"):
        list(InferenceDataLoader(data, transform, 2, None))


def test_large_integers_of_one_type_and_large_floats_are_kept():
    data = [{"id": 2**62 + 1, "size": 2.0**70}, {"id": 1, "size": 1}]
    (batch,) = InferenceDataLoader(data, Identity(), 2, None)
    assert (batch["id"].tolist(), batch["size"].tolist()) == ([2**62 + 1, 1], [2.0**70, 1])


def in_object_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: [x], lambda held: held[0]),
        (lambda x: {"a": (1, [x])}, lambda held: held["a"][1][0]),
        (lambda x: types.SimpleNamespace(a=x), lambda held: held.a),
        (in_object_array, lambda held: held[0]),
    ],
)
@pytest.mark.parametrize("make", [np.array, torch.tensor, list])
def test_a_step_cannot_change_what_is_nested_in_the_callers_entry(wrap, unwrap, make):
    def spoil(entry):
        unwrap(entry["held"])[0] = 9
        return {"id": unwrap(entry["held"])[0]}

    values = make([1, 2])
    assert ids(InferenceDataLoader([{"held": wrap(values)}], AdhocTransform(spoil), 1, None)) == [9]
    assert values[0] == 1


def test_an_entry_may_hold_a_tree_whose_nodes_know_their_parent():
    root = types.SimpleNamespace(values=np.zeros(1))
    root.children = [types.SimpleNamespace(parent=root)]
    (entry,) = AdhocTransform(dict)([{"tree": root}], is_train=True)
    entry["tree"].values += 1
    assert (root.values.tolist(), entry["tree"].values.tolist()) == ([0], [1])


def test_an_object_whose_copy_needs_arguments_is_shared():
    class File:
        def copy(self, target):
            raise AssertionError(target)

    labels = [File(), dict]
    (entry,) = AdhocTransform(dict)([{"labels": labels}], is_train=True)
    assert entry["labels"] == labels
    assert entry["labels"] is not labels


class Jitter(Identity):
    """Adds a random number, and drops some entries: the loader cannot know how many are left."""

    def __call__(self, entries, is_train):
        return ({"id": e["id"] + np.random.rand()} for e in entries if torch.rand(()) < 0.8)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("count", [9, None])
@pytest.mark.parametrize(
    "transform", [Jitter(), AdhocTransform(lambda entry: {"id": entry["id"] + np.random.rand()})]
)
def test_random_transforms_depend_only_on_the_seed_and_the_position(kind, count, transform):
    first, second = (TrainDataLoader(kind(numbered(600)), transform, 50, None, count) for _ in "12")
    taken = iter(first)
    assert len(ids(itertools.islice(taken, 6))) == 300
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(taken) != []


@pytest.mark.parametrize("kept", [0.3, 1])
def test_a_stream_of_one_entry_gets_new_random_numbers_in_each_pass(kept):
    class One:
        def __iter__(self):
            yield {}

    def sample(entries, is_train):
        return ({"x": x} for _ in entries if (x := np.random.rand()) < kept)

    torch.manual_seed(0)
    (batch,) = TrainDataLoader(One(), sample, 50, None, 1)
    assert len(batch["x"].unique()) == 50
