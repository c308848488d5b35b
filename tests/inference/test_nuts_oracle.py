"""The compiled sampler against a slow, recursive NUTS with an ordinary mass matrix, draw for draw.

They share only their random numbers.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from quivers.inference.nuts import CompiledDensity, NUTSKernel, run_chains, sampler, streams

STREAM = "a", "b", "c", "count"


@dataclass
class Point:
    position: np.ndarray
    momentum: np.ndarray
    gradient: np.ndarray
    log_density: float
    energy: float
    luck: float = 0.0


class Oracle:
    """A tree is the list of its points, in the order of time."""

    def __init__(self, density, metric, step_size, max_depth, stream):
        self.density, self.step_size, self.max_depth, self.stream = density, step_size, max_depth, stream
        self.inverse_mass = metric.inverse_mass()
        correlated = self.inverse_mass / np.outer(metric.scales, metric.scales)
        values, vectors = np.linalg.eigh(correlated)
        self.root_of_mass = vectors / np.sqrt(values) @ vectors.T / metric.scales[:, None]

    def point(self, position, momentum, kick=0.0):
        log_density, gradient = self.density(position)
        momentum = momentum + kick * gradient
        energy = 0.5 * momentum @ self.inverse_mass @ momentum - log_density
        return Point(position, momentum, gradient, log_density, energy)

    def leapfrog(self, start, step):
        momentum = start.momentum + step / 2 * start.gradient
        return self.point(start.position + step * self.inverse_mass @ momentum, momentum, kick=step / 2)

    def has_turned(self, points):
        direction = self.inverse_mass @ sum(point.momentum for point in points)
        return direction @ points[0].momentum <= 0 or direction @ points[-1].momentum <= 0

    def join(self, old, new, sign):
        """The two trees as one, or None if that makes a U-turn."""
        left, right = (old, new) if sign > 0 else (new, old)
        spans = left + right, left + right[:1], left[-1:] + right
        return None if any(map(self.has_turned, spans)) else left + right

    def grow(self, tree, sign, depth):
        """The 2 ** depth points beyond one end of `tree`, or None if they diverge or any subtree turns."""
        if depth:
            near = self.grow(tree, sign, depth - 1)
            far = near and self.grow(near, sign, depth - 1)
            return far and self.join(near, far, sign)
        point = self.leapfrog(tree[-1 if sign > 0 else 0], sign * self.step_size)
        error = point.energy - self.start.energy
        self.diverging = not math.isfinite(error) or error > 1000
        self.acceptances.append(0.0 if self.diverging else math.exp(min(-error, 0.0)))
        if self.diverging:
            return None
        point.luck = streams.uniform(self.stream)
        return [point]

    def transition(self, position):
        noise = np.array([streams.normal(self.stream) for _ in position])
        self.start = chosen = self.point(position, self.root_of_mass @ noise)
        self.acceptances, tree, depth = [], [chosen], 0
        sides = streams.random_bits(self.stream)
        while tree and depth < self.max_depth:
            sign = 1 if sides >> depth & 1 else -1
            if not (new := self.grow(tree, sign, depth)):
                break
            depth += 1
            if math.log(streams.uniform(self.stream)) < log_weights(new)[-1] - log_weights(tree)[-1]:
                chosen = by_weight(new[::sign])
            tree = self.join(tree, new, sign)
        return {
            "positions": chosen.position,
            "log_density": chosen.log_density,
            "energy": chosen.energy,
            "acceptance": np.mean(self.acceptances),
            "num_steps": len(self.acceptances),
            "tree_depth": depth,
            "diverging": self.diverging,
        }


def log_weights(points):
    """Of the first point, the first two, and so on."""
    return np.logaddexp.accumulate([-point.energy for point in points])


def by_weight(points):
    """Each point in turn takes over with its share of the weight so far, which is a multinomial draw."""
    shares = np.exp([-point.energy for point in points] - log_weights(points))
    return [point for point, share in zip(points, shares, strict=True) if point.luck <= share][-1]


def gaussian(x):
    return -0.5 * x @ x, -x


def skewed(x):
    return np.sum(2 * x - np.exp(x)), 2 - np.exp(x)


def correlated_student(x):
    scales = np.logspace(-2, 2, len(x))
    product = (x / scales - 0.98 * np.mean(x / scales)) / scales
    return -(5 + len(x)) / 2 * math.log1p(x @ product / 5), -(5 + len(x)) / (5 + x @ product) * product


def funnel(x):
    precision, rest = np.exp(-x[0]), x[1:]
    value = -(x[0] ** 2) / 18 - len(rest) * x[0] / 2 - precision * rest @ rest / 2
    return value, np.r_[-x[0] / 9 - len(rest) / 2 + precision * rest @ rest / 2, -precision * rest]


def walled(x):
    return gaussian(x) if x[0] > 0 else (-math.inf, x * math.nan)


@pytest.fixture
def compare(monkeypatch):
    """Runs a chain, and has the oracle repeat every transition but the first."""
    last_streams, machine_code = [], sampler.load_sampler()

    def watched(address):
        machine_code(address)
        stream = sampler.Chain.from_address(address).stream
        last_streams.append(SimpleNamespace(**{name: np.uint64(getattr(stream, name)) for name in STREAM}))

    monkeypatch.setattr(sampler, "load_sampler", lambda: watched)

    def run(density, start, warmup=0, **settings):
        kernel, target = NUTSKernel(jumps=False, **settings), CompiledDensity.from_callable(density, len(start))
        # A longer run starts with the same draws, so the short one shows where the random stream stood after one.
        run_chains(target, kernel, [start], warmup, 1, 0, 1, False)
        stream, fast = last_streams[-1], run_chains(target, kernel, [start], warmup, 150, 0, 1, False)
        oracle = Oracle(density, fast.metrics[0], fast.step_size[0], kernel.max_tree_depth, stream)
        with np.errstate(all="ignore"):
            slow = [oracle.transition(position) for position in fast.positions[0, :-1]]
        for name in slow[0]:
            expected = [each[name] for each in slow]
            np.testing.assert_allclose(getattr(fast, name)[0, 1:], expected, rtol=1e-6, atol=1e-9, err_msg=name)
        return fast

    return run


@pytest.mark.parametrize("density", [gaussian, skewed])
@pytest.mark.parametrize("dimension", [1, 3, 8, 9, 33])
@pytest.mark.parametrize("step_size", [0.1, 0.45, 0.8])
def test_a_fixed_step_size(compare, density, dimension, step_size):
    assert compare(density, np.full(dimension, 0.5), step_size=step_size).positions.std() > 0


@pytest.mark.parametrize("metric", ["diagonal", "low_rank", "dense"])
def test_each_metric_after_warm_up(compare, metric):
    assert compare(correlated_student, np.ones(11), 200, metric=metric).metrics[0].kind == metric


@pytest.mark.parametrize("depth", [1, 2, 7])
def test_the_limit_on_depth(compare, depth):
    assert compare(gaussian, np.ones(2), step_size=0.02, max_tree_depth=depth).tree_depth.max() == depth


@pytest.mark.parametrize(("density", "start"), [(funnel, [-2.0, 0.1, 0.1]), (walled, [1.0, 1.0])])
def test_divergences(compare, density, start):
    assert compare(density, np.array(start), step_size=0.7).diverging.any()


def test_weights_too_large_for_a_float(compare):
    fast = compare(gaussian, np.full(2, 1e4), step_size=0.5, max_tree_depth=3)
    assert np.diff(fast.energy[0]).min() < -1000


def test_the_random_bits_are_those_of_numpy():
    reference = np.random.SFC64(0)
    stream = SimpleNamespace(**dict(zip(STREAM, reference.state["state"]["state"], strict=True)))
    with np.errstate(over="ignore"):
        bits = [streams.random_bits(stream) for _ in range(100)]
    np.testing.assert_array_equal(bits, reference.random_raw(100).astype(np.int64))
