"""Score classification and retrieval.

`truth` is a boolean [row, class] array. `scores` has the same shape, and is higher for likelier classes.
"""

from collections.abc import Callable

import numpy as np

KNN_K, KNN_TEMPERATURE = 20, 0.07  # as in DINO
_RESAMPLES, _RESAMPLE_CELLS = 1000, 2 * 10**9


def top_hits(scores: np.ndarray, truth: np.ndarray, k: int) -> np.ndarray:
    """Return for each row whether a true class is among its top k. A score of -inf never counts."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(truth & (scores > -np.inf), best, axis=1).sum(axis=1) > 0


def retrieval_hits(neighbours: np.ndarray, gallery: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return [query, rank] flags: whether a neighbour up to that rank shares a class with the query."""
    same = [(gallery[rows] & truth).any(axis=1) for rows in neighbours.T]
    return np.logical_or.accumulate(same).T


def knn_votes(cosines: np.ndarray, neighbours: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return [query, class] votes. Each neighbour votes for its classes with exp(cosine / temperature)."""
    votes = np.zeros((len(cosines), gallery.shape[1]), np.float32)
    for weights, rows in zip(np.exp((cosines.T - 1) / KNN_TEMPERATURE), neighbours.T, strict=True):
        votes += weights[:, None] * gallery[rows]
    return votes


class AveragePrecision:
    """Compute non-interpolated AP as scikit-learn does, but sort only once, so that resampling is cheap."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self._classes = []
        for score, true in zip(scores.T, truth.T, strict=True):
            thresholds = np.unique(score[true])  # precision matters only where a positive enters
            bins = np.searchsorted(thresholds, score, side="right").astype(np.int32)
            self._classes.append((bins, np.flatnonzero(true), len(thresholds) + 1))
        self._ones = np.ones(len(truth))

    def __call__(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return each class's AP in percent, or NaN for a class without a positive."""
        weights = self._ones if weights is None else weights
        found = np.full(len(self._classes), np.nan)
        for column, (bins, positives, size) in enumerate(self._classes):
            if total := weights[positives].sum():
                hits = np.bincount(bins[positives], weights[positives], size)[::-1]
                taken = np.bincount(bins, weights, size)[::-1].cumsum()
                found[column] = 100 * (hits * hits.cumsum() / np.maximum(taken, 1)).sum() / total
        return found


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def mean_average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean AP in percent, over the classes that have a positive."""
    return mean_of_known(AveragePrecision(scores, truth)())


def precision_at(scores: np.ndarray, truth: np.ndarray, k: int) -> float:
    """Return the percentage of positives among a class's top k rows, as a mean over the classes with any."""
    best = np.argsort(-scores, axis=0, kind="stable")[:k]
    return 100 * float(np.take_along_axis(truth, best, axis=0)[:, truth.any(0)].mean())


def fitted_temperature(logits: np.ndarray, truth: np.ndarray, multi_label: bool, examples: int) -> float:
    """Return the divisor of held-out logits that makes their probabilities fit best (Guo et al., 2017).

    As in Platt's method, a few independent `examples` cannot prove certainty, even if all are right.
    """
    logits, doubt = np.maximum(logits, -50), 1 / (examples + 2)
    if multi_label:  # each label is a choice between two classes
        logits, truth = np.outer(logits, [0, 1]), np.stack([~truth.ravel(), truth.ravel()], axis=1)
    targets = np.where(truth, 1 - doubt, doubt / (truth.shape[1] - 1))

    def loss(temperature: float) -> float:
        scaled = (logits - logits.max(1, keepdims=True)) / temperature
        return float((targets * (np.log(np.exp(scaled).sum(1, keepdims=True)) - scaled)).sum())

    return min(np.geomspace(1 / 8, 8, 37).tolist(), key=loss)


def interval(
    score: Callable[[np.ndarray], np.ndarray | float], groups: np.ndarray, cells: int, least: float = 0
) -> np.ndarray:
    """Return the 95% interval [..., 2] of `score(row_weights)`, by resampling whole groups of rows.

    `cells` is the cost of one call. If too few resamples are affordable to estimate the percentiles, the
    interval comes from their standard deviation.
    """
    members = np.unique(groups, return_inverse=True)[1]
    members = members if members.any() else np.arange(len(groups))  # one group alone would never vary
    rng, count = np.random.default_rng(0), members.max() + 1
    resamples = min(_RESAMPLES, max(30, _RESAMPLE_CELLS // (20 * cells)))
    drawn = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(resamples))
    values = np.array([score(times[members].astype(float)) for times in drawn])
    if resamples == _RESAMPLES:
        return np.percentile(values, [2.5, 97.5], axis=0).T
    centre, margin = score(np.ones(len(groups))), 1.96 * values.std(axis=0, ddof=1)
    return np.clip(np.stack([centre - margin, centre + margin], axis=-1), least, 100)
