"""A loop of one's own that resumes: a GAN with two optimizers, on scikit-learn's digits.

Kill it at any time, and start it again: it ends with the same picture. After SIGTERM it loses no
step.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.image import imsave
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from trainkit_estimator import Checkpoint

NOISE = 16


def layers(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def draw(generator, path):
    """Write 10 by 10 samples, each with a margin, four times enlarged."""
    noise = torch.randn(100, NOISE, generator=torch.Generator().manual_seed(0))
    tiles = nn.functional.pad(generator(noise).reshape(10, 10, 8, 8), (1, 1, 1, 1))
    sheet = tiles.permute(0, 2, 1, 3).reshape(100, 100)
    imsave(path, torch.kron(sheet, torch.ones(4, 4)).numpy(), cmap="gray_r", vmin=0, vmax=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    args = parser.parse_args()
    torch.set_num_threads(1)

    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    loader = DataLoader(images, batch_size=64, shuffle=True)
    torch.manual_seed(0)  # For the first weights.
    generator = nn.Sequential(layers(NOISE, 64), nn.Sigmoid())
    critic = layers(64, 1)
    g_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.999))

    parts = {
        "generator": generator,
        "critic": critic,
        "g_optimizer": g_optimizer,
        "d_optimizer": d_optimizer,
    }
    checkpoint = Checkpoint(args.out / "gan.pt", parts, seed=0, every=200)
    for epoch in checkpoint.epochs(args.epochs):
        for real in checkpoint.batches(loader):
            fake = generator(torch.randn(len(real), NOISE))
            update(d_optimizer, (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean())
            update(g_optimizer, softplus(-critic(fake)).mean())
        if epoch % 10 == 0:
            print(f"Epoch {epoch}, step {checkpoint.step}", flush=True)

    draw(generator, args.out / "gan.png")
    print(f"Wrote {args.out / 'gan.png'}")


if __name__ == "__main__":
    main()
