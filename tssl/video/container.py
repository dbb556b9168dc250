"""These functions open a video file, and ask its container what needs no decoding."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer

from tssl._core.errors import VideoError
from tssl.video.frames import DEFAULT_FPS, JUMP_SECONDS, check_size, is_jump
from tssl.video.isolation import alive

_PROBES, _COUNTED_PACKETS = 64, 300
_STREAMED = ("mpegts", "mpeg")  # these have no index, and two of them can be joined end to end


def _rank(stream: av.VideoStream) -> tuple[bool, bool, int]:
    """Prefer the default stream and then the largest, as FFmpeg does, but anything to a thumbnail."""
    brief = stream.frames == 1 or stream.metadata.get("DURATION", "1") <= "00:00:00.2"
    area = stream.cctx.width * stream.cctx.height if stream.cctx else 0
    return not brief, bool(stream.disposition & av.stream.Disposition.default), area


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
            if (stream := max(streams, key=_rank)).cctx is None:
                raise VideoError(path, "FFmpeg has no decoder for its codec; re-encode it")
            check_size(path, stream.cctx.width, stream.cctx.height)
            yield container, stream
    except av.FFmpegError as error:
        cause = f"it is damaged or is no video ({error.strerror}); copy it again or re-encode it"
        raise VideoError(path, cause) from None


def packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets that hold data, as far as they can be read."""
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            alive()
            if packet.size:
                yield packet


class Timing(NamedTuple):
    """This is what a file says of its length. It is only good for estimates."""

    frames: float
    fps: float
    jumps: bool  # its clock does, so a time cannot be sought


def _probed_seconds(container: InputContainer, stream: av.VideoStream, size: int) -> list[float]:
    """Return the times of some frames from all over the file, in the file's order."""
    if container.format.name in _STREAMED:
        stamps: list[int] = []
        for step in range(_PROBES + 1):
            container.seek(max(0, min(size * step // _PROBES, size - 2**16)), unsupported_byte_offset=True)
            stamps += islice((p.pts for p in packets(container, stream) if p.pts is not None), 1)
    else:
        with suppress(av.FFmpegError):
            container.seek(0)  # Matroska reads its index only now
        entries = stream.index_entries
        stamps = [entry.timestamp for entry in entries[:: 1 + len(entries) // (4 * _PROBES)]]
    return [float(stamp * (stream.time_base or 0)) for stamp in stamps]


@lru_cache(256)
def _timing(path: Path, size: int, changed: int) -> Timing:
    with open_stream(path) as (container, stream):
        fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
        seconds, steps, usual = (
            (container.duration or 0) / av.time_base,
            [],
            float(stream.guessed_rate or fps),
        )
        if not (stream.frames or seconds):  # a raw stream, or a recording that was never closed
            sizes = [packet.size for packet in islice(packets(container, stream), _COUNTED_PACKETS)]
            return Timing(
                len(sizes) * (size / sum(sizes) if len(sizes) == _COUNTED_PACKETS else 1), fps, False
            )
        if container.format.name in _STREAMED or seconds > JUMP_SECONDS:
            times = _probed_seconds(container, stream, size)
            end = [(container.start_time or 0) / av.time_base + seconds] if times else []
            steps = [b - a for a, b in pairwise(times + end * (container.format.name not in _STREAMED))]
        if len(steady := [step for step in steps if not is_jump(step, usual)]) == len(steps):
            return Timing(stream.frames or seconds * fps, fps, False)
        seconds = math.fsum(steady) * len(steps) / max(1, len(steady))
        return Timing(stream.frames or max(1, seconds * usual), usual, True)


def timing(path: Path) -> Timing:
    return _timing(path.absolute(), (stat := path.stat()).st_size, stat.st_mtime_ns)


def _riff_is_cut(file: BinaryIO, size: int) -> bool:
    """An AVI file is one or more RIFF chunks. A writer that cannot go back leaves their lengths open."""
    while (head := file.read(8))[:4] == b"RIFF" and 0 < (
        length := int.from_bytes(head[4:], "little")
    ) < 2**32 - 1:
        if file.seek(length, os.SEEK_CUR) > size + 1:
            return True
    return False


def lacks_its_end(path: Path, container_name: str) -> bool:
    """Return whether a file's own structure shows that it was cut. Its stated duration may be wrong."""
    with path.open("rb") as file:
        size = path.stat().st_size
        if container_name == "avi":
            return _riff_is_cut(file, size)
        file.seek(max(0, size - 2**16))
        tail = file.read()
    if container_name == "ogg":  # the last page has a flag that says so
        return not any(flags & 4 for flags in tail[tail.rfind(b"OggS") + 5 :][:1])
    if container_name == "mpegts":  # a packet starts with "G"; a recorder may fill the file up with zeros
        return not any(tail[-n:][:1] == b"G" == tail[-n - gap :][:1] for n, gap in _TS_ENDS) and any(
            tail[-188:]
        )
    return False


_TS_ENDS = (
    (188, 188),
    (188, 192),
    (204, 204),
)  # where the last packet starts, and the distance to the one before


def passes_over_errors(path: Path) -> bool:
    """Return whether the demuxer finds errors, which for Matroska and Ogg it tells only to FFmpeg's log.

    This is a pass of its own, because a log that reaches Python can deadlock a decoder's threads.
    """
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=False) as logs, open_stream(path) as (container, stream):
            sum(1 for _ in packets(container, stream))
            return any(name == container.format.name for _, name, _ in logs)
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)
