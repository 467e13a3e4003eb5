"""`map_chunks` with threads that encode and write `out`."""

import ctypes
import os
import signal
import threading
import time
import zlib

import numpy as np
import pytest

from trainkit_chunks import Concatenated, map_chunks

from .. import try_python
from .storage import Counted, Zeros, library, peak_of, ramp, stored

VALUES = np.random.default_rng(0).random((64, 64, 512), "f4")
CHUNKS = 8, 32, 512
GZIP = {"compression": "gzip", "compression_opts": 1}


@pytest.fixture
def file(tmp_path):
    with library("h5py").File(tmp_path / "out.h5", "w", libver="latest") as file:
        yield file


def reopened(dataset):
    """Close the file, and return what HDF5 then reads, with nothing in its caches."""
    path, name = dataset.file.filename, dataset.name
    dataset.file.close()
    with library("h5py").File(path, "r") as file:
        return file[name][...]


def before(monkeypatch, kind, hook):
    """Call `hook` with the arguments of each call that encodes for that kind of storage."""
    owner, name = (zlib, "compress") if kind == "gzip" else (library("zarr").Array, "__setitem__")
    real = getattr(owner, name)

    def hooked(*arguments):
        hook(*arguments)
        return real(*arguments)

    monkeypatch.setattr(owner, name, hooked)


each_kind = pytest.mark.parametrize("kind", ["gzip", "zarr"])


@each_kind
@pytest.mark.parametrize("source", ["memory", "other chunks", "masked"])
def test_all_workers_write_at_the_same_time(kind, source, monkeypatch):
    def meet(*_):
        if threading.get_ident() not in writers:
            writers.add(threading.get_ident())
            barrier.wait()

    writers, barrier = set(), threading.Barrier(4, timeout=20)
    data = VALUES if source == "memory" else Counted(VALUES, (4, 16, 512))
    mask = VALUES[..., 0] > (0.3 if source == "masked" else -1)
    with stored(kind, np.zeros_like(VALUES), CHUNKS) as out:
        before(monkeypatch, kind, meet)
        map_chunks(np.negative, data, out, mask=mask, workers=4)
        assert np.array_equal(out[...], -VALUES * mask[..., None])
    assert len(writers) == 4
    assert threading.get_ident() not in writers


@each_kind
def test_fn_is_called_while_a_write_is_under_way(kind, monkeypatch):
    def fn(block):
        if block[-1, -1] == VALUES[-1, -1, -1]:
            is_computed.set()
        return block

    is_computed, waits = threading.Event(), []
    with stored(kind, np.zeros_like(VALUES), CHUNKS) as out:
        before(monkeypatch, kind, lambda *_: waits.append(is_computed.wait(5)))
        map_chunks(fn, VALUES, out, workers=2)
    assert set(waits) == {True}


@pytest.mark.parametrize("chunks", [None, (4, 16, 512), (6, 20, 128), (1, 64, 512)])
def test_each_gzip_chunk_is_encoded_once(chunks, file, monkeypatch):
    out = file.create_dataset("out", VALUES.shape, "f4", chunks=(8, 32, 128), **GZIP)
    encoded = []
    before(monkeypatch, "gzip", lambda *_: encoded.append(1))
    map_chunks(np.negative, Counted(VALUES, chunks) if chunks else VALUES, out, workers=4)
    assert len(encoded) == 8 * 2 * 4
    assert np.array_equal(reopened(out), -VALUES)


def test_the_files_of_a_concatenated_are_encoded_by_threads_too(file, monkeypatch):
    options = {"chunks": (8, 32, 16), **GZIP}
    parts = [file.create_dataset(name, (32, 64, 512), "f4", **options) for name in "ab"]
    writers = set()
    before(monkeypatch, "gzip", lambda *_: writers.add(threading.get_ident()))
    map_chunks(np.negative, VALUES, Concatenated(parts), workers=4)
    assert np.array_equal(np.concatenate(parts), -VALUES)
    assert len(writers) > 1


@pytest.mark.filterwarnings("ignore:memory is too small")
@pytest.mark.parametrize(
    ("chunks", "out_chunks", "memory"),
    [((7, 64), (9, 64), 40_000), ((64, 64), (64, 64), 40_000), ((8, 64), (64, 64), 100_000)],
    ids=["across two loads", "a load is cut", "too large to buffer"],
)
def test_loads_that_share_a_chunk_are_not_written_at_once(chunks, out_chunks, memory, monkeypatch):
    writers = set()
    values = ramp(128, 64)
    with stored("zarr", np.zeros_like(values), out_chunks) as out:
        before(monkeypatch, "zarr", lambda *_: writers.add(threading.get_ident()))
        map_chunks(np.negative, Counted(values, chunks), out, memory=memory, workers=4)
        assert np.array_equal(out[...], -values)
    assert writers == {threading.get_ident()}


def test_uneven_chunks_that_another_inputs_regions_cut_are_not_written_at_once(monkeypatch):
    class Data(Counted):
        def __setitem__(self, index, values):
            writers.add(threading.get_ident())
            super().__setitem__(index, values)

    writers = set()
    data = Data(ramp(803, 8), ((3, *[8] * 100), (8,)))
    other = Counted(np.ones((803, 8)), (16, 8))  # The two have no edge in common.
    monkeypatch.setattr("trainkit_chunks._Array.allows_writers", lambda array: True)
    map_chunks(np.add, (data, other), data, rows=8, memory=50_000, workers=4)
    assert np.array_equal(data.data, ramp(803, 8) + 1)
    assert (max(data.writes.values()), writers) == (2, {threading.get_ident()})


@each_kind
@pytest.mark.parametrize("masked", [False, True])
def test_results_that_wait_for_a_slow_write_stay_inside_the_budget(
    kind, masked, file, tmp_path, monkeypatch
):
    def noise(block):  # It cannot be compressed.
        return np.random.default_rng(0).integers(0, 2**32, block.shape, "u4")

    shape, chunks = (64, 128, 512), (4, 32, 256)
    if kind == "gzip":
        out = file.create_dataset("out", shape, "u4", chunks=chunks, **GZIP)
    else:
        out = library("zarr").zeros(
            shape=shape, chunks=chunks, dtype="u4", store=str(tmp_path / "z")
        )
    mask = np.random.default_rng(0).random(shape[:2]) < (0.5 if masked else 1)
    before(monkeypatch, kind, lambda *_: time.sleep(0.005))
    options = {"mask": mask, "memory": 2**23, "workers": 8}
    assert peak_of(lambda: map_chunks(noise, Zeros(shape, chunks), out, **options)) < 2**23


@each_kind
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("turn", [2, 63], ids=["early", "last"])
def test_an_error_in_a_write_reaches_the_caller_and_ends_the_threads(
    kind, error, turn, monkeypatch
):
    if error is KeyboardInterrupt and os.name == "nt":
        pytest.skip("there, os.kill ends the process")

    def fail(*_):
        writers.add(threading.current_thread())
        if next(turns) != turn:
            return
        if error is OSError:
            raise OSError("the disk is full")
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    turns, writers = iter(range(64)), set()
    values = VALUES[:, :16]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stored(kind, np.zeros_like(values), (1, 16, 512)) as out:
            before(monkeypatch, kind, fail)
            with pytest.raises(error):
                map_chunks(np.copy, values, out, rows=16, memory=2**20, workers=3)
            for writer in writers - {threading.current_thread()}:
                # A pool does not wait for a thread that Ctrl-C met as it started.
                writer.join(0 if error is OSError else 20)
                assert not writer.is_alive()
            is_written = out[...].any((1, 2))
            assert np.array_equal(out[...][is_written], values[is_written])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert turn - 1 <= is_written.sum() <= turn + 30


@pytest.mark.parametrize("workers", [1, 4])
def test_a_kill_keeps_the_results_that_came_before_a_slow_block(workers, tmp_path):
    script = f"""
import os, time, h5py, numpy as np, trainkit_chunks as kit
def fn(block):
    if block[-1, 0] == 1999:
        time.sleep(0.5)
        os._exit(9)
    time.sleep(0.002)
    return block
kit._SAVE_SECONDS = 0.01
file = h5py.File("out.h5", "w")
out = file.create_dataset("out", (2000, 8), "f8", chunks=(300, 8), compression=1, fillvalue=np.nan)
kit.map_chunks(fn, np.arange(2000.0)[:, None].repeat(8, 1), out, workers={workers})
"""
    assert try_python("-c", script, cwd=tmp_path).returncode == 9
    with library("h5py").File(tmp_path / "out.h5", "r") as file:
        saved = file["out"][:, 0]
    count = np.count_nonzero(~np.isnan(saved))
    assert count > (1960 if workers > 1 else 1500)
    assert np.array_equal(saved[:count], np.arange(count))


def test_a_kill_keeps_the_chunks_that_threads_wrote_between_two_saves(tmp_path):
    script = """
import os, time, zlib, h5py, numpy as np, trainkit_chunks as kit
def compress(cells, level, real=zlib.compress):
    if np.frombuffer(cells)[0] == 8:
        time.sleep(0.5)
        os._exit(9)
    return real(cells, level)
zlib.compress, kit._SAVE_SECONDS = compress, 1000
out = h5py.File("out.h5", "w").create_dataset("out", (8, 512), "f8", chunks=(1, 512), compression=1)
kit.map_chunks(np.copy, np.arange(1.0, 9)[:, None].repeat(512, 1), out, memory=2**16, workers=2)
"""
    assert try_python("-c", script, cwd=tmp_path).returncode == 9
    with library("h5py").File(tmp_path / "out.h5", "r") as file:
        assert file["out"][:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


@pytest.mark.parametrize("is_plain", [False, True])
def test_edge_chunks_are_encoded_by_threads_unless_the_dataset_keeps_them_plain(
    is_plain, file, monkeypatch
):
    h5py = library("h5py")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((4, 64, 300))
    settings.set_deflate(1)
    if is_plain:
        set_options = getattr(ctypes.CDLL(h5py.h5p.__file__), "H5Pset_chunk_opts", None)
        if set_options is None:
            pytest.skip("HDF5's own functions cannot be reached")
        dont_filter_partial_chunks = 2
        assert set_options(ctypes.c_int64(settings.id), dont_filter_partial_chunks) >= 0
    space = h5py.h5s.create_simple(VALUES.shape)
    h5py.h5d.create(file.id, b"out", h5py.h5t.NATIVE_FLOAT, space, settings).close()
    encoded = []
    before(monkeypatch, "gzip", lambda *_: encoded.append(1))
    map_chunks(np.negative, VALUES, file["out"], workers=2)
    assert len(encoded) == 16 if is_plain else len(encoded) > 24  # 16 lie inside, 16 at the edge.
    assert np.array_equal(map_chunks(np.copy, file["out"], workers=2), -VALUES)
    assert np.array_equal(reopened(file["out"]), -VALUES)


@pytest.mark.parametrize("skipped", ["gzip", "shuffle"])
def test_a_chunk_that_skipped_a_filter_is_overwritten_rightly(skipped, file):
    values = VALUES[:2, 0].repeat(2, 1)
    options = {"chunks": (1, 1024), "shuffle": True, **GZIP}
    out = file.create_dataset("out", values.shape, "f4", **options)
    for row in range(2):
        ones = np.ones(1024, "f4").tobytes()
        if skipped == "gzip":
            out.id.write_direct_chunk((row, 0), ones, filter_mask=3)
        else:
            out.id.write_direct_chunk((row, 0), zlib.compress(ones), filter_mask=1)
    out.id.close()  # HDF5 itself misreads those chunks until then.
    out = file["out"]
    assert (out[...] == 1).all()
    map_chunks(np.copy, values, out, workers=2)
    assert np.array_equal(out[1], values[1])  # HDF5 remembers the latest chunk's filters.
    assert np.array_equal(reopened(out), values)


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("shards", [None, (4, 8)])
@pytest.mark.parametrize("window", [None, slice(1, None, 2)])
def test_zarr_stores_the_same_chunks_as_in_a_write_of_its_own(fill, shards, window):
    zarr = pytest.importorskip("zarr", "3")
    values = 1 + ramp(16, 8)
    values[2:4, 4:] = values[8:12] = values[12, 0] = fill  # A chunk, a shard and a cell.
    stores = {}, {}
    options = {"chunks": (2, 4), "shards": shards, "fill_value": fill}
    ours, theirs = (zarr.create_array(each, data=values, **options) for each in stores)
    for array in ours, theirs:
        array[:, window or slice(None)] = 5
    wanted = values[:, window or slice(None)]
    theirs[:, window or slice(None)] = wanted
    map_chunks(lambda _, new: new, (ours, wanted), ours, window=window, rows=4, workers=2)
    assert np.array_equal(ours[...], values, equal_nan=True)
    sizes = [{key: len(value) for key, value in store.items()} for store in stores]
    assert sizes[0] == sizes[1]


def test_zarr_is_spared_the_search_for_empty_chunks_where_there_is_none(monkeypatch):
    with stored("zarr", np.zeros_like(VALUES), CHUNKS) as out:
        if not hasattr(out, "with_config"):
            pytest.skip("this zarr has no setting for one handle")
        spared = []
        before(
            monkeypatch, "zarr", lambda array, *_: spared.append(array.config.write_empty_chunks)
        )
        map_chunks(np.negative, VALUES, out, workers=2)
        assert (set(spared), out.config.write_empty_chunks) == ({True}, False)


def test_no_writer_waits_for_the_lock_that_h5pys_visit_holds(file):
    def visit(name, out):
        map_chunks(np.negative, VALUES, out, workers=4)

    file.create_dataset("out", VALUES.shape, "f4", chunks=CHUNKS, **GZIP)
    visitor = threading.Thread(target=file.visititems, args=[visit], daemon=True)
    visitor.start()
    visitor.join(60)
    assert not visitor.is_alive()
    assert np.array_equal(file["out"], -VALUES)
