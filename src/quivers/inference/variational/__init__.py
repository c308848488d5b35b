"""Variational inference: guides, their objectives, minibatches, and a fit that runs to convergence."""
