import io

import pytest

from trainkit_progress import PauseAwareTqdm


@pytest.mark.gpu
def test_sync_charges_queued_kernels_to_the_side_that_queued_them():
    import torch

    matrix, stream = torch.ones(8192, 8192, device="cuda"), torch.cuda.current_stream()

    def queue_work():
        for _ in range(10):
            matrix @ matrix
        assert not stream.query()

    with PauseAwareTqdm(file=io.StringIO(), sync=torch.cuda.synchronize) as bar:
        queue_work()
        with bar.paused():
            assert stream.query()
            queue_work()
        assert stream.query()
