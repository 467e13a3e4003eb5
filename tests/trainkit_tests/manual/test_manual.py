"""The examples in the manual and in the modules' docstrings run, and print what they say."""

import doctest
import importlib
import re

import pytest

from .. import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = sorted(path.stem for path in ROOT.glob("trainkit_*.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_code_runs_as_one_script(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    (tmp_path / "page.py").write_text(code, "utf-8")
    printed = run_python("page.py", cwd=tmp_path).splitlines()
    promised = re.findall(r"^ *print\(.*\)  # (.*)", code, re.M)
    assert promised, "a page shows at least one result, as print(...)  # result"
    assert [line for line in printed if line in promised] == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_docstring_runs(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted > failed == 0


@pytest.mark.parametrize("name", MODULES)
def test_each_public_name_is_on_its_page(name):
    page = (ROOT / "docs" / f"{name.removeprefix('trainkit_')}.md").read_text("utf-8")
    assert [public for public in importlib.import_module(name).__all__ if public not in page] == []
