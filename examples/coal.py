"""Fit the British coal-mining disasters of 1851–1962, and say when their rate fell."""

from pathlib import Path

from quivers.data import read_table
from quivers.dsl import load
from quivers.inference import MCMC

here = Path(__file__).parent
model = load(here / "source" / "coal.qvr").morphism
summary = MCMC(num_samples=2500, seed=0).run(model, None, read_table(here / "data" / "coal.csv")).summary()
year, before, after = (summary[name] for name in ("change_year", "rate_before", "rate_after"))

print(summary)
print(
    f"\nThe rate {'fell' if after['mean'] < before['mean'] else 'rose'} from {before['mean']:.1f} to "
    f"{after['mean']:.1f} disasters a year in about {year['mean']:.0f} "
    f"(90% interval: {year['5%']:.0f} to {year['95%']:.0f})."
)
