"""The conjugate priors that a segment may have: each one's statistics, predictive and update, as IR."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from quivers import ir
from quivers.changepoint.segments import RunPredictive
from quivers.distributions.continuous import Beta, Normal, StudentT
from quivers.distributions.discrete import BetaBinomial, NegativeBinomial
from quivers.distributions.family import Family
from quivers.distributions.special import log_beta
from quivers.distributions.supports import identity
from quivers.ir import Array, Axes, Axis, Node, const, total
from quivers.ir.functions import equal, exp, lgamma, log, log1p, softplus, sqrt, weigh, where
from quivers.model.conjugate import KalmanUpdate, kalman_update

# Statistics, or the terms of one observation, by name.
Nodes: TypeAlias = Mapping[str, Node]
_QUADRATURE = Axis(-4, "abscissa", 0, 61)


class ConjugatePrior(Protocol):
    def initial(self) -> dict[str, Array]:
        """The statistics of an empty segment. Their axes leave out those of independent series."""

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        """The log predictive of `terms["value"]`, and the statistics that include it."""

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive: ...


def gamma_moment(stats: Nodes, power: float) -> Node:
    """The mean of a power of the latent whose posterior is Gamma(shape, rate)."""
    shape, rate = stats["shape"], stats["rate"]
    if power in (0, 1):
        return shape / rate if power else const(1.0)
    ratio = 1.0 / (shape - 1.0) if power == -1 else exp(lgamma(shape + power) - lgamma(shape))
    return where(shape > -power, ratio * rate**-power, math.inf)


def student_prior(shape: Node, rate: Node) -> dict[str, Node]:
    """`ratio` is (Γ(shape + ½) / Γ(shape))², whose recurrence spares each step its log-gammas."""
    return {"shape": shape, "rate": rate, "ratio": math.pi * exp(-2.0 * log_beta(shape, const(0.5)))}


def student_step(stats: Nodes, error: Node, spread: Node) -> tuple[Node, dict[str, Node]]:
    """Score an error whose variance is `spread` over a precision that is Gamma(shape, rate), and learn from it."""
    shape, rate, ratio = stats["shape"], stats["rate"], stats["ratio"]
    inverse = 1.0 / (spread * rate)
    growth = 1.0 + 0.5 * error * error * inverse
    log_predictive = 0.5 * log(ratio * inverse * (0.5 / math.pi)) - (shape + 0.5) * log(growth)
    return log_predictive, {"shape": shape + 0.5, "rate": rate * growth, "ratio": shape * shape / ratio}


def student_predictive(stats: Nodes, centre: Node, spread: Node) -> Family:
    shape = stats["shape"]
    return StudentT({"df": 2.0 * shape, "loc": centre, "scale": sqrt(spread * stats["rate"] / shape)})


@dataclass(frozen=True)
class Regression:
    """value ~ Normal(offset + design · z, √(noise / precision)), with z ~ Normal(0, 1 / √precision).

    `matrix` is the axis of z and a copy, or empty for a scalar z.
    `precision` is the shape and rate of its Gamma prior, or None where it is 1.
    """

    matrix: Axes
    precision: tuple[Node, Node] | None

    def initial(self) -> dict[str, Array]:
        scale = student_prior(*self.precision) if self.precision else {}
        width = {"root": Array(identity(self.matrix), self.matrix)} if self.matrix else _scalars(variance=const(1.0))
        return {"mean": Array(const(0.0), self.matrix[:1]), **width, **_scalars(**scale)}

    @property
    def _width(self) -> str:
        return "root" if self.matrix else "variance"

    def _predict(self, stats: Nodes, terms: Nodes) -> tuple[Node, KalmanUpdate]:
        """The fitted value, and the update at precision 1."""
        fitted = total(terms["design"] * stats["mean"], self.matrix[:1])
        return fitted, kalman_update(stats[self._width], self.matrix, terms["design"], terms["noise"])

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        fitted, update = self._predict(stats, terms)
        error, spread = (terms["value"] - terms["offset"]) - fitted, update.spread
        if self.precision:
            log_predictive, scale = student_step(stats, error, spread)
        else:
            log_predictive, scale = -0.5 * (log(2 * math.pi * spread) + error * error / spread), {}
        return log_predictive, {"mean": stats["mean"] + update.gain * error, self._width: update.width, **scale}

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        fitted, update = self._predict(stats, terms)
        centre, spread = terms["offset"] + fitted, update.spread
        if self.precision:
            return _predictive(student_predictive(stats, centre, spread), centre, axes)
        normal = _predictive(Normal({"loc": centre, "scale": sqrt(spread)}), centre, axes)
        return replace(normal, mean_of_exp=exp(centre + 0.5 * spread))


@dataclass(frozen=True)
class Rate:
    """value ~ Poisson(exposure × rate), or Gamma(concentration, exposure × rate) where the terms give one."""

    shape: Node
    rate: Node

    def initial(self) -> dict[str, Array]:
        return _scalars(shape=self.shape, rate=self.rate)

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        shape, rate, value, exposure = stats["shape"], stats["rate"], terms["value"], terms["exposure"]
        if "concentration" not in terms:
            return self._counts(stats, terms).log_density(value), {"shape": shape + value, "rate": rate + exposure}
        own = terms["concentration"]
        constant = log(shape) if own.is_const(1) else weigh(own - 1.0, log(value)) - log_beta(shape, own)
        log_predictive = constant + own * log(exposure / rate) - (shape + own) * log1p(exposure * value / rate)
        return log_predictive, {"shape": shape + own, "rate": rate + exposure * value}

    @staticmethod
    def _counts(stats: Nodes, terms: Nodes) -> Family:
        return NegativeBinomial({"total_count": stats["shape"], "logits": log(terms["exposure"] / stats["rate"])})

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        exposure = terms["exposure"]
        if "concentration" not in terms:
            return _predictive(self._counts(stats, terms), exposure * gamma_moment(stats, 1), axes)
        share = Beta({"concentration1": terms["concentration"], "concentration0": stats["shape"]})
        mean = terms["concentration"] / exposure * gamma_moment(stats, -1)
        return RunPredictive(mean, lambda x: share.log_mass(None, x / (abs(x) + stats["rate"] / exposure)), axes)


@dataclass(frozen=True)
class Chance:
    """value ~ Binomial(trials, p) or NegativeBinomial(misses, p), by the terms, with p ~ Beta(successes, failures).

    Where `flipped`, 1 − p takes the place of p.
    """

    successes: Node
    failures: Node

    def initial(self) -> dict[str, Array]:
        return _scalars(successes=self.successes, failures=self.failures)

    @staticmethod
    def _shapes(stats: Nodes, terms: Nodes) -> tuple[Node, Node]:
        a, b, flipped = stats["successes"], stats["failures"], terms["flipped"]
        return where(flipped, b, a), where(flipped, a, b)

    def _counts(self, stats: Nodes, terms: Nodes) -> BetaBinomial:
        a, b = self._shapes(stats, terms)
        return BetaBinomial({"concentration1": a, "concentration0": b, "total_count": terms["trials"]})

    def _observe_wait(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        (a, b), value, misses = self._shapes(stats, terms), terms["value"], terms["misses"]
        orders = -log_beta(value + 1.0, misses) - log(value + misses)
        after = self._shapes({"successes": a + value, "failures": b + misses}, terms)
        return orders + log_beta(a + value, b + misses) - log_beta(a, b), dict(zip(stats, after, strict=True))

    def _forecast_wait(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        """P(value ≤ x) is P(p < q), with q ~ Beta(x + 1, misses). It is integrated over the narrower of the two."""
        (a, b), misses = self._shapes(stats, terms), terms["misses"]

        def log_cdf(x: Node) -> Node:
            count = ir.apply("floor", abs(x)) + 1.0
            is_narrower = 1.0 / a + 1.0 / b < 1.0 / count + 1.0 / misses
            # P(p < q) is also P(1 − q < 1 − p).
            shapes = (where(is_narrower, *pair) for pair in ((misses, a), (count, b), (b, count), (a, misses)))
            return where(x < 0.0, -math.inf, _log_chance_below(*shapes))

        return RunPredictive(where(b > 1.0, misses * a / (b - 1.0), math.inf), log_cdf, axes, True)

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        if "misses" in terms:
            return self._observe_wait(stats, terms)
        a, b, value, trials = stats["successes"], stats["failures"], terms["value"], terms["trials"]
        hits = where(terms["flipped"], trials - value, value)
        is_single = trials.is_const(1)
        log_predictive = (
            log(where(hits, a, b) / (a + b)) if is_single else self._counts(stats, terms).log_density(value)
        )
        return log_predictive, {"successes": a + hits, "failures": b + (trials - hits)}

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        if "misses" in terms:
            return self._forecast_wait(stats, terms, axes)
        family = self._counts(stats, terms)
        return _predictive(
            family, terms["trials"] * family.concentration1 / (stats["successes"] + stats["failures"]), axes
        )


def _log_chance_below(a: Node, b: Node, c: Node, d: Node) -> Node:
    """log P(u < v) for u ~ Beta(a, b) and v ~ Beta(c, d), by the trapezoid rule on a stretched logit of v."""
    step = (ir.iota(_QUADRATURE) - _QUADRATURE.size // 2) * (9.0 / _QUADRATURE.size)
    logit = log(c / d) + sqrt(1.0 / c + 1.0 / d) * 0.5 * (exp(step) - exp(-step))
    log_weights = log(exp(step) + exp(-step)) - c * softplus(-logit) - d * softplus(logit)
    below = Beta({"concentration1": a, "concentration0": b}).log_mass(None, ir.apply("sigmoid", logit))
    with_it, without = (ir.reduce("logsumexp", node, [_QUADRATURE]) for node in (log_weights + below, log_weights))
    return with_it - without


@dataclass(frozen=True)
class Shares:
    """value ~ Categorical(p), with p ~ Dirichlet(counts) along `axis`."""

    counts: Node
    axis: Axis

    def initial(self) -> dict[str, Array]:
        return {"counts": Array(self.counts, (self.axis,))}

    def average(self, stats: Nodes, x: Node) -> Node:
        return total(stats["counts"] * x, [self.axis]) / total(stats["counts"], [self.axis])

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        chosen = equal(ir.iota(self.axis), terms["value"])
        return log(self.average(stats, chosen)), {"counts": stats["counts"] + chosen}

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        category = ir.iota(self.axis)
        return RunPredictive(
            self.average(stats, category), lambda x: log(self.average(stats, category <= x)), axes, True
        )


@dataclass(frozen=True)
class NormalWishart:
    """value ~ MultivariateNormal(offset + design × z, noise × Λ⁻¹), with z ~ MultivariateNormal(0, Λ⁻¹).

    Λ is Wishart with `df` degrees of freedom. `root` is a square root of its scale matrix, on the axes `matrix`.
    """

    df: Node
    root: Node
    log_root_determinant: Node
    # The diagonal of the scale matrix's inverse.
    squares: Node
    matrix: Axes

    def initial(self) -> dict[str, Array]:
        vectors = {"mean": Array(const(0.0), self.matrix[:1]), "squares": Array(self.squares, self.matrix[:1])}
        scalars = _scalars(df=self.df, variance=const(1.0), log_root_determinant=self.log_root_determinant)
        return {**vectors, **scalars, "root": Array(self.root, self.matrix)}

    @staticmethod
    def _update(stats: Nodes, terms: Nodes) -> KalmanUpdate:
        """Of z, in units of Λ⁻¹."""
        return kalman_update(stats["variance"], (), terms["design"], terms["noise"])

    def observe(self, stats: Nodes, terms: Nodes) -> tuple[Node, Nodes]:
        update = self._update(stats, terms)
        df, size, spread = stats["df"], self.matrix[0].size, update.spread
        error = (terms["value"] - terms["offset"]) - terms["design"] * stats["mean"]
        projected = total(stats["root"] * error, self.matrix[:1])
        distance = total(projected * projected, self.matrix[1:])
        log_growth = log1p(distance / spread)
        constant = math.lgamma(size / 2) - log_beta(0.5 * (df + (1.0 - size)), const(size / 2))
        log_volume = stats["log_root_determinant"] - size / 2 * log(math.pi * spread)
        return constant + log_volume - 0.5 * (df + 1.0) * log_growth, {
            "mean": stats["mean"] + update.gain * error,
            "squares": stats["squares"] + error * error / spread,
            "df": df + 1.0,
            "variance": update.width,
            "log_root_determinant": stats["log_root_determinant"] - 0.5 * log_growth,
            # The scale matrix narrows as a covariance would, with the error as the design.
            "root": kalman_update(stats["root"], self.matrix, error, spread).width,
        }

    def forecast(self, stats: Nodes, terms: Nodes, axes: Axes) -> RunPredictive:
        centre = terms["offset"] + terms["design"] * stats["mean"]
        scale = {"shape": 0.5 * (stats["df"] + (1.0 - self.matrix[0].size)), "rate": 0.5 * stats["squares"]}
        return _predictive(student_predictive(scale, centre, self._update(stats, terms).spread), centre, axes)


def _predictive(family: Family, mean: Node, axes: Axes) -> RunPredictive:
    return RunPredictive(mean, lambda x: family.log_mass(None, x), axes, family.discrete)


def _scalars(**nodes: Node) -> dict[str, Array]:
    return {name: Array(node, ()) for name, node in nodes.items()}
