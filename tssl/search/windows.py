"""The overlapping windows of a video. Window n starts n hops in, so no table of them is stored."""

from collections.abc import Iterator

import numpy as np

HOPS = 4  # in one window
_SLACK = 1e-3  # seconds, for rounded time stamps


def window_counts(durations: np.ndarray, window: float) -> np.ndarray:
    """Enough to reach the end. A video no longer than a window has one, and so has any with `window` 0."""
    if not window:
        return np.ones(np.shape(durations), np.int64)
    return np.ceil(np.maximum(0, durations - window - _SLACK) * HOPS / window).astype(np.int64) + 1


def windows_of(
    tokens: np.ndarray, seconds: np.ndarray, window: float, numbers: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The tokens and times of these windows. One without a frame of its own takes the frame on show."""
    starts = seconds[0] + numbers * window / HOPS - _SLACK
    for first, stop in np.searchsorted(seconds, [starts, starts + (window or np.inf)]).T.tolist():
        frames = slice(min(first, stop - 1), stop)
        yield tokens[frames], seconds[frames]
