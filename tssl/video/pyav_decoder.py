"""Decode with PyAV, which is the default decoder. It goes on after an error."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, dropwhile
from operator import attrgetter
from pathlib import Path

import av
from av.container import InputContainer

from tssl.video.container import lacks_its_end, open_stream, passes_over_errors, timing
from tssl.video.conversion import converter
from tssl.video.damage import Damage
from tssl.video.frames import DEFAULT_FPS, LazyFrame, with_times

SEEK_SECONDS = 1.5  # Over a shorter gap, decoding every frame is as quick as seeking.
_HURRY_MARGIN = 0.5  # seconds before a sought time, from which on every frame is decoded


class _NeedsOneThread(Exception):
    """Several threads report an error late, and good frames are then lost with it."""


def _time_by_index(packet: av.Packet, stream: av.VideoStream) -> None:
    """AVI's demuxer counts the chunks that it finds, so after a lost one only the index has the true time."""
    entries, position = stream.index_entries, (packet.pos or 0) - 8
    at = bisect_left(entries, position, key=attrgetter("pos"))
    if at < len(entries) and entries[at].pos == position and packet.dts is not None:
        lost = max(0, entries[at].timestamp - packet.dts)
        packet.dts, packet.pts = packet.dts + lost, None if packet.pts is None else packet.pts + lost


def checked_packets(container: InputContainer, stream: av.VideoStream, damage: Damage) -> Iterator[av.Packet]:
    """Yield the packets up to the end or to an error, and note what is wrong with them."""
    name, count, listed = container.format.name, 0, len(stream.index_entries)
    try:
        for packet in container.demux(stream):
            count += packet.pos is not None
            if packet.is_corrupt:  # two healthy transport streams have such a packet where they were joined
                (damage.doubts if name == "mpegts" else damage.faults).append(damage.now)
            if packet.size:
                if name == "avi":
                    _time_by_index(packet, stream)
                yield packet
    except av.FFmpegError:
        damage.cut = True
    damage.broken |= count < listed and (name == "avi" or "mp4" in name)  # these list every packet


def check_container(path: Path, container: InputContainer, stream: av.VideoStream, damage: Damage) -> None:
    """Note what the container shows to be wrong, once all of it has been read."""
    name, clock = container.format.name, timing(path)
    # Elsewhere a length is a guess, or is that of the sound.
    if stream.frames or (container.duration and not (clock.jumps or container.streams.audio)):
        damage.promised = clock.frames / clock.fps
    damage.cut |= lacks_its_end(path, name) or (name == "mxf" and damage.promised > damage.now + 0.5)
    if "mp4" in name and not stream.frames:  # it is in fragments, and reading stops at one that is destroyed
        lasts = (entry for each in container.streams for entry in each.index_entries[-1:])
        damage.cut |= 0.99 * path.stat().st_size - max((e.pos + e.size for e in lasts), default=0) > 2**15
    damage.broken |= name in ("matroska,webm", "ogg") and passes_over_errors(path)


def _decoded(
    container: InputContainer, stream: av.VideoStream, damage: Damage, hurry: float = -math.inf
) -> Iterator[av.VideoFrame]:
    """Yield the frames that decode, but before the second `hurry` only those that others refer to."""
    # A capture of a broadcast may start with frames that lack their key frame, and that is no damage.
    begun = any(name in container.format.name for name in ("mp4", "matroska", "avi"))
    threaded, last_sent, last_shown = stream.cctx.thread_count != 1, -math.inf, -math.inf
    for packet in chain(checked_packets(container, stream, damage), [None]):
        if packet is not None:
            begun |= packet.is_keyframe
            seconds = math.nan if packet.pts is None else float(packet.pts * (packet.time_base or 0))
            stream.cctx.skip_frame = "NONREF" if seconds < hurry else "DEFAULT"
            last_sent = last_sent if packet.is_discard or seconds < hurry else max(last_sent, seconds)
        try:
            frames = stream.cctx.decode(packet)
            faulty = any(frame.is_corrupt for frame in frames)
        except av.error.MemoryError:
            raise
        except av.FFmpegError:
            frames, faulty = [], True
        if faulty and begun:
            damage.faults.append(damage.now)
        if threaded and damage.faults:
            raise _NeedsOneThread
        for frame in frames:
            frame.time_base = stream.time_base  # the last ones come without a packet to take it from
            last_shown = max(last_shown, math.inf if frame.time is None else frame.time)
            yield frame
    if threaded and last_sent - last_shown > 1.5 / float(stream.guessed_rate or DEFAULT_FPS):
        raise _NeedsOneThread  # an error in the last packets is not reported at all


def _from_before(
    container: InputContainer, stream: av.VideoStream, time: float, origin: float
) -> Iterator[av.VideoFrame] | None:
    """Seek to `time` or earlier and return the frames from there, or None if only the start would do.

    In MPEG-TS a seek lands on the next key frame, so the search goes further back until it is early enough.
    """
    # In an MPEG program stream, times are guesses until the next stamp, which comes within 0.7 seconds.
    guessed = container.format.name == "mpeg"
    margin, hurry = 2.0 * guessed, -math.inf if guessed else time - _HURRY_MARGIN
    while time - margin > origin:
        try:
            container.seek(int((time - margin) * av.time_base))
        except av.FFmpegError:  # a damaged file may have lost its index
            return None
        first = next(frames := _decoded(container, stream, Damage(), hurry), None)
        if first is not None and first.key_frame and first.time is not None and first.time <= time - guessed:
            return dropwhile(lambda frame: guessed and (frame.time or 0) < time - 0.2, chain([first], frames))
        margin = 4 * margin or 2.0
    return None


def _timed(path: Path, threads: int, start: float, wanted: Damage | None) -> Iterator[LazyFrame]:
    with open_stream(path) as (container, stream):
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", threads
        damage, clock = wanted or Damage(), timing(path)
        if (first := next(rest := _decoded(container, stream, damage), None)) is None:
            return
        # If the first frames are lost, the others keep their times.
        origin = (
            float(stream.start_time * (stream.time_base or 0))
            if damage.faults and stream.start_time is not None
            else None
        )
        frames: Iterator[av.VideoFrame] | None = chain([first], rest)
        if start > SEEK_SECONDS and (container.duration or 0) > start * av.time_base and not clock.jumps:
            origin = (first.time or 0.0) if origin is None else origin
            frames = _from_before(container, stream, origin + start, origin)
        if frames is not None:
            lazily = converter(path, stream)
            yield from with_times(((f.time, lazily(f)) for f in frames), clock.fps, origin, wanted)
            if wanted:
                check_container(path, container, stream, wanted)
    if frames is None:
        yield from _timed(path, threads, 0.0, wanted)


def decode(path: Path, threads: int, start: float = 0.0, damage: Damage | None = None) -> Iterator[LazyFrame]:
    """Yield every frame from the second `start` on, and some from the key frame before it."""
    latest = -math.inf
    try:
        for latest, pixels in _timed(path, threads, start, damage):
            yield latest, pixels
    except _NeedsOneThread:
        if damage:
            damage.clear()
        yield from (frame for frame in _timed(path, 1, start, damage) if frame[0] > latest)
