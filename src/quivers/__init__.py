"""Quivers: a small probabilistic programming language. Each name is imported at first use, as torch is slow to load."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quivers import gallery
    from quivers.comparison.checks import predictive_check
    from quivers.comparison.cross_validation import kfold, loo, rolling_forecast
    from quivers.comparison.marginal_likelihood import evidence
    from quivers.comparison.ranking import compare
    from quivers.comparison.sensitivity import prior_sensitivity
    from quivers.dsl import load, loads
    from quivers.formula import draft
    from quivers.inference.calibration.run import calibrate
    from quivers.inference.extension import load_result
    from quivers.inference.fit import fit

__all__ = [
    "calibrate",
    "compare",
    "draft",
    "evidence",
    "fit",
    "gallery",
    "kfold",
    "load",
    "load_result",
    "loads",
    "loo",
    "predictive_check",
    "prior_sensitivity",
    "rolling_forecast",
]

_HOMES = {
    "compare": "comparison.ranking",
    "evidence": "comparison.marginal_likelihood",
    "kfold": "comparison.cross_validation",
    "loo": "comparison.cross_validation",
    "predictive_check": "comparison.checks",
    "prior_sensitivity": "comparison.sensitivity",
    "rolling_forecast": "comparison.cross_validation",
    "calibrate": "inference.calibration.run",
    "draft": "formula",
    "fit": "inference.fit",
    "load": "dsl",
    "loads": "dsl",
    "load_result": "inference.extension",
}


def __getattr__(name: str) -> Any:
    if name in ("errors", "gallery"):
        return import_module(f"quivers.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'quivers' has no attribute {name!r}")
    from quivers.util import uninterrupted

    with uninterrupted():
        return getattr(import_module(f"quivers.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext quivers` gives a notebook the `%%qvr` cell."""
    from quivers.editor.notebook import Cells

    shell.register_magics(Cells)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
