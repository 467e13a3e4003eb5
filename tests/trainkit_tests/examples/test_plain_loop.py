import re

import pytest

from .. import ROOT, launcher, run_python


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_learns_and_reports_once_for_all_ranks(ranks):
    printed = run_python(*launcher(ranks), ROOT / "examples/plain_loop.py")
    assert re.findall(r"^Epoch (\d)", printed, re.M) == list("12345")
    _, (accuracy, count) = re.findall(r"accuracy: ([\d.]+)% of (\d+)", printed)
    assert float(accuracy) > 90
    assert count == "397"
