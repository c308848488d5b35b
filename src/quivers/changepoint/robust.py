"""The default segment model: a level, a line or a wandering value, with noise of unknown size and some outliers.

A row brings the yardsticks that make it free of scale and offset. `centre` and `width` place a Cauchy density, from
which come both outliers and each segment's first value, so the size of a jump says nothing about the noise after it.
`noise` is the prior guess at the standard deviation, and `floor` a variance that is added to every segment's own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from quivers import ir
from quivers.changepoint.compiled.yardsticks import SMALLEST
from quivers.changepoint.families import Nodes, student_law, student_prior, student_step
from quivers.changepoint.recursion import POSITION, Marginal, Recursion
from quivers.distributions.continuous import Cauchy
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


class _Fit(NamedTuple):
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


def _fits(stats: Nodes, row: Nodes) -> dict[str, _Fit]:
    count = maximum(stats["count"], 1.0)

    def precision(kind: str) -> Nodes:
        rate = _SHAPE * row["noise"] * row["noise"] + 0.5 * (stats[f"{kind} rss"] + count * _floor(row, kind))
        return {"shape": _SHAPE + 0.5 * (count - 1.0), "rate": rate, "ratio": stats["ratio"]}

    fits = {"level": _Fit(const(0.0), precision("level"), const(0.0), 1.0 + 1.0 / count)}
    for kind, (x, stiffness) in _regressors(stats, row).items():
        spread = fits["level"].spread + x * x / (stats[f"{kind} leverage"] + stiffness)
        fits[kind] = _Fit(stats[f"{kind} odds"], precision(kind), stats[f"{kind} slope"] * x, spread)
    return fits


def _log_sum(terms: Iterable[Node]) -> Node:
    terms = list(terms)
    largest = maximum(functools.reduce(maximum, terms), -1e300)
    return largest + log(sum((exp(term - largest) for term in terms), const(0.0)))


def _log_parts(stats: Nodes, fits: dict[str, _Fit], regular: Nodes, stray: Node) -> tuple[Node, Node]:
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


def _forecast(stats: Nodes, row: Nodes, series: Axes) -> Marginal:
    has_begun, fits = stats["count"] > 0.0, _fits(stats, row)
    laws = {kind: student_law(fit.precision, stats["mean"] + fit.shift, fit.spread) for kind, fit in fits.items()}

    def log_cdf(x: Node) -> Node:
        stray = Cauchy({"loc": row["centre"], "scale": row["width"]}).log_mass(None, x)
        masses = {kind: law.log_mass(None, x) for kind, law in laws.items()}
        return where(has_begun, _log_sum(_log_parts(stats, fits, masses, stray)), stray)

    whole = _log_sum(fit.log_odds for fit in fits.values())
    mean = sum((exp(fit.log_odds - whole) * fit.shift for fit in fits.values()), stats["mean"])
    return Marginal(where(has_begun, mean, row["centre"]), log_cdf, series)
