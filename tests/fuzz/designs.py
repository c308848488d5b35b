"""Statements with design matrices and bases."""

import numpy as np

BASES = ["bspline({}, 5, low=-1, high=1)", "bs({}, knots=[0], degree=2, low=-1, high=1)", "ns({}, 1, low=-1, high=1)"]


def design_matrix(writer):
    matrix, x, g, weights = (next(writer.names) for _ in range(4))
    rows, axis = writer.sizes["N"], f"Columns_{matrix}"
    writer.data[x], writer.data[g] = np.sin(np.arange(1.0, rows + 1)), np.resize(list("bac"), rows)
    forms = [f"{x} ** 2", f"{x} - mean({x})", f"indicators({g}) * {x}", writer.pick(BASES).format(x)]
    if rows > 2:
        dose = next(writer.names)
        writer.data[dose] = np.resize([0.5, 2.0, 0.25], rows)
        forms += [f"poly({x}, 2)", f'factor({g}, reference="b")', f"factor({dose})", f"{x} * {g}"]
    entries = dict.fromkeys([x, *(writer.pick(["1", *forms, *[g] * (rows > 1)]) for _ in range(3))])
    writer.header += [f"object {axis} : FinSet", f"data {matrix} : N * {axis} = [{', '.join(entries)}]"]
    writer.write("sample", (axis,), "<- Normal(0, 1)", weights)
    writer.scope.append((writer.write("let", ("N",), f"= tanh({matrix} @ {weights})"), ("N",)))


def spline(writer):
    """Of a value that may depend on latents."""
    basis = writer.pick(BASES).format(f"tanh({writer.whole(('N',), 1)})")
    name = next(writer.names)
    writer.header.append(f"object Basis_{name} : FinSet {5 if 'bspline' in basis else 3 if 'bs(' in basis else 1}")
    basis = basis.replace(", 5, low", ", low").replace(", 1, low", ", low").replace(", low", f", df=Basis_{name}, low")
    writer.write("let", ("N",), f"= sum({basis} * cos(Basis_{name}), Basis_{name})", name)
    writer.scope.append((name, ("N",)))
