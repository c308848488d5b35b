"""Simulation-based calibration: fit data that were simulated from the prior, and rank the truth among the draws."""

from quivers.inference.calibration.running import calibrate
from quivers.inference.calibration.verdict import Calibration

__all__ = ["Calibration", "calibrate"]
