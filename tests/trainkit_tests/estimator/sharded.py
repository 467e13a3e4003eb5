"""A loop on a sharded network, for `test_sharded.py`. Usage: FOLDER STEPS [WAY]."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed.nn
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainkit_estimator import Checkpoint

folder, steps, way = Path(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def die_before_renaming(source, target, replace=os.replace):
    if checkpoint.step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))  # The shards are uneven.
data = torch.randn(5, 6, 5)
if ranks > 1:
    distributed.init_process_group("gloo")
    for module in net[0], net:
        fully_shard(module, mesh=init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.Adam(net.parameters(), 0.1)
average = {name: weight.detach().clone() for name, weight in net.named_parameters()}
parts = {"optimizer": optimizer, "net": net, "average": average}
checkpoint = Checkpoint(
    folder / "run.pt", parts, every=2, background=way != "killed", keep=1 + (way == "keep")
)
if way == "killed":
    os.replace = die_before_renaming
for step in checkpoint.steps(steps):
    x = data[step % 5, rank::ranks]
    optimizer.zero_grad()
    (net(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        for name, weight in net.named_parameters():
            average[name].lerp_(weight, 0.5)
        net(x)  # As validation does, this leaves the root's parameters gathered.
tensors = [*net.state_dict().values(), *average.values()]
whole = [tensor.full_tensor() if ranks > 1 else tensor for tensor in tensors]
if rank == 0:
    (folder / "result.json").write_text(
        json.dumps(torch.cat([t.flatten() for t in whole]).tolist())
    )
if ranks > 1:
    distributed.barrier()
os._exit(0)
