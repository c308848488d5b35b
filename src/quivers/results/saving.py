"""Save a result, and restore it. ArviZ's groups hold most arrays, and a JSON record says how they make a result.

The record holds the morphism as plain data: its sources, how they are combined, and its modules' weights.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeAlias

import numpy as np
import torch

from quivers import ir
from quivers.data import Dataset
from quivers.dsl import Program
from quivers.dsl.declare import Declarations
from quivers.dsl.loader import Functions
from quivers.dsl.programs import Definition
from quivers.errors import DataError, InferenceError
from quivers.files import replacing
from quivers.model.arrows import Arrow, Composition, Identity, Product, Space
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import bind_dataset
from quivers.results import netcdf
from quivers.results.calls import check_calls, record_calls
from quivers.results.draws import Draws, RunRecord
from quivers.results.export import ArvizGroups, attributes
from quivers.results.tidy import LabelledArray, LabelledArrays

_OWN_GROUP, ARRAY = "quivers", "$array"
_OPERATORS: dict[str, Callable[[Arrow, Arrow], Arrow]] = {">>": Composition, "@": Product}
# The last part says how the chains go on, if they can.
Restored: TypeAlias = tuple[Draws, RunRecord, Mapping[str, Any] | None]


def save(
    draws: Draws,
    run: RunRecord,
    path: str | os.PathLike[str],
    include: Sequence[str] | str,
    log_likelihood: bool | None,
    predictive: bool,
    chains: Mapping[str, Any] | None,
) -> None:
    export, model = ArvizGroups(draws, run), encode_morphism(draws.model)
    groups = export.build(include, log_likelihood, predictive)
    record = {
        "model": model,
        "dataset": fields_of(draws.binding.dataset),
        "run": fields_of(run),
        "chains": chains,
        "calls": record_calls(draws),
        "shape": draws.shape,
        "seed": draws.seed,
        "latents": {name: groups["posterior"][export.name(name)].values for name in draws.latents},
        "params": {name: groups["constant_data"][export.name(name)].values for name in draws.params},
    }
    source = "\n".join(file["source"] for file in model["files"])
    about: dict[str, Any] = attributes(draws, run) | {"quivers_format": netcdf.FORMAT, "source": source}
    groups[_OWN_GROUP] = _own_group(record, groups)
    with replacing(path) as temporary:
        netcdf.write(temporary, groups, about)


def restore(path: str | os.PathLike[str], functions: Functions) -> Restored:
    name = os.fspath(path)
    try:
        with netcdf.reading(name) as read:
            record = with_arrays(json.loads(read(f"{_OWN_GROUP}/record").tobytes()), read)
        return decode_result(record, functions)
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{name} is damaged: its parts do not fit together ({error!r}).") from error


def fields_of(record: Dataset | RunRecord) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _own_group(record: Mapping[str, Any], groups: Mapping[str, LabelledArrays]) -> LabelledArrays:
    """The record, and those of its arrays that no other group holds."""
    places = {id(each.values): f"{name}/{key}" for name, group in groups.items() for key, each in group.items()}
    own: LabelledArrays = {}

    def add(name: str, values: np.ndarray) -> str:
        own[name] = LabelledArray(values, {f"{name}_{dim}": np.empty(0) for dim in range(values.ndim)})
        return f"{_OWN_GROUP}/{name}"

    def reference(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return {ARRAY: places.get(id(value)) or add(f"array{len(own)}", value)}

    add("record", np.frombuffer(json.dumps(record, default=reference).encode(), np.uint8))
    return own


def with_arrays(value: Any, read: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, dict) and ARRAY in value:
        return read(value[ARRAY])
    if isinstance(value, dict):
        return {key: with_arrays(each, read) for key, each in value.items()}
    return tuple(with_arrays(each, read) for each in value) if isinstance(value, list) else value


def decode_result(record: Mapping[str, Any], functions: Functions) -> Restored:
    morphism = _decode_morphism(record["model"], functions)
    record = _from_format_1(record, morphism) if "groups" in record["dataset"] else record
    dataset = Dataset(**record["dataset"])
    dataset.dated, dataset.irregular = list(dataset.dated), list(dataset.irregular)
    _unstack(dataset, morphism)
    # They were checked when they were fitted, and a later, stricter rule must not lock them out.
    binding = bind_dataset(morphism, dataset, torch.device("cpu"), checked=False)
    _check_data(binding)
    chains, draws = record["shape"]

    def tensor(values: np.ndarray, count: int, axes: ir.Axes) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, np.float64).reshape(count, *ir.shape(axes)))

    model, params = binding.model, {}
    latents = {s.name: tensor(record["latents"][s.name], chains * draws, s.value.axes) for s in model.latents}
    for param in model.params:
        params[param.name] = tensor(record["params"][param.name], 1, param.value.axes)
        param.tensor.data = params[param.name][0].clone()
        param.labels.update(dataset.labels_on([axis.name for axis in param.value.axes], morphism.survey.needs.values()))
    morphism._constants = binding.learnt_constants() if model.params else ()
    found = Draws(binding, (chains, draws), latents, params, record["seed"])
    if calls := record.get("calls"):
        check_calls(found, calls)
    return found, RunRecord(**record["run"]), record.get("chains")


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


def _unstack(dataset: Dataset, morphism: Morphism) -> None:
    """Formats 1 and 2 hold the matrix of a `data` list, in place of the columns that it is made from."""
    for target in morphism.survey.objects.values():
        for design in (each for each in target.designs if dataset.axes.get(each.name) == each.axes):
            matrix, axes = dataset.values.pop(design.name), dataset.axes.pop(design.name)
            keys, listed = [entry[0].text for entry in design.entries], dataset.coordinates.get(target.name, ())
            for at, key in enumerate(map(str, listed) if set(listed) == set(keys) else keys):
                dataset.values.setdefault(key, matrix[..., at].copy())
                dataset.axes.setdefault(key, axes[:-1])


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


def encode_morphism(morphism: Morphism) -> dict[str, Any]:
    files: dict[int, Declarations] = {}
    arrow = _encode_arrow(morphism.arrow, files)
    # Where files give one name to different functions, the later ones are `name.2` and so on.
    functions: dict[str, Callable[..., Any]] = {}
    encoded = []
    for file in files.values():
        keys = {}
        for name, function in file.functions.items():
            if name in file.called:
                candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
                keys[name] = next(key for key in candidates if functions.setdefault(key, function) is function)
        imports = {spelt: list(files).index(id(imported)) for spelt, imported in file.imports.items()}
        encoded.append({"source": file.source, "path": file.path, "functions": keys, "imports": imports})
    modules = {key: _encode_module(key, each) for key, each in functions.items() if isinstance(each, torch.nn.Module)}
    return {"files": encoded, "arrow": arrow, "modules": modules}


def _decode_morphism(encoded: Mapping[str, Any], functions: Functions) -> Morphism:
    """The weights go into copies of the caller's modules, which stay as they were."""
    wanted = dict.fromkeys(key for file in encoded["files"] for key in file["functions"].values())
    if missing := [key for key in wanted if key not in functions]:
        example = ", ".join(f"{key!r}: ..." for key in missing)
        raise DataError(
            f"The saved program calls {', '.join(f'`{key}`' for key in missing)}, and a file holds no code.",
            hint=f"Pass the same again, as in `load_result(path, functions={{{example}}})`.",
        )
    modules = copy.deepcopy({key: functions[key] for key in encoded["modules"]})
    for key, module in modules.items():
        _load_module(key, module, encoded["modules"][key])
    given = {**functions, **modules}
    programs: list[Program] = []
    for file in encoded["files"]:
        called = {name: given[key] for name, key in file["functions"].items()}
        # Formats 1 and 2 have no imports.
        imports = {spelt: programs[at].declarations for spelt, at in file.get("imports", {}).items()}
        programs.append(Program.restored(file["source"], file["path"], called, imports))
    return Morphism(_decode_arrow(encoded["arrow"], programs))


def _add_file(file: Declarations, files: dict[int, Declarations]) -> None:
    """Each comes after all that it imports."""
    if id(file) not in files:
        for imported in file.imports.values():
            _add_file(imported, files)
        files[id(file)] = file


def _encode_arrow(arrow: Arrow, files: dict[int, Declarations]) -> dict[str, Any]:
    if isinstance(arrow, Definition):
        _add_file(arrow.file, files)
        return {"file": list(files).index(id(arrow.file)), "program": arrow.name}
    if isinstance(arrow, Identity):
        return {"identity": arrow.domain.components, "sizes": arrow.domain.sizes}
    assert isinstance(arrow, Composition | Product)
    parts = [_encode_arrow(part, files) for part in arrow.parts]
    return {"operator": ">>" if isinstance(arrow, Composition) else "@", "parts": parts, "inputs": arrow.inputs}


def _decode_arrow(encoded: Mapping[str, Any], programs: list[Program]) -> Arrow:
    if "program" in encoded:
        return programs[encoded["file"]][encoded["program"]].arrow
    if "identity" in encoded:
        return Identity(Space(encoded["identity"], encoded["sizes"]))
    parts = [_decode_arrow(part, programs) for part in encoded["parts"]]
    arrow = functools.reduce(_OPERATORS[encoded["operator"]], parts)
    arrow.inputs = encoded["inputs"]  # After an identity they depend on the bracketing, which is not kept.
    return arrow


def _encode_module(key: str, module: torch.nn.Module) -> dict[str, Any]:
    weights, types = {}, {}
    for name, tensor in module.state_dict().items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex() or tensor.is_sparse:
            raise InferenceError(f"`{key}` cannot be saved: its state `{name}` is not a dense tensor of real numbers.")
        is_short = tensor.is_floating_point() and tensor.element_size() < 4  # NetCDF has no such type.
        weights[name], types[name] = (tensor.float() if is_short else tensor).numpy(force=True), str(tensor.dtype)
    return {"weights": weights, "types": types, "training": [part.training for part in module.modules()]}


def _load_module(key: str, module: Any, state: Mapping[str, Any]) -> None:
    if not isinstance(module, torch.nn.Module):
        raise DataError(f"`{key}` was saved as an `nn.Module` with weights, but is a {type(module).__name__} here.")
    types = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    try:
        for name, tensor in module.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.to("cpu", types[state["types"].get(name, str(tensor.dtype))])
        module.load_state_dict({name: torch.from_numpy(values) for name, values in state["weights"].items()})
    except RuntimeError as error:
        raise DataError(f"The saved weights do not fit the module given as `{key}`.", hint=str(error)) from None
    for part, is_training in zip(module.modules(), state["training"], strict=False):
        part.training = is_training
