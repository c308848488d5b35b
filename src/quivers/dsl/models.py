"""What may be passed as a model."""

from __future__ import annotations

import os

from quivers.dsl import Program, load
from quivers.errors import InferenceError
from quivers.morphism import Morphism

Model = str | os.PathLike[str] | Program | Morphism


def as_morphism(model: Model) -> Morphism:
    if isinstance(model, str) and "\n" in model:
        raise InferenceError("The model is source text, where a path is expected.", hint="Pass `quivers.loads(text)`.")
    model = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Program | Morphism):
        raise InferenceError(f"The model must be a path, a program or a morphism, not a {type(model).__name__}.")
    return model.morphism if isinstance(model, Program) else model
