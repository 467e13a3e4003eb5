"""trainkit's tests, and what those of several modules share."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = "progress", "metrics", "chunks", "estimator"


def load_by_path(path, name=None):
    """Import a file as a new module, which `sys.modules` does not get."""
    spec = importlib.util.spec_from_file_location(name or Path(path).stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def child_environment():
    # Importing netCDF4 sets that one, to filters that do not fit h5py's build of HDF5.
    inherited = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}
    return {**inherited, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}


def try_python(*arguments, cwd=None):
    """Run a new interpreter that can import our modules."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=child_environment(), capture_output=True, text=True, timeout=280
    )


def run_python(*arguments, cwd=None):
    """Likewise, but it must succeed. Return its standard output."""
    done = try_python(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launcher(ranks):
    """Return the arguments to Python that start a script on so many ranks, over loopback."""
    torchrun = f"-m torch.distributed.run --nproc-per-node={ranks} --local-addr=127.0.0.1"
    return (
        f"{torchrun} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0".split() if ranks > 1 else []
    )
