"""`quivers check`: report a program's errors, or list its sites and the data that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from quivers.cli.common import DATA, MODEL, aligned, input_of, printing
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.data import Dataset, Object
    from quivers.model.model import Model


@click.command()
@click.argument("model", type=MODEL)
@DATA
@printing()
def check(model: Path, data: Sequence[Path]) -> None:
    """Report all the errors in MODEL, and in any DATA files, or else describe the program."""
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.model.shapes import role_of, spell_axes
    from quivers.model.unconstrain import gradient_errors

    program = load(model)
    checked, table = program.surveys[program.main], read_data(data)
    assert checked is not None
    binding = program.morphism.bind(input_of(program.morphism, table), table) if data else None
    built = binding.model if binding else checked.model
    axes = binding.dataset.axes if binding else {}
    needs = checked.survey.needs.items()
    click.echo(f"program {program.declarations.arrows[program.main].signature}")
    rows = list(_objects(checked.survey.objects.values(), binding.dataset if binding else None))
    _section(["Object", "Size", "Labels" * any(row[2] for row in rows)], rows)
    _section(["Site", "Kind", "Axes", "Family", "Support"], list(_sites(built)))
    stepping = [(name, str(axis)) for name, axis in built.stepping.items()]
    _section(["Recurrence", "Steps along"], stepping)
    _section(["Data", "Axes", "Role"], [(key, spell_axes(need, axes.get(key)), role_of(need)) for key, need in needs])
    for error in gradient_errors(built):
        click.echo(f"\nWarning: {error}", err=True)


def _objects(objects: Iterable[Object], dataset: Dataset | None) -> Iterator[tuple[str, ...]]:
    """Those that the source declares, which a type such as `FinSet 3` does not."""
    from quivers.data.labels import show_some

    for each in (each for each in objects if each.span):
        if dataset:
            size, labels = dataset.sizes.get(each.name) or "unused", dataset.coordinates.get(each.name, ())
        else:
            size, labels = each.size or "sized by the data", each.labels
        yield each.name, str(size), printable(show_some(labels))


def _sites(model: Model) -> Iterator[tuple[str, ...]]:
    from quivers.model.values import spell

    for site in model.sites:
        kind = "summed out" if site.kind == "index" else site.kind
        support = f"one of {site.range}" if site.range else site.distribution.support.description
        yield site.name, kind, spell(site.value.axes), site.distribution.family.name, support
    for param in model.params:
        yield param.value.node.attr, "param", spell(param.value.axes), "", "a real number"


def _section(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        header, *lines = aligned([titles, *rows], str.ljust)
        click.echo("\n".join(["", click.style(header, bold=True), *lines]))
