"""Cameras store 10 or 12 bits in files of 16, and programs store floats on several scales."""

from collections.abc import Iterable

import numpy as np

SAMPLES = 16  # frames from all over a video, which decide its scale


def scale_of(frames: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return the values of black and of white. White is the end of the fewest usual bits that hold all."""
    low, high, is_float = 0.0, 0.0, False
    for frame in frames:
        finite, is_float = np.isfinite(frame), frame.dtype.kind == "f"
        low, high = (
            min(low, frame.min(initial=0, where=finite)),
            max(high, frame.max(initial=0, where=finite)),
        )
    if is_float and high < 8:
        return float(low), max(1.0, float(high)) * 256 / 255
    return float(low), float(next((2**bits for bits in range(8, 17, 2) if high < 2**bits), high))


def to_bytes(frame: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """Turn [height, width] or [height, width, 3] values into 8-bit RGB."""
    values = (np.nan_to_num(frame.astype(np.float32)) - scale[0]) * (256 / (scale[1] - scale[0]))
    values = values.clip(0, 255).astype(np.uint8)
    return values if values.ndim == 3 else values[..., None].repeat(3, 2)
