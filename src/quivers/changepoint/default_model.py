"""The default segment model: a level, a line or a wandering value, with noise of unknown size and some outliers.

A row brings the reference scales that make it free of units and offset. `centre` and `width` place a Cauchy density,
from which come both outliers and each segment's first value, so the size of a jump says nothing about the noise after
it. `noise` is the prior guess at the standard deviation, and `floor` a variance that is added to every segment's own.
On a stream the scales come from the recent past, and offline from the whole series.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import median_filter, uniform_filter1d

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled.scales import MEMORY_SIZE, REACH, SMALLEST, track
from quivers.changepoint.conjugate_priors import Nodes, student_predictive, student_prior, student_step
from quivers.changepoint.filter import Lattice
from quivers.changepoint.hazards import hazard_for_series
from quivers.changepoint.segments import POSITION, Recursion, RunPredictive
from quivers.data import Need
from quivers.data.containers import is_frame, keys_of, to_column
from quivers.data.labels import show_some
from quivers.data.values import to_numbers
from quivers.distributions.continuous import Cauchy
from quivers.errors import DataError, QuiversError
from quivers.ir import Array, Axes, Axis, Node, const
from quivers.ir.functions import equal, every, exp, log, maximum, minimum, sigmoid, sqrt, where

COLUMNS = ("value", "centre", "width", "noise", "floor")
# What a run keeps for each regressor. `odds` are the log odds of that kind of segment against a level.
_REGRESSION = ("mean", "leverage", "slope", "rss", "odds")

# The guess at the noise is worth twice this many values.
_SHAPE = 1.0
# A run learns its share of outliers. This is the least, and the share is diluted by this many regular values.
_OUTLIER_CHANCE, _OUTLIER_WEIGHT = 0.01, 50.0
# A slope's prior variance is the noise's variance over this. An autocorrelation's is about 1 over it.
_STIFFNESS = 10.0
# The prior mean of a wandering value's autocorrelation.
_PERSISTENCE = 0.7
# Wandering could also explain a few steps away. So it starts at these log odds, and loses this much with each value.
_WANDER_ODDS, _WANDER_TOLL = -2.0, 0.03
# A run of fewer values than the first figure passes over one that is more standard deviations out than the second.
_YOUNG, _SUSPECT = 8.0, 3.0

# The median absolute second difference of Gaussian noise, in standard deviations.
_MEDIAN_SECOND_DIFFERENCE = 1.652
# Residuals count as independent if their autocorrelation is below this by two standard errors.
_INDEPENDENT = 0.35
# The pilot fit's floor, as a share of the series' variance. It leaves wandering in the residuals, to be measured.
_PILOT_FLOOR = 0.1
# Each spurious change hides some of the wandering, so the floor is measured again while changes keep disappearing.
_ROUNDS = 6
# A season stands out by this many standard errors.
_SEASONAL = 4.0
# Fitted segments and a finite window both hide part of the variance of averages.
_MARGIN = 3.0
# Values further out than this many standard deviations are not trusted.
_CLIP = 3.0


class _Candidate(NamedTuple):
    """What one kind of segment expects: a regression on nothing, on time, or on the previous value."""

    log_odds: Node
    precision: Nodes
    # The fitted value less the segment's mean.
    shift: Node
    # The predictive variance at precision 1.
    spread: Node


@functools.cache
def robust_recursion(count: int, wanders: bool) -> Recursion:
    """For `count` series that change together. With `wanders`, a segment may also be an autoregression."""
    series = (Axis(0, "series", 0, count),) if count > 1 else ()
    row = {name: ir.variable(name, series) for name in COLUMNS}
    regressions = [f"{kind} {name}" for kind in ("line", "wander")[: 1 + wanders] for name in _REGRESSION]
    initial = dict.fromkeys(("count", "skipped", "mean", "level rss", *regressions), const(0.0))
    initial["ratio"] = student_prior(const(_SHAPE), const(1.0))["ratio"]
    if wanders:
        initial |= {"previous": const(0.0), "wander slope": const(_PERSISTENCE), "wander odds": const(_WANDER_ODDS)}
    stats = {name: ir.variable(name, series) for name in initial}
    present = equal(row["value"], row["value"])
    log_predictive, learnt = _observe(stats, row, where(present, row["value"], row["centre"]))
    in_range = (abs(row["value"]) <= 1 / SMALLEST) & (row["width"] >= SMALLEST)
    return Recursion(
        row=[Array(POSITION, ()), *(Array(node, series) for node in row.values())],
        statistics=[Array(node, series) for node in stats.values()],
        initial=list(initial.values()),
        updated=[where(present, learnt[name], node) for name, node in stats.items()],
        log_predictive=ir.total(where(present, log_predictive, 0.0), series),
        observed=where(every(~present | in_range), ir.total(present, series) > 0.0, -1.0),
        requirements=[],
        forecasts={"value": _forecast(stats, row, series)},
        parameters={} if wanders else {name: Array(node, series) for name, node in _means(stats).items()},
    )


def _means(stats: Nodes) -> Nodes:
    line = sigmoid(stats["line odds"])
    slope, squares = line * stats["line slope"], (1.0 - line) * stats["level rss"] + line * stats["line rss"]
    return {
        "level": where(stats["count"] > 0.0, stats["mean"] + slope * (POSITION - stats["line mean"]), math.nan),
        "slope": slope,
        "sd": sqrt(squares / maximum(stats["count"] - 1.0, 1.0)),
    }


def _regressors(stats: Nodes, row: Nodes) -> dict[str, tuple[Node, Node]]:
    """Each regressor's distance from its mean, and the prior precision of its slope in units of the noise's."""
    found = {"line": (POSITION - stats["line mean"], const(_STIFFNESS))}
    if "previous" in stats:
        found["wander"] = stats["previous"] - stats["wander mean"], _STIFFNESS * row["noise"] * row["noise"]
    return found


def _floor(row: Nodes, kind: str) -> Node:
    """A regression on the previous value suffers its rounding too. So between noiseless steps a level fits better."""
    return 2.0 * row["floor"] if kind == "wander" else row["floor"]


def _fits(stats: Nodes, row: Nodes) -> dict[str, _Candidate]:
    count = maximum(stats["count"], 1.0)

    def precision(kind: str) -> Nodes:
        rate = _SHAPE * row["noise"] * row["noise"] + 0.5 * (stats[f"{kind} rss"] + count * _floor(row, kind))
        return {"shape": _SHAPE + 0.5 * (count - 1.0), "rate": rate, "ratio": stats["ratio"]}

    fits = {"level": _Candidate(const(0.0), precision("level"), const(0.0), 1.0 + 1.0 / count)}
    for kind, (x, stiffness) in _regressors(stats, row).items():
        spread = fits["level"].spread + x * x / (stats[f"{kind} leverage"] + stiffness)
        fits[kind] = _Candidate(stats[f"{kind} odds"], precision(kind), stats[f"{kind} slope"] * x, spread)
    return fits


def _log_sum(terms: Iterable[Node]) -> Node:
    terms = list(terms)
    largest = maximum(functools.reduce(maximum, terms), -1e300)
    return largest + log(sum((exp(term - largest) for term in terms), const(0.0)))


def _log_parts(stats: Nodes, fits: dict[str, _Candidate], regular: Nodes, stray: Node) -> tuple[Node, Node]:
    """Weigh the log densities or masses of each kind, and of outliers, into those two parts of the predictive."""
    chance = maximum(stats["skipped"] / (stats["skipped"] + stats["count"] + _OUTLIER_WEIGHT), _OUTLIER_CHANCE)
    mixed = _log_sum(regular[kind] + fit.log_odds for kind, fit in fits.items())
    return mixed - _log_sum(fit.log_odds for fit in fits.values()) + log(1.0 - chance), stray + log(chance)


def _observe(stats: Nodes, row: Nodes, value: Node) -> tuple[Node, Nodes]:
    count, fits, deviation = stats["count"], _fits(stats, row), value - stats["mean"]
    share, scores = 1.0 / (count + 1.0), {}
    learnt = {"count": count + 1.0, "mean": stats["mean"] + share * deviation, "previous": value}
    for kind, (_, precision, shift, spread) in fits.items():
        error = deviation - shift
        # The floor counts in the error too, or a stretch of equal counts would seem more than certain.
        score, after = student_step(precision, sqrt(error * error + _floor(row, kind)), spread)
        scores[kind] = maximum(score, -1e300)
        learnt |= {f"{kind} rss": stats[f"{kind} rss"] + error * error / spread, "ratio": after["ratio"]}
    for kind, (x, stiffness) in _regressors(stats, row).items():
        leverage = stats[f"{kind} leverage"] + count * share * x * x
        gain = count * share * x / (leverage + stiffness)
        learnt |= {
            f"{kind} mean": stats[f"{kind} mean"] + share * x,
            f"{kind} leverage": leverage,
            f"{kind} slope": stats[f"{kind} slope"] + gain * (deviation - fits[kind].shift),
            f"{kind} odds": stats[f"{kind} odds"] + scores[kind] - scores["level"],
        }
    if "wander" in fits:
        # A run that has never moved is surely not wandering.
        learnt["wander odds"] -= where(learnt["wander leverage"] > 0.0, _WANDER_TOLL, 1.0)
    distance = minimum(abs(value - row["centre"]) / row["width"], 1e150)
    stray = -log(1.0 + distance * distance) - log(math.pi * row["width"])
    regular, outlier = _log_parts(stats, fits, scores, stray)
    # A young run's tails are too heavy to disown anything, yet what it absorbs stays with it for good.
    _, precision, shift, spread = fits["line"]
    limit = _SUSPECT * sqrt(spread * precision["rate"] / precision["shape"])
    is_suspect = (count < _YOUNG) & (abs(deviation - shift) > limit)
    # A run may pass over only so many values, or it could never learn that the noise is large.
    skips = ((outlier > regular) | is_suspect) & (stats["skipped"] <= 1.0 + 0.25 * count)
    later = {name: where(skips, stats[name], node) for name, node in learnt.items() if name in stats}
    later["skipped"] = stats["skipped"] + skips
    # The first value only places the segment, and stands in for the one before it.
    first = {"count": const(1.0), "line mean": POSITION, "mean": value, "wander mean": value, "previous": value}
    updated = {name: where(count > 0.0, later[name], first.get(name, node)) for name, node in stats.items()}
    return where(count > 0.0, _log_sum([regular, outlier]), stray), updated


def _forecast(stats: Nodes, row: Nodes, series: Axes) -> RunPredictive:
    has_begun, fits = stats["count"] > 0.0, _fits(stats, row)
    families = {
        kind: student_predictive(fit.precision, stats["mean"] + fit.shift, fit.spread) for kind, fit in fits.items()
    }

    def log_cdf(x: Node) -> Node:
        stray = Cauchy({"loc": row["centre"], "scale": row["width"]}).log_mass(None, x)
        masses = {kind: family.log_mass(None, x) for kind, family in families.items()}
        return where(has_begun, _log_sum(_log_parts(stats, fits, masses, stray)), stray)

    whole = _log_sum(fit.log_odds for fit in fits.values())
    mean = sum((exp(fit.log_odds - whole) * fit.shift for fit in fits.values()), stats["mean"])
    return RunPredictive(where(has_begun, mean, row["centre"]), log_cdf, series)


def _by_name(values: Any) -> dict[str, Any]:
    return {str(key): values[key] for key in keys_of(values)} if isinstance(values, Mapping) or is_frame(values) else {}


def read_series(values: Any, one_step: bool = False) -> np.ndarray:
    """One line for each step, and one column for each series."""
    named = _by_name(values) or {"value" if one_step else "values": values}
    parts = []
    for key, each in named.items():
        name = getattr(each, "name", None) or key
        numbers = to_numbers(to_column(str(name), each), Need(key, None, observed=True))
        numbers = numbers[None] if one_step else numbers
        if numbers.ndim not in (1, 2):
            expected = "a number, or one for each series" if one_step else "a sequence, or a table with a row per step"
            raise DataError(f"`{name}` must be {expected}, but its shape is {numbers.shape[one_step:]}.")
        parts.append(numbers[:, None] if numbers.ndim == 1 else numbers)
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The series {show_some(list(named))} have unequal lengths: {show_some([*map(len, parts)])}.")
    if not sum(part.size for part in parts):
        raise DataError("There are no values.")
    return np.concatenate(parts, 1)


class DefaultOutline:
    """The default model before data have shown how many series there are."""

    def __init__(self, wanders: bool = True) -> None:
        """With hindsight, wandering is measured on the whole series instead of being a kind of segment."""
        self._wanders = wanders

    def before_data(self, covariates: Any) -> DefaultModel:
        raise QuiversError("The default model takes its scale from the data, so it has no forecast before any.")

    def fit_to(self, values: Any, one_step: bool = False) -> DefaultModel:
        return self.build({"series": read_series(values, one_step).shape[1], "names": list(_by_name(values))})

    def build(self, shapes: Mapping[str, Any]) -> DefaultModel:
        return DefaultModel(shapes, self._wanders)


class DefaultModel:
    # The first few values also set the scales, which are rough until then.
    settling = 5

    def __init__(self, shapes: Mapping[str, Any], wanders: bool) -> None:
        self.shapes, self.width, self._wanders = shapes, shapes["series"], wanders
        self.recursion, self.constants = robust_recursion(self.width, wanders), Evaluator()
        self.observed = {"value": slice(self.width)}

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultModel, (self.shapes, self._wanders)

    def table(self, values: Any, one_step: bool = False) -> np.ndarray:
        if (names := self.shapes["names"]) and (by_name := _by_name(values)):
            if by_name.keys() != set(names):
                raise DataError(f"The series are {show_some(names)}, but these data name {show_some(list(by_name))}.")
            values = {name: by_name[name] for name in names}
        table = read_series(values, one_step)
        if table.shape[1] != self.width:
            hint = "`update` takes one step, and `run` takes many."
            raise DataError(f"Earlier steps had {self.width} series, but this has {table.shape[1]}.", hint=hint)
        return table

    def line(self, value: Any) -> np.ndarray:
        if self.width == 1 and isinstance(value, float | int) and abs(value) < 1e300:
            return np.array([[value]], dtype=np.float64)
        return self.table(value, one_step=True)

    def blank(self, covariates: Any) -> np.ndarray:
        return np.full((1, self.width), np.nan)

    def empty_memory(self) -> np.ndarray:
        return np.zeros((self.width, MEMORY_SIZE))

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        return track(np.ascontiguousarray(table), memory, position)

    def probe(self) -> np.ndarray:
        return np.repeat([[0.0], [1.0], [-0.5], [2.0], [90.0], [1.5]], self.width, 1)

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        values = show_some(row[1 : 1 + self.width])
        return DataError(f"The value {values}{place} is too large or too small to square.", hint="Change the units.")


@np.errstate(over="ignore", invalid="ignore")  # The filter refuses values too large to square.
def default_lattice(model: DefaultModel, values: Any, hazard: Any, exact: bool) -> Lattice:
    """The posterior over segmentations, with scales from the whole series.

    The model takes its noise to be independent. If the residuals do not bear that out, slow wandering would pass for
    changes. A floor then raises the noise to its long-run variance, σ² (1 + ρ) / (1 − ρ): that of independent noise
    whose averages vary as much.
    """
    table = model.table(values)
    table, centre, spread, noise, resolution = (
        np.stack(each, -1) for each in zip(*map(_whole_series_scales, table.T), strict=True)
    )
    width, count = np.maximum(spread, REACH * noise), len(table)

    def fit(noise: np.ndarray, excess: Any = 0.0) -> Lattice:
        scales = np.concatenate([centre, width, noise, resolution**2 / 12 + excess])
        rows = np.column_stack([np.arange(count), table, np.broadcast_to(scales, (count, len(scales)))])
        return Lattice(model, rows, hazard_for_series(hazard, count), exact, values)

    lattice = fit(noise)
    correlation, _, observed, _ = _residuals(lattice, table, noise)
    is_independent = correlation + 2 / np.sqrt(observed) < _INDEPENDENT
    if is_independent.all():
        return lattice
    is_seasonal = [_has_season(series) for series in table.T]
    lattice = fit(noise, np.where(is_independent, 0.0, _PILOT_FLOOR * spread**2))
    for _ in range(_ROUNDS):
        correlation, variance, _, standard = _residuals(lattice, table, noise)
        correlation = np.where(is_independent, 0.0, correlation.clip(0.0, 1 - 1 / (observed + 1)))
        bound = np.where(is_seasonal, _greatest_excess(standard), np.inf)
        excess = variance * np.minimum(2 * correlation / (1 - correlation), bound)
        changes = lattice.solution[0]
        lattice = fit(np.where(is_independent, noise, np.maximum(noise, np.sqrt(variance))), excess)
        if len(lattice.solution[0]) >= len(changes):
            break
    return lattice


def _whole_series_scales(series: np.ndarray) -> tuple[np.ndarray, float, float, float, float]:
    """The series, and its centre, overall spread, noise and resolution. No single value can move those far."""
    at = np.flatnonzero(series == series)
    values = series[at]
    moves, second_differences = (np.abs(np.diff(values, order)) for order in (1, 2))
    if not moves.any():
        return series, values[0] if len(values) else 0.0, 1.0, 1.0, 0.0
    resolution = moves[moves > 0].min()
    typical = np.median(second_differences[second_differences > 0]) if second_differences.any() else 0.0
    noise = max(typical / _MEDIAN_SECOND_DIFFERENCE, resolution / math.sqrt(12))
    if moves.max() >= SMALLEST:  # A series that dies away has stopped.
        noise = max(noise, SMALLEST)
    smooth = median_filter(values, 5, mode="mirror")
    spread = max(values.clip(smooth.min() - _CLIP * noise, smooth.max() + _CLIP * noise).std(), noise)
    # A segment takes its first value on trust, and the series' own first has no earlier segment to pass over it.
    if len(values) > 5 and abs(values[0] - np.median(values[1:4])) > _CLIP * max(np.median(moves[1:6]), noise):
        series = series.copy()
        series[at[0]] = np.nan
    return series, np.median(values), spread, noise, resolution


def _residuals(lattice: Lattice, table: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each series: the autocorrelation, variance, number and standardised values of the best fit's residuals."""
    changes = lattice.solution[0]
    lengths = np.diff([0, *changes, len(table)])
    means = {name: np.repeat(x.numpy().reshape(len(lengths), -1), lengths, 0) for name, x in lattice.means.items()}
    age = np.arange(len(table)) - np.repeat([0, *changes], lengths)
    residuals = table - means["level"] - means["slope"] * age[:, None]
    observed = np.maximum((residuals == residuals).sum(0), 1)
    deviation = np.maximum(means["sd"], noise)
    residuals = np.nan_to_num(residuals.clip(-_CLIP * deviation, _CLIP * deviation))
    # Each segment weighs by its length, not by its noise.
    standard = residuals / deviation
    correlation = (standard[1:] * standard[:-1]).sum(0) / np.maximum((standard**2).sum(0), 1e-300)
    # Each fitted level, slope and boundary takes about 1 / n off the autocorrelation.
    correlation += (3 * len(lengths) - 1) / observed
    return correlation, (residuals**2).sum(0) / observed, observed, standard


def _has_season(series: np.ndarray) -> bool:
    """Whether the moves tend to reverse at one lag and to repeat at a longer one."""
    moves = np.diff(series)
    moves = moves[moves == moves]
    if len(moves) < 12:
        return False
    signs = np.sign(moves - np.median(moves))
    # In standard errors.
    products = np.fft.irfft(np.abs(np.fft.rfft(signs, 2 * len(signs))) ** 2)
    repeats = products[1 : len(signs) // 3] / math.sqrt(len(signs))
    return bool((np.minimum(repeats, np.maximum.accumulate(-repeats)) > _SEASONAL).any())


def _greatest_excess(residuals: np.ndarray) -> np.ndarray:
    """A generous bound on the long-run variance over the variance, from how much long averages really vary.

    Seasons are autocorrelated but cancel in averages, so ρ alone would raise the floor until it hid plain steps.
    """
    window = math.ceil(2 * math.sqrt(len(residuals)))
    averages = uniform_filter1d(residuals, window, axis=0, mode="constant")
    return np.maximum(_MARGIN * window * (averages**2).sum(0) / np.maximum((residuals**2).sum(0), 1e-300), 1.0)
