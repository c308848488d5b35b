"""Reading a `.qvr` file, and finding those that it imports."""

from __future__ import annotations

import os
from pathlib import Path

from quivers.errors import CheckError, ParseError, nearest
from quivers.syntax import tree as s
from quivers.syntax.parser import MAX_SOURCE_LENGTH

LIBRARY = Path(__file__).resolve().parent.parent / "library"


def read_source(path: str | os.PathLike[str]) -> str:
    """With its own line endings."""
    try:
        return decoded(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ParseError(f"Cannot read {path}: {error.strerror}.") from None


def decoded(content: bytes, file: str) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise ParseError(f"{file} is not UTF-8 text.", hint="Save it as UTF-8.") from None


def library_names() -> list[str]:
    return sorted(file.stem for file in LIBRARY.glob("*.qvr"))


def locate(source: s.Name | s.Text, folder: Path) -> Path:
    if isinstance(source, s.Name):
        if source.text not in (names := library_names()):
            hint = f'It has {", ".join(names)}. For a file of your own, write `import "{source.text}.qvr"`.'
            raise CheckError(f"The library has no `{source.text}`.", source.span, nearest(source.text, names) or hint)
        return LIBRARY / f"{source.text}.qvr"
    # Errors quote a file's lines, so a link must not lead to another kind of file either.
    if source.value.endswith(".qvr") and source.value.isprintable():
        path = Path(os.path.realpath(folder / source.value))
        if path.suffix == ".qvr":
            return path
    advice = f"For the library's, write `import {source.value}`." if source.value in library_names() else None
    raise CheckError("An import reads only `.qvr` files.", source.span, advice)


def read_import(path: Path, source: s.Name | s.Text) -> str:
    try:
        if path.exists() and not path.is_file():
            raise ParseError(f"{path} is not a plain file.", source.span)
        with path.open(encoding="utf-8") as file:
            return file.read(MAX_SOURCE_LENGTH + 1)  # Enough for the parser to refuse it.
    except OSError as error:
        raise ParseError(f"Cannot read {path}: {error.strerror}.", source.span) from None
    except UnicodeDecodeError:
        raise ParseError(f"{path} is not UTF-8 text.", source.span, "Save it as UTF-8.") from None
