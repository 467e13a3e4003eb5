"""The manual's recipes, on data that would show a slip."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

from trainkit_chunks import FullView, ShuffledBatches, map_chunks

from .storage import Counted, Zeros, library, peak_of, rows, stored

PAGE = (Path(__file__).parents[3] / "docs/chunks.md").read_text("utf-8")
IMAGES = np.random.default_rng(0).poisson(9, (12, 16, 20)).astype("u2")


def recipe(word, until=None, **names):
    """Run the block that has that word, up to the end of its class if one is named."""
    (text,) = [text for text in re.findall("```python\n(.*?)```", PAGE, re.S) if word in text]
    module = ast.parse(text)
    if until:
        del module.body[[getattr(node, "name", "") for node in module.body].index(until) + 1 :]
    names["np"] = np
    exec(compile(module, "chunks.md", "exec"), names)
    return names


def check_reading(data):
    assert np.array_equal(map_chunks(np.copy, data, axis=(1, 2), rows=2, workers=3), IMAGES)
    view = FullView(data, mcaAxis=0)
    assert np.array_equal(rows(view), IMAGES.reshape(12, -1).T)
    found = map_chunks(np.copy, data, axis=(1, 2), window=np.s_[2:9, ::3], mask=[3, 4, 8])
    assert np.array_equal(found[[3, 4, 8]], IMAGES[[3, 4, 8], 2:9, ::3])
    assert np.array_equal(np.concatenate(list(ShuffledBatches(data, 5, shuffle=False))), IMAGES)


def test_the_mean_and_variance_of_unequal_blocks_far_from_zero():
    values = np.random.default_rng(0).normal(1e6, 2, (23, 170, 90)) + np.arange(23)[:, None, None]
    found = recipe("def moments", stack=Counted(values, (5, 70, 90)), print=lambda *_: None)
    np.testing.assert_allclose(found["mean"], values.mean((0, 1)), rtol=1e-12)
    np.testing.assert_allclose(found["squares"] / found["count"], values.var((0, 1)), rtol=1e-9)


def test_a_folder_of_tiff_files(tmp_path):
    tifffile = library("tifffile")
    for number, image in enumerate(IMAGES):
        tifffile.imwrite(tmp_path / f"{number:02}.tif", image)
    check_reading(recipe("class Tiffs", "Tiffs")["Tiffs"](sorted(tmp_path.glob("*.tif"))))


@pytest.mark.parametrize("codec", ["blosc", "bitshuffle"])
def test_chunks_that_are_decoded_outside_h5py(codec, tmp_path):
    plugin, _ = library("hdf5plugin"), library("numcodecs")
    plugin.register("blosc", force=True)  # Or HDF5 may take netCDF4's, built for another HDF5.
    names = recipe("class Direct", "Direct")
    options = plugin.Blosc() if codec == "blosc" else plugin.Bitshuffle(cname="lz4")
    with library("h5py").File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("x", data=IMAGES, chunks=(1, 16, 20), **options)
        decode = names["blosc"].decompress
        if codec == "bitshuffle":
            (text,) = re.findall("`(lambda raw: .*?)`", PAGE)
            decode = eval(text, {"np": np, "data": data, "bitshuffle": library("bitshuffle")})
        check_reading(names["Direct"](data, decode))


def test_rechunking_in_two_passes_touches_each_chunk_once_inside_the_budget():
    def copy():
        map_chunks(np.asarray, frames, middle, axis=(1, 2), memory=memory)
        map_chunks(np.asarray, middle, series, axis=0, memory=memory)

    shape = 256, 128, 128  # 16 MiB.
    chunks = (1, 128, 128), (8, 32, 16), (256, 8, 8)
    frames, middle, series = (Counted(Zeros(shape, each)) for each in chunks)
    memory = 4 * max(6 * 8 * 128 * 128, 4 * 256 * 32 * 16)  # As the manual says.
    assert peak_of(copy) < memory
    for counts in frames.reads, middle.writes, middle.reads, series.writes:
        assert set(counts.values()) == {1}


def test_a_maps_spectra_as_samples():
    mask = np.arange(192) % 3 > 0
    with stored("gzip", IMAGES, (2, 4, 20)) as data:
        flat = recipe("class Flat", "Flat")["Flat"](data)
        batches = ShuffledBatches(flat, 7, shuffle=False, mask=mask, memory=20_000)
        assert np.array_equal(np.concatenate(list(batches)), IMAGES.reshape(-1, 20)[mask])
