"""The arithmetic of a mean-field step, and a native loop of such steps for a density that is native too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from quivers.backends.compilation import compiled, doubles, in_place
from quivers.backends.native.function import WORK_PER_CALL, BoundFunction
from quivers.inference.variational.adam import AdamSteps, descend

_NOISE_AT_ONCE = 2**16
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def draw_noise(random: np.random.Generator, particles: int, dimension: int) -> np.ndarray:
    """Standard normal rows in opposite pairs, which cancel most of the gradient's noise."""
    return _noise_of_steps(random, 1, particles, dimension)[0]


def _noise_of_steps(random: np.random.Generator, steps: int, particles: int, dimension: int) -> np.ndarray:
    half = random.standard_normal((steps, (particles + 1) // 2, dimension))
    return half if particles == 1 else np.concatenate((half, -half[:, : particles // 2]), 1)


def reparameterise(moments: np.ndarray, units: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A position for each row of noise, and the scales."""
    positions, scales = np.empty(noise.shape), np.empty(len(units))
    _reparameterise(_flat(moments), _flat(units), _flat(noise), 0, len(noise), positions.ravel(), len(units), scales)
    return positions, scales


def loss_and_gradient(
    units: np.ndarray, noise: np.ndarray, scales: np.ndarray, values: np.ndarray, gradients: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the ELBO, from the density at those positions, and its gradient in the moments. NaN if either is lost."""
    found, size = np.empty((2, len(units))), len(units)
    return _loss(_flat(units), _flat(noise), 0, scales, _flat(values), _flat(gradients), size, found.ravel()), found


def _flat(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.float64).ravel()


def native_steps(
    function: BoundFunction,
    adam: AdamSteps,
    tensors: Sequence[Tensor],
    units: np.ndarray,
    random: np.random.Generator,
    particles: int,
    losses: np.ndarray,
) -> tuple[int, bool]:
    """Fill `losses`. Give the number of steps, and whether it stopped before one whose density is not finite.

    `tensors` are the moments, and then the params that the function reads after a position.
    """
    if adam.table() is None or not all(x.dtype is torch.float64 and x.is_cpu and x.is_contiguous() for x in tensors):
        return 0, False
    sizes, size, width = [x.numel() for x in tensors], len(units), function.function.input_size
    found = np.zeros(sum(sizes))
    for x, part in zip(tensors, torch.from_numpy(found).split(sizes), strict=True):
        x.grad = part.view(x.shape) if x.requires_grad else None
    if (table := adam.table()) is None:
        return 0, False
    moments = tensors[0].detach().numpy().ravel()
    params = np.array([(x.data_ptr(), x.numel()) for x in tensors[1:]], np.int64).ravel()
    work = np.empty(particles * width), np.empty(size), np.empty(particles), np.empty(particles * width), found
    work_of_step = particles * function.function.cost + 1000
    at_once, done = int(min(WORK_PER_CALL / work_of_step, _NOISE_AT_ONCE / (particles * size + 1))) + 1, 0
    with function.one_thread():
        while len(part := losses[done : done + at_once]):
            state, noise = random.bit_generator.state, _noise_of_steps(random, len(part), particles, size).ravel()
            taken = _steps(function.many, *function.memory, table, moments, _flat(units), params, noise, *work, part)
            done += taken
            if taken < len(part):  # Later steps get the noise that they would have had.
                random.bit_generator.state = state
                _noise_of_steps(random, taken + 1, particles, size)
                return done, True
    return done, False


# Matrices are flat, which numba compiles far sooner. A row of inputs or of gradients is `width` long, and starts with a
# position. The noise of a step has a row for each particle, and begins at `start`.


@in_place
def _steps(
    density: Callable[..., None],
    data: int,
    scratch: int,
    table: np.ndarray,
    moments: np.ndarray,
    units: np.ndarray,
    params: np.ndarray,
    noise: np.ndarray,
    inputs: np.ndarray,
    scales: np.ndarray,
    values: np.ndarray,
    gradients: np.ndarray,
    found: np.ndarray,
    losses: np.ndarray,
) -> int:
    """`params` has the address and the size of each. The `table` reads its gradients from `found`."""
    size, particles = len(units), len(values)
    width = len(inputs) // particles
    for step in range(len(losses)):
        _fill_positions(moments, units, noise, step * particles * size, particles, inputs, width, scales)
        at = size
        for param in range(0, len(params), 2):
            for i in range(params[param + 1]):
                for row in range(particles):
                    inputs[row * width + at + i] = doubles(params[param])[i]
            at += params[param + 1]
        density(particles, values.ctypes.data, inputs.ctypes.data, gradients.ctypes.data, data, scratch)
        losses[step] = _fill_gradient(units, noise, step * particles * size, scales, values, gradients, width, found)
        if math.isnan(losses[step]):
            return step
        descend(table)
    return len(losses)


def _positions(
    moments: np.ndarray,
    units: np.ndarray,
    noise: np.ndarray,
    start: int,
    particles: int,
    inputs: np.ndarray,
    width: int,
    scales: np.ndarray,
) -> None:
    size = len(units)
    for i in range(size):
        scales[i] = units[i] * math.exp(moments[size + i])
    for row in range(particles):
        for i in range(size):
            inputs[row * width + i] = units[i] * moments[i] + scales[i] * noise[start + row * size + i]


def _gradient(
    units: np.ndarray,
    noise: np.ndarray,
    start: int,
    scales: np.ndarray,
    values: np.ndarray,
    gradients: np.ndarray,
    width: int,
    found: np.ndarray,
) -> float:
    """The loss, or NaN. Its gradient in the means, the log scales and the params goes to `found`."""
    size, particles = len(units), len(values)
    loss = check = 0.0
    for row in range(particles):
        loss -= values[row] / particles
    for i in range(width):
        total = in_scale = squares = 0.0
        for row in range(particles):
            total += gradients[row * width + i]
            if i < size:
                z = noise[start + row * size + i]
                in_scale += z * gradients[row * width + i]
                squares += z * z
        found[size + i] = -total / particles
        if i < size:
            found[i], found[size + i] = units[i] * found[size + i], -scales[i] * in_scale / particles - 1.0
            loss -= 0.5 * squares / particles + math.log(scales[i]) + _LOG_ROOT_TWO_PI
            check += found[i]
        check += found[size + i]
    return loss if math.isfinite(loss + check) else math.nan


# Both the loop and Python call these.
_fill_positions, _reparameterise = compiled(_positions), in_place(_positions)
_fill_gradient, _loss = compiled(_gradient), in_place(_gradient)
