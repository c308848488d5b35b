"""A table of posterior moments, quantiles and convergence diagnostics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from quivers.inference.diagnostics import diagnose, mcse_mean
from quivers.results import circular, markup
from quivers.util import printable

QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}
# A display shows about this many rows.
MOST_SHOWN = 60
NOT_CONVERGED = "NOT CONVERGED: do not rely on these figures."


class Summary(Mapping[str, dict[str, float]]):
    """One row for each element, such as `summary["b[age]"]["mean"]`. `ess` is the bulk effective sample size."""

    def __init__(
        self,
        names: Sequence[str],
        blocks: Iterable[np.ndarray],
        warnings: Sequence[str] = (),
        converged: bool | None = None,
        are_chains: bool = True,
        periods: np.ndarray | None = None,
    ) -> None:
        """Each block holds the draws of the next elements, of shape (chains, draws, elements).

        `periods` has a whole turn for each element that is an angle, and 0 for the others.
        """
        self.warnings, self.converged = list(warnings), converged
        parts, periods = [], np.zeros(len(names)) if periods is None else periods
        for draws in blocks:
            own, periods = np.split(periods, [draws.shape[2]])
            parts.append(figures_of(draws, own, are_chains))
        columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        rows = np.stack(list(columns.values()), 1).tolist()
        self._rows = {name: dict(zip(columns, row, strict=True)) for name, row in zip(names, rows, strict=True)}
        self._columns = list(columns)

    def __getitem__(self, name: str) -> dict[str, float]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def table(self) -> str:
        cells = [["", *self._columns], *([printable(name), *_cells(row)] for name, row in self._rows.items())]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in cells)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def as_text(self, notes: Sequence[str] = (), left_out: int = 0) -> str:
        """The table, with the verdict and `notes` above it and the warnings below."""
        above = [*[NOT_CONVERGED] * (self.converged is False), *notes]
        below = [*_more(left_out), *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n".join([*map(printable, above), self.table(), *map(printable, below)])

    def as_html(self, notes: Sequence[str] = (), left_out: int = 0) -> str:
        alerts = [*[NOT_CONVERGED] * (self.converged is False), *self.warnings]
        rows = [[printable(name), *_cells(self[name])] for name in itertools.islice(self, MOST_SHOWN)]
        return markup.block(
            *(markup.paragraph(alert, alert=True) for alert in alerts),
            *map(markup.paragraph, notes),
            markup.table(["", *self._columns], rows),
            *map(markup.paragraph, _more(left_out + len(self) - len(rows))),
        )


def _more(count: int) -> list[str]:
    return [f"{count:,} more rows are not shown: print `.summary()` for all."] if count else []


def figures_of(draws: np.ndarray, periods: np.ndarray, are_chains: bool = False) -> dict[str, np.ndarray]:
    """For draws as `NamedDraws.columns` gives them. Only Markov chains get diagnostics: any others would pass."""
    pooled = draws.reshape(math.prod(draws.shape[:2]), draws.shape[2])
    figures = {
        "mean": pooled.mean(0),
        "sd": pooled.std(0, ddof=len(pooled) > 1),
        **dict(zip(QUANTILES, np.quantile(pooled, list(QUANTILES.values()), axis=0), strict=True)),
    }
    if are_chains:
        checks = diagnose(draws)
        figures.update(mcse=checks.mcse_mean, ess=checks.ess_bulk, ess_tail=checks.ess_tail, r_hat=checks.r_hat)
    if (is_angle := periods > 0).any():
        mean, sd, influence = circular.moments(draws[:, :, is_angle], periods[is_angle])
        figures["mean"][is_angle], figures["sd"][is_angle] = mean, sd
        if are_chains:
            figures["mcse"][is_angle] = mcse_mean(influence)
    return figures


def _cells(row: Mapping[str, float]) -> list[str]:
    """Locations are shown to three figures of their standard deviation."""
    spread = next((abs(x) for x in (row["sd"], row["mean"]) if x and math.isfinite(x)), 1.0)
    decimals = 2 - math.floor(math.log10(spread))
    location = f".{max(decimals, 0)}f" if -8 < decimals < 8 else ".6g"
    formats = {"ess": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
    return ["-" if math.isnan(value) else format(value, formats.get(name, location)) for name, value in row.items()]
