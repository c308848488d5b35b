"""Quivers: a small probabilistic programming language."""
