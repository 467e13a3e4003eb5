"""What each file must survive, wherever it is copied."""

import json
import logging
import re
import shutil
import sys
import types

import pytest

from .. import MODULES, ROOT, load_by_path, run_python
from . import libraries, uses

each_module = pytest.mark.parametrize("module", MODULES)


def source_of(module):
    return ROOT / f"trainkit_{module}.py"


def use_a_copy(module, name, folder, before=""):
    """Use the file as the module `name`, in an interpreter that sees no other copy."""
    path = folder.joinpath(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source_of(module), path)
    shutil.copy(uses.__file__, folder)
    script = f"""
import json, sys
sys.path.insert(0, "")
{before}
import uses, {name} as kit
print(json.dumps(uses.{module}(kit)))
"""
    strict = "-I", "-B", "-W", "error", "-W", "ignore:TypedStorage is deprecated"
    printed = run_python(*strict, "-c", script, cwd=folder)
    path.unlink()
    return json.loads(printed.splitlines()[-1])


@each_module
def test_it_opens_with_its_licence_its_needs_and_the_packages_version(module):
    source, project = source_of(module).read_text("utf-8"), (ROOT / "pyproject.toml").read_text()
    licence, _, needs = source.splitlines()[:3]
    assert licence == "# SPDX-License-Identifier: MIT-0"
    assert all(requirement.name in needs for requirement in libraries.extra(module))
    assert "\n__version__ = " + re.search(r'^version = (".*"\n)', project, re.M)[1] in source
    assert not re.search(r"^\s*(from|import) trainkit", source, re.M)


@each_module
def test_what_it_saved_opens_after_it_is_renamed_and_moved_into_a_package(module, tmp_path):
    results = [use_a_copy(module, name, tmp_path) for name in ("first", "app.tools.second")]
    assert results == uses.RESULTS[module]


@each_module
def test_it_runs_with_only_its_own_dependencies(module, tmp_path):
    forbidden = libraries.forbidden(module)
    assert "pytest" in forbidden
    before = f"sys.modules.update(dict.fromkeys({forbidden}))"
    assert use_a_copy(module, "app.kit", tmp_path, before) == uses.RESULTS[module][0]


@each_module
def test_it_works_and_takes_its_new_name_when_loaded_by_path(module, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    kit = load_by_path(source_of(module), "app.kit")
    assert [getattr(uses, module)(kit) for _ in range(2)] == uses.RESULTS[module]
    assert {getattr(kit, name).__module__ for name in kit.__all__} == {"app.kit"}
    assert {record.name for record in caplog.records} <= {"app.kit"}
    assert "app.kit" not in sys.modules
    assert not logging.getLogger("app.kit").handlers


@each_module
def test_two_copies_take_turns_and_define_no_exception(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kits = [load_by_path(source_of(module), name) for name in ("one", "two")]
    assert [getattr(uses, module)(kit) for kit in kits] == uses.RESULTS[module]
    classes = [value for value in vars(kits[0]).values() if isinstance(value, type)]
    assert [cls for cls in classes if issubclass(cls, BaseException)] == []


def test_bars_of_two_copies_of_progress_get_their_own_rows():
    one, two = (load_by_path(source_of("progress"), name).PauseAwareTqdm for name in ("one", "two"))
    with one(total=1) as outer, two(total=1) as inner, outer.paused():
        assert (abs(outer.pos), abs(inner.pos), inner.paused_seconds) == (0, 1, 0)


def test_a_logger_takes_a_meter_from_another_copy_of_metrics():
    one, two = (load_by_path(source_of("metrics"), name) for name in ("one", "two"))
    logger = one.MetricLogger().add_meter("loss", two.SmoothedValue(2, "{avg}"))
    for loss in 1.0, 2.0, 4.0:
        logger.update(loss=loss)
    assert str(logger) == "loss: 3.0"


def test_views_from_two_copies_of_chunks_are_zipped_and_checked():
    one, two = (load_by_path(source_of("chunks"), name) for name in ("one", "two"))
    data = one.np.zeros((4, 2))
    with pytest.raises(ValueError, match=r"have \[2, 4\] rows"):
        next(one.izipChunkItems(one.FullView(data, nMca=2).items(), two.FullView(data).items()))


def test_parts_from_two_copies_of_estimator_train_as_those_of_one(tmp_path, monkeypatch):
    one, two = (load_by_path(source_of("estimator"), name) for name in ("one", "two"))
    parts = {name: getattr(two, name) for name in ("Trainer", "SampleWindows", "PTSPredictor")}
    mixed = types.SimpleNamespace(**vars(one) | parts)
    monkeypatch.chdir(tmp_path)
    assert [uses.estimator(mixed) for _ in range(2)] == uses.RESULTS["estimator"]


@each_module
def test_importing_it_has_no_side_effects(module, tmp_path):
    needs = [requirement.name for requirement in libraries.extra(module)]
    script = f"""
import logging, os, pickle, random, signal, sys, threading, warnings, {", ".join(needs)}
sys.stderr = sys.stdout

def state():
    yield threading.enumerate(), logging.root.handlers[:], warnings.filters[:], sys.path[:]
    yield dict(os.environ), os.listdir(), signal.getsignal(signal.SIGINT), random.getstate()
    yield [name for name in {libraries.forbidden(module)} if name in sys.modules]
    if "numpy" in {needs}:
        yield pickle.dumps(numpy.random.get_state()), numpy.geterr()
    if "torch" in {needs}:
        yield torch.get_rng_state().tolist(), torch.cuda.is_initialized(), torch.get_num_threads()

before = list(state())
import trainkit_{module}
print([old for old, new in zip(before, state()) if old != new])
"""
    assert run_python("-c", script, cwd=tmp_path) == "[]\n"
