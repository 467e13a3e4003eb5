import re
import signal
import subprocess
import sys

import pytest

from .. import ROOT, child_environment, launcher, run_python, try_python

SCRIPT = ROOT / "examples/pretrain.py"


def bits(printed):
    return float(re.search(r"After 60 steps: (\S+) bits", printed)[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_stopped_on_2_ranks_it_finishes_on_3_as_one_process_does(tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no fully_shard")
    alone = bits(run_python(SCRIPT, "--steps=60", "--out=alone", cwd=tmp_path))
    assert alone < 5  # It starts at 8.
    options = {"cwd": tmp_path, "env": child_environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *launcher(2), SCRIPT, "--steps=9999"], **options) as run:
        next(line for line in run.stderr if re.search(r"\b[1-9]\d*/9999", line))
        run.send_signal(signal.SIGTERM)
        (place,) = re.findall(r"SIGTERM: saved \S+ at (.*)", run.stderr.read())
    done = try_python(*launcher(3), SCRIPT, "--steps=60", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"Resuming from out/pretrain.pt: {place}" in done.stderr
    assert bits(done.stdout) == pytest.approx(alone, abs=0.003)


@pytest.mark.parametrize("content", [b"short", "é".encode("latin-1") * 9999], ids=len)
def test_a_file_that_will_not_do_is_named_before_anything_is_written(
    content, tmp_path, monkeypatch, capsys
):
    (tmp_path / "a.txt").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["pretrain.py", "a.txt"])
    with pytest.raises(SystemExit):
        pytest.importorskip("pretrain").main()
    assert "cannot learn from a.txt" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
