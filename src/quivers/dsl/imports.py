"""`import`: checking the files, within limits, and bringing their names into the importing file."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quivers.dsl.declare import Declarations
from quivers.errors import CheckError, QuiversError, Span
from quivers.syntax import tree as s
from quivers.syntax.sources import LIBRARY, locate, read_import

MAX_IMPORT_DEPTH = 16
MAX_IMPORTED_FILES = 100
MAX_IMPORTED_LENGTH = 1_000_000

# Gives the checked file that an `import` names.
Resolve = Callable[[s.Name | s.Text], Declarations]


def spelling(source: s.Name | s.Text) -> str:
    return source.text if isinstance(source, s.Name) else f'"{source.value}"'


class Importer:
    """Reads all that one file imports, directly or not, each once.

    `check` is given a file's text, its name in errors, whether it is of the library, and how to resolve its imports.
    """

    def __init__(self, check: Callable[[str, str, bool, Resolve], Declarations]) -> None:
        self._check = check
        self._checked: dict[Path, Declarations] = {}
        self._count = self._length = 0

    def resolver(self, chain: tuple[Path, ...]) -> Resolve:
        """`chain` holds the files being read, innermost last. Without any, paths start from the working folder."""
        return lambda source: self._import(source, chain)

    def _import(self, source: s.Name | s.Text, chain: tuple[Path, ...]) -> Declarations:
        path = locate(source, chain[-1].parent if chain else Path())
        if path in self._checked:
            return self._checked[path]
        if path in chain:
            circle = " → ".join(each.name for each in (*chain[chain.index(path) :], path))
            hint = "Move what they share into a file of its own."
            raise CheckError(f"These files import each other in a cycle: {circle}.", source.span, hint)
        if len(chain) > MAX_IMPORT_DEPTH:
            raise CheckError(f"Imports are nested more than {MAX_IMPORT_DEPTH} deep.", source.span)
        text = read_import(path, source)
        self._count, self._length = self._count + 1, self._length + len(text)
        if self._count > MAX_IMPORTED_FILES or self._length > MAX_IMPORTED_LENGTH:
            limits = f"{MAX_IMPORTED_FILES} files or {MAX_IMPORTED_LENGTH:,} characters"
            raise CheckError(f"The imports come to more than {limits}.", source.span)
        is_library = path.parent == LIBRARY
        shown = f"quivers/library/{path.name}" if is_library else _shown(source)
        try:
            self._checked[path] = self._check(text, shown, is_library, self.resolver((*chain, path)))
        except QuiversError as error:
            hint = "\n".join(filter(None, [error.hint, f"Imported from\n{source.span}"]))
            raise type(error)(error.message, error.span, hint) from None
        return self._checked[path]


def _shown(source: s.Name | s.Text) -> str:
    """The path from where the importing file's own was given."""
    assert isinstance(source, s.Text)
    return os.path.normpath(Path(source.span.file).parent / source.value)


def add_import(file: Declarations, source: s.Name | s.Text, imported: Declarations) -> None:
    """All its names come in, with those that it imported, except functions and programs that start with `_`."""
    for is_called in (False, True):
        for own, theirs in zip(_tables(file, is_called), _tables(imported, is_called), strict=True):
            for name, meaning in theirs.items():
                if own.get(name) is not meaning and not (is_called and name.startswith("_")):
                    refuse_clash(file, name, is_called, source.span, imported.path)
                    own[name] = meaning
    file.imports[spelling(source)] = imported


def refuse_clash(file: Declarations, name: str, is_called: bool, span: Span, definer: str = "This file") -> None:
    """Refuse a second meaning for an imported name."""
    for imported in file.imports.values():
        pairs = zip(_tables(file, is_called), _tables(imported, is_called), strict=True)
        if any(name in own and own[name] is theirs.get(name) for own, theirs in pairs):
            raise CheckError(f"{definer} defines `{name}`, and so does {imported.path}.", span, "Rename one of them.")


def _tables(file: Declarations, is_called: bool) -> list[dict[str, Any]]:
    """Names that stand before `(` never clash with the others."""
    if is_called:
        return [file.arrows, file.generic_programs, file.inline_functions, file.families]
    return [file.objects, file.aliases, file.data]
