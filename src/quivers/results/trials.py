"""A binomial's trials stay as fitted when a column is changed, so that only its probability of success follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.distributions.discrete import BetaBinomial, Binomial
from quivers.model.dependence import roots_of
from quivers.model.model import Site
from quivers.model.passes import MARGINAL
from quivers.morphism import Binding


def known_trials(site: Site) -> ir.Node | None:
    """Those that the data give."""
    family = site.distribution.family
    return family.total_count if isinstance(family, Binomial | BetaBinomial) and not family.total_count.free else None


def with_fitted_trials(binding: Binding, training: Binding, outcome: str, rows: Mapping[str, np.ndarray]) -> Binding:
    """For changed training data, which it checks. By object, `rows` are the positions of those that are left.

    A count that something other than the `outcome` reads is a step on the way, so its trials do follow the changes.
    """
    model, fitted = binding.model, {site.name: site for site in training.model.of_kind("observed")}
    read = frozenset().union(*(node.free for node in roots_of(model))) - {outcome}
    sites, constants, waived = {}, {}, []
    for site in model.of_kind("observed"):
        trials = known_trials(fitted[site.name])
        if trials is None or trials.op == "const" or site.name in read:
            continue
        axes, key, family = site.value.axes, f"trials#{site.name}", site.distribution.family
        values = training.evaluator.array(ir.Array(trials, fitted[site.name].value.axes))
        for dim, axis in enumerate(axes, 1):
            if axis.name in rows:
                values = values.index_select(dim, torch.as_tensor(rows[axis.name], device=values.device))
        constants[key] = to_sorted(values, axes)
        # As a predictor alone, the column need be neither a count nor within reach of the bounds.
        checked = family.arguments["total_count"], *site.distribution.bounds
        waived += [(r.span, r.text) for r in model.requirements if r.span == site.span and r.value in checked]
        family = type(family)({**family.arguments, "total_count": ir.data(key, axes)})
        sites[site.name] = replace(site, distribution=replace(site.distribution, family=family))
    requirements = binding.target(MARGINAL).data_requirements
    binding.check([each for each in requirements if (each.span, each.text) not in waived], None)
    others = [each for each in model.requirements if (each.span, each.text) not in waived]
    model = replace(model, sites=[sites.get(site.name, site) for site in model.sites], requirements=others)
    return binding.with_constants(constants).with_model(model) if sites else binding
