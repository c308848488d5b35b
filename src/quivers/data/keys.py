"""Which key of the data each name of a program reads."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from quivers.data.column import show_some
from quivers.data.containers import is_frame
from quivers.data.needs import Need
from quivers.errors import DataError, nearest


def keys_of(data: Any) -> Collection[Any]:
    if isinstance(data, Mapping):
        return data.keys()
    if data is None:
        return ()
    if is_frame(data):
        return list(data.columns)
    raise DataError(
        f"The data must be a dict or a DataFrame, not {type(data).__name__}.",
        hint='Give each value its name in the program, as in {"y": values}.',
    )


def names_read(needs: Sequence[Need]) -> list[str]:
    return list(dict.fromkeys(name for need in needs for name in need.columns or (need.name,)))


def match_keys(names: Collection[str], keys: Collection[Any]) -> dict[str, str]:
    """The key for each name that has one: itself, or else the only key that differs just in case or punctuation."""
    matched = {}
    for name in names:
        found = [name] if name in keys else _lookalikes(name, names, keys)
        if len(found) == 1:
            matched[name] = found[0]
    return matched


def missing_key(name: str, need: Need, names: Collection[str], keys: Collection[Any]) -> DataError:
    hint: str | None
    if lookalikes := _lookalikes(name, names, keys):
        hint = f"It could be any of {show_some(lookalikes)}. Rename one to `{name}`."
    elif name in ("pi", "inf") and not need.observed:
        hint = f"The constant is written `{name}()`."
    else:
        unread = [key for key in keys if isinstance(key, str) and key not in names]
        hint = nearest(name, [*need.similar, *(key if key.isidentifier() else _as_name(key) for key in unread)])
    listing = f"The data have {show_some(list(keys))}." if keys else "No data were given."
    return DataError(f"The data have no `{name}`.", need.span, hint or listing)


def _as_name(key: str) -> str:
    """`Yield (t/ha)` is `yield_t_ha`."""
    return "_".join(re.findall(r"\w+", key)).casefold()


def _lookalikes(name: str, names: Collection[str], keys: Collection[Any]) -> list[str]:
    free = [key for key in keys if isinstance(key, str) and (key.strip() == name or key.strip() not in names)]
    folded = name.casefold()
    return [key for key in free if key.strip().casefold() == folded] or [key for key in free if _as_name(key) == folded]
