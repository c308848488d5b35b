"""Statements that call `function`s, generic programs and the library."""

FUNCTIONS = {
    "bend": ["function bend(a, b=0.5) = tanh(a) * b + sin(a)"],
    "pair": ["function pair(a, b)", "    let both = a * tanh(b)", "    return (both, both + b)"],
    "deviation": ["function deviation(a, A) = a - mean(a, A)"],
    "change": ["function change(a) = a - prev(a, 1, 0)"],
    "smoothed": [
        "function smoothed(a, gain, A : FinSet)",
        "    let s : A = a then a + 0.5 * tanh(gain) * prev(s)",
        "    return s",
    ],
    "noisy": [
        "program noisy(A : FinSet, center : A, scale=1.0)",
        "    sample s <- HalfNormal(scale)",
        "    sample w : A <- Normal(center, s)",
        "    return w",
    ],
}


def _declare(writer, lines):
    if lines[0] not in writer.header:
        writer.header += lines


def _add(writer, keyword, axes, right):
    name = writer.write(keyword, axes if keyword == "let" or writer.chance(0.5) else (), right)
    writer.scope.append((name, axes))


def function(writer):
    axes, name = writer.pick([("N",), ("N",), ("K",), ("J", "N")]), writer.pick(list(FUNCTIONS))
    x, other, every = writer.whole(axes, 1), writer.expression(axes, 1), " * ".join(axes)
    calls = {
        "bend": writer.pick([f"bend({x})", f"bend(b={other}, a=bend({x}))"]),
        "pair": f"pair({x}, {other})[{writer.pick('01')}]",
        "deviation": f"deviation({x}, {writer.pick(axes)})",
        "change": f"change({x}){writer.by(axes)}",
        "smoothed": f"smoothed({x}, {other}, {every}){writer.by(axes)}",
        "noisy": f"noisy({every}, {other}, scale=softplus({writer.expression((), 1)}))",
    }
    _declare(writer, FUNCTIONS[name])
    if name == "noisy":
        _add(writer, "sample", axes, f"<- {calls[name]}")
    else:
        _add(writer, "let", axes, f"= {calls[name]}")


def library(writer):
    path = writer.pick([("N",), ("N",), ("J",), ("K", "N")])
    time, t = " * ".join(path), writer.column("real", ("N",))
    scale, count = writer.pick(["1.5", f"exp(tanh({writer.expression((), 1)}))"]), writer.pick(["2", "3", "12"])
    file, call, axes = writer.pick(
        [
            ("effects", f"varying_effects({time})", path),
            ("effects", "correlated_effects(J, K)", ("J", "K")),
            ("effects", "monotonic(J)", ("J",)),
            ("shrinkage", "horseshoe(K)", ("K",)),
            ("shrinkage", "r2d2(K)", ("K",)),
            ("kernels", f"gp(J, sin(J), nu={writer.pick('012')}.5, typical_length=0.5, jitter=0.01)", ("J",)),
            *(("timeseries", f"{name}({time})", path) for name in ("random_walk", "local_linear_trend", "ar1")),
            *(("timeseries", f"{name}({time}, {count})", path) for name in ("ar", "drifting_season")),
            ("timeseries", f"seasonal_effects({time})", path),
            ("timeseries", f"fourier_season({t}, 2.5, {count})", ("N",)),
            ("timeseries", f"piecewise_linear_trend({t}, {count})", ("N",)),
        ]
    )
    if f"import {file}" not in writer.header:
        writer.header.insert(0, f"import {file}")
    keyword = "noise" if call.startswith("r2d2") else "scale"
    name = writer.write("sample", axes, f"<- {call[:-1]}, {keyword}={scale})")
    writer.scope.append((name, axes))
