"""`map_chunks` on threads, on executors, and on several processes."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from trainkit_chunks import Concatenated, ShuffledBatches, imap_chunks, map_chunks

from .. import child_environment
from .storage import Counted, Zeros, library, peak_of, ramp, stored, tensorstore

VALUES = np.random.default_rng(0).random((40, 30, 64), "f4")
# Its result depends on which rows share a block. Any process can import it.
RUNNING_SUM = functools.partial(np.cumsum, axis=0)


def running_sums(**options):
    with stored("gzip", VALUES, (10, 10, 32)) as data:
        return map_chunks(RUNNING_SUM, data, memory=200_000, **options)


@pytest.mark.parametrize("mask", [None, VALUES[..., 0] > 0.5], ids=["all", "half"])
def test_threads_give_the_bits_of_one_worker(mask):
    assert np.array_equal(running_sums(mask=mask, workers=5), running_sums(mask=mask))


def test_a_process_pool_gives_the_bits_of_one_worker_and_stays_open():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(running_sums(workers=pool), running_sums())
        assert pool.submit(abs, -1).result() == 1


def test_a_dask_cluster_gives_the_bits_of_one_worker():
    def draw(block):
        return np.random.default_rng().random(len(block))

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with library("distributed").Client(host="127.0.0.1", **options) as client:
        executor = client.get_executor(pure=False)
        assert np.array_equal(running_sums(workers=executor), running_sums())
        noise = map_chunks(draw, np.zeros((4, 2**17)), workers=executor)  # Four equal blocks.
        assert len(set(noise)) == 4


def test_threads_read_and_call_at_the_same_time():
    def meet(kind):
        if (kind, threading.get_ident()) not in seen:
            seen.add((kind, threading.get_ident()))
            barrier.wait()

    class Meeting(Counted):
        def __getitem__(self, index):
            meet("read")
            return self.data[index]

    seen, barrier = set(), threading.Barrier(4, timeout=20)
    map_chunks(np.copy, Meeting(np.zeros((16, 2**17)), (1, 2**17)), workers=4)
    map_chunks(lambda block: meet("call") or block, np.zeros((16, 2**17)), workers=4)
    assert len(seen) == 8


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Concatenated([data])])
def test_only_the_caller_reads_an_unknown_array_and_fn_still_runs_on_all_workers(wrap):
    class Unknown:
        shape, dtype, chunks = (16, 2**17), np.dtype("f8"), (1, 2**17)

        def __getitem__(self, index):
            readers.add(threading.get_ident())
            return np.broadcast_to(0.0, self.shape)[index]

    def meet(block):
        barrier.wait()
        return block[:, 0]

    readers, barrier = set(), threading.Barrier(4, timeout=20)
    map_chunks(meet, wrap(Unknown()), workers=4)
    list(ShuffledBatches(wrap(Unknown()), 2, shuffle=False, memory=(16, "MiB"), workers=4))
    assert readers == {threading.get_ident()}


UNSAFE = ["netcdf", "lazy xarray", "no encoding", "fits", "nifti", "h5netcdf", "mfdataset"]
SAFE = ["ndarray", "tensor", "gzip", "zarr", "tensorstore", "dask", "files"]


@pytest.mark.parametrize("kind", UNSAFE + SAFE)
def test_threads_read_the_libraries_that_are_known_to_be_safe(kind):
    with stored(kind.replace("no encoding", "lazy xarray"), ramp(8, 2), (1, 2)) as data:
        data = data.drop_encoding() if kind == "no encoding" else data
        batches = iter(ShuffledBatches(data, 1, shuffle=False, memory=200))
        others = set(threading.enumerate())
        next(batches)
        assert bool(set(threading.enumerate()) - others) == (kind in SAFE)
        batches.close()


def test_an_executor_is_given_no_more_than_the_memory_holds():
    def slow(block):
        time.sleep(0.002)
        return block[:, 0]

    with ThreadPoolExecutor(1) as pool:
        options = {"memory": 2**22, "workers": pool}
        assert peak_of(lambda: map_chunks(slow, Zeros((4000, 2048), (16, 2048)), **options)) < 2**22


@pytest.mark.parametrize("where", ["read", "fn", "Ctrl-C"])
def test_an_error_reaches_the_caller_and_ends_the_threads(where):
    if where == "Ctrl-C" and os.name == "nt":
        pytest.skip("there, os.kill ends the process")

    def fail(place, row):
        if row == 5 and place == where:
            raise OSError(place)
        if row == 5 and (place, where) == ("fn", "Ctrl-C"):
            os.kill(os.getpid(), signal.SIGINT)

    class Failing(Counted):
        def __getitem__(self, index):
            fail("read", index[0].start)
            return super().__getitem__(index)

    data = Failing(np.broadcast_to(ramp(500, 1), (500, 2**17)), (1, 2**17))
    before = threading.active_count()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt if where == "Ctrl-C" else OSError):
            map_chunks(lambda block: fail("fn", block[0, 0]) or block[:, 0], data, workers=3)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (threading.active_count(), data.calls < 100) == (before, True)


OPENERS = {
    "memmap": "np.load('out.npy', mmap_mode='r+')",
    "zarr": "__import__('zarr').open_array('out', mode='r+')",
}


@pytest.mark.parametrize("kind", OPENERS)
def test_three_processes_fill_one_out(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    empty = np.zeros((60, 50))
    if kind == "memmap":
        np.save("out.npy", empty)
    elif hasattr(zarr := library("zarr"), "create_array"):
        zarr.create_array("out", data=empty, chunks=(4, 5), shards=(12, 10))
    else:
        zarr.array(empty, chunks=(12, 10), store="out")
    opener = OPENERS[kind]
    script = f"""
import sys, numpy as np, trainkit_chunks as kit
def fn(block):
    print(len(block))
    return block[:, 0]
data = np.arange(3000.0).reshape(60, 50, 1)
kit.map_chunks(fn, data, {opener}, rank=int(sys.argv[1]), world_size=3)
"""
    options = {"env": child_environment(), "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", script, rank], **options) for rank in "012"]
    counts = [sum(map(int, run.communicate()[0].split())) for run in runs]
    assert (sum(counts), min(counts) > 500) == (3000, True)
    assert np.array_equal(eval(opener), ramp(60, 50))


@pytest.mark.parametrize("source", ["memory", "contiguous", "virtual", "chunks", "shards"])
def test_a_ranks_share_depends_only_on_shapes_and_chunks(source):
    def share(rank, mask=None, **options):
        rows = np.zeros(shape[:2], bool)
        for index, _ in imap_chunks(len, data, mask=mask, rank=rank, world_size=3, **options):
            rows[index] = True
        return rows

    shape = 120, 100, 256
    data = np.broadcast_to(np.float32(0), shape)
    if source != "memory":
        data = Zeros(shape, (4, 10, 256) if source in ("chunks", "shards") else None)
        data.is_virtual = source == "virtual"
        data.shards = (8, 50, 256) if source == "shards" else None
    draws = np.random.default_rng(0).random(shape[:2])
    shares = [share(rank) for rank in range(3)]
    assert (sum(shares) == 1).all()
    for mask in draws < 0.7, draws < 0.01, ~shares[0]:
        assert np.array_equal(share(1, mask), shares[1] & mask)
    for options in {"rows": 30}, {"memory": 2**20}, {"dtype": "f8"}, {"window": slice(8)}:
        assert np.array_equal(share(1, **options), shares[1])


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
def test_ranks_that_start_one_after_another_and_resume_by_a_mask_fill_every_row(kind, tmp_path):
    data = np.broadcast_to(np.float32(1), (400, 100, 1024))
    empty = np.full((400, 100), np.nan)
    with stored("memmap", empty) as out:
        if kind == "zarr":
            out = library("zarr").array(empty, chunks=(2, 100), store=str(tmp_path / "out"))
        for rank in range(2):
            mask = np.isnan(out[...])
            map_chunks(lambda block: block.sum(1), data, out, mask=mask, rank=rank, world_size=2)
        assert (out[...] == 1024).all()


@pytest.mark.parametrize("is_relative", [False, True])
def test_ranks_fill_whole_chunks_of_a_tensorstore_and_refuse_a_slice_that_cuts_them(
    is_relative, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    out = tensorstore("out" if is_relative else tmp_path / "out", np.full((60, 50), -1.0), (6, 10))
    for rank in range(3):
        map_chunks(np.ravel, ramp(60, 50, 1), out, rank=rank, world_size=3)
        is_done = np.asarray(out).reshape(10, 6, 5, 10) >= 0
        assert np.array_equal(is_done.any((1, 3)), is_done.all((1, 3)))
        assert is_done.all() == (rank == 2)
    assert np.array_equal(out, ramp(60, 50))
    with pytest.raises(ValueError, match="out must be storage that several"):
        map_chunks(pytest.fail, ramp(59, 50, 1), out[1:], world_size=3)


def test_a_tensorstore_in_memory_is_refused():
    module = library("tensorstore")
    spec = {"driver": "zarr", "kvstore": "memory://"}
    opened = module.open(spec, dtype="float64", shape=(4,), create=True).result()
    for out in opened, module.array(np.zeros(4)):
        with pytest.raises(ValueError, match="out must be storage that several"):
            map_chunks(pytest.fail, ramp(4, 1), out, world_size=2)
        assert np.array_equal(map_chunks(np.ravel, ramp(4, 1), out), ramp(4))


@pytest.mark.parametrize(
    "kind", ["none", "ndarray", "tensor", "gzip", "zarr", "netcdf", "files", "h5netcdf"]
)
def test_an_out_that_processes_cannot_share_is_refused(kind):
    with stored(kind.replace("none", "ndarray"), ramp(4, 2), (2, 2)) as out:
        arguments = pytest.fail, ramp(4, 2), None if kind == "none" else out
        with pytest.raises(ValueError, match="world_size=2, out must be storage that several"):
            map_chunks(*arguments, world_size=2)


def test_ranks_refuse_a_wrapper_and_a_zarr_store_that_is_not_known_to_be_on_disk(tmp_path):
    zarr, _ = pytest.importorskip("zarr", "3"), library("fsspec")
    on_disk = zarr.create_array(tmp_path / "out", data=ramp(4, 2))
    unknown = zarr.open_array(zarr.storage.WrapperStore(on_disk.store), mode="r+")
    in_memory = zarr.create_array(f"memory://{tmp_path.name}", data=ramp(4, 2))
    for out in Counted(on_disk), unknown, in_memory:
        with pytest.raises(ValueError, match="out must be storage that several"):
            map_chunks(pytest.fail, ramp(4, 2), out, world_size=2)
