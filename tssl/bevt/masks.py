"""Which positions are masked: blocks in an image, and a tube of them through a clip."""

import math

import numpy as np
from scipy.ndimage import distance_transform_edt

SMALLEST_BLOCK = 16 / 196  # of the map
_WIDEST = 1 / 0.3  # a block's aspect
_CANDIDATES = 256


def _blocks(rng: np.random.Generator, grid: int, smallest: int, largest: int) -> np.ndarray:
    """[block, grid, grid]: random rectangles of about these areas, and never smaller."""
    areas, aspects = rng.uniform(smallest, largest, _CANDIDATES), _WIDEST ** rng.uniform(-1, 1, _CANDIDATES)
    heights = np.clip(np.sqrt(areas * aspects).round(), np.ceil(areas / grid), grid).astype(int)
    sides = np.stack([heights, np.ceil(areas.round() / heights).astype(int)])
    offsets = np.arange(grid) - rng.integers(grid - sides + 1)[..., None]
    rows, columns = (offsets >= 0) & (offsets < sides[..., None])
    return rows[:, :, None] & columns[:, None]


def block_mask(rng: np.random.Generator, grid: int, share: float) -> np.ndarray:
    """[grid, grid] with just this share masked, but never none or all. Blocks may overlap."""
    mask, smallest = np.zeros((grid, grid), bool), math.ceil(SMALLEST_BLOCK * grid**2 - 1e-9)
    left = min(max(1, round(share * grid**2)), grid**2 - 1)
    while left:
        fresh = _blocks(rng, grid, smallest, max(smallest, left)) & ~mask
        counts = fresh.sum((1, 2))
        # The first block that fits; failing that, a part of the one that overshoots least.
        chosen = np.where(counts > 0, np.maximum(0, counts - left), grid**2).argmin()
        added = np.flatnonzero(fresh[chosen])[:left]
        mask.flat[added], left = True, left - len(added)
    return mask


def tube_mask(rng: np.random.Generator, times: int, grid: int, share: float) -> np.ndarray:
    """[times, grid, grid]: one block mask over half to all of the times. With one time it is an image's."""
    length = rng.integers(math.ceil(times / 2), times + 1)
    first, mask = rng.integers(times - length + 1), np.zeros((times, grid, grid), bool)
    mask[first : first + length] = block_mask(rng, grid, share)
    return mask


def nearest_visible(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each of [frame, row, column], the token of the nearest unmasked position; a frame is one step."""
    return tokens[tuple(distance_transform_edt(mask, return_distances=False, return_indices=True))]
