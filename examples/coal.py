"""Fit the British coal-mining disasters of 1851–1962, and say when their rate fell."""

from pathlib import Path

import quivers

here = Path(__file__).parent
summary = quivers.fit(here / "source" / "coal.qvr", here / "data" / "coal.csv", seed=0).summary()
year, before, after = (summary[name] for name in ("change_year", "rate_before", "rate_after"))

print(summary)
print(
    f"\nThe rate {'fell' if after['mean'] < before['mean'] else 'rose'} from {before['mean']:.1f} to "
    f"{after['mean']:.1f} disasters a year in about {year['mean']:.0f} "
    f"(90% interval: {year['5%']:.0f} to {year['95%']:.0f})."
)
