"""Statements with windows, flat starts, and recurrences that carry values of different axes."""


def _window(writer, name, axes, before):
    """A moderate summary of some earlier rows."""
    lag = writer.pick([axis for axis in ("J", "K", f"{axes[-1]}'") if axis not in axes])
    lags = writer.pick(["{} + 1", "{} + 1", "{} + 2", "2 * {} + 1"]).format(lag)
    past = f"prev({writer.pick(['{}', '{}', 'sin({})']).format(name)}, {lags}{before})"
    weight = f"tanh({writer.expression(axes, 1)})"
    forms = ["mean({0}, {1})", "sum({0} * {2} * 0.4 ** ({1} + 1), {1})", "mean(sin({0} * {2}), {1})", "max({0}, {1})"]
    return writer.pick([*forms, "logsumexp({0}, {1})"]).format(past, lag, weight)


def windowed(writer):
    axes, name = writer.pick([("N",), ("N",), ("K", "N"), ("J", "N")]), next(writer.names)
    before = writer.pick([", 0", ", 0", f", {writer.expression(axes, 0)}"])
    keyword, by = writer.pick(["let", "let", "sample", "flat", "observe"]), writer.by(axes)
    source = writer.pick([name, name, writer.whole(axes, 0)])
    past = _window(writer, source, axes, "" if keyword == "flat" else before)
    mean = f"{writer.expression(axes)} + 0.5 * {past}"
    if keyword == "observe":
        writer.observed(name, "real", axes, f"Normal({mean}, 1.5)")
        return
    right = f"= {mean}" if keyword == "let" else f"<- {'Flat() then ' * (keyword == 'flat')}Normal({mean}, 1.5)"
    writer.scope.append((writer.write("let" if keyword == "let" else "sample", axes, right + by, name), axes))


def coupled_across_axes(writer):
    """A vector and a matrix, each of which reads the other's last row."""
    vector, matrix, by = next(writer.names), next(writer.names), writer.by(("N",))
    other = writer.pick(["J", "K'"])
    axes = writer.pick([("N",), ("K", "N")])
    past = f"mean(prev({matrix}), {other})" if "K" in axes else f"mean(prev({matrix}), K * {other})"
    writer.write("let", axes, f"= {writer.expression(axes)} then 0.5 * sin({past}){by}", vector)
    step = f"{writer.whole(('K', 'N'), 1)} + cos({other} + {vector}) + 0.3 * prev({matrix}, 1, 0)"
    writer.write("let", ("K", other, "N"), f"= {step}{by}", matrix)
    writer.scope.append((vector, axes))
