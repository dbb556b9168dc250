"""A video is cut into overlapping windows. Window n starts n hops in, so no table of them is stored."""

import numpy as np

MOMENT_SECONDS = 2.0  # the usual length of a window
HOPS = 4  # in one window
_SLACK = 1e-3  # seconds, for rounded time stamps


def window_counts(durations: np.ndarray, window_seconds: float) -> np.ndarray:
    """Count the windows that cover each video: at least one, and exactly one if `window_seconds` is 0."""
    if not window_seconds:
        return np.ones(np.shape(durations), np.int64)
    hops = np.maximum(0, durations - window_seconds - _SLACK) * HOPS / window_seconds
    return np.ceil(hops).astype(np.int64) + 1


def window_spans(start: float, window_seconds: float, numbers: np.ndarray) -> np.ndarray:
    """Return the [window, 2] seconds of these windows of a video that begins at `start`."""
    starts = start + numbers * window_seconds / HOPS - _SLACK
    return np.column_stack([starts, starts + (window_seconds or np.inf)])
