"""A span is a stretch of a video, from a first second up to a last. Each span gets one feature."""

from collections.abc import Iterator

import numpy as np

from tssl.cache.streams import Track

WHOLE_VIDEO = np.array([[-np.inf, np.inf]])
_ROWS_AT_ONCE = 1024

# Each component is [span, its own width], except "motion": the [span] variance of the tokens over time.
type Components = dict[str, np.ndarray]


def joined(parts: list[Components]) -> Components:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def signed_root(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.sqrt(np.abs(values)), values)


def row_ranges(seconds: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return each span's first row and the row after its last. An empty one takes the row before it."""
    first, stop = np.searchsorted(seconds, spans.T)
    return np.column_stack([np.minimum(first, (stop := np.maximum(stop, 1)) - 1), stop])


def blocks(ranges: np.ndarray, size: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Cut rows into blocks, and yield each one that a range meets, those ranges, and a [range, row] mask."""
    for start in range(ranges.min() // size * size, ranges.max(), size):
        rows = np.arange(start, start + size)
        if len(met := np.flatnonzero((ranges[:, 0] <= rows[-1]) & (ranges[:, 1] > start))):
            mask = (ranges[met, :1] <= rows) & (rows < ranges[met, 1:])
            yield slice(start, start + size), met, mask.astype(np.float32)


def span_means(track: Track, spans: np.ndarray) -> np.ndarray:
    """Return the mean row of each span. Only a block of rows is in memory at a time."""
    ranges = row_ranges(track.seconds, spans)
    sums = np.zeros((len(spans), *track.rows[:0].shape[1:]), np.float32)
    for rows, met, mask in blocks(ranges, _ROWS_AT_ONCE):
        values = track.rows[rows].astype(np.float32)
        sums[met] += np.tensordot(mask[:, : len(values)], values, 1)
    return (sums.T / np.diff(ranges)[:, 0].astype(np.float32)).T


def text_vectors(track: Track, spans: np.ndarray) -> np.ndarray:
    """Return each span's mean of the text stream at unit length, so that it can be compared with words."""
    return unit(span_means(track, spans)[:, 0])
