"""Print one standalone file that has the public names given, and the code that they use.

    python tools/take.py Checkpoint > ../my-project/checkpoint.py

The copy is the source's own text, in its order, so `git merge-file` can update it.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RULER = re.compile(r"^# (====|----) .*\n(?:#.*\n)*", re.M)  # A layer's or a section's opening.
IMPORTS = ast.Import, ast.ImportFrom
WIDTH = 100


def defined(node: ast.AST) -> set[str]:
    """Return the names that a statement at the top of a file binds."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.split(".")[0]}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in defined(child)}


def needed(body: list[ast.stmt], names: list[str]) -> set[str]:
    """Return `names`, and all that their definitions name in turn."""
    binds = [(defined(statement), statement) for statement in body]
    found = {"annotations", "__version__", "__all__", *names}
    while reached := [pair for pair in binds if pair[0] & found]:
        for pair in reached:
            binds.remove(pair)
            found |= {node.id for node in ast.walk(pair[1]) if isinstance(node, ast.Name)}
    return found


def listing(opening: str, items: list[str], brackets: str) -> str:
    """Return a list with an item on each line, so that a change to it merges well."""
    return opening + brackets[0] + "".join(f"\n    {item}," for item in items) + f"\n{brackets[1]}"


def import_text(statement: ast.Import | ast.ImportFrom, found: set[str]) -> str:
    statement.names = [alias for alias in statement.names if defined(alias) & found]
    line = ast.unparse(statement)
    if len(line) <= WIDTH:
        return line
    opening, aliases = line.split(" import ")
    return listing(f"{opening} import ", aliases.split(", "), "()")


def header(path: Path, lines: list[str], names: list[str], code: str) -> str:
    """Return the source's first lines, with the command, and only the libraries that are used."""
    licence, _, needs = lines[:3]
    listed, end, remark = needs.removeprefix("# Needs ").partition("+.")
    python, *libraries = re.split(", | and ", listed + "+")
    used = [
        each for each in libraries if re.search(rf"^(from|import) {each.split()[0]}", code, re.M)
    ]
    listed = " and ".join(filter(None, [", ".join([python, *used][:-1]), [python, *used][-1]]))
    command = "#   python tools/take.py"
    for name in names:
        is_full = len(command.splitlines()[-1]) + len(name) > WIDTH - 3
        command += f" \\\n#     {name}" if is_full else f" {name}"
    title = f"# Part of trainkit's {path.name}. Rename it, change it. It was made by"
    return f"{licence}{title}\n{command}\n# Needs {listed[:-1]}{end}{remark}"


def take(path: Path, names: list[str]) -> str:
    source = path.read_text("utf-8")
    lines = source.splitlines(keepends=True)
    docstring, *body = ast.parse(source).body
    found = needed(body, names)
    code = ""
    rulers: list[str] = []  # They wait until something under them is kept.
    blank_lines = 0  # That are due before the next thing kept.
    for before, statement in zip([docstring, *body], body):
        text = "".join(lines[before.end_lineno : statement.end_lineno])
        for ruler in RULER.finditer(text):
            layer = [old for old in rulers if old[2] == "=" and ruler[1] == "----"]
            rulers = [*layer, ruler[0]]
        text = RULER.sub("", text)
        blank_lines = max(blank_lines, text.startswith("\n"))
        if not defined(statement) & found:
            continue
        if isinstance(statement, IMPORTS):
            text = import_text(statement, found)
        elif defined(statement) == {"__all__"}:
            text = listing("__all__ = ", [f'"{name}"' for name in sorted(names)], "[]")
        for ruler_text in rulers:
            code = f"{code.rstrip()}\n\n\n{ruler_text}"
        rulers = []
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            code = f"{code.rstrip()}\n\n\n{text.strip()}\n\n"
        else:
            code += "\n" * blank_lines + text.strip() + "\n"
        blank_lines = 0
    return header(path, lines, names, code) + re.sub(r"\n{4,}", "\n\n\n", code).rstrip() + "\n"


def main() -> None:
    homes: dict[str, Path] = {}  # The file of each public name.
    for path in sorted(ROOT.glob("trainkit_*.py")):
        public = re.findall(r"^__all__ = (\[.*?\])", path.read_text("utf-8"), re.M | re.S)[0]
        homes |= dict.fromkeys(ast.literal_eval(public), path)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", metavar="name", help=f"of one file: {', '.join(homes)}")
    given = list(dict.fromkeys(parser.parse_args().names))
    for name in given:
        if name not in homes:
            nearest = ", ".join(difflib.get_close_matches(name, homes, cutoff=0))
            parser.error(f"{name!r} is no public name of trainkit: the nearest are {nearest}")
    files = {homes[name]: [n for n in given if homes[n] == homes[name]] for name in given}
    if len(files) > 1:
        each = "; ".join(f"{' '.join(names)} from {path.name}" for path, names in files.items())
        parser.error(f"the names are from several files, so take each apart: {each}")
    sys.stdout.buffer.write(take(*files.popitem()).encode())


if __name__ == "__main__":
    main()
