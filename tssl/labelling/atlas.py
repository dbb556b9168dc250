"""A map lays a collection out in the plane, so that alike videos lie together."""

from typing import NamedTuple

import numpy as np

from tssl._core.progress import Phase, Progress, tracked
from tssl.features.spans import unit
from tssl.labelling.videos import cluster_videos, odd_looks
from tssl.search.index import VideoIndex
from tssl.search.store import VectorStore

_LANDMARKS, _WIDTH, _BLOCK = 2000, 64, 8192


class Atlas(NamedTuple):
    """Each array has a row for each of an index's videos, in the order of their ids."""

    points: np.ndarray  # [video, 2], from 0 to 1
    clusters: np.ndarray
    oddness: np.ndarray  # standard deviations


def tsne(vectors: np.ndarray) -> np.ndarray:
    """Return [row, 2] points for at least five vectors."""
    from sklearn.manifold import TSNE
    from sklearn.metrics import euclidean_distances

    mapper = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), max_iter=400, init="random", random_state=0)
    # Its own neighbour search calls OpenBLAS inside OpenMP, which may hang once PyTorch is loaded.
    return mapper.set_params(metric="precomputed").fit_transform(euclidean_distances(vectors))


def _among(
    landmarks: np.ndarray, points: np.ndarray, vectors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Place vectors among their nearest landmarks, apart from any that lie in another part of the map."""
    cosines, rows = VectorStore.over(landmarks).search(vectors, 6)
    near, reach = points[rows], 0.04 * np.ptp(points)
    weights = np.exp(10 * cosines) * (np.linalg.norm(near - near[:, :1], axis=2) < reach)
    return np.vecmat(weights / weights.sum(1, keepdims=True), near) + rng.normal(
        0, reach / 12, (len(rows), 2)
    )


def make_atlas(index: VideoIndex, progress: Progress) -> Atlas:
    """Lay out a sample by t-SNE, and place the other videos among it. Time grows only with their number."""
    ids, rng = index.video_ids, np.random.default_rng(0)
    chosen = np.sort(rng.permutation(len(ids))[:_LANDMARKS])
    vectors = sample = index.videos.fused(index.stored_vectors([ids[row] for row in chosen]))
    with Phase(progress, "Laying out the map", "maps", 1):
        points = tsne(sample) if len(ids) >= 5 else rng.random((len(ids), 2))
    if len(ids) > _LANDMARKS:
        axes = np.linalg.eigh(sample.T @ sample)[1][:, -_WIDTH:]
        starts = tracked(range(0, len(ids), _BLOCK), "Placing videos", "blocks", progress)
        blocks = (index.videos.fused(index.stored_vectors(ids[at : at + _BLOCK])) for at in starts)
        vectors = np.concatenate([unit(block @ axes) for block in blocks])
        placed = _among(vectors[chosen], points, vectors, rng)
        placed[chosen], points = points, placed
    points = (points - points.min(0) - np.ptp(points, axis=0) / 2) / (
        np.ptp(points, axis=0).max() + 1e-9
    ) + 0.5
    with Phase(progress, "Finding clusters and odd videos", "maps", 1):
        return Atlas(points, cluster_videos(vectors, None, 0), odd_looks(vectors))
