"""One way to read any video, whichever decoder does the work."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from tssl.artefact import PathLike
from tssl.errors import VideoError, check_choice
from tssl.video import folder_decoder, pyav_decoder
from tssl.video.frames import DEFAULT_FPS, Frame, LazyFrame
from tssl.video.sources import frame_files

_STAMP_ROUNDING = 0.001  # Matroska keeps times in whole milliseconds


@contextmanager
def as_video_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VideoError(path, f"it cannot be read ({error.strerror}); check the path and rights") from None


def _decode(path: Path, decoder: str, threads: int, at: float) -> Iterator[LazyFrame]:
    check_choice("decoder", decoder, ("pyav", "decord"))
    if path.is_dir():
        return folder_decoder.decode(path, at)
    if decoder == "decord" and not at:
        from tssl.video import decord_decoder

        return decord_decoder.decode(path)
    return pyav_decoder.decode(path, threads, at)


def read_frames(
    path: PathLike,
    *,
    decoder: str = "pyav",
    frame_step: int = 1,
    fps: float | None = None,
    skip: int = 0,
    position: float = 0.0,
    threads: int = 1,
) -> Generator[Frame, None, None]:
    """Yield a video's frames one at a time, or raise `VideoError`.

    Keeps every `frame_step`-th frame, or with `fps` the first of each 1/fps seconds; none is repeated.
    The first `skip` of those are passed over. `position`, a fraction of the length,
    starts somewhere near there, and times then count from that place.
    """
    path = Path(path)
    kept, last_tick = 0, -1
    with as_video_error(path):
        for index, (seconds, pixels) in enumerate(_decode(path, decoder, threads, position)):
            tick = math.floor((seconds + _STAMP_ROUNDING) * fps) if fps else index // frame_step
            if tick > last_tick:
                kept, last_tick = kept + 1, tick
                if kept > skip:
                    yield Frame(seconds, pixels())
    if not kept:
        raise VideoError(path, "no frame of it decodes; copy it again or re-encode it")


def _header(path: Path) -> tuple[float, float]:
    with as_video_error(path):
        return (len(frame_files(path)), DEFAULT_FPS) if path.is_dir() else pyav_decoder.header_length(path)


def nominal_fps(path: Path) -> float:
    return _header(path)[1]


def estimate_frames(path: Path, frame_step: int, fps: float | None) -> int:
    """About how many frames `read_frames` will yield, without decoding."""
    frames, rate = _header(path)
    return max(1, math.ceil(frames * min(1, fps / rate) if fps else frames / frame_step))
