"""Imports no torch, and steps aside when this repo is a submodule of the one under test."""

import importlib.util
import os

import pytest

from . import ROOT, child_environment


def pytest_ignore_collect(config):
    return None if config.rootpath.resolve() == ROOT else True


def has_cuda():
    return (
        importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_cuda():
        give_up = pytest.fail if os.environ.get("TRAINKIT_REQUIRE_GPU") == "1" else pytest.skip
        give_up("needs a CUDA device")
    if item.get_closest_marker("cpu") and os.environ.get("TRAINKIT_DEVICE", "cpu") != "cpu":
        pytest.skip("is about the CPU")


@pytest.fixture(scope="session")
def lazy():
    """A device that the CPU's build of torch has. Mixing its tensors with the CPU's raises."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return importlib.import_module("torch").device("lazy", 0)


@pytest.fixture
def run_cell(tmp_path):
    """A function that runs code in a real IPython kernel, and returns its status and messages."""
    pytest.importorskip("ipywidgets")
    manager = pytest.importorskip("jupyter_client.manager")
    environment = {**child_environment(), "IPYTHONDIR": str(tmp_path)}
    kernel, client = manager.start_new_kernel(env=environment)

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=60)
        return reply["content"]["status"], messages

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)
    client.context.destroy()
