"""A hidden Markov model turns the evidence of single steps into segments, and labels unmarked time."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import solve
from scipy.ndimage import gaussian_filter1d
from scipy.special import log_softmax

from tssl.datasets.intervals import UNLABELLED

IMPOSSIBLE = -1e4  # as a log probability
_UNSEEN_CHANGE = 0.05  # the count of a change of class that no label shows
_CONTEXT_STEPS, _CONTEXT_WIDTH = (3, 8), 20
_EVIDENCE = 0.5  # neighbouring steps share their context, so each counts for less
_STRETCH_STEPS, MOST_STEPS = 1200, 16_000


def transitions(timelines: Iterable[np.ndarray], classes: int) -> np.ndarray:
    """Return the [class, next class] log probabilities that these timelines show."""
    counts = np.full((classes, classes), _UNSEEN_CHANGE) + np.eye(classes)
    for timeline in timelines:
        known = (timeline[:-1] != UNLABELLED) & (timeline[1:] != UNLABELLED)
        np.add.at(counts, (timeline[:-1][known], timeline[1:][known]), 1)
    return np.log(counts / counts.sum(1, keepdims=True), dtype=np.float32)


def viterbi(evidence: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """Return the likeliest class of each step, given [step, class] log evidence."""
    best, previous = evidence[0].astype(float), np.zeros(evidence.shape, np.int16)
    arriving, classes = transitions.T.astype(float), np.arange(len(transitions))
    for step in range(1, len(evidence)):
        paths = arriving + best
        previous[step] = chosen = paths.argmax(1)
        best = paths[classes, chosen] + evidence[step]
    timeline = np.full(len(evidence), best.argmax())
    for step in range(len(evidence) - 1, 0, -1):
        timeline[step - 1] = previous[step, timeline[step]]
    return timeline


def with_context(steps: np.ndarray) -> np.ndarray:
    """Join each step's leading axes with those of about 1 and 2 seconds before and after it."""
    rows, at = steps[..., :_CONTEXT_WIDTH].reshape(len(steps), -1).astype(np.float32), np.arange(len(steps))
    parts = [gaussian_filter1d(rows, 1, axis=0, mode="nearest")]
    for shift in _CONTEXT_STEPS:
        smooth = gaussian_filter1d(rows, 0.6 * shift, axis=0, mode="nearest", truncate=3)
        parts += [smooth.take(at + by, axis=0, mode="clip") for by in (-shift, shift)]
    return np.hstack(parts)


def stretches(lengths: Sequence[int], rng: np.random.Generator | None = None) -> list[tuple[int, slice]]:
    """Cut recordings into stretches of about 5 minutes. With `rng`, return a random hour of those."""
    counts = [max(1, round(length / _STRETCH_STEPS)) for length in lengths]
    found = [
        (index, slice(length * part // count, length * (part + 1) // count))
        for index, (length, count) in enumerate(zip(lengths, counts, strict=True))
        for part in range(count)
    ]
    if rng is None:
        return found
    found = [found[index] for index in rng.permutation(len(found))]
    return found[: 1 + np.searchsorted(np.cumsum([rows.stop - rows.start for _, rows in found]), MOST_STEPS)]


class Discriminant:
    """This is linear discriminant analysis, which also ignores the ways in which whole recordings differ."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, classes: int, nuisance: np.ndarray) -> None:
        rows, members = (
            rows[labels != UNLABELLED],
            np.eye(classes, dtype=np.float32)[labels[labels != UNLABELLED]],
        )
        counts = members.sum(0)
        means = members.T @ rows / np.maximum(counts, 1)[:, None]
        covariance = (rows.T @ rows - (means.T * counts) @ means) / len(rows) + nuisance
        covariance[np.diag_indices_from(covariance)] += covariance.diagonal().mean() + 1e-6
        self.weights = solve(covariance, means.T, assume_a="positive definite")
        self.bias = np.where(counts > 0, -np.vecdot(means, self.weights.T) / 2, IMPOSSIBLE)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the [step, class] log evidence of steps in their context."""
        return _EVIDENCE * log_softmax(rows @ self.weights + self.bias, axis=1)


def refined(
    contexts: list[np.ndarray], timelines: list[np.ndarray], classes: int, rounds: int, marks_hold: bool
) -> tuple[Discriminant, list[np.ndarray]]:
    """Fit a discriminant to the timelines, label every step with it, and repeat. This is Viterbi training."""
    rows, means = np.concatenate(contexts), np.stack([context.mean(0) for context in contexts])
    nuisance, found = (means - means.mean(0)).T @ (means - means.mean(0)) / len(means), timelines
    for _ in range(rounds):
        model = Discriminant(rows, np.concatenate(found), classes, nuisance)
        changes, found = transitions(timelines if marks_hold else found, classes), []
        for context, marks in zip(contexts, timelines, strict=True):
            ruled_out = marks_hold & (marks != UNLABELLED)[:, None] & (marks[:, None] != np.arange(classes))
            found.append(viterbi(model(context) + IMPOSSIBLE * ruled_out, changes))
    return model, found
