"""The gallery's variational autoencoder learns where the spot is."""

import autoencoder
import numpy as np
import torch
from scipy import stats


def test_it_beats_independent_pixels_and_places_new_pictures():
    random = np.random.default_rng(0)
    pixels, _ = autoencoder.pictures(random, 500)
    svi = autoencoder.train(pixels, 600)
    # No model with independent pixels can score above minus their entropy.
    assert svi.diagnose(100).elbo / len(pixels) > -stats.bernoulli(pixels.mean(0)).entropy().sum() + 5
    # Unrelated spots are about 2.5 pixels apart.
    assert autoencoder.placing_error(svi.guide, *autoencoder.pictures(random, 300)) < 1
    assert all(weight.dtype == torch.float32 for weight in svi.model.parameters())
