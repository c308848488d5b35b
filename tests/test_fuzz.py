"""A short run of the fuzzer, and the smallest form of each fault that long runs have found."""

from collections import Counter

import numpy as np
import pytest
from fuzz.trial import AGREED, REFUSED_PROGRAM, case, outcome
from programs import source

ROWS = {"y": np.linspace(-1, 1, 5), "x": np.arange(5.0), "Y": np.ones((5, 2))}
OBJECTS = "object N : FinSet; object K : FinSet 2; sample a : K <- Normal(0, 1)\n"
FINDINGS = {
    "a control character": ("let b = 1 \x1b[2J", REFUSED_PROGRAM),
    "half a character": ("let b = 1 \ud800", REFUSED_PROGRAM),
    "a control character in a comment": ("let b = nothing(1) # \x1b[2J", REFUSED_PROGRAM),
    "prev along an event": ("observe Y : N * K <- MultivariateNormal(prev(a), K == K')", REFUSED_PROGRAM),
    "prev along an ordered axis": ("observe y : N <- Normal(prev(x), 1) [ordered]", REFUSED_PROGRAM),
}


def test_a_short_run():
    counts = Counter()
    for seed in range(45):
        try:
            counts[outcome(*case(seed))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}:\n{case(seed)[0]}")
            raise
    assert counts[AGREED] >= counts.total() / 3


@pytest.mark.parametrize("name", FINDINGS)
def test_findings(name):
    text, expected = FINDINGS[name]
    assert outcome(source(OBJECTS + text), ROWS) == expected
