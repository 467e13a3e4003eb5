import re

import pytest

from .. import ROOT, run_python


@pytest.mark.slow
def test_digits_are_read_to_96_percent():
    printed = run_python(ROOT / "examples/classify.py")
    assert float(re.search(r"([\d.]+)%", printed)[1]) >= 96
