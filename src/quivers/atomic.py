"""Writing a file so that it is either the old one or the whole new one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from quivers.errors import QuiversError


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a path with the same suffix to write to. It replaces `path` only if the block succeeds.

    A symbolic link is followed, and the permissions of an existing file are kept.
    """
    try:
        target = Path(os.path.realpath(path))
        if os.path.lexists(target) and not target.is_file():
            raise QuiversError(f"Cannot write {path}: it is not an ordinary file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise QuiversError(f"Cannot write {path}: it is read-only.")
        # A private folder hides the draft until it has its permissions, and lets a new file take the usual ones.
        with tempfile.TemporaryDirectory(prefix=".quivers-", dir=target.parent) as folder:
            draft = Path(folder, f"draft{Path(path).suffix}")
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    except OSError as error:
        raise QuiversError(f"Cannot write {path}: {error.strerror or error}.") from None
