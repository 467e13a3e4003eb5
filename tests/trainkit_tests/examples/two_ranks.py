"""A DDP wrapper that outlives its gloo group ends it under the GIL, and that can hang for good."""

from .. import launcher, run_python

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


def run_on_two_ranks(script, *options, cwd):
    """Return what an example prints. It must free its DDP wrapper before it ends the group."""
    (cwd / "watch.py").write_text(WATCHER)
    printed = run_python(*launcher(2), "watch.py", script, *options, cwd=cwd)
    assert printed.count("<0 wrappers>") == 2, printed
    return printed.replace("<0 wrappers>", "")
