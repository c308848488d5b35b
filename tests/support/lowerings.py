"""A graph's value and gradient by each back end. The native one's graph is verified after each pass."""

import numpy as np

from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.rules import expand_for_emitter
from quivers.backends.torch import Evaluator
from quivers.ir import Array
from quivers.ir.gradient import gradient
from quivers.ir.verify import verify


def by_torch(value, data, point):
    leaves = {name: x.clone().requires_grad_() for name, x in point.items()}
    [result] = Evaluator(data).run([value], leaves)
    if result.requires_grad:
        result.backward()
    return np.concatenate(
        [result.detach(), *(np.zeros(x.numel()) if x.grad is None else x.grad.ravel() for x in leaves.values())]
    )


def expand_verified(roots):
    verify(roots)
    verify(expanded := expand_for_emitter(roots))
    return expanded


def compile_gradient(value, arrays, processor=None):
    gradients = gradient(value, [array.node for array in arrays])
    outputs = [Array(each, array.axes) for each, array in zip(gradients, arrays, strict=True)]
    expand_verified([value, *gradients])
    return NativeFunction(value, outputs, arrays, processor)


def by_native(value, arrays, data, point, processor=None):
    function = BoundFunction(compile_gradient(value, arrays, processor), Evaluator(data))
    values, outputs = function(np.concatenate([x.ravel() for x in point.values()])[None])
    return np.concatenate([values, outputs[0]])
