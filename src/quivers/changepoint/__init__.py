"""Change-point detection, online and offline, with a `.qvr` program for one segment or with no model at all."""

from quivers.changepoint.effects import Change, Effect, Level
from quivers.changepoint.forecast import Forecast
from quivers.changepoint.hazards import ConstantHazard, FunctionHazard, Hazard, LengthHazard
from quivers.changepoint.monitor import Monitor
from quivers.changepoint.offline import Segmentation, learn, log_evidence, segment
from quivers.changepoint.online import Alarm, OnlineDetector, Run, Step
from quivers.changepoint.reports import Report, detect
from quivers.changepoint.segments import Segment
from quivers.changepoint.simulation import Simulation, simulate

__all__ = [
    "Alarm",
    "Change",
    "ConstantHazard",
    "Effect",
    "Forecast",
    "FunctionHazard",
    "Hazard",
    "LengthHazard",
    "Level",
    "Monitor",
    "OnlineDetector",
    "Report",
    "Run",
    "Segment",
    "Segmentation",
    "Simulation",
    "Step",
    "detect",
    "learn",
    "log_evidence",
    "segment",
    "simulate",
]
