"""Save a result, and load it again. ArviZ's groups hold most arrays, and a JSON record says how they make a result."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from quivers import ir
from quivers.data import Dataset
from quivers.dsl.loader import Functions
from quivers.errors import DataError
from quivers.files import replacing
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import bind_dataset
from quivers.results import netcdf
from quivers.results.draws import Draws
from quivers.results.groups import Group, Layout, Variable, attributes
from quivers.results.recipe import describe, rebuild
from quivers.results.result import Result, Run

_OWN_GROUP, _ARRAY = "quivers", "$array"


def save(
    result: Result,
    path: str | os.PathLike[str],
    include: Sequence[str] | str,
    log_likelihood: bool | None,
    predictive: bool,
) -> None:
    layout, recipe = Layout(result), describe(result.model)
    groups = layout.groups(include, log_likelihood, predictive)
    record = {
        "model": recipe,
        "dataset": _fields(result.binding.dataset),
        "run": _fields(result.run),
        "shape": result.shape,
        "seed": result.seed,
        "latents": {name: groups["posterior"][layout.name(name)].values for name in result.latents},
        "params": {name: groups["constant_data"][layout.name(name)].values for name in result.params},
    }
    source = "\n".join(file["source"] for file in recipe["files"])
    about: dict[str, Any] = attributes(result) | {"quivers_format": netcdf.FORMAT, "source": source}
    groups[_OWN_GROUP] = _own_group(record, groups)
    with replacing(path) as temporary:
        netcdf.write(temporary, groups, about)


def load_result(path: str | os.PathLike[str], functions: Functions | None = None) -> Result:
    """Read what `result.save` wrote. No code in the file runs, so a program's `functions` must be passed again."""
    name = os.fspath(path)
    try:
        with netcdf.reading(name) as read:
            record = _decoded(json.loads(read(f"{_OWN_GROUP}/record").tobytes()), read)
        return _result(record, functions or {})
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{name} is damaged: its parts do not fit together ({error!r}).") from error


def _fields(record: Dataset | Run) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _own_group(record: Mapping[str, Any], groups: Mapping[str, Group]) -> Group:
    """The record, and those of its arrays that no other group holds."""
    places = {id(each.values): f"{name}/{key}" for name, group in groups.items() for key, each in group.items()}
    own: Group = {}

    def add(name: str, values: np.ndarray) -> str:
        own[name] = Variable(values, {f"{name}_{dim}": np.empty(0) for dim in range(values.ndim)})
        return f"{_OWN_GROUP}/{name}"

    def encoded(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return {_ARRAY: places.get(id(value)) or add(f"array{len(own)}", value)}

    add("record", np.frombuffer(json.dumps(record, default=encoded).encode(), np.uint8))
    return own


def _decoded(value: Any, read: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, dict):
        return read(value[_ARRAY]) if _ARRAY in value else {key: _decoded(each, read) for key, each in value.items()}
    return tuple(_decoded(each, read) for each in value) if isinstance(value, list) else value


def _result(record: Mapping[str, Any], functions: Functions) -> Result:
    morphism = rebuild(record["model"], functions)
    record = _from_format_1(record, morphism) if "groups" in record["dataset"] else record
    dataset = Dataset(**record["dataset"])
    dataset.dated, dataset.irregular = list(dataset.dated), list(dataset.irregular)
    # They were checked when they were fitted, and a later, stricter rule must not lock them out.
    binding = bind_dataset(morphism, dataset, torch.device("cpu"), checked=False)
    _check_data(binding)
    chains, draws = record["shape"]

    def tensor(values: np.ndarray, count: int, axes: ir.Axes) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, np.float64).reshape(count, *ir.shape(axes)))

    model, params = binding.model, {}
    latents = {s.name: tensor(record["latents"][s.name], chains * draws, s.value.axes) for s in model.latents}
    for param in model.params:
        name = param.value.node.attr
        params[name] = tensor(record["params"][name], 1, param.value.axes)
        param.tensor.data = params[name][0].clone()
        param.labels.update(dataset.labels_on([axis.name for axis in param.value.axes], morphism.survey.needs.values()))
    return Result(Draws(binding, (chains, draws), latents, params, record["seed"]), Run(**record["run"]))


def _from_format_1(record: Mapping[str, Any], morphism: Morphism) -> dict[str, Any]:
    """It keeps the order of its labels, and its log likelihoods. Only text identified its rows."""
    fields = record["dataset"]
    indexes = {key: need.indexes for key, need in morphism.survey.needs.items() if need.indexes}
    coordinates = fields["coordinates"]
    rows = [name for name, labels in coordinates.items() if isinstance(labels[0], str) and name not in indexes.values()]
    dataset = {name: fields[name] for name in ("values", "axes", "sizes", "coordinates", "dated")} | {
        "indexes": indexes,
        "levels": fields["groups"],
        "identities": {name: coordinates[name] for name in rows},
        "identified_by": dict.fromkeys(rows, ""),
    }
    return {**record, "dataset": dataset, "run": record["run"] | {"sums_shared_indices": False}}


def _check_data(binding: Binding) -> None:
    """Native code trusts the data's shapes and indices, which this time have not come through `align`."""
    dataset = binding.dataset
    for key, axes in binding.instance.data_axes.items():
        values, need = dataset.values[key], binding.morphism.survey.needs[key]
        if values.shape != ir.shape(axes):
            raise ValueError(f"`{key}` has the wrong shape")
        count = dataset.sizes.get(dataset.indexes.get(key, "")) or len(dataset.levels.get(key, ())) or None
        if count is not None and not (((values >= 0) & (values < count)) | (np.isnan(values) & need.observed)).all():
            raise ValueError(f"the index `{key}` is out of range")
