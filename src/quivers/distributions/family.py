"""A family as programs see it: its traits, and the matching of arguments to its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from quivers.distributions.law import Law, Parameter
from quivers.errors import CheckError, nearest


class Family:
    """`event_rank` counts the value's event axes. With `categories`, the value indexes an axis of the parameters."""

    def __init__(self, law: type[Law]) -> None:
        self.law, self.name = law, law.__name__
        self.discrete, self.proper, self.event_rank = law.discrete, law.proper, law.event_rank
        self.categories, self.has_marginals = law.categories, law.has_marginals
        self._declared = law.declared()
        self.forms = law.forms or (tuple(self._declared),)

    def __repr__(self) -> str:
        return f"<family {self.name}>"

    def parameters(self, positional: int, keywords: Sequence[str]) -> list[Parameter]:
        """The parameter that each argument fills, positional ones first."""
        usage = "Write " + " or ".join(f"`{self.name}({self._spelled(form)})`" for form in self.forms) + "."
        most = len(self.forms[0])
        if positional > most:
            takes = f"{most or 'no'} argument{'s' * (most != 1)}"
            raise CheckError(f"`{self.name}` takes {takes}, but is given {positional + len(keywords)}", hint=usage)
        names = list(self.forms[0][:positional])
        for keyword in keywords:
            if keyword not in self._declared:
                hint = nearest(keyword, self._declared) or usage
                raise CheckError(f"`{self.name}` has no parameter `{keyword}`", hint=hint)
            if keyword in names:
                raise CheckError(f"`{self.name}` is given `{keyword}` twice", hint=usage)
            names.append(keyword)
        forms = [form for form in self.forms if set(names) <= set(form)]
        if not forms:
            rivals = [name for name in names if not all(name in form for form in self.forms)]
            raise CheckError(f"`{self.name}` cannot take {_listed(rivals)} together", hint=usage)
        missing = [name for name in forms[0] if name not in names and self._declared[name].default is None]
        if missing:
            raise CheckError(f"`{self.name}` is missing {_listed(missing)}", hint=usage)
        return [self._declared[name] for name in names]

    def _spelled(self, form: Sequence[str]) -> str:
        return ", ".join(name if name in self.forms[0] else f"{name}=..." for name in form)


def _listed(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
