"""Turn a decoded frame into the picture that a player shows."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tssl._core.errors import VideoError
from tssl.video import depth
from tssl.video.container import open_stream
from tssl.video.frames import THUMBNAIL_SIDE, check_size, is_hd, stretch

# PQ and HLG would look grey and flat as they are, so they are mapped to BT.709.
_TO_SDR: dict[int, dict[str, Any]] = {trc: {"dst_color_trc": 1, "dst_color_primaries": 1} for trc in (16, 18)}
_UNSPECIFIED = 2
type Orientation = tuple[bool, int, int]  # whether to transpose, and then the steps along rows and columns


def _orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, which turns by right angles and mirrors."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(stored), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    down, right = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if right < 0 else 1


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Players take such frames for BT.709, and FFmpeg would take them for BT.601."""
    large = is_hd(frame.width, frame.height)
    return (
        large
        and frame.colorspace == _UNSPECIFIED
        and frame.format.name.startswith(("yuv", "nv", "uyvy", "yuyv"))
    )


def _is_deep(frame: av.VideoFrame) -> bool:
    """Return whether frames are grey or RGB of 16 bits, of which a camera may have used fewer."""
    parts = frame.format.components
    return parts[0].bits == 16 and (frame.format.is_rgb or len(parts) == 1)


def is_plain(frame: av.VideoFrame) -> bool:
    """Return whether FFmpeg's own defaults show this frame rightly, but for a turn."""
    transposed, down, right = _orientation(frame)
    return (down != right) == transposed and not (_is_untagged_hd(frame) or _is_deep(frame))


def _deep_values(frame: av.VideoFrame) -> np.ndarray:
    return frame.to_ndarray(format="rgb48le" if frame.format.is_rgb else "gray16le")


@lru_cache(16)
def _scale(path: Path, changed: int) -> tuple[float, float]:
    frames = []
    with open_stream(path) as (container, stream):
        for step in range(depth.SAMPLES if container.duration else 1):
            with suppress(av.FFmpegError, StopIteration):
                if step:
                    container.seek((container.duration or 0) * step // (depth.SAMPLES - 1))
                frames.append(_deep_values(next(container.decode(stream))).max(0))
    return depth.scale_of(frames) if frames else (0, 2**16)


def converter(path: Path, stream: av.VideoStream) -> Callable[[av.VideoFrame], Callable[..., np.ndarray]]:
    """Return a function that defers a frame's conversion to RGB.

    A stream's size may change midway, so every frame gets the size and the orientation of the first.
    """
    reformatters = VideoReformatter(), VideoReformatter()  # each keeps swscale's tables for one size
    shape = None

    def pixels(
        frame: av.VideoFrame, size: tuple[int, int], shown: Orientation, small: bool = False
    ) -> np.ndarray:
        check_size(path, *size)
        how: dict[str, Any] = _TO_SDR.get(frame.color_trc, {}) | ({"interpolation": "AREA"} if small else {})
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE) if small else size
        try:
            if _is_untagged_hd(frame):
                how["src_colorspace"] = "ITU709"
            elif _is_deep(frame) and frame.color_trc not in _TO_SDR:
                scale = _scale(path.absolute(), path.stat().st_mtime_ns)
                frame = av.VideoFrame.from_ndarray(depth.to_bytes(_deep_values(frame), scale), "rgb24")
            rgb = reformatters[small].reformat(frame, *size, format="rgb24", threads=1, **how).to_ndarray()
        except av.FFmpegError as error:
            cause = f"its frames do not convert to RGB ({error.strerror}); re-encode it"
            raise VideoError(path, cause) from None
        transposed, down, right = shown
        return (rgb.swapaxes(0, 1) if transposed else rgb)[::down, ::right]

    def lazily(frame: av.VideoFrame) -> Callable[..., np.ndarray]:
        nonlocal shape
        if shape is None:
            size = round(frame.width * stretch(stream.sample_aspect_ratio)), frame.height
            shape = size, _orientation(frame)
        return partial(pixels, frame, *shape)

    return lazily
