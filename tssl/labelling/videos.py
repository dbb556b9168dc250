"""These functions group whole videos, and say how odd each one is among the others."""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.metrics import silhouette_score

from tssl.features.kmeans import kmeans, nearest_centres
from tssl.features.spans import unit
from tssl.features.steps import recording_mean
from tssl.search.store import VectorStore

_MOST_CLUSTERS, _SAMPLE = 20, 3000
_PARTS, _COURSE_WIDTH = 6, 8  # a video's course is the mean of its steps' leading axes in each sixth
_GALLERY = 20_000
# The least standard deviation of each measure, so that a small difference among equals is not odd.
_FLOORS = {"looks": 0.1, "course": 0.1, "length": 0.1, "idle time": 0.05}


def cluster_videos(vectors: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """Return each video's cluster, numbered from 1 by size. Without a `count`, the silhouette chooses it."""
    sample = np.unique(vectors[np.random.default_rng(seed).permutation(len(vectors))[:_SAMPLE]], axis=0)
    if count is None:
        counts = [n for n in (2, 3, 4, 5, 6, 8, 10, 14, _MOST_CLUSTERS) if 2 * n <= len(sample)]
        tried = {n: nearest_centres(sample, kmeans(sample, n, seed, restarts=3)) for n in counts}
        count = max(tried, key=lambda n: silhouette_score(sample, tried[n]), default=1)
    found = nearest_centres(vectors, kmeans(sample, count, seed, restarts=20))
    return 1 + np.argsort(np.argsort(-np.bincount(found), kind="stable"))[found]


def _course(steps: np.ndarray) -> np.ndarray:
    """Return what happens in each part of a recording. Reversed or cut short, it has another course."""
    rows = steps[..., :_COURSE_WIDTH] - recording_mean(steps[..., :_COURSE_WIDTH])
    parts = np.array_split(rows.repeat(-(-_PARTS // len(rows)), axis=0), _PARTS)
    return np.ravel([part.mean(0) for part in parts])


def _remoteness(vectors: np.ndarray) -> np.ndarray:
    """Return each video's log distance to its neighbours. Those are many, because faults may be alike."""
    gallery = vectors[:: 1 + len(vectors) // _GALLERY]
    cosines, _ = VectorStore.over(gallery).search(vectors, 1 + min(20, max(1, len(vectors) // 3)))
    return np.log(np.maximum(1 - cosines[:, 1:].mean(1), 1e-3))


def _standing_out(name: str, values: np.ndarray) -> np.ndarray:
    excess = values - np.median(values)
    deviation = max(_FLOORS[name], 1.4826 * np.median(np.abs(excess)))  # the median's estimate of it
    return (np.abs(excess) if name == "length" else excess) / deviation


def odd_looks(vectors: np.ndarray) -> np.ndarray:
    """Return the one measure of `oddness` that needs no cache."""
    return _standing_out("looks", _remoteness(vectors)) if len(vectors) >= 3 else np.zeros(len(vectors))


def oddness(
    vectors: np.ndarray, steps: Mapping[str, np.ndarray], durations: np.ndarray, idle_seconds: Sequence[float]
) -> tuple[np.ndarray, list[str]]:
    """Return by how many standard deviations each video stands out, and the measure in which it does most."""
    if len(vectors) < 3:
        return np.zeros(len(vectors)), [""] * len(vectors)
    measures = {
        "looks": _remoteness(vectors),
        "course": _remoteness(unit(np.stack(list(map(_course, steps.values()))))),
        "length": np.log(durations + 0.1),
        "idle time": idle_seconds / (durations + 0.1),
    }
    scores = {name: _standing_out(name, values) for name, values in measures.items()}
    stacked = np.stack(list(scores.values()))
    return stacked.max(0), [list(scores)[index] for index in stacked.argmax(0)]
