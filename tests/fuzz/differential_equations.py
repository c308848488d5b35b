"""Statements that solve differential equations, tightly enough for the back ends to agree."""

DERIVATIVES = [
    "sin(z + t) - rate * z",
    "tanh(mean(z, K)) - rate * z",
    "where(t < rate, 1, -0.5) - z",
    "(t % 0.7 < 0.2) * rate - z * sigmoid(z)",
    "softmax(z * rate, K) - z",
    "2000 * rate * (cos(t) - z)",  # Stiff
]


def solution(writer):
    name = next(writer.names)
    writer.header.append(f"function {name}(t, z, rate) = {writer.pick(DERIVATIVES)}")
    axes = writer.pick([("K",), ("N", "K"), ("N", "K"), ("J", "K")])
    initial = f"tanh({writer.whole(('K',), 1)})"
    times = writer.whole(axes[:-1], 1)
    rate = writer.whole(writer.pick([(), ("K",)]), 1)
    doses = writer.pick(["", f", doses=tanh({writer.whole(('K',), 0)}), dose_times=[0.0123, 0.321]"])
    call = f"ode({name}, {initial}, 0, 0.5 + sigmoid({times}), 0.123 + sigmoid({rate}){doses}, state=K, rtol=1e-11)"
    writer.scope.append((writer.write("let", axes, f"= {call}"), axes))


def by_subject(writer):
    """A long table of times, whose rows also serve as a table of doses."""
    name, subject = next(writer.names), writer.column("J", ("N",))
    writer.header.append(f"function {name}(t, z, rate) = {writer.pick(DERIVATIVES)}")
    initial, rate = f"tanh({writer.whole(('J', 'K'), 1)})", f"0.123 + sigmoid({writer.whole(('J',), 1)})"
    doses = f", doses=cos(K), dose_times=0.9 * {writer.column('chance', ('N',))}, dose_by={subject}"
    keywords = f"by=J[{subject}]{writer.pick(['', doses])}, state=K, rtol=1e-11"
    call = f"ode({name}, {initial}, 0, {writer.column('chance', ('N',))}, {rate}, {keywords})"
    writer.scope.append((writer.write("let", ("N", "K"), f"= {call}"), ("N", "K")))


def any_form(writer):
    writer.pick([solution, solution, by_subject])(writer)
