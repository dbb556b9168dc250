"""Scores on plain arrays. `truth` is [row, class] bool, and `scores` is [row, class], higher for likelier."""

from collections.abc import Callable

import numpy as np

KNN_K, KNN_TEMPERATURE = 20, 0.07  # DINO's
_RESAMPLES, _RESAMPLE_CELLS = 1000, 2 * 10**9


def top_hits(scores: np.ndarray, truth: np.ndarray, k: int) -> np.ndarray:
    """[row]: whether a true class is among the k highest scores. One that was ruled out (-inf) is not."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(truth & (scores > -np.inf), best, axis=1).sum(axis=1) > 0


def retrieval_hits(neighbours: np.ndarray, gallery: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[query, rank]: whether a neighbour up to that rank shares a class with the query."""
    same = [(gallery[rows] & truth).any(axis=1) for rows in neighbours.T]
    return np.logical_or.accumulate(same).T


def knn_votes(cosines: np.ndarray, neighbours: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """[query, class]: each neighbour votes for its classes with exp(cosine / temperature)."""
    votes = np.zeros((len(cosines), gallery.shape[1]), np.float32)
    for weights, rows in zip(np.exp((cosines.T - 1) / KNN_TEMPERATURE), neighbours.T, strict=True):
        votes += weights[:, None] * gallery[rows]
    return votes


class AveragePrecision:
    """Non-interpolated, as scikit-learn's. Sorting once makes resampling the rows cheap."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self._classes = []
        for score, true in zip(scores.T, truth.T, strict=True):
            thresholds = np.unique(score[true])  # precision matters only where a positive enters
            places = np.searchsorted(thresholds, score, side="right").astype(np.int32)
            self._classes.append((places, np.flatnonzero(true), len(thresholds) + 1))
        self._ones = np.ones(len(truth))

    def __call__(self, weights: np.ndarray | None = None) -> np.ndarray:
        """[class] in percent; NaN for a class without a positive."""
        weights = self._ones if weights is None else weights
        found = np.full(len(self._classes), np.nan)
        for column, (places, positives, size) in enumerate(self._classes):
            if total := weights[positives].sum():
                hits = np.bincount(places[positives], weights[positives], size)[::-1]
                taken = np.bincount(places, weights, size)[::-1].cumsum()
                found[column] = 100 * (hits * hits.cumsum() / np.maximum(taken, 1)).sum() / total
        return found


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def mean_average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """In percent, over the classes that have a positive."""
    return mean_of_known(AveragePrecision(scores, truth)())


def interval(score: Callable[[np.ndarray], np.ndarray | float], groups: np.ndarray, cells: int) -> np.ndarray:
    """[..., 2]: the 95% interval of `score(weights of the rows)`, from resampling whole groups.

    `cells` is the cost of one call. Where few resamples are affordable, their spread stands in for tails.
    """
    members = np.unique(groups, return_inverse=True)[1]
    rng, count, resamples = (
        np.random.default_rng(0),
        members.max() + 1,
        max(30, _RESAMPLE_CELLS // (20 * cells)),
    )
    drawn = (
        np.bincount(rng.integers(count, size=count), minlength=count)
        for _ in range(min(_RESAMPLES, resamples))
    )
    values = np.array([score(times[members].astype(float)) for times in drawn])
    if resamples >= _RESAMPLES:
        return np.percentile(values, [2.5, 97.5], axis=0).T
    centre, reach = score(np.ones(len(groups))), 1.96 * values.std(axis=0, ddof=1)
    return np.clip(np.stack([centre - reach, centre + reach], axis=-1), 0, 100)
