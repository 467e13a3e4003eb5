"""Networks with large and tied tensors, drawn at random, come back whole on every rank.

As a script, this is what each rank runs. Usage: FOLDER.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from trainkit_estimator import Checkpoint

DRAWS = 20


def drawn_parts(seed, values):
    """`seed` decides the shapes and the ties, and `values` the numbers."""
    rng = random.Random(seed)
    torch.manual_seed(values)
    widths = rng.choices([3, 80, 80, 130], k=rng.randrange(3, 7))
    net = nn.ModuleList(nn.Linear(width, width, bias=False) for width in widths)
    for index, layer in enumerate(net):
        alike = [other for other in net[:index] if other.in_features == layer.in_features]
        if alike and rng.random() < 0.6:
            layer.weight = rng.choice(alike).weight
    trained = dict(rng.sample(list(net.named_parameters()), k=1))  # As in the recipe for LoRA.
    return {"trained": trained, "net": net, "optimizer": torch.optim.SGD(net.parameters(), 1)}


def is_restored(seed, path):
    saved, restored = drawn_parts(seed, values=0), drawn_parts(seed, values=1)
    Checkpoint(path, saved).save()
    Checkpoint(path, restored)
    pairs = zip(saved["net"].parameters(), restored["net"].parameters())
    return all(torch.equal(*pair) for pair in pairs)


def test_each_rank_gets_each_tensor(forks, tmp_path):
    forks.run(__file__, tmp_path, ranks=2)
    results = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert results == [[True] * DRAWS] * 2


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = [is_restored(seed, Path(sys.argv[1], f"{seed}.pt")) for seed in range(DRAWS)]
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.barrier()
    os._exit(0)
