"""Decode with decord, which is an optional dependency.

decord 0.6 counts packets and not frames: where the two differ, it pads the end with copies of the last
frame. Its times are wrong for AVI and edit lists, so the timeline comes from PyAV's demuxer.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tssl._core.errors import TsslError, VideoError
from tssl.video import pyav_decoder
from tssl.video.container import open_stream, packets, timing
from tssl.video.conversion import is_plain
from tssl.video.damage import Damage
from tssl.video.frames import LazyFrame, stretch, thumbnail, with_times


def _pictures(path: Path) -> Iterator[np.ndarray]:
    try:
        import decord
    except ImportError:
        raise TsslError("decord is not installed; install the `decord` extra, or use decoder pyav") from None
    decord.logging.set_level(decord.logging.QUIET)
    shown, repeats = 0, 0
    last = np.empty(0)
    try:
        reader = decord.VideoReader(str(path.absolute()), num_threads=1)  # VP9 fails on more threads
        for _ in range(len(reader)):
            padded = reader.next().asnumpy()  # at some widths, the rows' padding poses as a fourth channel
            height, width, _ = padded.shape
            picture = padded.reshape(height, -1)[:, : 3 * width].reshape(height, width, 3)
            if np.array_equal(picture, last):
                repeats += 1  # Repeats are held back until a different frame shows that they are real.
                continue
            yield from repeat(last, repeats)
            yield picture
            shown, repeats, last = shown + repeats + 1, 0, picture
    except RuntimeError, decord.DECORDError, decord._ffi.base.DECORDLimitReachedError:
        raise VideoError(path, "decord cannot read it (it lacks AV1, for one); use decoder pyav") from None
    if repeats:  # Only a second decoder can tell a still ending from padding.
        real = sum(1 for _ in pyav_decoder.decode(path, threads=1))
        yield from repeat(last, min(repeats, real - shown))


def can_read(path: Path) -> bool:
    """Return whether decord gives the same pictures as PyAV. It has no policy for damage, for one."""
    with open_stream(path) as (container, stream):
        damage, first = Damage(), None
        for packet in pyav_decoder.checked_packets(container, stream, damage):
            with suppress(av.FFmpegError):
                first = first or next(iter(packet.decode()), None)
        pyav_decoder.check_container(path, container, stream, damage)
        sound = not (damage.faults or damage.doubts or damage.broken or damage.cut or timing(path).jumps)
        return sound and len(container.streams.video) == 1 and first is not None and is_plain(first)


def decode(path: Path) -> Iterator[LazyFrame]:
    with open_stream(path) as (container, stream):
        fps, wider = timing(path).fps, stretch(stream.sample_aspect_ratio)
        unit, stored_width = float(stream.time_base or 0), stream.cctx.width
        shown = (packet.pts for packet in packets(container, stream) if not packet.is_discard)
        stamps = iter(sorted(pts * unit for pts in shown if pts is not None))

    def pixels(picture: np.ndarray, small: bool = False) -> np.ndarray:
        if small or wider == 1:
            return thumbnail(picture) if small else picture
        height, width, _ = picture.shape  # decord has already turned it upright
        size = (round(width * wider), height) if width == stored_width else (width, round(height * wider))
        return np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))

    for seconds, picture in with_times(((next(stamps, None), p) for p in _pictures(path)), fps):
        yield seconds, partial(pixels, picture)
