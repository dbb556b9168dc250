"""All decoders share these frame types, and these rules for sizes and times."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from tssl._core.errors import VideoError
from tssl.video.damage import Damage
from tssl.video.isolation import alive

DEFAULT_FPS = 25.0  # of folders of frames, and of streams that state no rate
MAX_SIDE = 12_288  # pixels; 8K video has 8,192
JUMP_SECONDS = 600  # a longer pause between two frames is taken for a jump of the clock
_REORDER_DEPTH = 3
# Flow is measured on square thumbnails and stored on a coarser grid, as a signed root in int8.
THUMBNAIL_SIDE, FLOW_GRID, FLOW_FPS = 112, 28, 15
FLOW_UNIT = 32  # the stored value of a speed of one thumbnail pixel a tick


@dataclass(frozen=True)
class Frame:
    seconds: float  # since the first frame
    pixels: np.ndarray  # [height, width, 3] uint8 RGB, upright, with square pixels


# A lazy frame is a time and a function that returns the pixels, so skipped frames are never converted.
# Called with `small=True`, the function returns the frame's `thumbnail`.
type LazyFrame = tuple[float, Callable[..., np.ndarray]]


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.resize(pixels, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def stretch(pixel_aspect: SupportsFloat | None) -> float:
    """Return the factor by which a stream must be widened to have square pixels."""
    ratio = float(pixel_aspect or 1)
    return ratio if abs(ratio - 1) > 0.01 else 1.0  # re-encoding leaves ratios such as 2048:2043


def is_hd(width: int, height: int) -> bool:
    return max(width, height) >= 1280 or min(width, height) > 576


def is_jump(step: float, fps: float) -> bool:
    """Return whether these seconds between two frames are a jump or a reset, even for a time-lapse."""
    return not -max(1, 16 / fps) <= step <= max(JUMP_SECONDS, 100 / fps)


def with_times[T](
    stamped: Iterable[tuple[float | None, T]],
    fps: float,
    origin: float | None = None,
    damage: Damage | None = None,
) -> Iterator[tuple[float, T]]:
    """Give frames in display order strictly increasing times, counted from the first or from `origin`.

    AVI files with B-frames hand out the right timestamps in the wrong order, so neighbouring ones are sorted.
    A timestamp that is missing or repeated, or that jumps, becomes one frame's duration after the one before.
    """

    def reordered() -> Iterator[tuple[float, T]]:
        stamps: list[float] = []
        waiting: deque[T] = deque()
        latest, shift = -1 / fps, 0.0
        for stamp, item in stamped:
            if stamp is not None and stamps and is_jump(stamp + shift - latest, fps):
                shift = max(stamps) + 1 / fps - stamp
                if damage:
                    damage.jumps.append(stamp + shift - (stamps[0] if origin is None else origin))
            latest = latest + 1 / fps if stamp is None else stamp + shift
            heapq.heappush(stamps, latest)
            waiting.append(item)
            if len(waiting) > _REORDER_DEPTH:
                yield heapq.heappop(stamps), waiting.popleft()
        yield from zip(sorted(stamps), waiting, strict=True)

    seconds = -math.inf
    for stamp, item in reordered():
        alive()
        origin = stamp if origin is None else min(origin, stamp) if seconds < 0 else origin
        seconds = stamp - origin if stamp - origin > seconds else seconds + 1 / fps
        if damage:
            damage.times.append(seconds)
        yield seconds, item


def check_size(path: object, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise VideoError(
            path, f"its frames are {width} x {height}, over the limit of {MAX_SIDE}; scale it down"
        )
