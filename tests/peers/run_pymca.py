"""Runs PyMca's own tests on our file, and a real XRF fit with its module and with ours."""

import sys
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np
import PyMca5.PyMcaCore
from PyMca5.PyMcaCore import McaStackView as theirs  # noqa: N813

import trainkit_chunks as ours

TESTS = {"McaStackViewTest": 7, "ROIBatchTest": 2, "FastXRFLinearFitTest": 1}
passes = []


def substitute():
    sys.modules[theirs.__name__] = PyMca5.PyMcaCore.McaStackView = ours
    items = ours.ChunkedView.items

    def recorded(view, *args, **kwargs):
        passes.append((view.masked, view.readonly))
        return items(view, *args, **kwargs)

    ours.ChunkedView.items = recorded


def run_tests():
    for name, expected in TESTS.items():
        passes.clear()
        suite = unittest.defaultTestLoader.loadTestsFromName(f"PyMca5.tests.{name}")
        result = unittest.TextTestRunner().run(suite)
        if not result.wasSuccessful() or result.skipped or result.testsRun != expected:
            sys.exit(f"{name} did not pass all of its {expected} tests")
        if not passes:
            sys.exit(f"{name} never used our file")


def compare_fits(folder):
    """The fit's own test passes on wrong data too, so compare every bit that it makes."""
    from PyMca5.PyMcaPhysics.xrf import FastXRFLinearFit
    from PyMca5.tests import XrfData

    spectrum = XrfData.generateXRFData(nRows=1, nColumns=1, nTimes=1)[0].reshape(-1)
    rng = np.random.default_rng(0)
    counts = rng.poisson(spectrum * rng.uniform(0.001, 0.01, (30, 25, 1))).astype(np.float32)

    def fit(module, data):
        FastXRFLinearFit.McaStackView, settings = module, XrfData.generateXRFConfig()
        settings["fit"]["stripalgorithm"] = 1
        options = {"configuration": settings, "refit": True, "diagnostics": True, "weight": 1}
        output = FastXRFLinearFit.FastXRFLinearFit().fitMultipleSpectra(y=data, **options)
        return {key: np.array(output[key]) for key in ("parameters", "uncertainties", "model")}

    with h5py.File(Path(folder, "map.h5"), "w") as file:
        tiles = file.create_dataset("map", data=counts, chunks=(8, 8, 256), compression="gzip")
        expected = fit(theirs, counts)
        for data in counts, tiles:
            passes.clear()
            for key, found in fit(ours, data).items():
                if found.tobytes() != expected[key].tobytes():
                    sys.exit(f"The fit's {key} differ on a {type(data).__name__}")
            if len(set(passes)) != 4:
                sys.exit("The fit did not read and write, both with and without a mask")
    print("The XRF fit has equal bits with both modules")


if __name__ == "__main__":
    substitute()
    run_tests()
    with tempfile.TemporaryDirectory() as folder:
        compare_fits(folder)
