"""The compiled sampler against a slow, recursive NUTS with an ordinary mass matrix, draw for draw.

They share only their random numbers.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from quivers.inference.nuts import CompiledDensity, NUTSKernel, sampler, streams
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.threads import Monitor, Threads

STREAM = "a", "b", "c", "count"
# Omelyan, Mryglod and Folk's scheme of fourth order: its six kicks and five drifts, as shares of the step.
KICKS = np.array([0.08398315262876693, 0.6822365335719091, -0.26621968620067603])[[0, 1, 2, 2, 1, 0]]
DRIFTS = np.array([0.2539785108410595, -0.03230286765269967, 0.5566487136232803])[[0, 1, 2, 1, 0]]
# For each number of stages: each stage's first kick, drift and last kick, in step sizes.
STAGES = {
    1: [(0.5, 1, 0.5)],
    2: [(0.4, 1, 0.6), (0.6, 1, 0.4)],
    5: 5 * np.c_[[KICKS[0], 0, 0, 0, 0], DRIFTS, KICKS[1:]],
}


@dataclass
class Point:
    position: np.ndarray
    momentum: np.ndarray
    gradient: np.ndarray
    log_density: float
    energy: float
    luck: float = 0.0


class TooCoarse(Exception):
    pass


class Oracle:
    """A tree is the list of its points, in the order of time."""

    def __init__(self, density, metric, step_size, max_depth, stream, num_stages):
        self.density, self.step_size, self.max_depth, self.stream = density, step_size, max_depth, stream
        self.kicks = STAGES[num_stages]
        self.events = Counter()
        self.inverse_mass = metric.inverse_mass()
        correlated = self.inverse_mass / np.outer(metric.scales, metric.scales)
        values, vectors = np.linalg.eigh(correlated)
        self.root_of_mass = vectors / np.sqrt(values) @ vectors.T / metric.scales[:, None]

    def point(self, position, momentum, kick=0.0):
        log_density, gradient = self.density(position)
        momentum = momentum + kick * gradient
        energy = 0.5 * momentum @ self.inverse_mass @ momentum - log_density
        return Point(position, momentum, gradient, log_density, energy)

    def step(self, point, size):
        """The next point, and the force error on the way."""
        errors = []
        for first, drift, last in self.kicks:
            momentum = point.momentum + first * size * point.gradient
            start, point = (
                point,
                self.point(point.position + drift * size * self.inverse_mass @ momentum, momentum, last * size),
            )
            self.num_gradients += 1
            if not math.isfinite(point.energy):
                return point, math.nan
            change = size * (point.gradient - start.gradient)
            errors.append(change @ self.inverse_mass @ change / 8)
        return point, np.mean(errors)

    def in_parts(self, point, size, parts):
        """The end of so many steps, or None at a wall."""
        energy_limit, force_limit = (2, 10) if parts == 1 else (0.5, 2)
        force_errors = [math.inf]
        for _ in range(parts):
            start, (point, force_error) = point, self.step(point, size / parts)
            if not math.isfinite(point.energy):
                if force_errors[-1] < 1e-3:
                    return None
                raise TooCoarse
            if abs(point.energy - start.energy) > energy_limit and force_error > force_limit:
                raise TooCoarse
            force_errors.append(force_error)
        return point

    def halved(self, start, size, parts=1):
        """The end of a step, and what became of it."""
        try:
            end = self.in_parts(start, size, parts)
        except TooCoarse:
            return self.halved(start, size, 2 * parts) if parts < 1024 else (None, "too stiff")
        if end is None:
            return None, "wall"
        if not all(self.is_too_coarse(end, -size, 2**fewer) for fewer in range(int(math.log2(parts)))):
            return None, "irreversible"
        return (end, parts) if end.energy - self.start.energy <= 1000 else (None, "cliff")

    def is_too_coarse(self, start, size, parts):
        try:
            self.in_parts(start, size, parts)
        except TooCoarse:
            return True
        return False

    def has_turned(self, points):
        direction = self.inverse_mass @ sum(point.momentum for point in points)
        return direction @ points[0].momentum <= 0 or direction @ points[-1].momentum <= 0

    def join(self, old, new, sign):
        """The two trees as one, or None if that makes a U-turn."""
        left, right = (old, new) if sign > 0 else (new, old)
        spans = left + right, left + right[:1], left[-1:] + right
        return None if any(map(self.has_turned, spans)) else left + right

    def grow(self, tree, sign, depth):
        """The 2 ** depth points beyond one end of `tree`, or None if a step fails or any subtree turns."""
        if depth:
            near = self.grow(tree, sign, depth - 1)
            far = near and self.grow(near, sign, depth - 1)
            return far and self.join(near, far, sign)
        point, event = self.halved(tree[-1 if sign > 0 else 0], sign * self.step_size)
        self.events[event] += 1
        self.diverging = event in ("too stiff", "wall", "cliff")
        self.acceptances.append(math.exp(min(self.start.energy - point.energy, 0.0)) if point else 0.0)
        if not point:
            return None
        point.luck = streams.uniform(self.stream)
        return [point]

    def transition(self, position):
        noise = np.array([streams.normal(self.stream) for _ in position])
        self.start = chosen = self.point(position, self.root_of_mass @ noise)
        self.acceptances, self.num_gradients, tree, depth = [], 0, [chosen], 0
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
            "num_steps": self.num_gradients,
            "tree_depth": depth,
            "diverging": self.diverging,
        }

    def timed_transition(self, position, duration):
        noise = np.array([streams.normal(self.stream) for _ in position])
        self.start = point = self.point(position, self.root_of_mass @ noise)
        time = duration * (0.7 + 0.6 * streams.uniform(self.stream)) / len(self.kicks)
        count = max(math.floor(time / self.step_size + (0.95 if len(self.kicks) == 5 else 0.6)), 1)
        acceptances, self.num_gradients = [], 0
        while point and len(acceptances) < count:
            point, event = self.halved(point, min(time / count, self.step_size))
            self.events["timed", event] += 1
            acceptances.append(math.exp(min(self.start.energy - point.energy, 0.0)) if point else 0.0)
        chosen = point if streams.uniform(self.stream) < acceptances[-1] else self.start
        return {
            "positions": chosen.position,
            "log_density": chosen.log_density,
            "energy": chosen.energy,
            "acceptance": np.mean(acceptances),
            "num_steps": self.num_gradients,
            "tree_depth": 0,
            "diverging": event in ("too stiff", "wall", "cliff"),
        }

    def either(self, position, duration):
        is_timed = duration and streams.uniform(self.stream) >= 0.1
        return self.timed_transition(position, duration) if is_timed else self.transition(position)


def log_weights(points):
    """Of the first point, the first two, and so on."""
    return np.logaddexp.accumulate([-point.energy for point in points])


def by_weight(points):
    """Each point in turn takes over with its share of the weight so far, which is a multinomial draw."""
    shares = np.exp([-point.energy for point in points] - log_weights(points))
    return [point for point, share in zip(points, shares, strict=True) if point.luck <= share][-1]


class Warped:
    """A density in the coordinates z, where x = centre + width · sinh(asinh(z / width) + a)."""

    def __init__(self, density, warps):
        self.density, self.columns, self.a = density, warps["coordinate"], np.arcsinh(warps["sinh"])
        self.centre, self.width = warps["centre"], warps["width"]

    def z(self, x):
        z = x.copy()
        z[self.columns] = self.width * np.sinh(np.arcsinh((x[self.columns] - self.centre) / self.width) - self.a)
        return z

    def x(self, z):
        x = z.copy()
        x[self.columns] = self.centre + self.width * np.sinh(np.arcsinh(z[self.columns] / self.width) + self.a)
        return x

    def __call__(self, z):
        value, gradient = self.density(self.x(z))
        angle = np.arcsinh(z[self.columns] / self.width)
        slope, gradient = np.cosh(angle + self.a) / np.cosh(angle), gradient.copy()
        growth = (np.tanh(angle + self.a) - np.tanh(angle)) / (self.width * np.cosh(angle))
        gradient[self.columns] = gradient[self.columns] * slope + growth
        return value + np.log(slope).sum(), gradient


def gaussian(x):
    return -0.5 * x @ x, -x


def skewed(x):
    return np.sum(2 * x - np.exp(x)), 2 - np.exp(x)


def long_tailed(x):
    """Two log-gammas with their tails on opposite sides, and two normals that are correlated."""
    logs, pair = x[:2] * [1, -1], np.linalg.solve([[1, 0.99], [0.99, 1]], x[2:]) if len(x) > 2 else x[2:]
    return np.sum(0.1 * logs - np.exp(logs)) - x[2:] @ pair / 2, np.r_[(0.1 - np.exp(logs)) * [1, -1], -pair]


def nearly_gaussian(x):
    return np.sum(30 * x - np.exp(x + 3)), 30 - np.exp(x + 3)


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


def terraced(x):
    """The density jumps up by a factor of exp(1500) at 0."""
    return -0.5 * x @ x + 1500 * (x[0] > 0), -x


def cusped(x):
    """The curvature near 0 is more than any halving can follow."""
    return -1e7 * abs(x[0]) * (x[0] < 0) - 0.5 * x @ x, np.r_[1e7 * (x[0] < 0), 0] - x


@pytest.fixture
def compare(monkeypatch):
    """Runs a chain, and has the oracle repeat every transition but the first. Gives the chain and the oracle."""
    last_streams, num_stages, machine_code = [], [], sampler.load_sampler()

    def watched(address):
        machine_code(address)
        chain = sampler.Chain.from_address(address)
        stream = chain.stream
        num_stages.append(chain.integrator.num_stages)
        last_streams.append(SimpleNamespace(**{name: np.uint64(getattr(stream, name)) for name in STREAM}))

    monkeypatch.setattr(sampler, "load_sampler", lambda: watched)

    def run(density, start, warmup=0, draws=150, duration=0.0, stages=1, **settings):
        kernel, target = NUTSKernel(jumps=False, **settings), CompiledDensity.from_callable(density, len(start))
        monitor, times = Monitor(False), sampler.Durations(duration, 1.5 * duration)
        with ChainRun(Threads(target, kernel, monitor, 1), monitor, np.array([start]), 0, warmup) as chain:
            chain.durations, chain.states = times, [replace(chain.states[0], num_stages=stages)]
            chain.draw(1)
            stream, fast = last_streams[-1], chain.draw(draws - 1)
        warped = Warped(density, fast.metrics[0].warps)
        oracle = Oracle(warped, fast.metrics[0], fast.step_size[0], kernel.max_tree_depth, stream, num_stages[-1])
        with np.errstate(all="ignore"):
            starts = enumerate(fast.positions[0, :-1], chain.num_warmup + 1)
            slow = [oracle.either(warped.z(position), times[iteration % 2]) for iteration, position in starts]
        for each in slow:
            each["positions"] = warped.x(each["positions"])
            each["log_density"] = density(each["positions"])[0]
        for name in slow[0]:
            expected = [each[name] for each in slow]
            np.testing.assert_allclose(getattr(fast, name)[0, 1:], expected, rtol=1e-6, atol=1e-9, err_msg=name)
        return fast, oracle

    return run


@pytest.mark.parametrize("density", [gaussian, skewed])
@pytest.mark.parametrize("dimension", [1, 3, 8, 9, 33])
@pytest.mark.parametrize("step_size", [0.1, 0.45, 0.8])
def test_a_fixed_step_size(compare, density, dimension, step_size):
    assert compare(density, np.full(dimension, 0.5), step_size=step_size)[0].positions.std() > 0


@pytest.mark.parametrize("metric", ["diagonal", "low_rank", "dense"])
def test_each_metric_after_warm_up(compare, metric):
    assert compare(correlated_student, np.ones(11), 200, metric=metric)[0].metrics[0].kind == metric


@pytest.mark.parametrize("dimension", [2, 4])
def test_warps(compare, dimension):
    [metric] = compare(long_tailed, np.zeros(dimension), 400)[0].metrics
    assert sorted(metric.warps["coordinate"]) == [0, 1]
    assert dimension == 2 or metric.kind != "diagonal"


@pytest.mark.parametrize("depth", [1, 2, 7])
def test_the_limit_on_depth(compare, depth):
    assert compare(gaussian, np.ones(2), step_size=0.02, max_tree_depth=depth)[0].tree_depth.max() == depth


@pytest.mark.parametrize(
    ("density", "metric"), [(gaussian, "diagonal"), (nearly_gaussian, "diagonal"), (gaussian, "dense")]
)
def test_two_stages_in_many_dimensions(compare, density, metric):
    assert len(compare(density, np.linspace(-1, 1, 41), 200, metric=metric)[1].kicks) == 2


@pytest.mark.parametrize("duration", [0.0, 1.7])
def test_five_stages(compare, duration):
    assert len(compare(skewed, np.zeros(9), draws=40, duration=duration, stages=5, step_size=0.2)[1].kicks) == 5
    _, oracle = compare(funnel, np.array([-5.0, 0.05, 0.05]), draws=20, duration=duration, stages=5, step_size=0.2)
    assert {2, 4, 8} & {each[1] if isinstance(each, tuple) else each for each in oracle.events}


def test_halving_in_a_funnel(compare):
    fast, oracle = compare(funnel, np.array([-6.0, 0.05, 0.05]), step_size=0.7)
    assert {1, 2, 4, 8, "irreversible"} <= set(oracle.events)
    assert not fast.diverging.any()


@pytest.mark.parametrize(("density", "event"), [(walled, "wall"), (terraced, "cliff"), (cusped, "too stiff")])
def test_divergences(compare, density, event):
    fast, oracle = compare(density, np.ones(2), draws=12, step_size=0.7)
    assert oracle.events[event] and fast.diverging.any()


@pytest.mark.parametrize(
    ("density", "dimension", "duration"), [(skewed, 3, 0.2), (long_tailed, 4, 2.3), (nearly_gaussian, 41, 2.3)]
)
def test_timed_transitions_among_trees(compare, density, dimension, duration):
    fast, oracle = compare(density, np.zeros(dimension), 200, duration=duration)
    assert 0.7 < np.mean(fast.tree_depth == 0) < 1
    assert len(oracle.kicks) == 1 + (dimension == 41)


def test_timed_transitions_halve_in_a_funnel(compare):
    _, oracle = compare(funnel, np.array([-6.0, 0.05, 0.05]), draws=300, duration=2.3, step_size=0.7)
    assert {("timed", event) for event in (1, 2, 4, "irreversible")} <= set(oracle.events)


@pytest.mark.parametrize(("density", "event"), [(walled, "wall"), (terraced, "cliff"), (cusped, "too stiff")])
def test_timed_transitions_diverge(compare, density, event):
    fast, oracle = compare(density, np.ones(2), draws=12, duration=2.3, step_size=0.7)
    assert oracle.events["timed", event] and fast.diverging.any()


def test_weights_too_large_for_a_float(compare):
    fast, _ = compare(terraced, np.array([-1.0, 1.0]), step_size=0.05, max_tree_depth=3)
    assert np.diff(fast.energy[0]).min() < -1000


def test_the_random_bits_are_those_of_numpy():
    reference = np.random.SFC64(0)
    stream = SimpleNamespace(**dict(zip(STREAM, reference.state["state"]["state"], strict=True)))
    with np.errstate(over="ignore"):
        bits = [streams.random_bits(stream) for _ in range(100)]
    np.testing.assert_array_equal(bits, reference.random_raw(100).astype(np.int64))
