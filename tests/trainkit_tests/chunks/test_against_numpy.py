"""Views and `map_chunks` against numpy indexing, over random arrays, storage and settings."""

import io
import threading
import types
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkit_chunks import Concatenated, MaskedView, ShuffledBatches, imap_chunks, map_chunks

from .storage import KINDS, LAZY_KINDS, UNKNOWN_KINDS, Counted, contents, ramp, stored, uneven

pytestmark = pytest.mark.filterwarnings("ignore:(cache|memory) is too small")

MOST_CELLS = 150  # A case may take a call for each cell, so a few large ones would take all time.


def quick(examples):
    return settings(derandomize=True, database=None, deadline=None, max_examples=examples)


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ndim = rng.choice([1, 2, 2, 3, 3, 3, 4])
    shape = rng.integers(1, 8, ndim)
    while shape.prod() > MOST_CELLS:
        shape = rng.integers(1, 8, ndim)
    shape = tuple(shape.tolist())
    axis = int(rng.integers(len(shape)))
    grid = shape[:axis] + shape[axis + 1 :]
    flags = np.asarray(rng.random(grid) < rng.choice([0.1, 0.5, 0.9]))
    kind = rng.choice(["none", "none", "flags", "flags", "lists", "sorted"]) if grid else "none"
    mask = {"none": None, "flags": flags}.get(kind)
    if kind in ("lists", "sorted"):
        order = rng.permutation(flags.sum()) if kind == "lists" else slice(None)
        mask = tuple(indices[order] for indices in flags.nonzero())
    return types.SimpleNamespace(
        rng=rng,
        values=ramp(*shape),
        axis=axis,
        mask=mask,
        selected=np.ones(grid, bool) if mask is None else flags,
        chunks=tuple(int(rng.integers(1, extent + 1)) for extent in shape),
        part=draw(st.just(slice(None)) | st.slices(shape[axis])),
        rows=int(rng.choice([1, 2, 3, 5, 8, 20, 1000])),
        memory=int(rng.choice([0, 200, 1000, 5000, 10**7])),
        workers=int(rng.choice([1, 1, 3])),
        order=str(rng.choice(["C", "C", "storage"])),
    )


def view_of(data, case, **options):
    options = {"nMca": case.rows, "cache": case.memory, "order": case.order, **options}
    return MaskedView(data, case.mask, mcaAxis=case.axis, mcaSlice=case.part, **options)


def check_reading(data, case, **options):
    by_row = np.moveaxis(case.values, case.axis, -1)[..., case.part]
    view, seen = view_of(data, case, **options), np.zeros(case.selected.shape, int)
    blocks = list(view.items("select"))
    for ((index, shape), block), ((whole, whole_shape), _) in zip(blocks, view.items()):
        assert 0 < len(block) <= case.rows
        assert np.array_equal(block.reshape(*shape, view.nChan), by_row[index])
        assert case.values[whole].shape == whole_shape
        assert np.array_equal(np.sort(case.values[whole], None), np.sort(block, None))
        seen[index] += 1
    assert np.array_equal(seen, case.selected)
    if case.order == "C" and blocks:
        expected = by_row[... if case.mask is None else case.mask]
        assert np.array_equal(np.concatenate([b for _, b in blocks]).ravel(), expected.ravel())
    for _, block in blocks:
        block += 1
    assert np.array_equal(contents(data), case.values)


def check_writing(data, case):
    expected, share = case.values.copy(), case.rng.choice([0.2, 1])
    by_row = np.moveaxis(expected, case.axis, -1)[..., case.part]
    last = case.rng.choice([0, 2, 10**6, 10**6])
    with view_of(data, case, readonly=False, dtype=case.rng.choice(["f4", "f8"])) as view:
        for count, ((index, shape), block) in enumerate(view.items("select")):
            edits = case.rng.integers(1, 9, block.shape) * (case.rng.random(block.shape) < share)
            block += edits
            by_row[index] += edits.reshape(*shape, view.nChan)
            if count == last:
                break
    assert np.array_equal(contents(data), expected)
    return expected


def check_mapping(data, case, before):
    options = {"axis": case.axis, "mask": case.mask, "memory": case.memory, "workers": case.workers}
    sums = map_chunks(lambda block: block.sum(1), data, **options)
    assert np.array_equal(sums, before.sum(case.axis) * case.selected)

    found = np.zeros(case.selected.shape)
    options |= {"rows": case.rows}
    for index, block in imap_chunks(np.asarray, data, window=case.part, **options):
        assert 0 < len(block) <= case.rows
        found[index] += 1 + block @ np.arange(block.shape[1])
    by_row = np.moveaxis(before, case.axis, -1)[..., case.part]
    assert np.array_equal(found, (1 + by_row @ np.arange(by_row.shape[-1])) * case.selected)

    selected = np.expand_dims(case.selected, case.axis)
    ends = map_chunks(lambda block: block[:, [0, -1]], data, **options)
    assert np.array_equal(ends, before.take([0, -1], case.axis) * selected)

    out = Counted(np.full(sums.shape, -1), case.chunks[: sums.ndim])
    assert map_chunks(lambda block: block.sum(1), data, out, **options) is out
    assert np.array_equal(out.data, np.where(case.selected, sums, -1))

    assert map_chunks(lambda block: block[:, ::-1], data, data, **options) is data
    expected = np.where(selected, np.flip(before, case.axis), before)
    assert np.array_equal(contents(data), expected)

    map_chunks(lambda block: block.cumsum(1), data, data, window=case.part, **options)
    window = np.moveaxis(expected, case.axis, -1)[..., case.part]
    window[...] = np.where(case.selected[..., None], window.cumsum(-1), window)
    assert np.array_equal(contents(data), expected)


def check_all(data, case):
    check_reading(data, case)
    check_mapping(data, case, check_writing(data, case))


@pytest.mark.parametrize("kind", KINDS)
@quick(20)
@given(case=cases())
def test_real_storage_equals_numpy(kind, case):
    if kind in ("zarr", "tensorstore", "files"):  # Where each chunk costs a millisecond.
        case.chunks = tuple(max(size, 3) for size in case.chunks)
        case.rows, case.memory = max(case.rows, 8), max(case.memory, 5000)
    with stored(kind, case.values, case.chunks) as data:
        check_all(data, case)


@pytest.mark.parametrize("kind", LAZY_KINDS)
@quick(10)
@given(case=cases())
def test_lazy_arrays_are_read_as_numpy_does(kind, case):
    case.rows, case.memory = max(case.rows, 20), max(case.memory, 5000)
    with stored(
        kind,
        case.values,
        tuple(max(size, n // 2) for size, n in zip(case.chunks, case.values.shape)),
    ) as data:
        check_reading(data, case)
        sums = map_chunks(lambda block: block.sum(1), data, axis=case.axis, workers=case.workers)
        assert np.array_equal(sums, case.values.sum(case.axis))
        assert np.array_equal(next(iter(ShuffledBatches(data, 9, shuffle=False))), case.values)


@pytest.mark.parametrize("kind", UNKNOWN_KINDS)
@quick(10)
@given(case=cases())
def test_arrays_of_libraries_that_we_do_not_know_are_read_as_numpy_does(kind, case):
    case.rows, case.memory = max(case.rows, 8), max(case.memory, 1000)
    with stored(kind, case.values, case.chunks) as data:
        check_reading(data, case, dtype="f8")
        options = {"axis": case.axis, "mask": case.mask, "memory": case.memory, "dtype": "f8"}
        sums = map_chunks(lambda block: block.sum(1), data, workers=4, **options)
        assert np.array_equal(sums, case.values.sum(case.axis) * case.selected)
        batches = ShuffledBatches(data, 2, shuffle=False, memory=case.memory, workers=4)
        assert np.array_equal(np.concatenate(list(batches)), case.values)


@quick(80)
@given(cases())
def test_concatenated_arrays_equal_numpy_and_keep_their_chunks(case):
    cuts = np.sort(case.rng.integers(0, len(case.values) + 1, 2))
    heights = case.rng.choice([case.chunks[0], 2, 3], 3).tolist()
    pieces = zip(np.split(case.values, cuts), heights)
    parts = [Counted(part.copy(), (height, *case.chunks[1:])) for part, height in pieces]
    data = Concatenated(parts)
    options = {"axis": case.axis, "mask": case.mask, "memory": case.memory}
    for read in (
        lambda: list(view_of(data, case).items()),
        lambda: map_chunks(np.negative, data, **options),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read()
        assert caught or {n for p in parts for n in p.reads.values()} <= {1}
        for part in parts:
            part.reads.clear()
    part = slice(case.part.start, case.part.stop, abs(case.part.step or 1))
    index = (part, part)[: case.values.ndim]
    assert np.array_equal(data[index], case.values[index])
    check_all(data, case)


@quick(200)
@given(cases(), st.integers(1, 3))
def test_several_arrays_row_axes_results_and_ranks_equal_numpy(case, ranks):
    def chunked(values):
        even = tuple(int(case.rng.integers(1, extent + 1)) for extent in values.shape)
        kinds = None, even, even, uneven(case.rng, values.shape)
        return Counted(values, kinds[case.rng.integers(4)])

    def fn(block, other, scale):
        flat = block.reshape(len(block), case.values.size // selected.size)
        return {"sum": flat.sum(1) * scale, "same": block + other, "ends": flat[:, [0, -1]]}

    ndim = case.values.ndim
    axes = tuple(case.rng.permutation(ndim)[: case.rng.integers(1, ndim + 1)].tolist())
    by_row = np.moveaxis(case.values, axes, range(-len(axes), 0))
    grid = by_row.shape[: -len(axes)]
    selected = case.rng.random(grid) < (0.6 if grid and case.mask is not None else 1)
    flat, scale = by_row.reshape(*grid, -1), ramp(*grid)
    expected = {
        "sum": np.asarray(flat.sum(-1) * scale * selected),
        "same": 3 * case.values * np.expand_dims(selected, axes),
        "ends": np.moveaxis(flat[..., [0, -1]] * np.expand_dims(selected, -1), -1, min(axes)),
    }
    data = tuple(map(chunked, (case.values, 2 * case.values, scale)))
    data = (case.values, *data[1:]) if case.order == "storage" else data
    options = {"axis": axes, "mask": selected, "memory": case.memory, "workers": case.workers}
    np.testing.assert_equal(map_chunks(fn, data, **options), expected)

    out = {name: chunked(np.zeros_like(values)) for name, values in expected.items()}
    earlier = {name: set() for name in out}
    for rank in range(ranks):
        with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
            warnings.simplefilter("always")
            patch.setattr("trainkit_chunks._is_shareable", lambda array: True)  # `Counted`.
            assert map_chunks(fn, data, out, rank=rank, world_size=ranks, **options) is out
        for name, array in out.items():
            if array.chunks:
                assert not earlier[name] & set(array.writes)
                assert caught or case.memory < 10**7 or set(array.writes.values()) <= {1}
            earlier[name] |= set(array.writes)
            array.writes.clear()
    np.testing.assert_equal({name: array.data for name, array in out.items()}, expected)


@quick(100)
@given(cases(), st.sampled_from(["<f4", ">f8", "u1", ">i2", "<c8", "?"]), st.integers(0, 5))
def test_gzip_chunks_that_our_threads_decode_equal_h5pys(case, dtype, filters):
    h5py = pytest.importorskip("h5py")
    options = {"compression": "gzip", "shuffle": filters % 2, "fletcher32": filters == 4}
    options |= {"compression": "lzf"} if filters == 5 else {}
    options |= {"fillvalue": 1} if dtype not in ("<c8", "?") else {}
    values = (case.values % 100).astype(dtype)
    with h5py.File(io.BytesIO(), "w") as file, pytest.MonkeyPatch.context() as patch:
        data = file.create_dataset("x", values.shape, dtype, chunks=case.chunks, **options)
        data[case.chunks[0] :: 2] = values[case.chunks[0] :: 2]  # Still in HDF5's cache.
        if case.rows % 2 and filters < 4:  # A chunk that skipped its filters.
            raw = np.ones(case.chunks, dtype).tobytes()
            data.id.write_direct_chunk((0,) * values.ndim, raw, filter_mask=3)
            data.id.close()  # HDF5 itself misreads that chunk until then.
            data = file["x"]
        inflated, real = [], zlib.decompress
        patch.setattr(zlib, "decompress", lambda *a, **k: inflated.append(1) or real(*a, **k))
        patch.setattr("trainkit_chunks._INFLATE_BYTES", 0)
        found = map_chunks(np.copy, data, axis=case.axis, mask=case.mask, workers=2)
        expected = data[...]
        assert np.array_equal(found, expected * np.expand_dims(case.selected, case.axis))
        batches = ShuffledBatches(data, 9, shuffle=False, workers=2)
        assert np.array_equal(next(iter(batches)), expected)
        assert bool(inflated) == (filters < 4 and case.chunks[0] < len(values))


@quick(150)
@given(cases(), st.sampled_from(["<f4", ">f8", "u1", ">i2", "<c8"]), st.booleans(), st.booleans())
def test_gzip_chunks_that_our_threads_encode_are_read_back_by_h5py(case, dtype, shuffle, is_new):
    h5py = pytest.importorskip("h5py")
    values = (case.values % 100).astype(dtype)
    options = {"chunks": case.chunks, "compression": "gzip", "shuffle": shuffle}
    options |= {"maxshape": (None,) * values.ndim, "fillvalue": None if dtype == "<c8" else 7}
    chunks = tuple(case.rng.integers(1, 8, values.ndim).tolist())
    data = values if case.order == "C" else Counted(values, chunks)
    content = io.BytesIO()
    with h5py.File(content, "w") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkit_chunks._INFLATE_BYTES", 0)
        patch.setattr("trainkit_chunks._SAVE_SECONDS", case.rng.choice([1e-4, 1000]))
        out = file.create_dataset("x", values.shape, dtype, **options)
        fill = out.fillvalue
        if not is_new:
            out[...] = np.full_like(values, 101)
        settings = {"axis": case.axis, "mask": case.mask, "memory": case.memory, "rows": case.rows}
        map_chunks(np.copy, data, out, workers=3, **settings)
        map_chunks(lambda block: block + 1, out, out, workers=3, window=case.part, **settings)
    selected = np.expand_dims(case.selected, case.axis)
    expected = np.where(selected, values, fill if is_new else 101)
    np.moveaxis(expected, case.axis, -1)[..., case.part] += case.selected[..., None]
    with h5py.File(content, "r+") as file:
        file["x"].resize(np.add(values.shape, 1))  # It shows what lies beyond the edge.
        assert np.array_equal(file["x"], np.pad(expected, (0, 1), constant_values=fill))


@quick(300)
@given(cases())
def test_a_chunk_that_a_thread_writes_has_no_other_write(case):
    class Out(Counted):
        def __setitem__(self, index, values):
            with lock:
                super().__setitem__(index, values)
                if threading.current_thread() is not threading.main_thread():
                    by_threads.update(self.touched(index))

    def chunks():
        even = tuple(int(case.rng.integers(1, extent + 1)) for extent in case.values.shape)
        return (case.chunks, even, uneven(case.rng, case.values.shape))[case.rng.integers(3)]

    lock, by_threads = threading.Lock(), set()
    first = case.values if case.order == "storage" else Counted(case.values, chunks())
    out = Out(np.zeros_like(case.values), chunks())
    options = {"axis": case.axis, "mask": case.mask, "memory": case.memory, "rows": case.rows}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkit_chunks._Array.allows_writers", lambda array: True)  # `Counted`.
        map_chunks(np.add, (first, Counted(case.values, chunks())), out, workers=3, **options)
    assert np.array_equal(out.data, 2 * case.values * np.expand_dims(case.selected, case.axis))
    assert {out.writes[chunk] for chunk in by_threads} <= {1}


@quick(100)
@given(cases(), st.booleans())
def test_any_chunk_shape_equals_numpy(case, has_chunks):
    check_all(Counted(case.values.copy(), case.chunks if has_chunks else None), case)


@quick(150)
@given(cases())
def test_uneven_chunks_equal_numpy_and_each_is_read_once_unless_there_is_a_warning(case):
    data = Counted(case.values.copy(), uneven(case.rng, case.values.shape))
    shape = case.selected.shape
    out = Counted(np.zeros(shape), tuple(min(size, n) for size, n in zip(case.chunks, shape)))
    options = {"axis": case.axis, "mask": case.mask, "window": case.part, "rows": case.rows}
    for read in (
        lambda: list(view_of(data, case).items()),
        lambda: list(imap_chunks(len, data, memory=case.memory, **options)),
        lambda: map_chunks(lambda block: block.sum(1), data, out, **options),
        lambda: list(ShuffledBatches(data, 2, workers=2)),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read()
        assert caught or {*data.reads.values(), *out.writes.values()} <= {1}
        data.reads.clear()
    check_all(data, case)


@quick(60)
@given(cases())
def test_a_window_on_several_row_axes_equals_numpy(case):
    values = ramp(3, 4, 2, 5)
    window = case.part, slice(None, 0, -2)
    mask = case.rng.random((3, 2)) < (1 if case.mask is None else 0.6)
    data = Counted(values, uneven(case.rng, values.shape)) if case.order == "C" else values
    options = {"mask": mask, "memory": case.memory, "workers": case.workers}
    found = map_chunks(np.copy, data, axis=(3, 1), window=window, **options)
    assert np.array_equal(found, values[:, window[1], :, window[0]] * mask[:, None, :, None])


@quick(100)
@given(cases())
def test_saving_after_each_block_changes_no_result(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.monotonic", lambda: 0)
        patch.setattr("trainkit_chunks._SAVE_SECONDS", 0)
        check_mapping(Counted(case.values.copy(), case.chunks), case, case.values)


@quick(300)
@given(cases(), st.booleans())
def test_each_chunk_with_a_selected_cell_is_read_once_unless_there_is_a_warning(case, writes):
    data, wanted = Counted(case.values.copy(), case.chunks), np.zeros(case.values.shape, bool)
    np.moveaxis(wanted, case.axis, -1)[..., case.part] = case.selected[..., None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with view_of(data, case, readonly=not writes) as view:
            for _, block in view.items():
                block += 1
    assert set(data.reads) == set(map(tuple, np.argwhere(wanted) // case.chunks))
    assert set(data.writes) == (set(data.reads) if writes else set())
    if not caught:
        assert set(data.writes.values()) <= {1}
        # To write some of a chunk's rows, it is read again.
        assert set(data.reads.values()) <= ({1, 2} if writes and case.mask is not None else {1})


@quick(100)
@given(cases())
def test_the_full_index_and_its_complement_hold_each_cell_once(case):
    view, counts = view_of(case.values, case), np.zeros(case.values.shape, int)
    counts[view.idxFull] += 1
    assert counts.sum() == case.selected.sum() * view.nChan
    for index in view.idxFullComplement:
        counts[index] += 1
    assert (counts == 1).all()


@quick(120)
@given(cases(), st.booleans())
def test_keys_blocks_and_attributes_equal_pymcas(case, reorder):
    pymca = pytest.importorskip("PyMca5.PyMcaCore.McaStackView")
    others = [axis for axis in range(case.values.ndim) if axis != case.axis]
    order = case.rng.permutation(len(others)) if reorder else np.arange(len(others))
    mask = None if case.mask is None else case.selected.transpose(order)
    axes = tuple(others[place] for place in order) if reorder else None
    options = {"mcaAxis": case.axis, "mcaSlice": slice(1, None), "nMca": case.rows}
    ours = MaskedView(Counted(case.values, case.chunks), mask, axes, **options)
    theirs = pymca.MaskedView(case.values, mask, axes, **options)
    np.testing.assert_equal(list(ours.items()), [(key, b.copy()) for key, b in theirs.items()])
    names = "nMca", "nChan", "nChanOrg", "shape", "shapeOrg", "masked", "axesOrder", "idxFull"
    np.testing.assert_equal(*([getattr(view, name) for name in names] for view in (ours, theirs)))
    (our_keys, *ours), (their_keys, *theirs) = ours.chunkInfo, theirs.chunkInfo
    np.testing.assert_equal([list(our_keys), ours], [list(their_keys), theirs])
