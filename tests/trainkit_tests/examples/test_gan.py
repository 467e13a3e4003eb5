import signal
import subprocess
import sys

import pytest

from .. import ROOT, child_environment, run_python, try_python

image = pytest.importorskip("matplotlib.image")
datasets = pytest.importorskip("sklearn.datasets")
COMMAND = ROOT / "examples/gan.py", "--epochs=40"


@pytest.mark.slow
def test_stopped_by_signals_it_draws_the_picture_of_an_uninterrupted_run(tmp_path):
    run_python(*COMMAND, "--out=alone", cwd=tmp_path)
    options = {"cwd": tmp_path, "env": child_environment(), "stdout": subprocess.PIPE}
    for number in signal.SIGKILL, signal.SIGTERM:
        with subprocess.Popen([sys.executable, *COMMAND], stderr=subprocess.PIPE, **options) as run:
            assert run.stdout.readline().startswith(b"Epoch")
            run.send_signal(number)
            last_words = run.stderr.read().decode()
        assert run.returncode == (-number if number == signal.SIGKILL else 128 + number)
    place = last_words.split("SIGTERM: saved out/gan.pt at ")[1]
    assert try_python(*COMMAND, cwd=tmp_path).stderr.endswith(f"from out/gan.pt: {place}")
    assert (tmp_path / "out/gan.png").read_bytes() == (tmp_path / "alone/gan.png").read_bytes()

    sheet = 1 - image.imread(tmp_path / "out/gan.png")[::4, ::4, 0]
    mean = sheet.reshape(10, 10, 10, 10).mean((0, 2))[1:-1, 1:-1]
    assert abs(mean - datasets.load_digits().images.mean(0) / 16).mean() < 0.1
