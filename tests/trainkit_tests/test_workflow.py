import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from . import ROOT


def test_actionlint_accepts_the_workflow():
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    actionlint = shutil.which("actionlint", path=folders) or pytest.skip("needs actionlint")
    command = [actionlint, "-config-file", "actionlint.yaml", "workflows/tests.yml"]
    done = subprocess.run(command, cwd=ROOT / ".github", capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
