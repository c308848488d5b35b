"""What the commands share: their kinds of argument, and JSON output."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def echo_json(value: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(_with_nulls(value), indent=indent))


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
