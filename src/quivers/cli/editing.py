"""`quivers format` lays programs out, and `quivers lsp` serves an editor."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import click

from quivers.cli.common import note, printing
from quivers.errors import QuiversError
from quivers.files import replacing
from quivers.util import printable


@click.command("format")
@click.argument("paths", type=click.Path(exists=True, allow_dash=True), nargs=-1)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if a file would change.")
@click.option("--diff", is_flag=True, help="The same, and print the changes.")
def format_files(paths: Sequence[str], check: bool, diff: bool) -> None:
    """Lay out the files in PATHS, and the .qvr files in its folders. With - or no path, filter standard input."""
    if not paths and sys.stdin.isatty():
        raise click.UsageError("Name the files or folders, as in `quivers format .`, or pipe a program in.")
    has_failed = False
    for path in dict.fromkeys(_files(paths or ["-"])):
        try:
            has_failed |= _format(path, writes=not (check or diff), shows=diff) and (check or diff)
        except QuiversError as error:
            note(f"Error: {error}")
            has_failed = True
    raise click.exceptions.Exit(int(has_failed))


def _files(paths: Sequence[str]) -> Iterator[Path | None]:
    """None is standard input. Within a folder, links, hidden folders and installed packages are not the user's own."""
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            yield None if path == "-" else Path(path)
            continue
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "site-packages")
            files = (Path(folder, name) for name in sorted(names) if name.endswith(".qvr"))
            yield from (file for file in files if file.is_file() and not file.is_symlink())


def _format(path: Path | None, writes: bool, shows: bool) -> bool:
    """Whether it was out of form."""
    from quivers.syntax.format import format_source
    from quivers.syntax.sources import decoded, read_source

    name = printable(str(path or "<stdin>"))
    text = read_source(path) if path else decoded(sys.stdin.buffer.read(), name)
    formatted = format_source(text, name)
    if writes and not path:
        with printing():
            click.echo(formatted.encode(), nl=False)
    elif formatted != text:
        if writes and path:
            with replacing(path) as draft:
                draft.write_bytes(formatted.encode())
        note(f"{'Formatted' if writes else 'Would format'} {name}")
        if shows:
            changes = difflib.unified_diff(text.splitlines(), formatted.splitlines(), name, name, lineterm="")
            with printing():
                click.echo("\n".join("\t".join(map(printable, line.split("\t"))) for line in changes))
    return formatted != text


@click.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # Some editors always pass it.
def lsp() -> None:
    """Run the language server on standard input and output, for an editor."""
    if not find_spec("pygls"):
        raise QuiversError("The language server needs pygls.", hint="Install it: pip install pygls")
    from quivers.editor.server import serve

    serve()
