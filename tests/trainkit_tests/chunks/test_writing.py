"""No edit is lost, and nothing else changes."""

import contextlib

import numpy as np
import pytest

from trainkit_chunks import FullView, MaskedView, izipChunkItems

from .storage import Counted, contents, ramp, stored

each_kind = pytest.mark.parametrize("kind", ["ndarray", "contiguous", "gzip", "zarr"])


def leave_by_break(view):
    for _, block in view.items():
        block[...] = -1
        break


def leave_by_exception(view):
    with contextlib.suppress(KeyError):
        for _, block in view.items():
            block[...] = -1
            raise KeyError


def leave_by_zip(view):
    for _, (_, block) in zip(range(1), view.items()):
        block[...] = -1


def leave_by_zip_of_a_kept_pass(view):
    view.kept = view.items()
    for _, (_, block) in zip(range(1), view.kept):
        block[...] = -1


def leave_by_izip(view):
    view.kept = view.items()
    for _, (_, block) in izipChunkItems(range(1), view.kept):
        block[...] = -1


def leave_by_with(view):
    with view:
        view.kept = view.items()
        next(view.kept)[1][...] = -1


@each_kind
@pytest.mark.parametrize(
    "leave",
    [
        leave_by_break,
        leave_by_exception,
        leave_by_zip,
        leave_by_zip_of_a_kept_pass,
        leave_by_izip,
        leave_by_with,
    ],
)
def test_edits_survive_leaving_early(kind, leave):
    expected = ramp(4, 3, 4)
    with stored(kind, expected, (2, 2, 2)) as data:
        view = FullView(data, nMca=3, readonly=False)
        leave(view)
        expected[0] = -1
        assert np.array_equal(contents(data), expected)


@each_kind
@pytest.mark.parametrize("mask", [None, np.arange(100) > 0], ids=["all", "most"])
def test_a_zip_that_is_kept_holds_back_only_the_last_block(kind, mask):
    with stored(kind, np.zeros((100, 2)), (100, 2)) as data:
        source = MaskedView(np.ones((100, 2)), mask, nMca=10)
        pairs = zip(source.items(), MaskedView(data, mask, nMca=10, readonly=False).items())
        for (_, old), (_, new) in pairs:
            new[...] = old
        assert contents(data)[:, 0].sum() == 90
        del pairs
        assert contents(data)[1:].all()


def test_a_pass_continues_after_a_loop_has_left_it():
    data = Counted(np.zeros((6, 1)), (6, 1))
    items = FullView(data, nMca=2, readonly=False).items()
    for value in 1, 2, 3:
        for _, block in items:
            block += value
            break
    assert data.data.ravel().tolist() == [1, 1, 2, 2, 3, 3]


@each_kind
def test_an_edit_after_the_next_block_is_an_error_unless_the_view_only_reads(kind):
    with stored(kind, np.zeros((6, 2)), (4, 2)) as data:
        with FullView(data, nMca=2, readonly=False) as view:
            for _, block in list(view.items()):
                with pytest.raises(ValueError, match="read-only"):
                    block += 1
        assert [block.flags.writeable for _, block in list(FullView(data).items())] == [True]


@pytest.mark.parametrize(
    ("stored_as", "dtype"), [("f8", "i4"), ("i4", "u1"), ("i2", "?"), ("c16", "f8")]
)
def test_a_type_that_would_hide_an_edit_is_refused_for_writing_only(stored_as, dtype):
    data = np.ones((2, 2), stored_as)
    with pytest.raises(ValueError, match=f"dtype must hold the array's {data.dtype}, got"):
        FullView(data, dtype=dtype, readonly=False)
    assert FullView(data, dtype=dtype).dtype == dtype


def test_a_failed_read_ends_the_pass_and_keeps_the_edits_before_it():
    class Failing(Counted):
        def __getitem__(self, index):
            if index[0].start == 4:
                raise OSError("bad sector")
            return super().__getitem__(index)

    data = Failing(np.zeros((12, 1)), (4, 1))
    items = FullView(data, nMca=3, readonly=False).items()
    next(items)[1][...] = 1
    with pytest.raises(OSError, match="bad sector"):
        next(items)
    assert (list(items), data.data.sum()) == ([], 3)


@each_kind
def test_two_zipped_writers_with_disjoint_masks_lose_nothing(kind):
    even = ramp(6, 4) % 2 == 0
    with stored(kind, np.zeros((6, 4, 3)), (3, 4, 3)) as data:
        views = [MaskedView(data, mask, nMca=5, readonly=False) for mask in (even, ~even)]
        for (_, first), (_, second) in izipChunkItems(*(view.items() for view in views)):
            first += 1
            second += 2
        assert np.array_equal(contents(data)[..., 0], np.where(even, 1, 2))


@each_kind
def test_a_row_that_is_not_edited_keeps_what_another_writer_put_there(kind):
    with stored(kind, np.zeros((2, 3)), (2, 3)) as data:
        for _, block in FullView(data, readonly=False).items():
            block[0], data[1] = 1, np.full(3, 2.0)
        assert contents(data)[:, 0].tolist() == [1, 2]


@each_kind
def test_a_cell_that_is_not_edited_keeps_its_bits_under_a_narrower_type(kind):
    with stored(kind, np.full((2, 2), 2**24 + 1)) as data:
        for _, block in FullView(data, dtype="f4", readonly=False).items():
            block[0, 0] = 7
        assert contents(data).tolist() == [[7, 2**24 + 1], [2**24 + 1] * 2]


@pytest.mark.parametrize("dtype", ["f4", ">f8", "c16"])
def test_nothing_is_written_if_nothing_is_edited_even_with_nan(dtype):
    data = Counted(np.full((4, 3), np.nan, dtype), (2, 3))
    assert len(list(FullView(data, nMca=1, readonly=False).items())) == 4
    assert not data.writes


def test_changing_the_sign_of_zero_is_an_edit():
    data = np.zeros((1, 2))
    for _, block in FullView(data, readonly=False).items():
        block[0, 1] = -0.0
    assert np.signbit(data).tolist() == [[False, True]]


@each_kind
@pytest.mark.parametrize(
    ("stored_as", "value"),
    [("u1", 300.0), ("u1", np.nan), ("u1", -1), ("i4", 1.5), ("f4", 1e300), ("f8", 1j), ("?", 2)],
)
def test_a_value_that_the_source_cannot_hold_leaves_its_whole_block_unwritten(
    kind, stored_as, value
):
    def edit(view):
        for count, (_, block) in enumerate(view.items()):
            block[...] = 1
            block[-1, -1] = value if count == 1 else 1

    with stored(kind, np.zeros((9, 2), stored_as), (4, 2)) as data:
        with pytest.raises(ValueError, match=f"cannot hold {value}".replace("+", r"\+")):
            edit(FullView(data, nMca=3, dtype=type(value), readonly=False))
        assert contents(data).tolist() == [[1, 1]] * 3 + [[0, 0]] * 6


def test_a_write_that_fails_after_break_raises_on_leaving_with():
    class Full(Counted):
        def __setitem__(self, index, values):
            raise OSError("disk full")

    with (
        pytest.raises(ValueError, match="cannot hold -1"),
        FullView(np.zeros((4, 2), "u1"), dtype=int, readonly=False) as view,
    ):
        leave_by_break(view)
    view = FullView(Full(ramp(4, 2), (4, 2)), nMca=1, readonly=False)
    with pytest.raises(OSError, match="disk full"), view:
        leave_by_break(view)


def test_read_only_storage_is_refused_before_the_first_block(tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = ramp(2, 2)
    zarr.save(tmp_path / "a.zarr", ramp(2, 2))
    with h5py.File(tmp_path / "a.h5") as file:
        for data in np.broadcast_to(1, (2, 2)), file["x"], zarr.open(tmp_path / "a.zarr", mode="r"):
            view = FullView(data)
            view.readonly = False
            with pytest.raises(ValueError, match="readonly=False, data must be writable"):
                view.items()


@pytest.mark.parametrize(("stored_as", "value"), [("f4", 0.1), ("c8", 0.1j), ("f8", 2 + 0j)])
def test_a_float_may_be_rounded_and_a_real_complex_number_is_real(stored_as, value):
    data = np.zeros((1, 1), stored_as)
    for _, block in FullView(data, dtype=type(value), readonly=False).items():
        block[...] = value
    assert data.item() == pytest.approx(value)


def test_without_with_a_failed_write_raises_on_closing_the_pass():
    items = FullView(np.zeros((4, 2), "u1"), dtype=int, readonly=False).items()
    next(items)[1][...] = -1
    with pytest.raises(ValueError, match="cannot hold -1"):
        items.close()


def test_a_chunk_whose_selected_rows_fill_it_is_not_read_again_to_write():
    data = Counted(np.zeros((8, 2)), (4, 2))
    for _, block in MaskedView(data, np.arange(8) < 4, readonly=False).items():
        block += 1
    assert (data.reads, data.writes) == ({(0, 0): 1}, {(0, 0): 1})
