"""Draw a series from a segment program and a hazard."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch_rules import lay_out
from quivers.changepoint.compiled.run_lengths import PAGE
from quivers.changepoint.hazards import Hazard, as_hazard
from quivers.changepoint.program import Outline, ProgramModel
from quivers.changepoint.segments import Segment, pickled_by_value
from quivers.changepoint.translation import AGE, on_one_row
from quivers.model.model import Site
from quivers.morphism.simulate import draw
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
    """`data` holds the program's other columns, by name. A program that reads its own `prev` starts from zeros."""
    require_count("length", length, 1)
    outline = Outline(model)
    named = outline.unobserved(data, length)
    fitted = outline.fit_to(named)
    with seeded(seed_or_default(seed), torch.device("cpu")), torch.no_grad():
        changes = _draw_changes(as_hazard(hazard), length)
        return _draw_values(fitted, fitted.table(named), changes)


def _draw_changes(hazard: Hazard, length: int) -> list[int]:
    changes, position = [0], 0
    while position < length:
        lengths = torch.arange(1, PAGE + 1, dtype=torch.float64) + (position - changes[-1])
        ends = torch.nonzero(torch.rand(PAGE, dtype=torch.float64) < hazard(lengths))
        position += int(ends[0]) + 1 if len(ends) else PAGE
        if len(ends) and position < length:
            changes.append(position)
    return changes[1:]


def _draw_values(model: ProgramModel, table: np.ndarray, changes: list[int]) -> Simulation:
    sites = [on_one_row(site, model.program) for site in model.program.model.sites]
    observed = [site for site in sites if site.kind == "observed"]
    memory, segments = model.empty_memory(), []
    for start, stop in pairwise([0, *changes, len(table)]):
        first = model.recursion.variables(torch.from_numpy(model.rows(table[start : start + 1], memory, start)[0]))
        latents: dict[str, Tensor] = {}
        drawn = {}
        for site in (site for site in sites if site.kind == "latent"):
            latents[site.name] = draw(model.constants, site, site.distribution, first | latents, 1)
            drawn[site.name] = _as_declared(latents[site.name], site)[0]
        segments.append(Segment(start, stop, drawn))
        # Rows that read earlier ones are drawn one at a time.
        stride = 1 if len(memory) else stop - start
        for at in range(start, stop, stride):
            part = table[at : at + stride]
            ages = {AGE.attr: torch.arange(at - start, at - start + stride, dtype=torch.float64)}
            for site in observed:
                variables = model.recursion.variables(torch.from_numpy(model.rows(part, memory, at)[0]))
                values = draw(model.constants, site, site.distribution, variables | latents | ages, stride)
                part[:, model.observed[site.name]] = _as_declared(values, site).reshape(stride, -1).numpy()
            memory = model.rows(part, memory, at)[1]
    series = {
        site.name: torch.tensor(table[:, model.observed[site.name]]).reshape(-1, *ir.shape(site.value.axes))
        for site in observed
    }
    return Simulation(series if len(series) > 1 else series.popitem()[1], changes, segments)


def _as_declared(values: Tensor, site: Site) -> Tensor:
    return lay_out(values, ir.union(site.value.axes), site.value.axes)
