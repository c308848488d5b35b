"""One run of chains, steered until the verdict holds.

Warm-up chooses the coordinates as it goes. Draws then come in rounds, and each round adds to those before it. Only
if the sampler itself must change do the draws so far become more warm-up, from which it learns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.coordinates import Coordinates, probed
from quivers.inference.automatic.durations import does_timing_pay, durations_for, is_slow_under, steps_per_draw
from quivers.inference.automatic.high_dimension import (
    HUNDREDS,
    MANY,
    draws_for_all,
    fewest_draws,
    is_well_conditioned,
)
from quivers.inference.automatic.rounding import loses_digits
from quivers.inference.automatic.soft_directions import with_soft_directions
from quivers.inference.automatic.whitening import forget_unknowns, num_observed
from quivers.inference.convergence import MIN_BFMI, MIN_ESS_PER_CHAIN, Findings
from quivers.inference.diagnostics import e_bfmi, ess_bulk, mixing
from quivers.inference.nuts import Chains
from quivers.inference.nuts.metric import step_cost
from quivers.inference.nuts.sampler import UNTIMED, Durations
from quivers.inference.posterior import Posterior, leading_coordinates
from quivers.inference.relabel import relabel, symmetries
from quivers.inference.sampling import PosteriorRun
from quivers.model.limits import MAX_STORED_VALUES

# The first round has the usual draws, or the fewest if those would take more than so many operations.
_USUAL_DRAWS, _FEWEST_DRAWS, _COSTLY = 1000, 400, 6e11
# It has up to so many while they take so many operations, and up to the most while they take less than came before.
_MORE_DRAWS, _BRIEF, _MOST_FIRST_DRAWS, _DRAWS_STEP = 2500, 4e10, 10_000, 500
# The work in Python before any draw; and what is spent around each step, each draw, and each value of a draw.
_SETUP_COST, _AROUND_STEP, _DRAW_COST, _VALUE_COST = 8e8, 4000, 2e4, 500
# Beyond `_MORE_DRAWS`, the latents and the replicates of all the draws are at most so many values.
_HANDY_VALUES = 1e7
# A run keeps at most so many draws in each chain, and so many values, unless those are fewer than many R-hats need.
MOST_DRAWS, _MOST_VALUES, _DRAWS_FOR_MANY = 50_000, 2.5e8, 2500
_SECONDS_FOR_EACH_VALUE = 5e-8  # To compute a value of a draw from its position, and examine it.
# Warm-up chooses coordinates again once it has made so many iterations, from at most so many of its points.
_REVIEWS, _MOST_REVIEWED = (25, 80), 2**20
# A chain is in no mode that matters if its log density is lower than another's by this, and 1 for each coordinate.
_STRAGGLING = 30.0
_ACCEPTANCE, _DEEPEST, _MANY_DIVERGENT = (0.9, 0.97), 12, 0.002
# A round multiplies the draws by what the diagnostics call for and a margin, within these limits.
_MARGIN, _LEAST_GROWTH, _MOST_GROWTH = 1.25, 1.4, 3.0
# Where they call for more than this, tuning again promises more.
_POOR = 6.0
_MOST_IN_CHEAP_FORM = 6000  # Where they call for more draws than this in each chain, the full form does.
_SHORT = 1.5  # Beyond this, it pays if the draws are kept.
_FEWEST_TO_FORETELL, _MOST_TO_FORETELL, _MOST_FORETOLD = 400, 625, 16
_TREES = 12  # A round starts with so many transitions of NUTS in each chain, which set the time of the others.
_MOST_TOP_UPS, _MANY_COORDINATES = 4, 200
# A run that has passed with a few divergences is repaired only while it has taken fewer operations than this.
_CHEAP = 1e10

# Some iterations of warm-up, and the coordinates that they are in.
Window: TypeAlias = tuple[Coordinates, Chains]


class SteeredRun:
    """`run` is in the coordinates `used`, which change as it goes unless they are `settled`."""

    def __init__(
        self, plain: Posterior, used: Coordinates, run: PosteriorRun, random: np.random.Generator, settled: bool = False
    ) -> None:
        self.plain, self.used, self.run, self.random = plain, used, run, random
        self._can_move = not settled and (coordinates.can_adapt(plain) or bool(symmetries(plain.binding)))
        # The draws that were called for before the latest retuning.
        self._need = math.inf
        self._needs_full_form = False
        # The last that was finished, until there are draws.
        self.last_window: Window | None = None
        # Trajectories are timed until that has failed to pay, or the posterior has shown itself to be hard.
        self._may_be_timed, self._is_slow = True, False
        self._planned = 0  # The draws of the first round, as they were asked for.
        run.seconds_for_each_draw = _SECONDS_FOR_EACH_VALUE * len(run.states) * plain.dimension

    def warm_up(self) -> None:
        run, reviews = self.run, list(_REVIEWS) * self._can_move
        if self.used.posterior.dimension < self.plain.dimension and not coordinates.has_levels(self.plain, self.used):
            reviews = reviews[-1:]  # An exact marginal has nothing to tune, and is only checked for rounding.
        while run.is_warming_up:
            has_new_metric, window = run.warmup.estimates_metric, run.warm_up_window()
            if run.is_stopped:
                break
            self.last_window, warmup = (self.used, window), run.warmup
            if warmup.estimates_metric:
                self._gather_stragglers(window)
                is_due = bool(reviews) and warmup.iterations >= reviews[0] and not warmup.is_climbing
            else:
                is_due = bool(reviews) and warmup.length is None
            if is_due and self._can_move:
                reviews.pop(0)
                self._choose_coordinates(not warmup.estimates_metric and is_well_conditioned(run))
            if is_due or has_new_metric:
                self._add_soft_directions()
        if self.plain.dimension >= MANY:
            forget_unknowns(self.plain)

    def first_count(self) -> int:
        """By counted work, and not by the clock, so that the seed decides it."""
        return self._count_under(self._durations_for(self._count_under))

    def draw(self, count: int, most: int) -> Chains:
        """A round. The first may end early, or grow, though not beyond `most` draws in each chain."""
        run, is_first = self.run, not self.run.num_draws
        run.durations, total = UNTIMED, run.num_draws + count
        self._planned = count if is_first else self._planned
        if is_first and run.posterior.dimension >= HUNDREDS and coordinates.can_recode(self.plain, self.used):
            run.recoding = self.used
        if not run.posterior.dimension or count < _FEWEST_TO_FORETELL:
            return self._draw_to(total)
        # More room copies the draws. Asked for by half way, it takes no more memory than they will in the end.
        is_foretold = is_first and bool(most) and run.posterior.dimension >= HUNDREDS
        run.reserve(count // 2 if is_foretold else total)
        # The trees of warm-up mislead, as its step size swings.
        if (steps := run.draw(_TREES).num_steps[:, -_TREES:]).size:
            run.warmup.steps_per_draw, self.last_window = steps.mean(), None
        run.durations = self._durations
        if is_first and not (total := self._draws_for_leading(count, most)):
            return run.chains()
        if is_foretold and (wanted := self._draws_for_all(count // 2)) <= _POOR * total:
            total = max(total, min(wanted, most))
        return self._topped_up(self._draw_to(total), most)

    def is_done(self, findings: Findings) -> bool:
        """Whether the sampler has done its part, or the program is beyond its help."""
        if findings.improper or ((findings.frozen or findings.runaway) and not self._higher_targets):
            return True
        is_cheap = self.run.num_gradients * self._step_cost < _CHEAP
        return findings.has_explored and not (findings.diverged and is_cheap and self._higher_targets)

    def repair(self, findings: Findings) -> bool:
        """Change the sampler and drop the draws, if that promises more than further draws do."""
        before, higher = self.run.kernel, self._higher_targets
        kernel = replace(before, max_tree_depth=max(before.max_tree_depth, _DEEPEST)) if findings.is_slow else before
        if (findings.diverged or findings.frozen or findings.sticky or findings.runaway) and higher:
            is_often = findings.diverged > _MANY_DIVERGENT * math.prod(findings.shape)
            kernel = replace(kernel, target_accept=higher[min(is_often, len(higher) - 1)])
        wanted = shortfall(findings)
        is_poor = wanted > _POOR or (findings.bfmi < MIN_BFMI and self._can_move)
        # A short round says little of the tuning, and where one retuning has not halved the need, nor will the next.
        need = wanted * findings.shape[1]
        is_poor &= findings.shape[1] >= self.run.warmup.iterations and need < self._need / 2
        is_too_cheap = self._is_too_cheap(need, findings.bfmi)
        if kernel == before and not is_poor and not is_too_cheap:
            return False
        self._need = need if kernel == before and not is_too_cheap else self._need
        self._needs_full_form |= is_too_cheap
        is_hard = findings.frozen or findings.runaway or findings.is_slow
        self._may_be_timed &= not is_hard and (is_too_cheap or not is_poor or bool(findings.diverged))
        self._is_slow = False  # The next draws tell afresh.
        if self._can_move:
            self._choose_coordinates()
        self.run.retune(kernel)
        self._add_soft_directions()
        return True

    def refine(self, findings: Findings) -> None:
        """Tune the rounds to come on the draws so far, which are kept. They may show a tail that warm-up never saw."""
        if shortfall(findings) > _SHORT and findings.shape[1] >= self.run.warmup.iterations:
            self.run.retune(keep_draws=True)
            self._add_soft_directions()

    def note(self, chains: Chains) -> str:
        """Of those that are kept, which may be only some of a run that was stopped."""
        count, length = chains.log_density.shape
        return (
            f"Took {count} chain{'s' * (count != 1)} of {length:,} draws after {self.run.num_warmup:,} of warm-up, "
            f"with a target acceptance of {self.run.kernel.target_accept:g}."
        )

    @property
    def _step_cost(self) -> float:
        return step_cost(self.used.posterior.cost, self.used.posterior.dimension, 0)

    @property
    def _higher_targets(self) -> list[float]:
        return [each for each in _ACCEPTANCE if each > self.run.kernel.target_accept]

    @property
    def _durations(self) -> Durations:
        return self._durations_for(lambda _: self._planned)

    def _durations_for(self, planned: Callable[[Durations], int]) -> Durations:
        is_timed = self._may_be_timed and self.run.kernel.target_accept < _ACCEPTANCE[-1]
        return durations_for(self.run, self._is_slow, self.plain.dimension, planned) if is_timed else UNTIMED

    def _count_under(self, durations: Durations) -> int:
        run, size, step = self.run, self.plain.dimension, self._step_cost + _AROUND_STEP
        each = len(run.states) * (steps_per_draw(run, durations) * step + _DRAW_COST + _VALUE_COST * size)
        before = _SETUP_COST + self.used.posterior.compiling_cost + run.num_gradients * step
        some, many = min(_MORE_DRAWS, _BRIEF / each), min(_MOST_FIRST_DRAWS, min(before, _BRIEF) / each)
        handy = _HANDY_VALUES / len(run.states) / max(size + num_observed(self.plain.binding), 1)
        least = _USUAL_DRAWS if _USUAL_DRAWS * each <= _COSTLY else _FEWEST_DRAWS
        least = max(least, _rounded_up(fewest_draws(len(run.states), size)))
        count = max(least, int(some / 100) * 100, int(min(many, handy) / _DRAWS_STEP) * _DRAWS_STEP)
        return min(count, most_draws(self.plain, len(run.states)))

    def _leading(self, chains: Chains) -> np.ndarray:
        """The draws of the few coordinates that are likely to mix slowest."""
        posterior = self.plain if chains.are_plain else self.used.posterior
        return chains.positions[:, :, leading_coordinates(posterior.binding, _MOST_FORETOLD, posterior.passes)[0]]

    def _draw_to(self, total: int) -> Chains:
        """With no room to spare, so that the positions can become the result."""
        self.run.reserve(total)
        return self.run.draw(total - self.run.num_draws)

    def _draws_for_leading(self, count: int, most: int) -> int:
        """The length of a first round of `count` draws, foretold by a quarter at most.

        It is 0 if they diverge enough for a repair, or call for a fuller form. If they only mix slowly, it grows.
        """
        done = min(count // 4, _MOST_TO_FORETELL)
        chains = self._draw_to(done)
        if self.run.is_stopped:
            return 0
        gradients = self.run.num_gradients + chains.num_steps.sum() * (count / done - 1)
        tolerated = 0 if gradients * self._step_cost < _CHEAP else _MANY_DIVERGENT * 4 * chains.diverging.size
        if chains.diverging.sum() > tolerated and self._higher_targets:
            return 0
        leading = self._leading(chains)
        ess = np.fmin.reduce(ess_bulk(leading), initial=math.inf)
        needed = _MARGIN * done * MIN_ESS_PER_CHAIN * len(self.run.states) / ess
        if (before := self.run.durations).mean:
            self._may_be_timed = does_timing_pay(chains, leading)
            self._is_slow |= is_slow_under(before, ess / chains.diverging.size)
            self.run.durations = self._durations
            needed /= max(self.run.durations.mean / before.mean, 1.0)  # Longer trajectories should need fewer draws.
        if self._is_too_cheap(needed / _MARGIN, e_bfmi(chains.energy).min()):
            return 0
        return _rounded_up(needed) if count < needed <= min(_MOST_GROWTH * count, most) else count

    def _draws_for_all(self, done: int) -> int:
        """So that every R-hat passes, foretold by so many."""
        chains = self._draw_to(done)
        if self.run.is_stopped or chains.diverging.any():
            return 0
        return _rounded_up(draws_for_all(chains.positions, self.plain.dimension))

    def _topped_up(self, chains: Chains, most: int) -> Chains:
        """Add draws while a few coordinates foretell a narrow failure, which spares examining the others in vain."""
        for _ in range(_MOST_TOP_UPS * (self.plain.dimension > _MANY_COORDINATES)):
            total = _rounded_up(_MARGIN * self.run.num_draws)
            if self.run.is_stopped or total > most or chains.diverging.any():
                break
            r_hat, *sizes = mixing(self._leading(chains))
            wanted = MIN_ESS_PER_CHAIN * len(self.run.states) / np.min(sizes)
            if wanted > _SHORT or not 1 < max(wanted, 100 * (r_hat.max() - 1)) < _MOST_GROWTH:
                break
            chains = self._draw_to(total)
        return chains

    def _is_too_cheap(self, need: float, bfmi: float) -> bool:
        """Whether the draws show that the latents must follow their scales in full, which is asked only once."""
        is_slow = need > _MOST_IN_CHEAP_FORM or bfmi < MIN_BFMI
        return is_slow and self.used.has_fuller_form and not self._needs_full_form

    def _gather_stragglers(self, window: Chains) -> None:
        """Such a chain would never catch up, and may be the slowest by far."""
        levels = window.log_density.max(1)
        if not self.run.warmup.is_climbing:
            for chain in np.flatnonzero(levels < levels.max() - _STRAGGLING - self.used.posterior.dimension):
                self.run.move_chain(int(chain), int(levels.argmax()))

    def _add_soft_directions(self) -> None:
        """To the metric that warm-up has just estimated for each pool of chains."""
        run = self.run
        if not self._can_move or not run.is_warming_up or run.warmup.is_climbing:
            return
        among = coordinates.unwhitened(self.plain, self.used)
        for pool in run.warmup.pools:
            metric, positions = run.states[pool[0]].metric, np.array([run.states[chain].position for chain in pool])
            if not among.any() or metric.kind == "dense" or run.kernel.metric == "diagonal":
                continue
            with one_blas_thread():
                metric = with_soft_directions(metric, run.posterior, positions, among, self.random)
            for chain in pool:
                run.states[chain] = replace(run.states[chain], metric=metric)

    def _choose_coordinates(self, is_last: bool = False) -> None:
        """From the chains' recent points, which are carried over. All are put in one copy of a symmetric posterior."""
        recent = self.run.recent_positions()
        stride = math.ceil(recent.shape[0] * recent.shape[1] * self.plain.dimension / _MOST_REVIEWED)
        recent = recent[:, ::-1][:, :: max(min(stride, recent.shape[1] // 8), 1)][:, ::-1]
        seed = int(self.random.integers(2**62))
        rows = relabel(probed(self.plain, self.used), self.used.to_plain(np.concatenate(recent), seed))
        is_finite = np.isfinite(rows).all(1)
        if is_finite.sum() < 2:
            return
        chosen = coordinates.adapted(self.plain, rows[is_finite], seed, self._needs_full_form)
        moved = chosen.from_plain(rows).reshape(*recent.shape[:2], -1)
        if loses_digits(chosen.posterior, np.concatenate(moved)[is_finite]):
            chosen, self._can_move = coordinates.non_centred(self.plain), False
            moved = chosen.from_plain(rows).reshape(*recent.shape[:2], -1)
        # Rounding can lose a chain that is far out, where the old coordinates at least let it go on.
        if np.isfinite(chosen.posterior.evaluate(np.nan_to_num(moved[:, -1]))[0] + moved[:, -1].sum(1)).all():
            # Other data for the same passes hardly disturb a warm-up that has ended well.
            is_settled = is_last and chosen.posterior.passes == self.used.posterior.passes
            self.used = chosen
            self.run.move_to(chosen.posterior, moved, is_settled=is_settled)


def most_draws(plain: Posterior, num_chains: int) -> int:
    """In each chain."""
    width = num_chains * max(plain.dimension, 1)
    return max(min(MOST_DRAWS, max(int(_MOST_VALUES / width), _DRAWS_FOR_MANY), MAX_STORED_VALUES // width), 250)


def shortfall(findings: Findings) -> float:
    """How many times more draws would pass. R-hat − 1 falls in proportion to their number."""
    return max(findings.wanted_ess / max(findings.ess, 1.0), 100 * (findings.r_hat.value - 1))


def next_count(findings: Findings, most: int) -> int:
    """The draws to add to each chain: none if they have mixed, or if no number that can be kept would do."""
    count, wanted = findings.shape[1], shortfall(findings)
    is_hopeless = count >= min(10_000, most) and wanted * count > 2 * most
    if findings.has_mixed or is_hopeless:
        return 0
    growth = min(max(_MARGIN * wanted, _LEAST_GROWTH), _MOST_GROWTH)
    return max(min(_rounded_up(count * growth), most) - count, 0)


def _rounded_up(count: float) -> int:
    return math.ceil(count / 100) * 100
