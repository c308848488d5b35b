"""The lines of a stream as records: numbers, JSON, name=value pairs, or rows below a header."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_READ_BYTES, _LONGEST_LINE = 2**16, 2**20
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
_DELIMITERS = "\t;,|"
# A number with a decimal comma, and one whose thousands are set apart in a way that has one reading.
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+")
_THOUSANDS = re.compile(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")
_PAIR = re.compile(r"""([\w.-]+)=("(?:[^"\\]|\\.)*"|[^\s"]*)(?:\s+|$)""")
# Between spaces, a field may be quoted, or be a date with its time.
_WORD = re.compile(r'"[^"]*"|\S*\d\s+\d\d?:\d\d\S*|\S+')


def batches(stream: Any) -> Iterator[list[str]]:
    """The whole lines that have arrived, without waiting for more."""
    rest, decoder = "", io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), translate=True)
    while chunk := stream.read1(_READ_BYTES):
        *lines, rest = (rest + decoder.decode(chunk)).split("\n")
        if len(rest) > _LONGEST_LINE:
            rest = "\ufffd" + rest[:80]  # Bounded, and sure to count as malformed.
        if lines:
            yield [line.removeprefix("\ufeff") for line in lines]
    if rest := (rest + decoder.decode(b"", final=True)).removeprefix("\ufeff").strip():
        yield [rest]


class LineReader:
    """The fields named in `texts` stay as written, since a commit may look like a number.

    A header must have those and the `others`. One that comes from an earlier process has had rows below it.
    """

    def __init__(self, header: list[str] | None, texts: Sequence[str], others: Sequence[str]) -> None:
        self.header, self._has_rows, self._texts, self._wanted = header, bool(header), texts, [*texts, *others]
        self._folded = {name.casefold() for name in texts}

    def records(self, lines: Iterable[tuple[int, str]], faults: list[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
        """Each line's number and record, which is None if it is missing. A header or a comment is no record."""
        for number, line in lines:
            try:
                for record in self._read(line.strip("\r ") if "\t" in line.strip() else line.strip()):
                    yield number, record
            except (ValueError, RecursionError, csv.Error):
                is_row = self.header and not line.lstrip().startswith("{")
                expected = f"a row of {len(self.header or ())} fields" if is_row else "a number, JSON or below a header"
                faults.append((number, f"counts as missing. {line.strip()[:60]!r} is not {expected}."))
                yield number, None

    def _read(self, line: str) -> list[Any]:
        if line.startswith(("[", "{")):
            return [json.loads(line)]
        if line and not isinstance(value := _cell(line), str):
            return [value]
        if line.startswith(("# ", "sep=")) or (self.header and not line.strip("" if self._has_rows else ' ",;|')):
            return []
        if not self._has_rows and _PAIR.match(line) and not _PAIR.sub("", line):
            pairs = ((name, _without_quotes(field)) for name, field in _PAIR.findall(line))
            return [{name: field if name.casefold() in self._folded else _cell(field) for name, field in pairs}]
        from quivers.changepoint.roles import cells_of, column_named, is_stamp, parts_of

        fields, delimiter = self._split(line)
        cells = [_cell(each, delimiter) for each in fields]
        if self._is_header(fields, cells):
            names = [name or str(at + 1) for at, name in enumerate(fields)]
            self.header, self._has_rows = names[: len(names) - (not fields[-1])], False
            return []
        if not self.header:
            if len(cells) > 1 and (self._wanted or is_stamp("1", cells_of(cells[:1]))):
                return [self._named([str(at + 1) for at in range(len(cells))], fields, cells)]
            # Between commas or single spaces, 1,234 and 1 234 could each be one number.
            if len(cells) > 1 and not any(isinstance(x, str) for x in cells) and not _may_be_one_number(line):
                return [cells]
            raise ValueError(line)
        width = len(self.header) if not any(fields[len(self.header) :]) else None
        record = self._named(self.header, fields[:width], cells[:width])
        if not self._has_rows:
            for name in self._wanted:
                column_named(parts_of(name, record)[0], record, "The header")
        self._has_rows = True
        return [record]

    def _named(self, names: list[str], fields: list[str], cells: list[Any]) -> dict[str, Any]:
        parts = zip(names, fields, cells, strict=True)
        return {name: field if name.casefold() in self._folded else cell for name, field, cell in parts}

    def _split(self, line: str) -> tuple[list[str], str]:
        """By the first delimiter that it has, unless another gives as many fields as the header has."""
        found = []
        for delimiter in (each for each in _DELIMITERS if each in line):
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            found.append(([each.strip() for each in fields], delimiter))
            if not self.header or len(fields) == len(self.header):
                return found[-1]
        words = [*map(_without_quotes, _WORD.findall(line))]
        if not self.header and len(words) > 2 and not self._wanted and _is_date(line.rsplit(None, 1)[0]):
            words = line.rsplit(None, 1)
        # Before any rows, what was taken for the header may be a title.
        is_spaced = len(words) == len(self.header or ()) and (self._has_rows or len(words) > 1)
        return found[0] if found and not is_spaced else (words, " ")

    def _is_header(self, fields: list[str], cells: list[Any]) -> bool:
        """Names take the place of a title above them, or of a header with which they share two, as in a new file."""
        names, old = [each for each in fields if each], self.header
        if len(fields) < 2 or not names or any(isinstance(each, float | int) for each in cells[1:]):
            return False
        if any(name.lower() in _MISSING or _is_date(name) for name in names) or isinstance(cells[0], float | int):
            return False
        if not old or len({*names} & {*old}) > 1 or fields == old:
            return True
        has_wanted = self._wanted and {*self._wanted} <= {*names} and not {*self._wanted} <= {*old}
        has_wanted = has_wanted or (_names_a_time(names) and not _names_a_time(old))
        return not self._has_rows and bool(has_wanted or len(fields) - (not fields[-1]) != len(old))


def _names_a_time(names: list[str]) -> bool:
    return any(name.lower() in ("date", "time", "datetime", "timestamp") for name in names)


def _is_date(text: str) -> bool:
    from quivers.data.dates import is_date

    return is_date(text)


def _without_quotes(field: str) -> str:
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] == '"' else field


def _may_be_one_number(line: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(line) or re.fullmatch(r"[-+]?\d{1,3}([, ]\d{3})+(\.\d+)?", line))


def _cell(text: str, delimiter: str = "") -> Any:
    if text.lower() in _MISSING:
        return None
    number = text
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
        number = re.sub(r"[.\s]", "", text).replace(",", ".")
    elif delimiter and _THOUSANDS.fullmatch(text):
        number = text.replace(",", "")
    try:
        return int(number) if number.isdecimal() and len(number) < 20 else float(number)
    except ValueError:
        return text
