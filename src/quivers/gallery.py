"""The example programs, by name."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from quivers.errors import QuiversError, nearest

if TYPE_CHECKING:
    from quivers.dsl.loader import Functions, Program

_PACKAGE = Path(__file__).resolve().parent
# They are kept in `examples/source`, which a wheel carries as `quivers/programs`.
_FOLDER = _PACKAGE / "programs" if (_PACKAGE / "programs").is_dir() else _PACKAGE.parent.parent / "examples" / "source"


def names() -> list[str]:
    """Models of one segment, for change-point detection, start with `segments/`."""
    return sorted(file.relative_to(_FOLDER).with_suffix("").as_posix() for file in _FOLDER.rglob("*.qvr"))


def path(name: str) -> Path:
    """The program's `.qvr` file."""
    known = names()
    if name not in known:
        hint = nearest(str(name), known) or f"It has {', '.join(known)}."
        raise QuiversError(f"The gallery has no program `{name}`.", hint=hint)
    return _FOLDER / f"{name}.qvr"


def load(name: str, functions: Functions | None = None) -> Program:
    """Like `quivers.load`, for a program of the gallery."""
    from quivers import dsl

    return dsl.load(path(name), functions)
