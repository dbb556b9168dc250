"""Score a timeline as Lea et al. and MS-TCN do. A timeline is an array with the class of each frame."""

import numpy as np

OVERLAPS = (10, 25, 50)  # percent


def segments(timeline: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the class of each run of equal frames, its first frame, and the frame after its last."""
    starts = np.flatnonzero(np.append(True, timeline[1:] != timeline[:-1]))
    return timeline[starts], starts, np.append(starts[1:], len(timeline))


def edit_score(predicted: np.ndarray, true: np.ndarray) -> float:
    """Return 100 x (1 - the Levenshtein distance of the segments' classes / the larger count of segments)."""
    fewer, more = sorted((segments(timeline)[0] for timeline in (predicted, true)), key=len)
    distances = columns = np.arange(len(more) + 1)
    for row, label in enumerate(fewer, 1):
        distances = np.append(row, np.minimum(distances[1:] + 1, distances[:-1] + (more != label)))
        distances = np.minimum.accumulate(distances - columns) + columns  # insertions, all at once
    return 100 * (1 - float(distances[-1]) / len(more))


def f1_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Return F1 at each overlap. A true segment counts once, if one of its class has that IoU with it."""
    (labels, starts, stops), guesses = segments(true), segments(predicted)
    best = np.zeros(len(labels))
    for label, start, stop in zip(*guesses, strict=True):
        met = slice(np.searchsorted(stops, start, side="right"), np.searchsorted(starts, stop))
        shared = np.minimum(stop, stops[met]) - np.maximum(start, starts[met])
        overlaps = (labels[met] == label) * shared / (stop - start + stops[met] - starts[met] - shared)
        match = met.start + overlaps.argmax()
        best[match] = max(best[match], overlaps.max())
    return {f"f1_{k}": 200 * int((best >= k / 100).sum()) / (len(labels) + len(guesses[0])) for k in OVERLAPS}


def timeline_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    scores = {"accuracy": 100 * float((predicted == true).mean()), "edit": edit_score(predicted, true)}
    return scores | f1_scores(predicted, true)
