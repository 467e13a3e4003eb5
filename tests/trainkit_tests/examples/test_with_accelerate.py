import re

import pytest

from .. import ROOT, try_python

pytest.importorskip("sklearn")


@pytest.mark.slow
def test_run_in_two_parts_it_reads_digits_as_an_uninterrupted_run_does(tmp_path):
    def run(*arguments):
        done = try_python(ROOT / "examples/with_accelerate.py", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    pytest.importorskip("accelerate")
    run("--epochs=1")
    resumed, whole = run("--epochs=3"), run("--epochs=3", "--out=whole")
    assert "Resuming from out/accelerate.pt: epoch 1" in resumed.stderr
    assert resumed.stdout == whole.stdout
    assert float(re.search(r"digits: (\S+)", whole.stdout)[1]) > 0.8
