"""A hand-written loop on a `Checkpoint`, and data that draws random numbers, for several tests."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from trainkit_estimator import Checkpoint

from .models import DEVICE, new_net


class Noisy(Dataset):
    """Augments each sample from all three global RNGs, and notes those that it loads here."""

    def __init__(self, size=20):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(0))
        self.loaded = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.loaded.append(row)
        return self.x[row] + self.noise(), self.x[row].sum(0, keepdim=True)

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(()).item()


def train(path, loader, *, until=None, epochs=3, steps=None, **options):
    """Return the weights and each step's loss. With `until`, give up in the step after that."""
    net, losses = new_net(dropout=0.3).to(DEVICE), []
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    options = {"seed": 0, "every": 1, **options}
    checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer}, **options)
    for epoch in checkpoint.epochs(epochs):
        scale = 1 + random.random()  # Drawn again in an epoch that is resumed.
        for x, y in checkpoint.batches(loader(epoch) if callable(loader) else loader, steps=steps):
            if checkpoint.step - 1 == until:
                raise KeyboardInterrupt
            optimizer.zero_grad()
            loss = scale * net(x.to(DEVICE), y.to(DEVICE)).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():  # Stands for what follows the batches, and may draw too.
            net.layers[0].bias += 0.01 * torch.rand(()).item()
    return [weight.cpu().tolist() for weight in net.parameters()], losses


def interrupted(path, loader, until, **options):
    with pytest.raises(KeyboardInterrupt):
        train(path, loader, until=until, **options)


def new_process():
    """Forget which files this process has written, as a new one would not know."""
    Checkpoint.__init__.__globals__["_WRITES"].clear()


@contextlib.contextmanager
def global_seed(seed):
    """Stands for a new process, and the generators that it starts with."""
    new_process()
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[DEVICE] * (DEVICE.type == "cuda")):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def assert_resumes(path, new_loader, stops, **options):
    """Stop a run after each of `stops` in turn. It must go as an uninterrupted one does."""
    with global_seed(0):
        weights, losses = train(path.with_suffix(".whole"), new_loader(), **options)
    for process, stop in enumerate(stops):
        with global_seed(process):
            interrupted(path, new_loader(), stop, **options)
    with global_seed(99):
        resumed_weights, resumed_losses = train(path, new_loader(), **options)
    assert resumed_losses == losses[stops[-1] :]
    assert resumed_weights == weights
