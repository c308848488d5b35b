"""The axes of one name: those that the program states, or the only ones that fit its rank."""

from __future__ import annotations

from itertools import combinations

from quivers.data.needs import Need
from quivers.errors import DataError


def object_of(axis: str) -> str:
    return axis.rstrip("'")


def choose_axes(need: Need, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """An axis for each dimension of `shape`, except for trailing dimensions of 1 that no use expects."""
    if need.axes is not None:
        stated = need.axes[:-1] if need.columns else need.axes
        if _rank(shape, len(stated)) != len(stated):
            wanted = f"lies on {_product(stated)}" if stated else "is a single number in the program"
            hint = f"Declare its axes, as in `observe {name} : Row <- ...`." if need.observed and not stated else None
            raise DataError(f"`{name}` {wanted}, but the data give {_describe(shape)}.", hint=hint)
        return stated

    plain = _without_spare_copies(need)
    if need.takes_extra_axes and len(shape) > len(plain):
        return plain + tuple(f"{need.name}.{extra}" for extra in range(len(plain), len(shape)))
    rank = _rank(shape, len(plain))
    readings = [axes for axes in combinations(need.expected, rank) if not axes or set(need.required) <= set(axes)]
    if not readings:
        if rank < len(need.required):
            raise DataError(f"`{name}` must lie on {_product(need.required)}, but the data give {_describe(shape)}.")
        allowed = f"at most {_product(need.expected)}" if need.expected else "only a single number"
        hint = f"Declare the axes of the statement that reads it, or its own: `data {name} : ...`."
        raise DataError(f"The uses of `{name}` allow {allowed}, but the data give {_describe(shape)}.", hint=hint)
    spares = {axes: sum(axis.endswith("'") or axis in need.spare for axis in axes) for axes in readings}
    readings = [axes for axes in readings if spares[axes] == min(spares.values())]
    if len(readings) > 1:
        lines = "".join(f"\n    data {name} : {' * '.join(axes)}" for axes in readings)
        raise DataError(
            f"`{name}` has {_describe(shape)}, and could lie on {' or '.join(map(_product, readings))}.",
            hint=f"Say which, with one of these lines above the program:{lines}",
        )
    return readings[0]


def _without_spare_copies(need: Need) -> tuple[str, ...]:
    return tuple(
        axis
        for axis in need.expected
        if axis == object_of(axis) or axis in need.required or object_of(axis) not in need.expected
    )


def _rank(shape: tuple[int, ...], expected: int) -> int:
    rank = len(shape)
    while rank > expected and shape[rank - 1] == 1:
        rank -= 1
    return rank


def _product(axes: tuple[str, ...]) -> str:
    return f"`{' * '.join(axes)}`"


def _describe(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"{shape[0]} value{'s' * (shape[0] != 1)} in one dimension"
    return f"shape {shape}" if shape else "a single value"
