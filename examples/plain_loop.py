"""A hand-written training loop, with running metrics and a validation that stops the clock.

Run it with `python`, or on several processes with `torchrun --standalone --nproc-per-node=2`.
"""

import gc
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after the group starts, it would keep that from ending.
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainkit_metrics import MetricLogger
from trainkit_progress import PauseAwareTqdm


def validate(net, images, labels):
    logger = MetricLogger(indent=2, accuracy="{global_avg:.1%} of {count}")
    batches = list(zip(images.split(64), labels.split(64)))
    net.eval()
    with torch.no_grad():
        for x, y in logger.log_every(batches, "Validation", tqdm=False):
            # `n` weighs each batch by its rows, so a short last one does not skew the mean.
            logger.update(n=len(y), accuracy=(net(x).argmax(1) == y).float().mean())
    net.train()


def train(rank, ranks):
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, order = images.float() / 16, torch.randperm(len(labels))
    held_out, rest = order[:397][rank::ranks], order[397:]  # Each rank validates its own share.
    training = TensorDataset(images[rest], labels[rest])
    sampler = DistributedSampler(training, ranks, rank)
    loader = DataLoader(training, 16 // ranks or 1, sampler=sampler)

    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(net) if ranks > 1 else net
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    logger, step = MetricLogger(lr="{value:.0e}"), 0
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for x, y in logger.reset().log_every(loader, f"Epoch {epoch + 1}", progress=PauseAwareTqdm):
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            logger.update(n=len(y), loss=loss, lr=optimizer.param_groups[0]["lr"])  # No `.item()`.
            if (step := step + 1) % 200 == 0:
                with logger.paused():
                    validate(net, images[held_out], labels[held_out])


def main():
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    train(rank, ranks)
    if ranks > 1:
        gc.collect()  # Frees the DDP wrapper: one that outlives the group can hang.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
