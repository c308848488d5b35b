"""Textbook models have the densities written by hand, and simulate within their supports."""

import re

import pytest

from support.programs import assert_density, model
from support.textbook import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_density(name):
    assert_density(*MODELS[name])


@pytest.mark.parametrize(
    "name", [name for name, (text, *_) in MODELS.items() if not re.search(r"score|(mean|sum)\(y", text)]
)
def test_simulation_stays_in_the_support(name):
    text, data, _ = MODELS[name]
    morphism = model(text)
    drawn = morphism.simulate(None, (), data)
    names = [site.name for site in morphism.outline.of_kind("latent", "observed")]
    assert morphism.log_joint(None, data | {name: drawn[name] for name in names}).isfinite()
