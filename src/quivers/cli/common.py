"""What the commands share: their kinds of argument, and how they save, print and warn."""

from __future__ import annotations

import errno
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers import gallery
from quivers.errors import ConvergenceWarning, DataError, QuiversError, nearest, raise_all
from quivers.files import check_picture, check_writable
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.morphism import Morphism
    from quivers.results.tabular import Table

# Exit statuses. The first is for a result that is printed, but failed its checks.
UNRELIABLE, INTERRUPTED = 3, 130
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Model(click.Path):
    """A file, or else a program of the gallery."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        is_named = not Path(value).is_file() and str(value) in gallery.names()
        return gallery.path(value) if is_named else super().convert(value, param, ctx)


class _ModelOrFormula(_Model):
    """A formula stays text."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from quivers.formula.parser import is_formula

        return value if is_formula(value) else super().convert(value, param, ctx)


class _Output(click.Path):
    """Checked before the work starts, so that none is lost."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            check_writable(value)
        except QuiversError as error:
            self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


class _Picture(_Output):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        check_picture(path)
        return path


MODEL = _Model(exists=True, dir_okay=False, path_type=Path)
MODEL_OR_FORMULA = _ModelOrFormula(exists=True, dir_okay=False, path_type=Path)
FAMILY = click.option("--family", help="For a formula: its family in brms, such as poisson or 'bernoulli(probit)'.")
OUTPUT = _Output(dir_okay=False, path_type=Path)
PICTURE = _Picture(dir_okay=False, path_type=Path)
FORMAT = click.option(
    "--format", "form", type=click.Choice(["text", "markdown", "latex", "csv"]), help="How to print the table."
)
WITHOUT = click.option(
    "--without", multiple=True, metavar="COLUMN", help="Leave out the effects of this index column. May be repeated."
)
DATA = click.argument("data", type=FILE, nargs=-1)
SEED = click.option("--seed", default=0, show_default=True, type=click.IntRange(0))


def probability(default: float) -> Callable[[Any], Any]:
    between = click.FloatRange(0, 1, min_open=True, max_open=True)
    return click.option("--prob", default=default, show_default=True, type=between, help="The credible interval's.")


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    taken = [path.resolve() for path in inputs]
    for output in filter(None, outputs):
        if output.resolve() in taken:
            raise click.UsageError(f"Writing {output} would replace another of this command's files.")
        taken.append(output.resolve())


def input_of(morphism: Morphism, table: Any) -> Any:
    """A program's named inputs come from the same files as its data."""
    from quivers.data.containers import keys_of, match_keys

    names = [name for name in morphism.arrow.inputs if name]
    keys = match_keys(names, keys_of(table))
    for name in (name for name in names if name not in keys):
        hint = nearest(name, keys_of(table))
        raise DataError(f"The data have no `{name}`, which is an input of the program.", hint=hint)
    inputs = tuple(name and table[keys[name]] for name in morphism.arrow.inputs)
    return inputs[0] if len(inputs) == 1 else inputs


def check_shown(names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise QuiversError(f"The program has no `{name}` to show.", hint=nearest(name, known))


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Warnings without Python's source lines. Those about convergence are left to the command."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.showwarning = lambda message, *_, **__: warn(message)
        yield


@contextmanager
def after_saving(*files: tuple[Path | None, Callable[[Path], object]]) -> Iterator[None]:
    """Save each file that was asked for, then let the block print. No failure costs any of the other outputs."""
    errors = []
    for path, save in files:
        try:
            if path:
                save(path)
        except QuiversError as error:
            errors.append(error)
    try:
        with printing():
            yield
    finally:
        raise_all(errors)


@contextmanager
def printing() -> Iterator[None]:
    """End quietly if the reader of standard output has gone, and with an error if writing fails otherwise."""
    try:
        yield
    except OSError as error:
        sys.stdout = None  # Python would try the unwritten text again as it exits.
        if error.errno == errno.EPIPE or (os.name == "nt" and error.errno == errno.EINVAL):
            raise click.exceptions.Exit(1) from None
        raise QuiversError(f"Cannot write to standard output: {error.strerror}.") from None


def note(text: str) -> None:
    """Write to standard error. The work goes on even if nobody reads that."""
    with suppress(OSError):
        click.echo(text, err=True)


def warn(message: object) -> None:
    note(f"Warning: {message}")


def aligned(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[str]:
    """The lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in rows]


def echo_table(table: Table, form: str | None) -> None:
    """Its notes and warnings go to standard error, as does the verdict where the table has no place for it."""
    from quivers.data import write_table
    from quivers.results.tabular import NOT_CONVERGED

    for line in table.notes:
        note(printable(line))
    if table.converged is False and form not in ("markdown", "latex"):
        (note if form == "csv" else click.echo)(NOT_CONVERGED)
    if form == "csv":
        write_table(table.columns)
    else:
        click.echo({"markdown": table.to_markdown, "latex": table.to_latex}.get(form or "", table.table)())
    for warning in table.warnings:
        warn(warning)


def echo_json(value: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(_with_nulls(value), indent=indent))


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
