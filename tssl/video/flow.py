"""Optical flow says what moves in a scene, once the camera's own motion is taken out."""

import math

import cv2
import numpy as np

from tssl.video.clock import STAMP_ROUNDING
from tssl.video.frames import FLOW_FPS, FLOW_GRID, FLOW_UNIT, THUMBNAIL_SIDE

cv2.setNumThreads(1)  # each decoder process has one core

_CONTRAST, _MAX_GAIN = 50, 8  # a dim picture is amplified towards this standard deviation
_LEAST_CHANGE = 6  # grey levels after that gain; a codec's flicker stays below it
_STILL_TICKS = 4  # ticks without a change, after which the picture counts as still and not as repeated
_MIN_CORRELATION = 0.5  # if flow cannot make two pictures this alike, there is a cut between them
_CELLS = (np.arange(FLOW_GRID) + 0.5) * 2 / FLOW_GRID - 1
_AFFINE = np.stack([*np.meshgrid(_CELLS, _CELLS), np.ones((FLOW_GRID,) * 2)], -1, dtype="f4").reshape(-1, 3)
_PIXELS = np.stack(np.meshgrid(*[np.arange(THUMBNAIL_SIDE, dtype="f4")] * 2), -1)
_STILL = np.zeros((FLOW_GRID, FLOW_GRID, 2), np.float32)


def _gain(picture: np.ndarray) -> float:
    return min(_MAX_GAIN, max(1.0, _CONTRAST / (float(cv2.meanStdDev(picture)[1].max()) + 1e-3)))


def changed(before: np.ndarray, after: np.ndarray, margin: float = 1.0) -> bool:
    """Return whether two RGB thumbnails differ anywhere by more than their noise and `margin` flickers."""
    difference = cv2.subtract(after, before, dtype=cv2.CV_32F)
    smooth = cv2.blur(difference, (3, 3))
    noise = cv2.norm(difference, smooth, cv2.NORM_L1) / difference.size
    return cv2.norm(smooth, cv2.NORM_INF) > margin * max(2.0, _LEAST_CHANGE / _gain(before)) + 3 * noise


def _on_grid(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (FLOW_GRID, FLOW_GRID), interpolation=cv2.INTER_AREA)


def _warped(picture: np.ndarray, flow: np.ndarray) -> np.ndarray:
    return cv2.remap(picture, _PIXELS + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def camera_motion(flow: np.ndarray) -> np.ndarray:
    """Fit an affine motion to [row, column, 2] flow. What moves on its own is weighted down, three times."""
    vectors = flow.reshape(-1, 2)
    fitted = np.median(vectors, axis=0)
    for _ in range(3):
        errors = np.hypot(*(vectors - fitted).T)
        weighted = _AFFINE / (1 + (errors / (np.median(errors) + 0.02)) ** 2)[:, None]
        fitted = _AFFINE @ np.linalg.solve(weighted.T @ _AFFINE, weighted.T @ vectors)
    return fitted.reshape(flow.shape)


class FlowMeter:
    """This turns a video's thumbnails into one row of flow for each tick of 1/15 s.

    A row describes the motion up to its time. Where frames repeat or come more slowly than ticks, one
    measurement is shared among the ticks that it covers. A gap of over a second gives a single row.
    """

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._dis.setFinestScale(1)
        self._reference: np.ndarray | None = None
        self._done = self._tick = -1  # the ticks of the reference and of the latest thumbnail

    def displacement(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return how far things move between two RGB thumbnails, as [row, column, (x, y)] pixels."""
        pair = [cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) for picture in (before, after)]
        if (gain := _gain(pair[0])) > 1:
            pair = [cv2.addWeighted(grey, gain, grey, 0, 128 - gain * float(pair[0].mean())) for grey in pair]
        dense = self._dis.calc(pair[0], pair[1], None)  # type: ignore[call-overload]
        first, second = (grey.astype(np.float32) for grey in pair)
        if (
            cv2.matchTemplate(_on_grid(first), _on_grid(_warped(second, dense)), cv2.TM_CCOEFF_NORMED)
            < _MIN_CORRELATION
        ):
            return _STILL
        camera = camera_motion(flow := _on_grid(dense))
        # Flow is believed only where the camera's motion leaves more unexplained than the noise does.
        errors = _warped(second, cv2.resize(camera, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))) - first
        errors = cv2.blur(_on_grid(errors * errors), (3, 3))
        return (flow - camera) * (errors / (errors + 2 * np.median(errors) + 0.5))[..., None]

    def wants(self, seconds: float) -> bool:
        """Return whether a frame at this time begins a new tick."""
        return _tick(seconds) > self._tick

    def add(self, seconds: float, picture: np.ndarray) -> list[tuple[float, np.ndarray]]:
        """Take the thumbnail of a frame that is wanted, and return the times and rows that it settles."""
        self._tick, before = _tick(seconds), self._reference
        if before is None:
            self._reference, self._done = picture, self._tick
            return []
        moved = changed(before, picture)
        if not moved and self._tick - self._done < _STILL_TICKS:
            return []
        self._reference = picture
        return self._rows(self.displacement(before, picture) if moved else _STILL)

    def finish(self, empty: bool) -> list[tuple[float, np.ndarray]]:
        """Return the last rows. If the video is still `empty` of rows, it gets at least one."""
        self._done -= empty and self._done == self._tick
        return self._rows(_STILL) if self._done < self._tick else []

    def _rows(self, displacement: np.ndarray) -> list[tuple[float, np.ndarray]]:
        ticks, self._done = self._tick - self._done, self._tick
        speed = displacement.transpose(2, 0, 1) / min(ticks, FLOW_FPS)
        row = np.rint(np.copysign(FLOW_UNIT * np.sqrt(np.abs(speed)), speed)).clip(-127, 127).astype(np.int8)
        first = self._tick - ticks + 1 if ticks <= FLOW_FPS + 1 else self._tick
        return [(tick / FLOW_FPS, row) for tick in range(first, self._tick + 1)]


def _tick(seconds: float) -> int:
    return math.floor((seconds + STAMP_ROUNDING) * FLOW_FPS)
