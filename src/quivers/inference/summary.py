"""A table of posterior moments, quantiles and convergence diagnostics."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quivers.inference.diagnostics import diagnose

_QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}


class Summary(Mapping[str, dict[str, float]]):
    """One row for each element, such as `summary["b[age]"]["mean"]`. `ess` is the bulk effective sample size."""

    def __init__(self, names: Sequence[str], draws: np.ndarray, warnings: Sequence[str] = ()) -> None:
        """`draws` has shape (chains, draws, elements)."""
        self.warnings = list(warnings)
        pooled, checks = draws.reshape(math.prod(draws.shape[:2]), len(names)), diagnose(draws)
        columns = {
            "mean": pooled.mean(0),
            "sd": pooled.std(0, ddof=len(pooled) > 1),
            **dict(zip(_QUANTILES, np.quantile(pooled, list(_QUANTILES.values()), axis=0), strict=True)),
            "mcse": checks.mcse_mean,
            "ess": checks.ess_bulk,
            "ess_tail": checks.ess_tail,
            "r_hat": checks.r_hat,
        }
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
        cells = [["", *self._columns], *([_printable(name), *_cells(row)] for name, row in self._rows.items())]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in cells)

    def __repr__(self) -> str:
        return "\n".join([self.table(), *(f"Warning: {warning}" for warning in self.warnings)])


def _printable(name: str) -> str:
    """Labels come from the data, and must not reach a terminal as control codes."""
    return name if name.isprintable() else repr(name)[1:-1]


def _cells(row: Mapping[str, float]) -> list[str]:
    """Locations are shown to three figures of their standard deviation."""
    spread = next((abs(x) for x in (row["sd"], row["mean"]) if x and math.isfinite(x)), 1.0)
    decimals = 2 - math.floor(math.log10(spread))
    location = f".{max(decimals, 0)}f" if -8 < decimals < 8 else ".6g"
    formats = {"ess": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
    return ["-" if math.isnan(value) else format(value, formats.get(name, location)) for name, value in row.items()]
