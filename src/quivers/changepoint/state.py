"""A detector's state as versioned JSON, and the file that holds it.

A model and a hazard are recognised by what they compute on fixed inputs, so a change of spelling keeps a state valid.
"""

from __future__ import annotations

import base64
import hashlib
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from quivers.changepoint.alarms import Alarms
from quivers.changepoint.compiled.run_lengths import STATE
from quivers.changepoint.compiled.scales import MEMORY_SIZE
from quivers.changepoint.contrasts import Contrasts
from quivers.changepoint.default_model import default_recursion
from quivers.changepoint.default_online import ColumnState, DefaultState, DefaultStream
from quivers.changepoint.filter import FilterState
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.history import Blocks, Replicates
from quivers.changepoint.idle import Idle
from quivers.changepoint.noise import Hump, Noise
from quivers.changepoint.program import Outline
from quivers.changepoint.recurrence import Doubt
from quivers.changepoint.season import Reshaping, Season
from quivers.changepoint.seasons import Periods
from quivers.changepoint.segments import SegmentModel
from quivers.changepoint.series import Columns, read_periods
from quivers.changepoint.trend import Trend
from quivers.errors import QuiversError
from quivers.files import replacing, retry_while_in_use

# Version 2 adds `season`, and 3 adds `natural`. Up to 4, each has its own stream of the default model.
# Version 5 adds to that a trend's `settling`, a noise's `rise` and a season's `reshapings`.
FORMAT, VERSION = "quivers online detector", 5
# Version 3 has them up to `floor`, and 4 up to `overnight`.
_NOISE_NUMBERS = (
    "hold",
    "knee",
    "fitted_until",
    "inflation",
    "ceiling",
    "wanders",
    "is_volatile",
    "resolution",
    "floor",
    "sd",
    "pace",
    "jumps",
    "overnight",
    "rise",
)
_PROBED_LENGTHS = np.append(np.arange(1, 65), [round(64 * 1.25**power) for power in range(1, 24)])
_START_AFRESH = "Restore it from a backup, or delete it to start afresh."
_signatures: weakref.WeakKeyDictionary[SegmentModel, np.ndarray] = weakref.WeakKeyDictionary()
# At most this many values stand in for the current segment of a version 1 state.
_STAND_INS = 256


@dataclass(frozen=True)
class ProgramState:
    model: SegmentModel
    filter: FilterState
    memory: np.ndarray
    # The latest rows, and where the last alarm put its change. Version 2 kept neither.
    history: np.ndarray
    last_change: int


class Settings(NamedTuple):
    exact: bool
    threshold: float
    position: int
    season: Periods


def describe(stream: ProgramState | DefaultState | None, hazards: HazardTable, settings: Settings) -> dict[str, Any]:
    saved = {"format": FORMAT, "version": VERSION, **settings._asdict()}
    saved["season"] = settings.season.search and list(settings.season.given)
    saved["natural"] = list(settings.season.natural)
    saved["hazard"] = _encode(_hazard_signature(hazards))
    if isinstance(stream, ProgramState):
        model = {"shapes": dict(stream.model.shapes), "model": _encode(_model_signature(stream.model))}
        past = {"history": _encode(stream.history), "last_change": stream.last_change}
        saved["stream"] = model | past | _describe_filter(stream.filter, stream.memory)
    else:
        saved["stream"] = stream and _describe_default(stream)
    return saved | {"checksum": _checksum(saved)}


def with_parts(saved: dict[str, Any], **parts: Any) -> dict[str, Any]:
    """A detector's state with what a monitor keeps beside it, all under one checksum."""
    saved = {key: each for key, each in saved.items() if key != "checksum"} | parts
    return saved | {"checksum": _checksum(saved)}


def _describe_filter(filter: FilterState, memory: np.ndarray) -> dict[str, Any]:
    scalars = _encode(np.array([filter.scalars[name] for name, _ in STATE]))
    return {
        "scalars": scalars,
        "starts": filter.starts.tolist(),
        "runs": _encode(filter.runs),
        "memory": _encode(memory),
    }


def _describe_default(stream: DefaultState) -> dict[str, Any]:
    def column(state: ColumnState, last_change: int) -> dict[str, Any]:
        noise = state.noise
        return _describe_filter(state.filter, state.memory) | {
            "last_change": last_change,
            "noise": _encode(np.array([getattr(noise, name) for name in _NOISE_NUMBERS])),
            "idle": noise.idle and [noise.idle.period, noise.idle.limit, list(noise.idle.phases)],
            "trend": noise.trend and list(noise.trend),
            "humps": _encode(np.array(noise.humps)),
            "seasons": [
                {
                    "period": float(each.period),
                    "origin": each.origin,
                    "curves": _encode(np.array([each.profile, each.spread])),
                    "reshapings": [[x.start, x.stop, _encode(x.difference), x.probability] for x in each.reshapings],
                }
                for each in noise.seasons
            ],
        }

    return {
        "model": "default",
        "names": list(stream.columns.keys),
        "next_lesson": int(stream.next_lesson),
        "power": stream.power,
        "clock": list(stream.clock),
        "hidden": stream.alarms.hidden and list(stream.alarms.hidden),
        "last_hidden": stream.alarms.last_hidden,
        "residual": stream.residual
        and _describe_default(stream.residual[1])
        | {"of": stream.residual[0].columns, "weights": _encode(stream.residual[0].weights)},
        "history": _encode(stream.history),
        "blocks": [[each.width, each.stop, _encode(each.means)] for each in stream.blocks],
        "replicates": stream.replicates and _describe_replicates(stream.replicates),
        "turns": list(stream.alarms.turns),
        "doubts": [[*each[:-1], list(each.starts)] for each in stream.alarms.doubts],
        "columns": [*map(column, stream.states, stream.alarms.last_changes)],
    }


def _describe_replicates(replicates: Replicates) -> dict[str, Any]:
    return replicates._asdict() | {"held": _encode(replicates.held), "sizes": list(replicates.sizes)}


def rebuild(
    saved: Any, outline: Outline | None, hazards: HazardTable, source: str
) -> tuple[ProgramState | DefaultState | None, Settings]:
    """Without an outline, the state must be the default model's."""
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
        periods, stream = read_periods(saved.get("season")), saved["stream"]
        periods = replace(periods, natural=read_periods(saved.get("natural")).given)
        settings = Settings(bool(saved["exact"]), float(saved["threshold"]), int(saved["position"]), periods)
        if not stream:
            return None, settings
        is_default = (
            set(stream["shapes"]) == {"series", "names"} if saved["version"] == 1 else stream["model"] == "default"
        )
        if is_default != (outline is None):
            raise _mismatch(source, "model")
        if outline:
            return _rebuild_program(stream, outline, source), settings
        if migrate := {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}.get(saved["version"]):
            return migrate(stream, hazards, settings), settings
        return _rebuild_default(stream, settings.position, saved["version"]), settings
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, ValueError) else "a part of it is missing or malformed"
        raise QuiversError(f"{source} is damaged: {cause}.", hint=_START_AFRESH) from None


def _rebuild_filter(saved: dict[str, Any], size: int | None) -> FilterState:
    numbers = zip(STATE, _decode(saved["scalars"]), strict=True)
    scalars = {name: int(x) if kind == "i8" else float(x) for (name, kind), x in numbers}
    starts = np.array(saved["starts"], dtype=np.int64).reshape(int(scalars["count"]))
    # Compiled code indexes with these.
    if (np.diff([-1, *starts, scalars["position"]]) <= 0).any():
        raise ValueError("its runs are out of order")
    runs = _decode(saved["runs"])
    width = max(len(runs) // max(len(starts), 1), 1) if size is None else size + 1
    return FilterState(scalars, starts, runs.reshape(len(starts), width))


def _rebuild_program(saved: dict[str, Any], outline: Outline, source: str) -> ProgramState:
    try:
        model = outline.build(saved["shapes"])
    except (KeyError, QuiversError):
        raise _mismatch(source, "model") from None
    if not _agree(saved["model"], _model_signature(model)):
        raise _mismatch(source, "model")
    memory, filter = model.restored_memory(_decode(saved["memory"])), _rebuild_filter(saved, model.recursion.size)
    history = _decode(saved.get("history", "")).reshape(-1, model.recursion.begin.input_size)
    return ProgramState(model, filter, memory, history, int(saved.get("last_change", 0)))


def _rebuild_default(saved: dict[str, Any], position: int, version: int) -> DefaultState:
    is_current, names = version > 3, _NOISE_NUMBERS[:-1] if version == 4 else _NOISE_NUMBERS
    next_lesson, width, replicates = int(saved["next_lesson"]), len(saved["columns"]), None
    if own := saved["replicates"]:
        held = _decode(own["held"]).reshape(-1, 1 + width)
        replicates = Replicates(held, tuple(map(int, own["sizes"])), int(own["count"]), int(own["run_length"]))
        position -= len(held)

    def column(saved: dict[str, Any]) -> ColumnState:
        numbers = zip(names, _decode(saved["noise"]).tolist(), strict=is_current)
        seasons = tuple(map(_rebuild_season, saved["seasons"]))
        humps = tuple(Hump(*each) for each in _decode(saved["humps"]).reshape(-1, 3).tolist())
        scalars = {name: type(getattr(Noise, name))(x) for name, x in numbers}
        trend = Trend(*saved["trend"]) if saved.get("trend") else None
        idle = Idle(own[0], own[1], tuple(own[2])) if (own := saved.get("idle")) else None
        noise = Noise(seasons=seasons, idle=idle, humps=humps, trend=trend, **scalars)
        filter = (
            _rebuild_filter(saved, default_recursion().size) if is_current else _emptied(_rebuild_filter(saved, None))
        )
        if filter.scalars["position"] != position or next_lesson <= position:
            raise ValueError("its positions disagree")
        memory = _decode(saved["memory"]).reshape(MEMORY_SIZE) if is_current else np.zeros(MEMORY_SIZE)
        return ColumnState(noise, memory, filter)

    states = [*map(column, saved["columns"])]
    history, columns = _decode(saved["history"]).reshape(-1, 1 + len(states)), Columns(len(states), saved["names"])
    clock, hidden = tuple(map(float, saved["clock"])), saved["hidden"]
    alarms = Alarms(
        tuple(int(each["last_change"]) for each in saved["columns"]),
        tuple(saved["turns"]),
        tuple(Doubt._make([*each, tuple(starts)]) for *each, starts in saved["doubts"]),
        (int(hidden[0]), float(hidden[1])) if hidden else None,
        int(saved["last_hidden"]),
    )
    state = DefaultState(columns, states, history, position, next_lesson, float(saved["power"]), alarms, clock)
    if residual := saved["residual"]:
        chosen = [range(len(states))[at] for at in residual["of"]]
        contrasts = Contrasts(chosen, _decode(residual["weights"]).reshape(len(states), len(residual["columns"])))
        state = replace(state, residual=(contrasts, _rebuild_default(residual, position, version)))
    blocks = [Blocks(int(a), int(b), _decode(means).reshape(-1, width)) for a, b, means in saved["blocks"]]
    return replace(state, blocks=blocks, replicates=replicates)


def _rebuild_season(saved: dict[str, Any]) -> Season:
    profile, spread = _decode(saved["curves"]).reshape(2, -1)
    reshapings = tuple(Reshaping(a, b, _decode(curve), p) for a, b, curve, p in saved.get("reshapings", ()))
    return Season(float(saved["period"]), float(saved["origin"]), profile, spread, reshapings=reshapings)


def _emptied(old: FilterState) -> FilterState:
    """An older default model's runs, with their weights and no statistics."""
    return replace(old, runs=np.column_stack([old.runs[:, 0], np.zeros((len(old.starts), default_recursion().size))]))


def _relearn(
    columns: Columns,
    history: np.ndarray,
    filters: Sequence[FilterState],
    last_changes: Sequence[int],
    hazards: HazardTable,
    settings: Settings,
) -> DefaultState:
    """An older default model keeps its history, its alarms and where its runs began. The rest is learnt anew."""
    blank = DefaultStream(columns, hazards, settings.exact, settings.season).snapshot()
    states, alarms = [replace(blank.states[0], filter=_emptied(old)) for old in filters], Alarms(tuple(last_changes))
    state = replace(blank, states=states, history=history, position=settings.position, alarms=alarms)
    return _filtered_anew(state, hazards, settings)


def _filtered_anew(state: DefaultState, hazards: HazardTable, settings: Settings) -> DefaultState:
    stream = DefaultStream(state.columns, hazards, settings.exact, settings.season)
    stream.restore(state)
    if len(state.history):
        stream.learn(afresh=True)
    return stream.snapshot()


def _from_version_3(saved: dict[str, Any], hazards: HazardTable, settings: Settings) -> DefaultState:
    """Only its runs' statistics and scales differ, so all else is kept, alarms that wait included."""
    return _filtered_anew(_rebuild_default(saved, settings.position, version=3), hazards, settings)


def _from_version_2(saved: dict[str, Any], hazards: HazardTable, settings: Settings) -> DefaultState:
    columns = Columns(len(saved["columns"]), saved["names"])
    filters = [_rebuild_filter(each, None) for each in saved["columns"]]
    if saved["last_hidden"] and saved["residual"] and not saved["hidden"]:
        # An alarm that only the residuals of correlated columns raised has been told too.
        told = max(_rebuild_filter(each, None).scalars["quiet_until"] for each in saved["residual"]["columns"])
        for each in filters:
            each.scalars["quiet_until"] = max(each.scalars["quiet_until"], told)
    history = _decode(saved["history"]).reshape(-1, 1 + columns.count)
    state = _relearn(columns, history, filters, [int(x["last_change"]) for x in saved["columns"]], hazards, settings)
    return replace(state, clock=tuple(map(float, saved["clock"])))


def _from_version_1(saved: dict[str, Any], hazards: HazardTable, settings: Settings) -> DefaultState:
    """It kept sums for each run, and only the last five values.

    So the history is made of those five, after values that stand in for the rest of the segment that the last alarm
    left: with its level, its slope or autocorrelation, and its spread.
    """
    columns = Columns(int(saved["shapes"]["series"]), saved["shapes"]["names"])
    old, memory = _rebuild_filter(saved, 16 * columns.count), _decode(saved["memory"]).reshape(columns.count, -1)
    position, reported = old.scalars["position"], old.starts < max(old.scalars["quiet_until"], old.starts[0] + 1)
    best = int(np.where(reported, old.runs[:, 0], -np.inf).argmax())
    start = int(old.starts[best])
    times = np.arange(max(start, position - _STAND_INS), position, dtype=np.float64)
    sums = old.runs[best, 1:].reshape(16, -1).T
    history = np.column_stack(
        [times, *(_stand_ins(*each, times, at) for at, each in enumerate(zip(sums, memory, strict=True)))]
    )
    scalars = old.scalars | {"count": 1, "log_evidence": old.scalars["log_evidence"] / columns.count}
    current = FilterState(scalars, np.array([start]), np.zeros((1, 1)))
    return _relearn(columns, history, [current] * columns.count, [start] * columns.count, hazards, settings)


def _stand_ins(sums: np.ndarray, memory: np.ndarray, times: np.ndarray, seed: int) -> np.ndarray:
    count, _, mean, level_rss, middle, _, slope, line_rss, line_odds, _, _, persistence, wander_rss, wander_odds = sums[
        :14
    ]
    if not count:
        return np.full(len(times), np.nan)
    kinds = [(0.0, 0.0, level_rss), (slope, 0.0, line_rss), (0.0, np.clip(persistence, 0, 1), wander_rss)]
    slope, persistence, rss = kinds[int(np.argmax([0.0, line_odds, wander_odds]))]
    line, seen = mean + slope * (times - middle), int(memory[0])
    last = memory[2 + np.arange(seen - min(seen, 5, len(times)), seen) % 5]
    shocks = np.random.RandomState(seed).standard_normal(len(times) - len(last))  # Its stream is frozen.
    if len(shocks) > 1:
        shocks = (shocks - shocks.mean()) / shocks.std()
    # Backwards from the first real value.
    errors = np.append(last[0] - line[-len(last)], shocks * np.sqrt(rss / max(count - 1, 1)))
    deviations = list(accumulate(errors, lambda later, shock: persistence * later + shock))
    return np.append(line[: len(shocks)] + deviations[:0:-1], last)


def _mismatch(source: str, what: str) -> QuiversError:
    hint = f"Pass the {what} that it was saved with, or start afresh with a new state."
    return QuiversError(f"{source} was made for another {what}.", hint=hint)


def _hazard_signature(hazards: HazardTable) -> np.ndarray:
    return hazards.values(_PROBED_LENGTHS)[:, 0]


def _model_signature(model: SegmentModel) -> np.ndarray:
    if model not in _signatures:
        rows = torch.from_numpy(model.probe())
        _signatures[model] = model.recursion.signature(model.constants, rows).numpy()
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
