"""The file behind `checkpoint=`: numbered records in an SQLite database, which makes writing atomic and locks it.

docs/long-runs.md specifies the format. A record is JSON and arrays. This module knows those that hold the model, the
data and the draws, which every later release must read.
"""

from __future__ import annotations

import io
import json
import os
import sqlite3
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from quivers.dsl.loader import Functions
from quivers.errors import DataError, QuiversError
from quivers.files import check_writable
from quivers.results.calls import record_calls
from quivers.results.draws import Draws
from quivers.results.saving import ARRAY, Restored, decode_result, with_arrays

FORMAT = 1
_SQLITE, _APPLICATION, _APPLICATION_AT = b"SQLite format 3\0", b"QVRC", 68
_TABLE = "records (kind TEXT, number INTEGER, part INTEGER, crc INTEGER, bytes BLOB, PRIMARY KEY (kind, number, part))"
_PART_BYTES, _BLOCK_VALUES = 2**26, 2**22
_UNFINISHED = "These are the draws so far of a run that has not finished, and they have not been checked."
# The files that this process has open. To close any other handle on one would release its lock.
_held: dict[str, CheckpointFile] = {}


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    if os.path.realpath(path) in _held:
        return True
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return False
        with open(path, "rb") as file:
            start = file.read(_APPLICATION_AT + len(_APPLICATION))
    except OSError:
        return False
    return start.startswith(_SQLITE) and start[_APPLICATION_AT:] == _APPLICATION


def chains_of(result: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """How the chains of what `read_result` gave go on, as a saved result says it."""
    if not result["sampler"]["can_go_on"]:
        return None
    kernel = {**settings, "target_accept": result["sampler"]["target_accept"]}
    said = {name: result[name] for name in ("passing", "is_searched")}
    return {"call": settings["call"], "kernel": kernel, "witnesses": None, **said}


class CheckpointFile:
    """For a `with` statement, throughout which it is locked. What has not been committed by then is dropped."""

    def __init__(self, path: str | os.PathLike[str], writes: bool = True) -> None:
        self.name, self.path, self._writes = os.fspath(path), os.path.realpath(path), writes

    def __enter__(self) -> Self:
        if self._writes:
            check_writable(self.name)
        if os.path.exists(self.path) and os.path.getsize(self.path) and not is_checkpoint(self.path):
            raise DataError(
                f"{self.name} exists, and is not a checkpoint or is damaged at its start. It was left as it is.",
                hint="Give the checkpoint a path of its own.",
            )
        if _held.setdefault(self.path, self) is not self:
            raise self._in_use()
        try:
            with self._errors():
                self._connect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if hasattr(self, "_database"):
            self._database.close()
        del _held[self.path]

    def _connect(self) -> None:
        self._database = database = sqlite3.connect(f"{Path(self.path).as_uri()}?mode=rwc", timeout=0, uri=True)
        database.execute("PRAGMA trusted_schema = OFF")
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("BEGIN EXCLUSIVE" if self._writes else "BEGIN")
        if not database.execute("PRAGMA application_id").fetchone()[0]:
            database.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION)}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute(f"CREATE TABLE {_TABLE}")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            message = f"{self.name} is a checkpoint of format {version}, and this release reads format {FORMAT}."
            raise DataError(message, hint="Upgrade Quivers.")
        database.commit()
        if not self.numbers("header") and database.execute("SELECT 1 FROM records").fetchone():
            raise self._damaged("its header is missing")

    def numbers(self, kind: str) -> list[int]:
        with self._errors():
            query = "SELECT number FROM records WHERE kind = ? AND part = 0 ORDER BY number"
            return [number for (number,) in self._database.execute(query, (kind,))]

    def checksums(self, kind: str) -> list[int]:
        with self._errors():
            query = "SELECT crc FROM records WHERE kind = ? ORDER BY number, part"
            return [crc for (crc,) in self._database.execute(query, (kind,))]

    def read(self, kind: str, number: int = 0) -> Any:
        """Lists come back as tuples."""
        stream = io.BytesIO()
        with self._errors():
            query = "SELECT crc, bytes FROM records WHERE kind = ? AND number = ? ORDER BY part"
            for crc, part in self._database.execute(query, (kind, number)):
                if zlib.crc32(part) != crc:
                    raise self._damaged(f"the record `{kind}` {number} fails its checksum")
                stream.write(part)
            size, arrays = stream.tell(), []
            stream.seek(0)
            while stream.tell() < size:
                arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
            return with_arrays(json.loads(arrays[0].tobytes()), lambda place: arrays[int(place)])

    def get(self, kind: str, number: int = 0) -> Any:
        """None if there is no such record."""
        return self.read(kind, number) if number in self.numbers(kind) else None

    def write(self, kind: str, number: int, value: Any) -> None:
        """It replaces the records of this kind from this number on."""
        arrays: list[np.ndarray] = []

        def reference(array: np.ndarray | np.generic) -> Any:
            if isinstance(array, np.generic):
                return array.item()
            arrays.append(array)
            return {ARRAY: len(arrays)}

        stream, text = io.BytesIO(), json.dumps(value, default=reference)
        for array in np.frombuffer(text.encode(), np.uint8), *arrays:
            np.lib.format.write_array(stream, array, allow_pickle=False)
        self.delete(kind, number)
        with self._errors(), stream.getbuffer() as whole:
            for part, start in enumerate(range(0, len(whole), _PART_BYTES)):
                some = bytes(whole[start : start + _PART_BYTES])
                row = kind, number, part, zlib.crc32(some), some
                self._database.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)

    def delete(self, kind: str, first: int = 0) -> None:
        with self._errors():
            self._database.execute("DELETE FROM records WHERE kind = ? AND number >= ?", (kind, first))

    def commit(self) -> None:
        with self._errors():
            self._database.commit()

    def rollback(self) -> None:
        with self._errors():
            self._database.rollback()

    # The draws

    def write_draws(
        self, first: int, draws: Draws, statistics: Mapping[str, np.ndarray], sampler: Mapping[str, Any], skip: int = 0
    ) -> None:
        """All but `skip` of these become the draws from number `first` on. `sampler` says how they were made."""
        latents = {name: draws[name].numpy(force=True) for name in draws.latents}
        if draws.count and draws.binding.instance.has_host_calls and not self.numbers("calls"):
            self.write("calls", 0, record_calls(draws))
        step = _BLOCK_VALUES // (draws.shape[0] * (1 + sum(x[0, :1].size for x in latents.values()))) + 1
        for start in range(skip, draws.shape[1], step):
            block = {
                part: {name: x[:, start : start + step] for name, x in arrays.items()}
                for part, arrays in (("latents", latents), ("statistics", statistics))
            }
            self.write("draws", first + start - skip, block | {"sampler": sampler})

    def read_result(self, number: int | None = None, length: int | None = None) -> dict[str, Any]:
        """A finished result, or else the first `length` draws, or all. It has the fields of a saved result's record."""
        with self._errors():
            params = self.get("params")
            if number is None:
                found = self._unfinished(params and params["learnt"])
            else:
                found = self.read("result", number)
                length = found["length"]
            blocks, count = [], 0
            for first in self.numbers("draws"):
                if length is not None and count >= length:
                    break
                if first != count:
                    raise self._damaged(f"its draws from number {count} are missing")
                blocks.append(self.read("draws", first))
                count += blocks[-1]["statistics"]["energy"].shape[1]
            if not blocks:
                raise DataError(f"{self.name} holds no draws yet.", hint="Repeat the call that wrote it, to go on.")
            if count < (length or 0):
                raise self._damaged(f"its draws from number {count} are missing")
            latents, statistics = (
                {name: np.concatenate([each[part][name] for each in blocks], 1)[:, :length] for name in blocks[0][part]}
                for part in ("latents", "statistics")
            )
            sampler = blocks[-1]["sampler"]
            run = found["run"] | {name: sampler[name] for name in ("backend", "step_sizes", "metrics")}
            return found | {
                "shape": statistics["energy"].shape,
                "latents": latents,
                "params": params["values"],
                "run": run | {"statistics": statistics},
                "sampler": sampler,
            }

    def _unfinished(self, learnt: Mapping[str, Any] | None) -> dict[str, Any]:
        """As a result's record. What was said of the last result, or of learning the `param`s, still stands."""
        said = {name: learnt[name] if learnt else () for name in ("warnings", "notes")}
        found: dict[str, Any] = {"run": {"method": "nuts", **said}, "passing": (), "is_searched": False}
        if finished := self.numbers("result"):
            found = self.read("result", finished[-1])
        run = found["run"] | {"converged": False, "warnings": (_UNFINISHED, *found["run"]["warnings"])}
        return found | {"run": run, "passing": (_UNFINISHED, *found["passing"])}

    def restore(self, functions: Functions) -> Restored:
        """All its draws, with the verdict if the run finished with them."""
        record = self.read_result(self.whole_result())
        with self._errors():
            header = self.read("header")
            # Only the call that wrote it can tell whether a Python function is still the same.
            chains = None if len(header["probes"]) else chains_of(record, header["settings"])
            return decode_result(header | record | {"chains": chains, "calls": self.get("calls")}, functions)

    def whole_result(self) -> int | None:
        """The number of a finished result that has all the draws."""
        finished, last = self.numbers("result"), max(self.numbers("draws"), default=0)
        return finished[-1] if finished and self.read("result", finished[-1])["length"] > last else None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise self._in_use() from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(str(error)) from None
            raise QuiversError(f"Cannot use the checkpoint {self.name}: {error}.") from None
        except (LookupError, TypeError, ValueError) as error:
            raise self._damaged(f"its parts do not fit together ({error!r})") from error

    def _in_use(self) -> QuiversError:
        return QuiversError(
            f"The checkpoint {self.name} is in use by another run.", hint="Wait for that to end, or use another path."
        )

    def _damaged(self, how: str) -> DataError:
        hint = "It was left as it is. Restore it from a copy, or delete it to start again."
        return DataError(f"The checkpoint {self.name} is damaged: {how}.", hint=hint)
