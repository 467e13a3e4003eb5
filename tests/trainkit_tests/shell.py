"""A user's shell: a copy of this repo to fetch from, and a Python environment of their own."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from . import ROOT

_IGNORED = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
_GIT_SETTINGS = {
    "user.name": "test",
    "user.email": "test@example.invalid",
    "protocol.file.allow": "always",
}


class Shell:
    """Its environment borrows the libraries that are installed here, so nothing is downloaded."""

    def __init__(self, folder):
        if not (shutil.which("bash") and shutil.which("git")):
            pytest.skip("needs bash and git")
        self.clone, self.project, self.venv = (
            folder / "trainkit",
            folder / "my-project",
            folder / "venv",
        )
        ours = "PYTHONPATH", "GIT_", "MAKE", "ARGS", "PYTEST_"
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # To pip, this turns isolation off.
            "PYTHONUTF8": "1",
            "TRAINKIT_URL": self.clone.as_uri().replace("///", "//localhost/"),  # For an older pip.
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_PARAMETERS": " ".join(f"'{k}={v}'" for k, v in _GIT_SETTINGS.items()),
        }
        shutil.copytree(ROOT, self.clone, ignore=shutil.ignore_patterns(".git", *_IGNORED))
        self.project.mkdir()
        self.run("git init -q && git add -A && git commit -qm release", self.clone)
        self.run("git init -q")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.venv], check=True)
        (packages,) = self.venv.glob("lib/*/site-packages")
        Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def attempt(self, script, folder=None, timeout=280):
        return subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=folder or self.project,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )

    def run(self, script, folder=None, timeout=280):
        """Run a script that must succeed, by default in the user's project. Return its output."""
        done = self.attempt(script, folder, timeout)
        assert done.returncode == 0, done.stdout
        return done.stdout
