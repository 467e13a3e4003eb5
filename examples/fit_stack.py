"""Fits peaks to each spectrum of an HDF5 stack of any size, and writes and draws their maps.

With no file, it makes a compressed stack of three overlapping peaks to work on, in the file
fit_stack-generated.h5.
"""

import argparse
import os
from pathlib import Path

import h5py
import numpy as np
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from trainkit_chunks import map_chunks


def components(channels, peaks, width):
    """Return a row for each Gaussian peak, of area 1, and one for a flat background."""
    offsets = (np.arange(channels) - np.array(peaks)[:, None]) / width
    gaussians = np.exp(-(offsets**2) / 2) / (width * np.sqrt(2 * np.pi))
    return np.vstack([gaussians, np.full(channels, 1 / channels)])


def make_stack(path, peaks, width, side=160, channels=1024):
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    shapes = [1 + np.sin(4 * (k + 1) * (x * np.cos(k) + y * np.sin(k))) for k in range(len(peaks))]
    areas = 500 * np.dstack([*shapes, np.ones_like(x)]) * (np.hypot(x, y) < 0.9)[..., None]
    basis = components(channels, peaks, width)
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["areas"] = areas
        options = {"chunks": (20, 20, 128), "compression": "gzip", "compression_opts": 1}
        stack = file.create_dataset("stack", (side, side, channels), "f4", **options)
        for top in range(0, side, 20):
            stack[top : top + 20] = rng.poisson(areas[top : top + 20] @ basis)


def fitter(basis):
    solver = np.linalg.pinv(basis)  # Least squares.

    def fit(spectra):
        areas = spectra @ solver
        return {"maps": areas, "residual": np.sqrt(np.square(spectra - areas @ basis).mean(1))}

    return fit


def draw(path, images, mask, titles):
    figure = Figure(figsize=(3.6 * len(titles), 3), layout="constrained")
    for panel, values, title in zip(figure.subplots(1, len(titles)), images, titles):
        image = np.where(mask, values, np.nan)
        figure.colorbar(panel.imshow(image.reshape(-1, image.shape[-1])), label="counts")
        panel.set_title(title)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="an HDF5 file, which is only read")
    parser.add_argument("dataset", nargs="?", default="stack", help="its stack (default: stack)")
    parser.add_argument("--axis", type=int, default=-1, help="the axis that spectra run along")
    parser.add_argument("--peaks", type=float, nargs="+", help="in channels (default: 3, evenly)")
    parser.add_argument("--width", type=float, default=60, help="a peak's deviation, in channels")
    parser.add_argument("--min-counts", type=float, default=1, help="skip spectra with fewer")
    parser.add_argument("--memory", type=float, default=32, help="the budget, in MiB")
    parser.add_argument(
        "--workers", type=int, default=os.cpu_count(), help="threads (default: all)"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    args = parser.parse_args()
    if args.file is None:
        args.file = args.out / "fit_stack-generated.h5"
        args.out.mkdir(parents=True, exist_ok=True)
        make_stack(args.file, args.peaks or [256, 512, 768], args.width)
    if not h5py.is_hdf5(args.file):
        parser.error(f"{args.file} is missing, or not an HDF5 file")

    with h5py.File(args.file) as source:
        stack = source.get(args.dataset)
        if not isinstance(stack, h5py.Dataset) or stack.ndim < 2:
            parser.error(f"{args.dataset!r} is no stack in {args.file}, which has {list(source)}")
        options = {
            "axis": args.axis,
            "memory": (args.memory, "MiB"),
            "progress": tqdm,
            "workers": args.workers,
        }
        mask = map_chunks(lambda block: block.sum(1) >= args.min_counts, stack, **options)

        channels = stack.shape[args.axis]
        peaks = args.peaks or [channels * quarter / 4 for quarter in (1, 2, 3)]
        basis = components(channels, peaks, args.width)
        titles = [*(f"peak at {peak:g}" for peak in peaks), "background"]
        shape = list(stack.shape)
        shape[args.axis] = len(titles)
        written = args.out / f"{args.file.stem}-maps.h5"
        args.out.mkdir(parents=True, exist_ok=True)
        with h5py.File(written, "w") as target:
            maps = target.create_dataset("maps", shape, "f4")
            maps.attrs["titles"] = titles
            out = {"maps": maps, "residual": target.create_dataset("residual", mask.shape, "f4")}
            map_chunks(fitter(basis), stack, out, mask=mask, **options)
            images = [*np.moveaxis(maps[...], args.axis, 0), out["residual"][...]]
        draw(written.with_suffix(".png"), images, mask, [*titles, "residual"])
    print(f"Fitted {mask.sum():,} of {mask.size:,} spectra")
    print(f"Wrote {written} and {written.with_suffix('.png')}")


if __name__ == "__main__":
    main()
