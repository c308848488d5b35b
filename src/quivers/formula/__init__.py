"""A formula, as lme4 and brms spell it, becomes the source of a program."""

from quivers.formula.drafting import draft, with_program

__all__ = ["draft", "with_program"]
