"""The trainer beside a bare loop on one device: a transformer's step, and workers that keep up."""

import argparse
import contextlib
import io
import time

import torch
from measure import race, report
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainkit_estimator import Trainer
from trainkit_metrics import MetricLogger


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.layers = nn.Sequential(
            nn.Embedding(256, width), nn.TransformerEncoder(layer, 4), nn.Linear(width, 256)
        )

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.layers(tokens).flatten(0, 1), tokens.flatten())


def bare_loop(net, batches, device, accumulate=1):
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step, batch in enumerate(batches, 1):
        loss = net(batch.to(device, non_blocking=True))
        (loss if accumulate == 1 else loss / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def with_trainkit(net, batches, device, accumulate=1):
    trainer = Trainer(1, device=device, logger=MetricLogger(), accumulate_batches=accumulate)
    with contextlib.redirect_stderr(Terminal()):
        trainer.fit(net, batches)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def compare(title, goal, net, batches, device, accumulate=1):
    def contender(name, loop):
        def run():
            net.zero_grad()
            if is_cuda:
                torch.cuda.reset_peak_memory_stats()
            loop(net, batches, device, accumulate)
            if is_cuda:
                torch.cuda.synchronize()
                peaks[name] = round(torch.cuda.max_memory_allocated() / 2**20)

        return run

    peaks, is_cuda = {}, device.type == "cuda"
    loops = {"bare loop": bare_loop, "trainkit, bar and logger": with_trainkit}
    times = race({name: contender(name, loop) for name, loop in loops.items()}, 7)
    report(title, times, len(batches), goal)
    if peaks:
        print(f"  peak memory in MB: {peaks}")


class Slow(Dataset):
    """Two workers make a batch in the time that `Waiting` takes for one."""

    def __len__(self):
        return 320

    def __getitem__(self, row):
        time.sleep(0.019)
        return torch.ones(1)


class Waiting(nn.Linear):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    width, shape, steps = (64, (8, 64), 30) if device.type == "cpu" else (512, (32, 256), 100)
    batches = [torch.randint(256, shape) for _ in range(steps)]
    if device.type == "cuda":
        batches = [batch.pin_memory() for batch in batches]
    title = f"A step of a transformer of 4 layers and the width {width}, on {device}"
    compare(
        title, "on a GPU 1.02, in the same memory", Transformer(width).to(device), batches, device
    )
    title = "A step with accumulate_batches=32, and 2 workers that just keep up"
    compare(
        title,
        "at most 1.15",
        Waiting(1, 1).to(device),
        DataLoader(Slow(), num_workers=2),
        device,
        32,
    )
