"""Read any video in the same way, whichever decoder does the work."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import VideoError, check_choice
from tssl.video import folder_decoder, pyav_decoder
from tssl.video.clock import STAMP_ROUNDING, sampling_ticks
from tssl.video.frames import DEFAULT_FPS, Frame, LazyFrame
from tssl.video.isolation import isolated, isolated_call
from tssl.video.sources import frame_files, is_pictures

_NO_FRAME = "no frame of it decodes; copy it again or re-encode it"


@contextmanager
def as_video_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VideoError(path, f"it cannot be read ({error.strerror}); check the path and rights") from None


def _decode(path: Path, decoder: str, threads: int, position: float, start: float) -> Iterator[LazyFrame]:
    check_choice("decoder", decoder, ("pyav", "decord"))
    if is_pictures(path):
        return folder_decoder.decode(path, position)
    if decoder == "decord" and not position:
        from tssl.video import decord_decoder

        return decord_decoder.decode(path)
    return pyav_decoder.decode(path, threads, position, start)


def lazy_frames(
    path: Path,
    decoder: str = "pyav",
    position: float = 0.0,
    span: tuple[float, float] = (0.0, math.inf),
    threads: int = 1,
) -> Iterator[tuple[int, float, Callable[..., np.ndarray]]]:
    """Yield the number, the time and the lazy pixels of every frame in `span`, as `read_frames` describes."""
    found, seconds = False, None
    with as_video_error(path):
        for index, (seconds, pixels) in enumerate(_decode(path, decoder, threads, position, span[0])):
            if seconds + STAMP_ROUNDING >= span[1] and found:
                break
            if seconds + STAMP_ROUNDING >= span[0]:
                found = True
                yield index, seconds, pixels
    if not found and seconds is not None:
        raise VideoError(path, f"it ends at {seconds:.1f} s, before {span[0]:g} s; choose an earlier start")
    if not found:
        raise VideoError(path, _NO_FRAME)


def read_frames(
    path: PathLike,
    *,
    decoder: str = "pyav",
    frame_step: int = 1,
    fps: float | None = None,
    skip: int = 0,
    position: float = 0.0,
    span: tuple[float, float] = (0.0, math.inf),
    threads: int = 1,
) -> Generator[Frame]:
    """Yield a video's frames one at a time, or raise `VideoError`.

    Every `frame_step`-th frame is kept or, with `fps`, the first of each 1/fps seconds. No frame is repeated.
    The first `skip` kept frames are passed over. Reading starts near `position`, a fraction of the length,
    and times then count from there. `span` gives the seconds at which to start and to stop.
    """
    kept, last_tick = 0, -1
    for index, seconds, pixels in lazy_frames(Path(path), decoder, position, span, threads):
        if (tick := sampling_ticks(index, seconds, frame_step, fps)) > last_tick:
            kept, last_tick = kept + 1, tick
            if kept > skip:
                yield Frame(seconds, pixels())


def frame_times(path: Path) -> list[float]:
    """Return the time of every frame. An image is opened too, so that a damaged one is found."""
    pictures, frames = is_pictures(path), _decode(path, "pyav", 1, 0.0, 0.0)
    if not (times := [seconds for seconds, pixels in frames if not pictures or pixels().size]):
        raise VideoError(path, _NO_FRAME)
    return times


def frames_at(path: Path, times: list[float]) -> Iterator[np.ndarray]:
    """Yield the first frame at or after each of these rising times, and seek over long gaps."""
    wanted = deque(times)
    with as_video_error(path):
        while wanted:
            seek_cost = 0.0  # a seek arrives early, in some videos at their very start
            for seconds, pixels in _decode(path, "pyav", 1, 0.0, wanted[0]):
                seek_cost = seek_cost or max(pyav_decoder.SEEK_SECONDS, wanted[0] - seconds)
                if seconds >= wanted[0]:
                    yield pixels()
                    wanted.popleft()
                    if not wanted or wanted[0] - seconds > seek_cost:
                        break
            else:
                raise VideoError(path, "it changed while it was being read; run the command again")


def first_frame(path: Path) -> np.ndarray:
    (frame,) = isolated(read_frames, path, span=(0.0, 0.0))
    return frame.pixels


def header(path: Path) -> tuple[float, float]:
    """Return the frame count and the frame rate that a video claims. They are only good for estimates."""
    with as_video_error(path):
        if is_pictures(path):
            return len(frame_files(path)) if path.is_dir() else 1, DEFAULT_FPS
        return pyav_decoder.header_length(path)


def nominal_fps(path: Path) -> float:
    return isolated_call(header, path)[1]
