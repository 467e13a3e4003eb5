"""Steps and saves on one device, each beside its peer. On the CPU the work is smaller."""

import argparse
import contextlib
import io
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import peak_megabytes, print_peak, race, report
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import forecast
from trainkit_estimator import Callback, Checkpoint, Trainer
from trainkit_metrics import MetricLogger

CPU = torch.device("cpu")


# ---- What the rows share -------------------------------------------------------------------------


def wait_for(device):
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def mixed_precision(device):
    return torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda")


def pinned(batches):
    return [[tensor.pin_memory() for tensor in batch] for batch in batches]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def classify(net, batch):
    inputs, labels = batch
    return cross_entropy(net(inputs).flatten(0, -2), labels.flatten())


def bare_loop(net, batches, device, loss_of=classify, accumulate=1, log=None):
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step, batch in enumerate(batches, 1):
        loss = loss_of(net, [tensor.to(device, non_blocking=True) for tensor in batch])
        (loss if accumulate == 1 else loss / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if log is not None:
            log(loss)


def with_trainer(net, batches, device, loss_of=classify, accumulate=1):
    options = {"compute_loss": loss_of, "accumulate_batches": accumulate}
    Trainer(1, device=device, logger=MetricLogger(), **options).fit(net, batches)


def compare_steps(title, goal, loops, steps, device, rounds=7):
    """Report a step of each loop, as on a terminal, and on CUDA its peak memory."""

    def run(name):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with contextlib.redirect_stderr(Terminal()), contextlib.redirect_stdout(Terminal()):
            loops[name]()
        wait_for(device)
        if device.type == "cuda":
            peaks[name] = round(torch.cuda.max_memory_allocated() / 2**20)

    peaks = {}
    times = race({name: partial(run, name) for name in loops}, rounds)
    report(f"{title}, on {device}", times, steps, goal)
    if peaks:
        print(f"  peak memory in MB: {peaks}")


# ---- A transformer -------------------------------------------------------------------------------


def transformer(width, depth, vocabulary=256):
    layers = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)
    )
    return nn.Sequential(nn.Embedding(vocabulary, width), *layers)


def in_mixed_precision(net, batch):
    with mixed_precision(batch[0].device):
        return classify(net, batch)


def weighted_by_tokens(net, batch):
    return {"loss": in_mixed_precision(net, batch), "weight": (batch[1] >= 0).sum()}


def transformer_steps(device):
    width, depth, shape, steps = 384, 12, (16, 256), 40
    if device == CPU:
        width, depth, shape, steps = 64, 4, (4, 64), 20
    net = nn.Sequential(transformer(width, depth), nn.Linear(width, 256)).to(device)
    batches = [list(torch.randint(256, (2, *shape))) for _ in range(steps)]
    if device.type == "cuda":
        batches = pinned(batches)
    for accumulate in 1, 4:
        given = net, batches, device
        loops = {
            "bare loop": partial(bare_loop, *given, in_mixed_precision, accumulate),
            "Trainer": partial(with_trainer, *given, in_mixed_precision, accumulate),
            "Trainer, a weight on the device": partial(
                with_trainer, *given, weighted_by_tokens, accumulate
            ),
        }
        title = f"A transformer's step, {depth} layers of {width}, accumulate_batches={accumulate}"
        goal = "on a GPU 1.02 in the same memory, and 1.03 with the weight"
        compare_steps(title, goal, loops, steps, device, rounds=5)


# ---- Large batches of images ---------------------------------------------------------------------


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first = convolution(inputs, outputs, 3, stride)
        self.layers = nn.Sequential(first, nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return (self.layers(images) + self.shortcut(images)).relu()


def resnet18(width):
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def image_steps(device):
    width, rows, side = (8, 16, 64) if device == CPU else (64, 256, 224)
    net = resnet18(width).to(device, memory_format=torch.channels_last)
    batches = [[torch.randn(rows, 3, side, side), torch.randint(10, (rows,))] for _ in range(4)]
    kinds = {"pageable": batches}
    if device.type == "cuda":  # Nothing else pins memory.
        kinds = {"pinned": pinned(batches), **kinds}
    loops = {
        f"{name}, {kind}": partial(loop, net, 5 * kinds[kind], device, in_mixed_precision)
        for kind in kinds
        for name, loop in (("bare loop", bare_loop), ("Trainer", with_trainer))
    }
    title = f"A step of ResNet-18, {width} wide, on batches of {batches[0][0].nbytes / 1e6:.0f} MB"
    goal = "on a GPU, the Trainer takes 0.92 on pinned batches and 1.03 on pageable ones"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        compare_steps(title, goal, loops, 5 * len(batches), device, rounds=5)


# ---- Meters in a short step ----------------------------------------------------------------------


def meter_steps(device):
    def with_item():
        values = []
        bare_loop(net, batches, device, log=lambda loss: values.extend(loss.item() for _ in "abcd"))

    def with_meters():
        def log(loss):
            logger.update(n=rows, a=loss, b=loss, c=loss, d=loss)

        logger = MetricLogger()
        bare_loop(net, logger.log_every(batches), device, log=log)

    width, rows = (256, 64) if device == CPU else (512, 256)
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    net = nn.Sequential(*hidden, nn.Linear(width, 10)).to(device)
    batches = [[torch.randn(rows, 64), torch.randint(10, (rows,))] for _ in range(400)]
    loops = {
        "bare loop": partial(bare_loop, net, batches, device),
        "four calls of .item()": with_item,
        "log_every with four meters": with_meters,
    }
    goal = "on a GPU, the meters are no slower than .item()"
    compare_steps("A step of an MLP, about 1 ms", goal, loops, len(batches), device)


# ---- Workers that just keep up -------------------------------------------------------------------


class Slow(Dataset):
    """Two workers make a batch in the time that `after_waiting` takes for one."""

    def __len__(self):
        return 320

    def __getitem__(self, row):
        time.sleep(0.019)
        return torch.ones(1), 0


def after_waiting(net, batch):
    time.sleep(0.01)
    return classify(net, batch)


def worker_steps(device):
    loader = DataLoader(Slow(), num_workers=2)
    given = nn.Linear(1, 2).to(device), loader, device, after_waiting, 32
    loops = {"bare loop": partial(bare_loop, *given), "Trainer": partial(with_trainer, *given)}
    title = "A step with accumulate_batches=32, and 2 workers that just keep up"
    compare_steps(title, "at most 1.15", loops, len(loader), device, rounds=2)


# ---- The demo's forecaster -----------------------------------------------------------------------


class Uncompiled(forecast.MLPEstimator):
    def create_training_network(self, device):
        return forecast.Ensemble(self.span, self.prediction_length, self.season_length).to(device)


class EpochEnds(Callback):
    def __init__(self, device):
        self.device = device
        self.times = []

    def on_epoch_end(self, state):
        wait_for(self.device)
        self.times.append(time.perf_counter())


def demo_steps(device):
    def seconds(estimator_class, where):
        """Return the time of the second epoch. The first one compiles."""
        ends = EpochEnds(where)
        options = {"epochs": 2, "num_batches_per_epoch": steps, "progress": None}
        estimator_class(18, 12, device=where, callbacks=[ends], **options).train(data)
        return ends.times[1] - ends.times[0]

    steps = 20 if device == CPU else 90
    wandering = np.random.default_rng(0).normal(size=(1428, 120)).cumsum(1)  # As many as in M3.
    data = forecast.entries(100 + 10 * np.sin(np.arange(120) * np.pi / 6) + wandering)
    contenders = {
        "not compiled, on one CPU thread": partial(seconds, Uncompiled, CPU),
        f"as the demo runs it on {device}": partial(seconds, forecast.MLPEstimator, device),
    }
    if device != CPU:
        contenders[f"not compiled, on {device}"] = partial(seconds, Uncompiled, device)
    report("A step of the demo's forecaster", race(contenders, 3), steps, "on a GPU 2,500 µs")


# ---- Saves ---------------------------------------------------------------------------------------


def large_parts(device):
    """Return a transformer and AdamW after a step: 1.0 GB on the CPU, and else 4.2 GB."""
    depth, vocabulary = (6, 8_000) if device == CPU else (24, 50_257)
    with device:
        net = transformer(1024, depth, vocabulary)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    net(torch.randint(vocabulary, (1, 8), device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    wait_for(device)
    return {"net": net, "optimizer": optimizer}


def states_of(parts):
    return {name: part.state_dict() for name, part in parts.items()}


def with_torch_save(parts, path):
    with path.with_suffix(".tmp").open("wb") as file:
        torch.save(states_of(parts), file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def plain_saves(device, folder):
    """Each save replaces the one before it, as in a run."""
    parts = large_parts(device)
    contenders = {
        "torch.save, a sync and a rename": partial(with_torch_save, parts, folder / "torch.pt"),
        "trainkit": Checkpoint(folder / "plain.pt", parts).save,
    }
    times = race(contenders, 6)  # An even number, as it matters which one goes first.
    title = f"A plain save of {(folder / 'torch.pt').stat().st_size / 1e9:.1f} GB, from {device}"
    report(title, times, 1, "0.85" if device == CPU else "0.5", "s")


def host_memory(device, folder):
    """Each way gets a process of its own, as a peak never falls."""
    flags = "--device", device, "--folder", folder, "--peak-of"
    peaks = {way: peak_megabytes(__file__, *flags, way) for way in ("nothing", "save")}
    print(f"\nThe host's peak memory, with that state on {device}")
    print("  goal: a plain save adds one tensor at a time")
    print(f"  {peaks['nothing']:.0f} MB with no save, and {peaks['save']:.0f} MB with one")


def print_peak_of(way, device, folder):
    parts = large_parts(device)
    if way == "save":
        Checkpoint(folder / "peak.pt", parts).save()
    print_peak()


def background_saves(device, folder):
    from torch.distributed.checkpoint import async_save

    def with_async_save():
        start = time.perf_counter()
        written = async_save(states_of(parts), checkpoint_id=folder / "shards")
        seconds = time.perf_counter() - start
        written.result()
        return seconds

    def with_trainkit():
        start = time.perf_counter()
        checkpoint.save()
        seconds = time.perf_counter() - start
        list(checkpoint.epochs(0))  # A loop's end waits for the write.
        return seconds

    parts = large_parts(device)
    checkpoint = Checkpoint(folder / "background.pt", parts, background=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that it runs alone, and that it overwrites.
        times = race({"torch's async_save": with_async_save, "trainkit": with_trainkit}, 3)
    title = f"A background save of that state from {device}, after the first, blocks for"
    report(title, times, 1, "on a GPU 0.1 s", "s")


def saves(device, parent):
    rows = [(plain_saves, device), (background_saves, device)]
    if device != CPU:
        rows += [(host_memory, device), (plain_saves, CPU)]
    for row, source in rows:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            row(source, Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    rows = {
        "transformer": transformer_steps,
        "images": image_steps,
        "meters": meter_steps,
        "workers": worker_steps,
        "demo": demo_steps,
        "saves": lambda device: saves(device, args.folder),
    }
    parser.add_argument("--device", type=forecast.device_named, default="cpu")
    parser.add_argument("--only", choices=rows, nargs="+")
    parser.add_argument("--folder", type=Path, help="on the disk to save to: 13 GB for a GPU")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.peak_of:
        print_peak_of(args.peak_of, args.device, args.folder)
        return
    for name in args.only or rows:
        rows[name](args.device)


if __name__ == "__main__":
    main()
