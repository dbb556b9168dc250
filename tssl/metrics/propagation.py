"""Score masks with J and F, as the DAVIS toolkit does, and joints with PCK."""

import math

import numpy as np
from scipy.spatial import KDTree

ALPHAS = (0.1, 0.2, 0.3, 0.4, 0.5)


def region_similarity(found: np.ndarray, true: np.ndarray) -> float:
    """Return J, the intersection over union of two boolean masks."""
    union = np.count_nonzero(found | true)
    return np.count_nonzero(found & true) / union if union else 1.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """Return the [point, 2] pixels that differ from their neighbour to the east, south or south-east."""
    padded = np.pad(mask, ((0, 1), (0, 1)), "edge")
    return np.argwhere((mask ^ padded[:-1, 1:]) | (mask ^ padded[1:, :-1]) | (mask ^ padded[1:, 1:]))


def boundary_similarity(found: np.ndarray, true: np.ndarray) -> float:
    """Return F, the harmonic mean of the shares of each boundary that lie near the other."""
    tolerance = math.ceil(0.008 * math.hypot(*true.shape)) + 1e-6  # pixels
    edges = _boundary(found), _boundary(true)
    if not all(map(len, edges)):
        return float(not any(map(len, edges)))
    precision, recall = (
        np.isfinite(KDTree(other).query(own, distance_upper_bound=tolerance)[0]).mean()
        for own, other in (edges, edges[::-1])
    )
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def joint_errors(found: np.ndarray, true: np.ndarray, box_of_all: bool = False) -> np.ndarray:
    """Return [frame, joint] distances, in units of 0.6 times the diagonal of the frame's true joint box.

    The protocol's box is around those joints alone that are not lost.
    """
    inside = np.isfinite(found) | box_of_all
    sides = true.max(1, initial=-np.inf, where=inside) - true.min(1, initial=np.inf, where=inside)
    return np.linalg.norm(found - true, axis=2) / np.maximum(
        0.6 * np.linalg.norm(sides, axis=1, keepdims=True), 1e-9
    )


def pck(errors: np.ndarray, count_lost: bool = False) -> dict[str, float]:
    """Return PCK for each alpha, pooled over frames and averaged over joints. A lost joint's error is NaN."""
    counts = np.full(errors.shape[1], len(errors)) if count_lost else np.isfinite(errors).sum(0)
    known = counts > 0
    shares = {alpha: (errors <= alpha).sum(0)[known] / counts[known] for alpha in ALPHAS}
    return {str(alpha): 100 * float(share.mean()) if known.any() else 0.0 for alpha, share in shares.items()}
