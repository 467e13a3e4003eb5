"""Which installed libraries a file may import: those that its extra brings."""

import re
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .. import ROOT


def extra(module):
    line = re.search(rf"^{module} = \[(.*)\]$", (ROOT / "pyproject.toml").read_text("utf-8"), re.M)
    return [Requirement(text) for text in re.findall(r'"(.*?)"', line[1])]


def brought_by(requirements):
    """Return the names of the distributions that pip would install for `requirements`."""
    names, waiting = set(), list(requirements)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in names and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            names.add(name)
            for distribution in metadata.distributions(name=name):
                waiting += map(Requirement, distribution.requires or ())
    return names


def forbidden(module):
    """Return the import names of all other installed libraries."""
    allowed, names = brought_by(extra(module)), {True: set(), False: set()}
    for distribution in metadata.distributions():
        tops = {file.parts[0].split(".")[0] for file in distribution.files or ()}
        tops.update((distribution.read_text("top_level.txt") or "").split())
        names[canonicalize_name(distribution.metadata["Name"]) in allowed] |= tops
    others = names[False] - names[True] - {f"trainkit_{module}"}
    return sorted(name for name in others if name.isidentifier())
