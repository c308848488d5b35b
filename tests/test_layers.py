"""Imports point one way."""

import re

from truth import ROOT

LAYERS = [
    "errors",
    "text",
    "atomic",
    "ir",
    "distributions",
    "data",
    "backends",
    "model",
    "morphism",
    "dsl",
    "gallery",
    "inference",
    "changepoint",
    "cli",
]


def test_no_package_imports_one_above_it():
    source = ROOT / "src" / "quivers"
    upward = [
        (str(path.relative_to(source)), imported)
        for level, layer in enumerate(LAYERS)
        for path in (source / layer).rglob("*.py")
        for imported in re.findall(
            r"^\s*(?:from quivers import |from quivers\.|import quivers\.)(\w+)", path.read_text("utf-8"), re.M
        )
        if LAYERS.index(imported) > level
    ]
    assert not upward
