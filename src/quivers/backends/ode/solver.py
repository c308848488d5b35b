"""Solve each group's system through its doses, switches and observations, and pull an adjoint back through it.

The first `state_columns` sensitivities are to the state at the start of a segment, and the rest to parameters. Where
doses need gradients, each starts a new segment and the adjoint is chained back through them, so more doses add no
columns. Otherwise the solve for the values can keep each row's sensitivities on a tape, and the adjoint then takes no
steps. Nothing here allocates: `memory_needed` says what the caller must supply.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import BLOCK_BYTES, DOUBLE_BYTES, LANES, call_native, compiled, doubles, inlined
from quivers.backends.ode import SAME_TIME
from quivers.backends.ode.steps import (
    STAGES,
    Solver,
    copy,
    differentiate,
    explicit_step,
    implicit_step,
    integers,
    interpolate,
    solver_at,
    stage,
    update_jacobian,
)

_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.87, 0.2, 6.0
_BITS_OF_ONE = 0x3FF << 52
# The method is reviewed after so many steps, by the step size times the Jacobian's spectral radius. An explicit step is
# unstable from about 3. At tight tolerances stiffness holds it well below that, which shows only in a long crawl.
_REVIEW_STEPS, _STIFF, _NOT_STIFF, _CRAWLING = 16, 2.0, 1.0, 0.1
_FEW_STEPS, _MANY_STEPS, _POWER_ITERATIONS = 100, 1000, 6
# The relative error of a derivative's terms, and the step beside the time that rounding keeps from shrinking.
_ROUNDING, _SHORTEST_STEP = 1e-14, 2e-15
# A switch's level is probed at these fractions of a step, and may bend by this share of its size.
_PROBES, _MOST_BEND = np.array([0, 1, 0.382, 0.707]), 0.02
_FIRST_PROBED, _SHORTEST_PROBED, _BISECTIONS = 1e-3, 1e-7, 60


def memory_needed(size: int, columns: int, modes: int, events: int, segments: int) -> dict[str, int]:
    """How many doubles each working field of the record must point to. They start as zeros, on whole blocks."""
    vector = vector_width(size, columns) * LANES
    return {
        **dict.fromkeys(("current", "previous", "proposal", "rate", "error"), vector),
        **dict.fromkeys(("peaks", "noise"), size),
        **dict.fromkeys(("column_peaks", "column_scales"), columns),
        "stages": STAGES * vector,
        "matrix": size * size,
        "factors": 4 * size * size,
        "pivots": 2 * size,
        "sides": 4 * size,
        "levels": 4 * modes,
        "crossed": modes,
        "shift": modes * columns,
        "order": events,
        "pulled": columns,
        "segments": (1 + segments) * (size + size * columns + columns),
    }


def vector_width(size: int, columns: int) -> int:
    return -(-size * (1 + columns) // LANES)


def solve(address: int) -> int:
    """Solve for the record at `address`, and count the systems that fail."""
    s = solver_at(address)
    order, events = integers(s.order), s.num_doses + s.num_rows
    _sort_events(s)
    failures = first = 0
    while first < events:
        # Doses after a system's last row change nothing.
        stop = last = first
        while stop < events and _group(s, order[stop]) == _group(s, order[first]):
            stop += 1
            last = stop if order[stop - 1] >= s.num_doses else last
        if last > first and not _solve_system(s, first, last):
            failures += 1
            _mark_failed(s, first, last)
        first = stop
    return failures


# Events: the doses, and then the rows


@inlined
def _group(s: Solver, event: int) -> int:
    group = doubles(s.dose_groups)[event] if event < s.num_doses else doubles(s.row_groups)[event - s.num_doses]
    return int(min(group, s.num_groups - 1.0)) if group > 0.0 else 0


@inlined
def _time(s: Solver, event: int) -> float:
    return doubles(s.dose_times)[event] if event < s.num_doses else doubles(s.times)[event - s.num_doses]


@inlined
def _earliest(s: Solver, event: int) -> float:
    """The first time that counts as the event's own."""
    time = _time(s, event)
    return time - SAME_TIME * max(abs(time), abs(doubles(s.start)[_group(s, event)]))


@compiled
def _precedes(s: Solver, a: int, b: int) -> bool:
    if _group(s, a) != _group(s, b):
        return _group(s, a) < _group(s, b)
    # A dose comes before the rows at its own time.
    first = _earliest(s, a) if a < s.num_doses else _time(s, a)
    second = _earliest(s, b) if b < s.num_doses else _time(s, b)
    return a < b if first == second else first < second


@compiled
def _sort_events(s: Solver) -> None:
    """Shell's sort. It keeps the order from the call before, which is nearly always still right."""
    order, events = integers(s.order), s.num_doses + s.num_rows
    if order[0] == order[events - 1]:
        for i in range(events):
            order[i] = i
    is_sorted = True
    for i in range(1, events):
        is_sorted = is_sorted and _precedes(s, order[i - 1], order[i])
    gap = 1 if is_sorted else events
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for i in range(gap, events):
            event, at = order[i], i
            while at >= gap and _precedes(s, event, order[at - gap]):
                order[at] = order[at - gap]
                at -= gap
            order[at] = event


@inlined
def _gradient(s: Solver, operand: int) -> np.ndarray:
    return doubles(s.gradients + operand - s.operands)


@inlined
def _taped(s: Solver, row: int) -> int:
    return s.tape + row * s.width * BLOCK_BYTES


@compiled
def _mark_failed(s: Solver, first: int, stop: int) -> None:
    n, order = s.size, integers(s.order)
    if s.is_adjoint:
        for j in range(s.columns):
            doubles(s.pulled)[j] = math.nan
        _pull_back(s, _group(s, order[first]), first, stop, 0)
    for position in range(first, stop):
        event, row = order[position], order[position] - s.num_doses
        if row >= 0 and s.tape:
            doubles(_taped(s, row))[0] = math.nan
        for i in range(n):
            if row >= 0 and s.is_adjoint:
                _gradient(s, s.times)[row] = math.nan
            elif row >= 0:
                doubles(s.values)[row * n + i] = math.nan
            elif s.is_adjoint:
                _gradient(s, s.dose_times)[event] = _gradient(s, s.amounts)[event * n + i] = math.nan


# One system


@compiled
def _solve_system(s: Solver, first: int, stop: int) -> bool:
    order = integers(s.order)
    group = _group(s, order[first])
    s.time = doubles(s.start)[group]
    s.span = _time(s, order[stop - 1]) - s.time
    for position in range(first, stop):
        if not s.time - SAME_TIME * abs(s.time) <= _time(s, order[position]) < math.inf:
            return False
    _begin(s, group)
    if s.is_adjoint and s.tape:
        return _replay(s, group, first, stop)
    segments, next_dose, is_stepped = 0, first, False
    for position in range(first, stop):
        event, time = order[position], _time(s, order[position])
        while next_dose < position or (next_dose < stop - 1 and order[next_dose] >= s.num_doses):
            next_dose += 1
        while s.time < _earliest(s, event):
            if not _advance(s, time, _time(s, order[next_dose])):
                return False
            is_stepped = True
        if event < s.num_doses:
            segments += s.doses_move
            _give_dose(s, event, segments)
            is_stepped = False
            continue
        if is_stepped:
            interpolate(s, time)
        else:
            copy(s, s.point, s.current)
        if s.tape:
            copy(s, _taped(s, event - s.num_doses), s.point)
        if not _observe(s, event - s.num_doses, time):
            return False
    if s.is_adjoint:
        _pull_back(s, group, first, stop, segments)
    return True


@compiled
def _replay(s: Solver, group: int, first: int, stop: int) -> bool:
    """Pull the adjoint back through the sensitivities on the tape."""
    for position in range(first, stop):
        event = integers(s.order)[position]
        if event >= s.num_doses:
            copy(s, s.point, _taped(s, event - s.num_doses))
            if not _observe(s, event - s.num_doses, _time(s, event)):
                return False
    _pull_back(s, group, first, stop, 0)
    return True


@compiled
def _begin(s: Solver, group: int) -> None:
    n, places, filled = s.size, integers(s.places), 0
    for number in range(s.num_parameters):
        offset, size, column = places[3 * number], places[3 * number + 1], places[3 * number + 2]
        for i in range(size):
            doubles(s.inputs)[filled + i] = value = doubles(s.operands)[offset + group * size + i]
            if column >= 0:
                doubles(s.column_scales)[column + i] = 1.0 / abs(value)
        filled += size
    for i in range(n):
        doubles(s.current)[i], doubles(s.peaks)[i] = doubles(s.initial)[group * n + i], 0.0
    s.steps, s.straight = 0, _FIRST_PROBED * s.span
    _start_segment(s)
    _restart(s)
    for i in range(n):
        doubles(s.segments)[i] = -doubles(s.rate)[i]


@compiled
def _start_segment(s: Solver) -> None:
    n, columns, current = s.size, s.columns, doubles(s.current)
    for i in range(n * columns):
        current[n + i] = 0.0
    for j in range(columns):
        doubles(s.pulled)[j] = doubles(s.column_peaks)[j] = 0.0
    for j in range(s.state_columns):
        current[n + j * columns + j] = doubles(s.column_peaks)[j] = 1.0
        doubles(s.column_scales)[j] = 1.0 / abs(current[j])


@compiled
def _restart(s: Solver) -> None:
    """At the start, and after a jump in the state."""
    copy(s, s.point, s.current)
    for _ in range(s.num_modes):  # Each round settles the switches of one more depth.
        if not _is_switched(s, s.time):
            break
        for k in range(s.num_modes):
            doubles(s.modes)[k] = doubles(s.levels)[k]
    differentiate(s, s.time, s.rate)
    s.step = min(0.05 * s.span, 0.1 / _survey_jacobian(s))
    s.is_stiff, s.explicit_since = 0, s.steps


@inlined
def _segment(s: Solver, number: int) -> np.ndarray:
    """The fall in the rate as a segment starts, and then the one before's last sensitivities and pulled adjoint."""
    return doubles(s.segments + number * (s.size + s.size * s.columns + s.columns) * DOUBLE_BYTES)


@compiled
def _give_dose(s: Solver, dose: int, segment: int) -> None:
    n, length, current, kept = s.size, s.size * (1 + s.columns), doubles(s.current), _segment(s, segment)
    _cross_switches(s)
    for i in range(n):
        current[i] += doubles(s.amounts)[dose * n + i]
    if s.doses_move:
        for i in range(length):
            kept[i] = doubles(s.rate)[i] if i < n else current[i]
        for j in range(s.columns):
            kept[length + j] = doubles(s.pulled)[j]
        _start_segment(s)
    _restart(s)
    for i in range(n * s.doses_move):
        kept[i] -= doubles(s.rate)[i]


@compiled
def _observe(s: Solver, row: int, time: float) -> bool:
    """Write the state in `point` to the row, or pull the row's adjoint back to the start of the segment."""
    n, point, values = s.size, doubles(s.point), doubles(s.values + row * s.size * DOUBLE_BYTES)
    if s.times_move:
        differentiate(s, time, s.error)
    for i in range(n):
        if not abs(point[i]) < math.inf:
            return False
        if not s.is_adjoint:
            values[i] = point[i]
            continue
        for j in range(s.columns):
            doubles(s.pulled)[j] += values[i] * point[n + i * s.columns + j]
        if s.times_move:
            _gradient(s, s.times)[row] += values[i] * doubles(s.error)[i]
    return True


@compiled
def _pull_back(s: Solver, group: int, first: int, stop: int, segments: int) -> None:
    n, columns, pulled, places = s.size, s.columns, doubles(s.pulled), integers(s.places)
    for position in range(stop - 1, first - 1, -1):
        dose = integers(s.order)[position]
        if segments and dose < s.num_doses:
            kept, adjoint = _segment(s, segments), _gradient(s, s.amounts + dose * n * DOUBLE_BYTES)
            segments -= 1
            for i in range(n):
                adjoint[i], pulled[i] = pulled[i], 0.0
                _gradient(s, s.dose_times)[dose] += adjoint[i] * kept[i]
            for j in range(columns):
                pulled[j] += kept[n + n * columns + j]
                for i in range(n):
                    pulled[j] += adjoint[i] * kept[n + i * columns + j]
    for i in range(s.state_columns):
        _gradient(s, s.initial)[group * n + i] = pulled[i]
        _gradient(s, s.start)[group] += pulled[i] * doubles(s.segments)[i]
    for number in range(s.num_parameters):
        offset, size, column = places[3 * number], places[3 * number + 1], places[3 * number + 2]
        for i in range(size if column >= 0 else 0):
            doubles(s.gradients)[offset + group * size + i] = pulled[column + i]


# Steps


@compiled
def _advance(s: Solver, wanted: float, limit: float) -> bool:
    """Take one step that passes no switch and ends by `limit`, or fail. `wanted` is the time of the next event."""
    _cross_switches(s)
    _note_peaks(s)
    copy(s, s.previous, s.current)
    copy(s, s.stages, s.rate)
    s.began, most_growth = s.time, _MOST_GROWTH
    while True:
        if s.steps >= s.review_at:
            _choose_method(s, limit)
        elif s.is_stiff:
            update_jacobian(s)
        # The implicit method is less accurate between its nodes, so it stops at each row.
        bound = wanted if s.is_stiff else limit
        end = bound if s.time + 1.01 * s.step >= bound else s.time + s.step
        if s.num_modes:
            end = _before_switch(s, end)
        s.taken = end - s.time
        s.steps += 1
        if s.steps > s.max_steps or not s.taken > 0.0:
            return False
        ratio = implicit_step(s, end) if s.is_stiff else explicit_step(s, end)
        growth = min(max(_SAFETY * _rough_power(ratio, -0.25 if s.is_stiff else -0.2), _LEAST_GROWTH), most_growth)
        if ratio <= 1.0:
            break
        if s.taken < _SHORTEST_STEP * abs(s.time):
            return False
        s.step, most_growth = s.taken * growth, 1.0
    # A step that was cut short says little about the next. One that reaches an event does not count against the limit.
    s.step = max(s.taken * growth, s.step if s.taken < 0.5 * s.step else 0.0)
    if end == bound:
        s.steps -= 1
        s.review_at -= 2
    s.time = _first_switch(s, end, True) if s.levels_read_state else end
    copy(s, s.current, s.proposal)
    copy(s, s.rate, stage(s, STAGES - 1))
    if s.time < end:
        interpolate(s, s.time)
        copy(s, s.current, s.point)
        differentiate(s, s.time, s.rate)
    return True


@inlined
def _rough_power(x: float, power: float) -> float:
    """Up to 8% too large, for a power just below 0. A float's bits are about linear in its logarithm.

    The next step waits for this, and `pow` took a tenth of a small system's time.
    """
    bits = np.float64(x).view(np.int64) - _BITS_OF_ONE
    return np.int64(_BITS_OF_ONE + np.int64(power * bits)).view(np.float64)


@inlined
def _note_peaks(s: Solver) -> None:
    n, current, peaks, column_peaks = s.size, doubles(s.current), doubles(s.peaks), doubles(s.column_peaks)
    for i in range(n):
        peaks[i] = max(peaks[i], abs(current[i]))
        for j in range(s.columns):
            column_peaks[j] = max(column_peaks[j], abs(current[n + i * s.columns + j]))


@compiled
def _choose_method(s: Solver, limit: float) -> None:
    stiffness, remaining = s.step * _survey_jacobian(s), (limit - s.time) / s.step
    if s.is_stiff:
        s.is_stiff, s.explicit_since = int(stiffness > _NOT_STIFF), s.steps
    else:
        is_crawling = stiffness > _CRAWLING and min(remaining, s.steps - s.explicit_since) > _MANY_STEPS
        s.is_stiff = int(is_crawling or (stiffness > _STIFF and remaining > _FEW_STEPS))


@compiled
def _survey_jacobian(s: Solver) -> float:
    """Renew the Jacobian and each derivative's rounding error. Give the spectral radius of |J|, whatever the units."""
    update_jacobian(s)
    s.review_at = s.steps + _REVIEW_STEPS
    n, matrix, vector = s.size, doubles(s.matrix), doubles(s.sides)
    for i in range(n):
        noise = 0.0
        for j in range(n):
            noise += abs(matrix[i * n + j] * doubles(s.current)[j]) if i != j else 0.0
        doubles(s.noise)[i], vector[i] = _ROUNDING * noise, 1.0
    growth = before = 0.0
    for _ in range(_POWER_ITERATIONS):
        before, growth = growth, 1e-300
        for i in range(n):
            product = 0.0
            for j in range(n):
                product += abs(matrix[i * n + j]) * vector[j]
            vector[n + i], growth = product, max(growth, product)
        for i in range(n):
            vector[i] = vector[n + i] / growth
    return math.sqrt(growth) * math.sqrt(before)


# Switches. `levels` holds the modes that are wanted, then the levels, and then two earlier sets of levels.


@compiled
def _is_switched(s: Solver, time: float) -> bool:
    """Whether any mode should be another at this time, with the state in `point`."""
    doubles(s.clock)[0] = time
    call_native(s.switches, s.inputs, s.levels, s.switches_data, s.switches_scratch)
    found = False
    for k in range(s.num_modes):
        found |= doubles(s.levels)[k] != doubles(s.modes)[k]
    return found


@compiled
def _before_switch(s: Solver, end: float) -> float:
    """Shorten a step until time alone moves each level almost linearly within it, and then to the first switch."""
    modes, levels = s.num_modes, doubles(s.levels)
    copy(s, s.point, s.current)
    while not s.levels_are_linear:
        if s.time < s.time + s.straight < end:
            end = s.time + s.straight
        length, bend = end - s.time, 0.0
        for probe in range(len(_PROBES)):
            _is_switched(s, s.time + _PROBES[probe] * length)
            for k in range(modes):
                level, first, last = levels[modes + k], levels[2 * modes + k], levels[3 * modes + k]
                if probe < 2:
                    levels[(2 + probe) * modes + k] = level
                    continue
                gap, size = abs(level - first - _PROBES[probe] * (last - first)), max(abs(first), abs(last))
                if gap > bend * size:
                    bend = gap / size
        if bend < _MOST_BEND or length < _SHORTEST_PROBED * s.span or s.time + 0.25 * length == s.time:
            # Growing slowly keeps the probes of a periodic level from falling in line by chance.
            s.straight = max(s.straight, (2.0 if bend > _ROUNDING else _MOST_GROWTH) * length)
            break
        s.straight = 0.5 * length
    return _first_switch(s, end, False)


@compiled
def _first_switch(s: Solver, end: float, follows_state: bool) -> float:
    """The time just past the first switch, or else `end`. The state follows the latest step, or stays in `point`."""
    low, high, time = s.began, end, s.began + _PROBES[2] * (end - s.began)
    is_found = False
    for _ in range(_BISECTIONS):
        if follows_state:
            interpolate(s, time)
        if _is_switched(s, time):
            high, is_found = time, True
        else:
            low = time
        time = low + 0.5 * (high - low) if is_found else end
        if time <= low or (is_found and time >= high):
            break
    return high


@compiled
def _cross_switches(s: Solver) -> None:
    """Change each mode that is due. If its time τ moves with a column, S jumps by (f before − f after) ∂τ/∂θ."""
    if not s.num_modes:
        return
    n, columns, count = s.size, s.columns, s.num_modes
    modes, wanted, crossed = doubles(s.modes), doubles(s.levels), doubles(s.crossed)
    copy(s, s.point, s.current)
    if not _is_switched(s, s.time):
        return
    for k in range(count):
        crossed[k] = wanted[k]
    for k in range(count):
        if modes[k] == crossed[k]:
            continue
        if columns:
            call_native(s.shifts, s.inputs, s.shift, s.shifts_data, s.shifts_scratch)
        modes[k], is_settled = crossed[k], False
        for _ in range(count):  # The switches that read this one change with it.
            if not is_settled:
                _is_switched(s, s.time)
                is_settled = True
                for other in range(k + 1, count):
                    if wanted[other] != crossed[other]:
                        modes[other] = crossed[other] = wanted[other]
                        is_settled = False
        differentiate(s, s.time, s.error)
        for i in range(n):
            for j in range(columns):
                jump = (doubles(s.rate)[i] - doubles(s.error)[i]) * doubles(s.shift)[k * columns + j]
                doubles(s.current)[n + i * columns + j] += jump if abs(jump) < math.inf else 0.0
        copy(s, s.point, s.current)
        differentiate(s, s.time, s.rate)
