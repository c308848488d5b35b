"""The families of brms: how the language spells each, its links, and the priors of its other parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from quivers.errors import CheckError, nearest
from quivers.formula.expressions import rounded, spread_of
from quivers.formula.parser import Arguments, as_written, parse
from quivers.syntax import tree as s
from quivers.util import printable


@dataclass(frozen=True)
class Link:
    # The mean, given the linear predictor.
    inverse: str
    of: Callable[[float], float]
    # Whether the linear predictor is free of the outcome's units.
    is_relative: bool = True


LINKS = {
    "identity": Link("{}", float, is_relative=False),
    "log": Link("exp({})", math.log),
    "logm1": Link("1 + exp({})", lambda x: math.log(x - 1)),
    "inverse": Link("1 / ({})", lambda x: 1 / x, is_relative=False),
    "1/mu^2": Link("1 / sqrt({})", lambda x: 1 / x**2, is_relative=False),
    "sqrt": Link("square({})", math.sqrt, is_relative=False),
    "logit": Link("sigmoid({})", lambda p: math.log(p / (1 - p))),
    "probit": Link("normal_cdf({})", NormalDist().inv_cdf),
    "cloglog": Link("-expm1(-exp({}))", lambda p: math.log(-math.log1p(-p))),
    "cauchit": Link("0.5 + atan({}) / pi()", lambda p: math.tan(math.pi * (p - 0.5))),
}


@dataclass(frozen=True)
class Parameter:
    """One beside the mean."""

    meaning: str
    link: str
    # Its prior, about a `typical` value, which is a function of the outcome.
    prior: str
    typical: Callable[[np.ndarray], float]

    def prior_for(self, outcome: np.ndarray) -> str:
        return self.prior.format(rounded(self.typical(outcome)))


@dataclass(frozen=True)
class Support:
    words: str
    holds: Callable[[np.ndarray], np.ndarray]
    is_discrete: bool = False


REAL = Support("numbers", np.isfinite)
LABELS = Support("categories", np.isfinite, is_discrete=True)
_POSITIVE = Support("positive numbers", lambda y: y > 0)
_SHARES = Support("numbers strictly between 0 and 1", lambda y: (y > 0) & (y < 1))
_COUNTS = Support("counts", lambda y: (y >= 0) & (y % 1 == 0), is_discrete=True)
_BINARY = Support("0 and 1", lambda y: (y == 0) | (y == 1), is_discrete=True)


@dataclass(frozen=True)
class Family:
    """In `call` and `lets`, braces hold `mu`, `trials`, a parameter or an earlier let."""

    call: str
    # The first is the default.
    links: tuple[str, ...]
    support: Support
    parameters: dict[str, Parameter] = field(default_factory=dict)
    lets: dict[str, str] = field(default_factory=dict)
    # The option that adds zeros.
    zeros: str | None = None
    # Whether `mu` is the mean of the outcome's logarithm.
    is_of_log: bool = False

    @property
    def has_trials(self) -> bool:
        return "{trials}" in self.call


def _shape(typical: Callable[[np.ndarray], float]) -> Parameter:
    """Good predictors leave it far above the outcome's own value, so the prior's tails are heavy."""
    return Parameter("The shape: the larger it is, the less the outcome varies", "log", "LogLogistic({}, 0.7)", typical)


def _of_counts(typical: float) -> Parameter:
    """The likelihood stays flat as it grows without bound, so only a lighter tail gives it a mean."""
    return replace(_shape(lambda y: typical), prior="LogNormal(log({}), 2.5)")


def _size(meaning: str) -> Parameter:
    return Parameter(meaning, "log", "HalfStudentT(3, {})", spread_of)


def _with_zeros(family: Family, option: str) -> Family:
    name, meaning = ("zi", "an extra zero") if option == "zero_inflated" else ("hu", "a zero")
    zeros = Parameter(f"The probability of {meaning}", "logit", "Beta(1, 1)", lambda y: 0.5)
    support = replace(family.support, holds=lambda y: family.support.holds(y) | (y == 0))
    return replace(family, support=support, parameters=family.parameters | {name: zeros}, zeros=f"{option}={{{name}}}")


_OF_REALS = ("identity", "log", "inverse")
_OF_SIZES = ("log", "identity", "inverse", "sqrt")
_OF_SHARES = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
_SIGMA = {"sigma": _size("The residual standard deviation")}
_NU = Parameter("The degrees of freedom", "logm1", "Gamma(2, 0.1) [low=1]", lambda y: 15.0)
_PRECISION = "The precision: the larger it is, the less the outcome varies"

FAMILIES = {
    "gaussian": Family("Normal({mu}, {sigma})", _OF_REALS, REAL, _SIGMA),
    "student": Family(
        "StudentT({nu}, {mu}, {sigma})", _OF_REALS, REAL, {"sigma": _size("The residual scale"), "nu": _NU}
    ),
    "skew_normal": Family(
        "SkewNormal({mu} - {omega} * {shift}, {omega}, {alpha})",
        _OF_REALS,
        REAL,
        _SIGMA | {"alpha": Parameter("The skewness", "identity", "Normal(0, 4)", lambda y: 0.0)},
        {
            "shift": "sqrt(2 / pi()) * {alpha} / sqrt(1 + square({alpha}))",
            "omega": "{sigma} / sqrt(1 - square({shift}))",
        },
    ),
    "exgaussian": Family(
        "ExGaussian({mu} - {beta}, {sigma}, 1 / {beta})",
        _OF_REALS,
        REAL,
        {
            "sigma": _size("The standard deviation of the normal part"),
            "beta": _size("The mean of the exponential part"),
        },
    ),
    "lognormal": Family("LogNormal({mu}, {sigma})", ("identity",), _POSITIVE, _SIGMA, is_of_log=True),
    "gamma": Family(
        "Gamma(mean={mu}, shape={shape})",
        _OF_SIZES,
        _POSITIVE,
        {"shape": _shape(lambda y: (y.mean() / spread_of(y)) ** 2)},
    ),
    "exponential": Family("Exponential(1 / {mu})", _OF_SIZES, _POSITIVE),
    "weibull": Family(
        "Weibull({mu} / exp(lgamma(1 + 1 / {shape})), {shape})",
        _OF_SIZES,
        _POSITIVE,
        {"shape": replace(_shape(lambda y: y.mean() / spread_of(y)), prior="LogNormal(log({}), 1.5)")},
    ),
    "inverse.gaussian": Family(
        "InverseGaussian({mu}, {shape})",
        (*_OF_SIZES, "1/mu^2"),
        _POSITIVE,
        {"shape": _shape(lambda y: y.mean() * (y.mean() / spread_of(y)) ** 2)},
    ),
    "beta": Family(
        "Beta(mean={mu}, precision={phi})",
        _OF_SHARES,
        _SHARES,
        {"phi": replace(_shape(lambda y: y.mean() * (1 - y.mean()) / spread_of(y) ** 2), meaning=_PRECISION)},
    ),
    "bernoulli": Family("Bernoulli({mu})", _OF_SHARES, _BINARY),
    "binomial": Family("Binomial({trials}, {mu})", _OF_SHARES, _COUNTS),
    "beta_binomial": Family(
        "BetaBinomial({mu} * {phi}, (1 - {mu}) * {phi}, {trials})",
        _OF_SHARES,
        _COUNTS,
        {"phi": replace(_of_counts(10.0), meaning=_PRECISION)},
    ),
    "poisson": Family("Poisson({mu})", _OF_SIZES, _COUNTS),
    "negbinomial": Family(
        "NegativeBinomial(mean={mu}, dispersion={shape})", _OF_SIZES, _COUNTS, {"shape": _of_counts(3.0)}
    ),
    "geometric": Family("NegativeBinomial(mean={mu}, dispersion=1)", _OF_SIZES, _COUNTS),
    "cumulative": Family("Ordered{link}({mu}, {cutpoints})", ("logit", "probit"), LABELS),
    "categorical": Family("Categorical(logits={mu})", ("logit",), LABELS),
}
FAMILIES |= {
    f"{option}_{name}": _with_zeros(FAMILIES[name], option)
    for option, names in {
        "zero_inflated": ("poisson", "negbinomial", "binomial", "beta_binomial", "beta"),
        "hurdle": ("poisson", "negbinomial", "gamma", "lognormal"),
    }.items()
    for name in names
}
# What lme4, mgcv and Bambi call them.
_ALIASES = {
    **{"normal": "gaussian", "t": "student", "scat": "student", "betar": "beta", "wald": "inverse.gaussian"},
    **dict.fromkeys(("nb", "nbinom2", "negativebinomial", "negative_binomial", "negative.binomial"), "negbinomial"),
    "inverse_gaussian": "inverse.gaussian",
}


def read_family(text: object) -> tuple[str, str]:
    """The names of the family and of its link, from text such as `poisson` or `binomial(link = "probit")`."""
    example = 'Write it as in "poisson" or "bernoulli(probit)".'
    if not isinstance(text, str):
        raise CheckError(f"`family` must be text, not {type(text).__name__}.", hint=example)
    match parse(text, "family"):
        case [(s.Name(text=written) | s.Call(name=written)) as node]:
            name = _ALIASES.get(written.lower(), written.lower())
        case _:
            raise CheckError(f"`{printable(text)}` is not a family.", hint=example)
    if name not in FAMILIES:
        hint = nearest(name, FAMILIES) or f"The families are {', '.join(FAMILIES)}."
        raise CheckError(f"There is no family `{printable(written)}`.", node.span, hint)
    links = FAMILIES[name].links
    given = Arguments(node, ["link"], 0).given.get("link") if isinstance(node, s.Call) else None
    link = links[0] if given is None else given.value if isinstance(given, s.Text) else as_written(given)
    if given and link not in links:
        raise CheckError(f"`{name}` has no such link.", given.span, f"Its links are {', '.join(links)}.")
    return name, link
