"""Short loops are unrolled, but not so many within each other that the code grows out of bounds."""

from contextlib import ExitStack

import pytest

from quivers.backends.native.llvm import IRBuilder


@pytest.mark.parametrize(("depth", "unrolled"), [(1, 1), (2, 2), (3, 2), (6, 2)])
def test_only_the_innermost_of_many_short_loops_are_unrolled(depth, unrolled):
    b = IRBuilder()
    with ExitStack() as loops:
        for _ in range(depth):
            loops.enter_context(b.loop(9))
    assert b.text().count("!llvm.loop") == unrolled
