"""A detector's state as versioned JSON, and the file that holds it.

A model and a hazard are recognised by what they compute on fixed inputs, so a change of spelling keeps a state valid.
"""

from __future__ import annotations

import base64
import hashlib
import json
import weakref
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from quivers.changepoint.compiled.run_lengths import STATE
from quivers.changepoint.default_model import DefaultOutline
from quivers.changepoint.filter import FilterState
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.program import Outline
from quivers.changepoint.segments import SegmentModel, rows_from_start
from quivers.errors import QuiversError
from quivers.files import replacing, retry_while_in_use

FORMAT, VERSION = "quivers online detector", 1
_PROBED_LENGTHS = np.append(np.arange(1, 65), [round(64 * 1.25**power) for power in range(1, 24)])
_START_AFRESH = "Restore it from a backup, or delete it to start afresh."
_signatures: weakref.WeakKeyDictionary[SegmentModel, np.ndarray] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SavedStream:
    model: SegmentModel
    snapshot: FilterState
    memory: np.ndarray


class Settings(NamedTuple):
    exact: bool
    threshold: float
    position: int


def describe(stream: SavedStream | None, hazards: HazardTable, settings: Settings) -> dict[str, Any]:
    saved = {"format": FORMAT, "version": VERSION, **settings._asdict()}
    saved["hazard"] = _encode(_hazard_signature(hazards))
    saved["stream"] = stream and {
        "shapes": dict(stream.model.shapes),
        "model": _encode(_model_signature(stream.model)),
        "scalars": _encode(np.array([stream.snapshot.scalars[name] for name, _ in STATE])),
        "starts": stream.snapshot.starts.tolist(),
        "runs": _encode(stream.snapshot.runs),
        "memory": _encode(stream.memory),
    }
    return saved | {"checksum": _checksum(saved)}


def rebuild(
    saved: Any, outline: Outline | DefaultOutline, hazards: HazardTable, source: str
) -> tuple[SavedStream | None, Settings]:
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise QuiversError(f"{source} is not the state of a detector.")
    if isinstance(saved.get("version"), int) and saved["version"] > VERSION:
        message = f"{source} has format version {saved['version']}, and this Quivers reads up to version {VERSION}."
        raise QuiversError(message, hint="Upgrade Quivers.")
    try:
        if saved["checksum"] != _checksum({key: each for key, each in saved.items() if key != "checksum"}):
            raise ValueError("its checksum is wrong")
        if not _agree(saved["hazard"], _hazard_signature(hazards)):
            raise _mismatch(source, "hazard")
        stream = _rebuild_stream(saved["stream"], outline, source) if saved["stream"] else None
        return stream, Settings(bool(saved["exact"]), float(saved["threshold"]), int(saved["position"]))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, ValueError) else "a part of it is missing or malformed"
        raise QuiversError(f"{source} is damaged: {cause}.", hint=_START_AFRESH) from None


def _rebuild_stream(saved: dict[str, Any], outline: Outline | DefaultOutline, source: str) -> SavedStream:
    try:
        model = outline.build(saved["shapes"])
    except (KeyError, QuiversError):
        raise _mismatch(source, "model") from None
    if not _agree(saved["model"], _model_signature(model)):
        raise _mismatch(source, "model")
    numbers = zip(STATE, _decode(saved["scalars"]), strict=True)
    scalars = {name: int(x) if kind == "i8" else float(x) for (name, kind), x in numbers}
    starts = np.array(saved["starts"], dtype=np.int64).reshape(int(scalars["count"]))
    # Compiled code indexes with these.
    if (np.diff([-1, *starts, scalars["position"]]) <= 0).any():
        raise ValueError("its runs are out of order")
    runs = _decode(saved["runs"]).reshape(len(starts), model.recursion.size + 1)
    return SavedStream(
        model, FilterState(scalars, starts, runs), _decode(saved["memory"]).reshape(model.empty_memory().shape)
    )


def _mismatch(source: str, what: str) -> QuiversError:
    hint = f"Pass the {what} that it was saved with, or start afresh with a new state."
    return QuiversError(f"{source} was made for another {what}.", hint=hint)


def _hazard_signature(hazards: HazardTable) -> np.ndarray:
    return hazards.values(_PROBED_LENGTHS)[:, 0]


def _model_signature(model: SegmentModel) -> np.ndarray:
    """The log predictives and the final statistics of one segment."""
    if model not in _signatures:
        rows = torch.from_numpy(rows_from_start(model, model.probe())).split(1)
        statistics, scores = model.recursion.start(model.constants, rows[0]), []
        for row in rows:
            scores.append(model.recursion.score(model.constants, row, statistics))
            statistics = model.recursion.absorb(model.constants, row, statistics)
        _signatures[model] = torch.cat([*scores, statistics[0]]).numpy()
    return _signatures[model]


def _agree(saved: str, signature: np.ndarray) -> bool:
    found = _decode(saved)
    return found.shape == signature.shape and np.allclose(found, signature, rtol=1e-9, atol=1e-12, equal_nan=True)


def _encode(array: np.ndarray) -> str:
    """Bit for bit, infinities included."""
    return base64.b64encode(array.astype("<f8").tobytes()).decode()


def _decode(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f8").astype(np.float64)


def _checksum(saved: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(saved, sort_keys=True).encode()).hexdigest()


def write(path: str | PathLike[str], saved: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")


def read(path: str | PathLike[str]) -> Any:
    try:
        return json.loads(retry_while_in_use(Path(path).read_bytes))
    except OSError as error:
        raise QuiversError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise QuiversError(f"{path} is damaged, or is not the state of a detector.", hint=_START_AFRESH) from None
