"""`quivers check`: report a program's errors, or list its sites and the data that it needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from quivers.cli.common import FILE

if TYPE_CHECKING:
    from quivers.data import Need
    from quivers.model.sites import Model


@click.command()
@click.argument("model", type=FILE)
@click.argument("data", type=FILE, required=False)
def check(model: Path, data: Path | None) -> None:
    """Report all the errors in MODEL, and in DATA if given, or else describe the program."""
    from quivers.data import read_table
    from quivers.dsl import load
    from quivers.model.density import Density
    from quivers.model.values import spell

    morphism = load(model).morphism
    binding = morphism.bind(None, read_table(data)) if data else None
    built = binding.model if binding else morphism.outline
    sizes = binding.dataset.sizes if binding else {name: each.size for name, each in morphism.survey.objects.items()}
    click.echo(f"program {morphism.extra_repr()}")
    _section("Objects", [(name, str(size or "sized by the data")) for name, size in sizes.items()])
    _section("Sites", list(_sites(built)))
    needs = morphism.survey.needs.items()
    known = {key: binding.dataset.axes[key] if binding else need.axes for key, need in needs}
    axes = {
        key: spell(known[key]) if known[key] is not None else f"at most {spell(need.expected)}" for key, need in needs
    }
    _section("Data", [(key, axes[key], _role(need)) for key, need in needs])
    for obstacle in Density(built).obstacles():
        click.echo(f"\nWarning: {obstacle}", err=True)


def _sites(model: Model) -> Iterator[tuple[str, ...]]:
    from quivers.model.values import spell

    for site in model.sites:
        support = f"one of {site.range}" if site.range else site.distribution.support.description
        yield site.name, site.kind, spell(site.value.axes), site.distribution.family.name, support
    for param in model.params:
        yield param.value.node.attr, "param", spell(param.value.axes), "", "a real number"


def _role(need: Need) -> str:
    roles = ["observed"] * need.observed + ["groups of a panel"] * need.groups
    roles += [f"index into {need.indexes}"] * bool(need.indexes)
    return ", ".join(roles + [f"from the columns {', '.join(need.columns)}"] * bool(need.columns))


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    click.echo("\n".join(["", title, *(lines or ["  none"])]))
