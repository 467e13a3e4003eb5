"""`map_chunks` and `imap_chunks` beside a plain loop, one whole read, dask and tensorstore."""

import asyncio
import functools
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections import deque
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
from chunks import GZIP, SHAPE, TILES, counts, opened, store
from measure import race, report

from trainkit_chunks import ShuffledBatches, imap_chunks, map_chunks


def sums(block):
    return block.sum(-1)


def heavy(block, rounds):
    for _ in range(rounds):
        block = np.sin(block)
    return block.sum(-1)


def as_heavy_as_decoding(path):
    """Return a function that takes as long, on all blocks, as one whole read does."""
    block = counts()[0]
    contenders = {"read": on(path, lambda data: data[...]), "round": lambda: heavy(block, 100)}
    read, one_round = (np.median(times) for times in race(contenders, 3).values())
    return functools.partial(heavy, rounds=max(round(read / one_round), 1))


def on(path, function):
    def run():
        with opened(path) as data:
            function(data)

    return run


def with_dask(fn, data, tile=TILES[:2]):
    """A fit needs whole rows, so each of dask's chunks is a column of the storage's."""
    import dask.array

    lazy = dask.array.from_array(data, chunks=(*tile, -1))
    maps = lazy.map_blocks(fn, drop_axis=2, dtype="f4")
    return maps.compute(scheduler="threads", num_workers=2)


def ours(fn, workers):
    return functools.partial(map_chunks, fn, workers=workers)


def memmap(folder):
    def loop(data, take):
        result = np.empty(data.shape[:2], data.dtype)
        for line in range(len(data)):
            result[line] = take(data[line]).max(1)

    runs = {
        "a loop over the first axis": functools.partial(loop, take=np.asanyarray),
        "trainkit, 1 worker": ours(lambda rows: rows.max(1), 1),
        "the loop, with a copy as fn gets": functools.partial(loop, take=np.array),
    }
    values = np.random.default_rng(0).random(102_400_000, "f4")
    for shape in (100, 1000, 1024), (1000, 100, 1024), (50, 500, 4096), (400, 4000, 64):
        path = store(folder / "memmap.npy", values.reshape(shape))
        times = race({key: on(path, run) for key, run in runs.items()})
        report(f"A memmap of {shape} float32: row maxima", times, 1, "1.25", "s")


def images(folder):
    def loop(data):
        result = np.empty(len(data), data.dtype)
        for start in range(0, len(data), step):
            result[start : start + step] = brightest(data[start : start + step])

    def brightest(images):
        return images.max((1, 2))

    runs = {"a loop over slices of 1 MiB": loop}
    runs["trainkit, 1 worker"] = functools.partial(map_chunks, brightest, axis=(1, 2))
    values = np.random.default_rng(0).random(400 * 512 * 512, "f4")
    for side in 512, 128:
        step = (512 // side) ** 2
        path = store(folder / "images.h5", values.reshape(-1, side, side))
        times = race({key: on(path, run) for key, run in runs.items()})
        report(f"Contiguous HDF5, images of side {side}: their maxima", times, 1, "1.15", "s")


def reduction(folder):
    def total(data, workers):
        return sum(part for _, part in imap_chunks(lambda b: b.sum(0), data, workers=workers))

    def dasks_total(data, chunks):
        import dask.array

        lazy = dask.array.from_array(data, chunks=chunks)
        return lazy.sum((0, 1)).compute(scheduler="threads", num_workers=2)

    runs = {"dask, 2 threads": functools.partial(dasks_total, chunks=(*TILES[:2], -1))}
    runs["dask, with its own choice of chunks"] = functools.partial(dasks_total, chunks="auto")
    runs |= {f"trainkit, workers={n}": functools.partial(total, workers=n) for n in (2, 1)}
    path = store(folder / "tiles.h5", counts(), TILES)
    times = race({key: on(path, run) for key, run in runs.items()}, 9)
    report("gzip HDF5 tiles: the sum spectrum", times, 1, "0.8 with 2 workers", "s")


def chunked_out(folder):
    def loop(data, out):
        for line in range(len(data)):
            out[line] = sums(data[line])

    def into_new_file(function, data):
        with h5py.File(folder / "out.h5", "w") as file:
            function(data, file.create_dataset("out", SHAPE[:2], "f4", chunks=(1, SHAPE[1])))

    runs = {"a loop over the first axis": loop, "trainkit, 1 worker": ours(sums, 1)}
    path = store(folder / "contiguous.h5", counts())
    runs = {key: on(path, functools.partial(into_new_file, run)) for key, run in runs.items()}
    report("Contiguous HDF5: row sums into chunked HDF5", race(runs), 1, "none", "s")


def shards(folder):
    import zarr

    path = folder / "shards.zarr"
    values = np.random.default_rng(1).poisson(5, (128, 192, 1024)).astype("f4")
    zarr.create_array(path, data=values, chunks=(8, 8, 1024), shards=(32, 64, 1024))
    runs = {"dask, 2 threads": functools.partial(with_dask, sums, tile=(32, 64))}
    runs |= {"trainkit, 2 workers": ours(sums, 2), "trainkit, 1 worker": ours(sums, 1)}
    times = race({key: on(path, run) for key, run in runs.items()}, 9)
    report("zarr in shards: row sums", times, 1, "1 with 2 workers", "s")


def tiles(folder):
    for name, suffix, goal in ("HDF5", "h5", "0.8"), ("zarr", "zarr", "1"):
        path = store(folder / f"tiles.{suffix}", counts(), TILES)
        if name == "HDF5":
            runs = {"one whole read": lambda data: sums(data[...])}
            runs |= {"trainkit, 2 workers": ours(sums, 2), "trainkit, 1 worker": ours(sums, 1)}
            times = race({key: on(path, run) for key, run in runs.items()}, 9)
            report("gzip HDF5 tiles: row sums", times, 1, "0.6 with 2 workers", "s")
        fn = as_heavy_as_decoding(path)
        runs = {"dask, 2 threads": functools.partial(with_dask, fn)}
        runs |= {"trainkit, 2 workers": ours(fn, 2), "trainkit, 1 worker": ours(fn, 1)}
        times = race({key: on(path, run) for key, run in runs.items()}, 5)
        report(f"gzip {name} tiles: heavy", times, 1, f"{goal} with 2 workers", "s")


def into_gzip(folder, write):
    """Return a contender that writes to a new dataset, and closes its file."""

    def run():
        with h5py.File(folder / "written.h5", "w") as file:
            write(file.create_dataset("out", SHAPE, "f4", chunks=TILES, **GZIP))

    return run


def writing(folder):
    """Negate each count, on as many threads as there are cores."""
    import dask.array
    import zarr

    def into_zarr(write):
        def run():
            shutil.rmtree(folder / "written.zarr", ignore_errors=True)
            out = zarr.create_array(folder / "written.zarr", **in_zarr)
            start = time.perf_counter()
            write(out)
            return time.perf_counter() - start

        return run

    def contenders(data, lock):
        lazy = dask.array.from_array(data, (TILES[0], 5 * TILES[1], -1), name=False)
        dasks = functools.partial((-lazy).store, lock=lock, scheduler="threads", num_workers=cores)
        runs = {f"dask, {cores} threads": dasks}
        for workers in cores, 1:
            runs[f"trainkit, workers={workers}"] = functools.partial(
                ours(np.negative, workers), data
            )
        return runs

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    values = counts()
    runs = {key: into_gzip(folder, write) for key, write in contenders(values, True).items()}
    goal = "0.63 with 2 workers, 0.125 with 16"
    report("Memory into gzip HDF5 tiles", race(runs, 5), 1, goal, "s")

    in_zarr = {"shape": SHAPE, "dtype": "f4", "chunks": (*TILES[:2], SHAPE[2])}
    data = zarr.create_array(folder / "read.zarr", **in_zarr)
    data[...] = values
    runs = {key: into_zarr(write) for key, write in contenders(data, False).items()}
    report("zarr into zarr", race(runs, 9), 1, "1", "s")


def many_cores(folder):
    """A codec or a store that sleeps needs no core, so this shows what else limits 16 workers."""
    import zarr

    def asleep(seconds, result):
        return lambda *_, **__: time.sleep(seconds) or result

    class Slow(zarr.storage.WrapperStore):
        async def get(self, *arguments, **options):
            await asyncio.sleep(0.02)
            return await super().get(*arguments, **options)

        async def set(self, *arguments):
            await asyncio.sleep(0.02)
            await super().set(*arguments)

    values = counts()
    path = store(folder / "asleep.h5", values, TILES)
    chunk = counts(TILES).tobytes()
    # One worker leaves the codec to HDF5, which cannot be made to sleep. So compare with the sum.
    count = values.nbytes // len(chunk)
    read = on(path, ours(sums, 16))
    write = into_gzip(folder, functools.partial(ours(np.negative, 16), values))
    for name, seconds, result, run in (
        ("decompress", 0.001, chunk, read),
        ("compress", 0.003, zlib.compress(chunk, 1), write),
    ):
        codec = asleep(seconds, result)
        runs = {"workers=16": run}
        runs["the codec alone, in one thread"] = lambda codec=codec: list(map(codec, range(count)))
        with mock.patch.object(zlib, name, codec):
            times = race(runs, 3)
        title = f"gzip HDF5 tiles: {seconds * 1000:g} ms asleep to {name} each"
        report(title, times, 1, "the codec takes 8 times as long", "s")

    options = {"shape": SHAPE, "dtype": "f4", "chunks": (10, 20, SHAPE[2]), "compressors": None}
    data, out = (zarr.create_array(Slow(zarr.storage.MemoryStore()), **options) for _ in "12")
    data[...] = values
    runs = {f"workers={n}": functools.partial(ours(np.negative, n), data, out) for n in (16, 1)}
    report(
        "zarr into zarr: 20 ms for each request", race(runs, 1), 1, "1 takes 8 times as long", "s"
    )


def with_tensorstore(folder):
    import tensorstore

    def pipelined():
        result, coming = np.empty(SHAPE[:2], "f4"), deque()
        corners = [(y, x) for y in range(0, SHAPE[0], 20) for x in range(0, SHAPE[1], 20)]
        for place, (y, x) in enumerate(corners, 1):
            box = np.s_[y : y + 20, x : x + 20]
            coming.append((box, data[box].read()))
            while len(coming) > (8 if place < len(corners) else 0):
                box, future = coming.popleft()
                result[box] = sums(future.result())

    path = store(folder / "tensorstore.zarr", counts(), TILES)
    data = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()
    runs = {"its own reads, 8 ahead": pipelined}
    runs |= {f"trainkit, workers={n}": functools.partial(ours(sums, n), data) for n in (2, 1)}
    report("The zarr tiles in tensorstore: row sums", race(runs, 9), 1, "1.2", "s")


class Far:
    """Each read takes 20 ms, as from an object store."""

    shape = 2**16, 512
    chunks = 256, 512
    dtype = np.dtype("f4")
    thread_safe = True

    def __getitem__(self, index):
        time.sleep(0.02)
        return np.broadcast_to(np.float32(1), self.shape)[index].copy()


def far(folder):
    def batches(data, workers):
        return sum(map(len, ShuffledBatches(data, 128, memory=(128, "MiB"), workers=workers)))

    for name, run in ("map_chunks", functools.partial(map_chunks, sums)), ("batches", batches):
        runs = {f"workers={n}": functools.partial(run, Far(), workers=n) for n in (16, 1)}
        report(f"20 ms for each read: {name}", race(runs, 1), 1, "1 takes 8 times as long", "s")


if __name__ == "__main__":
    listed = memmap, images, chunked_out, reduction, shards, tiles, with_tensorstore
    listed += writing, far, many_cores
    parts = {part.__name__: part for part in listed}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))
