"""Make pictures and clips of a video. Call these through `isolated` or `isolated_call`."""

import io
import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from tssl._core.errors import VideoError
from tssl.video.clock import STAMP_ROUNDING
from tssl.video.container import open_stream, timing
from tssl.video.reader import NO_FRAME, decode, header, read_frames
from tssl.video.sources import as_video_error, is_pictures
from tssl.video.writer import video_writer

PREVIEW_SECONDS, _PREVIEW_FPS, _PREVIEW_SIDE = 6.0, 15, 320
_PLAYED_FPS, _PLAYED_SIDE = (10, 30), 960
# Browsers know these codecs by these names. A level is required, and is not checked against the file.
_BROWSER_CODECS = {"h264": "avc1.640028", "vp8": "vp8", "vp9": "vp09.00.40.08", "av1": "av01.0.08M.08"}


def shown_at(path: Path, times: Iterable[float], threads: int = 1) -> Iterator[np.ndarray]:
    """Yield the frame that a player shows at each of these rising times. After the end, that is the last."""
    first = next(times := iter(times))
    frames, shown = decode(path, first, threads=threads), None
    following = next(frames, None)
    for time in chain([first], times):
        while following and (shown is None or following[0] <= time + STAMP_ROUNDING):
            shown, following = cache(following[1]), next(frames, None)
        if shown is None:
            raise VideoError(path, NO_FRAME)
        yield shown()


def poster(path: Path, times: list[float], side: int) -> bytes:
    """Return a JPEG that shows the frames at these seconds side by side."""
    images = [Image.fromarray(next(shown_at(path, [time]))) for time in times]
    images[0].thumbnail((side, side))
    strip = np.hstack([np.asarray(image.resize(images[0].size)) for image in images])
    Image.fromarray(strip).save(stored := io.BytesIO(), "JPEG", quality=80)
    return stored.getvalue()


def _ticks(start: float, end: float, fps: int) -> list[float]:
    return (start + np.arange(max(1, math.ceil((end - start) * fps - 1e-3))) / fps).tolist()


def preview(path: Path, start: float, end: float, container: str) -> bytes:
    """Return a small video of the first seconds between these."""
    with video_writer(stored := io.BytesIO(), _PREVIEW_FPS, container, _PREVIEW_SIDE) as add:
        for pixels in shown_at(path, _ticks(start, min(end, start + PREVIEW_SECONDS), _PREVIEW_FPS)):
            add(pixels)
    return stored.getvalue()


def played(path: Path, start: float, end: float, container: str) -> Iterator[bytes]:
    """Yield a video of these seconds while it is being encoded. Its rate is steady, so parts join up."""
    fps, chunks = int(np.clip(round(header(path)[1]), *_PLAYED_FPS)), list[bytes]()
    with video_writer(SimpleNamespace(write=chunks.append), fps, container, _PLAYED_SIDE, live=True) as add:
        for pixels in shown_at(path, _ticks(start, end, fps), threads=2):
            add(pixels)
            if chunks:
                yield b"".join(chunks)
                chunks.clear()
    yield b"".join(chunks)


def playback(path: Path) -> dict[str, Any]:
    """Return a video's frame rate, and its media type if a browser may play it at the same times."""
    kind = None
    if not is_pictures(path):
        with as_video_error(path), open_stream(path) as (container, stream):
            codec = _BROWSER_CODECS.get(stream.cctx.codec.canonical_name)
            suffix = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mp4", ".webm": "webm"}.get(path.suffix.lower())
            plain = stream.cctx.pix_fmt in ("yuv420p", "yuvj420p") and len(container.streams.video) == 1
            if (
                codec
                and suffix
                and plain
                and container.duration
                and not (stream.start_time or timing(path).jumps)
            ):
                kind = f'video/{suffix}; codecs="{codec}"'
    return {"fps": header(path)[1], "type": kind}


def write_clip(path: Path, span: tuple[float, float], target: Path) -> None:
    """Write the frames between these seconds as an MP4 of the video's own size and rate, without sound."""
    with video_writer(target, header(path)[1]) as add:
        for frame in read_frames(path, span=span):
            add(frame.pixels)
