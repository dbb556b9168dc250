"""Choose the masked positions: blocks in an image, and a tube of such blocks through a clip."""

import math

import numpy as np
from scipy.ndimage import distance_transform_edt

SMALLEST_BLOCK = 16 / 196  # of the map
_MAX_ASPECT = 1 / 0.3  # of a block
_CANDIDATES = 256


def _blocks(rng: np.random.Generator, grid: int, smallest: int, largest: int) -> np.ndarray:
    """Return [block, grid, grid] random rectangles of about these areas, and never smaller."""
    areas = rng.uniform(smallest, largest, _CANDIDATES)
    aspects = _MAX_ASPECT ** rng.uniform(-1, 1, _CANDIDATES)
    heights = np.clip(np.sqrt(areas * aspects).round(), np.ceil(areas / grid), grid).astype(int)
    sides = np.stack([heights, np.ceil(areas.round() / heights).astype(int)])
    offsets = np.arange(grid) - rng.integers(grid - sides + 1)[..., None]
    rows, columns = (offsets >= 0) & (offsets < sides[..., None])
    return rows[:, :, None] & columns[:, None]


def block_mask(rng: np.random.Generator, grid: int, share: float) -> np.ndarray:
    """Return a [grid, grid] mask of exactly this share, but never none or all. Blocks may overlap."""
    mask, smallest = np.zeros((grid, grid), bool), math.ceil(SMALLEST_BLOCK * grid**2 - 1e-9)
    left = min(max(1, round(share * grid**2)), grid**2 - 1)
    while left:
        fresh = _blocks(rng, grid, smallest, max(smallest, left)) & ~mask
        counts = fresh.sum((1, 2))
        # Take the first block that fits, or else a part of the one that overshoots least.
        chosen = np.where(counts > 0, np.maximum(0, counts - left), grid**2).argmin()
        added = np.flatnonzero(fresh[chosen])[:left]
        mask.flat[added], left = True, left - len(added)
    return mask


def tube_mask(rng: np.random.Generator, times: int, grid: int, share: float) -> np.ndarray:
    """Return [times, grid, grid]: one block mask over half to all of the times. An image has one time."""
    length = rng.integers(math.ceil(times / 2), times + 1)
    first, mask = rng.integers(times - length + 1), np.zeros((times, grid, grid), bool)
    mask[first : first + length] = block_mask(rng, grid, share)
    return mask


def nearest_visible(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Give each [frame, row, column] the token of the nearest unmasked position. A frame is one step."""
    return tokens[tuple(distance_transform_edt(mask, return_distances=False, return_indices=True))]
