"""Each run's posterior as a cloud of weighted points, for segment programs that are not conjugate.

The points are fixed quasi-random numbers, mapped through a mixture of Student t distributions. A row multiplies their
weights by its likelihood. When the weights grow uneven, the mixture is fitted to them again (adaptive importance
sampling), and the run's rows are scored at the new points. A log predictive is the difference between two estimates of
the segment's evidence, so the errors of the steps cancel instead of adding up.

A few values leave a funnel, where a level is known only as well as the scale allows. So a scale is the first
coordinate, and a component *tapers*: its points are centre + root · z, and z[a] has the spread exp(taper[a] × z[0]).

A run keeps a bounded number of rows: a coreset, whose weighted log likelihood matches that of all its rows.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import DOUBLE_BYTES, Address, call_native, compiled, doubles, inlined, view_as
from quivers.changepoint.compiled.run_lengths import BLOCK

# Where each part of a cloud starts. The points come first and one row after them, as the native densities read them.
PARTS = ("points", "row", "log_weights", "header", "masses", "centres", "roots", "tapers", "coreset")
# The header: how many rows the run has seen and keeps, its log evidence, and the effective size when it was last drawn.
SEEN, KEPT, LOG_EVIDENCE, DRAWN_SIZE = range(4)
# Memory that one step works in. `priors` and `newest` hold a cloud for each series, and are functions of its row alone.
WORK = (
    "cloud",
    "incoming",
    "values",
    "weights",
    "shares",
    "whitened",
    "distances",
    "densities",
    "precisions",
    "moments",
    "tableau",
)
_ADDRESSES = "inner inner_data prior prior_data likelihood likelihood_data scratch standard fields basis priors newest"
_SIZES = "dimension count components terms prior_terms rank capacity size series first_field statistics"
CLOUDS = np.dtype(
    [(name, "i8") for name in (*PARTS, *WORK, *_ADDRESSES.split(), *_SIZES.split(), "is_normalised", "has_scale")]
)

Clouds = Any
_clouds_at = view_as(numba.from_dtype(CLOUDS))
_integers = view_as(numba.types.CPointer(numba.int64))

# The mixture's degrees of freedom are the dimension plus this, which makes the power in its density a whole number.
EXTRA_FREEDOM = 4
# Effective sizes, as shares of the points: one that is good enough, and one too small to fit to without tempering.
_GOOD, _POOR = 0.7, 0.125
# Points are drawn again when their effective size has fallen to this share of what it was.
_WORN = 0.6
_MOST_ROUNDS, _MOST_PRIOR_ROUNDS = 100, 400
# A run of up to so many rows may have begun with outliers, and have its true mode elsewhere.
_YOUNG = 24
# A taper stops this many standard deviations out.
_TAPERED = 5.0
# A component's variances exceed its points' by this share, all added up. One with less of the mass starts again.
_INFLATION, _LEAST_MASS = 0.9, 0.02


def step(inputs: Address, outputs: Address, address: Address, scratch: Address) -> float:
    """`Recursion.step`. The inner step has copied the clouds, and computed each run's terms of the row."""
    f = _clouds_at(address)
    call_native(f.inner, inputs, outputs, f.inner_data, scratch)
    block, cloud, incoming, total = doubles(outputs), doubles(f.cloud), doubles(f.incoming), 0.0
    for lane in range(BLOCK):
        for series in range(f.series):
            if not block[lane] > -math.inf:
                break
            # Whether the row counts, its terms, and those that it would have at the start of a segment.
            for term in range(1 + 2 * f.terms):
                incoming[term] = block[_integers(f.fields)[series * (1 + 2 * f.terms) + term] * BLOCK + lane]
            first = (f.first_field + series * f.size) * BLOCK + lane
            for field in range(f.size):
                cloud[field] = block[first + field * BLOCK]
            block[lane] += _update(f, series)
            for field in range(f.size):
                block[first + field * BLOCK] = cloud[field]
        weight = math.exp(block[lane])
        block[(f.statistics + 1) * BLOCK + lane] = weight
        total += weight
    return total


@inlined
def _past(address: Address, count: int) -> Address:
    return address + count * DOUBLE_BYTES


@inlined
def _part(cloud: Address, start: int) -> Any:
    return doubles(_past(cloud, start))


@compiled
def _copy(source: Address, target: Address, count: int) -> None:
    for at in range(count):
        doubles(target)[at] = doubles(source)[at]


@compiled
def _is_same(first: Address, second: Address, count: int) -> bool:
    """Bit for bit, since a branch that is not taken may leave a NaN."""
    same = 0
    for at in range(count):
        same += _integers(first)[at] == _integers(second)[at]
    return same == count


@compiled
def _update(f: Clouds, series: int) -> float:
    """Take the working cloud through the incoming row, and give the log predictive."""
    row, as_first = _past(f.incoming, 1), _past(f.incoming, 1 + f.terms)
    prior, newest = _past(f.priors, series * f.size), _past(f.newest, series * f.size)
    header = _part(f.cloud, f.header)
    if not (_part(prior, f.header)[DRAWN_SIZE] and _is_same(row, _past(prior, f.row), f.prior_terms)):
        _fit_prior(f, prior, row)
    if not header[SEEN]:
        _copy(prior, f.cloud, f.size)
    if not doubles(f.incoming)[0]:
        return 0.0
    if not (_part(newest, f.header)[SEEN] and _is_same(as_first, _past(newest, f.coreset + 1), f.terms)):
        _copy(prior, newest, f.size)
        _adapt(f, newest, _absorb(f, newest, as_first), _MOST_ROUNDS, False)
    before = header[LOG_EVIDENCE]
    if not header[SEEN] and _is_same(row, as_first, f.terms):
        _copy(newest, f.cloud, f.size)
    else:
        size = _absorb(f, f.cloud, row)
        afresh = _part(newest, f.header)[LOG_EVIDENCE] - _part(prior, f.header)[LOG_EVIDENCE]
        is_surprised = 1 < header[SEEN] <= _YOUNG and header[LOG_EVIDENCE] - before < afresh - 1.0
        # Two close values put their mass in the funnel's neck, which even weights can hide.
        is_doubtful = is_surprised or (f.has_scale != 0 and header[SEEN] == 2)
        if is_doubtful:
            _locate(f, f.cloud)
            _refit(f, f.cloud, size)
            if is_surprised:
                _borrow_component(f, f.cloud, newest)
            size = _draw(f, f.cloud)
        _adapt(f, f.cloud, size, _MOST_ROUNDS, is_doubtful)
        if header[KEPT] == f.capacity:
            _compress(f, f.cloud)
    log_predictive = header[LOG_EVIDENCE] - before
    return log_predictive if abs(log_predictive) < math.inf else -math.inf


@compiled
def _fit_prior(f: Clouds, cloud: Address, row: Address) -> None:
    d = f.dimension
    for field in range(f.size):
        doubles(cloud)[field] = 0.0
    for component in range(f.components):
        for a in range(d):
            _part(cloud, f.roots)[(component * d + a) * d + a] = 0.5 + 0.5 * component
    _copy(row, _past(cloud, f.row), f.terms)
    _adapt(f, cloud, _draw(f, cloud), _MOST_PRIOR_ROUNDS, True)
    if f.is_normalised:
        _part(cloud, f.header)[LOG_EVIDENCE] = 0.0


@compiled
def _score(f: Clouds, cloud: Address, row: Address, weight: float) -> None:
    """Leave the row's log likelihood at each point in `values`, and add so many times that to the log weights."""
    _copy(row, _past(cloud, f.row), f.terms)
    call_native(f.likelihood, cloud, f.values, f.likelihood_data, f.scratch)
    if weight:
        log_weights, values = _part(cloud, f.log_weights), doubles(f.values)
        for point in range(f.count):
            log_weights[point] += weight * values[point]


@compiled
def _absorb(f: Clouds, cloud: Address, row: Address) -> float:
    """Add a row at the present points, and give their effective size."""
    header = _part(cloud, f.header)
    place = _past(cloud, f.coreset + max(min(int(header[KEPT]), f.capacity - 1), 0) * (1 + f.terms))
    doubles(place)[0] = 1.0
    _copy(row, _past(place, 1), f.terms)
    header[SEEN] += 1.0
    header[KEPT] += 1.0
    _score(f, cloud, row, 1.0)
    return _normalise(f, cloud)


@compiled
def _normalise(f: Clouds, cloud: Address) -> float:
    """Move the weights' total into the evidence, and give their effective size."""
    log_weights, largest, total, squares = _part(cloud, f.log_weights), -math.inf, 0.0, 0.0
    for point in range(f.count):
        if not log_weights[point] < math.inf:
            log_weights[point] = -math.inf
        largest = max(largest, log_weights[point])
    if largest == -math.inf:
        _part(cloud, f.header)[LOG_EVIDENCE] = largest
        return 0.0
    for point in range(f.count):
        weight = math.exp(log_weights[point] - largest)
        total += weight
        squares += weight * weight
    log_total = math.log(total)
    for point in range(f.count):
        log_weights[point] = (log_weights[point] - largest) - log_total
    _part(cloud, f.header)[LOG_EVIDENCE] += largest + log_total
    return total * total / squares


@compiled
def _adapt(f: Clouds, cloud: Address, size: float, rounds: int, is_drawn: bool) -> None:
    """If the points are worn or just drawn, fit and draw until they serve or stop improving."""
    header = _part(cloud, f.header)
    if not is_drawn:
        if size > _WORN * header[DRAWN_SIZE]:
            return
        _locate(f, cloud)
    for _ in range(rounds):
        _refit(f, cloud, size)
        previous, size = size, _draw(f, cloud)
        if size > _GOOD * f.count or (min(size, previous) > _POOR * f.count and size < 1.05 * previous):
            break
    header[DRAWN_SIZE] = max(size, 1.0)


@inlined
def _narrowing(taper: float, first: float) -> float:
    return math.exp(-taper * max(min(first, _TAPERED), -_TAPERED))


@compiled
def _draw(f: Clouds, cloud: Address) -> float:
    """Place an equal share of the points by each component, weigh them, and give their effective size."""
    d, n, share = f.dimension, f.count, f.count // f.components
    points, standard, log_weights = doubles(cloud), doubles(f.standard), _part(cloud, f.log_weights)
    z = doubles(f.moments)
    for point in range(n):
        first = point // share * d
        for a in range(d):
            taper, root = _part(cloud, f.tapers)[first + a], _part(cloud, f.roots + (first + a) * d)
            z[a] = standard[a * n + point] * (_narrowing(-taper, standard[point]) if taper else 1.0)
            offset = 0.0
            for b in range(a + 1):
                offset += root[b] * z[b]
            points[a * n + point] = _part(cloud, f.centres)[first + a] + offset
    log_volume = _locate(f, cloud)
    call_native(f.prior, cloud, _past(cloud, f.log_weights), f.prior_data, f.scratch)
    for point in range(n):
        density = 0.0
        for component in range(f.components):
            density += doubles(f.densities)[component * n + point]
        log_weights[point] -= math.log(density)
    header, freedom = _part(cloud, f.header), d + EXTRA_FREEDOM
    for kept in range(min(int(header[KEPT]), f.capacity)):
        place = _past(cloud, f.coreset + kept * (1 + f.terms))
        _score(f, cloud, _past(place, 1), doubles(place)[0])
    constant = math.lgamma(0.5 * (freedom + d)) - math.lgamma(0.5 * freedom) - 0.5 * d * math.log(freedom * math.pi)
    header[LOG_EVIDENCE] = log_volume - constant - math.log(share)
    return _normalise(f, cloud)


@compiled
def _locate(f: Clouds, cloud: Address) -> float:
    """Whiten the points by each component. Densities are in units of one volume, whose logarithm it gives."""
    d, n, freedom, points = f.dimension, f.count, f.dimension + EXTRA_FREEDOM, doubles(cloud)
    first_volume = 0.0
    for component in range(f.components):
        whitened, distances = _part(f.whitened, component * d * n), _part(f.distances, component * n)
        densities, log_volume = _part(f.densities, component * n), 0.0
        for point in range(n):
            distances[point], densities[point] = 0.0, 1.0
        for a in range(d):
            centre, root = _part(cloud, f.centres)[component * d + a], _part(cloud, f.roots + (component * d + a) * d)
            taper, inverse = _part(cloud, f.tapers)[component * d + a], 1.0 / root[a]
            log_volume += math.log(root[a])
            for point in range(n):
                z = points[a * n + point] - centre
                for b in range(a):
                    z -= root[b] * whitened[b * n + point]
                z *= inverse
                whitened[a * n + point] = z
                if taper:
                    narrowing = _narrowing(taper, whitened[point])
                    z *= narrowing
                    densities[point] *= narrowing
                distances[point] += z * z
        first_volume = first_volume if component else log_volume
        height = math.exp(first_volume - log_volume)
        for point in range(n):
            base, density = freedom / (freedom + distances[point]), height * densities[point]
            for _ in range(d + EXTRA_FREEDOM // 2):
                density *= base
            densities[point] = density
    return first_volume


@compiled
def _tempering(f: Clouds, cloud: Address) -> float:
    """The power of the weights at which a fifth of the possible points count."""
    log_weights, largest, possible = _part(cloud, f.log_weights), -math.inf, 0
    for point in range(f.count):
        largest = max(largest, log_weights[point])
        possible += log_weights[point] > -math.inf
    gap = 2.0
    while True:
        near = 0
        for point in range(f.count):
            near += log_weights[point] >= largest - gap
        if 5 * near >= possible:
            return 2.0 / gap
        gap *= 2.0


@compiled
def _refit(f: Clouds, cloud: Address, size: float) -> None:
    """One step of expectation-maximisation, on located points. With no possible point, the mixture widens."""
    d, n, masses = f.dimension, f.count, _part(cloud, f.masses)
    if not size:
        for at in range(f.components * d * d):
            _part(cloud, f.roots)[at] *= 2.0
        return
    is_tempered = size < _POOR * n
    # Each point is shared out by the squares of the densities, which keeps the components apart.
    power, total = _tempering(f, cloud) if is_tempered else 1.0, 0.0
    for point in range(n):
        weight, density = math.exp(power * _part(cloud, f.log_weights)[point]), 0.0
        for component in range(f.components):
            density += doubles(f.densities)[component * n + point] ** 2
        doubles(f.weights)[point] = weight / density if density > 0.0 else 0.0
        total += weight
    heaviest = 0
    for component in range(f.components):
        masses[component] = _refit_component(f, cloud, component, is_tempered) / total
        heaviest = component if masses[component] > masses[heaviest] else heaviest
    for component in range(f.components):
        if not masses[component] > _LEAST_MASS:
            _take_component(f, cloud, component, cloud, heaviest, 2.0 if component % 2 else 0.5)


@compiled
def _refit_component(f: Clouds, cloud: Address, component: int, is_tempered: bool) -> float:
    """Move it to the moments of its share of the weights, which it gives. All is in its own whitened coordinates."""
    d, n, freedom = f.dimension, f.count, f.dimension + EXTRA_FREEDOM
    whitened, shares = _part(f.whitened, component * d * n), doubles(f.shares)
    mass = total = squares = 0.0
    for point in range(n):
        share = doubles(f.weights)[point] * doubles(f.densities)[component * n + point] ** 2
        mass += share
        if not is_tempered:
            share *= freedom / (freedom + doubles(f.distances)[component * n + point])
        shares[point] = share
        total += share
        squares += share * share
    if not squares > 0.0:
        return 0.0
    for point in range(n):
        shares[point] /= total
    size, tapers = total * total / squares, _part(cloud, f.tapers + component * d)
    mean, factor = doubles(f.moments), _part(f.moments, d)
    inflation = 1.0 + _INFLATION / max(d, 3)
    for a in range(d):
        # Few points say little, and must not let the component collapse.
        least = 0.05 / (1.0 + size) / (_narrowing(2.0 * tapers[a], mean[0]) if a else 1.0)
        tapers[a] *= factor[0] if a else 0.0
        mean[a] = 0.0
        for b in range(a):
            factor[a * d + b] = 0.0
        if a and f.has_scale:
            _regress(f, component, a, tapers[a], size)
            tapers[a] = _fitted_taper(f, component, a, size)
        variance = _regress(f, component, a, tapers[a], size)
        # One that is travelling stretches, and so speeds up.
        stretch = max(mean[a] * mean[a] - 1.0, 0.0) if is_tempered else 0.0
        factor[a * d + a] = math.sqrt(inflation * (variance + least) + stretch)
        for point in range(n):
            whitened[a * n + point] /= factor[a * d + a]
    for a in range(d):
        root = _part(cloud, f.roots + (component * d + a) * d)
        for b in range(a + 1):
            _part(cloud, f.centres)[component * d + a] += root[b] * mean[b]
            entry = 0.0
            for c in range(b, a + 1):
                entry += root[c] * factor[c * d + b]
            root[b] = entry
    return mass


@compiled
def _regress(f: Clouds, component: int, a: int, taper: float, size: float) -> float:
    """Take out of a coordinate what the earlier ones explain, add that to the moments, and give the variance left."""
    d, n = f.dimension, f.count
    whitened, own = _part(f.whitened, component * d * n), _part(f.whitened, (component * d + a) * n)
    precisions, total = doubles(f.precisions), 0.0
    for point in range(n):
        precisions[point] = doubles(f.shares)[point] * (_narrowing(2.0 * taper, whitened[point]) if taper else 1.0)
        total += precisions[point]
    for b in range(-1, a):  # The constant comes first, and each other predictor is centred.
        centre = product = squares = 0.0
        for point in range(n if b >= 0 else 0):
            centre += precisions[point] * whitened[b * n + point]
        centre = centre / total if b >= 0 else -1.0
        for point in range(n):
            predictor = (whitened[b * n + point] if b >= 0 else 0.0) - centre
            product += precisions[point] * predictor * own[point]
            squares += precisions[point] * predictor * predictor
        slope = product / squares * (size / (size + 1.0) if b >= 0 else 1.0) if squares > 0.0 else 0.0
        for point in range(n):
            own[point] -= slope * ((whitened[b * n + point] if b >= 0 else 0.0) - centre)
        doubles(f.moments)[a] -= slope * centre
        if b >= 0:
            doubles(f.moments)[d + a * d + b] += slope
    variance = 0.0
    for point in range(n):
        variance += precisions[point] * own[point] * own[point]
    return variance


@compiled
def _fitted_taper(f: Clouds, component: int, a: int, size: float) -> float:
    """The slope of a coordinate's log residuals on the first coordinate, less what may be noise."""
    first = _part(f.whitened, component * f.dimension * f.count)
    product = squares = 0.0
    for point in range(f.count):
        share, residual = doubles(f.shares)[point], abs(first[a * f.count + point])
        if share > 1e-6 and residual > 0.0:
            product += share * first[point] * math.log(residual)
            squares += share * first[point] * first[point]
    slope = product / (squares + 1.0 / size)
    return max(min(slope**3 / (slope * slope + 2.0 / size), 3.0), -3.0)


@compiled
def _take_component(f: Clouds, cloud: Address, component: int, source: Address, taken: int, widening: float) -> None:
    d = f.dimension
    _copy(_past(source, f.centres + taken * d), _past(cloud, f.centres + component * d), d)
    _copy(_past(source, f.tapers + taken * d), _past(cloud, f.tapers + component * d), d)
    for at in range(d * d):
        _part(cloud, f.roots)[component * d * d + at] = widening * _part(source, f.roots)[taken * d * d + at]


@compiled
def _borrow_component(f: Clouds, cloud: Address, source: Address) -> None:
    """Send the lightest component to look for a mode where another cloud lies."""
    lightest = heaviest = 0
    for component in range(f.components):
        if _part(cloud, f.masses)[component] < _part(cloud, f.masses)[lightest]:
            lightest = component
        if _part(source, f.masses)[component] > _part(source, f.masses)[heaviest]:
            heaviest = component
    if f.components > 1:
        _take_component(f, cloud, lightest, source, heaviest, 1.5)


@compiled
def _compress(f: Clouds, cloud: Address) -> None:
    """Move all the weight onto `rank` rows, and keep the log likelihood at the points that determine it best.

    The tableau has a line for each condition and a column for each row. Complete pivoting chooses the conditions, and
    Carathéodory's elimination keeps the weights positive. An exponential family loses nothing, because the log
    likelihoods of all its rows span only a few functions.
    """
    width, stride, lines = f.capacity, 1 + f.terms, 2 + f.count // 2
    tableau, coreset, basis = doubles(f.tableau), _part(cloud, f.coreset), _integers(f.basis)
    _tabulate(f, cloud)
    rank, floor = 0, 0.0
    while rank < f.rank:
        largest, chosen = 0.0, 0
        for at in range(rank * width, (rank + 1 if rank < 2 else lines) * width):
            if abs(tableau[at]) > largest:
                largest, chosen = abs(tableau[at]), at
        floor = 1e-11 * largest if rank == 2 else floor
        if not largest > floor:
            break
        for column in range(width):
            other = chosen - chosen % width + column
            tableau[rank * width + column], tableau[other] = tableau[other], tableau[rank * width + column]
        _pivot(f, rank, chosen % width, lines)
        rank += 1
    for column in range(width):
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
    for column in range(width):
        if coreset[column * stride] > 0.0:
            _copy(_past(cloud, f.coreset + column * stride), _past(cloud, f.coreset + kept * stride), stride)
            kept += 1
    _part(cloud, f.header)[KEPT] = kept


@compiled
def _tabulate(f: Clouds, cloud: Address) -> None:
    """The conditions: that the row which rules out most points stays, the total weight, and half of the points."""
    width, half, tableau = f.capacity, f.count // f.components // 2, doubles(f.tableau)
    log_weights, values, importance = _part(cloud, f.log_weights), doubles(f.values), doubles(f.weights)
    for point in range(f.count):
        importance[point] = math.exp(0.25 * log_weights[point])
    strictest, most = 0, 0
    for column in range(width):
        _score(f, cloud, _past(cloud, f.coreset + column * (1 + f.terms) + 1), 0.0)
        excluded = 0
        for point in range(f.count):
            excluded += not values[point] > -math.inf
        if excluded > most:
            strictest, most = column, excluded
        tableau[column], tableau[width + column] = 0.0, 1.0
        for line in range(f.count // 2):
            point = line + line // half * half
            is_possible = importance[point] > 0.0 and abs(values[point]) < math.inf
            tableau[(2 + line) * width + column] = importance[point] * values[point] if is_possible else 0.0
    tableau[strictest] = 1.0


@compiled
def _pivot(f: Clouds, line: int, column: int, lines: int) -> None:
    """Gauss–Jordan elimination of one column."""
    own = _part(f.tableau, line * f.capacity)
    pivot = own[column]
    for at in range(f.capacity):
        own[at] /= pivot
    for other in range(lines):
        entries = _part(f.tableau, other * f.capacity)
        factor = entries[column]
        if other != line:
            for at in range(f.capacity):
                entries[at] -= factor * own[at]
    _integers(f.basis)[line] = column
