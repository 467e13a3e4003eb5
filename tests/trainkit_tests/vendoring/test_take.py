"""`tools/take.py` prints a file that has only the names asked for."""

import ast
import functools
import importlib
import re
import signal
import subprocess
import sys

import pytest

from .. import MODULES, ROOT, load_by_path, run_python, try_python
from ..shell import Shell

tool = load_by_path(ROOT / "tools/take.py")


@functools.cache
def take(names):
    """Without the site's packages, so with the standard library alone."""
    return run_python("-I", "-S", "-X", "utf8", ROOT / "tools/take.py", *names.split())


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A folder with a copy of each public name."""
    folder = tmp_path_factory.mktemp("copies")
    for module in MODULES:
        for name in importlib.import_module(f"trainkit_{module}").__all__:
            copy = tool.take(ROOT / f"trainkit_{module}.py", [name])
            (folder / f"{module}_{name}.py").write_text(copy, "utf-8")
    return folder


def test_a_copy_of_each_public_name_imports_and_says_what_it_needs(copies):
    files = list(copies.glob("*.py"))
    assert len(files) > 40
    for file in files:
        name, text = file.stem.split("_", 1)[1], file.read_text("utf-8")
        kit = load_by_path(file)
        assert kit.__all__ == [name]
        assert callable(getattr(kit, name))
        imported = set(re.findall(r"^(?:from|import) (torch|numpy|tqdm)", text, re.M))
        (needs,) = re.findall("^# Needs (Python 3.9.*)", text, re.M)
        assert set(re.findall(r"(torch|numpy|tqdm) \d", needs)) == imported
        assert not re.search(r"^# ----.*\n(#.*\n)*\n*(# (----|====)|\Z)", text, re.M), name


def test_each_passes_ruff(copies):
    pytest.importorskip("ruff")
    for command in ["check"], ["format", "--check"]:
        run_python(
            "-m", "ruff", *command, "--no-cache", "--config", ROOT / "pyproject.toml", copies
        )


@pytest.mark.slow
def test_each_passes_mypy(copies):
    pytest.importorskip("mypy")
    run_python("-m", "mypy", "--strict", *copies.glob("*.py"), cwd=ROOT)


def test_the_readme_gives_the_size_of_each_copy_within_a_twentieth():
    readme = (ROOT / "README.md").read_text("utf-8")
    rows = re.findall(r"`(?:python tools/take.py ([\w ]+)|cp (\S+))` \| ([\d,]+) ", readme)
    assert len(rows) == 9
    for names, file, said in rows:
        text = take(names) if names else (ROOT / file).read_text("utf-8")
        assert int(said.replace(",", "")) == pytest.approx(text.count("\n"), rel=0.05)


def test_a_copy_is_the_sources_own_text_in_its_order():
    source, copy = (ROOT / "trainkit_estimator.py").read_text("utf-8"), take("Checkpoint")
    assert copy.startswith("# SPDX-License-Identifier: MIT-0\n")
    assert "\n#   python tools/take.py Checkpoint\n" in copy
    assert re.search("^__version__ = .*", source, re.M)[0] in copy
    assert "tqdm" not in copy
    lines = iter(source.splitlines())
    assert all(line in lines for line in copy[copy.index("# ====") :].splitlines() if line)


def test_the_views_and_the_shuffled_batches_come_without_each_other():
    assert "class ChunkedView" not in take("ShuffledBatches")
    assert not re.search("class (ShuffledBatches|_Runs)", take("MaskedView FullView"))


def test_each_layer_names_only_those_above_it():
    source = (ROOT / "trainkit_estimator.py").read_text("utf-8")
    _, *layers = map(ast.parse, re.split(r"^# ==== .*", source, flags=re.M))
    assert len(layers) == 4
    for position, layer in enumerate(layers):
        below = {name for later in layers[position + 1 :] for name in tool.defined(later)}
        assert below.isdisjoint(node.id for node in ast.walk(layer) if isinstance(node, ast.Name))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["checkpoint"], "'checkpoint' is no public name .*the nearest are Checkpoint"),
        (["_Loop"], "'_Loop' is no public name"),
        (["Trainer", "MetricLogger"], "take each apart: Trainer from trainkit_estimator.py; Metr"),
    ],
)
def test_a_wrong_name_prints_no_file(names, message):
    done = try_python(ROOT / "tools/take.py", *names)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(message, done.stderr)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_copy_of_checkpoint_alone_resumes_a_killed_loop(tmp_path):
    (tmp_path / "checkpoint.py").write_text(take("Checkpoint"), "utf-8")
    (tmp_path / "train.py").write_text("""
import os, random, signal, sys
sys.modules["tqdm"] = None
from checkpoint import Checkpoint
for path in "alone.pt", "killed.pt":
    checkpoint = Checkpoint(path, {"draws": (draws := [])}, seed=0, every=2)
    for step in checkpoint.steps(6):
        if (path, step, checkpoint.resumed) == ("killed.pt", 4, False):
            os.kill(os.getpid(), signal.SIGKILL)
        draws.append(random.random())
    print(draws)
""")
    killed, resumed = (
        subprocess.run([sys.executable, "-E", "train.py"], cwd=tmp_path, capture_output=True)
        for _ in range(2)
    )
    assert (killed.returncode, resumed.returncode) == (-signal.SIGKILL, 0), resumed.stderr
    assert b"step 2" in resumed.stderr
    alone, again = resumed.stdout.splitlines()
    assert (again, again.count(b"0.")) == (alone, 6)


def test_a_copy_and_the_whole_file_read_each_others_files_and_take_each_others_objects(
    copies, tmp_path
):
    def rows(kit, path, steps):
        loader = whole.TrainDataLoader([{"i": i} for i in range(9)], whole.Identity(), 2, None, 3)
        return [
            batch["i"].tolist() for batch in kit.Checkpoint(path, {}, seed=0).steps(steps, loader)
        ]

    whole = load_by_path(ROOT / "trainkit_estimator.py")
    copy = load_by_path(copies / "estimator_Checkpoint.py")
    parts = [rows(kit, tmp_path / "run.pt", n) for kit, n in ((copy, 2), (whole, 4), (copy, 7))]
    assert [batch for part in parts for batch in part] == rows(whole, None, 7)
    helper = load_by_path(copies / "estimator_is_overridden.py").is_overridden
    assert (
        helper("on_step_end", whole.Callback()),
        helper("train", whole.DummyEstimator(dict)),
    ) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "files"),
    [
        ("estimator", "Checkpoint", "test_own_loops test_plain_values test_any_program"),
        ("chunks", "ShuffledBatches", "test_shuffled_batches"),
    ],
)
def test_its_own_quick_tests_pass_on_a_copy(module, name, files, tmp_path):
    shell = Shell(tmp_path)
    (shell.clone / "taken.py").write_text(take(name), "utf-8")
    with (shell.clone / f"trainkit_{module}.py").open("a") as whole:
        whole.write(f"\nfrom taken import {name}\n")
    paths = " ".join(f"tests/trainkit_tests/{module}/{file}.py" for file in files.split())
    assert (
        int(re.search(r"(\d+) passed", shell.run(f"python -m pytest {paths}", shell.clone))[1]) > 40
    )
