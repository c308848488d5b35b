"""Writing a file, or a figure, so that it is either the old one or the whole new one."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from quivers.errors import QuiversError

T = TypeVar("T")

_RETRIES, _SECONDS_BETWEEN = 1000, 0.01


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield an empty file to write to. It replaces `path` only if the block succeeds.

    A symbolic link is followed, and the permissions of an existing file are kept.
    """
    with _draft_for(path) as (draft, target):
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        try:
            retry_while_in_use(lambda: draft.replace(target))
        except PermissionError:
            kept = draft.rename(target.with_stem(f"{target.stem}-{os.urandom(4).hex()}"))
            message = f"Cannot replace {path}: another program has it open, or it is protected."
            raise QuiversError(message, hint=f"The new file is kept as {kept}.") from None


def check_writable(path: str | PathLike[str]) -> None:
    """Fail as `replacing` would. Only trying can tell: on Windows, `os.access` calls every folder writable."""
    with _draft_for(path):
        pass


def retry_while_in_use(action: Callable[[], T]) -> T:
    """Windows, and a share that it serves, refuses to replace a file that is open, or to open one being replaced."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            return action()
        time.sleep(_SECONDS_BETWEEN)
    return action()


@contextmanager
def _draft_for(path: str | PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """A new file beside the one that `path` leads to, and that one."""
    try:
        target = Path(os.path.realpath(path))
        if os.path.lexists(target) and not target.is_file():
            raise QuiversError(f"Cannot write {path}: it is not an ordinary file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise QuiversError(f"Cannot write {path}: it is read-only.")
        # Not by `tempfile`, which on Windows tries two billion names in a folder that it may not write to.
        draft = target.with_name(f".quivers-{os.urandom(8).hex()}")
        # It is private until it has the old file's permissions. A new file takes the usual ones.
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        try:
            yield draft, target
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise QuiversError(f"Cannot write {path}: {error.strerror or error}.") from None


# In a notebook, and in a file, which may go to print.
_DPI, _PRINT_DPI = 120, 300


def check_picture(path: str | os.PathLike[str] | None) -> str:
    """Fail as `render` would for want of Matplotlib, or for the suffix. It gives the kind of picture."""
    try:
        import matplotlib  # noqa: F401
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise QuiversError("Plots need Matplotlib.", hint="Install it: pip install matplotlib") from None
    kind = Path(path or "").suffix[1:].lower() or "png"
    # PGF would pass the user's labels to TeX.
    if kind not in FigureCanvasBase.get_supported_filetypes() or kind == "pgf":
        raise QuiversError(f"Cannot write {path}: `.{kind}` is not a kind of picture.", hint="Use .png, .pdf or .svg.")
    return kind


def render(draw: Callable[[], Any], path: str | os.PathLike[str] | None) -> Any:
    """The figure that `draw` returns, saved to `path` if one is given."""
    kind = check_picture(path)
    import matplotlib

    # Dollar signs in the user's labels are not mathematics. Journals refuse fonts of type 3.
    settings: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.size": 9,
        "pdf.fonttype": 42,
        "ps.fonttype": 42,
    }
    with matplotlib.rc_context(settings):
        figure = draw()
        if path is not None:
            with replacing(path) as draft:
                figure.savefig(draft, format=kind, dpi=_PRINT_DPI)
    figure._repr_png_ = partial(_png, figure)  # A notebook shows figures by itself only once pyplot is in use.
    return figure


def _png(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DPI)
    return buffer.getvalue()
