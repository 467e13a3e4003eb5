"""How often the storage is read, and how much memory that takes."""

import re

import numpy as np
import pytest

from trainkit_chunks import FullView, MaskedView, map_chunks

from .storage import Counted, Zeros, library, peak_of, ramp, rows, stored

MB = 2**20
HALF = np.random.default_rng(0).random((40, 100)) < 0.5


def go_through(view):
    with view:
        for _, block in view.items():
            block += 1


@pytest.mark.parametrize("kind", ["gzip", "zarr"])
@pytest.mark.parametrize("mask", [None, HALF], ids=["all", "half"])
@pytest.mark.parametrize(("axis", "chunks"), [(2, (20, 20, 8)), (0, (1, 40, 100))])
def test_real_chunks_are_read_once(kind, mask, axis, chunks):
    values = ramp(40, 100, 16)
    with stored(kind, np.moveaxis(values, 2, axis), chunks) as real:
        data = Counted(real)
        found = rows(MaskedView(data, mask, mcaAxis=axis, nMca=30))
    assert np.array_equal(found, values[mask].reshape(-1, 16))
    assert set(data.reads.values()) == {1}


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize("mask", [None, HALF, HALF.nonzero()], ids=["all", "half", "lists"])
def test_a_small_cache_warns_with_a_size_that_is_enough(mask, readonly):
    data = Counted(np.zeros((40, 100, 256)), (20, 20, 256))
    view = MaskedView(data, mask, nMca=50, cache=MB, readonly=readonly)
    with pytest.warns(RuntimeWarning, match="cache is too small") as caught:
        rows(view)
    view.cache = int(re.search(r"cache=\((\d+), 'MiB'\)", str(caught[0].message))[1]), "MiB"
    data.reads.clear()
    rows(view)
    assert set(data.reads.values()) == {1}


def test_a_quarter_of_the_slab_reads_four_times_and_storage_order_once():
    data = Counted(np.zeros((40, 100, 256)), (20, 20, 256))
    with pytest.warns(RuntimeWarning, match=r"cache=\(4, 'MiB'\), or order='storage'"):
        rows(FullView(data, nMca=100, cache=MB))
    assert set(data.reads.values()) == {4}
    data.reads.clear()
    rows(FullView(data, nMca=100, cache=MB, order="storage"))
    assert set(data.reads.values()) == {1}


def test_a_virtual_dataset_is_read_in_large_slabs():
    data = Counted(np.zeros((40, 100, 256)))
    data.is_virtual = True
    rows(FullView(data, nMca=100))
    assert data.calls == 1


def test_dasks_chunks_and_zarrs_shards_are_understood():
    class Dask(Counted):
        def touched(self, index):
            return Counted(self.data, (4, 2)).touched(index)

    data = Dask(ramp(10, 2), ((4, 4, 2), (2,)))
    rows(FullView(data, nMca=3))
    assert list(data.reads.values()) == [1, 1, 1]

    data = Counted(ramp(16, 2), (2, 2))
    data.shards = 8, 2
    go_through(FullView(data, nMca=2, readonly=False))
    assert data.calls == 4


@pytest.mark.parametrize(("memory", "calls"), [(256 * MB, 2), (16 * MB, 8)])
def test_map_chunks_reads_a_shard_in_one_call_if_several_fit(memory, calls):
    data = Counted(np.zeros((32, 64, 512)), (8, 8, 512))
    data.shards = 32, 32, 512
    map_chunks(lambda block: block[:, 0], data, memory=memory)
    assert (data.calls, set(data.reads.values())) == (calls, {1})


def test_on_contiguous_storage_a_dense_mask_takes_few_calls_and_a_sparse_one_few_bytes():
    data = Counted(np.zeros((40, 100, 256)))
    rows(MaskedView(data, HALF))
    assert data.calls <= 40
    with stored("contiguous", data.data) as real:
        assert peak_of(lambda: rows(MaskedView(real, ([0, 0, 39], [0, 99, 99])))) < 50_000


def test_a_huge_block_size_allocates_only_the_rows_there_are():
    data, mask = ramp(50, 4), np.arange(50) < 4
    for source in data, Counted(data, (5, 4)):
        assert peak_of(lambda: go_through(MaskedView(source, mask, nMca=10**9))) < 50_000  # noqa: B023


LAYOUTS = {
    "contiguous": ((100, 200, 256), None, 2),
    "tiles": ((100, 200, 256), (10, 20, 64), 2),
    "tall tiles": ((100, 200, 256), (50, 20, 64), 2),
    "images": ((256, 100, 100), (1, 100, 100), 0),
    "short rows": ((500, 1000, 4), (50, 50, 4), 2),
    "short rows in tall tiles": ((600, 1000, 4), (500, 50, 4), 2),
}


@pytest.mark.filterwarnings("ignore:(cache|memory) is too small")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("way", ["read", "write", "storage order", "map", "threads"])
def test_memory_stays_inside_the_budget(layout, masked, way):
    shape, chunks, axis = LAYOUTS[layout]
    data, grid = Zeros(shape, chunks), np.delete(shape, axis)
    mask = np.random.default_rng(0).random(grid) < 0.5 if masked else None
    if way in ("map", "threads"):
        options = {
            "axis": axis,
            "mask": mask,
            "memory": 4 * MB,
            "workers": 1 if way == "map" else 8,
        }
        assert peak_of(lambda: map_chunks(np.negative, data, data, **options)) < 4 * MB
    else:
        order = "storage" if way == "storage order" else "C"
        options = {"nMca": (256, "kb"), "cache": 4 * MB, "readonly": way == "read", "order": order}
        view = MaskedView(data, mask, mcaAxis=axis, **options)
        assert peak_of(lambda: go_through(view)) < 4.75 * MB


def test_many_threads_that_read_zarr_stay_inside_the_budget(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**32, (100, 100, 1024), "u4")  # Not compressible.
    data = library("zarr").array(noise, chunks=(5, 10, 1024), store=str(tmp_path / "data"))
    options = {"memory": 16 * MB, "workers": 16}
    assert peak_of(lambda: map_chunks(lambda block: block.max(1), data, **options)) < 16 * MB


def test_a_large_mask_is_never_turned_into_indices_whole():
    mask = np.random.default_rng(0).random((2048, 2048)) < 0.5
    view = MaskedView(
        np.broadcast_to(np.float32(0), (2048, 2048, 16)), mask, nMca=(1, "MB"), cache=0
    )
    assert peak_of(lambda: go_through(view)) < 3.5 * MB


def test_a_reader_of_shards_holds_only_a_line_of_chunks():
    data = Zeros((400, 1000), (4, 1000))
    data.shards = 400, 1000
    assert peak_of(lambda: go_through(FullView(data, nMca=4))) < 200_000  # Of 1.6 MB.


@pytest.mark.parametrize("mask", [None, HALF], ids=["all", "half"])
def test_a_large_cache_is_not_filled_without_need(mask):
    view = MaskedView(Zeros((40, 100, 256), (2, 100, 256)), mask, nMca=50, cache=(1, "GiB"))
    assert peak_of(lambda: go_through(view)) < MB  # Of 4 MB.


def test_no_larger_cache_is_advised_where_it_would_not_help(recwarn):
    rows(FullView(Counted(np.zeros((40, 100, 256))), nMca=1, cache=10**4))
    rows(MaskedView(Counted(np.zeros((40, 100, 256)), (2, 20, 256)), HALF.nonzero(), cache=MB))
    thin = np.arange(4000).reshape(40, 100) % 5 == 0
    rows(MaskedView(Counted(np.zeros((40, 100, 256)), (10, 20, 256)), thin, nMca=50, cache=MB))
    assert not recwarn.list


@pytest.mark.parametrize("mask", [None, HALF], ids=["all", "half"])
def test_small_chunks_are_read_many_to_a_call(mask):
    data = Counted(np.zeros((40, 100, 16)), (1, 2, 16))
    rows(MaskedView(data, mask, nMca=1000))
    assert data.calls <= (4 if mask is None else len(data.reads) / 3)


def test_a_thin_mask_in_memory_still_gives_full_blocks():
    mask = np.arange(10**5) % 1000 == 0
    blocks = MaskedView(np.zeros((10**5, 1)), mask, nMca=30).items()
    assert [len(block) for _, block in blocks] == [30, 30, 30, 10]


@pytest.mark.filterwarnings("ignore:cache is too small")
@pytest.mark.parametrize(
    ("height", "lines", "cache", "share"), [(19, 2, 5, 1), (19, 2, 5, 0.9), (120, 2, 3.5, 1)]
)
def test_a_writer_whose_blocks_lie_across_loads_stays_inside_the_budget(
    height, lines, cache, share
):
    mask = np.random.default_rng(0).random((240, 200)) < share
    data = Zeros((240, 200, 256), (height, 20, 64))
    view = MaskedView(data, mask, nMca=200 * lines, cache=cache * MB, readonly=False)
    assert peak_of(lambda: go_through(view)) < cache * MB + 3 * lines * 200 * 1024


def test_index_lists_that_come_back_to_a_chunk_are_advised_a_cache_for_all():
    data, (lines, columns) = Counted(np.zeros((40, 100, 256)), (2, 100, 256)), HALF.nonzero()
    order = np.argsort(columns, kind="stable")
    with pytest.warns(RuntimeWarning, match="cache is too small"):
        rows(MaskedView(data, (lines[order], columns[order]), nMca=50, cache=MB))
    rows(MaskedView(data, (lines, columns), nMca=50, cache=MB))
    rows(MaskedView(data, (lines[order], columns[order]), nMca=50, cache=MB, order="storage"))
