"""The views against one whole `data[...]` pass, beside PyMca, dask and h5py's `iter_chunks`."""

import contextlib
import functools
import sys
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import numpy as np
from measure import peak_megabytes, print_peak, race, report

import trainkit_chunks

SHAPE, TILES, BLOCK = (100, 200, 1024), (20, 20, 128), (1, "MB")
GZIP = {"compression": "gzip", "compression_opts": 1}
HALF = np.random.default_rng(0).random(SHAPE[:2]) < 0.5


def counts(shape=SHAPE):
    return np.random.default_rng(1).poisson(5, shape).astype(np.float32)


# The work is a sum of each row. To write, it is to negate each count: contenders share a file, so
# an edit must leave it as hard to compress as it was.


def whole_pass(data, mask, axis, writes):
    values = np.array(data) if isinstance(data, np.ndarray) else data[...]
    by_row = np.moveaxis(values, axis, -1)
    if not writes:
        return (by_row if mask is None else by_row[mask]).sum(-1)
    if mask is None:
        np.negative(values, out=values)
    else:
        by_row[mask] = -by_row[mask]
    data[...] = values


def with_view(module, data, mask, axis, writes, use_with=True, **options):
    view = module.MaskedView(data, mask, mcaAxis=axis, nMca=BLOCK, readonly=not writes, **options)
    with view if module is trainkit_chunks and use_with else contextlib.nullcontext():
        for _, block in view.items():
            np.negative(block, out=block) if writes else block.sum(-1)


def with_dask(data, mask, axis, writes):
    import dask.array

    lazy = dask.array.from_array(data, chunks=data.chunks or (1, *data.shape[1:]))
    if writes:
        edited = -lazy if mask is None else dask.array.where(mask[..., None], -lazy, lazy)
        return edited.store(data, scheduler="synchronous")
    sums = lazy.sum(axis).compute(scheduler="synchronous")
    return sums if mask is None else sums[mask]


def with_iter_chunks(data, mask, axis, writes):
    """It yields pieces of rows, which is enough for a sum but not for a fit."""
    sums = np.zeros(np.delete(data.shape, axis))
    for index in data.iter_chunks():
        rows = index[:axis] + index[axis + 1 :]
        picked, values = True if mask is None else mask[rows], data[index]
        if writes:
            data[index] = np.where(np.expand_dims(picked, -1), -values, values)
        else:
            sums[rows] += values.sum(axis) * picked


@contextlib.contextmanager
def opened(path, writes=False, **options):
    """Open afresh for each run, so that no library's cache helps the next."""
    if path.suffix == ".h5":
        with h5py.File(path, "r+" if writes else "r", **options) as file:
            yield file["data"]
    elif path.suffix == ".zarr":
        import zarr

        yield zarr.open_array(path, mode="r+")
    else:
        yield np.load(path, mmap_mode="r+") if path.stem == "memmap" else loaded(path)


loaded = functools.cache(np.load)


def store(path, values, chunks=None):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=values, chunks=chunks, **(GZIP if chunks else {}))
    elif path.suffix == ".zarr":
        import zarr

        zarr.create_array(
            path, data=values, chunks=chunks, compressors=zarr.codecs.GzipCodec(level=1)
        )
    else:
        np.save(path, values)
    return path


def contender(function, path, mask, axis, writes):
    def run():
        with opened(path, writes) as data:
            function(data, mask, axis, writes)

    return run


def compare(title, path, goal, mask=None, axis=2, writes=False):
    """Race on a layout where PyMca is slow. It runs once, on as many rows as 8 s allow."""
    case = mask, axis, writes
    runs = {"one whole pass": whole_pass, "trainkit": functools.partial(with_view, trainkit_chunks)}
    if writes:
        runs["trainkit, with no `with`"] = functools.partial(runs["trainkit"], use_with=False)
    with opened(path) as data:
        if data.chunks and path.suffix == ".h5":
            runs["h5py's iter_chunks"] = with_iter_chunks
    runs = {name: contender(run, path, *case) for name, run in {**runs, "dask": with_dask}.items()}
    times = race(runs, rounds=5)
    report(title, times, 1, goal, unit="s")
    whole = np.median(times["one whole pass"])
    for name, options in ("PyMca", {}), ("PyMca, 128 MB HDF5 cache", LARGE_CACHE):
        if path.suffix == ".h5" or not options:
            seconds, note = time_pymca(path, case, options)
            print(f"  {name:<40}{seconds:>12.3f} s {seconds / whole:>10.2f}x{note}", flush=True)


LARGE_CACHE = {"rdcc_nbytes": 128 * 2**20, "rdcc_nslots": 10007}


def time_pymca(path, case, options, seconds=8):
    """Return PyMca's time. If it is not done after `seconds`, scale up from the rows it did."""
    from PyMca5.PyMcaCore import McaStackView

    (mask, axis, writes), start, done = case, time.perf_counter(), 0
    total = np.prod(SHAPE[:2]) if mask is None else mask.sum()
    with opened(path, writes, **options) as data:
        view = McaStackView.MaskedView(data, mask, mcaAxis=axis, nMca=BLOCK, readonly=not writes)
        for _, block in view.items():
            if done and time.perf_counter() - start > seconds:
                return (time.perf_counter() - start) * total / (done + len(block)), "  (scaled up)"
            np.negative(block, out=block) if writes else block.sum(-1)
            done += len(block)
    return time.perf_counter() - start, ""


def hard_layouts(folder):
    values = counts()
    for name, suffix in ("HDF5", "h5"), ("zarr", "zarr"):
        path = store(folder / f"tiles.{suffix}", values, TILES)
        compare(f"gzip tiles, {name}: read", path, "1.3")
        compare(f"gzip tiles, {name}: 50% mask", path, "1.3", HALF)
        compare(f"gzip tiles, {name}: read and write", path, "1.3", writes=True)
    path = store(folder / "images.h5", np.moveaxis(values, 2, 0), (1, *SHAPE[:2]))
    compare("gzip, one image per chunk: read", path, "1.6", axis=0)
    path = store(folder / "contiguous.h5", values)
    compare("contiguous HDF5, 50% mask: read", path, "1.3", HALF)
    compare("contiguous HDF5, 50% mask: read and write", path, "2", HALF, writes=True)


def easy_layouts(folder):
    in_memory = {"ndarray.npy": None, "memmap.npy": None}
    on_disk = {"contiguous.h5": None, "aligned.h5": (1, *SHAPE[1:])}
    where_pymca_is_fast(folder, SHAPE, in_memory | on_disk)
    for shape in (500, 640, 64), (1000, 1280, 16), (25, 50, 16384):
        where_pymca_is_fast(folder, shape, in_memory)


def where_pymca_is_fast(folder, shape, layouts):
    from PyMca5.PyMcaCore import McaStackView

    rng = np.random.default_rng(0)
    half, sparse = (rng.random(shape[:2]) < share for share in (0.5, 0.01))
    compact = np.zeros(shape[:2], bool)
    compact[shape[0] * 3 // 10 : shape[0] // 2, shape[1] // 4 : shape[1] * 7 // 20] = True
    masks = {"all": None, "50%": half, "sparse": sparse, "compact": compact}
    values = counts(shape)
    print(f"\nWhere PyMca is fast, on {shape}: our time over its time\n  goal: at most 1")
    print(f"  {'':<28}", *(f"{name:>8}" for name in masks))
    loaded.cache_clear()
    for name, chunks in layouts.items():
        path = store(folder / name, values, chunks)
        for writes in False, True:
            ratios = []
            for mask in masks.values():
                runs = {
                    module: contender(functools.partial(with_view, module), path, mask, 2, writes)
                    for module in (trainkit_chunks, McaStackView)
                }
                ours, theirs = race(runs, rounds=1 if chunks else 7).values()
                ratios.append(np.median(np.divide(ours, theirs)))
            title = f"{path.stem}: {'read and write' if writes else 'read'}"
            print(f"  {title:<28}", *(f"{ratio:>8.2f}" for ratio in ratios), flush=True)


def growth(folder):
    print("\nTen times the size, gzip tiles, in a new process with a budget of 32 + 3 MB")
    print("  goal: at most 10 times the time; memory inside the budget")
    values, paths = counts(), [folder / "once.h5", folder / "tenfold.h5"]
    for path, times in zip(paths, (1, 10)):
        with h5py.File(path, "w") as file:
            data = file.create_dataset(
                "data", (times * 100, *SHAPE[1:]), "f4", chunks=TILES, **GZIP
            )
            for top in range(0, len(data), 100):
                data[top : top + 100] = values
    for way in "view", "masked", "map_chunks", "2 workers":
        idle = peak_megabytes(__file__, "idle", paths[0])
        peaks = [peak_megabytes(__file__, way, path) - idle for path in paths]
        runs = {path: functools.partial(measured, way, path) for path in paths}
        once, tenfold = race(runs, rounds=3).values()
        ratio = np.median(np.divide(tenfold, once))
        print(f"  {way:<14}{ratio:>6.1f}x the time; {peaks[0]:.0f} MB, then {peaks[1]:.0f} MB")


def measured(way, path):
    with opened(Path(path), rdcc_nbytes=0) as data:  # HDF5's own cache is not in our budget.
        data[0, 0]
        mask = np.resize(HALF, data.shape[:2]) if way == "masked" else None
        if way in ("map_chunks", "2 workers"):
            options = {"memory": (35, "MB"), "workers": 2 if way == "2 workers" else 1}
            trainkit_chunks.map_chunks(lambda block: block.sum(-1), data, **options)
        elif way != "idle":
            with_view(trainkit_chunks, data, mask, 2, False, cache=(32, "MB"))


if __name__ == "__main__":
    warnings.filterwarnings("error", "(cache|memory) is too small")
    parts = {"hard": hard_layouts, "easy": easy_layouts, "growth": growth}
    if len(sys.argv) == 3:
        measured(*sys.argv[1:])
        print_peak()
    else:
        with tempfile.TemporaryDirectory() as folder:
            for part in sys.argv[1:] or parts:
                parts[part](Path(folder))
