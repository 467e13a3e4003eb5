"""A loop on accelerate or Fabric, for `test_wrappers.py`. Usage: FOLDER LIBRARY WORKERS.

It runs uninterrupted, and then in pieces. Each rank writes what it saw, as JSON.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed.nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_estimator import Checkpoint
from trainkit_tests.estimator.loops import Noisy, global_seed
from trainkit_tests.estimator.models import new_net

folder, library, workers = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def on_accelerate(net, optimizer, scheduler, loader):
    from accelerate import Accelerator

    def step(index, batch):
        with accelerator.accumulate(net):
            accelerator.backward(net(*batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    net, optimizer, scheduler, loader = accelerator.prepare(net, optimizer, scheduler, loader)
    return net, optimizer, scheduler, loader, step


def on_fabric(net, optimizer, scheduler, loader):
    from lightning_fabric import Fabric

    def step(index, batch):
        fabric.backward(net(*batch))
        if index % 3 == 2 or index == len(loader) - 1:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    fabric = Fabric(accelerator="cpu", strategy="ddp" if ranks > 1 else "auto", devices=ranks)
    fabric.launch()
    net, optimizer = fabric.setup(net, optimizer)
    loader = fabric.setup_dataloaders(loader)
    return net, optimizer, scheduler, loader, step


def run(path, stop=None):
    """Return the weights, and how many samples this process has loaded."""
    plain, data = new_net(dropout=0.3), Noisy(56 * ranks)
    optimizer = torch.optim.Adam(plain.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    loader = DataLoader(data, 4, shuffle=True, num_workers=workers)
    prepare = on_accelerate if library == "accelerate" else on_fabric
    net, optimizer, scheduler, loader, step = prepare(plain, optimizer, scheduler, loader)
    parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler}
    checkpoint = Checkpoint(path, parts, seed=0, every=1)
    for _ in checkpoint.epochs(2):
        batches = checkpoint.batches(loader)
        for index, batch in enumerate(batches, batches.start_index):
            if checkpoint.step == stop:
                return None
            step(index, batch)
    return [weight.tolist() for weight in plain.parameters()], len(data.loaded)


if ranks > 1:
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    os.environ["TORCHELASTIC_RUN_ID"] = "test"  # So Fabric starts no processes itself.
    os.environ["GROUP_RANK"] = "0"
results = []
for name, stop in ("whole", None), ("run", 5), ("run", 16), ("run", 28), ("run", None):
    with global_seed(0):
        results.append(run(folder / f"{name}.pt", stop))
(folder / f"{rank}.json").write_text(json.dumps([results[0], results[-1]]))
if ranks > 1:
    torch.distributed.barrier()
os._exit(0)
