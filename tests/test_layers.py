"""Imports point one way, in the order of the table in docs/architecture.md."""

import ast
import functools
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support.truth import ROOT

SOURCE = ROOT / "src"
TABLE = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("| Layer |")[2].partition("\n\n")[0]
LAYERS = [name for row in TABLE.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "quivers").rglob("*.py")
}
INNER = [module for module in MODULES if module not in ("quivers", "quivers.__main__")]


@functools.cache
def imports(module):
    """The package's modules that it imports. Those within functions, or for typing alone, count too."""
    path = MODULES[module]
    tree, package = ast.parse(path.read_text("utf-8")), ".".join(path.parent.relative_to(SOURCE).parts)
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            found |= {name if (name := f"{base}.{alias.name}") in MODULES else base for alias in node.names}
    return found & MODULES.keys()


def level(module):
    """`quivers` itself offers names from every layer, so it comes after them all."""
    return len(LAYERS) if module == "quivers" else LAYERS.index(module.split(".")[1])


def test_the_table_lists_every_layer():
    assert sorted(LAYERS) == sorted({module.split(".")[1] for module in INNER})


def test_no_layer_imports_a_later_one():
    pairs = [(module, other) for module in INNER for other in imports(module)]
    assert pairs
    assert not [(module, other) for module, other in pairs if level(other) > level(module)]


def test_no_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: imports(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()
