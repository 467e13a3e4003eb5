"""Real storage of each kind, and a wrapper that counts what is read and written."""

import collections
import contextlib
import itertools
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

KINDS = ["ndarray", "memmap", "tensor", "contiguous", "gzip", "virtual", "zarr"]


@contextlib.contextmanager
def stored(kind, values, chunks=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data")
        if kind == "ndarray":
            yield values.copy()
        elif kind == "memmap":
            np.save(path, values)
            yield np.load(path.with_suffix(".npy"), mmap_mode="r+")
        elif kind == "tensor":
            yield pytest.importorskip("torch").tensor(values)
        elif kind == "zarr":
            yield pytest.importorskip("zarr").array(values, chunks=chunks or values.shape)
        else:
            h5py = pytest.importorskip("h5py")
            options = {"chunks": chunks or True, "compression": "gzip", "shuffle": True}
            with h5py.File(path, "w") as file:
                data = file.create_dataset(
                    "x", data=values, **({} if kind == "contiguous" else options)
                )
                if kind == "virtual":
                    layout = h5py.VirtualLayout(values.shape, values.dtype)
                    layout[...] = h5py.VirtualSource(".", "x", values.shape)
                    data = file.create_virtual_dataset("virtual", layout)
                yield data


def contents(data):
    data = data.data if isinstance(data, Counted) else data
    return np.array(data.numpy() if hasattr(data, "is_cpu") else data[...])


class Counted:
    """Passes slices on to `data`, and counts for each storage chunk the calls that touch it."""

    def __init__(self, data, chunks=None):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype
        self.chunks = chunks or getattr(data, "chunks", None)
        self.reads, self.writes, self.calls = collections.Counter(), collections.Counter(), 0

    def touched(self, index):
        self.calls += 1
        index = index if isinstance(index, tuple) else (index,)
        sides = zip(index, self.shape, self.chunks or self.shape)
        return itertools.product(*({i // size for i in range(n)[part]} for part, n, size in sides))

    def __getitem__(self, index):
        self.reads.update(self.touched(index))
        return self.data[index]

    def __setitem__(self, index, values):
        self.writes.update(self.touched(index))
        self.data[index] = values


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Zeros:
    """Of any size. Like storage on disk, it makes a new array for each read."""

    dtype = np.dtype("f4")

    def __init__(self, shape, chunks):
        self.shape, self.chunks = shape, chunks

    def __getitem__(self, index):
        return np.broadcast_to(self.dtype.type(0), self.shape)[index].copy()

    def __setitem__(self, index, values):
        np.ascontiguousarray(values)


def ramp(*shape):
    return np.arange(float(np.prod(shape))).reshape(shape)


def rows(view):
    return np.concatenate([np.empty((0, view.nChan)), *(block for _, block in view.items())])
