"""Phases are the kinds of stretch that recur within recordings. They are found without any label."""

from collections.abc import Mapping

import numpy as np

from tssl.datasets.table import Row
from tssl.features.kmeans import kmeans, nearest_centres
from tssl.features.spans import unit
from tssl.features.steps import recording_mean
from tssl.labelling import markov
from tssl.labelling.timeline import interval_rows

_ROUNDS = 6
_TIME_WEIGHT = 2.0  # of how far through its recording a step is, in the first guess alone


def find_phases(
    steps: Mapping[str, np.ndarray], durations: Mapping[str, float], count: int, seed: int
) -> list[Row]:
    """Cluster an hour of steps, refine the clusters by Viterbi training, and then label every recording."""
    recordings, rng = list(steps.values()), np.random.default_rng(seed)
    means = list(map(recording_mean, recordings))

    def context(index: int, rows: slice) -> np.ndarray:
        return markov.with_context(recordings[index][rows] - means[index])

    sample = markov.stretches(list(map(len, recordings)), rng)
    contexts = [context(*stretch) for stretch in sample]
    through = np.concatenate(
        [np.r_[rows] / len(recordings[index]) for index, rows in sample], dtype=np.float32
    )
    points = np.column_stack([unit(np.concatenate(contexts)), _TIME_WEIGHT * through])
    count = len(centres := kmeans(points, count, seed, restarts=8))
    guesses = np.split(nearest_centres(points, centres), np.cumsum(list(map(len, contexts)))[:-1])
    model, found = markov.refined(contexts, guesses, count, _ROUNDS, marks_hold=False)
    changes, labels = markov.transitions(found, count), np.concatenate(found)
    usual_time = [through[labels == label].mean() if label in labels else np.inf for label in range(count)]
    names = [f"phase {rank + 1}" for rank in np.argsort(np.argsort(usual_time))]
    rows = []
    for index, (video, own) in enumerate(steps.items()):
        evidence = np.concatenate([model(context(index, part)) for _, part in markov.stretches([len(own)])])
        rows += interval_rows(video, durations[video], markov.viterbi(evidence, changes), evidence, names)
    return rows


def phase_examples(phases: list[Row], count: int) -> dict[str, list[Row]]:
    """Return each phase's clearest intervals of about its usual length, from different videos."""
    examples = {}
    for label in sorted({row.label for row in phases}, key=lambda name: (len(name), name)):
        own = [row for row in phases if row.label == label]
        lengths = np.log([row.span[1] - row.span[0] for row in own])
        merits = np.array([row.score for row in own]) - 0.05 * np.abs(lengths - np.median(lengths))
        best: dict[str, Row] = {}
        for index in np.argsort(-merits, kind="stable"):
            best.setdefault(own[index].video, own[index])
        examples[label] = list(best.values())[:count]
    return examples
