"""Find the fall in the Nile's annual flow at Aswan, with no model. Pass a file name to save the figure."""

import sys
from pathlib import Path

from quivers.changepoint import segment
from quivers.data import read_table

table = read_table(Path(__file__).parent / "data" / "nile.csv")
years = table["year"].values
result = segment(table["flow"])

for change, before, after in zip(result.changepoints, result.segments, result.segments[1:], strict=False):
    print(
        f"Between {years[change - 1]} and {years[change]} the flow went from {before.parameters['level']:.0f} to "
        f"{after.parameters['level']:.0f} × 10⁸ m³ a year. That year has probability {result.probability[change]:.2f}."
    )
if sys.argv[1:]:
    result.plot(sys.argv[1], years, "The Nile's annual flow at Aswan, in 10⁸ m³")
