"""The pass that estimates a log density without bias from some rows of one axis, or says why there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from quivers import ir
from quivers.backends.torch_rules import call_host
from quivers.errors import InferenceError, Span
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.forms import is_affine_in
from quivers.ir.nodes import crossed_axes
from quivers.ir.ops import HOST, Host
from quivers.ir.rows import take_rows
from quivers.ir.sums import total_of_data
from quivers.model.target import Target


@dataclass(frozen=True)
class Subsample:
    """The pass. What depends on data alone, like `mean(h)`, is computed on all the rows, and only then cut.

    With `by_row`, the log density keeps the batch's axis, and holds the estimate that each row would give by itself.
    """

    axis: Axis
    size: int
    by_row: bool

    @property
    def batch(self) -> Axis:
        return replace(self.axis, size=self.size)

    def cut(self, axes: Axes) -> Axes:
        return tuple(self.batch if axis == self.axis else axis for axis in axes)

    def __call__(self, target: Target) -> Target:
        axis, rewriter = self.axis, _Rewriter(self)
        for site in target.model.sites:
            if any(each.name == axis.name for each in ir.without(site.value.axes, site.distribution.batch_axes)):
                raise rewriter.refusal(f"`{site.name}` is drawn as one value along it", site.span)
        terms = [replace(term, array=Array(rewriter.rewritten(term.total, term.span), ())) for term in target.terms]
        conditions = []
        for each in target.conditions:
            holds = rewriter.rewritten(each.holds, each.span)
            if each.holds in rewriter.estimates:
                raise rewriter.refusal("this statement bounds a sum over them", each.span)
            conditions.append(replace(each, holds=holds, value=holds))
        if not rewriter.estimates:
            raise InferenceError(f"No statement that is being fitted lies on `{axis}`, so it has no minibatches.")
        return replace(
            target,
            coordinates=tuple(map(self._variable, target.coordinates)),
            params=tuple(map(self._variable, target.params)),
            terms=tuple(terms),
            conditions=tuple(conditions),
            values=(),  # A batch holds only some of each.
            given=rewriter.given,
            unsummed=(self.batch,) * self.by_row,
        )

    def _variable(self, array: Array) -> Array:
        return Array(ir.variable(array.node.attr, self.cut(array.node.axes)), self.cut(array.axes))


class _Rewriter:
    def __init__(self, step: Subsample) -> None:
        self.axis, self.batch, self.cut, self._by_row = step.axis, step.batch, step.cut, step.by_row
        self.given: dict[str, Node] = {}
        self._done: dict[Node, Node] = {}
        # The nodes that hold a sum over the rows. Only what is linear in them stays unbiased.
        self.estimates: set[Node] = set()

    def rewritten(self, root: Node, span: Span | None) -> Node:
        root, rule = self._with_exact_summaries(root), partial(self._on_batch, span=span)
        try:
            take_rows(
                [root], self.axis, self.batch, enter=_varies, outside=self._from_data, rule=rule, taken=self._done
            )
        except graph.CrossesAxis:
            raise self.refusal("this statement reads across them, or sums out an index that they share", span) from None
        return self._done[root]

    def _with_exact_summaries(self, root: Node) -> Node:
        """A sum that the rows read back, as in `X @ b - mean(X @ b)`, cannot be estimated. Its data's sums may do."""
        order = graph.walk([root], _varies)
        read = set(graph.walk([node for node in order if self.axis in node.axes], _varies))
        done: dict[Node, Node] = {}
        for node in order:
            done[node] = new = graph.rebuild(node, [done[arg] for arg in node.args]) if _varies(node) else node
            is_summary = node in read and node.free and new.op == "sum" and self.axis in crossed_axes(new)
            if is_summary and (exact := total_of_data(new.args[0], self.axis)) is not None:
                done[node] = ir.total(exact, ir.without(crossed_axes(new), [self.axis]))
        return done[root]

    def _from_data(self, node: Node) -> Node:
        if not any(self.axis in part.axes for part in graph.walk([node])):
            return node
        name = f"given {len(self.given)}"
        self.given[name] = node
        return ir.data(name, self.cut(node.axes))

    def _on_batch(self, node: Node, args: Sequence[Node], span: Span | None) -> Node | None:
        """The two operations that may read across the rows: a sum, and a function that turns out not to."""
        if any(estimated := [arg in self.estimates for arg in node.args]):
            if self.axis in node.axes or not is_affine_in(node, estimated):
                raise self.refusal("this statement depends on all of them at once", span)
            self.estimates.add(node)
        if self.axis not in crossed_axes(node):
            return None
        if node.op == "sum":
            self.estimates.add(node)
            if self._by_row:
                return ir.total(args[0], ir.without(crossed_axes(node), [self.axis])) * self.axis.size
            return ir.total(args[0], self.cut(crossed_axes(node))) * (self.axis.size / self.batch.size)
        if node.op == "host":
            call = HOST.of(node)
            if not self._works_by_row(call):
                raise self.refusal(f"`{call.name}` does not treat each of them by itself", span)
            operands = list(map(Array, args, map(self.cut, call.operand_axes)))
            return ir.host_call(call.function, call.name, operands, self.cut(call.result_axes))
        return None

    def _works_by_row(self, call: Host) -> bool:
        """A function is opaque, so try whether leaving out and reordering rows changes its result for the others."""
        function, orders, axes = call.function, call.operand_axes, call.result_axes
        if self.axis not in axes or not any(self.axis in order for order in orders):
            return False
        modes = {part: part.training for part in function.modules()} if isinstance(function, torch.nn.Module) else {}
        device = next((weight.device for part in modes for weight in part.parameters()), None)
        random, rows = torch.Generator().manual_seed(0), torch.tensor([3, 0, 2], device=device)
        shapes = [[5 if axis == self.axis else axis.size for axis in order] for order in orders]
        many = [torch.rand(shape, generator=random, dtype=torch.float64).to(device) for shape in shapes]
        few = [take(x, order, self.axis, rows) for x, order in zip(many, orders, strict=True)]
        try:
            for part in modes:
                part.training = False
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                expected = take(call_host(function, many), axes, self.axis, rows)
                return torch.allclose(call_host(function, few), expected, rtol=1e-3, atol=1e-5, equal_nan=True)
        except (RuntimeError, IndexError, ValueError):  # It works for one number of rows only.
            return False
        finally:
            for part, mode in modes.items():
                part.training = mode

    def refusal(self, reason: str, span: Span | None) -> InferenceError:
        message = f"Minibatches need the rows of `{self.axis}` to be independent, but {reason}."
        return InferenceError(message, span, "Take them along another axis, or fit all the rows at once.")


def take(values: torch.Tensor, axes: Axes, axis: Axis, rows: torch.Tensor, leading: int = 0) -> torch.Tensor:
    """Those rows of an array, if it lies on the axis."""
    return values.index_select(leading + axes.index(axis), rows.to(values.device)) if axis in axes else values


def _varies(node: Node) -> bool:
    return bool(node.free)
