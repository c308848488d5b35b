"""A segment program's expressions, rewritten to read one row of the series at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from quivers import ir
from quivers.changepoint.recursion import POSITION
from quivers.errors import CheckError, Span
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import equal, every, maximum, where
from quivers.ir.ops import indices_of
from quivers.ir.rows import take_rows
from quivers.model.model import Model, Site

# The position within the segment, which is what the time axis's own name means.
AGE = ir.variable("run age")


def time_axis(model: Model) -> Axis:
    """The axis that the series runs along: one that every `observe` has and no latent does."""
    observed = model.of_kind("observed")
    if not observed:
        hint = "Add a statement such as `observe y : Step <- Normal(level, 1.0)`."
        raise CheckError("A segment program must `observe` the series.", hint=hint)
    shared = list(observed[0].distribution.batch_axes)
    for site in observed:
        shared = [axis for axis in shared if axis in site.distribution.batch_axes]
        if not shared:
            hint = "Every `observe` needs the same one, as in `observe y : Step <- ...`."
            raise CheckError(f"`{site.name}` lies on no axis that could be time.", site.span, hint)
    owners = [(site.value, site.span) for site in model.latents] + [(each.value, each.span) for each in model.params]
    for value, span in owners:
        shared, first = list(ir.without(shared, value.axes)), shared[0]
        if not shared:
            hint = "Latents and params stay constant within a segment."
            raise CheckError(f"`{value.node.attr}` varies along the time axis `{first}`.", span, hint)
    stepped = [steps.axis for steps, _ in model.lags.values() if steps.axis in shared]
    return (stepped or shared)[0]


class Rows:
    """Turns data into variables of the current row or an earlier one, and params into constants."""

    def __init__(self, model: Model, time: Axis, columns: Mapping[str, Axes], constants: Mapping[str, Node]) -> None:
        self.model, self.time, self.columns, self.constants = model, time, columns, constants
        self._params = {param.value.node for param in model.params}
        self._raw: dict[Node, tuple[str, int]] = {}

    @property
    def lags(self) -> list[int]:
        return sorted({0, *(lag for _, lag in self._raw.values())})

    def layout(self) -> list[Array]:
        """The position, then every column at each lag that is read."""
        columns = [self._variable(key, lag) for lag in self.lags for key in self.columns]
        return [Array(POSITION, ()), *columns]

    def _variable(self, key: str, lag: int) -> Array:
        axes = self.columns[key]
        node = ir.variable(f"{key} at lag {lag}", axes)
        self._raw[node] = key, lag
        return Array(node, axes)

    def convert(self, node: Node, span: Span, lag: int = 0) -> Node:
        """Missing values read as 1, which keeps gradients finite. `present` says where the result counts."""

        def earlier(read: Node) -> Node:
            indices = indices_of(read)
            source = self.convert(read.args[0], span, lag + self.model.lags[indices.pop(self.time)][1])
            return ir.gather(source, {axis: self.convert(at, span, lag) for axis, at in indices.items()})

        def rule(part: Node, args: Sequence[Node]) -> Node | None:
            if part.op == "data":
                return self.constants[part.attr] if part.attr in self.constants else self._read(part.attr, lag)
            if part in self._params:
                return ir.data(part.attr, part.axes)
            if part is ir.iota(self.time):
                return maximum(AGE - lag, 0.0) if lag else AGE
            if part.op == "host":
                raise CheckError("A segment program cannot call a Python function or use `[by=...]`.", span)
            if part.op == "carry":
                raise graph.CrossesAxis
            return None

        try:
            return take_rows([node], self.time, None, enter=self._is_of_its_row, outside=earlier, rule=rule)[node]
        except graph.CrossesAxis:
            hint = "A row may read its own data and the `prev` of data. Compute anything else as a column first."
            raise CheckError(f"This reads across the rows of `{self.time}`.", span, hint) from None

    def _read(self, key: str, lag: int) -> Node:
        raw = self._variable(key, lag).node
        return where(equal(raw, raw), raw, 1.0)

    def _is_of_its_row(self, node: Node) -> bool:
        return node.op != "gather" or indices_of(node).get(self.time) not in self.model.lags

    def present(self, site: Site, nodes: Sequence[Node]) -> Node:
        """Where the site is scored: past the rows it conditions on, with nothing that the nodes read missing."""
        present = ir.const(1.0) if site.first_rows is None else site.first_rows.args[1] <= POSITION
        for raw in graph.walk(nodes):
            if raw in self._raw:
                present = present * every(equal(raw, raw), ir.without(raw.axes, site.distribution.batch_axes))
        return present
