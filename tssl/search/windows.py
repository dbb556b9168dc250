"""A video is cut into overlapping windows. Window n starts n hops in, so no table of them is stored."""

from collections.abc import Iterator

import numpy as np

HOPS = 4  # in one window
_SLACK = 1e-3  # seconds, for rounded time stamps


def window_counts(durations: np.ndarray, window_seconds: float) -> np.ndarray:
    """Count the windows that cover each video: at least one, and exactly one if `window_seconds` is 0."""
    if not window_seconds:
        return np.ones(np.shape(durations), np.int64)
    hops = np.maximum(0, durations - window_seconds - _SLACK) * HOPS / window_seconds
    return np.ceil(hops).astype(np.int64) + 1


def windows_of(
    tokens: np.ndarray, seconds: np.ndarray, window_seconds: float, numbers: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the tokens and times of these windows. A window without a frame takes the last one before it."""
    starts = seconds[0] + numbers * window_seconds / HOPS - _SLACK
    for first, stop in np.searchsorted(seconds, [starts, starts + (window_seconds or np.inf)]).T.tolist():
        frames = slice(min(first, stop - 1), stop)
        yield tokens[frames], seconds[frames]
