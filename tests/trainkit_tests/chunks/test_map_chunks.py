import contextlib
import cProfile
import os
import subprocess
import sys

import numpy as np
import pytest

from trainkit_chunks import Concatenated, map_chunks

from .. import child_environment
from .storage import KINDS, Counted, contents, ramp, stored, tensorstore

A = ramp(4, 3, 2)


def test_each_chunk_is_read_and_written_once_in_place():
    data = Counted(ramp(40, 60, 64), (20, 20, 16))
    map_chunks(np.negative, data, data, memory=(1, "MiB"))
    assert {*data.reads.values(), *data.writes.values()} == {1}
    assert np.array_equal(data.data, -ramp(40, 60, 64))


def test_too_little_memory_gives_a_warning_with_enough():
    data = Counted(np.zeros((40, 40, 256)), (40, 40, 16))
    with pytest.warns(RuntimeWarning, match=r"pass memory=\(5, 'MiB'\)$"):
        map_chunks(lambda block: block.sum(1), data, memory=(1, "MiB"))
    data.reads.clear()
    map_chunks(lambda block: block.sum(1), data, memory=(5, "MiB"))
    assert set(data.reads.values()) == {1}


def test_fn_gets_its_own_block_of_the_type_asked_for():
    def spoil(block):
        assert (block.dtype, block.flags.c_contiguous) == ("f4", True)
        block[...] = 1
        return block[:, 0].tolist()

    data = A.copy()
    assert map_chunks(spoil, data, axis=0, dtype="f4").tolist() == [[1, 1]] * 3
    assert np.array_equal(data, A)
    assert map_chunks(np.negative, A.astype("i2")).dtype == "i2"


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "zarr", "tensorstore", "dask", "cached"])
def test_fn_may_change_and_keep_its_blocks_on_any_storage(kind):
    class Cached(Counted):
        def __getitem__(self, index):
            return self.data

    def spoil(block):
        kept.append(block)
        block += 1
        return block[:, 0]

    kept = []
    with stored(kind.replace("cached", "ndarray"), A, A.shape) as data:
        map_chunks(spoil, Cached(data) if kind == "cached" else data, rows=4)
        assert np.array_equal(contents(data), A)
    assert np.array_equal(np.concatenate(kept), A.reshape(-1, 2) + 1)


def test_a_load_from_hdf5_is_not_copied():
    with stored("contiguous", ramp(8, 2)) as data:
        owners = map_chunks(lambda block: [len(block.base)] * len(block), data, rows=2)
    assert set(owners) == {8}


def test_a_network_may_return_tensors():
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(2, 5).double()
    found = map_chunks(lambda block: net(torch.from_numpy(block)), A)
    np.testing.assert_allclose(found, net(torch.tensor(A)).detach())
    with pytest.raises(TypeError, match=r"fn returns is a tensor on meta: call \.cpu\(\)"):
        map_chunks(lambda block: torch.empty(len(block), device="meta"), A)
    with pytest.raises(TypeError, match=r"fn returns is torch.bfloat16.* call \.float\(\)"):
        map_chunks(lambda block: torch.tensor(block).bfloat16(), A)


def test_a_block_of_a_large_job_is_a_megabyte_however_much_memory_there_is():
    data = np.broadcast_to(0.0, (2**13, 2**11))
    sizes = map_chunks(lambda block: [block.nbytes] * len(block), data, memory=(4, "GiB"))
    assert set(sizes[1024:]) == {sizes.max()} == {2**20}


def test_a_result_may_have_more_axes_than_its_row():
    products = map_chunks(lambda block: block[:, :, None] * block[:, None], A, axis=1)
    assert np.array_equal(products, A[:, :, None] * A[:, None])


def test_a_new_out_widens_for_later_results():
    results = iter([[1], [2.5], [3]])
    assert map_chunks(lambda block: next(results), ramp(3, 2), memory=0).tolist() == [1, 2.5, 3]


def test_indices_may_come_in_any_order():
    data = np.zeros((3, 2))
    map_chunks(lambda block: block + 1, data, data, mask=[2, 0], memory=0)
    assert data[:, 0].tolist() == [1, 0, 1]


def test_the_bar_counts_rows_and_closes_and_results_before_an_error_are_kept():
    class Bar(list):
        def __call__(self, total, unit):
            self.append(total)
            return self

        update = list.append

        def close(self):
            self.append("closed")

    def fail_fourth(block):
        return block[:, 0] * [1, 1, 1][len(bar) - 1]

    bar = Bar()
    with stored("gzip", np.full(8, -1.0)) as out:
        with contextlib.suppress(IndexError):
            map_chunks(fail_fourth, Counted(ramp(8, 2), (8, 2)), out, memory=512, progress=bar)
        assert contents(out).tolist() == [0, 2, 4, 6, -1, -1, -1, -1]
    assert bar == [8, 1, 1, 2, "closed"]


@pytest.mark.parametrize(
    ("fn", "out", "message"),
    [
        (np.sum, None, r"shape \(\) for 12 rows, not \(12, \.\.\.\)"),
        (lambda block: block.T, None, r"shape \(2, 12\)"),
        (lambda block: block[:, :1], np.zeros((4, 3)), r"shape \(12, 1\) for 12 rows, not \(12,\)"),
        (lambda block: block[:, 0], np.zeros((4, 3, 2)), r"not \(12, 2\)"),
        (lambda block: block * 100, np.zeros((4, 3, 2), "u1"), "out is uint8 and cannot hold 300"),
    ],
)
def test_results_that_do_not_fit_are_not_written(fn, out, message):
    with pytest.raises(ValueError, match=message):
        map_chunks(fn, A, out)
    assert out is None or not out.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": np.zeros((3, 4))}, r"out has the shape \(3, 4\): it needs \(4, 3\)"),
        ({"out": np.broadcast_to(0, (4, 3))}, "out must be writable"),
        ({"axis": 1.5}, "axis must be an integer .* got 1.5"),
        ({"fn": A}, "fn must be callable, got a ndarray"),
        ({"axis": -4}, "axis .* got -4"),
        ({"memory": -1}, "memory .* got -1"),
        ({"mask": np.ones(3, bool)}, r"mask has the shape \(3,\)"),
        ({"workers": 0}, "workers .* got 0"),
        ({"rank": 1}, "rank .* from 0 to 0, got 1"),
        ({"axis": (0, -3)}, r"each axis once, got \(0, -3\)"),
        ({"data": (A, np.ones(4))}, r"data\[1\] has the shape \(4,\): it needs \(4, 3\)"),
        ({"data": ()}, "data has the shape"),
        ({"out": {}}, "at least one array"),
        ({"progress": True}, "progress must be callable, got a bool"),
    ],
)
def test_a_bad_argument_is_named_before_any_read(options, message):
    data = Counted(A)
    with pytest.raises((TypeError, ValueError), match=message):
        map_chunks(**{"fn": np.negative, "data": data, **options})
    assert not data.calls


@pytest.mark.gpu
def test_a_network_runs_on_the_gpu():
    import torch

    net = torch.nn.Linear(2, 5).cuda()
    found = map_chunks(lambda block: net(torch.tensor(block).cuda()).cpu(), A, dtype="f4")
    np.testing.assert_allclose(found, net.cpu()(torch.tensor(A).float()).detach(), atol=1e-3)


@pytest.mark.parametrize("count", [2, 3])
def test_a_tuple_of_results_is_refused_and_a_tuple_of_rows_is_taken(count):
    with pytest.raises(TypeError, match="return a dict"):
        map_chunks(lambda block: (block.sum(1), block.max(1)), ramp(count, 4))
    assert np.array_equal(map_chunks(tuple, ramp(count, 4)), ramp(count, 4))


def test_a_dict_for_out_has_the_keys_of_fn_and_none_asks_for_a_new_array():
    def fn(block):
        return {"sum": block.sum(1), "first": block[:, 0]}

    sums = np.zeros((4, 3))
    for out in sums, {"sum": sums}, {"sum": sums, "fist": None}:
        with pytest.raises(ValueError, match=r"fn returned \['sum', 'first'\], but out is"):
            map_chunks(fn, A, out)
    assert not sums.any()
    found = map_chunks(fn, A, {"sum": sums, "first": None})
    assert found["sum"] is sums
    np.testing.assert_equal(found, {"sum": A.sum(2), "first": A[..., 0]})


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a, a[::-1]),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a, a.T),
        lambda a: ((a.copy(), a), a[::-1, 0]),
        lambda a: (a, a[0]),
        lambda a: (a, a[:, 0]),
        lambda a: (ramp(4, 4), Concatenated([a[:2], a[:2]])),
        lambda a: (a.reshape(2, 2, 4)[:, :1], a.reshape(2, 2, 4)[::-1, :1, 0]),
        lambda a: (a.reshape(2, 4, 2)[:, 1:], a.reshape(2, 4, 2)[:, :-1, 0]),
        lambda a: (a, {"one": a[:, 0], "two": a[:, :2]}),
        lambda a: (a.copy(), {"one": a, "two": a}),
        lambda a: (Concatenated([a[:2], a[2:]]), Concatenated([a[2:], a[:2]])),
    ],
)
def test_an_out_that_overlaps_is_refused(views):
    with pytest.raises(ValueError, match="overlaps"):
        map_chunks(pytest.fail, *views(ramp(4, 4)))


@pytest.mark.parametrize("link", [False, True])
def test_two_memmaps_of_one_file_overlap_unless_they_are_equal_or_apart(link, tmp_path):
    def opened(first, name="a"):
        return np.memmap(tmp_path / name, "f8", "r+", offset=first * 16, shape=(4, 2))

    ramp(8, 2).tofile(tmp_path / "a")
    os.link(tmp_path / "a", tmp_path / "b")
    name = "b" if link else "a"
    for data, out in (opened(0), opened(1, name)), (opened(0)[1:], opened(0, name)[:-1]):
        with pytest.raises(ValueError, match="overlaps"):
            map_chunks(pytest.fail, data, out)
    map_chunks(np.negative, opened(0)[1:], opened(1, name)[:3], rows=1)
    map_chunks(np.copy, opened(0), opened(4, name), rows=1)
    assert np.fromfile(tmp_path / "a")[::2].tolist() == [0, -2, -4, -6] * 2


def test_two_slices_of_a_tensorstore_overlap_unless_they_are_apart(tmp_path):
    data = tensorstore(tmp_path / "a", ramp(4, 3), (2, 1))
    with pytest.raises(ValueError, match="overlaps"):
        map_chunks(pytest.fail, data[:3], data[1:])
    map_chunks(lambda block: block.sum(1), data[:, :2], data[:, 2])
    assert np.asarray(data[:, 2]).tolist() == [1, 7, 13, 19]


@pytest.mark.parametrize("wrap", [np.asarray, lambda values: Counted(values, (2, 2))])
def test_the_work_for_many_files_as_data_and_out_grows_linearly(wrap):
    def calls(count):
        data, out = (Concatenated([wrap(np.ones((3, 2))) for _ in range(count)]) for _ in "12")
        profile = cProfile.Profile()
        for target in out, Concatenated(data.arrays):
            profile.runcall(map_chunks, np.negative, data, target, mask=np.arange(3 * count) % 2)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 4.4 * calls(50)


@pytest.mark.parametrize("kind", [*KINDS, "same id"])
def test_separate_arrays_that_are_equal_are_no_overlap(kind):
    with contextlib.ExitStack() as stack:
        if kind == "same id":
            arrays = [Counted(np.ones((4, 2))) for _ in range(3)]
            for array in arrays:
                array.id = array.store_path = 0
        else:
            arrays = [stack.enter_context(stored(kind, np.ones((4, 2)))) for _ in range(3)]
        data, one, two = arrays
        map_chunks(lambda block: {1: block * 2, 2: block * 3}, data, {1: one, 2: two})
        assert [contents(array).mean() for array in arrays] == [1, 2, 3]


def test_two_handles_of_one_array_overlap(tmp_path):
    zarr = pytest.importorskip("zarr", "3")
    group = zarr.group()
    group["x"] = np.ones(4)
    zarr.save(tmp_path / "x", np.ones(4))
    with stored("gzip", np.ones(4)) as dataset:
        for handle in (
            lambda: dataset.file["x"],
            lambda: group["x"],
            lambda: zarr.open(tmp_path / "x"),
        ):
            with pytest.raises(ValueError, match=r"out\[2\] overlaps out\[1\]"):
                map_chunks(pytest.fail, ramp(4, 2), {1: handle(), 2: handle()})


def test_an_equal_view_or_cells_in_between_are_no_overlap():
    data = ramp(4, 4)
    map_chunks(np.negative, data, data[...], memory=0)
    map_chunks(np.negative, data[::2], data[1::2], memory=0)
    assert data[:, 0].tolist() == [0, 0, -8, 8]
    columns = {"low": data[:, 0], "high": data[:, 1]}
    map_chunks(lambda block: {"low": block.min(1), "high": block.max(1)}, data[:, 2:], columns)
    assert data[0].tolist() == [-3, -2, -2, -3]
    assert map_chunks(np.ravel, data[:0, :1], data[:0, 1]).shape == (0,)


def test_one_map_to_a_chunk_and_a_monitor_in_one_are_each_touched_once_or_there_is_a_warning():
    def run(memory):
        out, monitor = Counted(np.zeros((64, 64, 3)), (64, 64, 1)), Counted(ramp(64, 64), (64, 64))
        data = Counted(np.ones((64, 64, 256)), (8, 8, 256)), monitor
        map_chunks(lambda block, m: block[:, :3] * m[:, None], data, out, memory=memory)
        assert np.array_equal(out.data[..., 2], monitor.data)
        return {*out.writes.values(), *monitor.reads.values(), *data[0].reads.values()}

    with pytest.warns(RuntimeWarning, match=r"only once.*pass memory=\(1, 'MiB'\)"):
        assert run(400_000) == {1, 64}
    assert run((1, "MiB")) == {1}


def killed_at(row, chunks, folder, target="out"):
    """Run a job whose blocks each take a quarter of a second, and kill it at that row."""
    script = f"""
import os, time, h5py, numpy as np, trainkit_chunks as kit
def fn(block):
    if block[0, 0] >= {row}:
        os._exit(9)
    clock[0] += 0.25
    return block[:, 0]
clock = [0]
time.monotonic = lambda: clock[0]
file = h5py.File("out.h5", "w")
options = {{"chunks": {chunks}, "compression": {chunks and "gzip"!r}, "fillvalue": np.nan}}
out = file.create_dataset("out", (100,), "f8", **options)
kit.map_chunks(fn, np.arange(100.0)[:, None].repeat(999, 1), {target}, rows=1, memory=99_999)
"""
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, cwd=folder, env=child_environment()).returncode == 9
    return pytest.importorskip("h5py").File(folder / "out.h5", "r+")


@pytest.mark.parametrize("chunks", [None, (10,), (100,)])
def test_a_kill_loses_only_the_last_second_and_a_mask_resumes_from_there(chunks, tmp_path):
    with killed_at(80, chunks, tmp_path) as file:
        left = np.isnan(file["out"])
        assert 20 <= left.sum() <= 24
        map_chunks(lambda block: block[:, 0], ramp(100, 1), file["out"], mask=left)
        assert file["out"][...].tolist() == list(range(100))


@pytest.mark.parametrize("target", ["out", "kit.Concatenated([out])"])
def test_a_new_file_opens_after_a_kill_in_the_first_block(target, tmp_path):
    with killed_at(0, (10,), tmp_path, target) as file:
        assert np.isnan(file["out"]).all()


def test_small_results_are_written_together_and_a_flush_follows_each_write():
    class File:
        def flush(self):
            events.append("flush")

    class Out(Counted):
        file = File()

        def __setitem__(self, index, values):
            events.append("write")

    events = []
    data = Counted(ramp(20, 2), (2, 2))
    map_chunks(lambda b: events.append("call") or b[:, 0], data, Out(np.zeros(20), (2,)), rows=2)
    assert events == ["flush", *["call"] * 11, *["write"] * 10, "flush"]
