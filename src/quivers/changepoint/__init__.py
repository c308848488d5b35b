"""Change-point detection, online and offline, with a `.qvr` program for one segment or with no model at all."""

from quivers.changepoint.forecast import Forecast
from quivers.changepoint.hazards import ConstantHazard, FunctionHazard, Hazard, LengthHazard
from quivers.changepoint.learning import learn, log_evidence
from quivers.changepoint.offline import Segment, Segmentation, segment
from quivers.changepoint.online import Alarm, OnlineDetector, Run, Step
from quivers.changepoint.simulation import Simulation, simulate

__all__ = [
    "Alarm",
    "ConstantHazard",
    "Forecast",
    "FunctionHazard",
    "Hazard",
    "LengthHazard",
    "OnlineDetector",
    "Run",
    "Segment",
    "Segmentation",
    "Simulation",
    "Step",
    "learn",
    "log_evidence",
    "segment",
    "simulate",
]
