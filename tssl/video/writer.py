"""Writing frames as an H.264 video, which any browser plays."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np


@contextmanager
def video_writer(
    target: Path | BinaryIO, fps: float = 25, preset: str = "veryfast", crf: int = 20
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds a [height, width, 3] uint8 frame. An odd last row or column is cut off."""
    named = isinstance(target, Path) and target.suffix != ".tmp"
    with av.open(target, "w", None if named else "mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": str(crf), "preset": preset})
        stream.cctx.thread_count = 1  # the same bytes on any machine

        def add(pixels: np.ndarray) -> None:
            height, width = (side // 2 * 2 for side in pixels.shape[:2])
            if not stream.cctx.is_open:
                stream.cctx.height, stream.cctx.width = height, width
            even = np.ascontiguousarray(pixels[:height, :width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))

        yield add
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float = 25, preset: str = "veryfast") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with video_writer(path, fps, preset) as add:
        for pixels in frames:
            add(pixels)
