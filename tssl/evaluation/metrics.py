"""Nearest-neighbour retrieval and the linear probe, on plain arrays."""

import warnings
from collections.abc import Iterator

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

from tssl.datasets.folds import group_folds
from tssl.search.exact import ExactSearch

STRENGTHS = (1.0, 10.0, 100.0, 1000.0)  # scikit-learn's C, for features of unit length
_ONE_FOLD_ABOVE = 5000


def retrieval_hits(
    gallery: np.ndarray,
    gallery_labels: np.ndarray,
    queries: np.ndarray,
    labels: np.ndarray,
    ks: tuple[int, ...],
) -> np.ndarray:
    """[query, len(ks)]: whether any of the first k neighbours has the query's class."""
    _, rows = ExactSearch.over(gallery).search(queries, max(ks))
    same = gallery_labels[rows] == labels[:, None]
    return np.column_stack([same[:, :k].any(axis=1) for k in ks])


def top_hits(scores: np.ndarray, truth: np.ndarray, k: int) -> np.ndarray:
    """[row]: whether a true class is among the k highest of [row, class] scores."""
    return np.take_along_axis(truth, np.argsort(-scores, axis=1, kind="stable")[:, :k], axis=1).any(axis=1)


def mean_average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """In percent, over the classes that have a positive."""
    present = np.flatnonzero(truth.any(axis=0))
    return 100 * float(np.mean([average_precision_score(truth[:, c], scores[:, c]) for c in present] or [0]))


def _path(
    features: np.ndarray, labels: np.ndarray, strengths: tuple[float, ...]
) -> Iterator[LogisticRegression]:
    """Probes of rising C, each starting from the one before."""
    probe = LogisticRegression(max_iter=500, warm_start=True)
    for strength in strengths:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.filterwarnings("ignore", "The number of unique classes")
            probe.set_params(C=strength).fit(features, labels)
        yield probe


def choose_strength(features: np.ndarray, labels: np.ndarray, groups: list[str]) -> float:
    """The C that is most often right on held-out groups of the train split; of equals, the surest."""
    right, sure = np.zeros((2, len(STRENGTHS)))
    for held in group_folds(groups, 3)[: 1 if len(labels) > _ONE_FOLD_ABOVE else 3]:
        if len(np.unique(labels[~held])) > 1:
            for place, probe in enumerate(_path(features[~held], labels[~held], STRENGTHS)):
                chances = probe.predict_proba(features[held])
                right[place] += (probe.classes_[chances.argmax(1)] == labels[held]).sum()
                sure[place] += chances[labels[held, None] == probe.classes_].sum()
    return STRENGTHS[np.lexsort((sure, right))[-1]]


def probe_predictions(
    train: np.ndarray, labels: np.ndarray, groups: list[str], test: np.ndarray
) -> np.ndarray:
    """The classes that multinomial logistic regression, fitted and tuned on `train`, gives `test`."""
    if len(np.unique(labels)) == 1:
        return np.repeat(labels[:1], len(test))
    if len(train) < train.shape[1]:
        # Under an L2 penalty the weights lie in the span of the train vectors: same probe, fewer columns.
        energy, axes = np.linalg.eigh((train @ train.T).astype(np.float64))
        kept = energy > 1e-6 * energy.max()
        if kept.any():
            basis = train.T @ (axes[:, kept] / np.sqrt(energy[kept])).astype(np.float32)
            train, test = train @ basis, test @ basis
    return next(_path(train, labels, (choose_strength(train, labels, groups),))).predict(test)
