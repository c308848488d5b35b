"""The truth's ranks among the draws, the tests of their uniformity, and the report."""

from __future__ import annotations

import math
import os
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from scipy import special

from quivers.files import render
from quivers.inference import diagnostics
from quivers.inference.calibration.replications import LARGEST_COUNT, Replications
from quivers.results.draws import Draws
from quivers.results.plot import ALERT
from quivers.util import printable

LOG_LIKELIHOOD = "log likelihood"
_EXAMINED_DRAWS = 400
# The truth is ranked among half as many draws as they are worth, but enough for a stuck chain to show.
_FEWEST_RANKED = 20
_ROUNDING = 1e-13
# Above these shares of the replications, uniform ranks are no evidence that inference works.
_MOST_FAILED, _MOST_UNCONVERGED = 0.01, 0.2
_MOST_SHOWN, _MOST_NUMBERS = 20, 5
_FAULTS = ("too low", "too high", "too narrow", "too wide", "the wrong shape")
_MOST_PANELS, _COLUMNS = 12, 4
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 11.0, 1.9, 0.2
_BAR, _BAND = "#1f5f99", "#dde7f1"
_BAND_LEVEL = 0.01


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
            found.append(f"{self.num_left_out:,} more were left out, as they have counts above {LARGEST_COUNT:.0e}.")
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
