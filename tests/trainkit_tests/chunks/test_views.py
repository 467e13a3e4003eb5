"""Arguments, masks and passes."""

import numpy as np
import pytest

from trainkit_chunks import (
    ChunkedView,
    FullView,
    MaskedView,
    ShuffledBatches,
    izipChunkItems,
    map_chunks,
)

from .storage import Counted, ramp, rows, stored

A = ramp(2, 3, 4)
MASK = np.array([[1, 0, 1], [0, 1, 1]], bool)


@pytest.mark.parametrize(
    ("size", "lengths"),
    [
        (None, [6]),
        ((100, "mib"), [6]),
        ((0.5, "MB"), [6]),
        ((100, "b"), [3, 3]),
        (np.int64(2), [2, 1, 2, 1]),
        (0, [1] * 6),
    ],
)
def test_a_blocks_size_is_rows_or_memory(size, lengths):
    for view in FullView(A, nMca=size), ChunkedView(A, size, None):
        assert [len(block) for _, block in view.items()] == lengths


@pytest.mark.parametrize("kind", ["contiguous", "tensor", "zarr"])
def test_a_mask_may_be_stored_like_the_data(kind):
    with stored(kind, MASK) as mask:
        assert np.array_equal(rows(MaskedView(A, mask)), A[MASK])


@pytest.mark.parametrize(
    ("data", "mask", "meaning"),
    [
        (A, MASK.tolist(), MASK),
        (A, MASK * np.uint8(255), MASK),
        (A, MASK * 1.0, MASK),
        (A, ([1, 0, -1, 1], (2, 1, 0, 1)), ([1, 0, -1, 1], [2, 1, 0, 1])),
        (A, np.ix_([1, 0], [2, 0]), np.ix_([1, 0], [2, 0])),
        (A, (1, [0, 2]), (1, [0, 2])),
        (A, ([], []), MASK & False),
        (ramp(6, 4), np.array([1, 3, 5]), [1, 3, 5]),
        (ramp(3, 4), [2, 0, 1], [2, 0, 1]),
        (ramp(4, 4), np.array([1, 0, 0, 1]), [0, 3]),
        (ramp(3, 4), [-1, 0, 1], [2, 0, 1]),
        (ramp(2, 4), [-1, 0], [1, 0]),
        (ramp(4, 4), [], []),
        (ramp(500, 4), np.uint8([0, 255] * 250), np.s_[1::2]),
        (ramp(4, 4), np.uint8([2, 0, 1, 1]), [0, 2, 3]),
        (ramp(2, 4), [1.0, 0.0], [0]),
        (ramp(2, 4), ([1, 0],), [1, 0]),
    ],
)
def test_each_form_of_mask_picks_numpys_rows(data, mask, meaning):
    for source in data, Counted(data, (2,) * data.ndim):
        assert np.array_equal(rows(MaskedView(source, mask, nMca=3)), data[meaning].reshape(-1, 4))


@pytest.mark.parametrize(
    "use",
    [
        MaskedView,
        lambda d, mask: map_chunks(abs, d, mask=mask),
        lambda d, mask: ShuffledBatches(d, 1, mask=mask),
    ],
    ids=["view", "map", "batches"],
)
@pytest.mark.parametrize(
    ("length", "mask"),
    [
        (500, [0, 255] * 250),
        (500, np.arange(499) % 2),
        (500, np.ones(499, int)),
        (500, np.uint8([1, 3])),
        (3, [0.1, 0.5, 0.9]),
        (3, [2.0, 1.0, 3.0]),
        (2, [1, 0]),
    ],
)
def test_a_mask_that_may_mean_two_things_is_refused(use, length, mask):
    with pytest.raises(ValueError, match=r"mask has .* pass booleans"):
        use(ramp(length, 2), mask)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4), (3, 0)])
def test_an_empty_array_has_no_cells(shape):
    assert rows(FullView(np.empty(shape), readonly=False)).shape == (np.prod(shape[:-1]), shape[-1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": MASK.T}, ValueError, r"shape \(3, 2\).*shape \(2, 3\)"),
        ({"mask": np.ones(6, bool)}, ValueError, r"shape \(6,\).*shape \(2, 3\)"),
        ({"mask": np.where(MASK, 1, np.nan)}, ValueError, "float64, .* pass booleans"),
        ({"mask": MASK * 0.5}, ValueError, r"values such as \[0. +0.5\]: pass booleans"),
        ({"mask": ([0, 1], [0, 3])}, IndexError, r"each axis of \(2, 3\): index 3 is out"),
        ({"mask": ([-3], [0])}, IndexError, "index -3"),
        ({"mask": ([0, 1], [0, 1, 2])}, IndexError, r"mask needs .*\(2,\) \(3,\)"),
        ({"mask": ([0],)}, IndexError, r"for each axis of \(2, 3\)"),
        ({"mask": ([0.5], [0])}, IndexError, "float64"),
        ({"mask": ([1, -1], [0, 0])}, ValueError, "1 repeated"),
        ({"nMca": -5}, ValueError, "nMca .* got -5"),
        ({"nMca": 2.5}, ValueError, "nMca .* got 2.5"),
        ({"nMca": (1, "TB")}, ValueError, r"nMca .* got \(1, 'TB'\)"),
        ({"cache": "1 GB"}, ValueError, "cache .* got '1 GB'"),
        ({"mcaAxis": 3}, ValueError, "mcaAxis .* from -3 to 2, got 3"),
        ({"mcaSlice": 2}, ValueError, "mcaSlice .* got 2"),
        ({"mcaSlice": slice(0.5, 2)}, ValueError, r"mcaSlice .* got slice\(0.5"),
        ({"axesOrder": (0, 2)}, ValueError, r"axesOrder .* got \(0, 2\)"),
        ({"order": "F"}, ValueError, "order .* got 'F'"),
        ({"dtype": "real"}, TypeError, "dtype must be of a numeric numpy type, got 'real'"),
        ({"cache": (1, 2, "MB")}, ValueError, r"cache .* got \(1, 2, 'MB'\)"),
        ({"dtype": str}, TypeError, "dtype must be of a numeric"),
    ],
)
def test_a_bad_argument_is_named_before_any_read(options, error, message):
    data = Counted(A)
    with pytest.raises(error, match=message):
        MaskedView(data, **options)
    assert not data.calls


def test_bad_data_and_bad_keys_are_named():
    with pytest.raises(TypeError, match="data needs shape, dtype and slicing, got a list"):
        FullView(A.tolist())
    with pytest.raises(ValueError, match="got 'selct'"):
        FullView(A).items("selct")


def test_two_passes_are_independent_and_settings_take_effect():
    view = FullView(A, nMca=3)
    first, second = view.items(), view.items()
    assert [next(items)[1][0, 0] for items in (first, first, second)] == [0, 12, 0]
    view.nMca, view.mcaSlice = 6, slice(1, 3)
    assert [block.shape for _, block in view.items()] == [(6, 2)]
    assert next(second)[1].shape == (3, 4)


def test_zipping_views_whose_blocks_differ_is_an_error():
    by_memory = [FullView(A, nMca=(100, "b"), dtype=dtype) for dtype in ("f8", "f4")]
    by_count = [FullView(data, nMca=3) for data in (A, A[:1])]
    for views in by_memory, by_count, by_count[::-1]:
        with pytest.raises(ValueError, match="the same nMca in rows"):
            list(izipChunkItems(*(view.items() for view in views)))
    tiled = [FullView(Counted(A, c), nMca=2, order="storage") for c in [(2, 1, 4), (1, 2, 4)]]
    with pytest.raises(ValueError, match="give each order='C'"):
        izipChunkItems(*(view.items() for view in tiled))
    assert list(izipChunkItems("ab", range(5))) == [("a", 0), ("b", 1)]


def test_the_order_of_the_axes_can_change_between_passes():
    view = FullView(A, nMca=0)
    view.axesOrder = 0, 1
    assert (view.nMca, rows(view)[:, 0].tolist()) == (1, [0, 12, 4, 16, 8, 20])
    assert MaskedView(A, MASK, nMca=0).nMca == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.array(1.0), {}, r"shape \(\): it needs an axis"),
        (np.array([["1"]]), {"dtype": float}, "data must be of a numeric"),
        (A, {"mask": np.array([0, 1])}, "pass booleans"),
    ],
)
def test_an_array_with_no_rows_of_numbers_or_a_mask_short_of_an_axis_is_refused(
    data, options, message
):
    with pytest.raises((TypeError, ValueError), match=message):
        MaskedView(data, **options)


def test_storage_that_cannot_be_written_gives_blocks_that_can():
    class Frozen:
        shape, dtype = A.shape, A.dtype

        def __getitem__(self, index):
            values = A[index].copy()
            values.flags.writeable = False
            return values

    assert [block.flags.writeable for _, block in FullView(Frozen()).items()] == [True]
    with pytest.raises(ValueError, match="must be writable, got a read-only Frozen"):
        FullView(Frozen(), readonly=False)
