"""Reductions over the rows, and the arguments `rows` and `window`."""

import functools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from trainkit_chunks import imap_chunks, map_chunks

from .storage import Counted, Zeros, peak_of, ramp, stored

VALUES = np.random.default_rng(0).random((40, 30, 64), "f4")
COLUMN_SUMS = functools.partial(np.sum, axis=0)  # Any process can import it.
each_function = pytest.mark.parametrize(
    "run", [map_chunks, lambda *a, **k: list(imap_chunks(*a, **k))], ids=["map", "imap"]
)


@pytest.mark.parametrize("mask", [None, VALUES[..., 0] > 0.5], ids=["all", "half"])
def test_a_sum_has_the_same_bits_with_threads_or_processes(mask):
    def total(workers):
        parts = imap_chunks(COLUMN_SUMS, data, mask=mask, rows=30, workers=workers)
        return sum(part for _, part in parts)

    spawn = multiprocessing.get_context("spawn")
    with stored("gzip", VALUES, (10, 10, 32)) as data, ProcessPoolExecutor(2, spawn) as pool:
        one, threads, processes = map(total, [1, 5, pool])
    assert one.tobytes() == threads.tobytes() == processes.tobytes()
    np.testing.assert_allclose(one, VALUES[mask].reshape(-1, 64).sum(0), rtol=1e-5)


def test_ranks_share_out_the_blocks_and_each_chunk_is_read_once():
    data = Counted(VALUES, (10, 10, 32))
    shares = [list(imap_chunks(len, data, rank=rank, world_size=3)) for rank in range(3)]
    seen = np.zeros((40, 30), int)
    for index, _ in (item for share in shares for item in share):
        seen[index] += 1
    assert [sum(rows for _, rows in share) for share in shares] == [400] * 3
    assert {*seen.flat, *data.reads.values()} == {1}


def test_arguments_are_checked_at_the_call_and_nothing_is_read_before_the_loop():
    data = Counted(VALUES)
    with pytest.raises(ValueError, match="workers must be an integer from 1 up, got 0"):
        imap_chunks(len, data, workers=0)
    imap_chunks(len, data, workers=2)
    assert not data.calls
    assert list(imap_chunks(pytest.fail, data, mask=np.zeros((40, 30), bool))) == []


def test_leaving_the_loop_ends_the_threads():
    data, before = Counted(VALUES, (1, 1, 64)), threading.active_count()
    for _ in imap_chunks(len, data, rows=1, workers=3):
        assert threading.active_count() > before
        break
    assert (threading.active_count(), data.calls < 100) == (before, True)


@pytest.mark.parametrize("workers", [1, 8])
def test_a_reduction_stays_inside_the_budget(workers):
    parts = imap_chunks(
        np.copy, Zeros((100, 200, 256), (10, 20, 64)), memory=2**22, workers=workers
    )
    assert peak_of(lambda: sum(part.sum() for _, part in parts)) < 2**22


def test_rows_lets_all_workers_share_a_small_map():
    def fit(block):
        sizes.append(len(block))
        if len(sizes) <= 16:
            barrier.wait()
        return block[:, 0]

    sizes, barrier, data = [], threading.Barrier(16, timeout=20), ramp(50, 50, 8)
    assert np.array_equal(map_chunks(fit, data, rows=10, workers=16), data[..., 0])
    assert max(sizes) == 10


@pytest.mark.parametrize("chunks", [None, (40, 50, 64), (8, 10, 64)])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("share", [1, 0.6])
def test_a_small_job_has_many_blocks_by_default_and_reads_no_more_often(chunks, ranks, share):
    def sizes_and_reads(**options):
        data = Counted(np.zeros((40 * ranks, 50, 64), "f4"), chunks)
        blocks = imap_chunks(len, data, mask=mask, world_size=ranks, **options)
        return [size for _, size in blocks], data.calls

    mask = np.random.default_rng(0).random((40 * ranks, 50)) < share
    sizes, reads = sizes_and_reads()
    assert 60 <= len(sizes) <= 128
    assert reads == sizes_and_reads(rows=2**20 // 256)[1]


def test_a_tiny_job_is_not_cut_into_single_rows():
    assert [size for _, size in imap_chunks(len, ramp(48, 3))] == [16] * 3


@pytest.mark.parametrize("grid", [(), (17,), (17, 17), (5, 1, 9)])
@pytest.mark.parametrize("masked", [False, True])
def test_an_array_at_the_index_lines_up_with_the_rows_of_the_block(grid, masked):
    numbers = ramp(*grid)
    data = Counted(numbers[..., None].repeat(3, -1), (4,) * len(grid) + (3,))  # Edges of one row.
    mask = numbers % 3 != 1 if masked else None
    blocks = list(imap_chunks(lambda block: block[:, 0], data, mask=mask, rows=16))
    assert blocks
    for index, firsts in blocks:
        assert numbers[index].tolist() == firsts.tolist()


def test_the_indices_of_very_short_rows_stay_inside_the_budget():
    def go_through():
        for index, size in imap_chunks(len, data, memory=2**22):
            assert len(index[0]) == size

    data = np.broadcast_to(np.uint8(0), (256, 256, 256, 1))
    assert peak_of(go_through) < 2**22


def test_rows_may_be_more_than_the_default_and_the_budget_still_holds():
    def most(**options):
        return max(rows for _, rows in imap_chunks(len, Zeros((2**15, 1024), None), **options))

    assert [most(), most(rows=1024), most(rows=1024, memory=(8, "MiB"))] == [256, 1024, 128]


@each_function
@pytest.mark.parametrize("mask", [None, np.eye(64, dtype=bool)[::-1] == 0], ids=["all", "most"])
def test_a_window_reads_only_its_chunks(run, mask):
    data = Counted(np.zeros((64, 64, 512), "f4"), (16, 16, 32))
    run(lambda block: block.sum(1), data, window=slice(64, 96), mask=mask)
    assert list(data.reads.values()) == [1] * 16


def test_a_window_leaves_inputs_of_another_shape_whole():
    def fn(spectra, errors, guesses, monitor):
        return np.hstack([spectra, errors, guesses, monitor[:, None]])

    data = ramp(5, 9), -ramp(5, 9), ramp(5, 3), ramp(5)
    expected = fn(data[0][:, 4:6], data[1][:, 4:6], *data[2:])
    assert np.array_equal(map_chunks(fn, data, window=slice(4, 6)), expected)


def test_a_window_with_a_step_is_read_from_gzip_chunks_by_threads():
    with stored("gzip", VALUES, (10, 10, 32)) as data:
        found = map_chunks(np.copy, data, window=slice(3, None, 7), workers=2)
    assert np.array_equal(found, VALUES[..., 3::7])


@each_function
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 0}, "rows must be an integer from 1 up, got 0"),
        ({"window": 3}, "window must be .* got 3"),
        ({"window": (1, 5)}, r"window must be .* got \(1, 5\)"),
        ({"window": slice(0.5, 3)}, r"window must be .* got slice\(0.5"),
        ({"window": slice(3), "axis": (1, 2)}, "window must be 2 slice"),
    ],
)
def test_a_bad_argument_is_named(run, options, message):
    with pytest.raises(ValueError, match=message):
        run(pytest.fail, VALUES, **options)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((64, 64, 512), -1), ((8, 8), -1), ((2, 2, 4), -1), ((4, 4, 4), (1, 2)), ((2, 2), -1)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_sum_over_the_rows_is_an_error_in_map_chunks_on_any_shape(shape, axis, masked):
    data = np.ones((shape[0] + masked, *shape[1:]), "f4")
    mask = np.ones(data.sum(axis).shape, bool)
    mask[shape[0] :] = False
    out = np.zeros(map_chunks(lambda block: block.sum(1), data, axis=axis, mask=mask).shape)
    for array in out, None:
        with pytest.raises(ValueError, match="use imap_chunks"):
            map_chunks(lambda block: block.sum(0), data, array, axis=axis, mask=mask)
    assert not out.any()


@pytest.mark.parametrize("bins", [8, 16, 128, 256])
def test_a_histogram_with_as_many_bins_as_a_block_has_rows_is_an_error_in_map_chunks(bins):
    with pytest.raises(ValueError, match="use imap_chunks"):
        map_chunks(lambda block: np.histogram(block, bins)[0], Zeros((1024, 1024), None))
