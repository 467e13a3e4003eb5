"""PyMca's functions. `make peers` runs its own tests of them too."""

import itertools

import numpy as np
import pytest

import trainkit_chunks as chunks

from .storage import ramp, stored


@pytest.mark.parametrize("n", range(6))
def test_each_small_slice_acts_as_on_a_list(n):
    items, ends = list(range(n)), [None, *range(-9, 10)]
    for part in itertools.starmap(slice, itertools.product(ends, ends, [None, -3, -2, -1, 2, 3])):
        assert items[chunks.sliceNormalize(part, n)] == items[part]
        assert items[chunks.sliceReverse(part, n)] == items[part][::-1]
        assert chunks.sliceLen(part, n) == len(items[part])
        assert sorted(chunks.sliceComplement(part, n) + items[part]) == items


def test_the_complement_of_a_million_channels():
    assert chunks.sliceComplement(slice(1, -1), 10**6) == [0, 10**6 - 1]


PARTS = [[(slice(0, 4), 4)], [(slice(0, 1), 1), (slice(1, 2), 1)], [(slice(0, 2), 2)]]


@pytest.mark.parametrize(
    "call",
    [
        lambda m: [m.positive_index(i, 3) for i in (-3, -1, 0, 2)],
        lambda m: [m.sliceNormalize(slice(None, None, -1), 5), m.sliceReverse(slice(1, 4, 2), 9)],
        lambda m: [*m.chunkIndexGen(0, 7, 3), *m.chunkIndexGen(6, -1, -3)],
        lambda m: m.chunkIndexParameters((2, 3, 4), 0, chunkAxes=(-1,)),
        lambda m: m.chunkIndexParameters((2, 3, 4), 5, (1,), None, (slice(1, 2),), "F"),
        lambda m: m.chunkIndexParameters((2, 3), 4),
        lambda m: list(m.chunkIndexProduct(PARTS, (2,), (0, 1))),
        lambda m: [m.intListIndexAxis((2, 3, 4), axes) for axes in ([], [2], [2, 1], [0, 2])],
        lambda m: list(m.fullChunkIndex((2, 3, 4, 5), 3, chunkAxes=(3, 0), defaultOrder="F")[0]),
        lambda m: m.maskedChunkIndex((2, 3, 4, 5), 3, ramp(3, 5) > 9, chunkAxes=(0, 2)),
    ],
)
def test_a_function_gives_what_pymcas_gives(call):
    np.testing.assert_equal(
        call(chunks), call(pytest.importorskip("PyMca5.PyMcaCore.McaStackView"))
    )


def test_each_chunk_axis_needs_a_slice():
    with pytest.raises(ValueError, match=r"needs a slice for each of \(0, 1\)"):
        chunks.chunkIndexParameters((2, 3, 4), 5, (0, 1), chunkAxesSlice=[slice(1)])


def test_several_index_lists_reach_an_hdf5_dataset():
    values, index, found = ramp(2, 3, 4), (slice(None), [2, 0, 1], [0, 3, 3]), np.zeros((3, 2))
    with stored("gzip", values) as data:
        chunks.h5pyMultiListGet(data, found, index, [1, 2])
        assert np.array_equal(found, values[index].T)
        chunks.h5pyMultiListSet(data, -found, index, [1, 2])
        values[index] *= -1
        assert np.array_equal(data[...], values)


def test_chunks_in_memory_counts_rows(monkeypatch):
    shape = 1000, 1000, 2048
    assert chunks.chunks_in_memory(shape, "f4", maximal=10) == 10
    monkeypatch.setattr(chunks, "_memory_limits", lambda: [2**40, 100 * 2**20])
    assert chunks.chunks_in_memory(shape, "f4") == 128
    assert chunks.chunks_in_memory(shape, "f8", axis=0, margin=0.5) == 50 * 2**20 // 8000


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_is_found(line, file, tmp_path):
    files = {"proc/self/cgroup": line, "sys/fs/cgroup/memory.max": "max"}
    for name, text in {**files, f"sys/fs/cgroup/{file}": "4096\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(chunks._memory_limits(tmp_path)) == 4096


def test_a_limit_is_found_with_no_sysconf_and_no_list_of_groups(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sysconf", raising=False)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("4096")
    assert list(chunks._memory_limits(tmp_path)) == [4096]
