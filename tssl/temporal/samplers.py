"""Which frames make up a clip (Section 3, Algorithm 1). Each function serves many videos at once.

`lengths` holds each video's number of frames; clips come back as [video, frame] frame numbers. A short video
is never padded and a clip is never redrawn, since either would give labels away.
"""

import numpy as np

CLIP_FRAMES = 8
MAX_OUTLIERS = CLIP_FRAMES // 2
MIN_OFL_LENGTH = CLIP_FRAMES + MAX_OUTLIERS

_STEPS = np.arange(CLIP_FRAMES)
_SMALLER_SKIPS = ((1, 2, 4), (1, 2, 3), (1, 2))


def _distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """[row, count] different numbers below each row's size, in random order."""
    drawn = np.empty((len(sizes), count), np.int64)
    for column in range(count):
        value = rng.integers(sizes - column)
        for taken in np.sort(drawn[:, :column], axis=1).T:  # step over those already drawn
            value += value >= taken
        drawn[:, column] = value
    return drawn


def ofl_min_length(min_distance: int = 1) -> int:
    return MIN_OFL_LENGTH + 2 * (min_distance - 1)


def ofl_clips(
    rng: np.random.Generator,
    lengths: np.ndarray,
    stride: int | np.ndarray = 4,
    max_distance: int = 64,
    min_distance: int = 1,
    outliers: tuple[int, int] | np.ndarray = (0, MAX_OUTLIERS),
) -> tuple[np.ndarray, np.ndarray]:
    """Clips for out-of-order frame localisation, and M: which of their frames are replaced.

    The stride shrinks until 4 frames lie outside the clip. Replacements come from outside its span, so none
    is a frame of the in-order clip or lies between two, and none is used twice. Their number is uniform
    between the two `outliers`, which may be given per video.
    """
    gap = min_distance - 1
    strides = np.minimum(stride, (lengths - 2 * gap - MAX_OUTLIERS - 1) // (CLIP_FRAMES - 1))
    first = rng.integers(lengths - strides * (CLIP_FRAMES - 1))
    clips = first[:, None] + strides[:, None] * _STEPS
    last = clips[:, -1]

    before = np.maximum(0, np.minimum(first, max_distance) - gap)
    after = np.maximum(0, np.minimum(lengths - 1 - last, max_distance) - gap)
    picks = _distinct(rng, before + after, MAX_OUTLIERS) - before[:, None]  # negative: before the clip
    replacements = picks + np.where(picks < 0, first[:, None] - gap, last[:, None] + gap + 1)

    rank = rng.random(clips.shape).argsort(axis=1)
    replaced = rank < rng.integers(outliers[0], outliers[1] + 1, len(clips))[:, None]
    chosen = np.take_along_axis(replacements, np.minimum(rank, MAX_OUTLIERS - 1), axis=1)
    return np.where(replaced, chosen, clips), replaced


def tsp_min_length(skips: tuple[int, ...]) -> int:
    """A video must hold the longest clip, or the large skips would be rarer than the small."""
    return (CLIP_FRAMES - 1) * max(skips) + 1


def fitting_skips(skips: tuple[int, ...], lengths: np.ndarray) -> tuple[int, ...]:
    """`skips` if half of the videos hold its longest clip, else the first smaller set that they do hold."""
    options = [skips, *(smaller for smaller in _SMALLER_SKIPS if max(smaller) < max(skips))]
    return next((option for option in options if np.median(lengths) >= tsp_min_length(option)), options[-1])


def tsp_clips(
    rng: np.random.Generator, lengths: np.ndarray, skips: tuple[int, ...], constant: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Clips for time-varying skiprate prediction, and the class of each of their 7 skips.

    `constant` gives the clip-level task of Table 3: one skip for a whole clip.
    """
    classes = rng.integers(len(skips), size=(len(lengths), 1 if constant else CLIP_FRAMES - 1))
    classes = np.broadcast_to(classes, (len(lengths), CLIP_FRAMES - 1)).copy()
    offsets = np.pad(np.cumsum(np.asarray(skips)[classes], axis=1), ((0, 0), (1, 0)))
    return rng.integers(lengths - offsets[:, -1])[:, None] + offsets, classes


def spread_clips(lengths: np.ndarray, phases: np.ndarray, frames: int = CLIP_FRAMES) -> np.ndarray:
    """Ordered clips with a frame from each equal part of a stretch, `phases` (0 to 1) of the way through."""
    return ((np.arange(frames) + phases) * lengths[..., None] / frames).astype(np.int64)


def window_clips(
    rng: np.random.Generator, lengths: np.ndarray, window: int, frames: int = CLIP_FRAMES
) -> np.ndarray:
    """Evenly spaced frames from a random window of each video."""
    spans = np.minimum(lengths, window)
    return rng.integers(lengths - spans + 1)[:, None] + spread_clips(
        spans, rng.random((len(spans), 1)), frames
    )


def epoch_shares(lengths: np.ndarray, window: int) -> np.ndarray:
    """An epoch draws a clip from each video, and from a long one a clip for every 16 windows."""
    return np.maximum(1, lengths // (16 * window))


def epoch_clips(lengths: np.ndarray, window: int) -> int:
    return int(epoch_shares(lengths, window).sum())
