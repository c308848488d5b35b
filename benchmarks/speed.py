"""Measure Quivers beside its peers, in one run, and print Markdown tables. Without peers it runs on the gallery."""

from __future__ import annotations

import argparse
from pathlib import Path

import features
import files
import prediction
import results
import sampling
import scaling
import variational
from common import use_one_core

SECTIONS = {
    "threads": scaling.threads,
    "sampling": sampling.reference_cases,
    "untuned": sampling.untuned_models,
    "svi": variational.steps,
    "large": scaling.large_models,
    "features": features.each_feature,
    "prediction": prediction.predictions,
    "results": results.conversion,
    "files": files.reading,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument(
        "--cases", type=Path, help="a folder of NAME.qvr beside NAME.json, whose `data` key holds its data"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="sample only these cases")
    parser.add_argument(
        "--peers", metavar="COMMAND", help="`COMMAND PEER NAME` prints a peer's figures for a case as JSON"
    )
    parser.add_argument(
        "--peer-python", metavar="PYTHON", help="a Python with pyro-ppl, numpyro, pymc, nutpie and arviz"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    if options.peers and not options.cases:
        parser.error("--peers needs --cases")
    for name, section in SECTIONS.items():
        if name != "threads":
            use_one_core()
        if name in (options.sections or SECTIONS):
            section(options)


if __name__ == "__main__":
    main()
