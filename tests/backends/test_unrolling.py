"""Short loops are unrolled, but not so many within each other that the code grows out of bounds."""

from contextlib import ExitStack

import pytest

from quivers.backends.native.llvm import IRBuilder
from quivers.backends.native.math import exp


@pytest.mark.parametrize(("depth", "unrolled"), [(1, 1), (2, 2), (3, 2), (6, 2)])
def test_only_the_innermost_of_many_short_loops_are_unrolled(depth, unrolled):
    b = IRBuilder(runs=100)
    with ExitStack() as loops:
        for _ in range(depth):
            loops.enter_context(b.loop(9))
    assert b.text().count("!llvm.loop") == unrolled


@pytest.mark.parametrize(("runs", "is_written_out"), [(1, False), (100, True)])
def test_code_that_seldom_runs_is_kept_short(runs, is_written_out):
    b = IRBuilder(runs=runs)
    with b.loop(2):
        exp(b, b.constant([0.0, 1.0]))
    assert ("!llvm.loop" in b.text()) == ("fmuladd" in b.text()) == is_written_out
