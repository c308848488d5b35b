"""Work on a whole series, with hindsight: segment it, learn the hazard and the prior from its evidence, and plot it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from quivers.backends.torch import Evaluator
from quivers.changepoint.approximation import ApproximateRecursion
from quivers.changepoint.compiled.run_lengths import PAGE
from quivers.changepoint.default_offline import DefaultPosterior
from quivers.changepoint.effects import Change
from quivers.changepoint.figure import draw
from quivers.changepoint.filter import Lattice
from quivers.changepoint.findings import program_change
from quivers.changepoint.hazards import Hazard, HazardTable, as_hazard, hazard_for_series
from quivers.changepoint.program import Outline, ProgramModel
from quivers.changepoint.segments import Recursion, Segment, pickled_by_value, rows_from_start
from quivers.changepoint.series import periods_by, refuse_for_programs
from quivers.changepoint.times import Timeline, without_time
from quivers.data.containers import Column
from quivers.dsl.loader import as_morphism
from quivers.errors import DataError, QuiversError
from quivers.files import render
from quivers.torch_state import seed_or_default
from quivers.util import cached_property, require_count

# Segments less probable than this add nothing to the gradient.
_NEGLIGIBLE = 1e-12
# Where each segment's gradient is costly, those less probable than this are sampled.
_SAMPLED = 0.02
# A program takes a gap as missing values, up to about this many for each value that it has.
_MOST_MISSING = 10


@pickled_by_value
class Segmentation:
    """`changepoints` is the most probable segmentation. `probability[t]` is that of a new segment starting at t."""

    def __init__(
        self, lattice: Lattice | DefaultPosterior, series: np.ndarray, timeline: Timeline | None = None
    ) -> None:
        self._timeline = timeline
        self.lattice, self.series, self.log_evidence = lattice, series, lattice.log_evidence
        changes, boundaries = lattice.solution
        self.changepoints, self.probability = list(changes), torch.tensor(boundaries[:-1])
        self.probability[0] = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Segmentation, (self.lattice, self.series, self._timeline)

    @property
    def times(self) -> list[str] | None:
        """The time of each value as it was written, if the series has times."""
        return self._timeline.written if self._timeline else None

    def __repr__(self) -> str:
        return f"Segmentation({len(self.probability)} values, changepoints={self.changepoints})"

    @cached_property
    def segments(self) -> list[Segment]:
        means = self.lattice.means
        edges = pairwise([0, *self.lattice.solution[0], len(self.probability)])
        return [Segment(*edge, {name: x[at].clone() for name, x in means.items()}) for at, edge in enumerate(edges)]

    @cached_property
    def changes(self) -> list[Change]:
        """Each change with the probability of any within 5 steps, and what it did."""
        found = [(at, float(self.lattice.nearby[at])) for at in self.lattice.solution[0]]
        if isinstance(self.lattice, Lattice):
            model, sides = self.lattice.model, pairwise(np.split(self.lattice.rows, self.lattice.solution[0]))
            return [program_change(model, at, p, *rows) for (at, p), rows in zip(found, sides, strict=True)]
        return [self.lattice.change(*each) for each in found]

    @property
    def seasons(self) -> list[list[float]]:
        """For each column, the periods of the seasons that the default model took out."""
        noises = [] if isinstance(self.lattice, Lattice) else self.lattice.noises
        return [noise.periods for noise in noises]

    def probability_near(self, index: int, within: int = 5) -> float:
        """The expected number of changes within so many steps of an index, or 1 if that is more."""
        return min(self.probability[max(index - within, 0) : index + within + 1].sum().item(), 1.0)

    def sample(self, count: int = 1, seed: int | None = None) -> list[list[int]]:
        """Posterior draws of the change points."""
        require_count("count", count, 0)
        return self.lattice.sample(count, np.random.default_rng(seed_or_default(seed)))

    def plot(
        self,
        path: Any = None,
        times: Any = None,
        title: str | None = None,
        *,
        names: Sequence[str] = (),
        marks: Any = None,
    ) -> Any:
        """A Matplotlib figure of the series and its run-length posterior, saved to `path` if one is given.

        `names` are those of the columns. `marks` maps the changes to show to their labels.
        """
        names = names or (() if isinstance(self.lattice, Lattice) else self.lattice._columns.keys)
        return render(lambda: draw(self, self._timeline if times is None else times, title, names, marks), path)


@pickled_by_value
class _WithoutGaps(Segmentation):
    """A segmentation whose gaps were filled with missing rows, seen by the rows that were given."""

    def __init__(self, filled: Segmentation, places: np.ndarray, timeline: Timeline) -> None:
        self._filled, self._places, self._timeline = filled, places, timeline
        # For each filled row and their end, the first given row from there on.
        self._rows = np.searchsorted(places, np.arange(places[-1] + 2))
        self.lattice, self.series, self.log_evidence = filled.lattice, filled.series[places], filled.log_evidence
        self.changepoints = self._given(filled.changepoints)
        self.probability = torch.from_numpy(np.bincount(self._rows[:-1], filled.probability.numpy()).clip(max=1.0))

    def __reduce__(self) -> tuple[Any, ...]:
        return _WithoutGaps, (self._filled, self._places, self._timeline)

    def _given(self, places: list[int]) -> list[int]:
        return np.unique(self._rows[places]).tolist()

    @cached_property
    def segments(self) -> list[Segment]:
        found = (
            replace(x, start=int(self._rows[x.start]), stop=int(self._rows[x.stop])) for x in self._filled.segments
        )
        return [each for each in found if each.start < each.stop]

    @cached_property
    def changes(self) -> list[Change]:
        effects = {int(self._rows[each.index]): each.effects for each in self._filled.changes}
        return [Change(at, self.probability_near(at), own) for at, own in effects.items()]

    def sample(self, count: int = 1, seed: int | None = None) -> list[list[int]]:
        return [*map(self._given, self._filled.sample(count, seed))]

    def plot(self, path: Any = None, times: Any = None, title: str | None = None, **options: Any) -> Any:
        if marks := options.get("marks"):
            options["marks"] = {int(self._places[at]): label for at, label in marks.items()}
        rows = self._rows[:-1]
        times = (self._timeline and self._timeline.take(rows)) if times is None else np.asarray(times)[rows]
        return self._filled.plot(path, times, title, **options)


def segment(
    values: Any,
    model: Any = None,
    hazard: Any = None,
    *,
    exact: bool = False,
    season: Any = None,
    elapsed: Any = None,
    time: Any = None,
) -> Segmentation:
    """The posterior over segmentations. Without a hazard, the prior expects two changes in the series.

    For the default model, `season` gives periods in steps, or is False for none. `elapsed` gives for each value the
    steps since the one before it. Those come from `time`, which is the times or the name of their column, and with
    which a season may be a duration such as "1d". By default a table's times are found, and False says it has none.
    A program takes times only from `time`, and their gaps as missing values.
    """
    if model is None:
        values, timeline = without_time(values, time)
        season = periods_by(timeline.clock if timeline else None, season)
        elapsed = timeline.elapsed() if timeline and elapsed is None else elapsed
        posterior = DefaultPosterior(values, hazard, exact, season, elapsed)
        return Segmentation(posterior, posterior.series, timeline)
    refuse_for_programs(season=season, elapsed=elapsed)
    if time is not None and (timeline := without_time(values, time)[1]):
        gaps = timeline.elapsed(by_wall=False)
        return _WithoutGaps(*with_gaps(Outline(model), values, hazard, gaps, exact), timeline)
    fitted = Outline(model).fit_to(values)
    table = fitted.table(values)
    lattice = Lattice(fitted, rows_from_start(fitted, table), hazard_for_series(hazard, len(table)), exact, values)
    return Segmentation(lattice, np.hstack([table[:, columns] for columns in fitted.observed.values()]))


def with_gaps(
    outline: Outline, values: Any, hazard: Any, elapsed: np.ndarray | None, exact: bool = False
) -> tuple[Segmentation, np.ndarray]:
    """A program's segmentation with missing rows in the gaps, and the places of the given rows."""
    model = outline.fit_to(values)
    table = model.table(values)
    if elapsed is not None and len(elapsed) != len(table):
        raise DataError(f"There are {len(elapsed):,} times, but the series has {len(table):,} values.")
    steps = np.ones(len(table)) if elapsed is None else elapsed.round().clip(1)
    steps = steps.clip(max=_MOST_MISSING * len(table) // max(int((steps > _MOST_MISSING).sum()), 1))
    places = steps.astype(np.int64).cumsum() - 1
    filled = np.full((places[-1] + 1, table.shape[1]), np.nan)
    filled[places] = table
    # Only to say where a row is at fault.
    following = np.searchsorted(places, np.arange(len(filled)))
    lines = [
        replace(x, lines=x.lines[following])
        for x in (values.values() if isinstance(values, dict) else ())
        if isinstance(x, Column) and x.lines is not None and len(x.lines) == len(places)
    ]
    rows, hazard = rows_from_start(model, filled), hazard_for_series(hazard, len(filled))
    lattice = Lattice(model, rows, hazard, exact, next(iter(lines), None))
    return Segmentation(lattice, np.hstack([filled[:, columns] for columns in model.observed.values()])), places


def log_evidence(
    values: Any, model: Any = None, hazard: Any = None, *, exact: bool = False, season: Any = None
) -> Tensor:
    """What `OnlineDetector.run` gives, with first derivatives in the program's `param`s and the hazard's parameters.

    For the default model it is what `segment` gives. The derivatives hold each column's seasons and noise as learnt.
    """
    hazard = as_hazard(hazard)
    if model is None:
        posterior = segment(values, None, hazard, exact=exact, season=season).lattice
        return _default_evidence(cast(DefaultPosterior, posterior), hazard)
    refuse_for_programs(season=season)
    fitted = Outline(model).fit_to(values)
    return _differentiable(
        Lattice(fitted, rows_from_start(fitted, fitted.table(values)), hazard, exact, values), hazard
    )


def _default_evidence(posterior: DefaultPosterior, hazard: Hazard) -> Tensor:
    """Each column has its share of the hazard, and meets it at every step of the gaps too."""
    count, width = posterior.series.shape
    exposure = (posterior.times[-1] - posterior.times[0] + 1) / (count * width)
    # Shared changes come at the mean hazard up to a segment's median length.
    median = min(math.ceil(math.log(2) / HazardTable(hazard).typical), PAGE - 1)
    going_on = hazard.logs(torch.arange(1, median + 1, dtype=torch.float64))[1].clamp(min=-30.0)
    expected = posterior.shared_score * (-torch.expm1(going_on.mean())).clamp(min=1e-12).log()
    for lattice in posterior.own_lattices() if torch.is_grad_enabled() else ():
        starts, lengths, chances = lattice.segments(_NEGLIGIBLE)
        expected = expected + _lengths_term(hazard, lengths, chances, starts + lengths == count, exposure)
    return posterior.log_evidence + (expected - expected.detach())


def _differentiable(lattice: Lattice, hazard: Hazard) -> Tensor:
    """By Fisher's identity, the derivatives are the posterior mean of those of each segment's own log probability."""
    fitted, rows = lattice.model, lattice.rows
    starts, lengths, chances = lattice.segments(_NEGLIGIBLE)
    expected = _lengths_term(hazard, lengths, chances, is_cut_off=starts + lengths == len(rows))
    if isinstance(fitted, ProgramModel) and any(x.requires_grad for x in fitted.params().values()):
        evaluator, recursion = Evaluator(fitted.params()), fitted.recursion
        if isinstance(recursion, ApproximateRecursion):
            if torch.is_grad_enabled():
                expected = expected + _approximated_term(recursion, fitted, lattice, starts, lengths, chances)
            recursion = recursion.conjugate
        if recursion.forecasts:
            expected = expected + _values_term(recursion, evaluator, torch.from_numpy(rows), starts, lengths, chances)
    return lattice.log_evidence + (expected - expected.detach())


def _lengths_term(
    hazard: Hazard, lengths: np.ndarray, chances: np.ndarray, is_cut_off: np.ndarray, exposure: float = 1.0
) -> Tensor:
    endings = np.bincount(lengths, chances * ~is_cut_off)[1:]
    survivals = np.append(np.bincount(lengths, chances)[:1:-1].cumsum()[::-1], 0.0)
    logs = torch.cat(hazard.logs(torch.arange(1, len(endings) + 1, dtype=torch.float64)))
    counts = torch.from_numpy(np.concatenate([endings, exposure * survivals]))
    return counts[counts > 0] @ logs[counts > 0]


def _values_term(
    recursion: Recursion,
    evaluator: Evaluator,
    rows: Tensor,
    starts: np.ndarray,
    lengths: np.ndarray,
    chances: np.ndarray,
) -> Tensor:
    """All starts advance together, so the loop is only as long as the longest plausible segment."""
    longest = np.zeros(len(rows), np.int64)
    np.maximum.at(longest, starts, lengths)
    # Longest first, so that the runs that go on are always the first few.
    order = np.argsort(-longest, kind="stable")[: np.count_nonzero(longest)]
    by_length = np.split(np.argsort(lengths), np.bincount(lengths).cumsum()[1:-1])
    # For each start: the probability of a segment from there that is longer than the age.
    lasting = np.bincount(starts, chances, len(rows))
    statistics, steps = recursion.start(evaluator, rows[order]), []
    for age, ending in enumerate(by_length):
        order = order[longest[order] > age]
        steps.append((rows[order + age], statistics[: len(order)], torch.from_numpy(lasting[order])))
        statistics = recursion.absorb(evaluator, *steps[-1][:2])
        lasting[starts[ending]] -= chances[ending]
    all_rows, all_statistics, weights = map(torch.cat, zip(*steps, strict=True))
    return weights @ recursion.score(evaluator, all_rows, all_statistics)


def _approximated_term(
    recursion: ApproximateRecursion,
    fitted: ProgramModel,
    lattice: Lattice,
    starts: np.ndarray,
    lengths: np.ndarray,
    chances: np.ndarray,
) -> Tensor:
    """Linear in the `param`s. Each segment is differentiated at once, so that memory holds only one."""
    params = fitted.params()
    leaves = {name: x.detach().requires_grad_() for name, x in params.items()}
    # Systematic sampling, in an order that keeps like segments together.
    order = np.lexsort((starts, np.log2(lengths).round()))
    sampled = np.diff(np.round(np.where(chances < _SAMPLED, chances, 0.0)[order].cumsum() / _SAMPLED), prepend=0.0)
    weights = np.where(chances[order] < _SAMPLED, sampled * _SAMPLED, chances[order])
    blank = lattice.rows[:1].copy()
    for columns in fitted.observed.values():
        blank[:, 1:][:, columns] = np.nan
    prior = recursion.before(fitted.constants, torch.from_numpy(blank))
    for at, weight in zip(order[weights > 0], weights[weights > 0], strict=True):
        rows = lattice.rows[starts[at] : starts[at] + lengths[at]]
        arguments = torch.from_numpy(rows), torch.from_numpy(lattice.statistics_of(rows)[None])
        term = float(weight) * recursion.expected_log_density(Evaluator(leaves), *arguments, prior)
        if term.requires_grad:
            term.backward()
    slopes = ((params[name] * leaf.grad).sum() for name, leaf in leaves.items() if leaf.grad is not None)
    return sum(slopes, torch.zeros((), dtype=torch.float64))


def learn(
    values: Any,
    model: Any = None,
    hazard: Any = None,
    *,
    steps: int = 30,
    parameters: Iterable[Tensor] | None = None,
    season: Any = None,
) -> float:
    """Maximise the evidence in place with L-BFGS, and give its logarithm.

    By default it moves the program's `param`s and the hazard's parameters.
    """
    model = None if model is None else as_morphism(model)
    owners = [model, hazard]
    first = log_evidence(values, model, hazard, season=season)
    if parameters is None:
        parameters = (x for owner in owners if isinstance(owner, torch.nn.Module) for x in owner.parameters())
    tensors = [x for x in parameters if x.requires_grad]
    if not tensors:
        hint = "Pass a `ConstantHazard`, a program with a `param`, or the tensors to move as `parameters`."
        raise QuiversError("There is nothing to learn.", hint=hint)
    optimiser = torch.optim.LBFGS(tensors, max_iter=steps, tolerance_change=1e-5, line_search_fn="strong_wolfe")
    untried = [first]

    def loss() -> Tensor:
        optimiser.zero_grad()
        try:
            value = -(untried.pop() if untried else log_evidence(values, model, hazard, season=season))
        except QuiversError:  # The step left the valid priors or hazards. A worse loss turns the line search back.
            return 1.0 - first.detach()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    with torch.no_grad():
        return log_evidence(values, model, hazard, season=season).item()
