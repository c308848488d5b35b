"""Each chain's random numbers: the SFC64 generator, and normals from it by the ziggurat method."""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles, inlined
from quivers.inference.nuts.workspace import record

_LAYERS = 256
_TAIL_START = 3.6541528853610088


def _ziggurat_edges() -> np.ndarray:
    """The half-widths of equal-area layers under exp(−x²/2), from the base, which includes the tail, to the peak."""
    height = math.exp(-0.5 * _TAIL_START**2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges = [area / height, _TAIL_START]
    while len(edges) < _LAYERS:
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = _ziggurat_edges()
_HEIGHTS = np.exp(-0.5 * _EDGES**2)


@record
class Stream:
    """The generator's state."""

    a: np.uint64
    b: np.uint64
    c: np.uint64
    count: np.uint64


@inlined
def random_bits(stream: Stream) -> int:
    """64 random bits, as a signed integer."""
    a, b, c = stream.a, stream.b, stream.c
    bits = a + b + stream.count
    stream.count += np.uint64(1)
    stream.a = b ^ (b >> np.uint64(11))
    stream.b = c + (c << np.uint64(3))
    stream.c = ((c << np.uint64(24)) | (c >> np.uint64(40))) + bits
    return np.int64(bits)  # type: ignore[return-value]


@inlined
def uniform(stream: Stream) -> float:
    """A draw from [0, 1)."""
    return (random_bits(stream) & (2**53 - 1)) * 2.0**-53


@compiled
def fill_normal(stream: Stream, vector: Address, dimension: int) -> float:
    """Fill a vector with standard normal draws, and return its squared length."""
    square = 0.0
    for i in range(dimension):
        doubles(vector)[i] = x = normal(stream)
        square += x * x
    return square


@inlined
def normal(stream: Stream) -> float:
    while True:
        bits = random_bits(stream)
        layer = bits & (_LAYERS - 1)
        x = (bits >> 11) * 2.0**-52 * _EDGES[layer]
        if abs(x) < _EDGES[layer + 1]:
            return x
        if layer == 0:
            return math.copysign(_normal_tail(stream), x)
        if _HEIGHTS[layer] + uniform(stream) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer]) <= math.exp(-0.5 * x * x):
            return x


@compiled
def _normal_tail(stream: Stream) -> float:
    while True:
        excess = -math.log(1.0 - uniform(stream)) / _TAIL_START
        if -2.0 * math.log(1.0 - uniform(stream)) > excess * excess:
            return _TAIL_START + excess
