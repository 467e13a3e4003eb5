"""Imports no torch, and steps aside when this repo is a submodule of the one under test."""

import os

import pytest

from . import ROOT


def pytest_ignore_collect(config):
    return None if config.rootpath.resolve() == ROOT else True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            give_up = pytest.fail if os.environ.get("TRAINKIT_REQUIRE_GPU") == "1" else pytest.skip
            give_up("needs a CUDA device")
