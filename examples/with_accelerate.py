"""A loop on Hugging Face's accelerate that resumes exactly, with gradient accumulation.

Run it with `python` or `accelerate launch`. Kill it at any time, and start it again.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit_estimator import Checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the checkpoint")
    args = parser.parse_args()

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    loader = DataLoader(TensorDataset(images[:-300], labels[:-300]), batch_size=8, shuffle=True)
    torch.manual_seed(0)  # For the first weights.
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    accelerator = Accelerator(gradient_accumulation_steps=4)
    net, optimizer, loader = accelerator.prepare(net, optimizer, loader)

    parts = {"net": net, "optimizer": optimizer, "scaler": accelerator.scaler}
    checkpoint = Checkpoint(args.out / "accelerate.pt", parts, seed=0)
    for _ in checkpoint.epochs(args.epochs):
        for x, y in checkpoint.batches(loader):
            with accelerator.accumulate(net):
                accelerator.backward(nn.functional.cross_entropy(net(x), y))
                optimizer.step()
                optimizer.zero_grad()

    with torch.no_grad():
        guesses = net.eval()(images[-300:].to(accelerator.device)).argmax(1).cpu()
    accelerator.print(
        f"Accuracy on 300 unseen digits: {(guesses == labels[-300:]).float().mean():.3f}"
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
