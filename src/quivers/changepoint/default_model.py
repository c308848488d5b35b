"""The default model of one segment of one column, as a recursion for the run-length filter.

A segment is of one of seven kinds, with a variance of its own: a regression on nothing, on time, or on its own recent
values in three ways, a random walk, or a local linear trend. Each value comes from that, or from one of the two side
humps that the column's noise may have, or is an outlier. The segment learns their shares, so those too may change.

A row brings the reference scales that make the model free of units and offset. They come from the recent past, in
`compiled/scales.py`. A segment's first value is drawn like an outlier, so a jump says nothing of the noise after it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from quivers import ir
from quivers.changepoint.compiled.scales import REACH, ROW
from quivers.changepoint.conjugate_priors import Nodes
from quivers.changepoint.segments import Recursion, RunPredictive
from quivers.changepoint.trend import carried, corrected, youth
from quivers.distributions.continuous import Cauchy, StudentT
from quivers.ir import Array, Node, const
from quivers.ir.functions import equal, exp, log, maximum, minimum, sqrt, where

HUMPS = ("first hump", "second hump")
# The odds that all of a run's values so far came from one hump, so that its level is yet to be found.
_DOUBTS = {f"{name} doubt": name for name in HUMPS}
# The degrees of freedom of a side hump, and its density at its centre.
HUMP_FREEDOM = 3.0
HUMP_PEAK = 2.0 / (math.pi * math.sqrt(HUMP_FREEDOM))
# The statistics that come first, from which the noise is learnt: the last error, its expected size, and the run's size.
WATCHED = ("error", "sd", "count")

# Nested families of regressions, by their regressors. `slow` is a moving average less the last value. A walk is a
# kind of its own. As a mere limit of these it would pay for two coefficients, and lose to false changes.
FAMILIES = {"steady": ("one", "time"), "wandering": ("one", "last", "slow", "time")}
# Each kind of segment: its family, how many of the regressors it has, and its prior probability among the steady kinds
# or among the others.
KINDS = {
    "level": ("steady", 1, 0.75),
    "line": ("steady", 2, 0.25),
    "autoregression": ("wandering", 2, 0.45),
    "long memory": ("wandering", 3, 0.15),
    "drift": ("wandering", 4, 0.1),
    "walk": ("walk", 0, 0.15),
    "trend": ("trend", 0, 0.15),
}
# The statistics of the trend's Kalman filter.
_TREND = ("level", "slope", "level variance", "covariance", "slope variance")
# The prior mean and standard deviation of each coefficient. Time's is in the column's typical moves.
COEFFICIENTS = {"last": (0.6, 0.35), "slow": (0.7, 0.3), "time": (0.0, 0.3)}
# The more that a segment follows its moving average, the nearer its coefficients sum to 1.
# At −½ a regressor would cancel at the third value, and leave its prior to rounding.
COUPLING = -0.49
# The chance of an outlier in a segment that has shown none.
OUTLIER_CHANCE = 0.01
# The prior shares of humps and of further outliers are worth this many values.
SHARES_WEIGHT = 10.0
# The share of further outliers is learnt from about this many last values.
_OUTLIER_MEMORY = 1000.0
# An outlier adds this many times the noise's variance to a wandering segment's next value.
_UNSURE = 4.0
# The variance may drift, and is learnt from about this many last values. A row may forget it sooner.
MEMORY = 500.0
_TINY = 1e-300


class _Fit(NamedTuple):
    """What one kind of segment expects. The variance is `spread` over a precision that is Gamma(shape, rate)."""

    mean: Node
    spread: Node
    shape: Node
    rate: Node


def kind_chances(wandering: Any, trending: Any) -> dict[str, Any]:
    """The prior probability of each kind, given a share set aside for the trend and that of wandering in the rest."""
    chances = {
        kind: chance * (1.0 - trending) * (1.0 - wandering if family == "steady" else wandering)
        for kind, (family, _, chance) in KINDS.items()
    }
    return chances | {"trend": chances["trend"] + trending}


def _prior(row: Nodes) -> Nodes:
    """Every statistic of an empty run."""
    stats = dict.fromkeys(
        (*WATCHED, "rows", "regular", "outliers", *HUMPS, *_DOUBTS, "start", "last", "slow", "unsure", *_TREND), 0.0
    )
    stats |= {f"{kind} rss": 0.0 for kind in KINDS}
    for family, regressors in FAMILIES.items():
        names = (*regressors, "value")
        for at, name in enumerate(names[:-1]):
            stats |= dict.fromkeys(
                (f"{family} {name}", *(f"{family} {name} {later}" for later in names[at + 1 :])), 0.0
            )
            stats[f"{family} {name} value"] = 0.0 if name == "one" else COEFFICIENTS[name][0]
    stats["wandering last slow"] = COUPLING
    weights = {f"{kind} weight": chance for kind, chance in kind_chances(row["wandering"], row["trending"]).items()}
    return {name: const(x) for name, x in stats.items()} | weights


class _Regressions:
    """A family's regressions in the form of Gentleman (1973), where those on its first regressors come for free.

    For each regressor, a run keeps its sum of squares and its coefficients on every later one and on the value, all
    once the earlier regressors have been taken out.
    """

    def __init__(self, family: str, stats: Nodes, row: Nodes, regressors: Nodes, variance: Node) -> None:
        self._family, self._stats, self._variance = family, stats, variance
        self._names = FAMILIES[family]
        # What is left of each regressor, before each is taken out. The value is left out, so it gives −mean.
        left = {name: regressors[name] for name in self._names} | {"value": const(0.0)}
        self._left, self._squares, self.means, self.spreads = [], [], [const(0.0)], [variance]
        spread = variance
        for name in self._names:
            squares, x = stats[f"{family} {name}"], left.pop(name)
            # The prior waits for the regressor's first move, before which the column may have had no unit.
            squares = where(squares > 0.0, squares, _prior_precision(name, row))
            left = {later: each - x * stats[f"{family} {name} {later}"] for later, each in left.items()}
            spread = spread + x * x / squares
            self._left.append((x, dict(left)))
            self._squares.append(squares)
            self.means.append(-left["value"])
            self.spreads.append(spread)

    def absorb(self, value: Node, share: Node, fading: Node, unsure: Node) -> tuple[Nodes, list[Node]]:
        """The statistics after a share of this value, and what each regression adds to its sum of squares."""
        weight, error = share / self._variance, value - self.means[0]
        learnt, added = {}, [weight * error * error]
        for name, (x, left), squares in zip(self._names, self._left, self._squares, strict=True):
            key, grown = f"{self._family} {name}", squares + weight * x * x
            inverse = 1.0 / grown
            left = left | {"value": value + left["value"]}
            learnt[key] = where(equal(x, 0.0), self._stats[key], grown * fading if name == "one" else grown)
            learnt |= {
                f"{key} {later}": self._stats[f"{key} {later}"] + weight * x * inverse * each
                for later, each in left.items()
            }
            weight = weight * (squares * inverse)
            added.append(weight * left["value"] * left["value"])
        return learnt, added


class _Walk:
    def __init__(self, last: Node, variance: Node) -> None:
        self.means, self.spreads = [last], [variance]

    def absorb(self, value: Node, share: Node, fading: Node, unsure: Node) -> tuple[Nodes, list[Node]]:
        error = value - self.means[0]
        return {}, [share * error * error / self.spreads[0]]


class _Trend:
    """Kalman's filter for the column's local linear trend, in units of the segment's variance."""

    def __init__(self, stats: Nodes, row: Nodes) -> None:
        gap, (level, slope, variance, covariance, slope_variance) = row["gap"], (stats[name] for name in _TREND)
        # The slope's prior waits for the second value, like a regressor's.
        slope_variance = where(slope_variance > 0.0, slope_variance, row["has slope"] / _prior_precision("time", row))
        turns = row["slope noise"] + row["settling"] * youth(row["time"] - gap - stats["start"])
        self._unsure = carried((variance, covariance, slope_variance), gap, row["level noise"], turns)
        self._slope, self.means = slope, [level + gap * slope]
        self.spreads = [self._unsure[0] + row["white noise"] * row["inflation"]]

    def absorb(self, value: Node, share: Node, fading: Node, unsure: Node) -> tuple[Nodes, list[Node]]:
        weight, error = share / self.spreads[0], value - self.means[0]
        gain, slope_gain, (variance, *rest) = corrected(self._unsure, weight)
        variance = variance + unsure * (self._unsure[0] / self.spreads[0]) ** 2
        learnt = self.means[0] + gain * error, self._slope + slope_gain * error, variance, *rest
        return dict(zip(_TREND, learnt, strict=True)), [weight * error * error]


def _prior_precision(regressor: str, row: Nodes) -> Node:
    """In units of the noise's precision."""
    if regressor == "one":
        return const(1.0)
    sd = COEFFICIENTS[regressor][1]
    if regressor == "time":
        return (REACH * row["noise"] / row["width"] / sd) ** 2
    return (row["noise"] / sd) ** 2


class _Predictive:
    """One run's distribution of the next value."""

    def __init__(self, stats: Nodes, row: Nodes) -> None:
        self._stats, self._row, time = stats, row, row["time"] - stats["start"]
        # Over a gap the recent values follow the line, and their distance from it fades as their uncertainty grows.
        slope, persistence = stats["steady time value"], minimum(maximum(stats["wandering last value"], 0.0), 1.0)
        skipped = maximum(row["gap"] - 1.0, 0.0)
        line = stats["steady one value"] + slope * (time - row["gap"] - stats["steady one time"])
        kept = 1.0 / (1.0 + skipped * (1.0 - persistence))
        self._drift = slope * (row["gap"] - 1.0)
        self._last = stats["last"] + self._drift + (1.0 - kept) * (line - stats["last"])
        regressors = {
            "one": const(1.0),
            "time": time,
            "last": self._last,
            "slow": stats["slow"] + self._drift - self._last,
        }
        growth = (1.0 + skipped) / (1.0 + skipped * (1.0 - persistence * persistence))
        growth = row["inflation"] * (growth + persistence * persistence * stats["unsure"])
        self._families: dict[str, _Regressions | _Walk | _Trend] = {
            "steady": _Regressions("steady", stats, row, regressors, row["inflation"]),
            "wandering": _Regressions("wandering", stats, row, regressors, growth),
            "walk": _Walk(self._last, growth),
            "trend": _Trend(stats, row),
        }
        count = maximum(stats["count"], 1.0)
        # A regression on the last value suffers its rounding too.
        self._floors = {
            "steady": row["floor"] + row["resolution"],
            "wandering": row["floor"] * (1.0 + persistence * persistence) + row["resolution"],
            "walk": row["floor"] * 2.0 + row["resolution"],
            "trend": row["floor"] + row["resolution"],
        }
        self.fits = {}
        for kind, (family, size, _) in KINDS.items():
            rate = row["shape"] * row["noise"] * row["noise"] + 0.5 * (
                stats[f"{kind} rss"] + count * self._floors[family]
            )
            regressions = self._families[family]
            self.fits[kind] = _Fit(
                regressions.means[size], regressions.spreads[size], row["shape"] + 0.5 * (count - 1.0), rate
            )
        self.mean = self._over_kinds(fit.mean for fit in self.fits.values())
        self.variance = self._over_kinds(fit.rate / fit.shape for fit in self.fits.values())
        least = OUTLIER_CHANCE + row["novelty"]
        scale = (1.0 - least) / sum(
            (stats[name] for name in HUMPS), stats["regular"] + stats["outliers"] + SHARES_WEIGHT
        )
        self.shares = {name: scale * (stats[name] + SHARES_WEIGHT * row[f"{name} share"]) for name in HUMPS}
        self.shares["outliers"] = least + scale * stats["outliers"]
        self.regular = 1.0 - _sum(self.shares.values())

    def _over_kinds(self, terms: Iterable[Node]) -> Node:
        """The mean by the kinds' weights, about the first term so that a large offset loses no digits."""
        first, *others = terms
        return first + _sum(
            self._stats[f"{kind} weight"] * (x - first) for kind, x in zip(list(KINDS)[1:], others, strict=True)
        )

    def _density(self, kind: str, value: Node) -> Node:
        mean, spread, shape, rate = self.fits[kind]
        # The floor counts in the error too, or a stretch of equal counts would seem more than certain.
        inverse, squared = 1.0 / (spread * rate), (value - mean) * (value - mean) + self._floors[KINDS[kind][0]]
        # (Γ(shape + ½) / Γ(shape))², to within 0.5%.
        ratio = shape - 0.25 + 1.0 / (32.0 * shape)
        log_kernel = -(shape + 0.5) * log(1.0 + 0.5 * squared * inverse)
        return sqrt(ratio * inverse * (0.5 / math.pi)) * exp(maximum(log_kernel, -300.0))

    def absorb(self, value: Node) -> tuple[Node, Nodes]:
        """The value's density and the statistics after it, where the run has begun."""
        stats, row, error = self._stats, self._row, value - self.mean
        others = {name: self.shares[name] * _hump_density(name, row, error) for name in HUMPS}
        outlier = self.shares["outliers"] * _outlier_density(row, value)
        # The second value may lie anywhere too, or a run could never learn that its noise is far above the guess.
        is_second = stats["count"] < 1.5
        others["outliers"] = where(is_second, 0.0, outlier)
        regular = {
            kind: stats[f"{kind} weight"] * (self.regular * self._density(kind, value) + (outlier - others["outliers"]))
            for kind in KINDS
        }
        other = _sum(others.values())
        density = _sum(regular.values()) + other
        inverse = 1.0 / density
        share = _sum(regular.values()) * inverse
        # Beside humps, the first values were shared out on little knowledge, so they count for less as the run grows.
        fading = 1.0 - row["haste"] * share / (1.5 * stats["steady one"] + 3.0)
        kept = fading * (1.0 - row["forgetting"])
        parts = {name: each * inverse for name, each in others.items()} | {"regular": share}
        learnt = {name: stats[name] + each for name, each in parts.items()}
        # Outliers breed more of their own, so one run's early luck would go on telling against it for good.
        seen = stats["regular"] + stats["outliers"] + SHARES_WEIGHT
        excess = maximum(seen / _OUTLIER_MEMORY - 1.0, 0.0) * (parts["outliers"] - stats["outliers"] / seen)
        learnt["outliers"] = learnt["outliers"] + excess
        sd, added = sqrt(self.variance), {}
        for doubt, name in _DOUBTS.items():
            alike = row[f"{name} share"] * minimum(sd / row[f"{name} scale"], 1.0) / self.regular
            learnt[doubt] = where(stats[doubt] > 1e-20, stats[doubt] * share * minimum(alike, 1.0), 0.0)
        # Where the value was passed over, it may still have moved a wandering series.
        learnt["unsure"] = parts["outliers"] * (_UNSURE + share * minimum(error * error / self.variance, 100.0))
        for family, regressions in self._families.items():
            absorbed, added[family] = regressions.absorb(value, share, fading, learnt["unsure"])
            learnt |= absorbed
        # Momentum is left to the local linear trend.
        learnt["wandering slow value"] = maximum(learnt["wandering slow value"], 0.0)
        for kind, (family, size, _) in KINDS.items():
            learnt[f"{kind} weight"] = maximum((regular[kind] + stats[f"{kind} weight"] * other) * inverse, 1e-100)
            learnt[f"{kind} rss"] = kept * stats[f"{kind} rss"] + added[family][size]
        count, clean, slow = (
            1.0 + kept * (stats["count"] - 1.0) + share,
            self.mean + share * error,
            stats["slow"] + self._drift,
        )
        learnt |= {
            "error": error,
            "sd": sd,
            "count": count,
            "last": clean,
        }
        return density, learnt | {"slow": slow + maximum(1.0 / count, row["smoothing"]) * (clean - slow)}

    def second_thought(self, value: Node) -> Node:
        """The density of the value as the run's first from the main part of the noise."""
        return _sum(
            self._stats[doubt] * _hump_density(name, self._row, self.mean - value) for doubt, name in _DOUBTS.items()
        )

    def cdf(self, x: Node) -> Node:
        def student(freedom: Node, centre: Node, scale: Node) -> Node:
            return exp(StudentT({"df": freedom, "loc": centre, "scale": scale}).log_mass(None, x))

        row, fits = self._row, self.fits.values()
        outlier = _sum(
            0.5 * exp(Cauchy({"loc": row[at], "scale": row["width"]}).log_mass(None, x))
            for at in ("centre", "previous")
        )
        regular = self._over_kinds(student(2.0 * a, mean, sqrt(spread * rate / a)) for mean, spread, a, rate in fits)
        humps = (
            self.shares[name] * student(const(HUMP_FREEDOM), self.mean + row[f"{name} offset"], row[f"{name} scale"])
            for name in HUMPS
        )
        return where(
            self._stats["count"] > 0.0,
            self.regular * regular + _sum(humps) + self.shares["outliers"] * outlier,
            outlier,
        )


def _sum(terms: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a + b, terms)


def _outlier_density(row: Nodes, value: Node) -> Node:
    """Half of the outliers lie near the last value, so that a short burst of them is no segment."""
    distances = (minimum(abs(value - row[at]) / row["width"], 1e75) for at in ("centre", "previous"))
    return maximum(_sum(1.0 / (1.0 + x * x) for x in distances) / (2.0 * math.pi * row["width"]), _TINY)


def _hump_density(name: str, row: Nodes, error: Node) -> Node:
    inverse = 1.0 / row[f"{name} scale"]
    distance = minimum(abs(error - row[f"{name} offset"]) * inverse, 1e20)
    kernel = 1.0 / (1.0 + distance * distance / HUMP_FREEDOM)
    return HUMP_PEAK * inverse * (kernel * kernel)


@functools.cache
def default_recursion() -> Recursion:
    """Its forecast is on the model's own scale, which is less the seasons and may be logarithmic."""
    columns = (
        *ROW,
        "shape",
        "haste",
        "forgetting",
        "resolution",
        "smoothing",
        "wandering",
        "trending",
        "white noise",
        "level noise",
        "slope noise",
        "has slope",
        "settling",
        *(f"{name} {part}" for name in HUMPS for part in ("share", "offset", "scale")),
    )
    row = {name: ir.variable(f"row {name}") for name in columns}
    prior = _prior(row)
    stats = {name: ir.variable(name) for name in prior}
    present, has_begun = equal(row["value"], row["value"]), stats["count"] > 0.0
    value, predictive = where(present, row["value"], row["centre"]), _Predictive(stats, row)
    density, later = predictive.absorb(value)
    # The first value only places the segment, and stands in for those before it.
    is_anchored = equal(row["anchor"], row["anchor"])
    placed = ("last", "slow", "steady one value", "wandering one value", "wandering one last", "level")
    first = dict.fromkeys(placed, where(is_anchored, row["anchor"], value)) | dict.fromkeys(
        ("steady one", "wandering one"), const(1.0)
    )
    first |= {doubt: where(is_anchored, 0.0, row[f"{name} share"]) for doubt, name in _DOUBTS.items()} | {
        "start": row["time"]
    }
    first["level variance"] = row["white noise"]
    first["count"] = where(is_anchored, const(2.0), 1.0)
    # A run follows one guess at its level, so it begins again if it has mistaken a hump for the main part.
    again = predictive.second_thought(value)
    goes_on = has_begun & (again <= density)
    updated = {
        name: where(present, where(goes_on, later.get(name, node), first.get(name, prior[name])), node)
        for name, node in stats.items()
    }
    log_density = log(where(has_begun, maximum(density, again), _outlier_density(row, value))) + row["log_factor"]
    humps = _sum(predictive.shares[name] * row[f"{name} offset"] for name in HUMPS)
    # Where the value is a logarithm: that of the mean, as if each part of the noise were normal.
    moments = (
        predictive.shares[name] * (exp(row[f"{name} offset"] + 0.5 * row[f"{name} scale"] ** 2)) for name in HUMPS
    )
    moment = _sum(moments) + (predictive.regular + predictive.shares["outliers"]) * exp(
        0.5 * minimum(predictive.variance, 10.0)
    )
    forecasts = {
        name: RunPredictive(
            where(has_begun, predictive.mean + shift, row["centre"]), lambda x: log(predictive.cdf(x)), ()
        )
        for name, shift in (("value", humps), ("logarithm", log(moment)))
    }
    return Recursion(
        row=[Array(node, ()) for node in row.values()],
        statistics=[Array(node, ()) for node in stats.values()],
        initial=list(prior.values()),
        updated=list((updated | {"rows": stats["rows"] + 1.0}).values()),
        log_predictive=where(present, log_density, 0.0) + where(stats["rows"] > 0.0, 0.0, row["log_start"]),
        observed=present,
        requirements=[],
        forecasts=forecasts,
        parameters={},
    )
