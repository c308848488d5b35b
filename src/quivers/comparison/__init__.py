"""Comparing and criticising fitted models: cross-validation, the evidence, predictive checks and sensitivity."""
