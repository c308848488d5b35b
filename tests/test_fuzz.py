"""A short run of the fuzzer, and the smallest form of each fault that long runs have found."""

from collections import Counter

import numpy as np
import pytest
import torch

from fuzz.trial import AGREED, REFUSED_PROGRAM, case, outcome
from support.programs import source

X = np.linspace(-9, 9, 40)
ROWS = {"x": X, "y": np.sin(X), "Y": np.outer(X, [1, np.nan]), "gone": X * np.nan, "g": 0 * X, "s": [1, 0]}
OBJECTS = "object N : FinSet; object K : FinSet 2; object J : FinSet 9; data s : K; sample a : K <- Normal(0, 1)\n"
SWITCH = "marginalize z : J <- Categorical(uniform);  observe y : N <- Normal(where({}, a[0], 0), 1)"
FINDINGS = {
    "a control character": ("let b = 1 \x1b[2J", REFUSED_PROGRAM),
    "half a character": ("let b = 1 \ud800", REFUSED_PROGRAM),
    "a control character in a comment": ("let b = nothing(1) # \x1b[2J", REFUSED_PROGRAM),
    "prev along an event": ("observe Y : N * K <- MultivariateNormal(prev(a), K == K')", REFUSED_PROGRAM),
    "prev along an ordered axis": ("observe y : N <- Normal(prev(x), 1) [ordered]", REFUSED_PROGRAM),
    "an undefined scale in a missing column": ("observe Y : N * K <- Normal(a, s)", AGREED),
    "an undefined mean for a group without rows": ("observe y : N <- Normal(log(a + 9 * s - 5)[g], 1)", AGREED),
    "an undefined mean for missing data": ("observe gone : N <- Normal(log(a[0] - 5), 1)", AGREED),
    "an undefined factor in a branch not taken": ("score t : N = where(x > 99, log(a[0] - 5) * x, 0)", AGREED),
    "an index from the past of its recurrence": ("let u : N = 0 then s[prev(u)]; score t : N = a[u] * x", AGREED),
    "logits so large that any rounding shows": (
        "marginalize z : K <- Categorical(logits=1e18 * a[0] ** 2 * (K < 2) * x) [over=N]"
        ";  observe y : N <- Normal(a[z], 1)",
        AGREED,
    ),
    "eigenvectors whose eigenvalues coincide": (
        "let e = eigh(exp(-exp(a[0]) * (J % 2 - J' % 2) ** 2) + 1e-6 * (J == J'))",
        AGREED,
    ),
    **{
        f"NaN in the threshold {test}": (SWITCH.format(test), AGREED)
        for test in ("log(x) > z", "log(x) <= z", "x >= log(z - 3)", "x < log(z - 3)")
    },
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


def test_eigenvectors_of_distinct_eigenvalues_are_compared(monkeypatch):
    text, exact = source(OBJECTS + "let e = eigh(exp(-exp(a[0]) * abs(J - J')))"), torch.linalg.eigh
    assert outcome(text, ROWS) == AGREED
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: (exact(matrix)[0], exact(matrix)[1].flip(-1)))
    with pytest.raises(AssertionError, match="but by torch"):
        outcome(text, ROWS)
