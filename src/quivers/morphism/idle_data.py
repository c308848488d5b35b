"""Refuse a fit that would pass over its data, and give back the prior as if it had learnt from them."""

from __future__ import annotations

from typing import Any

from quivers.data.keys import keys_of
from quivers.errors import DataError
from quivers.model.sites import Model
from quivers.morphism.binding import Binding


def refuse_sampled_data(outline: Model, data: Any) -> None:
    """`sample` in place of the only `observe`."""
    if not outline.of_kind("observed") and not outline.scores:
        for site in (site for site in outline.latents if site.name in keys_of(data)):
            message = f"The data hold `{site.name}`, but the program samples it and observes nothing."
            raise DataError(message, site.span, "Write `observe` to condition on it, or leave it out of the data.")


def refuse_only_first_rows(binding: Binding) -> None:
    """A lag as long as the series, or `prev` along a short axis that was not meant."""
    for site in binding.model.of_kind("observed"):
        if site.first_rows is not None and binding.evaluator.run([site.first_rows], {})[0].all():
            message = f"`prev` reaches before the start of `{site.step_axis}` in every row, so none is scored."
            raise DataError(
                message, site.span, "Use a shorter lag. If that is the wrong axis, name the right one: `[along=Step]`."
            )
