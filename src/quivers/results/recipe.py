"""A morphism as plain data: the sources that it comes from, how they are combined, and its modules' weights."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quivers.dsl import Program
from quivers.dsl.declare import Declarations
from quivers.dsl.loader import Definition, Functions
from quivers.errors import DataError, InferenceError
from quivers.model.arrows import Arrow, Composition, Identity, Product, Space
from quivers.morphism import Morphism
from quivers.syntax.parser import Source

_OPERATORS: dict[str, Callable[[Arrow, Arrow], Arrow]] = {">>": Composition, "@": Product}


def describe(morphism: Morphism) -> dict[str, Any]:
    files: dict[int, Declarations] = {}
    arrow = _describe_arrow(morphism.arrow, files)
    # Where files give one name to different functions, the later ones are `name.2` and so on.
    functions: dict[str, Callable[..., Any]] = {}
    described = []
    for file in files.values():
        code, keys = Source(file.source, file.path).code, {}
        for name, function in file.functions.items():
            if re.search(rf"\b{re.escape(name)}\s*\(", code):
                candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
                keys[name] = next(key for key in candidates if functions.setdefault(key, function) is function)
        described.append({"source": file.source, "path": file.path, "functions": keys})
    modules = {key: _state(key, each) for key, each in functions.items() if isinstance(each, torch.nn.Module)}
    return {"files": described, "arrow": arrow, "modules": modules}


def rebuild(recipe: Mapping[str, Any], functions: Functions) -> Morphism:
    """The weights go into copies of the caller's modules, which stay as they were."""
    wanted = dict.fromkeys(key for file in recipe["files"] for key in file["functions"].values())
    if missing := [key for key in wanted if key not in functions]:
        example = ", ".join(f"{key!r}: ..." for key in missing)
        raise DataError(
            f"The saved program calls {', '.join(f'`{key}`' for key in missing)}, and a file holds no code.",
            hint=f"Pass the same again, as in `load_result(path, functions={{{example}}})`.",
        )
    modules = copy.deepcopy({key: functions[key] for key in recipe["modules"]})
    for key, module in modules.items():
        _restore(key, module, recipe["modules"][key])
    given = {**functions, **modules}
    programs = [
        Program(file["source"], file["path"], {name: given[key] for name, key in file["functions"].items()})
        for file in recipe["files"]
    ]
    return Morphism(_rebuild_arrow(recipe["arrow"], programs))


def _describe_arrow(arrow: Arrow, files: dict[int, Declarations]) -> dict[str, Any]:
    if isinstance(arrow, Definition):
        files.setdefault(id(arrow.file), arrow.file)
        return {"file": list(files).index(id(arrow.file)), "program": arrow.name}
    if isinstance(arrow, Identity):
        return {"identity": arrow.domain.components, "sizes": arrow.domain.sizes}
    assert isinstance(arrow, Composition | Product)
    parts = [_describe_arrow(part, files) for part in arrow.parts]
    return {"operator": ">>" if isinstance(arrow, Composition) else "@", "parts": parts, "inputs": arrow.inputs}


def _rebuild_arrow(described: Mapping[str, Any], programs: list[Program]) -> Arrow:
    if "program" in described:
        return programs[described["file"]][described["program"]].arrow
    if "identity" in described:
        return Identity(Space(described["identity"], described["sizes"]))
    parts = [_rebuild_arrow(part, programs) for part in described["parts"]]
    arrow = functools.reduce(_OPERATORS[described["operator"]], parts)
    arrow.inputs = described["inputs"]  # After an identity they depend on the bracketing, which is not kept.
    return arrow


def _state(key: str, module: torch.nn.Module) -> dict[str, Any]:
    weights, types = {}, {}
    for name, tensor in module.state_dict().items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex() or tensor.is_sparse:
            raise InferenceError(f"`{key}` cannot be saved: its state `{name}` is not a dense tensor of real numbers.")
        is_short = tensor.is_floating_point() and tensor.element_size() < 4  # NetCDF has no such type.
        weights[name], types[name] = (tensor.float() if is_short else tensor).numpy(force=True), str(tensor.dtype)
    return {"weights": weights, "types": types, "training": [part.training for part in module.modules()]}


def _restore(key: str, module: Any, state: Mapping[str, Any]) -> None:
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
