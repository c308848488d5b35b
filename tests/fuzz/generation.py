"""Write a random program that is usually valid, with data for it."""

import functools
import itertools

import numpy as np

from quivers.dsl.builtins import BUILTINS, ElementwiseFunction
from quivers.dsl.options import OPTIONS

from fuzz import arrays, designs, differential_equations, functions, neighbours, own_families, recurrences, smooths

# Around the vector widths, and past the lengths at which stages, merging and tiles begin.
ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33, 64, 70, 129, 260]
# These get arguments between 0 and 1, where they are real and moderate. The offsets keep all functions off their jumps.
RESTRICTED = {"sqrt", "log", "log2", "log10", "log1p", "logit", "lgamma", "tan", "asin", "acos", "pow"}
UNIT_ARGUMENT, ANY_ARGUMENT = "0.123 + 0.7 * sigmoid({})", "0.123 + 2 * tanh({})"
CALLS = [
    f"{name}({', '.join([UNIT_ARGUMENT if name in RESTRICTED else ANY_ARGUMENT] * function.arity)})"
    for name, function in BUILTINS.items()
    if isinstance(function, ElementwiseFunction) and function.arity
]
# Operators, and combinations that the compiler rewrites or must guard. Each keeps moderate values moderate.
COMBINATIONS = [
    *("{} + {}", "{} - {}", "{} * {}", "-{}", "{} / (1 + {} ** 2)", "{} / exp(tanh({}))", "log1p(exp(tanh({})))"),
    *("sqrt(1 + square({}))", "where({} > 0.123, {}, {})", "({} + 0.123) % 1.7", "logit(sigmoid({}))"),
    *("log(sigmoid({}) * exp(tanh({})))", "softplus({}) ** tanh({})", "{} * ({} < 0.123)", "1 - sigmoid({})"),
    *("where({0} > 0.123, log({0}) * {1}, 0.7)", "(log({0}) > {1})", "where({0} > 3, sqrt({0} - 3) * {1}, 0)"),
    "log_prob(Logistic({}, 2), {})",
    "log_cdf(Normal(tanh({}), 2), tanh({}))",
    "log_survival(Poisson(exp(tanh({} + {}))), 2)",
]
KINDS = {
    "real": ["{}"],
    "positive": ["exp(tanh({}))", "0.1 + softplus({})", "1.5"],
    "chance": ["sigmoid({})", "normal_cdf(tanh({}))", "0.3"],
}
# A call, the kinds of its arguments, and the kind of its values.
CONTINUOUS = [
    *((f"{name}({{}}, {{}})", "real positive", "real") for name in ("Normal",) * 5 + ("Cauchy", "Laplace", "Logistic")),
    *((f"{name}({{}})", "positive", "positive") for name in ("HalfNormal", "HalfCauchy", "Exponential", "Chi2")),
    *((f"{name}({{}}, {{}})", "positive positive", "positive") for name in ("Gamma", "InverseGamma", "Weibull")),
    ("StudentT({}, {}, {})", "positive real positive", "real"),
    ("Gumbel(tanh({}), 1 + {})", "real positive", "real"),
    ("SkewNormal({}, {}, tanh({}))", "real positive real", "real"),
    ("ExGaussian({}, {}, {})", "real positive positive", "real"),
    ("GeneralizedExtremeValue(tanh({}), 2 + {}, 0.02 * tanh({}))", "real positive real", "real"),
    ("GeneralizedPareto(0, {}, {})", "positive chance", "positive"),
    *((f"{name}({{}}, {{}})", "positive positive", "positive") for name in ("InverseGaussian", "LogLogistic")),
    ("Gamma(mean={}, shape={})", "positive positive", "positive"),
    ("Beta(mean=sigmoid(tanh({})), precision={})", "real positive", "chance"),
    ("VonMises({}, {})", "real positive", "real"),
    ("Uniform(-5 - {}, 5 + {})", "positive positive", "real"),
    ("HalfStudentT({}, {})", "positive positive", "positive"),
    ("LogNormal({}, {})", "real positive", "positive"),
    ("Pareto(0.01 * {}, {})", "chance positive", "positive"),
    ("Beta({}, {})", "positive positive", "chance"),
]
DISCRETE = [
    ("Bernoulli({})", "chance", "flag"),
    ("Bernoulli(logits={})", "real", "flag"),
    ("Binomial(7, {})", "chance", "count"),
    ("BetaBinomial({}, {}, 7)", "positive positive", "count"),
    ("Poisson({})", "positive", "count"),
    ("ZeroInflatedPoisson({}, {})", "positive chance", "count"),
    ("NegativeBinomial(mean={}, dispersion={})", "positive positive", "count"),
    ("Geometric({})", "chance", "count"),
    ("OrderedLogistic({}, [-1, 0, 0.5, 1 + {}])", "real positive", "count"),
    ("OrderedProbit({}, [-1, 0, 0.5, 1 + {}])", "real positive", "count"),
    ("Categorical(logits=[0, 1, {}, {}, -1])", "real real", "count"),
]
CENSORING = [name for name, kind in OPTIONS.items() if kind.censors]
SHAPES = [(), (), ("N",), ("N",), ("N",), ("K",), ("J",), ("N", "K"), ("J", "K"), ("K", "N"), ("K", "K'")]


class Writer:
    def __init__(self, random):
        self.random = random
        self.sizes = {
            "N": self.pick(ROWS),
            "K": self.pick([1, 2, 2, 3, 3, 4, 5, 9, 16]),
            "J": self.pick([1, 3, 3, 8, 17]),
        }
        self.sizes["K'"] = self.sizes["K"]
        self.order = [str(axis) for axis in random.permutation(list("NKJ"))]
        self.header, self.lines, self.data, self.axes_of = [], [], {}, {}
        # The values in scope, with their axes; and whether data repeat, so that rows merge.
        self.scope, self.repeats = [], self.chance(0.3)
        self.names, self.indent = (f"v{n}" for n in itertools.count()), "    "

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, kind, axes):
        shape = [self.sizes[axis] for axis in axes]
        if kind in self.sizes or kind in ("flag", "count"):
            return self.random.integers(0, {"flag": 2, "count": 5, **self.sizes}[kind], shape)
        x = self.random.choice([-0.7, 0.0, 1.3], shape) if self.repeats else self.random.normal(size=shape)
        return {"real": x, "positive": np.exp(x), "chance": 1 / (1 + np.exp(x))}[kind]

    def column(self, kind, axes):
        """A name from the data. An axis as its kind makes it an index."""
        if (kind, axes) not in self.axes_of or self.chance(0.2):
            name = self.axes_of[kind, axes] = next(self.names)
            self.data[name] = self.values(kind, axes)
            if self.chance(0.9):
                self.header.append(f"data {name} : {' * '.join(axes) or 'Real'}")
        return self.axes_of[kind, axes]

    def expression(self, axes, depth=2):
        """It lies on some of these axes."""
        if not depth or self.chance(0.15):
            known = [name for name, own in self.scope if set(own) <= set(axes)]
            if known and self.chance(0.7):
                return self.pick(known + known[-2:])
            return self.column("real", axes[: self.random.integers(1, 3)]) if axes and self.chance(0.8) else "0.7"
        if self.chance(0.6):
            form = self.pick(CALLS if self.chance(0.3) else COMBINATIONS + COMBINATIONS[:3] * 5)
            return f"({form.format(*(self.expression(axes, depth - 1) for _ in range(form.count('{}') or 2)))})"
        return f"({self.across(axes, depth - 1)})"

    def whole(self, axes, depth):
        """It lies on all of these axes."""
        known = [name for name, own in self.scope if set(own) == set(axes)]
        base = self.pick(known) if known and self.chance(0.7) else self.column("real", axes)
        return f"({base} {self.pick('+*')} {self.expression(axes, depth)})"

    def across(self, axes, depth):
        plain = tuple(axis for axis in axes if axis != "K'")
        other = self.pick([axis for axis in "NKJ" if axis not in axes] or [None])
        own, choice = self.pick(plain or [None]), self.random.integers(11)
        if choice == 0 and own:
            return f"{self.pick(['cumsum', 'softmax'])}(tanh({self.whole(plain, depth)}), {own})"
        if choice == 1 and "K" in axes:
            matrix = f"exp(-(K - K') ** 2 * sigmoid({self.expression((), depth)})) + (K == K')"
            form = self.pick(["cholesky({}) @ {}", "solve_lower({}, {})", "solve_upper({}, {})"])
            return form.format(matrix, self.whole(("K",), depth))
        if choice == 2 and "K'" in axes:
            return f"{self.whole(('K',), depth)}'"
        if choice == 7 and own:
            pair = sorted(("J", "K"), key=self.order.index)
            return f"{self.whole(tuple(pair), depth)}[{', '.join(self.column(axis, (own,)) for axis in pair)}]"
        if choice == 8 and {"N", "K"} <= set(axes):
            rows = (
                self.whole(("J", "K"), depth)
                if self.order.index("J") < self.order.index("K")
                else self.column("real", ("J", "K"))
            )
            return self.pick([f"{rows}[{self.column('J', ('N',))}]", f"{self.column('real', ('N', 'J'))} @ {rows} / 9"])
        if not other:
            return self.expression(axes, depth)
        if choice in (3, 4) and own:
            return f"{self.whole((other,), depth)}[{self.column(other, (own,))}]"
        if choice == 5:
            return f"{self.whole((other,), depth)}[{self.pick([0, self.sizes[other] - 1])}]"
        if choice == 6 and own:
            return f"{self.column('real', (own, other))} @ {self.whole((other,), depth)} / {self.sizes[other]}"
        name = self.pick(["mean", "mean", "max", "min", "logsumexp", "sum", "prod", "var"])
        inner = self.whole((*plain[:1], other), depth)
        return f"{name}({f'tanh({inner}) / 2' if name in ('sum', 'prod') else inner}, {other})"

    def call(self, family, axes, extra=""):
        form, kinds, _ = family
        arguments = (self.pick(KINDS[kind]).format(self.expression(axes) + extra) for kind in kinds.split())
        return form.format(*arguments)

    def write(self, keyword, axes, right, name=None):
        name = name or next(self.names)
        self.lines.append(f"{self.indent}{keyword} {name}{' : ' * bool(axes)}{' * '.join(axes)} {right}")
        return name

    def by(self, axes):
        return f" [by={self.column('J', ('N',))}]" if axes[-1:] == ("N",) and self.chance(0.3) else ""

    def sample(self, family=None):
        axes, family, name = self.pick(SHAPES), family or self.pick(CONTINUOUS), next(self.names)
        extra = f" + (0 then tanh(prev({name})))" if axes and self.chance(0.15) else ""
        options = self.pick(["", "", "", "", " [low=0.1]", " [high=0.8]", f" [low=sigmoid({self.expression(axes)})]"])
        call = self.call(family, axes, extra) + options + self.by(axes)
        if axes and self.chance(0.1):
            call = self.call(family, ()) + " [ordered]"
        elif axes and self.chance(0.1):
            call = self.call(CONTINUOUS[0], axes) + " [sum_to_zero]"
        elif axes[-1:] == ("K",) and self.chance(0.4):
            call = self.pick([f"Dirichlet(exp(tanh({self.expression(axes)})))", self.multivariate(axes)])
        elif axes == ("K", "K'") and self.chance(0.7):
            call = self.pick(["LKJCholesky(2)", "Wishart(12, 0.1 * (K == K'))"])
        self.scope.append((self.write("sample", axes, f"<- {call}", name), axes))

    def multivariate(self, axes):
        keyword = self.pick(["", "precision_matrix="])
        matrix = f"exp(-abs(K - K')) + (K == K') * softplus({self.expression(())})"
        start = self.pick(["MultivariateNormal("] * 3 + ["MultivariateStudentT(4, "])
        return f"{start}{self.expression(axes)}, {keyword}{matrix})"

    def let(self):
        axes, name = self.pick(SHAPES), next(self.names)
        right = self.expression(axes, 3)
        if axes and self.chance(0.5):
            lag = self.pick([1, 1, 2, 9])
            step = self.pick(["0.5 * {}", "sin({})", f"tanh({self.expression(axes)}) * {{}}"])
            right = f"{self.expression(axes)} then " * lag + f"{right} + {step.format(f'prev({name}, {lag})')}"
        self.scope.append((self.write("let", axes, f"= {right}{self.by(axes)}", name), axes))

    def coupled(self):
        """Two recurrences that read each other, and may mix the elements of a row."""
        axes, first, second = self.pick([("N",), ("K", "N"), ("J", "K")]), next(self.names), next(self.names)
        mixing = self.pick(["{}", "softmax({0}, {1})", "logsumexp({0}, {1})", "cumsum({0}, {1}) / 9"][: len(axes) ** 2])
        past, by = mixing.format(f"prev({second})", axes[0]), self.by(axes)
        # A gain above 1 would be chaotic, and then rounding alone would part the lowerings.
        start, gain = self.expression(axes), f"tanh({self.expression(axes)})"
        self.write("let", axes, f"= {start} then sin({past}) * {gain}{by}", first)
        self.write(
            "let", axes, f"= {self.pick([first, f'0 then prev({first})'])} + {self.expression(axes)}{by}", second
        )
        self.scope += [(first, axes), (second, axes)]

    def linear(self):
        """A Gaussian linear model, which is reduced by QR."""
        axes, name = self.pick([("N",), ("N",), ("N", "K")]), next(self.names)
        terms = [
            f"{self.expression(axes[1:], 1)} * {self.column('real', ('N',))}",
            f"{self.whole(('J',), 1)}[{self.column('J', ('N',))}] * {self.pick(['1', self.column('real', ('N',))])}",
            f"log({self.whole(('J',), 0)} + 9 * (J < 1))[0 * {self.column('count', ('N',))}]",
            f"{self.column('real', ('N', 'J'))} @ {self.whole(('J',), 1)}",
            f"where({self.column('flag', ('N',))}, {self.expression((), 0)}, {self.expression((), 0)})",
        ]
        mean = " - ".join(self.pick(terms) for _ in range(self.random.integers(1, 4)))
        scale = self.pick(["1", self.column("positive", ("N",)), f"exp({self.expression(axes[1:], 1)})"])
        self.observed(name, "real", axes, f"Normal({mean}, {scale})")

    def score(self):
        axes = self.pick(SHAPES)
        self.write("score", axes, f"= -{self.expression(axes, 3)} ** 2")

    def param(self):
        axes = self.pick([(), ("K",), ("J",)])
        self.scope.append((self.write("param", axes, "= 0.3"), axes))

    def observe(self, axes=None, extra="", family=None):
        axes = self.pick([("N",), ("N",), *SHAPES]) if axes is None else axes
        family, name = family or self.pick(self.pick([CONTINUOUS, CONTINUOUS[:1], DISCRETE])), next(self.names)
        if axes and self.chance(0.15):
            extra += self.pick([f" + tanh(prev({name}))", f" + (0 then tanh(prev({name}, 1)))"])
        call, kind = self.call(family, axes, extra), family[2]
        if axes[-1:] == ("K",) and self.chance(0.3):
            call, kind = self.multivariate(axes), "real"
        elif self.chance(0.15):
            call += f" [{self.pick(CENSORING)}={self.column('flag', axes)}]"
        elif self.chance(0.1):
            call += self.pick([" [high=50]", " [low=-9, high=60]"])
        elif self.chance(0.15):
            chance, weights = f"sigmoid({self.expression(axes)})", self.column("count", axes)
            options = [f"zero_inflated={chance}", f"hurdle={chance}", f"weights={weights}"]
            call += f" [{self.pick([*options, f'interval_end={name} + {weights}'])}]"
        is_transformed = family is CONTINUOUS[0] and "Multivariate" not in call and self.chance(0.2)
        self.observed(name, kind, axes, call, self.transform(name, axes) if is_transformed else name)

    def transform(self, name, axes):
        """One that maps the whole line onto itself, so that any data and any draw suit it."""
        shift, scale = f"tanh({self.expression(axes)})", f"exp(tanh({self.expression(())}))"
        return self.pick([f"-sinh({name} / 9)", f"({name} - {shift}) / {scale}", f"log(2 ** ({name} / 9))"])

    def observed(self, name, kind, axes, call, target=None):
        self.data[name] = self.values(kind, axes)
        if self.chance(0.25):
            gaps = self.random.random(np.shape(self.data[name])[self.pick([0, 0, 1]) :]) < 0.25
            self.data[name] = np.where(gaps, np.nan, self.data[name])
        self.write("observe", axes, f"<- {call}{self.by(axes)}", target or name)

    def marginalize(self, call=None):
        over, name, values = self.pick([(), ("N",), ("N",), ("J",)]), next(self.names), self.pick("KKJ")
        past = f" + (0 then prev({name}) == {values})" if over and values not in over and self.chance(0.4) else ""
        weights = self.whole((values,), 1) if values in over else self.whole((*over, values), 1)
        options = f" [over={over[0]}]{self.by(over)}" if over else ""
        call = call or self.pick([f"Categorical(logits={weights}{past})"] * 3 + ["Categorical(uniform)", "Poisson(2)"])
        self.write("marginalize", (values,), f"<- {call}{options}", name)
        index = f"{name}[{self.column('J', ('N',))}]" if over == ("J",) else name
        rows = self.pick(["{}", "{}", "log({} - 1)"]).format(self.column("count", ("N",)))
        test = f"({rows} {self.pick(['<', '<=', '>', '>='])} {index})"
        uses = [f"{self.whole((values,), 1)}[{index}]", f"{index} / 9", f"{test} * {self.expression(())}"]
        scope, self.indent = self.scope[:], self.indent + "    "
        self.observe(("N",), f" + {self.pick(uses)}")
        if len(self.indent) < 12 and self.chance(0.3):
            self.scope.append((f"({self.pick(uses)})", ("N",)))
            self.pick([self.marginalize, self.observe, self.let, self.linear])()
        self.scope, self.indent = scope, self.indent[4:]

    def call_program(self):
        self.header += [
            f"program {(callee := next(self.names))}(u) : K -> K",
            "    sample w : K <- Normal(u, 1)",
            "    return w * u",
        ]
        if self.chance(0.5):
            self.header.append(f"define {callee}_twice = {callee} >> {callee}")
            callee += "_twice"
        self.scope.append((self.write("sample", (), f"<- {callee}({self.whole(('K',), 1)})"), ("K",)))


def generated(random):
    writer = Writer(random)
    statements = [writer.sample, writer.let, writer.observe, writer.marginalize] * 3
    statements += [writer.score, writer.param, writer.call_program, *[writer.coupled, writer.linear] * 2]
    statements += [functools.partial(form, writer) for form in (recurrences.windowed, recurrences.coupled_across_axes)]
    statements += [functools.partial(form, writer) for form in (arrays.any_form, own_families.any_form)] * 3
    statements += [functools.partial(form, writer) for form in (designs.design_matrix, designs.spline)]
    statements.append(functools.partial(differential_equations.any_form, writer))
    statements.append(functools.partial(neighbours.spatial_field, writer))
    statements += [functools.partial(form, writer) for form in (functions.function, functions.library)] * 2
    statements.append(functools.partial(smooths.smooth_term, writer))
    for statement in (writer.sample, *(writer.pick(statements) for _ in range(random.integers(4))), writer.observe):
        statement()
    rows = writer.sizes["N"] if writer.chance(0.7) else ""
    objects = [f"object {name} : FinSet {rows if name == 'N' else writer.sizes[name]}" for name in writer.order]
    signature = writer.pick(["", " : Unit -> Unit"])
    lines = [*objects, *writer.header, f"program p{signature}", *writer.lines, "export p"]
    return "\n".join(lines), writer.data
