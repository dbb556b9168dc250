"""Make pictures and clips of a video. Call these through `isolated_call`."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from tssl.video.reader import header, read_frames
from tssl.video.writer import video_writer

PREVIEW_SECONDS, _PREVIEW_FPS = 6.0, 15


def _small(pixels: np.ndarray, side: int) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side))
    return image


def poster(path: Path, times: list[float], side: int) -> bytes:
    """Return a JPEG that shows the frames at these seconds side by side."""
    images = [_small(next(read_frames(path, span=(time, time))).pixels, side) for time in times]
    strip = np.hstack([np.asarray(image.resize(images[0].size)) for image in images])
    Image.fromarray(strip).save(stored := io.BytesIO(), "JPEG", quality=80)
    return stored.getvalue()


def preview(path: Path, start: float, end: float, container: str) -> bytes:
    kept = read_frames(path, fps=_PREVIEW_FPS, span=(start, min(end, start + PREVIEW_SECONDS)))
    seconds, frames = zip(*((f.seconds, np.asarray(_small(f.pixels, 320))) for f in kept), strict=True)
    span = seconds[-1] - seconds[0]
    with video_writer(stored := io.BytesIO(), (len(frames) - 1) / span if span else 1, container) as add:
        for pixels in frames:
            add(pixels)
    return stored.getvalue()


def write_clip(path: Path, span: tuple[float, float], target: Path) -> None:
    """Write the frames between these seconds as an MP4 of the video's own size and rate, without sound."""
    with video_writer(target, header(path)[1]) as add:
        for frame in read_frames(path, span=span):
            add(frame.pixels)
