"""What other languages call things, and what their users write that would give a wrong answer here."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from quivers.distributions import Family
from quivers.distributions.supports import Interval
from quivers.errors import CheckError, Span
from quivers.ir import Node, graph
from quivers.model.model import Site

_FAMILIES = {
    **dict.fromkeys(("mvnormal", "multinormal", "mvn"), "MultivariateNormal"),
    **dict.fromkeys(("lkj", "lkjcorr", "lkjcorrcholesky"), "LKJCholesky"),
    **dict.fromkeys(("multistudentt", "mvstudentt"), "MultivariateStudentT"),
    **dict.fromkeys(("gev", "genextreme"), "GeneralizedExtremeValue"),
    **dict.fromkeys(("gpd", "genpareto"), "GeneralizedPareto"),
    "expmodnormal": "ExGaussian",
    "wald": "InverseGaussian",
    "betaproportion": "Beta(mean=m, precision=k)",
    "gaussian": "Normal",
    "doubleexponential": "Laplace",
    "truncatednormal": "Normal(loc, scale) [low=a, high=b]",
    "halfflat": "Flat() [low=0]",
    "bernoullilogit": "Bernoulli(logits=eta)",
    "binomiallogit": "Binomial(n, logits=eta)",
    "categoricallogit": "Categorical(logits=eta)",
    "poissonlog": "Poisson(exp(eta))",
    **dict.fromkeys(("negbinomial2", "negativebinomial2"), "NegativeBinomial(mean=m, dispersion=k)"),
    **dict.fromkeys(("mixture", "normalmixture"), "marginalize z : K <- Categorical(w) [over=Row]"),
}
_FUNCTIONS = {
    **dict.fromkeys(("inv_logit", "invlogit", "expit", "logistic", "plogis"), "sigmoid"),
    **dict.fromkeys(("Phi", "pnorm", "ndtr"), "normal_cdf"),
    **dict.fromkeys(("ifelse", "if_else", "switch"), "where"),
    **dict.fromkeys(("lag", "shift"), "prev"),
    **dict.fromkeys(("solve", "solve_triangular"), "solve_lower"),
    **dict.fromkeys(("dot", "dot_product", "matmul"), "a @ b"),
    **dict.fromkeys(("diag", "diag_matrix"), "x * (A == A')"),
    **dict.fromkeys(("len", "length"), "size(Row)"),
    **dict.fromkeys(("append_row", "append_col", "concatenate", "cat"), "concat(a, b)"),
    **dict.fromkeys(("eigen", "eig", "eigenvalues_sym", "eigenvectors_sym"), "eigh(S)"),
    **dict.fromkeys(("det", "determinant", "log_determinant", "slogdet"), "logdet(A)"),
    "expm": "matrix_exp(A)",
    "transpose": "x'",
    "cumprod": "exp(cumsum(log(x)))",
    "ln": "log",
    "std": "sd",
    "variance": "var",
    "log_sum_exp": "logsumexp",
    "cumulative_sum": "cumsum",
    "clip": "clamp",
    "gammaln": "lgamma",
}
_OPTIONS = {
    **dict.fromkeys(("lower", "min"), ("low",)),
    **dict.fromkeys(("upper", "max"), ("high",)),
    **dict.fromkeys(("censored", "censor", "cens"), ("right_censored", "left_censored")),
}
_DENSITIES = {
    **dict.fromkeys(("_lpdf", "_lpmf", "_logpdf", "_logpmf"), "log_prob"),
    **dict.fromkeys(("_lcdf", "_logcdf"), "log_cdf"),
    **dict.fromkeys(("_lccdf", "_logsf"), "log_survival"),
}
_RESCALING = ("gather", "div", "sqrt", "pow")


def family_hint(name: str) -> str | None:
    ours = _FAMILIES.get(name.casefold().replace("_", ""))
    return ours and f"Write `{ours}`."


def function_hint(name: str) -> str | None:
    if ours := next((ours for suffix, ours in _DENSITIES.items() if name.endswith(suffix)), None):
        return f"`observe` adds a family's log density. As a value, write `{ours}(Family(...), x)`."
    return f"Write `{_FUNCTIONS[name]}`." if name in _FUNCTIONS else None


def option_hint(name: str, allowed: Collection[str]) -> str | None:
    meant = " or ".join(f"`{ours}`" for ours in _OPTIONS.get(name, ()) if ours in allowed)
    return f"Write {meant}." if meant else None


def refuse_dispersion_as_probs(family: type[Family], probs: Node, latents: Sequence[Site], span: Span) -> None:
    """Stan and PyMC write `NegativeBinomial(mean, dispersion)`. Read torch's way, that would still fit and converge."""
    supports = {site.value.node: site.distribution.support for site in latents}
    parts = graph.walk([probs], lambda node: node.op in _RESCALING)
    leaves = [part for part in parts if part.free and part.op not in _RESCALING]

    def is_unbounded(leaf: Node) -> bool:
        if leaf.op == "exp":
            return leaf.args[0].op != "neg"
        support = supports.get(leaf)
        return isinstance(support, Interval) and support.high.is_const(math.inf)

    if len(leaves) == 1 and is_unbounded(leaves[0]):
        named = ", ".join(f"{name}=..." for name in family.form_elsewhere)
        hint = f"Write `{family.name}({named})`, or `probs=` if this is a probability."
        raise CheckError(f"`{family.name}` takes a probability second, but this can exceed 1.", span, hint)
