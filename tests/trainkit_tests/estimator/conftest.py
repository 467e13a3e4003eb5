import os

import pytest

from .. import child_environment
from .forks import Forks

pytest.register_assert_rewrite(f"{__package__}.loops")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """The networks here are tiny, and on a busy machine torch's threads wait for each other."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def optimizer_hooks():
    """On torch 2.0, an earlier test's `torch.compile` has removed every optimizer's hooks."""
    torch = pytest.importorskip("torch")
    if not torch.__version__.startswith("2.0."):
        return
    for kind in torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW:
        if kind.step.__code__.co_name != "wrapper":
            kind.step = torch.optim.Optimizer.profile_hook_step(kind.step)
            kind.step.hooked = True


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    forks = Forks(tmp_path_factory.mktemp("forks"), child_environment())
    with forks.server:
        yield forks


@pytest.fixture(scope="package", autouse=True)
def chosen_device(request):
    """Make the device that TRAINKIT_DEVICE names ready for the ordinary tests."""
    if os.environ.get("TRAINKIT_DEVICE") != "lazy":
        yield
        return
    request.getfixturevalue("lazy")
    from torch._lazy import mark_step
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from .models import scaling_on_lazy

    with register_optimizer_step_post_hook(lambda *_: mark_step()), scaling_on_lazy():
        yield
