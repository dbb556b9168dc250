"""What every decoder yields, and the rules of size and time that they share."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import SupportsFloat, TypeVar

import numpy as np

DEFAULT_FPS = 25.0  # of folders of frames, and of streams that state no rate
_REORDER_DEPTH = 3

T = TypeVar("T")


@dataclass(frozen=True)
class Frame:
    seconds: float  # since the first frame
    pixels: np.ndarray  # [height, width, 3] uint8 RGB, upright, with square pixels


# A time and a way to get the pixels, so that frames which are not kept are never converted.
LazyFrame = tuple[float, Callable[[], np.ndarray]]


def stretch(pixel_aspect: SupportsFloat | None) -> float:
    """How much wider a stream must be to have square pixels."""
    ratio = float(pixel_aspect or 1)
    return ratio if abs(ratio - 1) > 0.01 else 1.0  # re-encoding leaves ratios such as 2048:2043


def with_times(stamped: Iterable[tuple[float | None, T]], fps: float) -> Iterator[tuple[float, T]]:
    """Give frames in display order strictly increasing times from zero.

    AVI files with B-frames hand out the right stamps in the wrong order, so stamps are sorted within a
    short window. A missing or repeated stamp becomes one frame's duration after the one before.
    """

    def reordered() -> Iterator[tuple[float, T]]:
        stamps: list[float] = []
        waiting: deque[T] = deque()
        latest = -1 / fps
        for stamp, item in stamped:
            latest = latest + 1 / fps if stamp is None else stamp
            heapq.heappush(stamps, latest)
            waiting.append(item)
            if len(waiting) > _REORDER_DEPTH:
                yield heapq.heappop(stamps), waiting.popleft()
        yield from zip(sorted(stamps), waiting, strict=True)

    origin, seconds = None, 0.0
    for stamp, item in reordered():
        if origin is None:
            origin = stamp
        else:
            seconds = stamp - origin if stamp - origin > seconds else seconds + 1 / fps
        yield seconds, item
