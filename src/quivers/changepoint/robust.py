"""The default segment model: a level or a line, with noise of unknown size and occasional outliers.

A row brings the yardsticks that make it free of scale and offset. `centre` and `width` place a Cauchy density, from
which come both outliers and each segment's first value, so the size of a jump says nothing about the noise after it.
`noise` is the prior guess at the standard deviation, and `floor` a variance that is added to every segment's own.
"""

from __future__ import annotations

import functools
import math

from quivers import ir
from quivers.changepoint.families import Nodes, student_law, student_prior, student_step
from quivers.changepoint.recursion import POSITION, Marginal, Recursion
from quivers.distributions.real import Cauchy
from quivers.ir import Array, Axis, Node, const
from quivers.ir.functions import equal, log, logaddexp, maximum, minimum, sigmoid, softplus, sqrt, where

COLUMNS = ("value", "centre", "width", "noise", "floor")

# The guess at the noise is worth twice this many values.
_SHAPE = 1.0
_OUTLIER_CHANCE = 0.01
# A slope's prior variance is the noise's variance over this.
_STIFFNESS = 10.0
# A run of fewer values than the first figure passes over one that is more standard deviations out than the second.
_YOUNG, _SUSPECT = 8.0, 3.0


@functools.cache
def robust_recursion(count: int) -> Recursion:
    """For `count` series that change together."""
    series = (Axis(0, "series", 0, count),) if count > 1 else ()
    row = {name: ir.variable(name, series) for name in COLUMNS}
    initial = dict.fromkeys(
        ("count", "skipped", "time", "mean", "leverage", "slope", "level rss", "line rss"), const(0.0)
    )
    initial |= {"line odds": const(0.0), "ratio": student_prior(const(_SHAPE), const(1.0))["ratio"]}
    stats = {name: ir.variable(name, series) for name in initial}
    present = equal(row["value"], row["value"])
    log_predictive, learnt = _observe(stats, row, where(present, row["value"], row["centre"]))
    line = sigmoid(stats["line odds"])
    squares = (1.0 - line) * stats["level rss"] + line * stats["line rss"]
    means = {
        "level": where(stats["count"] > 0.0, stats["mean"] + line * _trend(stats), math.nan),
        "slope": line * stats["slope"],
        "sd": sqrt(squares / maximum(stats["count"] - 1.0, 1.0)),
    }
    return Recursion(
        row=[Array(POSITION, ()), *(Array(node, series) for node in row.values())],
        statistics=[Array(node, series) for node in stats.values()],
        initial=list(initial.values()),
        updated=[where(present, learnt[name], node) for name, node in stats.items()],
        log_predictive=ir.total(where(present, log_predictive, 0.0), series),
        observed=ir.total(present, series) > 0.0,
        requirements=[],
        forecasts={"value": _forecast(stats, row, series)},
        parameters={name: Array(node, series) for name, node in means.items()},
    )


def _trend(stats: Nodes) -> Node:
    return stats["slope"] * (POSITION - stats["time"])


def _fit(stats: Nodes, row: Nodes, kind: str) -> tuple[Nodes, Node, Node]:
    """The posterior of the precision, the fitted value less the mean, and the predictive variance at precision 1."""
    count = maximum(stats["count"], 1.0)
    rate = _SHAPE * row["noise"] * row["noise"] + 0.5 * (stats[f"{kind} rss"] + count * row["floor"])
    precision = {"shape": _SHAPE + 0.5 * (count - 1.0), "rate": rate, "ratio": stats["ratio"]}
    if kind == "level":
        return precision, const(0.0), 1.0 + 1.0 / count
    elapsed = POSITION - stats["time"]
    return precision, _trend(stats), 1.0 + 1.0 / count + elapsed * elapsed / (stats["leverage"] + _STIFFNESS)


def _observe(stats: Nodes, row: Nodes, value: Node) -> tuple[Node, Nodes]:
    count, odds, learnt = stats["count"], stats["line odds"], {}
    deviation, elapsed = value - stats["mean"], POSITION - stats["time"]
    scores = {}
    for kind in ("level", "line"):
        precision, fitted, spread = _fit(stats, row, kind)
        error = deviation - fitted
        scores[kind], after = student_step(precision, error, spread)
        scores[kind] = maximum(scores[kind], -1e300)
        learnt[f"{kind} rss"] = stats[f"{kind} rss"] + error * error / spread
    share = 1.0 / (count + 1.0)
    leverage = stats["leverage"] + count * share * elapsed * elapsed
    learnt |= {
        "count": count + 1.0,
        "time": stats["time"] + share * elapsed,
        "mean": stats["mean"] + share * deviation,
        "leverage": leverage,
        "slope": stats["slope"] + count * share * elapsed * error / (leverage + _STIFFNESS),
        "line odds": odds + scores["line"] - scores["level"],
        "ratio": after["ratio"],
    }
    distance = minimum(abs(value - row["centre"]) / row["width"], 1e150)
    stray = -log(1.0 + distance * distance) - log(math.pi * row["width"])
    regular = logaddexp(scores["level"], scores["line"] + odds) - softplus(odds) + math.log1p(-_OUTLIER_CHANCE)
    outlier = stray + math.log(_OUTLIER_CHANCE)
    # A young run's tails are too heavy to disown anything, yet what it absorbs stays with it for good.
    is_suspect = (count < _YOUNG) & (error * error > _SUSPECT**2 * spread * precision["rate"] / precision["shape"])
    # A run may pass over only so many values, or it could never learn that the noise is large.
    may_skip = (count > 0.0) & (stats["skipped"] <= 1.0 + 0.25 * count)
    is_first, skips = equal(count, 0.0), ((outlier > regular) | is_suspect) & may_skip
    updated = {"skipped": stats["skipped"] + skips}
    for name, node in learnt.items():
        updated[name] = where(skips if name in ("count", "time", "mean") else skips | is_first, stats[name], node)
    return where(is_first, stray, logaddexp(regular, outlier)), updated


def _forecast(stats: Nodes, row: Nodes, series: tuple[Axis, ...]) -> Marginal:
    is_first, odds = equal(stats["count"], 0.0), stats["line odds"]
    fits = (_fit(stats, row, kind) for kind in ("level", "line"))
    level, line = (student_law(precision, stats["mean"] + fitted, spread) for precision, fitted, spread in fits)

    def log_cdf(x: Node) -> Node:
        stray = Cauchy({"loc": row["centre"], "scale": row["width"]}).log_mass(None, x)
        regular = logaddexp(level.log_mass(None, x), line.log_mass(None, x) + odds) - softplus(odds)
        mixed = logaddexp(regular + math.log1p(-_OUTLIER_CHANCE), stray + math.log(_OUTLIER_CHANCE))
        return where(is_first, stray, mixed)

    return Marginal(where(is_first, row["centre"], stats["mean"] + sigmoid(odds) * _trend(stats)), log_cdf, series)
