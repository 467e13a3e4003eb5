"""What holds for each file, wherever it is copied."""

import re

import pytest

from . import ROOT, run_python

FILES = sorted(ROOT.glob("trainkit_*.py"))
each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@each_file
def test_a_file_is_packaged_and_opens_with_its_licence_and_version(file):
    source, project = file.read_text("utf-8"), (ROOT / "pyproject.toml").read_text("utf-8")
    version = re.search(r'^version = (".*")', project, re.M)[1]
    assert source.startswith("# SPDX-License-Identifier: MIT-0\n")
    assert f"\n__version__ = {version}\n" in source
    assert f'"{file.stem}"' in project
    assert not re.search(r"^\s*(from|import) trainkit", source, re.M)


@each_file
def test_loading_a_file_by_path_has_no_side_effects(file):
    script = f"""
import importlib.util, logging, random, sys, threading
sys.stderr = sys.stdout
def state():
    return threading.active_count(), logging.root.handlers[:], random.getstate()
before = state()
spec = importlib.util.spec_from_file_location("copy_of_it", {str(file)!r})
spec.loader.exec_module(importlib.util.module_from_spec(spec))
print(state() == before)
"""
    assert run_python("-c", script) == "True\n"
