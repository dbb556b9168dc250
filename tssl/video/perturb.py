"""Corrupt frames as in Table 15, with the severities of Schiappa et al. Each frame gets its own draw."""

import io
import re

import numpy as np
from PIL import Image

from tssl._core.errors import SettingError

KINDS = ("translation", "gaussian", "jpeg")
NOISE_SIGMAS = (0.08, 0.12, 0.18, 0.26, 0.38)
JPEG_QUALITIES = (25, 18, 15, 10, 7)
SHIFT_PIXELS = 8  # for each level of severity


def parse(perturbation: str) -> tuple[str, int]:
    if not (found := re.fullmatch(f"({'|'.join(KINDS)}):([1-5])", perturbation)):
        raise SettingError(
            f"a perturbation is one of {', '.join(KINDS)} and a severity from 1 to 5, "
            f"as in jpeg:3; got {perturbation!r}"
        )
    return found[1], int(found[2])


def perturbed(pixels: np.ndarray, perturbation: str, rng: np.random.Generator) -> np.ndarray:
    kind, severity = parse(perturbation)
    if kind == "gaussian":
        noise = 255 * NOISE_SIGMAS[severity - 1] * rng.standard_normal(pixels.shape, np.float32)
        return np.rint(pixels + noise).clip(0, 255).astype(np.uint8)
    if kind == "jpeg":
        Image.fromarray(pixels).save(stored := io.BytesIO(), "JPEG", quality=JPEG_QUALITIES[severity - 1])
        return np.asarray(Image.open(stored))
    for axis, shift in enumerate(rng.integers(-SHIFT_PIXELS * severity, SHIFT_PIXELS * severity + 1, 2)):
        pixels = pixels.take(np.arange(pixels.shape[axis]) - shift, axis, mode="clip")  # the edge repeats
    return pixels
