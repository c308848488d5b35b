"""Simulation-based calibration: fit data that were simulated from the prior, and rank the truth among the draws."""
