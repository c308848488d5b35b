"""Run a call under `checkpoint=`: confirm that the file is this call's, catch up with it, go on, and keep the result.

A checkpoint has a list of goals: the draws that the first call asked for, and then each larger number that a later call
has. The first is met by the call itself, and the others by extension.

Another release or processor computes differently, and cannot replay the journal. The draws are therefore stored by name
too. They then become the *base* that the chains go on from, with a new journal.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch

from quivers.errors import InferenceError, ParseError, QuiversError
from quivers.inference.automatic.steering import most_draws, next_count
from quivers.inference.extension import Continuation
from quivers.inference.journal import Journal, OutOfStep, recording
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers, sampler_record
from quivers.inference.stratified import WeighedModes
from quivers.morphism import Morphism
from quivers.results.checkpoint_file import CheckpointFile, chains_of, is_checkpoint
from quivers.results.draws import Draws, RunRecord
from quivers.results.result import Result
from quivers.results.saving import encode_morphism, fields_of
from quivers.syntax.parser import parse_with_source

_PROBES = 4


class Checkpoint:
    """For a `with` statement. `seed` is the stored one, unless the call `has_seed`.

    `settings` have the `call`, which is "fit" or "MCMC", and all else that decides the draws, by the user's names. It
    may sample until so many `seconds` after it `began`, which is by `time.monotonic`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        plain: Posterior,
        kernel: NUTSKernel,
        settings: Mapping[str, Any],
        num_samples: int | None,
        seed: int,
        has_seed: bool,
        began: float = 0.0,
        seconds: float = math.inf,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InferenceError(f"`checkpoint` must be the path of a file, not {path!r}.")
        self.file, self.plain, self.kernel, self.call = CheckpointFile(path), plain, kernel, settings["call"]
        self.seed, self._began, self._seconds = seed, began, seconds
        self._settings, self._has_seed = {**settings, **asdict(kernel)}, has_seed
        self._wanted, self._has_grown = num_samples, False

    def __enter__(self) -> Self:
        file = self.file.__enter__()
        try:
            self._open()
        except BaseException:
            file.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.file.__exit__()

    def _open(self) -> None:
        file, binding = self.file, self.plain.binding
        header = {
            "model": encode_morphism(cast(Morphism, binding.morphism)),
            "dataset": fields_of(binding.dataset),
            "first_params": _params(self.plain),
            "seed": self.seed,
            "settings": self._settings,
            "code": _code_digest(),
            # A file holds no Python functions, so only what they compute can show that one has changed.
            "probes": _probes(self.plain) if binding.instance.has_host_calls else np.empty(0),
        }
        if (stored := file.get("header")) is None:
            file.write("header", 0, stored := header)
            file.write("goals", 0, [self._wanted])
            file.commit()
        self.seed, self._goals = self.seed if self._has_seed else stored["seed"], [*file.read("goals")]
        last, found = self._goals[-1], _differences(stored, header | {"seed": self.seed})
        if self._wanted not in self._goals:
            most = max([last or 0, *(file.read("result", goal)["length"] for goal in file.numbers("result"))])
            if self._wanted is None or self._wanted < most:
                found.append(
                    f"other settings: `num_samples` was {last}, and is now {self._wanted}"
                    + f", fewer than its {most:,} draws in each chain" * (self._wanted is not None and most != last)
                )
        if found:
            raise InferenceError(
                f"The checkpoint {file.name} is of {'; and of '.join(found)}. It was left as it is.",
                hint="Repeat the call that wrote it, or use another path. `load_result` reads the draws that it has.",
            )
        if (self._wanted or 0) > (last or 0):
            self._goals.append(self._wanted)
        # A step may take longer than a call has. So a call that recorded nothing leaves its time to the next.
        self.credit = file.get("credit") or 0.0

    @property
    def num_samples(self) -> Any:
        """What the first call asked for. A larger number extends that run."""
        return self._goals[0]

    @property
    def learnt(self) -> Any:
        """What was given to `keep_params`, if anything has been."""
        return (self.file.get("params") or {}).get("learnt")

    def keep_params(self, plain: Posterior, learnt: Any = None) -> None:
        """`plain` has the `param`s that are to be sampled under."""
        self.plain = plain
        if not self.file.numbers("params"):
            self.file.write("params", 0, {"values": _params(plain), "learnt": learnt})
            self.file.commit()

    def run(self, sample: Callable[[float], Result], workers: Workers) -> Result:
        """`sample` makes the call's own result, by a deadline."""
        file, deadline = self.file, self._began + self._seconds + self.credit
        goal = next(at for at, count in enumerate(self._goals) if not self._wanted or (count or 0) >= self._wanted)
        if goal in file.numbers("result"):
            return self._finished(goal, sample, workers)
        while True:
            journal, began = Journal(file, deadline), time.monotonic()
            try:
                with recording(journal):
                    result = self._reach(goal, sample, workers, journal)
                if not journal.is_replaying:
                    break
            except OutOfStep:
                pass
            file.rollback()
            if journal.is_stopped:  # It had not caught up, which is no reason to give less than the last call did.
                deadline = time.monotonic() + 2 * (time.monotonic() - began) + self._seconds
            else:
                self._rebase()
        self._has_grown |= journal.has_grown or not journal.is_stopped
        self.leave_time()
        if journal.is_stopped and not result.converged:
            result.notes = [*result.notes, f"Repeat the call to go on from the checkpoint {file.name}."]
        return result

    def _finished(self, goal: int, sample: Callable[[float], Result], workers: Workers) -> Result:
        """The stored result. Only a replay gives the chains as they were tuned, and that can wait for an extension."""
        result, header, path = self._stored(goal), self.file.checksums("header"), self.file.path
        if not isinstance(stored := result.continuation, Continuation):  # Several modes go on only as they were.
            return self._replayed(goal, sample, workers) or result
        for step in self.file.numbers("step"):
            self.file.read("step", step)  # Damage is reported now, and not passed over by an extension.

        def replay() -> Continuation | None:
            if not is_checkpoint(path):
                return None
            later = copy.copy(self)
            with suppress(QuiversError), CheckpointFile(path, writes=False) as later.file:
                is_same = later.file.checksums("header") == header and goal in later.file.numbers("result")
                if is_same and (found := later._replayed(goal, sample, workers)):
                    return replace(cast(Continuation, found.continuation), witnesses=stored.witnesses)
            return None

        result.continuation = replace(stored, replay=replay)
        return result

    def _replayed(self, goal: int, sample: Callable[[float], Result], workers: Workers) -> Result | None:
        """A finished result, unless this release or processor computes differently."""
        journal = Journal(self.file, math.inf)
        with suppress(OutOfStep), recording(journal):
            return self._reach(goal, sample, workers, journal)
        return None

    def leave_time(self) -> None:
        """To the next call, unless this one has recorded something."""
        credit = 0.0 if self._has_grown else max(time.monotonic() - self._began, self.credit)
        if credit != self.credit:
            self.file.write("credit", 0, credit)
        self.file.commit()

    def _reach(self, goal: int, sample: Callable[[float], Result], workers: Workers, journal: Journal) -> Result:
        file, deadline = self.file, journal.deadline
        if (own := file.get("journal")) is None:
            file.write("journal", 0, own := {"code": _code_digest(), "base": None})
        base = own["base"]
        if own["code"] != _code_digest() or (base and goal < base["goal"]):
            raise OutOfStep
        if goal >= len(file.read("goals")):
            file.write("goals", 0, self._goals)
            file.commit()
        result = self._stored(base["result"], base["length"]) if base else sample(deadline)
        for at in range(base["goal"] if base else 0, goal + 1):
            is_unchecked = bool(base) and at == base["goal"] and base["result"] is None
            before = result
            count = (self._goals[at] or 0) - result.shape[1]
            if is_unchecked or (at and count > 0):
                result = self._extended(result, max(count, 0), workers, deadline, not at and self.call == "fit")
            if journal.is_stopped:
                break
            if at not in file.numbers("result"):
                if journal.is_replaying:
                    raise OutOfStep
                self._finish(at, result, before if at or base else None)
        return result

    def _extended(self, result: Result, count: int, workers: Workers, deadline: float, until_mixed: bool) -> Result:
        while True:
            if (continuation := cast(Continuation | None, result.continuation)) is None:
                raise self._cannot_go_on()
            result, findings = continuation.extend(result, count, workers, deadline)
            count = next_count(findings, most_draws(self.plain, result.shape[0])) * until_mixed
            if not count or findings.improper or time.monotonic() > deadline:
                return result

    def _finish(self, goal: int, result: Result, before: Result | None) -> None:
        """The draws were stored as they came, but not yet as the result has them: relabelled, or shared out."""
        continuation, same = cast(Continuation | None, result.continuation), 0
        if before and all(torch.equal(before[name], result[name][:, : before.shape[1]]) for name in result.latents):
            same = before.shape[1]
        chains = continuation.chains if continuation else self.kernel
        kernel = chains if isinstance(chains, NUTSKernel) else chains.kernel
        can_go_on = continuation is not None and not isinstance(chains, WeighedModes)
        run = fields_of(result.run)
        self.file.write_draws(same, result, run.pop("statistics"), sampler_record(result.run, kernel, can_go_on), same)
        record = {"length": result.shape[1], "run": run, "passing": (), "is_searched": False}
        if continuation:
            record |= {"passing": continuation.passing, "is_searched": continuation.is_searched}
        self.file.write("result", goal, record)
        self.file.commit()

    def _rebase(self) -> None:
        """Drop the journal, and keep every draw."""
        file, finished, base = self.file, self.file.numbers("result"), None
        if blocks := file.numbers("draws"):
            last = file.read("draws", blocks[-1])
            if not last["sampler"]["can_go_on"]:
                raise self._cannot_go_on()
            length = blocks[-1] + last["statistics"]["energy"].shape[1]
            base = {"goal": len(finished), "result": file.whole_result(), "length": length}
        file.delete("step")
        file.write("journal", 0, {"code": _code_digest(), "base": base})
        file.commit()

    def _cannot_go_on(self) -> InferenceError:
        return InferenceError(
            f"The chains in {self.file.name} cannot go on: the posterior is improper, or has several modes that "
            "another release or kind of processor sampled.",
            hint="`load_result` reads the draws that it has. To sample again, use another path.",
        )

    def _stored(self, number: int | None, length: int | None = None) -> Result:
        record, binding = self.file.read_result(number, length), self.plain.binding
        latents = {
            site.name: torch.from_numpy(record["latents"][site.name]).flatten(0, 1).to(binding.device)
            for site in binding.model.latents
        }
        params = {array.node.attr: x.detach().clone() for array, x in binding.param_values().items()}
        run = RunRecord(**record["run"] | {"backend": self.plain.backend})
        result = Result(Draws(binding, record["shape"], latents, params, self.seed), run)
        if chains := chains_of(record, self._settings):
            result.continuation = Continuation.of_record(chains).witnessed(result, self.plain)
        return result


def _params(plain: Posterior) -> dict[str, np.ndarray]:
    return {array.node.attr: x.numpy(force=True) for array, x in plain.binding.param_values().items()}


def _probes(plain: Posterior) -> np.ndarray:
    return plain.evaluate(np.random.default_rng(0).uniform(-1, 1, (_PROBES, plain.dimension)))[0]


@functools.cache
def _code_digest() -> str:
    """A version number would miss the changes between two releases."""
    files = sorted(Path(__file__).parents[1].rglob("*.*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.suffix in (".py", ".qvr"))).hexdigest()


def _differences(stored: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Each completes "The checkpoint is of …". What only one of them has is another release's, and is left out."""
    found, (was, now) = [], (each["model"] for each in (stored, new))
    sources = [
        [file["source"] for file in model["files"] if not str(file["path"]).startswith("quivers/library/")]
        for model in (was, now)
    ]
    is_same_code = sources[0] == sources[1] or [*map(_tokens, sources[0])] == [*map(_tokens, sources[1])]
    if not (is_same_code and _is_same(was["arrow"], now["arrow"])):
        found.append("another model: the program's text differs")
    elif names := _differing(was["modules"], now["modules"], "weights"):
        found.append(f"another model: the weights of {names} differ")
    elif names := _differing(stored["first_params"], new["first_params"]):
        found.append(f"another model: the values of {names} differ")
    was, now = stored["dataset"], new["dataset"]
    if found:  # Another program reads other columns. A drafted one differs because the data do.
        shared = was["values"].keys() & now["values"].keys()
        before, after = ({key: each["values"][key] for key in sorted(shared)} for each in (was, now))
        names = _differing(before, after)
    else:
        parts = (_differing(was[part], now[part]) for part in ("values", "coordinates", "levels", "sizes", "axes"))
        names = next(filter(None, parts), "")
    found += [f"other data: they differ in {names}"] * bool(names)
    is_comparable = not found and stored["code"] == new["code"]
    if is_comparable and not np.allclose(stored["probes"], new["probes"], 1e-6, equal_nan=True):
        found.append("another model: a Python function that it calls gives other values")
    was, now = (each["settings"] | {"seed": each["seed"]} for each in (stored, new))
    if was["call"] != now["call"]:
        return [*found, f"a call of `{was['call']}`, not `{now['call']}`"]
    changes = [f"`{name}` was {was[name]!r}, and is now {x!r}" for name, x in now.items() if was.get(name, x) != x]
    return found + [f"other settings: {'; '.join(changes)}"] * bool(changes)


def _tokens(source: str) -> list[str]:
    """Comments and spacing are no part of a model. A line's end, and a change of indentation, count by their kind."""
    try:
        tokens = parse_with_source(source, "")[1].tokens
    except ParseError:  # Another release read it.
        return [source]
    words = [token.strip() or token.type for token in tokens]
    return [word for before, word in itertools.pairwise(["_NEWLINE", *words]) if not word == before == "_NEWLINE"]


def _differing(was: Mapping[str, Any], now: Mapping[str, Any], part: str | None = None) -> str:
    was, now = ({name: x[part] if part else x for name, x in each.items()} for each in (was, now))
    return ", ".join(f"`{name}`" for name in {**was, **now} if not _is_same(was.get(name), now.get(name)))


def _is_same(one: Any, other: Any) -> bool:
    """But for what storing does: a list becomes a tuple."""
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return one is not None and other is not None and np.array_equal(one, other, equal_nan=True)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return not _differing(one, other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other)
