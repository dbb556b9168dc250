"""Decode with PyAV, which is the default decoder."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from tssl._core.errors import VideoError
from tssl.video.frames import DEFAULT_FPS, THUMBNAIL_SIDE, LazyFrame, check_size, stretch, with_times

SEEK_SECONDS = 1.5  # Over a shorter gap, decoding every frame is as quick as seeking.
_HURRY_MARGIN = 0.5  # seconds before a sought time, from which on every frame is decoded
# PQ and HLG would look grey and flat as they are, so they are mapped to BT.709.
_TO_SDR: dict[int, dict[str, Any]] = {trc: {"dst_color_trc": 1, "dst_color_primaries": 1} for trc in (16, 18)}


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open the file's video stream. FFmpeg's errors become `VideoError`, inside the block too."""
    if path.exists() and not path.is_file():
        raise VideoError(path, "it is a pipe or a device; save the video to a file")
    if path.stat().st_size == 0:
        raise VideoError(path, "the file is empty; copy or download it again")
    try:
        # FFmpeg gets an open file and no protocol, so a playlist cannot make it open anything else.
        no_protocols = {"protocol_whitelist": "none"}
        with path.open("rb") as file, av.open(file, "r", options=no_protocols) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                holds = "audio only" if container.streams.audio else "no video stream"
                raise VideoError(path, f"the file has {holds}; remove it from the collection")
            if streams[0].cctx is None:
                raise VideoError(path, "FFmpeg has no decoder for its codec; re-encode it")
            check_size(path, streams[0].cctx.width, streams[0].cctx.height)
            yield container, streams[0]
    except av.FFmpegError as error:
        cause = f"it is damaged or is no video ({error.strerror}); copy it again or re-encode it"
        raise VideoError(path, cause) from None


def frame_rate(stream: av.VideoStream) -> float:
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)


def header_length(path: Path) -> tuple[float, float]:
    """Return the frame count and frame rate that the header claims. They are only good for estimates."""
    with open_stream(path) as (container, stream):
        fps = frame_rate(stream)
        return stream.frames or (container.duration or 0) / av.time_base * fps, fps


def converter(path: Path, stream: av.VideoStream) -> Callable[[av.VideoFrame], Callable[..., np.ndarray]]:
    """Return a function that defers a frame's conversion to RGB.

    A stream's size may change midway, so every frame gets the size and rotation of the first.
    """
    reformatters = VideoReformatter(), VideoReformatter()  # each keeps swscale's tables for one size
    shape = None

    def pixels(frame: av.VideoFrame, size: tuple[int, int], turns: int, small: bool = False) -> np.ndarray:
        check_size(path, *size)
        how: dict[str, Any] = _TO_SDR.get(frame.color_trc, {}) | ({"interpolation": "AREA"} if small else {})
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE) if small else size
        try:
            rgb = reformatters[small].reformat(frame, *size, format="rgb24", threads=1, **how)
        except av.FFmpegError as error:
            cause = f"its frames do not convert to RGB ({error.strerror}); re-encode it"
            raise VideoError(path, cause) from None
        return np.rot90(rgb.to_ndarray(), turns)

    def lazily(frame: av.VideoFrame) -> Callable[..., np.ndarray]:
        nonlocal shape
        if shape is None:
            size = round(frame.width * stretch(stream.sample_aspect_ratio)), frame.height
            shape = size, round(frame.rotation / 90)
        return partial(pixels, frame, *shape)

    return lazily


def _hurried(container: InputContainer, stream: av.VideoStream, until: float) -> Iterator[av.VideoFrame]:
    """Decode, but before the second `until` only the frames that others refer to."""
    for packet in container.demux(stream):
        early = packet.pts is not None and packet.pts * (packet.time_base or 0) < until
        stream.cctx.skip_frame = "NONREF" if early else "DEFAULT"
        yield from packet.decode()


def _from_before(
    container: InputContainer, stream: av.VideoStream, time: float, origin: float
) -> Iterator[av.VideoFrame] | None:
    """Seek to `time` or earlier and return the frames from there, or None if only the start would do.

    In MPEG-TS a seek lands on the next key frame, so the search goes further back until it is early enough.
    """
    # In an MPEG program stream, times are guesses until the next stamp, which comes within 0.7 seconds.
    guessed = container.format.name == "mpeg"
    margin = 2.0 * guessed
    while time - margin > origin:
        container.seek(int((time - margin) * av.time_base))
        first = next(
            frames := _hurried(container, stream, -math.inf if guessed else time - _HURRY_MARGIN), None
        )
        if first is not None and first.key_frame and first.time is not None and first.time <= time - guessed:
            return dropwhile(lambda frame: guessed and (frame.time or 0) < time - 0.2, chain([first], frames))
        margin = 4 * margin or 2.0
    return None


def decode(path: Path, threads: int, start: float = 0.0) -> Iterator[LazyFrame]:
    """Yield every frame from the second `start` on, and some from the key frame before it."""
    with open_stream(path) as (container, stream):
        stream.cctx.thread_type = "AUTO"
        stream.cctx.thread_count = threads
        frames: Iterator[av.VideoFrame] | None = container.decode(stream)
        origin = None
        if start > SEEK_SECONDS and (container.duration or 0) > start * av.time_base:
            origin = next((frame.time for frame in container.decode(stream)), None) or 0.0
            frames = _from_before(container, stream, origin + start, origin)
        if frames is not None:
            lazily = converter(path, stream)
            yield from with_times(((f.time, lazily(f)) for f in frames), frame_rate(stream), origin)
    if frames is None:
        yield from decode(path, threads)
