"""The checker in a process of its own, so that an editor never waits for torch, nor for a large program."""

from __future__ import annotations

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from quivers.errors import QuiversError, Span


class Problem(NamedTuple):
    line: int
    column: int
    width: int
    message: str


class Findings(NamedTuple):
    problems: list[Problem]
    # The axes of what each statement defines, by its line.
    axes: dict[str, str]
    # By the name of a program and then of a column: its axes and its role.
    data: dict[str, dict[str, list[str]]]


def problems_of(error: QuiversError, file: str, otherwise: Span | None = None) -> list[Problem]:
    """One within an imported file is shown at the call that led to it, or else at `otherwise`."""
    problems = []
    for part in error.parts or [error]:
        span = part.span
        while span and span.file != file:
            span = span.caller
        is_here = span is part.span and not (span and span.caller)
        message = "\n".join(filter(None, [part.message, part.hint])) if is_here else str(part)
        span = span or otherwise
        problems.append(Problem(span.line, span.column, span.width, message) if span else Problem(1, 1, 1, message))
    return problems


class Checker:
    """It checks one text at a time. The process starts with the first, and ends when its input closes."""

    def __init__(self) -> None:
        self.has_loaded = False
        self._queue = ThreadPoolExecutor(1)
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, text: str, path: Path | None) -> Future[Findings]:
        return self._queue.submit(self._check, text, path)

    def _check(self, text: str, path: Path | None) -> Findings:
        # With `-P`, no Python file in the folder that is being edited can take the place of a module.
        command = [sys.executable, "-P", "-m", "quivers.editor.analysis"]
        process = self._process or subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process = process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps([text, path and str(path)]).encode() + b"\n")
            process.stdin.flush()
            problems, axes, data = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            return Findings([Problem(1, 1, 1, "The checker stopped. Run `quivers check` to see why.")], {}, {})
        self.has_loaded = True
        return Findings([Problem(*problem) for problem in problems], axes, data)

    def stop(self) -> None:
        """The next text starts another process."""
        process, self._process, self.has_loaded = self._process, None, False
        if process:
            process.kill()
            process.wait()

    def close(self) -> None:
        self._queue.shutdown(wait=False, cancel_futures=True)
        self.stop()
