"""The `%%qvr` cell of IPython and Jupyter."""

from __future__ import annotations

from IPython.core import magic, magic_arguments
from IPython.core.error import UsageError

from quivers.dsl import loads
from quivers.errors import QuiversError
from quivers.syntax import tree as s
from quivers.syntax.parser import parse


@magic.magics_class
class Cells(magic.Magics):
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
            program = loads(source, {each: variables[each] for each in arguments.function})
        except QuiversError as error:
            raise _without_traceback(error) from None
        name = arguments.name or _name_of(parse(source, program.file))
        if not name.isidentifier():
            raise UsageError("Name a Python variable for the program, as in `%%qvr model`.")
        variables[name] = program


def _name_of(tree: s.File) -> str:
    """The first export, or else the last program."""
    exports = [each.names[0] for each in tree.declarations if isinstance(each, s.Export)]
    programs = [each.name for each in tree.declarations if isinstance(each, s.ProgramDefinition | s.Define)]
    return next((name.text for name in exports + programs[::-1]), "")


def _without_traceback(error: QuiversError) -> QuiversError:
    """The fault is in the cell, so IPython need show none of the checker's frames."""
    error._render_traceback_ = lambda: [f"{type(error).__name__}: {error}"]  # type: ignore[attr-defined]
    return error
