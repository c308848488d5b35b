"""Posterior moments, quantiles and convergence diagnostics, as a table for a terminal or a notebook.

Angles get circular statistics. Their draws lie along every axis but the last, which has a period for each column.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

import numpy as np

from quivers.results.diagnostics import diagnose, mcse_mean
from quivers.util import printable

QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}
# A display shows about this many rows.
MOST_SHOWN = 60
NOT_CONVERGED = "NOT CONVERGED: do not rely on these figures."
_ALERT_STYLE = ' style="border-left: 4px solid #c2352b; padding-left: 0.5em"'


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
            parts.append(summary_statistics(draws, own, are_chains))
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
        return _html_block(
            *(_html_paragraph(alert, alert=True) for alert in alerts),
            *map(_html_paragraph, notes),
            _html_table(["", *self._columns], rows),
            *map(_html_paragraph, _more(left_out + len(self) - len(rows))),
        )


def summary_statistics(draws: np.ndarray, periods: np.ndarray, are_chains: bool = False) -> dict[str, np.ndarray]:
    """For draws as `NamedDraws.columns` gives them. Only Markov chains get diagnostics: any others would pass."""
    pooled = draws.reshape(math.prod(draws.shape[:2]), draws.shape[2])
    statistics = {
        "mean": pooled.mean(0),
        "sd": pooled.std(0, ddof=len(pooled) > 1),
        **dict(zip(QUANTILES, np.quantile(pooled, list(QUANTILES.values()), axis=0), strict=True)),
    }
    if are_chains:
        checks = diagnose(draws)
        statistics.update(mcse=checks.mcse_mean, ess=checks.ess_bulk, ess_tail=checks.ess_tail, r_hat=checks.r_hat)
    if (is_angle := periods > 0).any():
        mean, sd, influence = circular_moments(draws[:, :, is_angle], periods[is_angle])
        statistics["mean"][is_angle], statistics["sd"][is_angle] = mean, sd
        if are_chains:
            statistics["mcse"][is_angle] = mcse_mean(influence)
    return statistics


def unwrapped(draws: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Each angle within half a period of its column's mean direction. A period of 0 leaves a column alone."""
    is_angle = periods > 0
    if not is_angle.any() or not draws.size:
        return draws
    angles, periods, draws = draws[..., is_angle], periods[is_angle], draws.copy()
    draws[..., is_angle] = nearest_turn(angles, mean_direction(angles, periods), periods)
    return draws


def nearest_turn(angles: np.ndarray, centres: np.ndarray, periods: np.ndarray | float) -> np.ndarray:
    """The same angles, moved by whole periods to lie nearest the centres."""
    return angles - periods * np.round((angles - centres) / periods)


def mean_direction(angles: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Of the numbers that stand for it, the one that lies among the draws. It passes over those that are missing."""
    pooled = angles.reshape(-1, angles.shape[-1])
    radians = pooled * (2 * math.pi / periods)
    direction = np.arctan2(np.nansum(np.sin(radians), 0), np.nansum(np.cos(radians), 0)) * periods / (2 * math.pi)
    return nearest_turn(direction, (np.fmin.reduce(pooled) + np.fmax.reduce(pooled)) / 2, periods)


def circular_moments(angles: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean direction, the circular standard deviation √(−2 log R), and each draw's influence on the mean.

    The last has the Monte Carlo error of the mean direction.
    """
    mean, unit = mean_direction(angles, periods), periods / (2 * math.pi)
    offsets = (angles - mean) / unit
    # 1 − R, in a form that keeps the digits of a narrow posterior.
    variance = np.minimum(2 * (np.sin(offsets / 2) ** 2).reshape(-1, len(periods)).mean(0), 1.0)
    with np.errstate(all="ignore"):
        return mean, unit * np.sqrt(-2 * np.log1p(-variance)), unit * np.sin(offsets) / (1 - variance)


def _more(count: int) -> list[str]:
    return [f"{count:,} more rows are not shown: print `.summary()` for all."] if count else []


def _cells(row: Mapping[str, float]) -> list[str]:
    """Locations are shown to three figures of their standard deviation."""
    spread = next((abs(x) for x in (row["sd"], row["mean"]) if x and math.isfinite(x)), 1.0)
    decimals = 2 - math.floor(math.log10(spread))
    location = f".{max(decimals, 0)}f" if -8 < decimals < 8 else ".6g"
    formats = {"ess": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
    return ["-" if math.isnan(value) else format(value, formats.get(name, location)) for name, value in row.items()]


def _html_paragraph(text: str, alert: bool = False) -> str:
    """Here and in the cells of a table, what is passed stays text."""
    return f"<p{_ALERT_STYLE * alert}>{escape(text)}</p>"


def _html_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first cell of each row is its name."""
    body = "".join(f"<tr>{_html_cells('th', row[:1])}{_html_cells('td', row[1:])}</tr>" for row in rows)
    return f"<table><thead><tr>{_html_cells('th', columns)}</tr></thead><tbody>{body}</tbody></table>"


def _html_block(*parts: str) -> str:
    """The classes keep MathJax from reading a label's dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_cells(tag: str, cells: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
