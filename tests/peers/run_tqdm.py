"""Runs tqdm's own tests, from the source archive of the installed version, on our bar."""

import faulthandler
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tqdm
import tqdm.asyncio

from trainkit_progress import PauseAwareTqdm

# In another order these hang on stock tqdm too.
FILES = ["tests_asyncio.py", "tests_synchronisation.py", "tests_pandas.py", "tests_tqdm.py"]


def fetch_tests():
    """Return a folder with tqdm's tests and their settings, but not its code."""
    name = f"tqdm-{tqdm.__version__}"
    cache = Path(sys.prefix, "peers")
    if not (cache / f"{name}.tar.gz").exists():
        options = ["--quiet", "--no-deps", "--no-binary", "tqdm", "--dest", cache]
        pip = [sys.executable, "-m", "pip", "download", *options, f"tqdm=={tqdm.__version__}"]
        subprocess.run(pip, check=True)
    with tarfile.open(cache / f"{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        wanted = (f"{name}/tests/", f"{name}/pyproject.toml")
        archive.extractall(cache, [item for item in archive if item.name.startswith(wanted)])
    return cache / name


class BarUsers:
    """A pytest plugin that notes which files built one of our bars."""

    def __init__(self):
        self.running, self.files = None, set()

    def pytest_runtest_setup(self, item):
        self.running = item.path.name
        if item.name == "test_external_write":
            # It deletes the class's own lock, and a subclass makes none while a base has one.
            for base in PauseAwareTqdm.__mro__[1:]:
                if "_lock" in vars(base):
                    del base._lock


def main():
    os.chdir(fetch_tests())
    record, build = BarUsers(), PauseAwareTqdm.__init__

    def recorded(*args, **kwargs):
        record.files.add(record.running)
        build(*args, **kwargs)

    PauseAwareTqdm.__init__ = recorded
    tqdm.tqdm = tqdm.asyncio.tqdm_asyncio = PauseAwareTqdm
    tqdm.trange = lambda *args, **kwargs: PauseAwareTqdm(range(*args), **kwargs)
    faulthandler.dump_traceback_later(240, exit=True, file=os.dup(2))
    paths = [f"tests/{name}" for name in FILES]
    status = pytest.main(["-qq", "-p", "no:hypothesispytest", *paths], plugins=[record])
    if unused := set(FILES) - record.files:
        sys.exit(f"PauseAwareTqdm was never used in {sorted(unused)}")
    sys.exit(status)


if __name__ == "__main__":
    main()
