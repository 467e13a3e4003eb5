"""numpy's masked arrays, as netCDF4's slices are: as data, masks, results and `out`."""

import numpy as np
import pytest

from trainkit_chunks import (
    Concatenated,
    FullView,
    MaskedView,
    ShuffledBatches,
    imap_chunks,
    map_chunks,
)

from .storage import netcdf, ramp, rows

WITH_NAN = np.array([[1, np.nan, 3], [4, 5, 6], [np.nan, 8, 9]])
READERS = {
    "view": lambda data, **options: next(MaskedView(data, **options).items())[1],
    "map": lambda data, **options: map_chunks(np.copy, data, workers=2, **options),
    "imap": lambda data, **options: next(imap_chunks(np.asarray, data, **options))[1],
    "batches": lambda data, **options: np.concatenate(
        list(ShuffledBatches(data, 2, shuffle=False, **options))
    ),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def field(dtype="f8"):
    return np.ma.masked_equal(np.nan_to_num(WITH_NAN, nan=99).astype(dtype), 99)


@each_reader
@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Concatenated([data[:1], data[1:]])]
)
def test_a_masked_float_is_nan_and_the_array_is_not_changed(read, wrap):
    data = field()
    found = read(wrap(data))
    assert type(found) is np.ndarray
    np.testing.assert_equal(found, WITH_NAN)
    assert data.data[data.mask].tolist() == [99, 99]


@each_reader
@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_a_masked_integer_needs_floats_or_a_mask_that_leaves_it_out(read, dtype):
    with pytest.raises(ValueError, match=r"gave nan.*(dtype='f8'|float dtype)"):
        read(field(dtype))
    assert read(field(dtype), mask=[False, True, False]).sum() == 15
    assert read(field(dtype)[1:2]).dtype == dtype
    if read is not READERS["batches"]:
        np.testing.assert_equal(read(field(dtype), dtype="f4"), WITH_NAN)


def test_masked_labels_stay_with_their_samples():
    labels = np.ma.masked_where(np.arange(900) % 7 == 0, np.arange(900.0))
    for numbers, found in ShuffledBatches((np.arange(900), labels), 100, memory=8000):
        np.testing.assert_equal(found, np.where(numbers % 7 == 0, np.nan, numbers))


@pytest.mark.parametrize("dtype", ["U1", "M8[D]", "i4,i4"])
def test_masked_values_of_a_type_with_no_nan_are_refused(dtype):
    labels = np.ma.zeros(2, dtype)
    assert len(next(iter(ShuffledBatches(labels, 2)))) == 2
    labels[0] = np.ma.masked
    with pytest.raises(TypeError, match=r"data has masked values .* \.filled\(value\)"):
        ShuffledBatches(labels, 2)


@each_reader
@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f4"])
def test_a_masked_flag_is_false(read, dtype):
    mask = np.ma.array([1, 1, 0, 1], dtype, mask=[False, True, False, False])
    found = read(1 + ramp(4, 1), mask=mask)
    assert found[found > 0].tolist() == [1, 4]


def test_a_missing_flag_of_a_netcdf_variable_is_false(tmp_path):
    with netcdf(tmp_path / "land.nc", field("i2"), fill_value=99) as file:
        for mask in file["x"], file["x"][...]:
            found = map_chunks(np.ravel, np.ones((3, 3, 1)), mask=mask)
            assert np.array_equal(found, ~np.isnan(WITH_NAN))


@pytest.mark.parametrize("wrap", [lambda indices: indices, lambda indices: (indices,)])
def test_a_masked_index_is_refused(wrap):
    indices = np.ma.array([2, 3, 1, 0])
    assert rows(MaskedView(ramp(4, 1), wrap(indices))).ravel().tolist() == [2, 3, 1, 0]
    indices[3] = np.ma.masked
    with pytest.raises(ValueError, match="mask lists indices, and some are masked"):
        MaskedView(ramp(4, 1), wrap(indices))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("pack", [lambda result: result, list], ids=["array", "list of rows"])
def test_a_masked_result_is_nan(dtype, pack):
    def fn(block):
        return pack(np.ma.masked_equal(block, 99))

    found = map_chunks(fn, field(dtype).data[[1, 0, 2]], rows=1)  # The first has none.
    np.testing.assert_equal(found, WITH_NAN[[1, 0, 2]])
    with pytest.raises(ValueError, match="out is int16 and cannot hold nan"):
        map_chunks(fn, field(dtype).data, np.zeros((3, 3), "i2"))


def test_a_list_of_results_may_hold_the_masked_constant():
    means = map_chunks(
        lambda block: [np.ma.masked_less(row, 4).mean() for row in block], ramp(2, 3)
    )
    np.testing.assert_equal(means, [np.nan, 4.5])


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("new", [np.ma.zeros, np.ma.masked_all])
def test_nan_is_written_as_a_masked_value_and_a_number_unmasks(dtype, new):
    out = new((3, 3), dtype)
    assert map_chunks(np.copy, WITH_NAN, out) is out
    assert out.tolist() == field().tolist()


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_an_edit_in_place_keeps_the_mask_and_what_lies_under_it(dtype):
    data = field(dtype)
    map_chunks(np.negative, data, data, dtype="f8")
    with FullView(data, dtype="f8", readonly=False) as view:
        for _, block in view.items():
            block *= 2
    assert data.tolist() == (-2 * field()).tolist()
    assert data.data[data.mask].tolist() == [99, 99]


def test_an_out_that_overlaps_or_has_a_hard_mask_is_refused():
    data = field()
    for out in data[1:], data.data[1:]:
        with pytest.raises(ValueError, match="overlaps"):
            map_chunks(pytest.fail, data[:-1], out)
    with pytest.raises(ValueError, match=r"out has a hard mask.*soften_mask"):
        map_chunks(pytest.fail, WITH_NAN, data.harden_mask())


def test_to_resume_into_netcdf_by_a_masked_mask_is_an_error_whose_fix_works(tmp_path):
    with netcdf(tmp_path / "out.nc", field(), fill_value=np.nan) as file:
        out = file["x"]
        mask = np.isnan(out[...])  # It is masked just where it should be true.
        with pytest.raises(ValueError, match=r"mask picks no row.*mask\.filled\(True\)"):
            map_chunks(pytest.fail, ramp(3, 3, 1), out, mask=mask)
        map_chunks(np.ravel, ramp(3, 3, 1), out, mask=mask.filled(True))
        assert np.array_equal(out[...], np.where(np.isnan(WITH_NAN), ramp(3, 3), WITH_NAN))
        map_chunks(pytest.fail, ramp(3, 3, 1), out, mask=np.isnan(out[...]))  # All is done.
    assert not map_chunks(np.ravel, ramp(3, 3, 1), mask=field() > 50).any()
