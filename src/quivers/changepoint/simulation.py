"""Draw a series from a segment program or the default model, and a hazard."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import Evaluator, to_sorted
from quivers.backends.torch_rules import lay_out
from quivers.changepoint.compiled.run_lengths import PAGE
from quivers.changepoint.default_offline import DefaultPosterior
from quivers.changepoint.default_simulation import Sources, draw_columns
from quivers.changepoint.hazards import Hazard, HazardTable, as_hazard
from quivers.changepoint.offline import Segmentation
from quivers.changepoint.program import Outline, ProgramModel
from quivers.changepoint.segments import AGE, Segment, pickled_by_value
from quivers.changepoint.translation import CurrentRow, on_one_row
from quivers.errors import CheckError, QuiversError
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import maximum, where
from quivers.ir.ops import earlier
from quivers.model.model import Model, Site, Steps
from quivers.morphism.simulate import simulate as simulate_sites
from quivers.torch_state import seed_or_default, seeded
from quivers.util import require_count


@pickled_by_value
@dataclass(frozen=True)
class Simulation:
    """`values` is a tensor, or a dict for a program that observes several names. `segments` hold the drawn latents."""

    values: Any
    changepoints: list[int]
    segments: list[Segment]


def simulate(model: Any, length: int, hazard: Any = None, data: Any = None, seed: int | None = None) -> Simulation:
    """`data` holds the program's other columns, by name. A program that reads its own `prev` starts from zeros.

    None is the default model of one column. A result of `segment` is that of its columns, with all that it learnt.
    Without a hazard, they change as often as it learnt that they do.
    """
    require_count("length", length, 1)
    if model is None or isinstance(model, Segmentation):
        if data is not None:
            raise QuiversError("`data` is for a segment program, and the default model reads no other columns.")
        with seeded(seed_or_default(seed), torch.device("cpu")), torch.no_grad():
            return _draw_default(model, length, hazard)
    outline = Outline(model)
    named = outline.unobserved(data, length)
    fitted = outline.fit_to(named)
    with seeded(seed_or_default(seed), torch.device("cpu")), torch.no_grad():
        changes = _draw_changes(as_hazard(hazard), length)
        return _draw_values(fitted, fitted.table(named), changes)


def _draw_default(result: Segmentation | None, length: int, hazard: Any) -> Simulation:
    sources, hazards, paces = Sources(), HazardTable(as_hazard(hazard)), [1.0]
    if result is not None:
        if not isinstance(posterior := result.lattice, DefaultPosterior):
            raise QuiversError("This segmentation is by a segment program.", hint="Pass the program itself.")
        sources = Sources.like(posterior._readings, posterior.times, posterior.noises, posterior._hazards)
        # As in learning, a hazard that the user chose keeps its pace.
        hazards = posterior._hazards if hazard is None else hazards
        paces = [noise.pace if hazard is None else 1.0 for noise in posterior.noises]
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    own = [_draw_changes(hazards.hazard, length, pace / len(paces)) for pace in paces]
    *arrays, changes = draw_columns(sources, own, length, hazards.typical, rng)
    values, truth = (torch.from_numpy(each).squeeze(-1) for each in arrays)
    segments = [
        Segment(start, stop, dict(zip(("level", "slope", "sd"), truth[start].clone(), strict=True)))
        for start, stop in pairwise([0, *changes, length])
    ]
    return Simulation(values, changes, segments)


def _draw_changes(hazard: Hazard, length: int, exposure: float = 1.0) -> list[int]:
    """Each step meets the hazard `exposure` times."""
    changes, position = [0], 0
    while position < length:
        lengths = torch.arange(1, PAGE + 1, dtype=torch.float64) + (position - changes[-1])
        ends = torch.nonzero(torch.rand(PAGE, dtype=torch.float64) < 1 - (1 - hazard(lengths)) ** exposure)
        position += int(ends[0]) + 1 if len(ends) else PAGE
        if len(ends) and position < length:
            changes.append(position)
    return changes[1:]


def _draw_values(fitted: ProgramModel, table: np.ndarray, changes: list[int]) -> Simulation:
    """Each segment is one draw of the program, given its other columns and the rows before it."""
    row = fitted.program
    for score in row.model.scores:
        raise CheckError("A segment program with a `score` cannot be simulated.", score.span)
    sites = [on_one_row(site, row) for site in row.model.sites]
    latents, observed = ([site for site in sites if site.kind == kind] for kind in ("latent", "observed"))
    by_row = [site for site in sites if site.kind != "latent"]
    bound = functools.cache(lambda time: _Bound(_segment_model(time, latents, by_row, row), fitted.constants))
    memory, segments = fitted.empty_memory(), []
    for start, stop in pairwise([0, *changes, len(table)]):
        time, part = replace(row.time, size=stop - start), table[start:stop]
        rows, given = fitted.recursion.variables(torch.from_numpy(fitted.rows(part, memory, start)[0])), {}
        for raw in row.columns_read:
            # Priors read the segment's first row, and observations read each.
            given[raw.attr] = rows[raw.attr][:1]
            given[_along(time, raw).attr] = to_sorted(rows[raw.attr][None], (time, *raw.axes))
        drawn = simulate_sites(bound(time), 1, given)
        for site in observed:
            values = _as_declared(drawn[site.name], (time, *site.value.axes))
            part[:, fitted.observed[site.name]] = values.reshape(len(part), -1).numpy()
        parameters = {site.name: _as_declared(drawn[site.name], site.value.axes) for site in latents}
        segments.append(Segment(start, stop, parameters))
        memory = fitted.rows(part, memory, start)[1]
    series = {
        site.name: torch.tensor(table[:, fitted.observed[site.name]]).reshape(-1, *ir.shape(site.value.axes))
        for site in observed
    }
    return Simulation(series if len(series) > 1 else series.popitem()[1], changes, segments)


class _Bound(NamedTuple):
    model: Model
    evaluator: Evaluator

    def params(self) -> dict[str, Tensor]:
        """None are variables, as the evaluator holds them as data."""
        return {}


def _segment_model(time: Axis, latents: Sequence[Site], by_row: Sequence[Site], row: CurrentRow) -> Model:
    """One row's indices and observations, along a segment. They read each other's rows as soon as there are any."""
    model = Model(sites=list(latents))
    values = {site.name: ir.variable(site.name, (time, *site.value.axes)) for site in by_row}
    columns = {AGE: ir.iota(time)} | {site.value.node: values[site.name] for site in by_row if site.kind == "index"}
    for raw, (key, lag) in row.columns_read.items():
        if key in values and lag:
            index = maximum(earlier(time, lag), 0.0)
            model.lags[index] = Steps(time), lag
            columns[raw] = where(ir.iota(time) < lag, _along(time, raw), ir.gather(values[key], {time: index}))
        else:
            columns[raw] = values.get(key, _along(time, raw))
    for site in by_row:
        inputs, value = site.distribution.inputs, Array(values[site.name], (time, *site.value.axes))
        moved = dict(zip(inputs, graph.substitute(inputs, columns), strict=True))
        distribution = site.distribution.map(moved.__getitem__, value.axes)
        model.sites.append(Site(site.name, site.kind, value, distribution, site.span, range=site.range))
    return model


def _along(time: Axis, raw: Node) -> Node:
    """The variable that holds one of a row's variables at every row."""
    return ir.variable(f"{raw.attr} by row", (time, *raw.axes))


def _as_declared(values: Tensor, axes: Axes) -> Tensor:
    return lay_out(values, ir.union(axes), axes)[0]
