"""Programs that run on each release, for `test_upgrade.py`. Usage: MODULE FOLDER STOP NAME...

Each writes its checkpoint and its results into FOLDER. With a STOP above 0, it ends in that step.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.nn
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

spec = importlib.util.spec_from_file_location("kit", sys.argv[1])
spec.loader.exec_module(kit := importlib.util.module_from_spec(spec))
folder, stop = Path(sys.argv[2]), int(sys.argv[3])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = [{"x": torch.tensor([row, row % 3]) / 10} for row in range(20)]


class Stopped(BaseException):
    pass


class Net(nn.Linear):
    def forward(self, x):
        return (super().forward(x) - x[:, :1].sin()).square().mean()


class ByNumpy:
    def __iter__(self):
        return iter(np.random.permutation(len(ROWS)).tolist())


class Counter(kit.Callback):
    count = 0

    def on_step_end(self, state):
        self.count += 1
        if state.step == stop:
            raise Stopped

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


LOADERS = {
    "shuffled": lambda: DataLoader(ROWS, 4, shuffle=True),
    "generator": lambda: DataLoader(ROWS, 4, True, generator=torch.Generator().manual_seed(1)),
    "persistent": lambda: DataLoader(ROWS, 4, True, num_workers=1, persistent_workers=True),
    "numpy": lambda: DataLoader(ROWS, 4, sampler=ByNumpy()),
    "distributed": lambda: DataLoader(
        ROWS, 4 // ranks, sampler=DistributedSampler(ROWS, ranks, rank)
    ),
    "batch sampler": lambda: DataLoader(
        ROWS, batch_sampler=DataLoader(ROWS, 4, True).batch_sampler
    ),
    "ours": lambda: kit.TrainDataLoader(ROWS, kit.Identity(), 4, None, 5),
}


def fit(path, loader):
    trainer = kit.Trainer(
        2,
        learning_rate=0.1,
        seed=0,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
        callbacks=[counter := Counter()],
        progress=None,
        checkpoint_path=path,
        checkpoint_every=1,
    )
    trainer.scheduler_every = "update"  # The first release has no such argument.
    trainer(net := Net(2, 1), ["x"], loader, [{"x": -torch.ones(1, 2)}])
    return [trainer.history, net.weight.tolist(), counter.count]


def own_loop(path, loader, has_plain_parts=False):
    net = Net(2, 1)
    if ranks > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(net, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    parts = {"net": net, "optimizer": optimizer}
    notes, noise = {"sum": torch.tensor(0), "copy": net.state_dict()}, torch.Generator()
    if has_plain_parts:
        parts |= {"notes": notes, "noise": noise}
    checkpoint = kit.Checkpoint(path, parts, seed=0, every=1)
    for _ in checkpoint.epochs(2):
        notes["copy"] = {name: weight * 0 for name, weight in net.state_dict().items()}
        for batch in checkpoint.batches(loader):
            if checkpoint.step == stop:
                raise Stopped
            optimizer.zero_grad()
            net(**batch).backward()
            optimizer.step()
            notes["sum"] = notes["sum"] + torch.rand((), generator=noise)
    weight = net.state_dict()["weight"]
    return [
        (weight.full_tensor() if ranks > 1 else weight).tolist(),
        has_plain_parts and notes["sum"].item(),
    ]


LOOPS = {"fit": fit, "loop": own_loop, "plain loop": lambda *given: own_loop(*given, True)}
if ranks > 1:
    torch.distributed.init_process_group("gloo")
for name in sys.argv[4:]:
    loop, loader = name.split(" on ")
    torch.manual_seed(0)
    try:
        result = LOOPS[loop](folder / f"{name}.pt", LOADERS[loader]())
    except Stopped:
        continue
    if rank == 0:
        (folder / f"{name}.json").write_text(json.dumps(result))
if ranks > 1:
    torch.distributed.barrier()
os._exit(0)
