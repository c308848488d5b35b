"""The families of distributions, each written once over the IR."""

# Importing these fills `FAMILIES`.
from quivers.distributions import categorical, continuous, discrete, icar, multivariate, skewed  # noqa: F401
from quivers.distributions.distribution import Distribution
from quivers.distributions.family import FAMILIES, Condition, Family, Parameter, is_evident
from quivers.distributions.supports import Support

__all__ = ["FAMILIES", "Condition", "Distribution", "Family", "Parameter", "Support", "is_evident"]
