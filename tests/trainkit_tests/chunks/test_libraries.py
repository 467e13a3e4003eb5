"""What netCDF4, xarray, dask, tensorstore and scipy do in their own way."""

import sys
import threading

import numpy as np
import pytest

from trainkit_chunks import Concatenated, FullView, MaskedView, ShuffledBatches, map_chunks

from .. import run_python
from .storage import LAZY_KINDS, Counted, library, netcdf, peak_of, ramp, rows, stored, tensorstore

GAPS = np.ma.masked_equal([[1, 0, 3], [4, 5, 6], [0, 8, 9]], 0)
WAYS = {
    "view": lambda data, **options: next(MaskedView(data, **options).items())[1],
    "map": lambda data, **options: map_chunks(np.copy, data, **options),
    "batches": lambda data, **options: next(
        iter(ShuffledBatches(data, 9, shuffle=False, **options))
    ),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@each_way
@pytest.mark.parametrize("mask", [None, np.array([True, False])])
def test_a_packed_variable_gives_its_floats(way, mask, path):
    values = np.array([[0.25, 0.5, 0.75]] * 2)
    with netcdf(path, values, dtype="i2", scale_factor=0.01) as file:
        assert way(file["x"], mask=mask)[0] == pytest.approx(values[0])


@each_way
@pytest.mark.parametrize("kind", ["netcdf", "dask"])
def test_a_missing_float_is_nan(way, kind, path):
    with netcdf(path, GAPS, dtype="f4", fill_value=-9999) as file:
        data = file["x"] if kind == "netcdf" else library("dask.array").from_array(GAPS * 1.0)
        np.testing.assert_equal(way(data), (GAPS * 1.0).filled(np.nan))


@each_way
def test_a_missing_integer_is_an_error_unless_it_is_left_out_or_the_block_has_floats(way, path):
    with netcdf(path, GAPS, dtype="i4", fill_value=-9999) as file:
        has_dtype = way is not WAYS["batches"]
        with pytest.raises(ValueError, match="gave nan.*" + ("dtype=" if has_dtype else "float")):
            way(file["x"])
        found = way(file["x"], mask=np.arange(3) == 1)
        assert (found.dtype, found.sum()) == ("i4", 15)
        if has_dtype:
            np.testing.assert_equal(way(file["x"], dtype="f4"), (GAPS * 1.0).filled(np.nan))


def test_floats_from_an_array_that_names_integers_are_not_truncated_in_silence():
    data = Counted(np.full((2, 2), 0.5))
    data.dtype = np.dtype("i2")
    with pytest.raises(ValueError, match=r"gave 0\.5, which int16 cannot hold.*dtype="):
        map_chunks(np.copy, data)
    assert rows(MaskedView(data, [True, False], dtype="f8")).tolist() == [[0.5, 0.5]]


def test_floats_from_an_array_that_names_integers_are_truncated_if_dtype_asks():
    data = Counted(np.full((2, 2), 1.5))
    data.dtype = np.dtype("i2")
    assert rows(FullView(data, dtype="i8")).tolist() == [[1, 1]] * 2
    with pytest.raises(ValueError, match=r"gave 1\.5.*a float dtype"):
        list(ShuffledBatches(data, 2))


@pytest.mark.parametrize("dtype", ["i1", "i8", "f4"])
@pytest.mark.parametrize("mask", [None, [True, False, True]])
def test_a_write_leaves_missing_cells_as_they_were_stored(dtype, mask, path):
    with netcdf(path, GAPS, (3, 3), dtype, fill_value=-99, valid_max=8) as file:
        with MaskedView(file["x"], mask, dtype="f8", readonly=False) as view:
            for _, block in view.items():
                block[:, 0] = 2
        file["x"].set_auto_mask(False)
        assert file["x"][...].tolist() == [[2, -99, 3], [4 if mask else 2, 5, 6], [2, 8, 9]]


MISSING = [
    ("f4", {"fill_value": -99}, -99),
    ("i2", {"fill_value": -99}, -99),
    ("i8", {"fill_value": -99}, -99),
    ("i2", {"fill_value": -99, "scale_factor": 0.5}, -99),
    ("i2", {"missing_value": np.int16(-7)}, -7),
    ("i1", {"fill_value": -1, "_Unsigned": "true"}, -1),
    ("i2", {}, -32767),
    ("f4", {}, np.nan),
]


@pytest.mark.parametrize(("dtype", "attributes", "stored_as"), MISSING)
@pytest.mark.parametrize("way", ["map", "masked", "view", "files"])
def test_nan_is_written_as_a_missing_value(dtype, attributes, stored_as, way, path):
    values = np.array([[2, np.nan], [np.nan, 4], [6, 6]])
    with netcdf(path, np.full((3, 2), 6), (3, 2), dtype, **attributes) as file:
        out = Concatenated([file["x"]]) if way == "files" else file["x"]
        if way == "view":
            with FullView(out, nMca=1, dtype="f8", readonly=False) as view:
                for (index, _), block in view.items():
                    block[...] = values[index]
        else:
            map_chunks(np.copy, values, out, mask=[0, 1] if way == "masked" else None, rows=1)
        np.testing.assert_equal(map_chunks(np.copy, out, dtype="f8"), values)
        file["x"].set_auto_maskandscale(False)
        np.testing.assert_equal(file["x"][0, 1], stored_as)


@pytest.mark.parametrize(
    ("dtype", "attributes", "value"),
    [
        ("f4", {"fill_value": -99}, -99),
        ("i2", {"fill_value": 0}, 0),
        ("i2", {"fill_value": -99, "scale_factor": 0.5}, -49.6),
        ("i2", {"fill_value": -99, "missing_value": np.int16([-7, -8])}, -8),
        ("i2", {"valid_range": np.int16([0, 10])}, 11),
        ("f4", {"valid_min": np.float32(0)}, -1),
        ("u2", {}, 65535),
    ],
)
def test_a_number_that_would_be_read_as_missing_is_an_error(dtype, attributes, value, path):
    with netcdf(path, np.ones((2, 2)), dtype=dtype, **attributes) as file:
        with pytest.raises(ValueError, match=f"out cannot hold {value}.* missing values"):
            map_chunks(np.copy, np.array([[2, 2], [2, value]]), file["x"])
        assert file["x"][...].tolist() == [[1, 1], [1, 1]]
        file["x"].set_auto_mask(False)  # Then it is a number like any other.
        map_chunks(np.copy, np.full((2, 2), value), file["x"])
        assert file["x"][0, 0] == pytest.approx(value, abs=0.25)


def test_nan_is_refused_by_integers_that_have_no_missing_value(path):
    with netcdf(path, np.ones((1, 1)), dtype="i2") as file:
        file["x"].set_auto_mask(False)
        for out in file["x"], Concatenated([np.ones((1, 1), "i2")]):
            with pytest.raises(ValueError, match="int16 and cannot hold nan"):
                map_chunks(np.copy, np.full((1, 1), np.nan), out)


def test_a_large_write_to_netcdf_stays_inside_the_budget(path):
    def edit():
        with FullView(file["x"], cache=(9, "MiB"), nMca=64, readonly=False) as view:
            for _, block in view.items():
                block += 1

    with netcdf(path, np.zeros((1024, 2048), "f4"), (1024, 16)) as file:
        file["x"].set_auto_mask(False)
        assert peak_of(edit) < 17 * 2**20
        assert file["x"][...].min() == 1


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_floats_are_written_to_a_packed_variable(dtype, path):
    with netcdf(path, np.zeros((2, 2)), dtype=dtype, scale_factor=0.25, add_offset=1.0) as file:
        map_chunks(lambda block: block / 2, ramp(2, 2), file["x"])
        assert file["x"][...].tolist() == [[0, 0.5], [1, 1.5]]
        file["x"].set_auto_scale(False)
        map_chunks(np.negative, file["x"], file["x"])
        assert file["x"][...].tolist() == [[4, 2], [0, -2]]


@pytest.mark.parametrize("dtype", ["i2", "i4", "f4"])
@pytest.mark.parametrize("mask", [None, np.arange(40) % 3 > 0], ids=["all", "some"])
def test_packed_cells_that_are_not_edited_keep_their_bits(dtype, mask, path):
    raw = np.random.default_rng(0).uniform(0, 3e4, (40, 9)).astype(dtype)
    raw[1, 1] = -99  # Missing.
    with netcdf(path, raw, (8, 9), dtype, fill_value=-99) as file:
        file["x"].setncatts({"scale_factor": np.float32(0.001), "add_offset": np.float32(1e5)})
        with MaskedView(file["x"], mask, readonly=False) as view:
            for _, block in view.items():
                block[:, 0] = 1e5
        file["x"].set_auto_maskandscale(False)
        raw[slice(None) if mask is None else mask, 0] = 0
        assert np.array_equal(file["x"][...], raw)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_a_packed_variable_holds_its_whole_range_and_refuses_more(scale, path):
    packing = {"scale_factor": scale, "add_offset": 0.0, "_Unsigned": "true"}
    with netcdf(path, np.zeros((1, 1)), dtype="i1", **packing) as file:
        map_chunks(np.copy, np.full((1, 1), 200 * scale), file["x"])
        with pytest.raises(ValueError, match="is uint8 and cannot hold 300"):
            map_chunks(np.copy, np.full((1, 1), 300 * scale), file["x"])
        assert file["x"][...].tolist() == [[200 * scale]]


def test_netcdf_is_read_by_the_caller_alone_and_its_texts_whole(path):
    with netcdf(path, ramp(500, 2), (5, 2)) as file:
        names = file.createVariable("names", str, "d0")
        names[:] = np.array([f"name {row}" for row in range(500)], object)
        before = threading.active_count()
        for x, texts in ShuffledBatches((file["x"], names), 50, memory=16_000, workers=4):
            assert threading.active_count() == before
            assert texts.tolist() == [f"name {value // 2:.0f}" for value in x[:, 0]]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the memory from /proc")
def test_the_chunk_caches_of_concatenated_netcdf_files_do_not_add_up(tmp_path):
    netcdf(tmp_path / "0", np.zeros((64, 8192)), (8, 8192)).close()  # 4 MiB.
    for number in range(1, 12):
        (tmp_path / str(number)).write_bytes((tmp_path / "0").read_bytes())
    script = """
import netCDF4, trainkit_chunks as kit
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
files = [netCDF4.Dataset(str(number)) for number in range(12)]
settings = files[0]["x"].get_var_chunk_cache()
for count in 2, 12:
    before = peak()
    kit.map_chunks(lambda block: block[:, 0], kit.Concatenated(f["x"] for f in files[:count]))
assert files[0]["x"].get_var_chunk_cache() == settings
print(peak() - before)
"""
    assert int(run_python("-c", script, cwd=tmp_path)) < 10 * 2**10  # In kB.


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_concatenated_netcdf_files_are_read_and_written(form, tmp_path):
    chunks = (2, 2) if form == "NETCDF4" else None
    one, two = (netcdf(tmp_path / name, ramp(4, 2), chunks, form=form) for name in "12")
    with one, two:
        data = Concatenated([one["x"], two["x"]])
        map_chunks(np.negative, data, data)
        assert np.array_equal(data[:], -np.tile(ramp(4, 2), (2, 1)))


def test_astropy_is_not_asked_for_empty_rows_whose_axes_it_drops():
    with stored("fits", ramp(4, 3, 2)) as data:
        assert rows(FullView(data, nMca=2, mcaAxis=0, mcaSlice=slice(0), cache=0)).shape == (6, 0)


def test_scaled_integers_of_nibabel_are_not_truncated():
    with stored("nifti", ramp(3, 2) / 4) as data:
        with pytest.raises(ValueError, match=r"gave 0\.25, which int16 cannot hold.*dtype='f8'"):
            map_chunks(np.copy, data)
        assert np.array_equal(map_chunks(np.copy, data, dtype="f8"), ramp(3, 2) / 4)


@pytest.mark.parametrize("kind", LAZY_KINDS)
def test_a_write_that_would_not_reach_the_file_is_refused(kind):
    with stored(kind, ramp(4, 2), (2, 2)) as data:
        for write in lambda: FullView(data, readonly=False), lambda: map_chunks(abs, data, data):
            with pytest.raises(ValueError, match=r"is a lazy .*would not reach the file"):
                write()


@pytest.mark.parametrize("kind", ["netcdf", "lazy xarray", "transposed", "tensorstore"])
def test_each_librarys_chunks_are_found(kind):
    with stored(kind.replace("transposed", "lazy xarray"), np.zeros((64, 4096)), (64, 8)) as data:
        view = FullView(data.T if kind == "transposed" else data, nMca=1, cache=10**5)
        view.mcaAxis = int(kind != "transposed")
        with pytest.warns(RuntimeWarning, match=r"cache=\(2, 'MiB'\)"):
            view.items()


@each_way
def test_dasks_monthly_chunks_are_each_computed_once(way):
    months = Counted(ramp(365, 4), ((31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31), (4,)))
    data = library("dask.array").from_array(months, months.chunks, name=False, meta=ramp(0, 0))
    data = data.map_blocks(np.flip, 1, meta=ramp(0, 0))  # So that it computes a chunk whole.
    if way is WAYS["view"]:
        rows(FullView(data, nMca=20))
    elif way is WAYS["map"]:
        way(data, rows=20)
    else:
        list(ShuffledBatches(data, 9, memory=20_000, shuffle=False))
    assert list(months.reads.values()) == [1] * 12


@pytest.mark.parametrize("shards", [False, True])
def test_zarrs_rectilinear_chunks_are_each_read_and_written_once(shards, tmp_path):
    zarr = pytest.importorskip("zarr", "3.2")

    class Store(zarr.storage.LocalStore):
        async def get(self, key, *args, **kwargs):
            events.append(("get", key))
            return await super().get(key, *args, **kwargs)

        async def set(self, key, *args, **kwargs):
            events.append(("set", key))
            return await super().set(key, *args, **kwargs)

    events, sizes = [], [[2, 8, 4, 6], [2, 4]]
    options = {"shards": sizes, "chunks": (2, 2)} if shards else {"chunks": sizes}
    with zarr.config.set({"array.rectilinear_chunks": True}):
        data = zarr.create_array(Store(tmp_path), data=ramp(20, 6) + 1, **options)
        events.clear()
        for rank in range(2):
            map_chunks(np.negative, data, data, rows=3, rank=rank, world_size=2)
        assert len([event for event in events if event[0] == "set"]) == 8
        assert shards or len(events) == len(set(events)) == 16
        assert np.array_equal(rows(FullView(data, nMca=3)), -ramp(20, 6) - 1)


def test_arrays_whose_axes_have_the_same_names_in_another_order_are_refused(path):
    def named(dims):
        return library("xarray").DataArray(ramp(*[2] * len(dims)), dims=list(dims))

    cube, image, flipped = named("yxe"), named("yx"), named("xy")
    with netcdf(path, ramp(2, 2)) as file:
        for use in (
            lambda: map_chunks(pytest.fail, (cube, flipped)),
            lambda: map_chunks(pytest.fail, (cube, named("yex")), axis=(1, 2)),
            lambda: map_chunks(pytest.fail, (cube, named("kyx"))),
            lambda: map_chunks(pytest.fail, cube, flipped),
            lambda: map_chunks(pytest.fail, cube, mask=flipped > 0),
            lambda: map_chunks(pytest.fail, named(["d1", "d0", "e"]), file["x"]),
            lambda: MaskedView(cube, flipped > 0),
            lambda: ShuffledBatches((image, flipped), 1),
            lambda: Concatenated([named("tyx"), named("txy")]),
        ):
            with pytest.raises(ValueError, match=r"has the axes .* transpose"):
                use()
    assert len(rows(MaskedView(cube, flipped > 0, axesOrder=(1, 0)))) == 3
    assert len(ShuffledBatches((cube, image), 1)) == 2
    map_chunks(lambda block: block.sum(1), named("tyx"), named("tx"), axis=(1, 2))
    for other in image, named(["lat", "lon"]):
        assert np.array_equal(map_chunks(lambda _, b: b, (named("eyx"), other), axis=0), image)
    unnamed = tuple(library("xarray").DataArray(values) for values in (ramp(2, 2, 2), ramp(2, 2)))
    assert np.array_equal(map_chunks(lambda _, block: block, unnamed, axis=0), image)


def virtual(path, *sources):
    h5py = library("h5py")
    layout = h5py.VirtualLayout((len(sources), 2), "f8")
    for row, source in enumerate(sources):
        layout[row : row + 1] = h5py.VirtualSource(str(source), "x", (1, 2))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


@each_way
@pytest.mark.parametrize("fault", ["file", "dataset", "nested"])
def test_a_virtual_dataset_with_a_missing_source_is_an_error(way, fault, tmp_path):
    h5py = library("h5py")
    with h5py.File(tmp_path / "there.h5", "w") as file:
        file["x"] = np.ones((1, 2))
    if fault == "dataset":
        h5py.File(tmp_path / "gone.h5", "w").close()
    virtual(tmp_path / "inner.h5", "gone.h5")
    virtual(tmp_path / "map.h5", "there.h5", "inner.h5" if fault == "nested" else "gone.h5")
    with h5py.File(tmp_path / "map.h5") as file:
        assert file["x"][1].tolist() == [0, 0]
        with pytest.raises(FileNotFoundError, match=r"source x in gone\.h5 is missing"):
            way(file["x"])


@pytest.mark.parametrize("where", ["beside", "absolute", "moved", "cwd", "prefix", "open"])
def test_a_source_is_found_wherever_hdf5_finds_it(where, tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py", "3.5")
    (other := tmp_path / "other").mkdir()
    folder = other if where in ("absolute", "cwd", "prefix") else tmp_path
    with h5py.File(folder / "source.h5", "w") as file:
        file["x"] = np.ones((1, 2))
    virtual(
        tmp_path / "map.h5", other / "source.h5" if where in ("absolute", "moved") else "source.h5"
    )
    if where == "cwd":
        monkeypatch.chdir(other)
    with h5py.File(tmp_path / "map.h5", locking=where != "open") as file:
        settings = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if where == "prefix":
            settings.set_virtual_prefix(b"${ORIGIN}/other")
        data = h5py.Dataset(h5py.h5d.open(file.id, b"x", settings))
        for _ in range(2):  # The second time, HDF5 has the source open.
            assert map_chunks(np.copy, data).tolist() == [[1, 1]]


@pytest.mark.timeout(60, method="thread")
def test_no_thread_waits_for_the_lock_that_h5pys_visit_holds():
    def visit(name, dataset):
        found.append(map_chunks(lambda block: block[:, 0], dataset, workers=2).sum())
        found.append(sum(batch[:, 0].sum() for batch in ShuffledBatches(dataset, 8, workers=2)))

    found = []
    with stored("gzip", np.ones((40, 1024)), (1, 1024)) as data:
        data.file.visititems(visit)
    assert found == [40, 40]


@pytest.mark.parametrize("kind", ["netCDF4", "h5py"])
@pytest.mark.parametrize("axis", [0, 1], ids=["along the rows", "across them"])
@pytest.mark.parametrize("length", [0, 5])
def test_an_unlimited_dimension_that_is_too_short_is_named_with_a_fix(kind, axis, length, path):
    def lengthen(count):
        if kind == "h5py":
            out.resize(count, 0)
        else:
            file["time"][:count] = np.arange(count)

    if kind == "h5py":
        file = library(kind).File(path, "w")
        out = file.create_dataset("out", (0, 4), "f8", maxshape=(None, 4))
    else:
        file = library(kind).Dataset(path, "w")
        file.createDimension("time", None)
        file.createDimension("x", 4)
        file.createVariable("time", "i4", "time")
        out = file.createVariable("out", "f8", ("time", "x"))
    with file:
        lengthen(length)
        with pytest.raises(
            ValueError, match=rf"^out .*\({length}, 4\).* 12 along axis 0.*unlimited"
        ):
            map_chunks(np.negative, ramp(12, 4), out, axis=axis)
        lengthen(12)
        map_chunks(np.negative, ramp(12, 4), out, axis=axis)
        assert np.array_equal(out[...], -ramp(12, 4))


def test_a_slice_of_tensorstore_counts_from_0(path):
    data = tensorstore(path, ramp(8, 2), (4, 2))
    map_chunks(np.negative, data[2:5], data[2:5], workers=2)
    assert np.asarray(data)[:, 0].tolist() == [0, 2, -4, -6, -8, 10, 12, 14]


@each_way
def test_what_has_no_dense_slices_or_no_known_shape_says_why(way):
    with pytest.raises(TypeError, match="is a sparse csr_matrix"):
        way(library("scipy.sparse").eye(3, format="csr"))
    lazy = library("dask.array").ones((4, 2))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        way(lazy[lazy[:, 0] > 0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "one or more arrays"),
        ([np.ones((2, 3)), np.ones((2, 4))], r"alike beyond axis 0, got .*\(3,\).*\(4,\)"),
        ([np.ones(2), np.array(["a"])], "alike beyond axis 0"),
        (["a.h5"], r"arrays\[0\] needs shape"),
        (np.ones((2, 2)), "must be a list of arrays"),
    ],
)
def test_arrays_that_cannot_be_concatenated_are_refused(arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Concatenated(arrays)


def test_concatenated_arrays_of_two_types_lose_nothing():
    data = Concatenated([np.array([[1]], "u1"), np.array([[0.5]], "f4")])
    assert data[:].tolist() == [[1], [0.5]]
    with pytest.raises(ValueError, match=r"out\[0\] is uint8 and cannot hold 0\.5"):
        map_chunks(np.copy, np.full((2, 1), 0.5), data)


@pytest.mark.parametrize("index", [0, ..., [0, 1], np.s_[::-1], np.s_[:, :, :], ()], ids=str)
def test_concatenated_arrays_take_only_ascending_slices(index):
    with pytest.raises(TypeError, match="with ascending slices"):
        Concatenated([ramp(2, 2)])[index]
