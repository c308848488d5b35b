"""The mean-field normal guide: an independent normal for each unconstrained coordinate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.errors import InferenceError, nearest
from quivers.inference.draws import Draws
from quivers.inference.mean_field import reparameterise
from quivers.inference.nuts.kernel import require_count
from quivers.inference.posterior import Posterior, check_model
from quivers.inference.randomness import seed_from_torch
from quivers.inference.starts import choose_starts
from quivers.morphism import Binding, Morphism
from quivers.morphism.module import size_from_state

_FIRST_SCALE, _SCALE_ROUNDS, _SCALE_PAIRS = 0.1, 12, 8


class AutoNormalGuide(torch.nn.Module):
    """It starts, when it first meets data, at the best of many candidates, with scales that suit the density there.

    Its one parameter holds a row of locations and a row of log scales: an optimiser pays for each tensor. Both count
    in `units`, so that one learning rate also moves a latent whose scale is in the thousands.
    """

    units: Tensor

    def __init__(self, model: Morphism, observed_names: Iterable[str] | None = None) -> None:
        super().__init__()
        observed = {site.name for site in check_model(model).outline.of_kind("observed")}
        for name in [observed_names] if isinstance(observed_names, str) else observed_names or ():
            if name not in observed:
                hint = nearest(name, observed) or "To fix a latent at given values, change its `sample` to `observe`."
                raise InferenceError(
                    f"`{name}` is in `observed_names`, but the program does not observe it.", hint=hint
                )
        # In a tuple, so that the model's parameters do not become the guide's.
        self._model = (model,)
        self._binding: Binding | None = None
        self.moments = torch.nn.Parameter(torch.empty(2, 0, dtype=torch.float64))
        self.register_buffer("units", torch.empty(0, dtype=torch.float64))

    @property
    def model(self) -> Morphism:
        return self._model[0]

    def median(self) -> dict[str, Tensor]:
        """Each latent at the guide's centre."""
        draws = self._draws(np.zeros((1, len(self.units))), 0)
        return {site.name: draws[site.name][0, 0] for site in self._bound().model.latents}

    def sample(self, num_samples: int = 1000) -> Draws:
        """Draws from the guide, as one chain."""
        require_count("num_samples", num_samples, 1)
        noise = torch.randn(num_samples, len(self.units), dtype=torch.float64).numpy()
        return self._draws(noise, seed_from_torch())

    def meet(self, posterior: Posterior) -> None:
        """Start, if these are the first data. The tensors are resized in place, as an optimiser already holds them."""
        if not self.units.numel():
            seed = seed_from_torch()
            [start] = choose_starts(posterior, 1, seed)
            scales = _scales_at(posterior, start, np.random.default_rng(seed))
            units = np.maximum(scales, 1.0)
            self.moments.data = torch.tensor(np.stack([start / units, np.log(scales / units)])).to(self.moments)
            self.units = torch.tensor(units).to(self.units)
        elif len(self.units) != posterior.dimension:
            sizes = f"{len(self.units)} latent values, but these data need {posterior.dimension}"
            raise InferenceError(f"The guide has {sizes}.", hint="Make a new guide for them.")
        self._binding = posterior.binding

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.moments.numpy(force=True), self.units.numpy(force=True)

    def _draws(self, noise: np.ndarray, seed: int) -> Draws:
        return Draws.at(self._bound(), reparameterise(*self.arrays(), noise)[0][None], seed)

    def _bound(self) -> Binding:
        if self._binding is None:
            raise InferenceError("The guide has not seen any data yet.", hint="Call `svi.step` first.")
        return self._binding

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        size_from_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)


def _scales_at(posterior: Posterior, start: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Move towards the scales at which the ELBO is level: where scale² × the mean curvature over the guide is 1."""
    scales = np.full(len(start), _FIRST_SCALE)
    for _ in range(_SCALE_ROUNDS):
        noise = random.choice([-1.0, 1.0], (_SCALE_PAIRS, len(start)))
        noise = np.concatenate([noise, -noise])
        values, slopes = posterior.evaluate(start + scales * noise)
        if not (np.isfinite(values).all() and np.isfinite(slopes).all()):
            scales /= 4
            continue
        bend = np.abs(scales * (noise * slopes).mean(0))
        # A coordinate that shows no curvature at all may be on a flat step, and grows no further.
        scales /= np.where(bend > 0, np.sqrt(np.clip(bend, 1 / 16, 1e4)), 1.0)
    return scales
