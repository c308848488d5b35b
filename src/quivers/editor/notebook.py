"""The `%%qvr` cell of IPython and Jupyter."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from IPython.core import magic, magic_arguments
from IPython.core.error import UsageError
from IPython.display import display

from quivers.editor.checker import Checker, Findings
from quivers.errors import QuiversError, Span
from quivers.syntax import tree as s
from quivers.syntax.parser import Source, parse

_FILE = "<source>"


@magic.magics_class
class Cells(magic.Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._checker = Checker()
        self._latest: Future[Findings] | None = None

    @magic.no_var_expand
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("name", nargs="?", help="The variable to set. By default it is named after the program.")
    @magic_arguments.argument(
        "-f", "--function", action="append", default=[], help="A Python function that it may call."
    )
    @magic.cell_magic
    def qvr(self, line: str, cell: str) -> None:
        """Read the cell as a Quivers program, and keep it in a variable."""
        arguments, variables = magic_arguments.parse_argstring(self.qvr, line), self.shell.user_ns
        for missing in (name for name in arguments.function if name not in variables):
            raise UsageError(f"The notebook has no function `{missing}`.")
        source = "\n" + cell  # Errors then count the cell's lines, of which `%%qvr` is the first.
        try:
            tree = parse(source, _FILE)
            name = arguments.name or _name_of(tree)
            if not name.isidentifier():
                raise UsageError("Name a Python variable for the program, as in `%%qvr model`.")
            if "torch" in sys.modules or arguments.function:
                variables[name] = _load(source, {each: variables[each] for each in arguments.function})
            else:
                variables[name] = Unchecked(source)
                self._check_meanwhile(source)
        except QuiversError as error:
            raise _without_traceback(error) from None

    def _check_meanwhile(self, source: str) -> None:
        """Errors appear under the cell once they are found."""
        output = display({"text/plain": ""}, raw=True, display_id=True)

        def show(done: Future[Findings]) -> None:
            if done is self._latest:
                self._checker.stop()
            lines = Source(source, _FILE)
            errors = [_with_place(lines.span(*place), message) for *place, message in done.result().problems]
            if errors:
                output.update({"text/plain": "\n\n".join(errors)}, raw=True)

        self._latest = self._checker.submit(source, None)
        self._latest.add_done_callback(show)


def _with_place(span: Span, text: str) -> str:
    message, _, hint = text.partition("\n")
    return f"Error: {QuiversError(message, span, hint)}"


def _name_of(tree: s.File) -> str:
    """The first export, or else the last program."""
    exports = [each.names[0] for each in tree.declarations if isinstance(each, s.Export)]
    programs = [each.name for each in tree.declarations if isinstance(each, s.ProgramDefinition | s.Define)]
    return next((name.text for name in exports + programs[::-1]), "")


def _load(source: str, functions: dict[str, Any]) -> Any:
    from quivers.dsl import loads

    return loads(source, functions)


def _without_traceback(error: QuiversError) -> QuiversError:
    """The fault is in the cell, so IPython need show none of the checker's frames."""
    error._render_traceback_ = lambda: [f"{type(error).__name__}: {error}"]  # type: ignore[attr-defined]
    return error


class Unchecked:
    """Stands for a `Program`, even to `isinstance`, and loads it at its first use."""

    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def _program(self) -> Any:
        try:
            return _load(self.source, {})
        except QuiversError as error:
            raise _without_traceback(error) from None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._program)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def __getitem__(self, name: str) -> Any:
        return self._program[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._program)

    def __repr__(self) -> str:
        return repr(self._program)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._program.__reduce_ex__(protocol)
