"""Programs are written against `public_names.txt`. A break needs a step in the changelog."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

from .. import MODULES

PINNED = Path(__file__).with_name("public_names.txt")
HIDDEN = "__init__", "__new__", "__getnewargs__", "__getstate__", "__setstate__", "__repr__"


class Named(str):
    __repr__ = str.__str__


def signature(function):
    """Return the parameters with their defaults, and without annotations or `self`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if isinstance(default, type) and default is not parameter.empty:
            default = Named("tqdm" if "tqdm" in default.__name__ else default.__name__)
        if parameter.name != "self":
            parameters.append(parameter.replace(default=default, annotation=parameter.empty))
    return str(inspect.Signature(parameters))


def members(cls, definitions):
    """Yield each public member that the file gives `cls`, itself or through a private base."""
    node = definitions[cls.__name__]
    for base in cls.__bases__:
        if base.__name__.startswith("_") and base.__name__ in definitions:
            yield from members(base, definitions)
    for part in ast.walk(node):
        is_set = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
        if is_set and ast.unparse(part.value) == "self":
            yield part.attr
    for part in node.body:
        if isinstance(part, ast.FunctionDef):
            yield part.name
        elif isinstance(part, (ast.Assign, ast.AnnAssign)):
            yield ast.unparse(part.target if isinstance(part, ast.AnnAssign) else part.targets[0])


def describe(module):
    kit = importlib.import_module(f"trainkit_{module}")
    nodes = ast.walk(ast.parse(Path(kit.__file__).read_text("utf-8")))
    definitions = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    for name in kit.__all__:
        value, title = getattr(kit, name), f"{module}.{name}"
        if not isinstance(value, type):
            yield title + signature(value)
            continue
        builder = value if issubclass(value, tuple) else value.__init__
        base = value.__base__.__name__
        yield (
            title
            + (signature(builder) if builder is value or inspect.isfunction(builder) else "")
            + (f" extends {base}" if base in kit.__all__ else "")
        )
        for member in sorted(set(members(value, definitions)) - set(HIDDEN)):
            if not member.startswith("_") or member.endswith("__"):
                found = getattr(value, member, None)
                call = signature(found) if inspect.isfunction(found) else ""
                is_abstract = getattr(found, "__isabstractmethod__", False)
                yield f"{title}.{member}{call}" + " is abstract" * is_abstract


@pytest.mark.parametrize("module", MODULES)
def test_the_public_names_and_signatures_are_those_pinned(module):
    pinned = [line for line in PINNED.read_text().splitlines() if line.startswith(f"{module}.")]
    assert list(describe(module)) == pinned
