"""Each chain's random numbers: the SFC64 generator, and normals from it by the ziggurat method."""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles, inlined
from quivers.inference.nuts.state import Chain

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


@inlined
def random_bits(chain: Chain) -> int:
    """64 random bits, as a signed integer."""
    a, b, c = chain.stream_a, chain.stream_b, chain.stream_c
    bits = a + b + chain.stream_count
    chain.stream_count += np.uint64(1)
    chain.stream_a = b ^ (b >> np.uint64(11))
    chain.stream_b = c + (c << np.uint64(3))
    chain.stream_c = ((c << np.uint64(24)) | (c >> np.uint64(40))) + bits
    return np.int64(bits)  # type: ignore[return-value]


@inlined
def uniform(chain: Chain) -> float:
    """A draw from [0, 1)."""
    return (random_bits(chain) & (2**53 - 1)) * 2.0**-53


@compiled
def fill_normal(chain: Chain, vector: Address) -> float:
    """Fill a vector with standard normal draws, and return its squared length."""
    square = 0.0
    for i in range(chain.dimension):
        doubles(vector)[i] = x = normal(chain)
        square += x * x
    return square


@inlined
def normal(chain: Chain) -> float:
    while True:
        bits = random_bits(chain)
        layer = bits & (_LAYERS - 1)
        x = (bits >> 11) * 2.0**-52 * _EDGES[layer]
        if abs(x) < _EDGES[layer + 1]:
            return x
        if layer == 0:
            return math.copysign(_normal_tail(chain), x)
        if _HEIGHTS[layer] + uniform(chain) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer]) <= math.exp(-0.5 * x * x):
            return x


@compiled
def _normal_tail(chain: Chain) -> float:
    while True:
        excess = -math.log(1.0 - uniform(chain)) / _TAIL_START
        if -2.0 * math.log(1.0 - uniform(chain)) > excess * excess:
            return _TAIL_START + excess
