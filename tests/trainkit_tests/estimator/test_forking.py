"""No worker is forked while gloo's thread is at work: an older Python's would hang as it starts.

As a script, this is what each rank runs. Usage: FOLDER.
"""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

from trainkit_estimator import Checkpoint

FORKS = 40


def is_held_as_a_fork_begins(collective=distributed.all_reduce):
    """Whether gloo's thread still has the tensor of a collective that has returned."""
    tensor = torch.zeros(1)
    collective(tensor)
    child = os.fork()
    if child == 0:
        os._exit(tensor._use_count() > 1)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.skipif(sys.version_info >= (3, 11, 10), reason="this Python forks safely")
@pytest.mark.skipif(not hasattr(torch.Tensor, "_use_count"), reason="needs a later torch")
def test_a_fork_waits_once_for_gloos_thread_and_only_in_a_loop_on_several_ranks(forks, tmp_path):
    forks.run(__file__, tmp_path, ranks=2)
    results = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert [result["pauses"] for result in results] == [FORKS + 2] * 2  # And as each loop ends.
    assert sum(result["held"] for result in results) <= 2  # A busy machine may starve the thread.


if __name__ == "__main__":
    pauses, sleep = [], time.sleep
    time.sleep = lambda seconds: (pauses.append(seconds), sleep(seconds))
    for _ in Checkpoint(None, {}).steps(1):
        is_held_as_a_fork_begins(lambda tensor: None)
    distributed.init_process_group("gloo")
    for _ in Checkpoint(None, {}).steps(1):
        for _ in Checkpoint(None, {}).steps(1):
            held = sum(is_held_as_a_fork_begins() for _ in range(FORKS))
    is_held_as_a_fork_begins(lambda tensor: None)
    result = {"held": held, "pauses": len(pauses)}
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(result))
    distributed.barrier()
    os._exit(0)
