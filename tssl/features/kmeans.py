"""FAISS does all k-means, since scikit-learn's may hang in a process that has loaded FAISS and PyTorch."""

import faiss
import numpy as np


def kmeans(points: np.ndarray, count: int, seed: int, rounds: int = 25, restarts: int = 1) -> np.ndarray:
    """Return [count, dim] centres, or fewer if there are fewer points."""
    count, seed = min(count, len(points)), seed % 2**31
    found = faiss.Kmeans(
        points.shape[1], count, niter=rounds, nredo=restarts, seed=seed, min_points_per_centroid=1
    )
    found.train(np.ascontiguousarray(points, np.float32))
    return np.asarray(found.centroids)


def nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.argmax(points @ centres.T - np.vecdot(centres, centres) / 2, axis=1)
