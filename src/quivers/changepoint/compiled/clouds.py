"""Each run's posterior as a cloud of weighted points, for segment programs that have a few latents.

The points are fixed quasi-random numbers, mapped through a mixture of Student t distributions. A row multiplies their
weights by its likelihood. When the weights grow uneven, the mixture is fitted to them again (adaptive importance
sampling), and the run's rows are scored at the new points. A log predictive is the difference between two estimates of
the segment's evidence, so the errors of the steps cancel instead of adding up. They matter only as much as the run is
probable, so an improbable run's points may wear further.

A few values leave a funnel, where a level is known only as well as the scale allows. So a scale is the first
coordinate, and a component *tapers*: its points are centre + root · z, and z[a] has the spread exp(taper[a] × z[0]).

A run keeps a bounded number of rows: a coreset, whose weighted log likelihood matches that of all its rows.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles, inlined, splat, total, view_as
from quivers.changepoint.compiled.posteriors import (
    SHARED,
    add_product,
    add_scaled,
    call,
    copy,
    dot,
    field_of,
    fill,
    integers,
    is_same,
    load,
    multiply,
    part,
    past,
    rescale,
    store,
    tempering,
)
from quivers.changepoint.compiled.run_lengths import BLOCK

# Where each part of a cloud starts. One row follows the points, as the native densities read them. In a run's statistic
# the log weights follow those two. Here they come first, where they are aligned.
PARTS = ("log_weights", "points", "row", "header", "masses", "centres", "roots", "tapers", "coreset")
# The header: how many rows the run has seen and keeps, its log evidence, and the effective size when it was last drawn.
SEEN, KEPT, LOG_EVIDENCE, DRAWN_SIZE = range(4)
# Vectors to work in: over the points, for each component, and for each of its coordinates too.
VECTORS = ("values", "sums", "weights", "shares", "precisions", "products", "firsts")
_WORK = (
    "cloud newest absorbed totals normalised closeness densities whitened moments tableau lengths basis standard ones"
)
_ROUTINES = "prior likelihood absorb normalise exp log_size clamp reciprocal"
_SIZES = "dimension count components rank capacity width stride is_normalised has_scale"
RECORD = np.dtype([(name, "i8") for name in (*f"{SHARED} {_WORK} {_ROUTINES} {_SIZES}".split(), *PARTS, *VECTORS)])

Clouds = Any
_clouds_at = view_as(numba.from_dtype(RECORD))

# The mixture's degrees of freedom are the dimension plus this, which makes the power in its density a whole number.
EXTRA_FREEDOM = 4
# Effective sizes, as shares of the points: one that is good enough, and one too small to fit to without tempering.
_GOOD, _POOR = 0.7, 0.125
# Points are drawn again when their effective size has fallen to this share of what it was.
_WORN = 0.6
# A run is improbable at these log odds against the older ones. Its points then serve until they are poor, and a new
# draw needs only this effective share.
_IMPROBABLE, _FAIR = -6.0, 0.35
_MOST_ROUNDS, _MOST_PRIOR_ROUNDS = 100, 400
# A run of up to so many rows may have begun with outliers, and have its true mode elsewhere.
_YOUNG = 24
# A taper stops this many standard deviations out.
TAPERED = 5.0
# A component's variances exceed its points' by this share, all added up. One with less of the mass starts again.
_INFLATION, _LEAST_MASS = 0.9, 0.02


def foresee(address: Address, block: Address, series: int, _: int) -> float:
    """Weigh the points of a whole block by the row. `totals` gets each run's log predictive and effective size."""
    f = _clouds_at(address)
    if doubles(block)[field_of(f, series, 0)]:
        points, length = past(block, (f.first_field + series * f.size) * BLOCK), f.count * BLOCK
        for term in range(f.terms):
            place = past(points, f.dimension * length + term * BLOCK)
            rescale(place, past(block, field_of(f, series, 1 + term)), 1.0, 0.0, BLOCK)
        call(f.absorb, points, f.absorbed)
        rescale(past(points, f.header * BLOCK - length), f.absorbed, 1.0, 0.0, length)
        rescale(past(f.totals, 2 * series * BLOCK), past(f.absorbed, length), 1.0, 0.0, 2 * BLOCK)
        for lane in range(BLOCK):
            if doubles(points)[(f.header + SEEN) * BLOCK + lane]:  # An empty run has no points yet.
                doubles(f.foreseen)[lane] += doubles(f.absorbed)[length + lane]
    return 0.0


def update(address: Address, run: Address, series: int, lane: int) -> float:
    """`priors` and `newest` hold clouds that are functions of the row alone, and so serve all runs."""
    f = _clouds_at(address)
    row, as_first = past(f.incoming, 1), past(f.incoming, 1 + f.terms)
    prior, newest = past(f.priors, series * f.stride), past(f.newest, series * f.stride)
    if not (part(prior, f.header)[DRAWN_SIZE] and is_same(row, past(prior, f.row), f.prior_terms)):
        _fit_prior(f, prior, row)
    header = part(f.cloud, f.header)
    load(run, f.cloud, f.header, f.masses)
    if not doubles(f.incoming)[0]:
        if not header[SEEN]:
            _store(f, prior, run)
        return 0.0
    if not (part(newest, f.header)[SEEN] and is_same(as_first, past(newest, f.coreset + 1), f.terms)):
        _begin(f, newest, prior, as_first)
    afresh = part(newest, f.header)[LOG_EVIDENCE] - part(prior, f.header)[LOG_EVIDENCE]
    if not header[SEEN]:
        rescale(f.cloud, newest, 1.0, 0.0, f.stride)
        if not is_same(row, as_first, f.terms):
            _begin(f, f.cloud, prior, row)
        before = part(prior, f.header)[LOG_EVIDENCE]
        is_improbable = f.series == 1 and doubles(f.foreseen)[lane] + header[LOG_EVIDENCE] - before < _IMPROBABLE
        if header[DRAWN_SIZE] == f.count and not is_improbable:
            _locate(f, f.cloud)
            _adapt(f, f.cloud, _normalise(f, f.cloud), _MOST_ROUNDS, _GOOD)
        _store(f, f.cloud, run)
        return header[LOG_EVIDENCE] - before
    before, end, totals = header[LOG_EVIDENCE], _keep(f, f.cloud, row), part(f.totals, 2 * series * BLOCK + lane)
    log_predictive, size = totals[0], totals[BLOCK]
    header[LOG_EVIDENCE] += log_predictive
    is_improbable = doubles(f.foreseen)[lane] < _IMPROBABLE
    is_surprised = header[SEEN] <= _YOUNG and log_predictive < afresh - 1.0
    # Two close values put their mass in the funnel's neck, which even weights can hide.
    is_doubtful = is_surprised or (f.has_scale != 0 and header[SEEN] == 2)
    is_worn = size <= (
        min(_POOR * f.count, _WORN * header[DRAWN_SIZE]) if is_improbable else _WORN * header[DRAWN_SIZE]
    )
    if not (is_worn or is_doubtful or header[KEPT] == f.capacity):
        store(f.cloud, run, f.header, f.masses)
        store(f.cloud, run, end, end + 1 + f.terms)
        return log_predictive
    load(run, past(f.cloud, f.points), 0, f.row - f.points)
    load(past(run, (f.header - f.count) * BLOCK), f.cloud, 0, f.count)
    load(run, f.cloud, f.masses, end)
    if is_worn or is_doubtful:
        _locate(f, f.cloud)
        if is_surprised or (is_doubtful and not is_improbable):
            _refit(f, f.cloud, size)
            if is_surprised:
                _borrow_component(f, f.cloud, newest)
            size = _draw(f, f.cloud)
        _adapt(f, f.cloud, size, _MOST_ROUNDS, _FAIR if is_improbable else _GOOD)
    if header[KEPT] == f.capacity:
        _compress(f, f.cloud)
    _store(f, f.cloud, run)
    return header[LOG_EVIDENCE] - before


@inlined
def _end_of_rows(f: Clouds, cloud: Address, most: int) -> int:
    return f.coreset + max(min(int(part(cloud, f.header)[KEPT]), most), 0) * (1 + f.terms)


@compiled
def _store(f: Clouds, cloud: Address, run: Address) -> None:
    store(past(cloud, f.points), run, 0, f.row - f.points)
    store(cloud, past(run, (f.header - f.count) * BLOCK), 0, f.count)
    store(cloud, run, f.header, _end_of_rows(f, cloud, f.capacity))


@compiled
def _fit_prior(f: Clouds, cloud: Address, row: Address) -> None:
    d = f.dimension
    fill(cloud, 0.0, f.stride)
    for component in range(f.components):
        for a in range(d):
            part(cloud, f.roots)[(component * d + a) * d + a] = 0.5 + 0.5 * component
    copy(row, past(cloud, f.row), f.terms)
    _adapt(f, cloud, _draw(f, cloud), _MOST_PRIOR_ROUNDS, _GOOD)
    if f.is_normalised:
        part(cloud, f.header)[LOG_EVIDENCE] = 0.0


@compiled
def _score(f: Clouds, cloud: Address, row: Address) -> None:
    """Leave the row's log likelihood at each point in `values`."""
    copy(row, past(cloud, f.row), f.terms)
    call(f.likelihood, past(cloud, f.points), f.values)


@compiled
def _keep(f: Clouds, cloud: Address, row: Address) -> int:
    """Add a row to the coreset, and give its place."""
    header, place = part(cloud, f.header), _end_of_rows(f, cloud, f.capacity - 1)
    doubles(cloud)[place] = 1.0
    copy(row, past(cloud, place + 1), f.terms)
    header[SEEN] += 1.0
    header[KEPT] += 1.0
    return place


@compiled
def _begin(f: Clouds, cloud: Address, prior: Address, row: Address) -> None:
    """The cloud of a run that holds one row."""
    rescale(cloud, prior, 1.0, 0.0, f.coreset + 3)
    _keep(f, cloud, row)
    _score(f, cloud, row)
    add_scaled(cloud, f.values, 1.0, f.count)
    size = _normalise(f, cloud)
    if size <= _WORN * part(cloud, f.header)[DRAWN_SIZE]:
        _locate(f, cloud)
        _adapt(f, cloud, size, _MOST_ROUNDS, _FAIR)


@compiled
def _normalise(f: Clouds, cloud: Address) -> float:
    """Move the weights' total into the evidence, and give their effective size."""
    call(f.normalise, cloud, f.normalised)
    rescale(cloud, f.normalised, 1.0, 0.0, f.count)
    part(cloud, f.header)[LOG_EVIDENCE] += doubles(f.normalised)[f.count]
    return doubles(f.normalised)[f.count + 1]


@compiled
def _adapt(f: Clouds, cloud: Address, size: float, rounds: int, aim: float) -> None:
    """From located points, fit and draw until this share of them is effective, or they stop improving."""
    for _ in range(rounds):
        _refit(f, cloud, size)
        previous, size = size, _draw(f, cloud)
        if size > aim * f.count or (min(size, previous) > _POOR * f.count and size < 1.05 * previous):
            break
    # A fair draw counts as worn if its run becomes probable.
    part(cloud, f.header)[DRAWN_SIZE] = f.count if aim * f.count < size < _GOOD * f.count else max(size, 1.0)


@compiled
def _narrowing(f: Clouds, taper: float) -> Address:
    """exp(−taper × the first whitened coordinate), which `firsts` holds clamped."""
    rescale(f.products, f.firsts, -taper, 0.0, f.count)
    call(f.exp, f.products, f.values)
    return f.values


@compiled
def _draw(f: Clouds, cloud: Address) -> float:
    """Place an equal share of the points by each component, weigh them, and give their effective size."""
    d, n, share = f.dimension, f.count, f.count // f.components
    call(f.clamp, f.standard, f.firsts)
    for a in range(d):
        fill(f.values, 1.0, n)
        if a and f.has_scale:
            for component in range(f.components):
                taper = part(cloud, f.tapers)[component * d + a]
                rescale(past(f.products, component * share), past(f.firsts, component * share), taper, 0.0, share)
            call(f.exp, f.products, f.values)
        multiply(past(f.whitened, a * n), past(f.standard, a * n), f.values, n)
        for component in range(f.components):
            points, line = past(cloud, f.points + a * n + component * share), component * d + a
            fill(points, part(cloud, f.centres)[line], share)
            for b in range(a + 1):
                z = past(f.whitened, b * n + component * share)
                add_scaled(points, z, part(cloud, f.roots)[line * d + b], share)
    log_volume = _locate(f, cloud)
    call(f.prior, past(cloud, f.points), cloud)
    fill(f.sums, 0.0, n)
    for component in range(f.components):
        add_scaled(f.sums, past(f.densities, component * n), 1.0, n)
    call(f.log_size, f.sums, f.values)
    add_scaled(cloud, f.values, -1.0, n)
    for place in range(f.coreset, _end_of_rows(f, cloud, f.capacity), 1 + f.terms):
        _score(f, cloud, past(cloud, place + 1))
        add_scaled(cloud, f.values, doubles(cloud)[place], n)
    freedom = d + EXTRA_FREEDOM
    constant = math.lgamma(0.5 * (freedom + d)) - math.lgamma(0.5 * freedom) - 0.5 * d * math.log(freedom * math.pi)
    part(cloud, f.header)[LOG_EVIDENCE] = log_volume - constant - math.log(share)
    return _normalise(f, cloud)


@compiled
def _locate(f: Clouds, cloud: Address) -> float:
    """Whiten the points by each component. Densities are in units of one volume, whose logarithm it gives.

    `closeness` is 1 / (1 + squared distance / freedom), of which a t's density is a power.
    """
    d, n, first_volume = f.dimension, f.count, 0.0
    for component in range(f.components):
        whitened, densities, log_volume = past(f.whitened, component * d * n), past(f.densities, component * n), 0.0
        fill(f.sums, 0.0, n)
        fill(densities, 1.0, n)
        for a in range(d):
            line, z = component * d + a, past(whitened, a * n)
            root, taper = part(cloud, f.roots + line * d), part(cloud, f.tapers)[line]
            log_volume += math.log(root[a])
            rescale(z, past(cloud, f.points + a * n), 1.0, -part(cloud, f.centres)[line], n)
            for b in range(a):
                add_scaled(z, past(whitened, b * n), -root[b], n)
            rescale(z, z, 1.0 / root[a], 0.0, n)
            if f.has_scale and not a:
                call(f.clamp, z, f.firsts)
            if taper:
                narrowing = _narrowing(f, taper)
                multiply(densities, densities, narrowing, n)
                multiply(narrowing, narrowing, z, n)
                z = narrowing
            add_product(f.sums, z, z, n)
        first_volume, closeness = first_volume if component else log_volume, past(f.closeness, component * n)
        rescale(f.sums, f.sums, 1.0 / (d + EXTRA_FREEDOM), 1.0, n)
        call(f.reciprocal, f.sums, closeness)
        rescale(densities, densities, math.exp(first_volume - log_volume), 0.0, n)
        for _ in range(d + EXTRA_FREEDOM // 2):
            multiply(densities, densities, closeness, n)
    return first_volume


@compiled
def _refit(f: Clouds, cloud: Address, size: float) -> None:
    """One step of expectation-maximisation, on located points. With no possible point, the mixture widens."""
    d, n, masses = f.dimension, f.count, part(cloud, f.masses)
    if not size:
        for at in range(f.components * d * d):
            part(cloud, f.roots)[at] *= 2.0
        return
    is_tempered = size < _POOR * n
    rescale(f.products, cloud, tempering(cloud, n, 0.2) if is_tempered else 1.0, 0.0, n)
    call(f.exp, f.products, f.weights)
    whole = dot(f.weights, f.ones, n)
    # Each point is shared out by the squares of the densities, which keeps the components apart.
    fill(f.sums, 0.0, n)
    for component in range(f.components):
        add_product(f.sums, past(f.densities, component * n), past(f.densities, component * n), n)
    call(f.reciprocal, f.sums, f.values)
    multiply(f.weights, f.weights, f.values, n)
    heaviest = 0
    for component in range(f.components):
        masses[component] = _refit_component(f, cloud, component, is_tempered) / whole
        heaviest = component if masses[component] > masses[heaviest] else heaviest
    for component in range(f.components):
        if not masses[component] > _LEAST_MASS:
            _take_component(f, cloud, component, cloud, heaviest, 2.0 if component % 2 else 0.5)


@compiled
def _refit_component(f: Clouds, cloud: Address, component: int, is_tempered: bool) -> float:
    """Move it to the moments of its share of the weights, which it gives. All is in its own whitened coordinates."""
    d, n = f.dimension, f.count
    whitened, densities = past(f.whitened, component * d * n), past(f.densities, component * n)
    multiply(f.shares, f.weights, densities, n)
    multiply(f.shares, f.shares, densities, n)
    mass = dot(f.shares, f.ones, n)
    if not is_tempered:
        multiply(f.shares, f.shares, past(f.closeness, component * n), n)
    rescale(f.shares, f.shares, 1.0 / dot(f.shares, f.ones, n), 0.0, n)
    size, tapers = 1.0 / dot(f.shares, f.shares, n), part(cloud, f.tapers + component * d)
    if not size > 0.0:
        return 0.0
    mean, factor = doubles(f.moments), part(f.moments, d)
    inflation = 1.0 + _INFLATION / max(d, 3)
    for a in range(d):
        # Few points say little, and must not let the component collapse.
        least = 0.05 / (1.0 + size) * (math.exp(2.0 * tapers[a] * max(min(mean[0], TAPERED), -TAPERED)) if a else 1.0)
        tapers[a] *= factor[0] if a else 0.0
        mean[a] = 0.0
        for b in range(a):
            factor[a * d + b] = 0.0
        if a and f.has_scale:
            _regress(f, whitened, a, tapers[a], size)
            tapers[a] = _fitted_taper(f, whitened, a, size)
        variance = _regress(f, whitened, a, tapers[a], size)
        # One that is travelling stretches, and so speeds up.
        stretch = max(mean[a] * mean[a] - 1.0, 0.0) if is_tempered else 0.0
        factor[a * d + a] = math.sqrt(inflation * (variance + least) + stretch)
        rescale(past(whitened, a * n), past(whitened, a * n), 1.0 / factor[a * d + a], 0.0, n)
        if f.has_scale and not a:
            call(f.clamp, whitened, f.firsts)
    for a in range(d):
        root = part(cloud, f.roots + (component * d + a) * d)
        for b in range(a + 1):
            part(cloud, f.centres)[component * d + a] += root[b] * mean[b]
            entry = 0.0
            for c in range(b, a + 1):
                entry += root[c] * factor[c * d + b]
            root[b] = entry
    return mass


@compiled
def _regress(f: Clouds, whitened: Address, a: int, taper: float, size: float) -> float:
    """Take out of a coordinate what the earlier ones explain, add that to the moments, and give the variance left."""
    d, n, own, precisions = f.dimension, f.count, past(whitened, a * f.count), f.shares
    if taper:
        precisions = f.precisions
        multiply(precisions, f.shares, _narrowing(f, 2.0 * taper), n)
    whole = dot(precisions, f.ones, n)
    mean = dot(precisions, own, n) / whole
    rescale(own, own, 1.0, -mean, n)
    for b in range(a):
        centre = dot(precisions, past(whitened, b * n), n) / whole
        rescale(f.values, past(whitened, b * n), 1.0, -centre, n)
        multiply(f.products, precisions, f.values, n)
        squares = dot(f.products, f.values, n)
        slope = dot(f.products, own, n) / squares * size / (size + 1.0) if squares > 0.0 else 0.0
        add_scaled(own, f.values, -slope, n)
        mean -= slope * centre
        doubles(f.moments)[d + a * d + b] += slope
    doubles(f.moments)[a] += mean
    multiply(f.products, precisions, own, n)
    return dot(f.products, own, n)


@compiled
def _fitted_taper(f: Clouds, whitened: Address, a: int, size: float) -> float:
    """The slope of a coordinate's log residuals on the first coordinate, less what may be noise."""
    call(f.log_size, past(whitened, a * f.count), f.values)
    multiply(f.products, f.shares, whitened, f.count)
    slope = dot(f.products, f.values, f.count) / (dot(f.products, whitened, f.count) + 1.0 / size)
    return max(min(slope**3 / (slope * slope + 2.0 / size), 3.0), -3.0)


@compiled
def _take_component(f: Clouds, cloud: Address, component: int, source: Address, taken: int, widening: float) -> None:
    d = f.dimension
    copy(past(source, f.centres + taken * d), past(cloud, f.centres + component * d), d)
    copy(past(source, f.tapers + taken * d), past(cloud, f.tapers + component * d), d)
    for at in range(d * d):
        part(cloud, f.roots)[component * d * d + at] = widening * part(source, f.roots)[taken * d * d + at]


@compiled
def _borrow_component(f: Clouds, cloud: Address, source: Address) -> None:
    """Send the lightest component to look for a mode where another cloud lies."""
    lightest = heaviest = 0
    for component in range(f.components):
        if part(cloud, f.masses)[component] < part(cloud, f.masses)[lightest]:
            lightest = component
        if part(source, f.masses)[component] > part(source, f.masses)[heaviest]:
            heaviest = component
    if f.components > 1:
        _take_component(f, cloud, lightest, source, heaviest, 1.5)


@compiled
def _compress(f: Clouds, cloud: Address) -> None:
    """Move all the weight onto `rank` rows, and keep the log likelihood at the points that determine it best.

    The tableau has a line for each condition and a column for each row. Pivoting on the longest line chooses the
    conditions, and Carathéodory's elimination keeps the weights positive. An exponential family loses nothing, because
    the log likelihoods of all its rows span only a few functions.
    """
    width, stride, lines = f.width, 1 + f.terms, 2 + f.count // 2
    tableau, coreset, basis = doubles(f.tableau), part(cloud, f.coreset), integers(f.basis)
    _tabulate(f, cloud)
    rank, floor = 0, 0.0
    while rank < f.rank:
        largest, longest, chosen = 0.0, 0, 0
        for line in range(rank, rank + 1 if rank < 2 else lines):
            length = doubles(f.lengths)[line] if rank > 1 else 1.0
            if length > largest:
                largest, longest = length, line
        floor = 1e-22 * largest if rank == 2 else floor
        if not largest > floor:
            break
        for column in range(width):
            own, other = rank * width + column, longest * width + column
            tableau[own], tableau[other] = tableau[other], tableau[own]
            chosen = column if abs(tableau[own]) > abs(tableau[rank * width + chosen]) else chosen
        _pivot(f, rank, chosen, lines)
        rank += 1
    for column in range(f.capacity):
        moved, leaving = coreset[column * stride], -1
        for line in range(rank):
            rate = tableau[line * width + column]
            if basis[line] == column:
                moved, leaving = 0.0, -1
                break
            if rate < -1e-12 and coreset[basis[line] * stride] < -rate * moved:
                moved, leaving = coreset[basis[line] * stride] / -rate, line
        for line in range(rank):
            weight = coreset[basis[line] * stride] + moved * tableau[line * width + column]
            coreset[basis[line] * stride] = 0.0 if line == leaving else max(weight, 0.0)
        coreset[column * stride] -= moved
        if leaving >= 0:
            _pivot(f, leaving, column, rank)
    kept = 0
    for column in range(f.capacity):
        if coreset[column * stride] > 0.0:
            copy(past(cloud, f.coreset + column * stride), past(cloud, f.coreset + kept * stride), stride)
            kept += 1
    part(cloud, f.header)[KEPT] = kept


@compiled
def _tabulate(f: Clouds, cloud: Address) -> None:
    """The conditions: that the row which rules out most points stays, the total weight, and half of the points."""
    width, half, tableau = f.width, f.count // f.components // 2, doubles(f.tableau)
    values, importance = doubles(f.values), doubles(f.weights)
    rescale(f.products, cloud, 0.25, 0.0, f.count)
    call(f.exp, f.products, f.weights)
    strictest, most = 0, 0
    fill(f.tableau, 0.0, (2 + f.count // 2) * width)
    for column in range(f.capacity):
        _score(f, cloud, past(cloud, f.coreset + column * (1 + f.terms) + 1))
        excluded = 0
        for point in range(0 if dot(f.values, f.ones, f.count) > -math.inf else f.count):
            excluded += not values[point] > -math.inf
        if excluded > most:
            strictest, most = column, excluded
        tableau[width + column] = 1.0
        for component in range(f.components):
            for line in range(component * half, (component + 1) * half):
                entry = importance[line + component * half] * values[line + component * half]
                tableau[(2 + line) * width + column] = entry if abs(entry) < math.inf else 0.0
    tableau[strictest] = 1.0


@compiled
def _pivot(f: Clouds, line: int, column: int, lines: int) -> None:
    """Gauss–Jordan elimination of one column, which leaves the lines' squared `lengths`."""
    own = past(f.tableau, line * f.width)
    rescale(own, own, 1.0 / doubles(own)[column], 0.0, f.width)
    doubles(own)[column] = 1.0
    for other in range(lines):
        if other != line:
            entries, squares = blocks(past(f.tableau, other * f.width)), splat(0.0)
            factor = splat(doubles(f.tableau)[other * f.width + column])
            for at in range(f.width // LANES):
                entry = entries[at] - factor * blocks(own)[at]
                entries[at], squares = entry, squares + entry * entry
            doubles(f.lengths)[other] = total(squares)
    integers(f.basis)[line] = column
