"""One clock serves videos of any frame rate, so that a skip of 4 is the same time in each."""

from collections.abc import Iterable
from typing import Any

import numpy as np

TOLERANCE = 1.3  # 24, 25 and 30 frames a second count as one rate
STAMP_ROUNDING = 0.001  # Matroska keeps times in whole milliseconds


def sampling_ticks(numbers: Any, seconds: Any, frame_step: int, fps: float | None) -> Any:
    """Return the tick of each decoded frame. Of the frames that share a tick, the first is kept."""
    return np.floor((seconds + STAMP_ROUNDING) * fps) if fps else numbers // frame_step


def median_fps(frame_counts: np.ndarray, last_seconds: np.ndarray) -> float:
    """Return the median frame rate of the videos that have more than one frame."""
    fps = (frame_counts - 1)[last_seconds > 0] / last_seconds[last_seconds > 0]
    return max(0.01, round(float(np.quantile(fps, 0.5, method="lower")), 2)) if len(fps) else 1.0


def in_step(shortest_gap: float, longest_gap: float, fps: float | None) -> bool:
    """Return whether frames with these gaps in seconds are close enough to `fps` to count one tick each."""
    return not fps or (shortest_gap * fps * TOLERANCE >= 1 and longest_gap * fps <= TOLERANCE)


def on_clock(seconds: np.ndarray, fps: float | None) -> tuple[np.ndarray, bool]:
    """Return the frame nearest to each tick, without repeats, and whether nearly every tick has one."""
    if not fps or len(seconds) < 2 or in_step((gaps := np.diff(seconds)).min(), gaps.max(), fps):
        return np.arange(len(seconds)), True
    exact = (seconds - seconds[0]) * fps
    nearest = np.argsort(np.abs(exact - np.rint(exact)), kind="stable")
    ticks, indices = np.unique(np.rint(exact)[nearest], return_index=True)
    return nearest[indices], bool(len(ticks) * TOLERANCE >= ticks[-1] + 1)


class Clock:
    """Put videos on one frame rate. Faster ones are thinned, and slower ones are marked as not `steady`."""

    def __init__(
        self, counts: np.ndarray, times: Iterable[tuple[int, np.ndarray]], fps: float | None
    ) -> None:
        """`times` holds the index and the frames' seconds of each video that may be out of step."""
        self.lengths, self.steady = counts.copy(), np.ones(len(counts), bool)
        self._starts, maps, size = np.full(len(counts), -1), [np.zeros(1, np.int32)], 1
        for video, seconds in times:
            frames, self.steady[video] = on_clock(seconds, fps)
            if len(frames) < len(seconds):
                self.lengths[video], self._starts[video], size = len(frames), size, size + len(frames)
                maps.append(frames.astype(np.int32))
        self._frames = np.concatenate(maps)

    def frames(self, videos: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Turn [clip] videos and [clip, frame] ticks into frame numbers."""
        starts = self._starts[videos, None]
        return np.where(starts < 0, ticks, self._frames[np.where(starts < 0, 0, starts + ticks)])
