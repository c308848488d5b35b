"""The program as it is being written: its names, which keep clear of the table's, and its lines."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence

from quivers.data.containers import as_name
from quivers.data.labels import Label
from quivers.formula.expressions import TRANSFORMS, Frame, write
from quivers.syntax import tree as s
from quivers.syntax.quoting import spell_name, spell_text
from quivers.util import printable

WIDTH, INDENT = 120, "    "


class Source:
    def __init__(self, frame: Frame, read: Collection[str]) -> None:
        """`read` are the columns that the formula names."""
        self.frame, self._taken = frame, set(read)
        self.imports: set[str] = set()
        self.objects: list[str] = []
        self.declarations: list[str] = []
        self.body: list[str] = []
        # What the user should be told.
        self.warnings: list[str] = []
        self._derived: dict[str, str] = {}
        self._groups: dict[str, str] = {}
        self._matrices: dict[tuple[str, ...], tuple[str, str]] = {}
        self.rows = self.object("Obs")

    def name(self, wanted: str, also_not: Collection[str] = ()) -> str:
        """A plain name like the one that is wanted, which is not in use."""
        stem = "_".join(re.findall(r"[^\W_]+", wanted))[:40]
        stem = stem if stem and spell_name(stem) == stem else f"v{stem}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._taken and as_name(name) not in also_not)
        self._taken.add(name)
        return name

    def object(self, wanted: str, labels: Sequence[Label] = ()) -> str:
        """A column that is named like an object would label its elements."""
        camel = "".join(word[0].upper() + word[1:] for word in re.findall(r"[^\W_]+", wanted))
        name = self.name(camel, {*map(as_name, self.frame.keys)})
        if labels:
            spelt = [spell_text(label) if isinstance(label, str) else str(label) for label in labels]
            self.declarations.append(bracketed(f"object {name} : FinSet ", spelt))
        else:
            self.objects.append(name)
        return name

    def group(self, column: str, suffix: str = "Group") -> str:
        """The object that a column indexes."""
        if column not in self._groups:
            self._groups[column] = self.object(f"{column} {suffix}")
        return self._groups[column]

    def expression(self, node: s.Expression, within: str | None = None) -> str:
        if any(isinstance(part, s.Call) and part.name in TRANSFORMS for part in s.parts_of(node)):
            self.imports.add("transforms")
        return write(node, within)

    def column(self, node: s.Expression, wanted: str | None = None) -> str:
        """The name of a column that holds this value. Unless it is one already, it is derived."""
        if isinstance(node, s.Name):
            return node.text
        if (text := write(node)) not in self._derived:
            name = wanted or text
            while name in self._taken or name in self.frame.keys:
                name += "_"
            self._taken.add(name)
            self._derived[text] = name
            self.declarations.append(f"data {spell_name(name)} : {self.rows} = {text}")
        return self._derived[text]

    def drop_levels(self, column: str) -> None:
        """As in R, a category that never occurs is no level, so new rows cannot hold it."""
        line = f"data {spell_name(column)} : {self.rows} = droplevels({spell_name(column)})"
        if line not in self.declarations:
            self.declarations.append(line)

    def order_levels(self, column: str, texts: Sequence[str]) -> None:
        name = spell_name(column)
        self.declarations.append(f"data {name} : {self.rows} = levels({', '.join([name, *texts])})")

    def matrix(self, wanted: str, axis: str, entries: Sequence[str]) -> tuple[str, str]:
        """The names of a design matrix and of its columns' axis."""
        if (key := tuple(entries)) not in self._matrices:
            name, axis = self._matrices[key] = self.name(wanted), self.object(axis)
            self.declarations.append(bracketed(f"data {name} : {self.rows} * {axis} = ", entries))
        return self._matrices[key]

    def section(self, comment: str) -> None:
        self.body += [*[""] * bool(self.body), *commented(comment, WIDTH - len(INDENT))]

    def add(self, statement: str) -> None:
        self.body += statement.split("\n")

    def text(self, comments: Iterable[str]) -> str:
        header = [line for comment in comments for line in commented(comment, WIDTH)]
        header += [f"import {', '.join(sorted(self.imports))}"] * bool(self.imports)
        declarations = [f"object {', '.join(self.objects)} : FinSet", *self.declarations]
        body = [f"program {self.name('model')}", *(line and INDENT + line for line in self.body)]
        return "\n\n".join("\n".join(lines) for lines in (header, declarations, body)) + "\n"


def commented(text: str, width: int) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), width - 2, break_on_hyphens=False)]


def filled(items: Iterable[str], width: int) -> list[str]:
    """As many on each line as it has room for."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < width:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines


def bracketed(before: str, items: Sequence[str]) -> str:
    if len(line := f"{before}[{', '.join(items)}]") <= WIDTH - len(INDENT):
        return line
    lines = filled((f"{item}," for item in items), WIDTH - 2 * len(INDENT))
    return "\n".join([f"{before}[", *(INDENT + line for line in lines), "]"])
