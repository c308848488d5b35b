"""Train a variational autoencoder on small pictures of a spot, and check that its code finds where the spot is."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from quivers.dsl import load
from quivers.inference import ELBO, SVI, Minibatch

SOURCE = Path(__file__).with_name("source") / "autoencoder.qvr"
SIDE, HIDDEN, CODE = 8, 48, 2


def pictures(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy black and white pixels, and the centre of each picture's spot."""
    centres = random.uniform(1, SIDE - 2, (count, 2))
    distances = np.linalg.norm(np.indices((SIDE, SIDE)).reshape(2, -1).T - centres[:, None], axis=2)
    return 1.0 * (4 * (2 - distances) > random.logistic(size=distances.shape)), centres


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = network(SIDE**2, 2 * CODE)

    def forward(self, data: dict[str, Tensor]) -> dict[str, Normal]:
        loc, log_scale = self.layers(data["pixels"]).chunk(2, dim=-1)
        return {"code": Normal(loc, log_scale.exp())}


def train(pixels: np.ndarray, steps: int) -> SVI:
    model, encoder = load(SOURCE, functions={"decoder": network(CODE, SIDE**2)}).morphism, Encoder()
    optim = torch.optim.Adam([*model.parameters(), *encoder.parameters()], lr=0.01)
    svi = SVI(model, encoder, optim, ELBO(), minibatch=Minibatch("Image", 100))
    svi.run(None, {"pixels": pixels}, steps)
    return svi


def placing_error(encoder: nn.Module, pixels: np.ndarray, centres: np.ndarray) -> float:
    """The median distance from a picture's spot to that of the picture with the nearest code."""
    with torch.no_grad():
        codes = encoder({"pixels": torch.tensor(pixels, dtype=torch.float32)})["code"].mean
    nearest = torch.cdist(codes, codes).fill_diagonal_(torch.inf).argmin(1).numpy()
    return float(np.median(np.linalg.norm(centres - centres[nearest], axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    pixels, _ = pictures(random, 2000)
    svi = train(pixels, options.steps)
    shares = pixels.mean(0)
    independent = (shares * np.log(shares) + (1 - shares) * np.log1p(-shares)).sum()
    print(f"ELBO for each picture: {svi.diagnose(100).elbo / len(pixels):.1f}")
    print(f"With independent pixels: {independent:.1f}")
    error = placing_error(svi.guide, *pictures(random, 500))
    print(f"New pictures with neighbouring codes have spots {error:.2f} pixels apart.")


if __name__ == "__main__":
    main()
