"""Statements with slices, derived sizes, groups, functions of matrices, and families of vectors and matrices."""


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


def differenced(writer):
    """A latent on an axis whose size is computed."""
    axis, gaps = writer.pick([axis for axis in "NKJ" if writer.sizes[axis] > 1] or "N"), f"Gap_{next(writer.names)}"
    writer.header.append(f"object {gaps} : FinSet {axis} - 1")
    steps = writer.write("sample", (gaps,), f"<- Normal({writer.expression(())}, 1)")
    _let(writer, (axis,), f"concat(0, cumsum({steps})) / size({axis}) + {writer.whole((axis,), 0)}")


def indexed_twice(writer):
    """One column indexes two objects."""
    index = next(writer.names)
    writer.data[index] = writer.values("J" if writer.sizes["J"] < writer.sizes["K"] else "K", ("N",))
    _let(writer, ("N",), " * ".join(f"{writer.whole((axis,), 1)}[{index}]" for axis in "JK"))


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
    # The second has one eigenvalue many times over.
    kernel = writer.pick(["exp(-abs(K - K') * (1 + sigmoid({})))", "(K == K') + sigmoid({})"])
    symmetric = kernel.format(writer.expression(()))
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


def counts(writer):
    name, weights = next(writer.names), f"exp(tanh({writer.whole(('K',), 1)} + {writer.expression(('N',))}))"
    writer.data[name] = writer.random.multinomial(7, [1 / writer.sizes["K"]] * writer.sizes["K"], writer.sizes["N"])
    call = writer.pick([f"DirichletMultinomial({weights}", f"Multinomial(logits={weights}"])
    writer.write("observe", ("N", "K"), f"<- {call}, total_count=7)", name)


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
    writer.pick([sliced, differenced, indexed_twice, grouped, of_matrix, ragged, counts, kronecker])(writer)
