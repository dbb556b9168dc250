"""A recording is idle where nothing moves, or next to nothing beside what usually does."""

import numpy as np
from scipy.ndimage import median_filter

from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW
from tssl.datasets.table import Row
from tssl.metrics.timelines import segments
from tssl.video.frames import FLOW_FPS, FLOW_UNIT

MIN_SECONDS = 1.5
_FLICKER_SECONDS = 0.7  # a movement or a pause of under half this length does not count
_SHARE_OF_BUSY = 0.05
# Movement below the first value is always idle, and above the second never.
_FLOW_RANGE = 0.03, 0.25  # thumbnail pixels a tick
_TOKEN_RANGE = 0.01, 0.03  # of a token's length, from one frame to the next
_CELLS, _ROWS_AT_ONCE = 4, 2048


def _speeds(flow: np.ndarray) -> np.ndarray:
    """Return the speed that the fastest few cells reach at each tick. A single cell could be noise."""
    speeds = np.hypot(*np.square(flow / np.float32(FLOW_UNIT)).swapaxes(0, 1)).reshape(len(flow), -1)
    return np.partition(speeds, -_CELLS, axis=1)[:, -_CELLS]


def _changes(tokens: np.ndarray) -> np.ndarray:
    tokens = tokens[:, 0].astype(np.float32)
    return np.linalg.norm(np.diff(tokens, axis=0), axis=1) / (np.linalg.norm(tokens[1:], axis=1) + 1e-9)


def idle_rows(cache: FeatureCache, video: str, duration: float) -> list[Row]:
    """Return a video's idle intervals, by its flow or else by how its tokens change."""
    has_flow = FLOW in cache.spec.streams
    rows, seconds = (cache.reader(FLOW) if has_flow else cache).track(video)
    if duration < MIN_SECONDS or len(seconds) < 2:
        return []
    measure, overlap = (_speeds, 0) if has_flow else (_changes, 1)
    starts = range(0, len(seconds), _ROWS_AT_ONCE)
    movement = np.concatenate([measure(rows[first : first + _ROWS_AT_ONCE + overlap]) for first in starts])
    movement = median_filter(movement, int(_FLICKER_SECONDS * len(seconds) / duration) | 1, mode="reflect")
    limit = np.clip(_SHARE_OF_BUSY * np.quantile(movement, 0.9), *(_FLOW_RANGE if has_flow else _TOKEN_RANGE))
    edges = [0.0, *(seconds[1:] - 1 / FLOW_FPS if has_flow else seconds[1:-1]).tolist(), duration]
    spans = (
        (edges[a], edges[b]) for is_idle, a, b in zip(*segments(movement < limit), strict=True) if is_idle
    )
    return [Row(video, start=start, end=end) for start, end in spans if end - start >= MIN_SECONDS]
