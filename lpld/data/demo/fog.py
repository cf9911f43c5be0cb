"""Synthetic fog whose opacity increases with depth."""

from random import Random

import numpy as np
from PIL import Image

from lpld.data.demo.scene import Scene

FOG_DENSITY = 0.14  # the mean β, per metre; objects stand 8 to 24 m away
FOG_SPREAD = 0.35  # an image's β deviates from the mean by at most this fraction
SENSOR_NOISE = 2.0  # in grey levels


def add_fog(scene: Scene, rng: Random) -> Image.Image:
    """Apply Koschmieder's law, as in Foggy Cityscapes: I·t + A·(1 − t), with t = exp(−β·depth)."""
    beta = FOG_DENSITY * rng.uniform(1 - FOG_SPREAD, 1 + FOG_SPREAD)
    airlight = rng.uniform(195, 225) + np.array([-3, 0, 4])
    transmission = np.exp(-beta * np.asarray(scene.depth))[..., None]
    pixels = np.asarray(scene.image) * transmission + airlight * (1 - transmission)
    pixels += np.random.default_rng(rng.getrandbits(32)).normal(0, SENSOR_NOISE, pixels.shape)
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
