"""A DDP wrapper that outlives its gloo group ends it under the GIL, and that can hang for good."""

import pytest

from .. import ROOT, launcher, run_python

WATCHER = """
import gc, os, runpy, sys, torch, torch.distributed.nn

def destroy(real=torch.distributed.destroy_process_group):
    kinds = [type(item) for item in gc.get_objects()]
    os.write(1, b"<%d wrappers>" % kinds.count(torch.nn.parallel.DistributedDataParallel))
    real()

gc.disable()  # So that a wrapper in a reference cycle is always seen.
torch.distributed.destroy_process_group = destroy
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("command", ["plain_loop.py", "train_large.py --samples=2000 --epochs=1"])
def test_an_example_frees_its_ddp_wrapper_before_it_ends_the_group(command, tmp_path):
    script, *options = command.split()
    if script == "train_large.py":
        pytest.importorskip("h5py")
    (tmp_path / "watch.py").write_text(WATCHER)
    arguments = "watch.py", ROOT / "examples" / script, *options
    printed = run_python(*launcher(2), *arguments, cwd=tmp_path)
    assert printed.count("<0 wrappers>") == 2, printed
