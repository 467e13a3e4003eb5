import contextlib

import numpy as np
import pytest

from trainkit_chunks import map_chunks

from .storage import Counted, contents, ramp, stored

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


def test_a_network_may_return_tensors():
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(2, 5).double()
    found = map_chunks(lambda block: net(torch.from_numpy(block)), A)
    np.testing.assert_allclose(found, net(torch.tensor(A)).detach())
    with pytest.raises(TypeError, match=r"fn returns is a tensor on meta: call \.cpu\(\)"):
        map_chunks(lambda block: torch.empty(len(block), device="meta"), A)
    with pytest.raises(TypeError, match=r"fn returns is torch.bfloat16.* call \.float\(\)"):
        map_chunks(lambda block: torch.tensor(block).bfloat16(), A)


def test_a_block_is_a_megabyte_however_much_memory_there_is():
    sizes = map_chunks(lambda block: [block.nbytes] * len(block), np.zeros((4096, 128)))
    assert set(sizes) == {2**20}


def test_a_new_out_widens_for_later_results():
    results = iter([[1], [2.5], [3]])
    assert map_chunks(lambda block: next(results), ramp(3, 2), memory=0).tolist() == [1, 2.5, 3]


def test_a_repeated_index_is_mapped_once():
    data = np.zeros((3, 2))
    map_chunks(lambda block: block + 1, data, data, mask=([2, 0, 2],), memory=0)
    assert data[:, 0].tolist() == [1, 0, 1]


def test_the_bar_counts_rows_and_closes_and_results_before_an_error_are_kept():
    class Bar(list):
        def __call__(self, total, unit):
            self.append(total)
            return self

        update = list.append

        def close(self):
            self.append("closed")

    def fail_third(block):
        return block[:, 0] * [1, 1][len(bar) - 1]

    bar = Bar()
    with stored("gzip", np.full(8, -1.0)) as out:
        with contextlib.suppress(IndexError):
            map_chunks(fail_third, Counted(ramp(8, 2), (8, 2)), out, memory=512, progress=bar)
        assert contents(out).tolist() == [0, 2, 4, 6, -1, -1, -1, -1]
    assert bar == [8, 2, 2, "closed"]


@pytest.mark.parametrize(
    ("fn", "out", "message"),
    [
        (np.sum, None, r"shape \(\) for 12 rows, not \(12,\) or \(12, length\)"),
        (lambda block: block[..., None], None, r"shape \(12, 2, 1\)"),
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
        ({"fn": A}, "fn must be a function, got a ndarray"),
        ({"axis": -4}, "axis .* got -4"),
        ({"memory": -1}, "memory .* got -1"),
        ({"mask": np.ones(3, bool)}, r"mask has the shape \(3,\)"),
        ({"progress": True}, "progress must be None or a class"),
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
