"""Real storage of each kind, and a wrapper that counts what is read and written."""

import collections
import contextlib
import itertools
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

from trainkit_chunks import Concatenated

KINDS = ["ndarray", "memmap", "tensor", "contiguous", "gzip", "virtual", "zarr"]
KINDS += ["netcdf", "tensorstore", "xarray", "files", "masked"]
LAZY_KINDS = ["lazy xarray", "dask"]
UNKNOWN_KINDS = ["fits", "nifti", "h5netcdf", "mfdataset"]  # We have no adapter for them.


@contextlib.contextmanager
def stored(kind, values, chunks=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data")
        if kind == "ndarray":
            yield values.copy()
        elif kind == "masked":
            yield np.ma.array(values, copy=True)
        elif kind == "memmap":
            # Outside the folder: Windows cannot delete a file that a test still has mapped.
            with tempfile.TemporaryFile() as file:
                data = np.memmap(file, values.dtype, "w+", shape=values.shape)
                data[...] = values
                yield data
        elif kind == "tensor":
            yield pytest.importorskip("torch").tensor(values)
        elif kind == "zarr":
            yield pytest.importorskip("zarr").array(values, chunks=chunks or values.shape)
        elif kind == "netcdf":
            with netcdf(path, values, chunks) as file:
                yield file["x"]
        elif kind == "lazy xarray":
            netcdf(path, values, chunks).close()
            with library("xarray").open_dataset(path, engine="netcdf4") as file:
                yield file["x"]
        elif kind == "xarray":
            yield library("xarray").DataArray(values.copy())
        elif kind == "dask":
            yield library("dask.array").from_array(values.copy(), chunks or -1)
        elif kind == "tensorstore":
            yield tensorstore(path, values, chunks)
        elif kind == "fits":
            fits = library("astropy.io.fits")
            fits.writeto(path, values)
            with fits.open(path, memmap=False) as file:
                yield file[0].section
        elif kind == "nifti":  # It stores integers, and its slices are floats.
            nibabel = library("nibabel")
            image = nibabel.Nifti1Image((values * 4 - 10).astype("i2"), np.eye(4))
            image.header.set_slope_inter(0.25, 2.5)
            yield nibabel.Nifti1Image.from_bytes(image.to_bytes()).dataobj
        elif kind == "h5netcdf":
            netcdf(path, values, chunks).close()
            with library("h5netcdf").File(path, "r+") as file:
                yield file["x"]
        elif kind == "mfdataset":
            parts = np.array_split(values, min(len(values), 3))
            paths = [f"{path}{number}" for number in range(len(parts))]
            for name, part in zip(paths, parts):
                sizes = chunks and np.minimum(chunks, part.shape).tolist()
                netcdf(name, part, sizes, form="NETCDF4_CLASSIC").close()
            with contextlib.closing(library("netCDF4").MFDataset(paths, aggdim="d0")) as file:
                yield file.variables["x"]
        elif kind == "files":
            with contextlib.ExitStack() as stack:
                parts = [part for part in np.split(values, [len(values) // 3, -1]) if len(part)]
                sizes = [chunks and tuple(np.minimum(chunks, part.shape)) for part in parts]
                yield Concatenated(
                    stack.enter_context(stored("gzip", *each)) for each in zip(parts, sizes)
                )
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


def library(name):
    with warnings.catch_warnings():  # netCDF4's wheel warns of numpy's sizes, as it is imported.
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


def netcdf(path, values, chunks=None, dtype=None, fill_value=None, form="NETCDF4", **attributes):
    """Return an open file, with the variable `x`."""
    file = library("netCDF4").Dataset(path, "w", format=form)
    axes = [file.createDimension(f"d{axis}", size).name for axis, size in enumerate(values.shape)]
    options = {"chunksizes": chunks, "zlib": bool(chunks), "fill_value": fill_value}
    variable = file.createVariable("x", dtype or values.dtype, axes, **options)
    variable.setncatts(attributes)
    variable[...] = values
    return file


def tensorstore(path, values, chunks=None):
    module = library("tensorstore")
    layout = module.ChunkLayout(chunk_shape=chunks or values.shape)
    options = {"dtype": values.dtype, "shape": values.shape, "chunk_layout": layout, "create": True}
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}}
    context = module.Context({"file_io_sync": False})
    array = module.open(spec, context=context, **options).result()
    array[...] = values
    return array


def contents(data):
    data = data.data if isinstance(data, Counted) else data
    if isinstance(data, Concatenated):
        return np.concatenate([contents(array) for array in data.arrays])
    return np.array(data.numpy() if hasattr(data, "is_cpu") else data[...])


class Counted:
    """Passes slices on to `data`, and counts for each chunk the calls that touch it.

    `chunks` has a size for each axis, or as dask has it, the size of each chunk.
    """

    thread_safe = True

    def __init__(self, data, chunks=None):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype
        self.chunks = chunks or getattr(data, "chunks", None)
        self.reads, self.writes, self.calls = collections.Counter(), collections.Counter(), 0

    def touched(self, index):
        self.calls += 1
        index = index if isinstance(index, tuple) else (index,)
        sides = zip(index, self.shape, self.chunks or self.shape)
        return itertools.product(
            *({chunk_of(i, size) for i in range(n)[s]} for s, n, size in sides)
        )

    def __getitem__(self, index):
        self.reads.update(self.touched(index))
        return self.data[index]

    def __setitem__(self, index, values):
        self.writes.update(self.touched(index))
        self.data[index] = values


def chunk_of(index, sizes):
    if isinstance(sizes, tuple):
        return int(np.searchsorted(np.cumsum(sizes), index, "right"))
    return index // sizes


def uneven(rng, shape):
    """Return random chunks for that shape, with the size of each one."""
    cuts = (np.flatnonzero(rng.random(n - 1) < 0.4) + 1 for n in shape)
    return tuple(tuple(np.diff([0, *each, n]).tolist()) for each, n in zip(cuts, shape))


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
    thread_safe = True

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
