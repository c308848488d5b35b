"""Latent Gaussian structure: finding it in a target, and the coordinates in which it is gone."""
