"""Statements with families that the program defines, each with a different choice of parts."""

# The definition, and then as for a built-in family: a call, the kinds of its arguments, and the kind of its values.
CONTINUOUS = [
    (
        """family Rayleigh(scale) [low=0, requires=scale > 0]
    function log_prob(x) = log(x) - 2 * log(scale) - square(x / scale) / 2
    function log_survival(x) = -square(x / scale) / 2
    function quantile(p) = scale * sqrt(-2 * log1p(-p))""",
        ("Rayleigh(1 + {})", "positive", "positive"),
    ),
    (
        """family SkewLogistic(center, shape=2) [requires=shape > 0]
    function log_prob(x)
        let z = x - center
        return log(shape) - z - (shape + 1) * softplus(-z)
    function log_cdf(x) = -shape * softplus(center - x)""",
        ("SkewLogistic({}, shape={})", "real positive", "real"),
    ),
    (
        """family Shifted(least, rate) [low=least]
    function log_prob(x) = log_prob(Exponential(rate), x - least)
    function log_cdf(x) = log_cdf(Exponential(rate), x - least)
    function log_survival(x) = log_survival(Exponential(rate), x - least)
    program draw
        sample excess <- Exponential(rate)
        return least + excess""",
        ("Shifted(-{}, {})", "positive chance", "positive"),
    ),
    (
        """family Power(shape) [low=0, high=1, requires=shape > 0]
    function log_prob(x) = log(shape) + (shape - 1) * log(x)""",
        ("Power({})", "positive", "chance"),
    ),
]
DISCRETE = [
    (
        """family Failures(p) [discrete, low=0, requires=0 < p < 1]
    function log_prob(x) = log(p) + x * log1p(-p)
    function log_survival(x) = (x + 1) * log1p(-p)""",
        ("Failures({})", "chance", "count"),
    ),
    (
        """family EitherRate(weight, rate) [discrete, low=0]
    function log_prob(x) = logaddexp(log(weight) + log_prob(Poisson(rate), x), log1p(-weight) + log_prob(Poisson(2), x))
    program draw
        sample is_first <- Bernoulli(weight)
        sample count <- Poisson(where(is_first, rate, 2))
        return count""",
        ("EitherRate({}, {})", "chance positive", "count"),
    ),
]


def _defined(writer, choices):
    definition, family = writer.pick(choices)
    if definition not in writer.header:
        writer.header.append(definition)
    return family


def sample(writer):
    writer.sample(_defined(writer, CONTINUOUS))


def observe(writer):
    writer.observe(family=_defined(writer, CONTINUOUS + DISCRETE))


def marginalize(writer):
    writer.marginalize(writer.call(_defined(writer, DISCRETE), ()))


def likelihood(writer):
    """A `score` that stands for an `observe`."""
    family, axes = _defined(writer, CONTINUOUS + DISCRETE), writer.pick([("N",), ("N", "K")])
    density = f"log_prob({writer.call(family, axes)}, {writer.column(family[2], axes)})"
    right = writer.pick([density, f"-{writer.whole(axes, 2)} ** 2"])
    writer.write("score", axes, f"= {right} [as=likelihood]")


def any_form(writer):
    writer.pick([sample, observe, observe, marginalize, likelihood])(writer)
