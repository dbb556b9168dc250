"""Write frames as a video, with H.264 or, in WebM, with VP9."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from tssl.video.frames import is_hd

_VP9 = "libvpx-vp9", {"crf": "36", "b": "0", "deadline": "realtime", "cpu-used": "8"}
_H264 = "libx264", {"crf": "20", "preset": "veryfast"}
_BT_601 = 6

# With these options, a browser can play a file from its first bytes on.
_LIVE_FILE = {
    "mp4": {"movflags": "empty_moov+default_base_moof", "frag_duration": "200000", "flush_packets": "1"},
    "webm": {"live": "1", "cluster_time_limit": "200", "flush_packets": "1"},
}
_LIVE_CODEC = {
    "mp4": {"preset": "ultrafast", "tune": "zerolatency", "crf": "24", "g": "30"},
    "webm": {"lag-in-frames": "0", "crf": "30", "g": "60"},
}


@contextmanager
def video_writer(
    target: Any, fps: float, container_name: str | None = "mp4", side: float = math.inf, live: bool = False
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a [height, width, 3] uint8 frame. An odd last row or column is cut off.

    `target` is a path or a file. Frames are shrunk to at most `side` pixels. A `live` file is never rewound.
    """
    codec, options = _VP9 if container_name == "webm" else _H264
    muxing, encoding = (
        by_name[container_name or "mp4"] if live else {} for by_name in (_LIVE_FILE, _LIVE_CODEC)
    )
    with av.open(target, "w", container_name, options=muxing) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream(codec, rate, options=options | encoding)
        stream.cctx.thread_count = 1  # One thread writes the same bytes on any machine.

        def add(pixels: np.ndarray) -> None:
            height, width = (side // 2 * 2 for side in pixels.shape[:2])
            if not stream.cctx.is_open:
                scale = min(1, side / max(height, width))
                stream.cctx.height, stream.cctx.width = (
                    max(2, round(scale * n / 2) * 2) for n in (height, width)
                )
                if is_hd(stream.cctx.width, stream.cctx.height):  # untagged, it would pass for BT.709
                    stream.cctx.colorspace = _BT_601
            even = np.ascontiguousarray(pixels[:height, :width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))

        yield add
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float = 25) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with video_writer(path, fps, None) as add:
        for pixels in frames:
            add(pixels)
