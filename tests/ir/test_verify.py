"""The verifier finds planted faults, and names the node and the fault."""

import pytest

from quivers import ir
from quivers.ir import Array, Axis
from quivers.ir.nodes import make
from quivers.ir.ops import Cumsum, Host, Solve, Square, earlier
from quivers.ir.recurrences import Scan
from quivers.ir.verify import InvalidGraph, verify

ROW, SIDE = Axis(0, "Row", 0, 4), Axis(1, "Side", 0, 2)
X, M = ir.variable("x", [ROW]), ir.variable("m", [ROW, SIDE])
SQUARE = ir.variable("square", [SIDE, SIDE.primed()])
PAST = ir.carry("past", earlier(ROW, 1), (ROW,))


def scan_of(body, reverse=False):
    return make("scan", (body,), Scan("past", ROW, reverse), body.axes, body.free - {"past"})


FAULTS = {
    "unknown operation": (make("cube", (X,), None, X.axes), "no operation"),
    "too few arguments": (make("add", (X,), None, X.axes), "1 arguments, and takes 2"),
    "an index too few": (make("gather", (M, X), (ROW, SIDE), X.axes), "2 arguments, and takes 3"),
    "a whole constant": (make("const", (), 7, ()), "its attributes are 7"),
    "a bare tuple": (make("cumsum", (-X,), (ROW, False), X.axes), "not of the type"),
    "a field of the wrong type": (make("cumsum", (X,), Cumsum(ROW, "no"), X.axes), "not of the type"),
    "a name among axes": (make("sum", (X,), ("Row",), ()), "not of the type"),
    "a fault deep in a field": (make("host", (X,), Host(abs, None, (("Row",),), ()), ()), "not of the type"),
    "a lost axis": (make("exp", (M,), None, (ROW,)), r"axes should be \[Row, Side\]"),
    "an axis that is summed and kept": (make("sum", (M,), (ROW,), M.axes), r"axes should be \[Side\]"),
    "a narrowing expansion": (make("expand", (M,), None, (ROW,)), r"axes should be \[Row, Side\]"),
    "unsorted axes": (make("data", (), "d", (SIDE, ROW)), "not a sorted tuple"),
    "positions on two axes": (make("iota", (), None, M.axes), "one axis"),
    "a sum along a missing axis": (make("sum", (X,), (SIDE,), X.axes), "its argument's axes"),
    "an oblong matrix": (make("cholesky", (M,), Square(ROW, SIDE), M.axes), "square matrix"),
    "sides of another size": (make("solve", (SQUARE, X), Solve(*SQUARE.axes, ROW, False), X.axes), "sides fit"),
    "an operand with an axis too many": (ir.host_call(abs, None, [Array(M, (ROW,))], ()), "operands lie on"),
    "a forgotten variable": (make("tan", (X,), None, X.axes, frozenset()), r"are \[\], and should be \['x'\]"),
    "a moving carry": (ir.carry("past", X, X.axes), "data alone"),
    "a carry without a scan": (PAST, "outside any scan"),
    "a scan without a carry": (scan_of(X), "reads a carry"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_beneath_sound_nodes(name):
    node, fault = FAULTS[name]
    with pytest.raises(InvalidGraph, match=fault) as caught:
        verify([X, ir.apply("sin", node)])
    assert caught.value.node is node and repr(node) in str(caught.value)


def test_a_carry_belongs_to_one_scan_and_has_its_axes():
    sound = scan_of(PAST + X)
    verify([sound])
    for roots, culprit, fault in [
        ([sound * PAST], PAST, "outside any scan"),
        ([sound, scan_of(PAST * X)], scan_of(PAST * X), "another scan"),
        ([scan_of(PAST + M)], PAST, "axes are not those of"),
    ]:
        with pytest.raises(InvalidGraph, match=fault) as caught:
            verify(roots)
        assert caught.value.node is culprit


def test_a_graph_reads_only_the_variables_that_it_is_given():
    verify([X * M], [X, M])
    for stray in M, ir.variable("x", [SIDE]):
        with pytest.raises(InvalidGraph, match="not among") as caught:
            verify([X * stray], [X])
        assert caught.value.node is stray
