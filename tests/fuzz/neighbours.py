"""Statements on a table of neighbours, which may have repeats, islands and several components."""

import numpy as np


def spatial_field(writer):
    area, name, first, second = writer.pick(["K", "J"]), *(next(writer.names) for _ in range(3))
    size = writer.sizes[area]
    writer.data[first] = np.resize(writer.random.permutation(size), size + writer.pick([0, 1, size]))
    writer.data[second] = writer.random.integers(size, size=len(writer.data[first]))
    axes = (*["N"] * writer.chance(0.2), area)
    writer.scope.append((writer.write("sample", axes, f"<- ICAR({first}, {second})", name), axes))
    scaled = writer.write("let", axes, f"= {name} / sqrt(icar_scaling({area}, {first}, {second}))")
    writer.scope.append((scaled, axes))
