"""Adams and MacKay's demonstration: draw a series from the model, then detect its changes one value at a time.

Pass a file name to save the figure.
"""

import sys
from pathlib import Path

from quivers.changepoint import ConstantHazard, OnlineDetector, segment, simulate
from quivers.dsl import load

model = load(Path(__file__).parent / "source" / "segments" / "gaussian.qvr").morphism
hazard = ConstantHazard(200)
series = simulate(model, 1000, hazard, seed=0)
print("True changes:", series.changepoints)

detector = OnlineDetector(model, hazard)
for value in series.values.tolist():
    if alarm := detector.update(value).alarm:
        print(f"At {alarm.detected_at}: a change at {alarm.changepoint}, with probability {alarm.probability:.3f}")

result = segment(series.values, model, hazard)
print("With hindsight:", result.changepoints)
if sys.argv[1:]:
    result.plot(sys.argv[1], title="Changes in mean and variance")
