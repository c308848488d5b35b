"""Statements with slices, totals by group, functions of matrices, ragged categories and Kronecker covariances."""


def _let(writer, axes, right):
    writer.scope.append((writer.write("let", axes, f"= {right}"), axes))


def _named(writer, axes):
    """A value whose axes are stated, as a slice needs them."""
    return writer.write("let", axes, f"= {writer.whole(axes, 1)}")


def sliced(writer):
    axis = writer.pick([axis for axis in "NKJ" if writer.sizes[axis] > 1] or "N")
    x, end = _named(writer, (axis,)), writer.expression((), 1)
    forms = [f"concat({end}, cumsum(tanh({x}[1:] - {x}[:-1])) / 9)", f"concat({x}[1:], {end})"]
    forms += [f"concat({x}[-1:], {x}[:-1])", f"{x} * sum({x}[:1]) / size({axis})"]
    _let(writer, (axis,), writer.pick(forms))


def grouped(writer):
    g, h, x = writer.column("J", ("N",)), writer.column("K", ("N",)), writer.whole(("N",), 1)
    member = f"(J[{g}] == J)"
    axes, terms = writer.pick(
        [
            (("J",), f"{member} * {x}"),
            (("J",), f"where({member}, sin({x} - {writer.whole(('J',), 1)}), {writer.pick('001')})"),
            (("J",), f"({member} - (J[{writer.column('J', ('N',))}] == J)) * {x}"),
            (("J", "K"), f"{member} * {x} * (K == K[{h}])"),
        ]
    )
    _let(writer, axes, f"mean({terms}, N)")


def of_matrix(writer):
    general = f"tanh({writer.whole(('K',), 1)} * sin(K + 2 * K')) / size(K)"
    symmetric = f"exp(-abs(K - K') * (1 + sigmoid({writer.expression(())})))"
    if writer.chance(0.4):
        e = writer.write("let", (), f"= eigh({symmetric})")
        _let(writer, ("K", "K'"), f"({e}[1] * sqrt({e}[0]')) @ {e}[1]'")
    elif writer.chance(0.5):
        _let(writer, ("K", "K'"), f"matrix_exp({general})")
    else:
        _let(writer, ("J",), f"logdet(2 * (K == K') + {general} * tanh({writer.whole(('J',), 1)}))")


def ragged(writer):
    name, count = next(writer.names), f"5 + {writer.column('flag', ('N',))}"
    first, last = writer.expression(("N",)), writer.expression(())
    calls = [f"Categorical(logits=concat({first}, [0, 1, -1, 0], {last})"]
    calls += [f"Ordered{link}(tanh({first}), [-1, 0, 0.5, 1, 2 + sigmoid({last})]" for link in ("Logistic", "Probit")]
    writer.observed(name, "count", ("N",), f"{writer.pick(calls)}, num_categories={count})")


def kronecker(writer):
    rows, columns = (f"exp(-abs({axis} - {axis}') * (1 + sigmoid({writer.expression(())})))" for axis in "JK")
    noise = writer.pick(["", f", noise_scale=softplus({writer.expression(())})"])
    factors = f"row_covariance={rows}, column_covariance={columns}"
    call = f"MultivariateNormal({writer.expression(('J', 'K'))}, {factors}{noise})"
    if writer.chance(0.5):
        writer.scope.append((writer.write("sample", ("J", "K"), f"<- {call}"), ("J", "K")))
    else:
        writer.observed(next(writer.names), "real", writer.pick([("J", "K"), ("N", "J", "K")]), call)


def any_form(writer):
    writer.pick([sliced, grouped, of_matrix, ragged, kronecker])(writer)
