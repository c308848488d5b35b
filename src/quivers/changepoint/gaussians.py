"""Recognise the Gaussian families: linear regression, and the multivariate Normal under a Wishart prior."""

from __future__ import annotations

from collections.abc import Sequence

from quivers import ir
from quivers.changepoint import families
from quivers.changepoint.families import Nodes, gamma_moment
from quivers.changepoint.grouping import (
    GAMMAS,
    ONE,
    ZERO,
    Group,
    Match,
    as_gamma,
    is_degree,
    multiple,
    refusal,
    substituted,
)
from quivers.distributions.multivariate import Scaled
from quivers.distributions.supports import identity, times_transpose
from quivers.ir import Axes, Axis, Node, total
from quivers.ir.forms import affine, degree
from quivers.ir.functions import equal
from quivers.model.model import Site

# The power of the covariance that each way of giving a Gaussian's scale is.
_SCALES = {"scale": 0.5, "scale_tril": 0.5, "covariance_matrix": 1.0, "precision_matrix": -1.0}


def _scale(site: Site) -> tuple[str, Node]:
    return next((name, node) for name, node in site.distribution.arguments.items() if name in _SCALES)


def _standardised(coefficients: Sequence[Site]) -> dict[Node, Node]:
    """Each Gaussian latent in terms of standard normal ones, which take over their names."""
    values: dict[Node, Node] = {}
    for site in coefficients:
        law, z = site.distribution.family, site.value.node
        if any(other.name in _scale(site)[1].free for other in coefficients):
            raise refusal(site, "its scale depends on a Normal latent")
        if isinstance(law, Scaled):
            row, column = law.event
            spread = total(law.root * ir.rename(z, {row: column}), [column])
        else:
            spread = law.arguments["scale"] * z
        values[z] = substituted(law.arguments["loc"], values) + spread
    return values


def match_regression(group: Group) -> Match:
    precision = group.sole(list(GAMMAS), ("Normal", "MultivariateNormal"))
    coefficients = [site for site in group.latents if site is not precision]
    names = [site.name for site in coefficients]
    *prior, power = as_gamma(precision) if precision else (1.0,)
    unit = {precision.value.node: ONE} if precision else {}
    standardised = _standardised(coefficients)
    size = sum(ir.count(ir.without(site.value.axes, group.series)) for site in coefficients)
    axis = Axis(-2, "coefficient", 0, size)
    matrix = (axis, axis.primed()) if size > 1 else ()
    basis = _basis(coefficients, group.series, ir.iota(axis) if matrix else ZERO)

    terms = []
    for site in group.observed:
        scale = site.distribution.arguments["scale"]
        if scale.free & set(names):
            raise refusal(site, "its scale depends on a Normal latent")
        form = affine(substituted(site.distribution.arguments["loc"], standardised), names)
        if form is None:
            raise refusal(site, "its mean is not linear in the latents")
        if precision:
            deviation = f"`{'1 / ' * (power > 0)}sqrt({precision.name})`"
            if not is_degree(scale, precision, -0.5 * power):
                raise refusal(site, f"its scale is not proportional to {deviation}")
            if precision.name in form.offset.free:
                raise refusal(site, f"its mean depends on `{precision.name}`")
            for each in (each for each in coefficients if each.name in form.linear.free):
                own = affine(form.linear, [each.name])
                if own is None or not is_degree(own.linear, precision, -0.5 * power):
                    raise refusal(each, f"its prior scale must be proportional to {deviation}, as the noise's is")
        noise = substituted(scale, unit)
        terms.append({"offset": form.offset, "design": substituted(form.linear, unit | basis), "noise": noise * noise})

    def means(stats: Nodes) -> Nodes:
        found = {precision.name: gamma_moment(stats, power)} if precision else {}
        for site in coefficients:
            form = affine(standardised[site.value.node], names)
            own = degree(form.linear, precision.name) if form and precision else 0.0
            if form and own is not None:
                # A latent that the program scales later, as in `z / sqrt(p)`, shares in the precision's uncertainty.
                moment = gamma_moment(stats, power * own + 0.5) if precision else ONE
                fitted = total(substituted(form.linear, unit | basis) * stats["mean"], matrix[:1])
                found[site.name] = substituted(form.offset, unit) + fitted * moment
        return found

    return Match(families.Regression(matrix, (prior[0], prior[1]) if precision else None), terms, means)


def _basis(coefficients: Sequence[Site], series: Axes, position: Node) -> dict[Node, Node]:
    """Lay the coefficients end to end: each becomes 1 at its own position and 0 elsewhere."""
    basis, start = {}, 0
    for site in coefficients:
        axes, index = ir.without(site.value.axes, series), ZERO
        for axis in axes:
            index = index * axis.size + ir.iota(axis)
        basis[site.value.node] = equal(position, index + start)
        start += ir.count(axes)
    return basis


def match_multivariate(group: Group) -> Match:
    wishart = next((site for site in group.latents if site.distribution.family.name == "Wishart"), None)
    if wishart is None:
        raise refusal(group.observed[0], "its precision matrix must be a latent with a `Wishart` prior")
    group.sole(["Wishart"], ["MultivariateNormal"])
    law, matrix = wishart.distribution.family, wishart.value.axes[-2:]
    assert isinstance(law, Scaled)

    def variance(site: Site) -> Node:
        """The c in covariance = c Λ⁻¹."""
        name, node = _scale(site)
        is_precision = name == "precision_matrix" and site.distribution.event == matrix
        factor = multiple(node, wishart.value.node, matrix) if is_precision else None
        if factor is None or group.reads_latents(factor):
            raise refusal(site, f"it must take `precision_matrix=` a multiple of `{wishart.name}`")
        return 1.0 / factor

    mean = None
    for site in (site for site in group.latents if site is not wishart):
        if mean or ir.without(site.distribution.batch_axes, group.series):
            raise refusal(site, f"`{wishart.name}` can govern only one mean")
        mean = site
    centre, width = (group.known(mean, "loc"), variance(mean) ** 0.5) if mean else (ZERO, ZERO)
    terms = []
    for site in group.observed:
        form = affine(site.distribution.arguments["loc"], [mean.name] if mean else [])
        slope = multiple(form.linear, mean.value.node, matrix) if form and mean else ZERO
        if form is None or slope is None or group.reads_latents(form.offset + slope):
            raise refusal(site, "its mean is not a known vector plus a multiple of the latent mean")
        terms.append({"offset": form.offset + slope * centre, "design": slope * width, "noise": variance(site)})

    def means(stats: Nodes) -> Nodes:
        found = {wishart.name: stats["df"] * times_transpose(stats["root"], matrix)}
        return found | ({mean.name: centre + width * stats["mean"]} if mean else {})

    side = matrix[1].fresh()
    columns = law.squared_distance(identity((matrix[0], side)))
    squares = ir.rename(columns, {side: matrix[0]})
    return Match(
        families.NormalWishart(law.arguments["df"], law.root, law.log_root_determinant, squares, matrix), terms, means
    )
