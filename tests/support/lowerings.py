"""A graph's value and gradient by each lowering."""

import numpy as np

from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch_lowering import Evaluator
from quivers.ir import Array
from quivers.ir.gradient import gradient


def by_torch(value, data, point):
    leaves = {name: x.clone().requires_grad_() for name, x in point.items()}
    [result] = Evaluator(data).run([value], leaves)
    if result.requires_grad:
        result.backward()
    return np.concatenate(
        [result.detach(), *(np.zeros(x.numel()) if x.grad is None else x.grad.ravel() for x in leaves.values())]
    )


def compile_gradient(value, arrays, processor=None):
    slopes = gradient(value, [array.node for array in arrays])
    outputs = [Array(slope, array.axes) for slope, array in zip(slopes, arrays, strict=True)]
    return NativeFunction(value, outputs, arrays, processor)


def by_native(value, arrays, data, point, processor=None):
    function = BoundFunction(compile_gradient(value, arrays, processor), Evaluator(data))
    values, outputs = function(np.concatenate([x.ravel() for x in point.values()])[None])
    return np.concatenate([values, outputs[0]])
