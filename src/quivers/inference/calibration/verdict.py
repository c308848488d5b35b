"""Whether the ranks are uniform, allowing for the number of tests, and what went wrong in the replications."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy import special

from quivers.inference.calibration.replications import Replications
from quivers.util import printable

FEWEST_REPLICATIONS = 10
# Above these shares of the replications, uniform ranks are no evidence that inference works.
_MOST_FAILED, _MOST_UNCONVERGED = 0.01, 0.2
_MOST_SHOWN, _MOST_NUMBERS = 20, 5
_FAULTS = ("too low", "too high", "too narrow", "too wide", "the wrong shape")


@dataclass(frozen=True)
class Test:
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
        self.truth, self.data = simulated.truth, simulated.data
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
        return [
            f"{len(numbers):,} of {self.replications:,} replications {what}: "
            f"{', '.join(map(str, numbers[:_MOST_NUMBERS]))}{', …' * (len(numbers) > _MOST_NUMBERS)}."
            for what, numbers in kinds.items()
            if numbers
        ] + [f"Replication {number} failed with: {error}" for number, error in list(self.failures.items())[:1]]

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
        names = "passed", "p_value", "level", "replications", "problems", "failures", "unconverged", "diverged"
        tests = {name: asdict(test) for name, test in self.tests.items()}
        return {name: getattr(self, name) for name in names} | {"quantities": tests}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of rank histograms, saved to `path` if one is given."""
        from quivers.inference.calibration.figure import plot

        return plot(self, path)

    def __repr__(self) -> str:
        return "\n".join([self.report(), *(f"Warning: {each}" for each in self.warnings)])


def uniformity(ranks: np.ndarray, level: float) -> list[Test]:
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
    return list(map(Test, shift.tolist(), np.sqrt(squares / count).tolist(), p_values.min(0).tolist(), faults))
