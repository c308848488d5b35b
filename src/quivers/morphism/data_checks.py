"""Refuse a fit that would pass over its data, or that could read them in two ways."""

from __future__ import annotations

from typing import Any

import numpy as np

from quivers.data import Dataset
from quivers.data.containers import keys_of
from quivers.data.design import check_contrasts
from quivers.data.values import check_texts
from quivers.errors import DataError
from quivers.model.model import Model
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


def refuse_unclear_labels(binding: Binding) -> None:
    """For the whole data of a fit. A batch may well lack a label, or the lowest and highest ratings."""
    dataset = binding.dataset
    check_texts(list(binding.morphism.survey.needs.values()), dataset, is_whole=True)
    check_contrasts(binding.morphism.survey.objects.values(), dataset)
    refuse_degrees(binding)
    refuse_unclear_origin(binding)


def refuse_unclear_origin(binding: Binding) -> None:
    """Only a 0 or a K shows where K numbered categories start."""
    dataset = binding.dataset
    for site in binding.model.of_kind("observed"):
        key, distribution, family = site.name, site.distribution, site.distribution.family
        if not family.categories or dataset.labels_of(key) or distribution.bounds:
            continue
        values = dataset.values[key][~np.isnan(dataset.values[key])]
        count = distribution.event[0].size + family.extra_categories
        # A few picks among many unordered categories, as of words, are positions.
        least = 1 if family.extra_categories else count - 1
        if count > 2 and len(values) >= least and values.min() > 0:
            low, high = (f"pd.Categorical({key}, range({start}, {start + count}))" for start in (0, 1))
            message = f"`{key}` holds neither 0 nor {count}, so its {count} categories could start at 0 or at 1."
            raise DataError(message, site.span, f"Pass `{low}` or `{high}`. Writing `[low=0]` also says 0.")


def refuse_degrees(binding: Binding) -> None:
    """A circular family reads any number as radians, so degrees would wrap round into noise."""
    for site in binding.model.of_kind("observed"):
        if site.distribution.family.periodic:
            key, values = site.name, np.abs(binding.dataset.values[site.name])
            largest = values[np.isfinite(values)].max(initial=0)
            if 4 * np.pi < largest <= 360:
                family = site.distribution.family.name
                message = (
                    f"`{key}` reaches {largest:g} in size, so it looks like degrees, but `{family}` takes radians."
                )
                hint = f"Pass `np.radians({key})`. If these are radians already, pass `{key} % (2 * np.pi)`."
                raise DataError(message, site.span, hint)


def refuse_unclear_indices(binding: Binding) -> None:
    """For the user's own data. A saved result, and its predictions, keep the reading that they were fitted with."""
    if computed := binding.model.computed_indices:
        for name in sorted(_ambiguously_labelled(binding.dataset) & computed.keys()):
            message = f"`{name}` is labelled by numbers other than its positions, so this index could be either."
            hint = "Index by a bare column of labels. Or count from 0, and leave the labels or their column out."
            raise DataError(message, computed[name], hint)


def _ambiguously_labelled(dataset: Dataset) -> frozenset[str]:
    """A column that is named after an object, as `day` is after `Day`, labels it too."""
    found = {name: dataset.coordinates.get(name, ()) for name in dataset.indexes.values()}
    for name, column in dataset.identified_by.items():
        if column.casefold() in ("", name.casefold()):
            found[name] = dataset.identities[name]
    return frozenset(
        name
        for name, labels in found.items()
        if any(isinstance(label, int) and label != at and 0 <= label < len(labels) for at, label in enumerate(labels))
    )
