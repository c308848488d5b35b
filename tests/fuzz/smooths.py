"""Statements with `require`, and with the library's smooth terms."""

import numpy as np

TERMS = ["spline({}, 5)", "cyclic_spline({}, 2, 2)", "hsgp({}, 3, nu=1.5)", "periodic_hsgp({}, 2, 2)"]


def smooth_term(writer):
    x = next(writer.names)
    writer.data[x] = np.sin(np.arange(1.0, writer.sizes["N"] + 1))
    writer.header += ["import smooth"] * ("import smooth" not in writer.header) + [f"data {x} : N"]
    # A single row has no range, which only the periodic terms do without.
    term = writer.pick(TERMS if writer.sizes["N"] > 1 else TERMS[1::2]).format(x)
    curve = writer.write("sample", (), f"<- {term}")
    bounded = f'require(tanh({curve}), abs(tanh({curve})) <= 1, "A tanh must lie from -1 to 1")'
    writer.scope.append((writer.write("let", ("N",), f"= {bounded}"), ("N",)))
