import re

import pytest

from .. import ROOT, run_python
from .two_ranks import run_on_two_ranks


@pytest.mark.parametrize("run", [run_python, run_on_two_ranks])
@pytest.mark.slow
def test_it_learns_and_reports_once_for_all_ranks(run, tmp_path):
    printed = run(ROOT / "examples/plain_loop.py", cwd=tmp_path)
    assert re.findall(r"^Epoch (\d)", printed, re.M) == list("12345")
    _, (accuracy, count) = re.findall(r"accuracy: ([\d.]+)% of (\d+)", printed)
    assert float(accuracy) > 90
    assert count == "397"
