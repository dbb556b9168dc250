"""Decide by their pixels whether two stretches of video are one recording. This runs in a decoder process."""

from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from tssl.video.reader import lazy_frames

SAME = 0.88  # Most copies reach 0.95, and nearly all second takes of an action stay below 0.85.
_DIM = 30  # the standard deviation of grey levels below which a picture is dim
_SIDE, _LARGEST, _FRAMES, _MOST_FRAMES = 80, 480, 16, 240


def _grey(path: Path, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and the small grey pictures of the frames between these seconds."""
    times, pictures = [], []
    for _, seconds, pixels in islice(lazy_frames(path, span=(max(0, start), end)), _MOST_FRAMES):
        grey = cv2.cvtColor(np.ascontiguousarray(pixels()), cv2.COLOR_RGB2GRAY)
        scale = min(1, _LARGEST / max(grey.shape))
        times.append(seconds)
        pictures.append(cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    return np.array(times), np.stack(pictures)


def _without_bars(pictures: np.ndarray) -> np.ndarray:
    """Cut off equal black bars from opposite sides."""
    mean = pictures[::4].mean(0)
    lit = mean > 1 + 0.05 * np.quantile(mean, 0.99)
    rows, columns = (lit.mean(axis) > 0.03 for axis in (1, 0))
    top, left = (min(int(np.argmax(each | each[::-1])), len(each) // 3) for each in (rows, columns))
    return pictures[:, top : len(rows) - top, left : len(columns) - left]


def _edges(pictures: np.ndarray, side: int) -> np.ndarray:
    """Return the fine structure of pictures, which a second take of an action does not share."""
    small = [
        cv2.resize(each.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA) for each in pictures
    ]
    return np.stack([each - cv2.GaussianBlur(each, (0, 0), 1.5) for each in small])


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-6)


def _agreement(ours: np.ndarray, theirs: np.ndarray, near: np.ndarray) -> float:
    """Pair each of our frames with the best of those that are `near` it, and compare what changes in them."""
    shape = ours.shape[1:]
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    changes = [_unit(each - each.mean(0)) for each in (ours, theirs)]
    paired = theirs[np.where(near, changes[0] @ changes[1].T, -2).argmax(1)]
    ours, paired = ours - ours.mean(0), paired - paired.mean(0)
    # Where little changes, that is the codec's noise.
    energy = [cv2.GaussianBlur(each.var(0).reshape(shape), (0, 0), 1.5).ravel() for each in (ours, paired)]
    weights = np.sqrt(sum(_unit(each) for each in energy))
    return float(_unit((ours * weights).ravel()) @ _unit((paired * weights).ravel()))


def likeness(path: Path, other: Path, span: tuple[float, float], offset: float, slack: float) -> float:
    """Return a cosine of the changes in `span` of one video, and `offset` seconds later in the other.

    The offset may be off by `slack`. Black bars, a mirror, size, brightness and rate do not count.
    """
    sides = [
        _grey(path, span[0] - slack, span[1] + slack),
        _grey(other, span[0] + offset - slack, span[1] + offset + slack),
    ]
    sides[1] = sides[1][0] - offset, sides[1][1]
    # Each frame of the slower video is a frame of the other, but not the reverse.
    (times, ours), (their_times, theirs) = sorted(
        sides, key=lambda side: -np.ptp(side[0]) / max(1, len(side[0]) - 1)
    )
    inside = np.flatnonzero((times >= span[0]) & (times <= span[1]))
    if len(inside) < 3:
        return 0.0
    chosen = inside[:: -(-len(inside) // _FRAMES)]
    near = np.abs(times[chosen, None] - their_times) <= slack
    framings = [(ours[chosen], theirs), (_without_bars(ours)[chosen], _without_bars(theirs))]
    distinct = {(a.shape, b.shape): (a, b) for a, b in framings}.values()
    # In a dim picture a codec keeps no fine structure, so it is looked at more coarsely.
    side = round(_SIDE * float(np.clip(min(ours[0].std(), theirs[0].std()) / _DIM, 0.4, 1)) ** 0.75)
    edges = [(_edges(a, side), _edges(b, side)) for a, b in distinct]
    return max(_agreement(a[:, :, ::step], b, near) for a, b in edges for step in (1, -1))
