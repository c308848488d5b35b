"""A result in the container that ArviZ works on."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from quivers.errors import QuiversError
from quivers.results.groups import MOST_LOG_LIKELIHOODS, Layout, attributes, coordinates_of, count_log_likelihoods

if TYPE_CHECKING:
    from quivers.results.result import Result

_IMPORT_ATTEMPTS = 20


def import_arviz() -> Any:
    """ArviZ 0.23 notes the date in a file when it is first imported each day, through a draft with a fixed name.

    Of processes that do so at once, all but one can fail. They find the date there when they try again.
    """
    for attempt in range(_IMPORT_ATTEMPTS):
        try:
            return import_module("arviz")
        except ImportError:
            raise QuiversError("`to_arviz` needs ArviZ.", hint="Install it: pip install arviz") from None
        except OSError as error:
            failure = error
            time.sleep(0.01 * attempt)
    raise QuiversError(f"ArviZ cannot be imported: {failure}") from failure


def to_arviz(result: Result, include: Sequence[str] | str, log_likelihood: bool | None, predictive: bool) -> Any:
    arviz = import_arviz()
    import xarray

    groups, attrs = Layout(result).groups(include, log_likelihood, predictive), attributes(result)
    if log_likelihood is None and (count := count_log_likelihoods(result)) > MOST_LOG_LIKELIHOODS:
        warnings.warn(
            f"The {count:,} log likelihoods, which LOO needs, are left out as they take {8e-9 * count:.2g} GB. "
            "Pass `log_likelihood=True` to have them, or `False` to silence this.",
            stacklevel=3,
        )
    datasets = {
        name: xarray.Dataset(
            {key: (list(variable.coordinates), variable.values) for key, variable in group.items()},
            coordinates_of(group),
            attrs,
        )
        for name, group in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(attrs=attrs, **datasets)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **datasets})
