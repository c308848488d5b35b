"""The built-in names, as an editor describes them."""

from __future__ import annotations

from quivers import distributions
from quivers.dsl import bases, ode


def _spelt(parameter: distributions.Parameter) -> str:
    return parameter.name + ("" if parameter.default is None else f"={parameter.default:g}")


# The parameters of each form. Arguments by position follow the first.
FAMILIES = {
    name: " | ".join(", ".join(_spelt(family.declared[each]) for each in form) for form in family.forms)
    for name, family in distributions.FAMILIES.items()
}

# Each with its parameters and its meaning.
FUNCTIONS = {
    **dict.fromkeys(("abs", "sign", "floor", "ceil", "sqrt", "square", "exp", "log2", "log10"), ("x", "")),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), ("x", "")),
    "round": ("x", "Halves go to the even neighbour."),
    "log": ("x", "The natural logarithm."),
    "expm1": ("x", "exp(x) − 1, accurate near 0."),
    "log1p": ("x", "log(1 + x), accurate near 0."),
    "lgamma": ("x", "The logarithm of the gamma function."),
    "sigmoid": ("x", "The inverse logit, 1 / (1 + exp(−x))."),
    "logit": ("p", "log(p / (1 − p))."),
    "softplus": ("x", "log(1 + exp(x))."),
    "normal_cdf": ("z", "The standard normal distribution function, or inverse probit."),
    "erf": ("x", "The error function."),
    "erfc": ("x", "1 − erf(x)."),
    "pi": ("", "The number π."),
    "inf": ("", "Infinity."),
    "pow": ("a, b", "a to the power b."),
    "minimum": ("a, b", "The lesser, element by element."),
    "maximum": ("a, b", "The greater, element by element."),
    "logaddexp": ("a, b", "log(exp(a) + exp(b))."),
    "clamp": ("x, low, high", "x, moved into the range from low to high."),
    "where": ("condition, a, b", "a where the condition holds, and b elsewhere."),
    "sum": ("x, Axis | x", "The total along an axis."),
    "prod": ("x, Axis | x", "The product along an axis."),
    "mean": ("x, Axis | x", "The mean along an axis."),
    "var": ("x, Axis | x", "The variance along an axis, dividing by n − 1."),
    "sd": ("x, Axis | x", "The standard deviation along an axis, dividing by n − 1."),
    "max": ("x, Axis | x | a, b", "The greatest along an axis, or the greater of two."),
    "min": ("x, Axis | x | a, b", "The least along an axis, or the lesser of two."),
    "logsumexp": ("x, Axis | x", "log(sum(exp(x))) along an axis."),
    "softmax": ("x, Axis | x", "Probabilities in proportion to exp(x), along an axis."),
    "cumsum": ("x, Axis | x", "The running total along an axis."),
    "solve_lower": ("L, b", "The x with L @ x equal to b, for a lower triangular L."),
    "solve_upper": ("U, b", "The x with U @ x equal to b, for an upper triangular U."),
    "cholesky": ("S", "The lower Cholesky factor."),
    "matrix_exp": ("A", "The matrix exponential."),
    "logdet": ("A", "The logarithm of the determinant."),
    "eigh": ("S", "The eigenvalues and the eigenvectors of a symmetric matrix, as two results."),
    "poly": ("x, degree", "Orthogonal polynomials, as in R."),
    "bs": ("x, df, knots, degree, low, high", "B-splines without the first, as in R."),
    "ns": ("x, df, knots, low, high", "Natural cubic splines, as in R."),
    "bspline": ("x, df, degree, low, high", "All the B-splines on evenly spaced knots."),
    "ode": ("f, initial, start, times, ...", "The state at each time, where f(t, state, ...) is its derivative."),
    "prev": ("x, lag, before | x, lag | x", "An earlier row. The value `before` stands in ahead of the first."),
    "concat": ("a, b, ...", "Arrays joined end to end."),
    "split": ("x, lengths", "An array cut into ragged rows."),
    "size": ("Axis", "The number of an object's elements."),
    "require": ("x, condition, message", "Gives x. Data that break the condition are an error."),
    "icar_scaling": ("Area, first, second", "The scaling factor of a graph of neighbours."),
    "log_prob": ("distribution, x", "The log density at x."),
    "log_cdf": ("distribution, x", "log P(X ≤ x)."),
    "log_survival": ("distribution, x", "log P(X > x)."),
}
# Those that only a `data` line may call.
DATA_FUNCTIONS = {
    "factor": ("g, reference", "An indicator for each level but the first, or but the reference."),
    "indicators": ("g", "An indicator for every level."),
    "droplevels": ("column", "The column, without the categories that never occur in it."),
    "levels": ('column, "lowest", ...', "The column, as an ordered categorical of these levels."),
    "interaction": ("a, b, ...", "A label for each combination of the columns' labels."),
}
# The arguments that may be given by keyword.
KEYWORD_ARGUMENTS = {
    **{name: basis.keywords for name, basis in bases.BASES.items()},
    "ode": ode.KEYWORDS,
    "factor": ("reference",),
}

_DRAWING = {
    "low=": "Truncates below, and renormalises. On `Flat` it only constrains.",
    "high=": "Truncates above, and renormalises. On `Flat` it only constrains.",
    "ordered": "Conditions on increasing values along the last axis.",
    "sum_to_zero": "Conditions on a zero sum along the last axis.",
}
_ZEROS = {
    "zero_inflated=": "The probability of an extra zero.",
    "hurdle=": "The probability of a zero. Other values are drawn from the family, without its zero.",
}
_STEPPING = {
    "by=": "The column that tells a panel's groups apart. Each restarts `prev` and `then`.",
    "along=": "The axis that `prev` and `then` step along.",
}
# By the keyword of the line that takes them, and spelt as they are typed.
OPTIONS: dict[str, dict[str, str]] = {
    "sample": {**_DRAWING, **_ZEROS, **_STEPPING, "as=auxiliary": "Leaves it out of summaries."},
    "observe": {
        **_DRAWING,
        **_ZEROS,
        **_STEPPING,
        "weights=": "Multiplies each row's log density.",
        "interval_end=": "Interval censoring: the value lies in (y, end], and is exact where they are equal.",
        "left_censored=": "Scores P(Y ≤ y) where this is 1.",
        "right_censored=": "Scores P(Y > y) where this is 1.",
        "at_most=": "Scores P(Y ≤ y) where this is 1.",
        "less_than=": "Scores P(Y < y) where this is 1.",
        "at_least=": "Scores P(Y ≥ y) where this is 1.",
        "more_than=": "Scores P(Y > y) where this is 1.",
        "via=": "The column that gives each row's group, whose summed-out index it reads.",
    },
    "marginalize": {
        **_ZEROS,
        **_STEPPING,
        "over=": "One index for each element of this axis.",
        "reduction=logsumexp": "The only reduction.",
    },
    "let": {**_STEPPING, "as=parameter": "Shows it in summaries."},
    "score": {**_STEPPING, "as=likelihood": "It is the log likelihood of each row, and counts in LOO."},
    "object": {"step=": "How far apart its labels lie."},
    "family": {
        "low=": "The least value.",
        "high=": "The greatest value.",
        "discrete": "Its values are whole numbers.",
        "requires=": "A condition on its parameters.",
    },
}
