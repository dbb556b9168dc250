"""Write frames as a video, with H.264 or, in WebM, with VP9."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

_VP9 = "libvpx-vp9", {"crf": "36", "b": "0", "deadline": "realtime", "cpu-used": "8"}
_H264 = "libx264", {"crf": "20", "preset": "veryfast"}


@contextmanager
def video_writer(
    target: Path | BinaryIO, fps: float, container_name: str | None = "mp4"
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a [height, width, 3] uint8 frame. An odd last row or column is cut off."""
    codec, options = _VP9 if container_name == "webm" else _H264
    with av.open(target, "w", container_name) as container:
        stream: Any = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
        stream.cctx.thread_count = 1  # One thread writes the same bytes on any machine.

        def add(pixels: np.ndarray) -> None:
            height, width = (side // 2 * 2 for side in pixels.shape[:2])
            if not stream.cctx.is_open:
                stream.cctx.height, stream.cctx.width = height, width
            even = np.ascontiguousarray(pixels[:height, :width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))

        yield add
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float = 25) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with video_writer(path, fps, None) as add:
        for pixels in frames:
            add(pixels)
