import re

import pytest

from .. import ROOT, run_python

TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --local-addr=127.0.0.1"


@pytest.mark.parametrize("launcher", ["", f"{TORCHRUN} --rdzv-endpoint=127.0.0.1:0"], ids=bool)
def test_it_learns_and_reports_once_for_all_ranks(launcher):
    printed = run_python(*launcher.split(), ROOT / "examples/plain_loop.py")
    assert re.findall(r"^Epoch (\d)", printed, re.M) == list("12345")
    _, (accuracy, count) = re.findall(r"accuracy: ([\d.]+)% of (\d+)", printed)
    assert float(accuracy) > 90
    assert count == "397"
