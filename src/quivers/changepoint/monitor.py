"""`Monitor` follows streams of records that have times, keys and labels, and keeps all their states in one file."""

from __future__ import annotations

import functools
import json
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from os import PathLike
from typing import Any

import numpy as np

from quivers.changepoint import findings, roles, times
from quivers.changepoint import state as states
from quivers.changepoint.records import Complain, Options, RecordStream
from quivers.changepoint.series import read_periods, refuse_for_programs
from quivers.data.containers import find_key, is_frame, is_instance
from quivers.data.labels import show, show_some
from quivers.dsl.loader import as_morphism
from quivers.errors import DataError, QuiversError
from quivers.util import printable, require_count

_SQLITE = b"SQLite format 3\0"
_KEYED_FORMAT = "quivers keyed streams"
_DEEPEST = 16
_AS_BEFORE = "Pass the same --by and --each as before, or a new state."


class Monitor:
    """Raises alarms on records as they arrive: numbers, lists, or dicts with a time, a key and a label.

    Each value of the fields `by` is a stream of its own, and with `each` so is each field of numbers. `state` is a file
    to resume from, which `save` keeps.
    """

    def __init__(
        self,
        model: Any = None,
        hazard: Any = None,
        *,
        time: str | None = None,
        each: bool = False,
        by: str | Sequence[str] = (),
        label: str | None = None,
        columns: str | Sequence[str] = (),
        season: Any = None,
        threshold: float | None = None,
        min_change: float | str | None = None,
        min_length: int = 1,
        state: str | PathLike[str] | None = None,
    ) -> None:
        season, least = times.read_season(season), findings.LeastChange.of(min_change)
        read_periods([period for period in season or () if not isinstance(period, str)])
        require_count("min_length", min_length, 1)
        if model is not None:
            model = as_morphism(model)
            refuse_for_programs(season=season)
        by, columns = ([names] if isinstance(names, str) else list(names) for names in (by, columns))
        self._options = Options(model, hazard, threshold, season, time, label, by, columns, least, min_length)
        self._path, self._streams, self._touched = state, dict[str, RecordStream](), set[str]()
        # The names of the fields of lines of CSV, which a restart must know.
        self.header: list[str] | None = None
        self._each, self._is_keyed, self._has_records = bool(each), bool(by or each), False
        # The keys that have streams for `each`, and the directions of the alarms so far.
        self._keys, self._directions = set[str](), set[str]()
        blank, exists = RecordStream(self._options), state is not None and os.path.exists(state)
        needs = blank.detector._outline.needs if blank.detector._outline else []
        self._covariates = [need.name for need in needs if not need.observed]
        if each and len(needs) > len(self._covariates) + 1:
            raise QuiversError("The model observes several names, so it reads its fields by name, not by --each.")
        if state and exists and os.path.getsize(state) and _is_keyed(state) != self._is_keyed:
            kind = "one stream, so it cannot have keys" if self._is_keyed else "keyed streams, so it needs their key"
            raise QuiversError(f"{state} holds {kind}.", hint=_AS_BEFORE)
        if not self._is_keyed:
            saved = states.read(state) if state and exists else None
            self._streams[""] = RecordStream(self._options, saved, str(state)) if exists else blank
            self.header = saved and saved.get("header")
        elif state:
            self._open_keyed()

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction, which is written whole or not at all."""
        try:
            with closing(sqlite3.connect(os.path.abspath(self._path or ""))) as connection, connection:
                connection.execute("BEGIN")
                yield connection
        except (sqlite3.Error, ValueError, KeyError) as error:
            raise QuiversError(f"Cannot use {self._path} as the state of keyed streams: {error}.") from None

    def _open_keyed(self) -> None:
        with self._database() as database:
            if not database.execute("SELECT name FROM sqlite_master").fetchone():
                database.execute("CREATE TABLE settings (value TEXT)")
                database.execute("CREATE TABLE streams (key TEXT PRIMARY KEY, state TEXT)")
                database.execute("INSERT INTO settings VALUES (?)", [self._settings()])
            saved = json.loads(database.execute("SELECT value FROM settings").fetchone()[0])
            first = database.execute("SELECT key FROM streams LIMIT 1").fetchone()
            if saved["format"] != _KEYED_FORMAT or saved["version"] > states.VERSION:
                raise QuiversError(f"{self._path} is not in a format that this Quivers reads.", hint="Upgrade Quivers.")
            if (saved["by"], saved.get("each", False)) != (self._options.by, self._each):
                keys = [show_some(saved["by"])] * bool(saved["by"]) + ["field"] * saved.get("each", False)
                raise QuiversError(f"{self._path} holds streams by {' and '.join(keys)}.", hint=_AS_BEFORE)
            self.header = saved["header"]
            self._keys = {key for (key,) in database.execute("SELECT key FROM streams")} if self._each else set()
        if first:
            self._stream(first[0])  # Another model or hazard must fail now.

    def _settings(self) -> str:
        settings = {"format": _KEYED_FORMAT, "version": states.VERSION, "by": self._options.by, "header": self.header}
        return json.dumps(settings | {"each": self._each})

    def _stream(self, key: str) -> RecordStream:
        """A saved stream is read when its first record comes."""
        if key not in self._streams:
            saved = None
            if self._path:
                with self._database() as database:
                    found = database.execute("SELECT state FROM streams WHERE key = ?", [key]).fetchone()
                    saved = found and json.loads(found[0])
            options, field = self._options, json.loads(key)[-1]
            if self._each:
                options = replace(options, columns=[field]) if options.columns else replace(options, field=field)
            self._streams[key] = RecordStream(options, saved, str(self._path))
        return self._streams[key]

    def save(self) -> None:
        """Of keyed streams, only those that have had records since the last time are written."""
        if self._path is None:
            raise QuiversError("The monitor has no file.", hint="Pass its path as `state`.")
        if not self._is_keyed:
            return states.write(self._path, self._streams[""].state_dict(self.header))
        with self._database() as database:
            database.execute("UPDATE settings SET value = ?", [self._settings()])
            changed = ((key, json.dumps(self._streams[key].state_dict(None))) for key in self._touched)
            database.executemany("INSERT OR REPLACE INTO streams VALUES (?, ?)", changed)
        self._touched.clear()

    def update(self, record: Any) -> list[dict[str, Any]]:
        """The alarms that one record raises. None is a missing value."""
        return self.run([record])

    def run(self, records: Any, complain: Complain | None = None) -> list[dict[str, Any]]:
        """The alarms of a list of records or a table, each with the `row` that raised it.

        A record that cannot be used counts as missing. `complain` is told its row and why, in place of a warning.
        """
        # The streams of one wide record would each make the same complaint of its time.
        complain, groups = functools.cache(complain or _warn), dict[str, list[tuple[int, Any]]]()
        for row, record in enumerate(map(self._plain, _as_records(records))):
            self._has_records = self._has_records or record is not None
            names = [find_key(name, record) if isinstance(record, dict) else None for name in self._options.by]
            if not self._is_keyed:
                groups.setdefault("", []).append((row, record))
            elif not any(name is None or record[name] in (None, "") for name in names):
                key = [str(record[name]).strip() for name in names]
                for own, part in self._split(key, record) if self._each else [(json.dumps(key), record)]:
                    groups.setdefault(own, []).append((row, part))
            elif record is not None:
                complain(row, f"is left out, since it has no {show_some(self._options.by)}.")
        return self._feed(groups, complain, is_last=False)

    def _split(self, key: list[str], record: Any) -> Iterator[tuple[str, Any]]:
        """A wide record as narrow ones, each with one field of numbers and all that may say when it was."""
        if record is None:
            yield from ((own, None) for own in sorted(self._keys))
            return
        options, record = self._options, record if isinstance(record, dict) else {"value": record}
        named = [*roles.parts_of(options.time or "", record), options.label or "", *options.by, *self._covariates]
        taken = {find_key(name, record) for name in named if name}
        numbers = {name: each for name, each in record.items() if isinstance(each, float | int) and name not in taken}
        shared = {name: x for name, x in record.items() if name not in numbers or roles.may_tell_time(name, x)}
        quantities = {name for name, each in record.items() if roles.is_quantity(each)} - taken
        chosen = [find_key(name, record) or name for name in options.columns]
        for name in chosen or record:
            # A word or a blank counts where there have been numbers.
            if (own := json.dumps([*key, name])) in self._keys or chosen or name in quantities:
                self._keys.add(own)
                yield own, shared | ({name: record[name]} if name in record else {})

    def fails(self, direction: str = "any") -> bool:
        """Whether any alarm that this object has raised went this way, as for `Report.fails`."""
        has_failed = findings.is_among(direction, self._directions)
        for name, text in () if has_failed else filter(None, (stream.fault for stream in self._streams.values())):
            message = f"There is no telling whether `{name}` changed. It holds {show(text)}, which is not a number."
            raise DataError(printable(message))
        return has_failed

    def finish(self, complain: Complain | None = None) -> list[dict[str, Any]]:
        """The alarms of streams that have ended before their step could be learnt."""
        return self._feed({key: [] for key in self._streams}, functools.cache(complain or _warn), is_last=True)

    @property
    def has_refused_all(self) -> bool:
        """Whether records of keyed streams have come, and none has suited the options."""
        return self._is_keyed and self._has_records and not any(x.has_begun for x in self._streams.values())

    def _feed(self, groups: Mapping[str, list[Any]], complain: Complain, is_last: bool) -> list[dict[str, Any]]:
        alarms: list[dict[str, Any]] = []
        for key, own in groups.items():
            named = {"key": ", ".join(json.loads(key))} if key else {}
            stream = self._stream(key)
            self._touched.add(key)
            try:
                alarms += [named | alarm for alarm in stream.feed(own, complain, is_last)]
            except QuiversError as error:
                if not key:
                    raise
                # Its first records do not suit the options. The other streams go on, and this one starts again.
                complain(own[-1][0] if own else -1, f"is left out, with the rest of {named['key']}. {error.message}")
                stream.drop_waiting()
        self._directions.update(*(findings.directions(each) for alarm in alarms for each in alarm["effects"]))
        return sorted(alarms, key=lambda alarm: alarm["row"])

    def _plain(self, record: Any) -> Any:
        """As JSON would give it. The fields of a list are named from 1, if one of them is a time or a key."""
        if isinstance(record, float | None):
            return record
        if isinstance(record, Mapping):
            return dict(_fields(record))
        record = _plain(record)
        if not isinstance(record, list) or len(record) < 2:
            return record
        is_named = self._options.time or self._is_keyed or roles.is_stamp("1", roles.cells_of(record[:1]))
        return {str(at): value for at, value in enumerate(record, 1)} if is_named else record


def _fields(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those of an object within it are named like `tags.host`."""
    for name, value in record.items():
        if isinstance(value, Mapping) and prefix.count(".") < _DEEPEST:
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, date | np.datetime64):
        return value.isoformat() if isinstance(value, date) else str(value)
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _as_records(records: Any) -> Iterable[Any]:
    if isinstance(records, Mapping) or is_frame(records) or is_instance(records, "pandas", "Series"):
        columns = roles.columns_of(records)
        cells = (roles.as_written(x) if x.values.dtype.kind == "M" else x.values.tolist() for x in columns.values())
        return (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))
    return records


def _is_keyed(path: str | PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_SQLITE)) == _SQLITE
    except OSError as error:
        raise QuiversError(f"Cannot read {path}: {error.strerror}.") from None


def _warn(row: int, fault: str) -> None:
    warnings.warn(printable(f"Record {row} (counting from 0) {fault}"), stacklevel=5)
