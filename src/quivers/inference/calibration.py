"""Simulation-based calibration: fit data that were simulated from the prior, and rank the truth among the draws.

In order: simulate the replications, rank the truth in each, test the ranks for uniformity, and `calibrate`, which runs
it all here or on an executor.
"""

from __future__ import annotations

import math
import os
import textwrap
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import special
from tqdm import tqdm

from quivers.backends.cores import using_threads
from quivers.data import Dataset
from quivers.distributions.distribution import Side, UpTo
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import DataError, InferenceError, QuiversError, raise_all
from quivers.files import render
from quivers.inference import diagnostics
from quivers.inference.automatic.search import Settings, sample_until_converged
from quivers.inference.executors import map_on
from quivers.inference.mcmc import MCMC
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import in_random_copies
from quivers.inference.sampling import Interrupted, Workers, sample_posterior
from quivers.ir import Array, Node, graph
from quivers.model.dependence import roots_of
from quivers.model.exogenous import missing_name
from quivers.model.model import Held, Site
from quivers.model.unconstrain import gradient_errors
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import bind_dataset
from quivers.results.draws import Draws
from quivers.results.plot import ALERT
from quivers.results.predict import Predictive
from quivers.torch_state import computing_on, seed_or_default
from quivers.util import printable, require_count, require_fraction, require_positive

LOG_LIKELIHOOD = "log likelihood"
_EXAMINED_DRAWS = 400
# The truth is ranked among half as many draws as they are worth, but enough for a stuck chain to show.
_FEWEST_RANKED = 20
_ROUNDING = 1e-13
# The log density of a larger count is lost to rounding.
_LARGEST_COUNT = 1e12
FEWEST_REPLICATIONS = 10
# Above these shares of the replications, uniform ranks are no evidence that inference works.
_MOST_FAILED, _MOST_UNCONVERGED = 0.01, 0.2
_MOST_SHOWN, _MOST_NUMBERS = 20, 5
_FAULTS = ("too low", "too high", "too narrow", "too wide", "the wrong shape")
_MOST_PANELS, _COLUMNS = 12, 4
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 11.0, 1.9, 0.2
_BAR, _BAND = "#1f5f99", "#dde7f1"
_BAND_LEVEL = 0.01
_CHAINS, _FIRST_DRAWS = 4, 500
# Another process compiles the model once for each task, so a task holds this many replications.
_PER_TASK = 25

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Replications:
    """True values from the prior, each with the data that it gives on the user's design.

    `truth` and `data` have one row for each. `held` are reductions such as `sd(y)`, as the simulation read them.
    """

    morphism: Morphism
    design: Dataset
    device: torch.device
    held: dict[Held, np.ndarray]
    truth: Values
    data: Values
    seeds: np.ndarray
    # Simulations whose counts were too large to fit.
    num_left_out: int = 0

    @staticmethod
    def simulate(morphism: Morphism, x: Any, data: Any, count: int, seed: int) -> Replications:
        prior = Predictive(morphism, num_samples=count, seed=seed)(x, data)
        binding, design = prior.binding, prior.binding.dataset
        values = {site.name: prior.positions(site.name)[0].numpy(force=True) for site in binding.model.sites}
        observed = {name: values.pop(name) for name in prior.observed}
        if not values:
            raise InferenceError("The program has no latents, so there is nothing to calibrate.")
        raise_all(gradient_errors(binding.model))
        for site in binding.model.of_kind("observed"):
            if (is_gap := _gaps(binding, site)).any():
                values[missing_name(site.name)] = observed[site.name][:, is_gap]
                observed[site.name] = np.where(is_gap, np.nan, observed[site.name])
        seeds = np.random.default_rng(seed).integers(2**62, size=count)
        every = Replications(morphism, design, binding.device, _held(binding), values, censor(binding, observed), seeds)
        counts = [site.name for site in binding.model.of_kind("observed") if site.distribution.family.discrete]
        return every._without_huge(counts)

    def _without_huge(self, counts: list[str]) -> Replications:
        """Ranks are uniform given any data, so a choice that reads only the data leaves them so."""
        is_huge = np.zeros(len(self), bool)
        for name in counts:
            is_huge |= (self.data[name].reshape(len(self), -1) > _LARGEST_COUNT).any(1)
        if is_huge.mean() > 0.5:
            raise InferenceError(f"Most simulations have counts above {_LARGEST_COUNT:.0e}. The priors are too wide.")
        return replace(self[~is_huge], num_left_out=int(is_huge.sum()))

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, rows: slice | np.ndarray) -> Replications:
        truth, data = ({name: x[rows] for name, x in part.items()} for part in (self.truth, self.data))
        return replace(self, truth=truth, data=data, seeds=self.seeds[rows])

    def bind(self, number: int) -> Binding:
        """All have the same shapes, so they share their compiled code."""
        values = {key: np.array(x[number]) for key, x in self.data.items()}
        for key, simulated in values.items():
            # A draw beyond the range of floats has been moved to their edge, where it no longer fits the truth.
            is_exact = (abs(simulated) < 1e307) & ((abs(simulated) > 1e-307) | (simulated == 0))
            given = self.design.values.get(key, 0.0)  # The user's gaps and open ends stay.
            if not (is_exact | np.isclose(simulated, given, rtol=0, atol=0, equal_nan=True)).all():
                raise DataError(f"The simulated `{key}` is beyond the range of floats, so the priors are too wide.")
        dataset = replace(self.design, values=self.design.values | values)
        held = {each: torch.tensor(values, device=self.device) for each, values in self.held.items()}
        return bind_dataset(self.morphism, dataset, self.device, held=held)


def _gaps(simulating: Binding, site: Site) -> np.ndarray:
    """The user's gaps stay, unless nothing else would be scored: such a column only says how many rows there are."""
    is_gap = np.isnan(simulating.dataset.values.get(site.name, 0.0))
    is_first = False
    if site.first_rows is not None:
        is_first = simulating.evaluator.array(Array(site.first_rows, site.value.axes))[0].numpy(force=True) != 0
    return is_gap & ~(is_gap | is_first).all()


def _held(simulating: Binding) -> dict[Held, np.ndarray]:
    given, reductions = simulating.evaluator.data, simulating.model.reductions
    every = (Held(number, tuple(map(str, each.value.axes)), True, False) for number, each in enumerate(reductions))
    return {held: given[held.name].numpy(force=True) for held in every if held.name in given}


def censor(binding: Binding, simulated: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Censor by a rule that reads no latent, as the likelihood of censored data assumes.

    A row that the user's data censor keeps its bound, and is censored if it falls beyond it. No other row is.
    """
    data, design = dict(simulated), binding.dataset.values
    for site in binding.model.of_kind("observed"):
        _refuse_weights(binding, site)
        tails = {way: node for way, node in site.censoring.items() if isinstance(way, Side)}
        sides = {side: (node, _flagged(binding, site, node)) for side, node in tails.items()}
        is_exact = ~np.any([flagged for _, flagged in sides.values()], axis=0)
        for side, (node, flagged) in sides.items():
            if not flagged.any():
                continue
            key = _column(binding, site, node)
            if key is None or site.name not in design or not is_exact.any():
                hint = "Give its values, some of them exact, and flags from one column that nothing else reads."
                raise InferenceError(f"The censoring of `{site.name}` cannot be simulated.", site.span, hint)
            is_beyond = flagged & _is_in_tail(side, simulated[site.name], design[site.name])
            data[site.name] = np.where(is_beyond, design[site.name], data[site.name])
            data[key] = np.where(flagged & ~is_beyond, design[key][is_exact][0], data.get(key, design[key]))
        for end in (way.end for way in site.censoring if isinstance(way, UpTo)):
            if end.op != "data" or not (key := _column(binding, site, end)) or site.name not in design:
                hint = "Give its values, and `interval_end` as one column that nothing else reads."
                raise InferenceError(f"The censoring of `{site.name}` cannot be simulated.", site.span, hint)
            is_within = (design[site.name] < simulated[site.name]) & (simulated[site.name] <= design[key])
            data[site.name] = np.where(is_within, design[site.name], data[site.name])
            data[key] = np.where(is_within, design[key], np.nan_to_num(data[site.name]))
    return data


def _refuse_weights(binding: Binding, site: Site) -> None:
    """A weight of 0 leaves a row out. No other power of a density is a distribution of the data."""
    weights = site.distribution.weights
    if weights is None:
        return
    if weights.free or not np.isin(binding.evaluator.run([weights], {})[0].numpy(force=True), (0, 1)).all():
        message = f"No process gives data whose likelihood is weighted, so `{site.name}` cannot be calibrated."
        raise InferenceError(message, site.span, "Calibrate with weights of 1.")


def _is_in_tail(side: Side, values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.where(values == limits, side.inclusive, (values > limits) == side.upper)


def _flagged(binding: Binding, site: Site, flags: Node) -> np.ndarray:
    if flags.free:
        hint = "Give the flags as a column of the data."
        raise InferenceError(f"The censoring of `{site.name}` depends on simulated values.", site.span, hint)
    return binding.evaluator.array(Array(flags, site.value.axes))[0].numpy(force=True) != 0


def _column(binding: Binding, site: Site, flags: Node) -> str | None:
    """The one column that decides the flags, if it can change without changing the simulation."""
    keys, simulating = ({n.attr for n in graph.walk(x) if n.op == "data"} for x in ([flags], roots_of(binding.model)))
    axes = binding.dataset.axes
    is_free = len(keys) == 1 and keys.isdisjoint(simulating) and axes.get(min(keys)) == axes[site.name]
    return min(keys) if is_free else None


def quantities(draws: Draws, truth: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each latent, each index and the log likelihood: evenly spaced draws as rows, and then the truth."""
    chains, length = draws.shape
    kept = min(length, max(_EXAMINED_DRAWS // chains, 1))
    rows = (np.arange(chains)[:, None] * length + np.arange(kept) * length // kept).ravel()
    true = {name: torch.tensor(x, device=draws.binding.device) for name, x in truth.items()}
    latents = {name: torch.cat([x[rows], true[name][None]]) for name, x in draws.latents.items()}
    both = Draws(draws.binding, (1, len(rows) + 1), latents, draws.params, draws.seed)
    for name, values in both.indices.items():
        values[-1] = true[name]
    found = latents | both.indices
    if terms := both.log_likelihood():
        found[LOG_LIKELIHOOD] = torch.stack([x.reshape(both.count, -1).sum(1) for x in terms.values()]).sum(0)
    return {name: x.reshape(both.count, -1).numpy(force=True) for name, x in found.items()}


def ranks(draws: np.ndarray, truth: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each column of (chains, draws, columns), a number that is uniform on (0, 1) if the truth is one more draw.

    It is the truth's rank among the thinned draws, spread at random over its own place and those of its ties.
    """
    pooled = draws.reshape(-1, draws.shape[2])
    count = len(pooled)
    ess = np.fmin(diagnostics.ess_bulk(draws), diagnostics.ess_tail(draws))
    kept = np.clip(np.nan_to_num(ess, nan=count) // 2, min(_FEWEST_RANKED, count), count)
    is_kept = np.arange(count)[:, None] * kept % count < kept
    is_tied = np.isclose(pooled, truth, rtol=_ROUNDING, atol=0)
    below, tied = (is_kept & ~is_tied & (pooled < truth)).sum(0), (is_kept & is_tied).sum(0)
    return (below + random.random(len(truth)) * (tied + 1)) / (kept + 1)


@dataclass(frozen=True)
class UniformityTest:
    """Of one quantity's ranks as normal scores, whose `shift` should be 0 and `spread` 1.

    `p_value` allows for all the tests of all the quantities. `fault` is how the posterior is wrong, if it is.
    """

    shift: float
    spread: float
    p_value: float
    fault: str | None


class Calibration:
    """`ranks` has, by quantity, a number in (0, 1) for each replication, or NaN for those among the `failures`."""

    def __init__(
        self,
        simulated: Replications,
        ranks: dict[str, np.ndarray],
        failures: dict[int, str],
        unconverged: list[int],
        diverged: list[int],
        level: float,
    ) -> None:
        self.name, self.replications, self.level = simulated.morphism.arrow.name, len(simulated), level
        self.truth, self.data, self.num_left_out = simulated.truth, simulated.data, simulated.num_left_out
        self.ranks, self.failures, self.unconverged, self.diverged = ranks, failures, unconverged, diverged
        table = np.delete(np.array(list(ranks.values())), list(failures), axis=1)
        self.tests = dict(zip(ranks, uniformity(table, level), strict=True))

    @property
    def p_value(self) -> float:
        return min(test.p_value for test in self.tests.values())

    @property
    def problems(self) -> list[str]:
        """Each reason why it did not pass."""
        found = []
        if faulty := [name for name in self.worst_first if self.tests[name].fault]:
            others = f", and {len(faulty) - 1:,} more are wrong" * (len(faulty) > 1)
            found.append(f"The posterior of `{printable(faulty[0], 60)}` is {self.tests[faulty[0]].fault}{others}.")
        if len(self.failures) > _MOST_FAILED * self.replications:
            found.append(f"More than {_MOST_FAILED:.0%} of the replications could not be fitted.")
        if len(self.unconverged) > _MOST_UNCONVERGED * self.replications:
            found.append(f"More than {_MOST_UNCONVERGED:.0%} of the replications did not converge.")
        return found

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        basis = f"{len(self.tests):,} quantities in {self.replications:,} replications, p = {self.p_value:.2g}"
        return " ".join([f"{'PASSED' if self.passed else 'NOT CALIBRATED'}: {basis}.", *self.problems])

    @property
    def warnings(self) -> list[str]:
        kinds = {
            "could not be fitted, and have no ranks": list(self.failures),
            "did not converge, and are ranked all the same": self.unconverged,
            "had divergences, and are ranked all the same": self.diverged,
        }
        found = [
            f"{len(numbers):,} of {self.replications:,} replications {what}: "
            f"{', '.join(map(str, numbers[:_MOST_NUMBERS]))}{', …' * (len(numbers) > _MOST_NUMBERS)}."
            for what, numbers in kinds.items()
            if numbers
        ] + [f"Replication {number} failed with: {error}" for number, error in list(self.failures.items())[:1]]
        if self.num_left_out:
            found.append(f"{self.num_left_out:,} more were left out, as they have counts above {_LARGEST_COUNT:.0e}.")
        return found

    @property
    def worst_first(self) -> list[str]:
        def badness(name: str) -> tuple[float, float]:
            test = self.tests[name]
            return -test.p_value, test.shift**2 + 2 * (test.spread - 1) ** 2

        return sorted(self.tests, key=badness, reverse=True)

    def report(self, most: int | None = _MOST_SHOWN) -> str:
        """The verdict, and a table of the `most` worst quantities in the program's order."""
        shown = set(self.worst_first[:most])
        rows = {printable(name, 60): test for name, test in self.tests.items() if name in shown}
        width = max(map(len, rows))
        lines = [self.verdict, f"{'':{width}}   shift  spread  p-value"] + [
            f"{name:{width}}  {t.shift:6.2f}  {t.spread:6.2f}  {t.p_value:7.2g}  {t.fault or ''}".rstrip()
            for name, t in rows.items()
        ]
        more = len(self.tests) - len(shown)
        return "\n".join(lines + [f"{more:,} quantities with more even ranks are not shown."] * (more > 0))

    def as_dict(self) -> dict[str, Any]:
        """Everything but the ranks and the simulated values, as plain data."""
        counts = "replications", "num_left_out", "failures", "unconverged", "diverged"
        names = "passed", "p_value", "level", "problems", *counts
        tests = {name: asdict(test) for name, test in self.tests.items()}
        return {name: getattr(self, name) for name in names} | {"quantities": tests}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of rank histograms, saved to `path` if one is given."""
        return render(lambda: _figure(self), path)

    def __repr__(self) -> str:
        return "\n".join([self.report(), *(f"Warning: {each}" for each in self.warnings)])


def uniformity(ranks: np.ndarray, level: float) -> list[UniformityTest]:
    """Three exact tests of each row: its mean score, its squared scores and Kolmogorov's. Bonferroni joins them."""
    count = ranks.shape[1]
    scores = special.ndtri(ranks)
    shift, squares = scores.mean(1), (scores**2).sum(1)
    ordered, steps = np.sort(ranks), np.arange(count + 1) / count
    distance = np.maximum(steps[1:] - ordered, ordered - steps[:-1]).max(1)
    one_sided = [
        special.ndtr(-shift * count**0.5),
        special.ndtr(shift * count**0.5),
        special.chdtrc(count, squares),
        special.chdtr(count, squares),
        special.smirnov(count, distance),
    ]
    p_values = np.minimum(2 * 3 * len(ranks) * np.array(one_sided), 1.0)
    # A shift also inflates the squares, and either changes the shape, so the first test that fails names the fault.
    faults = [_FAULTS[int(failed.argmax())] if failed.any() else None for failed in (p_values < level).T]
    return list(
        map(UniformityTest, shift.tolist(), np.sqrt(squares / count).tolist(), p_values.min(0).tolist(), faults)
    )


def _figure(calibration: Calibration) -> Any:
    from matplotlib.figure import Figure

    chosen = sorted(calibration.worst_first, key=lambda name: name != LOG_LIKELIHOOD)[:_MOST_PANELS]
    names = [name for name in calibration.ranks if name in chosen]
    lines = [f"{calibration.name}. {calibration.verdict}", *calibration.warnings]
    choice = f"These are the least even of {len(calibration.ranks):,}. " * (len(names) < len(calibration.ranks))
    lines.append(f"Ranks of the truth among the draws. {choice}99% of exact histograms stay wholly within the band.")
    lines = [part for line in lines for part in textwrap.wrap(printable(line, 400), 125)]
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * rows + _LINE_HEIGHT * (len(lines) + 1)), layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", color="black" if calibration.passed else ALERT)
    for place, name in enumerate(names, 1):
        _histogram(calibration, name, printable(name, 24), figure.add_subplot(rows, _COLUMNS, place))
    return figure


def _histogram(calibration: Calibration, name: str, title: str, axes: Any) -> None:
    from scipy import stats  # slow to import

    ranks, fault = calibration.ranks[name], calibration.tests[name].fault
    ranks = ranks[~np.isnan(ranks)]
    bins = min(max(len(ranks) // 20, 4), 20)
    low, high = stats.binom.interval(1 - _BAND_LEVEL / bins, len(ranks), 1 / bins)
    axes.axhspan(low, high, color=_BAND, linewidth=0)
    axes.hist(ranks, bins, range=(0, 1), color=ALERT if fault else _BAR, alpha=0.75, rwidth=0.9)
    axes.set(xlim=(0, 1), xticks=(0, 0.5, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{title}: {fault}" if fault else title, loc="left", color=ALERT if fault else "black")


@dataclass(frozen=True)
class Outcome:
    """By name, the rank of each element. There are none after an `error`."""

    ranks: dict[str, np.ndarray] = field(default_factory=dict)
    converged: bool = True
    diverged: bool = False
    error: str = ""


@dataclass(frozen=True)
class Fitter:
    """The search that `fit` makes, or else plain chains with these kernel, warm-up, draws, chains and backend."""

    plain: tuple[NUTSKernel, int | None, int, int, str] | None
    max_seconds: float
    workers: Workers

    def sample(self, binding: Binding, seed: int) -> tuple[Draws, bool, bool]:
        """The draws, whether they converged and whether any diverged."""
        if self.plain is None:
            settings = Settings(NUTSKernel(), _CHAINS, None, _FIRST_DRAWS, self.max_seconds, time.monotonic())
            result = sample_until_converged(Posterior.to_sample(binding, "auto"), settings, self.workers, seed)
            # The truth may lie in any copy of a symmetric posterior.
            return in_random_copies(result), result.converged, bool(result.divergence_counts.any())
        kernel, num_warmup, num_samples, num_chains, backend = self.plain
        posterior = Posterior.to_sample(binding, backend)
        sample = sample_posterior(posterior, kernel, num_chains, num_warmup, num_samples, seed, self.workers)
        if sample.chains.interrupted:
            raise KeyboardInterrupt
        return sample.draws, sample.findings.converged, bool(sample.findings.diverged)


def calibrate(
    model: ModelLike,
    data: Any = None,
    *,
    x: Any = None,
    replications: int = 200,
    seed: int | None = None,
    level: float = 0.01,
    mcmc: MCMC | None = None,
    max_seconds: float = 60,
    num_threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Calibration:
    """Check that inference recovers values that were drawn from the model's own prior.

    `data` holds the design: predictors, sizes, gaps and censoring. Each replication is fitted as `quivers.fit` would
    fit it within `max_seconds`, or else with the settings of `mcmc`. Exact inference fails with a chance of `level`.
    """
    require_count("replications", replications, FEWEST_REPLICATIONS)
    if num_threads is not None:
        require_count("num_threads", num_threads, 1)
    require_fraction("level", level)
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    if not isinstance(mcmc, MCMC | None):
        raise InferenceError(f"`mcmc` must be an `MCMC()`, not a {type(mcmc).__name__}.")
    Workers(executor=executor)  # for its errors
    morphism = as_morphism(model)
    with computing_on(mcmc.device if mcmc else None):
        simulated = Replications.simulate(morphism, x, data, replications, seed_or_default(seed))
    plain = None if mcmc is None else (mcmc.kernel, mcmc.num_warmup, mcmc.num_samples, mcmc.num_chains, mcmc.backend)
    fitter = Fitter(plain, max_seconds, Workers(num_threads or (1 if executor else None), progress=False))
    is_hidden = None if progress is None else not progress
    each = _outcomes(simulated, fitter, executor)
    outcomes = list(tqdm(each, "Calibrating", len(simulated), leave=False, unit="fit", disable=is_hidden))
    return _gathered(simulated, outcomes, level)


def _outcomes(simulated: Replications, fitter: Fitter, executor: Executor | None) -> Iterator[Outcome]:
    if executor is None:
        yield from map(partial(_outcome, simulated, fitter), range(len(simulated)))
        return
    tasks = ((fitter, simulated[start : start + _PER_TASK]) for start in range(0, len(simulated), _PER_TASK))
    for outcomes in map_on(executor, _task, tasks):
        yield from outcomes


def _task(fitter: Fitter, simulated: Replications) -> list[Outcome]:
    return list(_outcomes(simulated, fitter, None))


def _outcome(simulated: Replications, fitter: Fitter, number: int) -> Outcome:
    seed = int(simulated.seeds[number])
    try:
        with using_threads(fitter.workers.num_threads):
            draws, converged, diverged = fitter.sample(simulated.bind(number), seed)
            found = quantities(draws, {name: x[number] for name, x in simulated.truth.items()})
    except Interrupted:
        raise KeyboardInterrupt from None  # Its draws are of data that the user has never seen.
    except QuiversError as error:
        return Outcome(error=str(error))
    rows = np.hstack(list(found.values()))
    if np.isnan(rows).any():
        return Outcome(error=f"There is a NaN in `{next(name for name, x in found.items() if np.isnan(x).any())}`.")
    ranked = ranks(rows[:-1].reshape(draws.shape[0], -1, rows.shape[1]), rows[-1], np.random.default_rng([seed, 2]))
    ends = np.cumsum([x.shape[1] for x in found.values()])
    return Outcome(dict(zip(found, np.split(ranked, ends[:-1]), strict=True)), converged, diverged)


def _gathered(simulated: Replications, outcomes: list[Outcome], level: float) -> Calibration:
    failures = {number: each.error for number, each in enumerate(outcomes) if each.error}
    fitted = [number for number in range(len(outcomes)) if number not in failures]
    if not fitted:
        raise InferenceError(f"No replication could be fitted. The first failed with:\n{failures[0]}")
    names = Draws(simulated.bind(fitted[0]), (0, 0), {}, {}, 0)
    found: dict[str, np.ndarray] = {}
    for name, first in outcomes[fitted[0]].ranks.items():
        table = np.full((len(first), len(outcomes)), np.nan)
        table[:, fitted] = np.transpose([outcomes[number].ranks[name] for number in fitted])
        found |= zip([name] if name == LOG_LIKELIHOOD else names.element_names(name), table, strict=True)
    unconverged = [number for number, each in enumerate(outcomes) if not each.converged]
    diverged = [number for number, each in enumerate(outcomes) if each.diverged]
    return Calibration(simulated, found, failures, unconverged, diverged, level)
