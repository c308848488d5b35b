"""The arithmetic of a mean-field step. NumPy runs it for one step, and numba for many steps of Adam."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numba.extending import register_jitable

from quivers.backends.compilation import on_arrays


@register_jitable
def draw_noise(random: np.random.Generator, particles: int, dimension: int) -> np.ndarray:
    """Standard normal rows in opposite pairs, which cancel most of the gradient's noise."""
    half = random.standard_normal(((particles + 1) // 2, dimension))
    return half if particles == 1 else np.concatenate((half, -half))[:particles]


@register_jitable
def reparameterise(moments: np.ndarray, units: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A position for each row of noise, and the scales."""
    scales = units * np.exp(moments[1])
    return units * moments[0] + scales * noise, scales


@register_jitable
def loss_and_gradient(
    units: np.ndarray, noise: np.ndarray, scales: np.ndarray, values: np.ndarray, slopes: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the ELBO, from the density at those positions, and its gradient in the moments. NaN if either is lost."""
    count, dimension = noise.shape
    gradient = np.empty((2, dimension))
    gradient[0] = units * slopes.sum(axis=0) / -count
    gradient[1] = scales * (noise * slopes).sum(axis=0) / -count - 1.0
    log_guide = -0.5 * (noise * noise).sum() / count - np.log(scales).sum() - 0.5 * math.log(2 * math.pi) * dimension
    loss = log_guide - values.sum() / count
    return (loss if math.isfinite(loss + gradient.sum()) else math.nan), gradient


@on_arrays
def adam_steps(
    density: Callable[..., None],
    memory: tuple[int, int],
    random: np.random.Generator,
    particles: int,
    units: np.ndarray,
    point: np.ndarray,
    adam: np.ndarray,
    losses: np.ndarray,
) -> int:
    """Fill `losses`, and say how many steps were taken: it stops before one whose density is not finite.

    `point` holds the moments and then the params. `adam` has a record of settings and state for each of its elements.
    """
    dimension = len(units)
    moments, params = point[: 2 * dimension].reshape(2, dimension), point[2 * dimension :]
    inputs = np.empty((particles, dimension + len(params)))
    values, slopes = np.empty(particles), np.empty_like(inputs)
    for step in range(len(losses)):
        noise = draw_noise(random, particles, dimension)
        positions, scales = reparameterise(moments, units, noise)
        for row in range(particles):
            for i in range(inputs.shape[1]):
                inputs[row, i] = positions[row, i] if i < dimension else params[i - dimension]
        density(particles, values.ctypes.data, inputs.ctypes.data, slopes.ctypes.data, memory[0], memory[1])
        losses[step], gradient = loss_and_gradient(units, noise, scales, values, slopes[:, :dimension])
        if not math.isfinite(losses[step] + slopes.sum()):
            return step
        for i in range(len(point)):
            slope = gradient.flat[i] if i < 2 * dimension else -slopes[:, i - dimension].mean()
            point[i] = _adam_update(point[i], slope, adam[i])
    return len(losses)


@register_jitable
def _adam_update(value: float, slope: float, a: np.record) -> float:
    slope += a.coupled_decay * value
    a.exp_avg += (1 - a.beta1) * (slope - a.exp_avg)
    a.exp_avg_sq += (1 - a.beta2) * (slope * slope - a.exp_avg_sq)
    a.max_exp_avg_sq = max(a.max_exp_avg_sq, a.exp_avg_sq) if a.amsgrad else a.exp_avg_sq
    a.beta1_power *= a.beta1
    a.beta2_power *= a.beta2
    spread = math.sqrt(a.max_exp_avg_sq / (1 - a.beta2_power)) + a.eps
    return value * (1 - a.lr * a.decoupled_decay) - a.lr * a.exp_avg / ((1 - a.beta1_power) * spread)
