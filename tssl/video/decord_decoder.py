"""Decoding with decord, an extra.

decord 0.6 counts packets and not frames: it shows frames that an edit list hides, and pads the end with
copies of the last frame. Its times are wrong for AVI. So the timeline comes from PyAV's demuxer.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import numpy as np
from PIL import Image

from tssl.errors import TsslError, VideoError
from tssl.video import pyav_decoder
from tssl.video.frames import LazyFrame, display_size, with_times


def _pictures(path: Path, hidden: int) -> Iterator[np.ndarray]:
    try:
        import decord
    except ImportError:
        raise TsslError("decord is not installed; install the `decord` extra, or use decoder pyav") from None
    decord.logging.set_level(decord.logging.QUIET)
    shown, repeats = 0, 0
    last = np.empty(0)
    try:
        reader = decord.VideoReader(str(path.absolute()), num_threads=1)  # VP9 fails on more threads
        for picture in islice((reader.next().asnumpy() for _ in range(len(reader))), hidden, None):
            if np.array_equal(picture, last):
                repeats += 1  # held back until a different frame shows that it was no padding
                continue
            yield from repeat(last, repeats)
            yield picture
            shown, repeats, last = shown + repeats + 1, 0, picture
    except (RuntimeError, decord.DECORDError, decord._ffi.base.DECORDLimitReachedError):
        raise VideoError(path, "decord cannot read it (it lacks AV1, for one); use decoder pyav") from None
    if repeats:  # a still ending or padding: only a second decoder can tell
        real = sum(1 for _ in pyav_decoder.decode(path, None, threads=1))
        yield from repeat(last, min(repeats, real - shown))


def decode(path: Path, max_side: int | None) -> Iterator[LazyFrame]:
    with pyav_decoder.open_stream(path) as (container, stream):
        fps, aspect = pyav_decoder.frame_rate(stream), stream.sample_aspect_ratio or 1
        unit, stored_width = float(stream.time_base or 0), stream.width
        packets = [(packet.pts, packet.is_discard) for packet in container.demux(stream) if packet.size]
    times = sorted(pts * unit for pts, discarded in packets if pts is not None and not discarded)
    hidden = sum(pts is not None and pts * unit < times[0] for pts, _ in packets) if times else 0
    stamps = iter(times)

    def pixels(picture: np.ndarray) -> np.ndarray:
        height, width, _ = picture.shape  # decord has already turned it upright
        if width == stored_width:
            size = display_size(width, height, max_side, aspect)
        else:
            size = display_size(height, width, max_side, aspect)[::-1]
        if size == (width, height):
            return picture
        return np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BICUBIC))

    for seconds, picture in with_times(((next(stamps, None), p) for p in _pictures(path, hidden)), fps):
        yield seconds, partial(pixels, picture)
