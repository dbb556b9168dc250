"""One clock for videos of any frame rate, so that a skip of 4 is the same time in each."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tssl.cache.reader import FeatureCache

TOLERANCE = 1.3  # 24, 25 and 30 frames a second count as one rate


def _in_step(shortest: np.ndarray, longest: np.ndarray, rate: float) -> np.ndarray:
    return (shortest * rate * TOLERANCE >= 1) & (longest * rate <= TOLERANCE)


def on_clock(seconds: np.ndarray, rate: float | None) -> tuple[np.ndarray, bool]:
    """The frame nearest to each tick, and whether the video has one for nearly every tick. None repeats."""
    gaps = np.diff(seconds)
    if not rate or _in_step(gaps, gaps, rate).all():
        return np.arange(len(seconds)), True
    exact = (seconds - seconds[0]) * rate
    nearest = np.argsort(np.abs(exact - np.rint(exact)), kind="stable")
    ticks, places = np.unique(np.rint(exact)[nearest], return_index=True)
    return nearest[places], bool(len(ticks) * TOLERANCE >= ticks[-1] + 1)


class Clock:
    """A cache's videos at `rate`: faster ones are thinned, and slower ones are not `steady`."""

    def __init__(self, cache: FeatureCache, rate: float | None) -> None:
        self.lengths, self.steady = cache.frame_counts.copy(), np.ones(len(cache), bool)
        self._starts, maps, size = np.full(len(cache), -1), [np.zeros(1, np.int32)], 1
        runs = [
            (video, record.shortest, record.longest)
            for video, revision in enumerate(cache.catalogue.videos.values())
            for record in revision.records
            if record.longest
        ]
        videos, shortest, longest = np.array(runs).reshape(-1, 3).T
        for video in np.unique(videos[~_in_step(shortest, longest, rate)]).astype(int) if rate else ():
            frames, self.steady[video] = on_clock(cache.timestamps(cache.video_ids[video]), rate)
            self.lengths[video], self._starts[video], size = len(frames), size, size + len(frames)
            maps.append(frames.astype(np.int32))
        self._frames = np.concatenate(maps)

    def frames(self, videos: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """[clip] videos and [clip, 8] ticks to frame numbers."""
        starts = self._starts[videos, None]
        return np.where(starts < 0, ticks, self._frames[np.where(starts < 0, 0, starts + ticks)])
