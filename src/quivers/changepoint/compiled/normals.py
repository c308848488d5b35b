"""Each run's posterior as one normal distribution, for segment programs that have many latents.

The density is a product of *factors*, from the prior and from the rows. Each reads the latents through a few linear
*predictors*, and a quadratic in those, its *site*, stands for it in the normal. A visit puts the factor in the place of
its site, fits a normal to the result, and keeps the ratio as the new site (expectation propagation). The fit is a
regression of the native gradient on weighted points. That gives the mean and covariance, and is exact for a factor
that is quadratic, however few the points.

A run keeps its latest rows, and *sweeps* over them again when the posterior has moved. Older sites stay as they were
left. A sweep exchanges only a power of each site, since whole exchanges diverge under heavy tails or an unknown scale.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import Address, compiled, doubles, inlined, view_as
from quivers.changepoint.compiled.posteriors import (
    SHARED,
    add_product,
    add_scaled,
    call,
    copy,
    dot,
    fill,
    is_same,
    load,
    multiply,
    part,
    past,
    rescale,
    store,
    tempering,
)

# Where each part of a run's statistic starts. `rows` is a ring, in which each row's terms are followed by its sites.
PARTS = ("mean", "covariance", "header", "prior_sites", "rows")
# The header: how many rows the run has seen, the log evidence that it has found and not yet given as a log
# predictive, how far the rows have moved it since the last sweep, and how many visits of that sweep failed.
SEEN, OWED, DRIFT, FAILED = range(4)
# A site is its centre, its gradient and its negative Hessian there, and then its value. Quadratics have the same form.
QUADRATICS = ("cavity", "fitted", "difference", "former")
MATRICES = ("spread", "root", "inverse_root", "moments", "slopes", "curvature", "inverse")
VECTORS = ("centroid", "pull", "shift")
# The predictors' mean, covariance and precision before a visit.
FIRST = ("start", "first_spread", "first_precision")
# Over a factor's points, for each predictor and for one more.
TABLES = ("points", "offsets", "values", "normalised", "weights", "products")
_WORK = "normal given design gains quadratic_site quadratic curved likelihood"
_SIZES = "dimension width capacity row_size"
SQUARES = (*QUADRATICS, *MATRICES, *VECTORS, *FIRST)
RECORD = np.dtype([(name, "i8") for name in (*f"{SHARED} {_WORK} {_SIZES}".split(), *PARTS, *SQUARES, *TABLES)])
# `quadratic`, `curved` and `likelihood` are chains of factors. One stands for so many `copies`, as for the elements of
# a vector, and its functions are `given` the terms and then the copy's number. It has `rank` predictors, and vectors of
# those are padded to `width`. `standard` has `count` points of a standard normal, with `log_weights`. `linear` gives
# the predictors' coefficients and offsets, and `density` the gradient and value.
_FACTOR = "next copies site_size rank width count standard log_weights linear density normalise exp"
FACTOR = np.dtype([(name, "i8") for name in _FACTOR.split()])

Normals = Any
Factor = Any
_normals_at, _factor_at = (view_as(numba.from_dtype(each)) for each in (RECORD, FACTOR))

# Moves are Kullback–Leibler divergences. A fit has settled when it moves this little for each predictor, and a sweep
# when its visits do for each latent. Sweeps start after a drift of so much times the root of their number.
_SETTLED, _SWEPT, _DRIFTED = 0.02, 0.001, 0.25
_MOST_ROUNDS, _MOST_SWEEPS, _MOST_PRIOR_SWEEPS = 60, 20, 20
# A round may multiply a variance by this much, and the first may move by so many standard deviations.
_GROWTH, _REACH = 4.0, 3.0
_POWER = 0.75
# A value that refutes a run leaves its sites far from where they hold, and a sweep may then find any evidence at all.
# So one that fails to settle may add only this much to a log predictive, and this much to those that follow.
_MOST_REPAID, _MOST_OWED = 3.0, 30.0


def update(address: Address, run: Address, series: int, _: int) -> float:
    f = _normals_at(address)
    row, prior, header = past(f.incoming, 1), past(f.priors, series * f.size), part(f.normal, f.header)
    # The prior's normal is followed by the terms that it was fitted with.
    if not (doubles(prior)[f.covariance] and is_same(row, past(prior, f.rows), f.prior_terms)):
        _fit_prior(f, row)
        copy(f.normal, prior, f.rows)
        copy(row, past(prior, f.rows), f.terms)
    load(run, f.normal, f.header, f.prior_sites)
    if not header[SEEN]:
        store(prior, run, 0, f.rows)
    if not doubles(f.incoming)[0]:
        return 0.0
    load(run, f.normal, 0, f.prior_sites)
    owed, seen = header[OWED], max(int(header[SEEN]), 0)
    start = f.rows + seen % f.capacity * f.row_size
    for at in range(f.row_size):
        doubles(f.normal)[start + at] = doubles(row)[at] if at < f.terms else 0.0
    header[SEEN], header[OWED] = header[SEEN] + 1.0, 0.0
    header[DRIFT] += _visit_all(f, f.likelihood, row, past(f.normal, start + f.terms), True)
    store(f.normal, run, start, start + f.row_size)
    end, most, log_predictive, header[OWED] = f.prior_sites, _MOST_REPAID, header[OWED], owed
    if header[DRIFT] > _DRIFTED * math.sqrt(f.dimension):
        end = f.rows + min(seen + 1, f.capacity) * f.row_size
        load(run, f.normal, f.prior_sites, end)
        most = math.inf if _sweep(f, row, end) else most
    repaid = min(header[OWED], most)
    header[OWED] = min(header[OWED] - repaid, _MOST_OWED)
    store(f.normal, run, 0, end)
    return log_predictive + repaid


@compiled
def _fit_prior(f: Normals, row: Address) -> None:
    """It starts as a standard normal, which is the site of the prior's quadratic part."""
    d = f.dimension
    fill(f.normal, 0.0, f.size)
    fill(f.quadratic_site, 0.0, (d + 3) * f.width)
    for a in range(d):
        doubles(f.normal)[f.covariance + a * f.width + a] = doubles(f.quadratic_site)[(2 + a) * f.width + a] = 1.0
    doubles(f.quadratic_site)[(d + 2) * f.width] = -0.5 * d * math.log(2.0 * math.pi)
    for _ in range(_MOST_PRIOR_SWEEPS):
        moved = _visit_all(f, f.curved, row, past(f.normal, f.prior_sites), True)
        if moved + _visit_all(f, f.quadratic, row, f.quadratic_site, True) < 1e-6:
            break
    part(f.normal, f.header)[OWED] = 0.0


@compiled
def _sweep(f: Normals, row: Address, end: int) -> bool:
    """Gives whether every site has settled."""
    header = part(f.normal, f.header)
    for _ in range(_MOST_SWEEPS):
        header[DRIFT] = header[FAILED] = 0.0
        moved = _visit_all(f, f.curved, row, past(f.normal, f.prior_sites), False)
        for start in range(f.rows, end, f.row_size):
            moved += _visit_all(f, f.likelihood, past(f.normal, start), past(f.normal, start + f.terms), False)
        if moved < _SWEPT * f.dimension:
            return not header[FAILED]
    return False


@compiled
def _visit_all(f: Normals, factor: Address, row: Address, site: Address, is_needed: bool) -> float:
    moved = 0.0
    copy(row, f.given, f.terms)
    while factor:
        p = _factor_at(factor)
        for number in range(p.copies):
            doubles(f.given)[f.terms] = number
            moved += _visit(f, p, site, is_needed)
            site = past(site, p.site_size)
        factor = p.next
    return moved


@compiled
def _visit(f: Normals, p: Factor, site: Address, is_needed: bool) -> float:
    """Fit a factor's site afresh, and give how far that moved the normal. A fit that does not settle is of no use."""
    k, w, power = p.rank, p.width, 1.0 if is_needed else _POWER
    _project(f, p)
    # The cavity is the predictors' normal without the site.
    copy(site, f.former, p.site_size)
    _recentre(f, p, f.former, f.fitted)
    _subtract(p, f.cavity, f.fitted, f.former, power)
    # Sites can be convex, and leave no proper cavity.
    if not (is_needed or _factorise(p, past(f.cavity, 2 * w), f.root) > -math.inf):
        part(f.normal, f.header)[FAILED] += 1.0
        return 0.0
    copy(past(f.fitted, 2 * w), f.first_precision, k * w)
    copy(f.fitted, f.start, w)
    copy(f.given, past(f.points, k * p.count), f.terms + 1)
    log_volume, reach, moved, log_mass = _value(p, f.fitted)[0], _REACH, math.inf, 0.0
    for done in range(_MOST_ROUNDS):
        log_mass, size = _weigh(f, p, power)
        moved, length = _refit(f, p, size, reach, 1.0 if done < 8 else 0.5)
        reach *= 2.0 if length > reach else 1.0
        if moved < _SETTLED * k:
            break
    if not (is_needed or moved < _SETTLED * k):
        part(f.normal, f.header)[FAILED] += 1.0
        return 0.0
    part(f.normal, f.header)[OWED] += log_mass
    _recentre(f, p, f.cavity, f.fitted)
    _recentre(f, p, f.former, f.fitted)
    _subtract(p, f.difference, f.fitted, f.cavity, 1.0)
    _value(p, f.difference)[0] += log_mass
    _subtract(p, site, f.difference, f.former, power - 1.0)
    return _carry_back(f, p) + _value(p, f.fitted)[0] - log_volume


@inlined
def _value(p: Factor, quadratic: Address) -> Any:
    return part(quadratic, (p.rank + 2) * p.width)


@compiled
def _project(f: Normals, p: Factor) -> None:
    """Leave the predictors' normal in `fitted` and `spread`, and their covariances with the latents in `gains`."""
    k, w, width = p.rank, p.width, f.width
    call(p.linear, f.given, f.design)
    fill(f.fitted, 0.0, 2 * w)
    fill(f.spread, 0.0, k * w)
    for a in range(k):
        line, gain = past(f.design, a * width), past(f.gains, a * width)
        doubles(f.fitted)[a] = doubles(f.design)[k * width + a] + dot(line, f.normal, width)
        _combine(gain, line, past(f.normal, f.covariance), f.dimension, width)
        for b in range(a + 1):
            covariance = dot(past(f.design, b * width), gain, width)
            doubles(f.spread)[a * w + b] = doubles(f.spread)[b * w + a] = covariance
        # Predictors may be constant, or repeat each other.
        doubles(f.spread)[a * w + a] = doubles(f.spread)[a * w + a] * (1.0 + 1e-10) + 1e-60
    copy(f.spread, f.first_spread, k * w)
    _value(p, f.fitted)[0] = -_invert(f, p, f.spread, past(f.fitted, 2 * w)) - 0.5 * k * math.log(2.0 * math.pi)


@compiled
def _carry_back(f: Normals, p: Factor) -> float:
    """The latents follow the predictors, by regression. Gives the divergence, but for its log determinants."""
    k, w, width, moved = p.rank, p.width, f.width, 0.0
    add_scaled(f.start, f.fitted, -1.0, w)
    add_scaled(f.spread, f.first_spread, -1.0, k * w)
    for a in range(k):
        precision, slopes = past(f.first_precision, a * w), past(f.design, a * width)
        _combine(slopes, precision, f.gains, k, width)
        add_scaled(f.normal, slopes, -doubles(f.start)[a], width)
        moved += dot(precision, past(f.spread, a * w), w) + doubles(f.start)[a] * dot(precision, f.start, w)
    for a in range(k):
        _combine(f.gains, past(f.spread, a * w), f.design, k, width)
        for latent in range(f.dimension):
            line = past(f.normal, f.covariance + latent * width)
            add_scaled(line, f.gains, doubles(f.design)[a * width + latent], width)
    return 0.5 * moved


@compiled
def _weigh(f: Normals, p: Factor, power: float) -> tuple[float, float]:
    """Score points of the fitted normal. Gives the log mass of the cavity times the factor, and the effective size.

    `values` is left with the gradient of the points' log weights, and then those.
    """
    k, w, n = p.rank, p.width, p.count
    _factorise(p, f.spread, f.root)
    for a in range(k):
        _combine(past(f.offsets, a * n), past(f.root, a * w), p.standard, a + 1, n)
        rescale(past(f.points, a * n), past(f.offsets, a * n), 1.0, doubles(f.fitted)[a], n)
    call(p.density, f.points, f.values)
    rescale(f.values, f.values, power, 0.0, (k + 1) * n)
    _recentre(f, p, f.cavity, f.fitted)
    _subtract(p, f.difference, f.cavity, f.fitted, 1.0)
    log_ratios = past(f.values, k * n)
    rescale(log_ratios, log_ratios, 1.0, _value(p, f.difference)[0], n)
    for a in range(k):
        slope = doubles(f.difference)[w + a]
        _combine(f.products, past(f.difference, (2 + a) * w), f.offsets, k, n)
        rescale(f.products, f.products, -1.0, slope, n)
        add_scaled(past(f.values, a * n), f.products, 1.0, n)
        rescale(f.products, f.products, 0.5, 0.5 * slope, n)
        add_product(log_ratios, f.products, past(f.offsets, a * n), n)
    add_scaled(log_ratios, p.log_weights, 1.0, n)
    call(p.normalise, log_ratios, f.normalised)
    return doubles(f.normalised)[n], doubles(f.normalised)[n + 1]


@compiled
def _refit(f: Normals, p: Factor, size: float, reach: float, damping: float) -> tuple[float, float]:
    """Newton's step, from the weighted points. Gives its divergence, and how many standard deviations it asked for."""
    k, w, n, precision = p.rank, p.width, p.count, past(f.fitted, 2 * p.width)
    least = max(0.15 * n, 2.0 * k)
    if not size:  # No point is possible.
        rescale(f.curvature, precision, 1.0 / _GROWTH - 1.0, 0.0, k * w)
        fill(f.pull, 0.0, w)
    else:
        if size < least:
            add_scaled(f.normalised, p.log_weights, -1.0, n)
            rescale(f.products, f.normalised, tempering(f.normalised, n, least / n), 0.0, n)
            add_scaled(f.products, p.log_weights, 1.0, n)
            call(p.normalise, f.products, f.normalised)
        call(p.exp, f.normalised, f.weights)
        _regress(f, p)
    while damping > 1e-30:
        rescale(f.moments, precision, 1.0 - 0.99 / _GROWTH, 0.0, k * w)
        add_scaled(f.moments, f.curvature, damping, k * w)
        if _factorise(p, f.moments, f.root) > -math.inf:
            break
        damping *= 0.5
    else:
        return math.inf, 0.0
    add_scaled(precision, f.curvature, damping, k * w)
    log_height = _invert(f, p, precision, f.spread) - 0.5 * k * math.log(2.0 * math.pi)
    moved, length = log_height - _value(p, f.fitted)[0], 0.0
    _value(p, f.fitted)[0] = log_height
    _combine(f.shift, f.pull, f.spread, k, w)
    for a in range(k):
        moved += 0.5 * damping * (damping * doubles(f.shift)[a] * doubles(f.pull)[a])
        moved -= 0.5 * damping * dot(past(f.curvature, a * w), past(f.spread, a * w), w)
        length += doubles(f.shift)[a] * dot(past(f.first_precision, a * w), f.shift, w)
    length = damping * math.sqrt(abs(length))
    add_scaled(f.fitted, f.shift, damping * (reach / length if length > reach else 1.0), w)
    return moved / (damping * damping), length


@compiled
def _regress(f: Normals, p: Factor) -> None:
    """The gradient at the points as `pull` − `curvature` · offset, by weighted least squares."""
    k, w, n = p.rank, p.width, p.count
    fill(f.pull, 0.0, w)
    fill(f.centroid, 0.0, w)
    fill(f.slopes, 0.0, k * w)
    fill(f.curvature, 0.0, k * w)
    for a in range(k):
        gradient, offsets = past(f.values, a * n), past(f.offsets, a * n)
        pull = dot(f.weights, gradient, n)
        if not abs(pull) < math.inf:  # At points that are impossible.
            for point in range(n):
                doubles(gradient)[point] = doubles(gradient)[point] if abs(doubles(gradient)[point]) < math.inf else 0.0
            pull = dot(f.weights, gradient, n)
        doubles(f.pull)[a], doubles(f.centroid)[a] = pull, dot(f.weights, offsets, n)
        rescale(offsets, offsets, 1.0, -doubles(f.centroid)[a], n)
    for a in range(k):
        multiply(f.products, f.weights, past(f.offsets, a * n), n)
        for b in range(k):
            doubles(f.slopes)[a * w + b] = dot(f.products, past(f.values, b * n), n)
        for b in range(a + 1):
            ridge = 1e-6 * doubles(f.spread)[a * w + b]
            doubles(f.moments)[a * w + b] = dot(f.products, past(f.offsets, b * n), n) + ridge
    _invert(f, p, f.moments, f.inverse)
    for a in range(k):
        _combine(past(f.moments, a * w), past(f.inverse, a * w), f.slopes, k, w)
    for a in range(k):
        for b in range(k):
            doubles(f.curvature)[a * w + b] = -0.5 * (doubles(f.moments)[a * w + b] + doubles(f.moments)[b * w + a])
        doubles(f.pull)[a] += dot(past(f.curvature, a * w), f.centroid, w)


@compiled
def _recentre(f: Normals, p: Factor, quadratic: Address, centre: Address) -> None:
    w = p.width
    rescale(f.shift, centre, 1.0, 0.0, w)
    add_scaled(f.shift, quadratic, -1.0, w)
    for a in range(p.rank):
        change = dot(past(quadratic, (2 + a) * w), f.shift, w)
        _value(p, quadratic)[0] += (doubles(quadratic)[w + a] - 0.5 * change) * doubles(f.shift)[a]
        doubles(quadratic)[w + a] -= change
    rescale(quadratic, centre, 1.0, 0.0, w)


@compiled
def _subtract(p: Factor, out: Address, first: Address, second: Address, share: float) -> None:
    """A share of one quadratic from another that has the same centre."""
    for at in range(p.site_size):
        doubles(out)[at] = doubles(first)[at] - (share * doubles(second)[at] if at >= p.width else 0.0)


@compiled
def _combine(out: Address, coefficients: Address, lines: Address, count: int, width: int) -> None:
    """A vector times a matrix."""
    fill(out, 0.0, width)
    for line in range(count):
        if doubles(coefficients)[line]:
            add_scaled(out, past(lines, line * width), doubles(coefficients)[line], width)


@compiled
def _factorise(p: Factor, matrix: Address, root: Address) -> float:
    """Cholesky's, from the lower triangle. Gives its log determinant, or −∞ unless the matrix is positive definite."""
    w, log_determinant = p.width, 0.0
    fill(root, 0.0, p.rank * w)
    for a in range(p.rank):
        for b in range(a + 1):
            rest = doubles(matrix)[a * w + b] - dot(past(root, a * w), past(root, b * w), b + 3)
            doubles(root)[a * w + b] = rest / doubles(root)[b * w + b] if b < a else math.sqrt(rest)
        log_determinant += math.log(doubles(root)[a * w + a])
    return log_determinant if abs(log_determinant) < math.inf else -math.inf


@compiled
def _invert(f: Normals, p: Factor, matrix: Address, inverse: Address) -> float:
    """Gives half of the matrix's log determinant."""
    k, w, log_determinant = p.rank, p.width, _factorise(p, matrix, f.root)
    fill(inverse, 0.0, k * w)
    for a in range(k):
        line = past(f.inverse_root, a * w)
        _combine(line, past(f.root, a * w), f.inverse_root, a, w)
        doubles(line)[a] = -1.0
        rescale(line, line, -1.0 / doubles(f.root)[a * w + a], 0.0, w)
        for b in range(a + 1):
            add_scaled(past(inverse, b * w), line, doubles(line)[b], w)
    return log_determinant
