"""Each back end has one rule for each operation, and numba's cache sees all that compiled code is made from."""

import ast
from pathlib import Path

import numpy as np
import torch

import quivers
from quivers import ir
from quivers.backends import torch_rules
from quivers.backends.native import rules as native_rules
from quivers.ir import OPS, Array, Axis

from support.lowerings import by_native, by_torch


def test_torch_has_a_rule_for_each_operation():
    evaluators_own = {"variable", "scan", "carry"}
    only_native = {"matmul", "sum_of_logs", "linear_scan", "forward_backward", "given_gradient"}
    assert torch_rules.RULES.keys() == OPS.keys() - evaluators_own - only_native
    for name, rule in torch_rules.RULES.items():
        assert isinstance(rule, torch_rules.ElementwiseRule) == OPS[name].elementwise, name


def test_the_native_back_end_has_a_rule_for_each_operation():
    assert native_rules.RULES.keys() == {name for name, op in OPS.items() if op.arity} - {"host", "sparse_structure"}


def test_a_formula_may_use_an_operation_that_has_a_formula(monkeypatch):
    formula = native_rules.Expansion(lambda x: 2.0 * ir.apply("sigmoid", 2.0 * x) - 1.0)
    monkeypatch.setitem(native_rules.RULES, "tanh", formula)
    x = ir.variable("x", [Axis(0, "Row", 0, 3)])
    value, point = ir.total(ir.apply("tanh", x), x.axes), {"x": torch.tensor([[-1.0, 0.3, 2.0]], dtype=torch.float64)}
    np.testing.assert_allclose(by_native(value, [Array(x, x.axes)], {}, point), by_torch(value, {}, point))


def test_compiled_code_imports_only_what_the_key_of_its_cache_covers():
    source, decorators = Path(quivers.__file__).parents[1], {"compiled", "inlined", "on_arrays", "entry_point"}
    used = set()
    for path in (source / "quivers").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        homes = {
            alias.asname or alias.name: source / node.module.replace(".", "/")
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("quivers")
            for alias in node.names
        }
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            if decorators & set(map(ast.unparse, function.decorator_list)):
                names = {node.id for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name)}
                used |= {(path, name, homes[name]) for name in names & homes.keys()}
    assert used
    for path, name, home in used:
        assert path.parent in (home, home.parent) or home == source / "quivers/backends/compilation", (path, name)
