"""Trains a small transformer on a text file, byte by byte, in a loop of steps.

Under torchrun the network is sharded. Stop it at any time, and start it again on any number of
processes that divides the batch: it goes on with the text that it has not yet seen.
With no file, it learns Python's own reference manual. Sharding needs torch 2.6 or later.
"""

import argparse
import gc
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed.nn  # Imported after the group starts, it would keep that from ending.
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from trainkit_estimator import Checkpoint

CONTEXT = 64  # Bytes.
WIDTH = 64
BATCH = 24  # Over all processes, so that their number changes nothing but rounding.


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, pieces):
        """Return the mean loss of each byte, given those before it."""
        hidden = self.bytes(pieces[:, :-1]) + self.places
        later = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=pieces.device).triu(1)
        for block in self.blocks:
            hidden = block(hidden, later)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), pieces[:, 1:].flatten())


def read_pieces(path):
    """Return the text in pieces that share a byte. The last batch of them is for scoring."""
    text = path.read_text("utf-8-sig") if path else "\n".join(topics.values())
    content = text.encode()
    if len(content) <= 2 * BATCH * CONTEXT:
        raise ValueError(f"it has {len(content)} bytes: give more than {2 * BATCH * CONTEXT}")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)


def shard(net, device, ranks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    for module in *net.blocks, net:
        fully_shard(module, mesh=mesh)


def train(args, pieces, device, rank, ranks):
    torch.manual_seed(0)  # For the first weights.
    net = Transformer().to(device)
    if distributed.is_initialized():
        shard(net, device, ranks)
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    training = pieces[:-BATCH]
    sampler = DistributedSampler(training, ranks, rank, drop_last=True)
    loader = DataLoader(training, BATCH // ranks, sampler=sampler, drop_last=True)

    parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler}
    checkpoint = Checkpoint(args.out / "pretrain.pt", parts, seed=0)
    batches = checkpoint.steps(args.steps, loader)
    for batch in tqdm(batches, initial=batches.start_index, disable=rank > 0):
        optimizer.zero_grad()
        net(batch.to(device).long()).backward()
        optimizer.step()
        scheduler.step()

    with torch.no_grad():
        bits = net(pieces[-BATCH:].to(device).long()).item() / math.log(2)
    if rank == 0:
        print(f"After {checkpoint.step} steps: {bits:.3f} bits a byte on the text's unseen end")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, nargs="?", help="a file in UTF-8")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("out"), help="on a disk that all share")
    args = parser.parse_args()
    rank = int(os.getenv("RANK", 0))
    ranks = int(os.getenv("WORLD_SIZE", 1))
    if BATCH % ranks:
        parser.error(f"{ranks} processes cannot share a batch of {BATCH}: change either")
    try:
        pieces = read_pieces(args.text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot learn from {args.text}, which must be a text in UTF-8: {error}")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, pieces, device, rank, ranks)
    if distributed.is_initialized():
        gc.collect()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
