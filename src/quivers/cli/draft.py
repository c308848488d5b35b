"""`quivers draft` prints the program that a formula describes."""

from __future__ import annotations

from pathlib import Path

import click

from quivers.cli.common import FAMILY, FILE, plain_warnings, printing


@click.command()
@click.argument("formula")
@click.argument("data", type=FILE)
@FAMILY
def draft(formula: str, data: Path, family: str | None) -> None:
    """Print the program for FORMULA, such as 'y ~ x + (1 | group)', with priors that are scaled to the table DATA."""
    from quivers.formula import draft as draft_program

    with plain_warnings():
        source = draft_program(formula, data, "gaussian" if family is None else family)
    with printing():
        click.echo(source.encode(), nl=False)  # Programs are read as UTF-8, whatever the terminal's encoding.
