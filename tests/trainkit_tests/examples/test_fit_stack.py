import numpy as np
import pytest

from .. import ROOT, run_python

h5py = pytest.importorskip("h5py")
pytest.importorskip("matplotlib")
SCRIPT = ROOT / "examples/fit_stack.py"


@pytest.mark.slow
def test_its_own_stack_replaces_no_file_and_its_maps_are_the_areas_that_made_it(tmp_path):
    (tmp_path / "stack.h5").write_text("the user's")
    run_python(SCRIPT, "--memory", 8, "--out", ".", cwd=tmp_path)
    assert (tmp_path / "stack.h5").read_text() == "the user's"
    stem = tmp_path / "fit_stack-generated"
    with h5py.File(f"{stem}.h5") as made, h5py.File(f"{stem}-maps.h5") as fitted:
        areas, maps, residual = made["areas"][...], fitted["maps"][...], fitted["residual"][...]
        noise = np.sqrt(made["stack"][80].mean(1))  # Of counts, as Poisson gives it.
    np.testing.assert_allclose(residual[80], noise, rtol=0.3)
    assert np.abs(maps - areas)[areas[..., -1] > 0].mean() < 40  # Of about 500, with its noise.
    assert not maps[areas[..., -1] == 0].any()
    assert (tmp_path / f"{stem.name}-maps.png").read_bytes().startswith(b"\x89PNG")


def test_it_takes_a_users_file_with_the_spectra_first(tmp_path):
    peak = np.exp(-((np.arange(50) - 20) ** 2) / 8) / np.sqrt(8 * np.pi)
    areas = np.arange(6.0).reshape(2, 3) * 10
    with h5py.File(tmp_path / "mine.h5", "w") as file:
        file["entry/counts"] = peak[:, None, None] * areas
    options = "mine.h5 entry/counts --axis 0 --peaks 20 --width 2"
    assert "5 of 6 spectra" in run_python(SCRIPT, *options.split(), cwd=tmp_path)
    with h5py.File(tmp_path / "out/mine-maps.h5") as file:
        np.testing.assert_allclose(file["maps"], [areas, 0 * areas], atol=1e-4)
