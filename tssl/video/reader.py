"""Read any video in the same way, whichever decoder does the work."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import VideoError, check_choice
from tssl.video import decord_decoder, folder_decoder, pyav_decoder
from tssl.video.clock import STAMP_ROUNDING, sampling_ticks
from tssl.video.container import timing
from tssl.video.damage import Damage
from tssl.video.frames import DEFAULT_FPS, Frame, LazyFrame
from tssl.video.isolation import isolated
from tssl.video.sources import as_video_error, is_pictures

WHOLE = (0.0, math.inf)  # the span of a whole video
NO_FRAME = "no frame of it decodes; copy it again or re-encode it"


def decode(
    path: Path, start: float = 0.0, decoder: str = "pyav", threads: int = 1, damage: Damage | None = None
) -> Iterator[LazyFrame]:
    """Yield a video's frames from the second `start`, or from as near before it as a seek can go.

    To learn what was lost, pass `damage` and read the whole video.
    """
    check_choice("decoder", decoder, ("pyav", "decord"))
    with as_video_error(path):
        if is_pictures(path):
            yield from folder_decoder.decode(path, start, damage)
        elif decoder == "decord" and decord_decoder.can_read(path):
            yield from decord_decoder.decode(path)
        else:
            yield from pyav_decoder.decode(path, threads, start, damage)


def lazy_frames(
    path: Path,
    decoder: str = "pyav",
    span: tuple[float, float] = WHOLE,
    threads: int = 1,
    damage: Damage | None = None,
) -> Iterator[tuple[int, float, Callable[..., np.ndarray]]]:
    """Yield the number, the time and the lazy pixels of every frame in `span`, as `read_frames` describes."""
    found, seconds = False, None
    for index, (seconds, pixels) in enumerate(decode(path, span[0], decoder, threads, damage)):
        if seconds + STAMP_ROUNDING >= span[1] and found:
            break
        if seconds + STAMP_ROUNDING >= span[0]:
            found = True
            yield index, seconds, pixels
    if not found and seconds is not None:
        raise VideoError(path, f"it ends at {seconds:.1f} s, before {span[0]:g} s; choose an earlier start")
    if not found:
        raise VideoError(path, NO_FRAME)


def read_frames(
    path: PathLike,
    *,
    decoder: str = "pyav",
    frame_step: int = 1,
    fps: float | None = None,
    span: tuple[float, float] = WHOLE,
    threads: int = 1,
) -> Generator[Frame]:
    """Yield a video's frames one at a time, or raise `VideoError`.

    Every `frame_step`-th frame is kept or, with `fps`, the first of each 1/fps seconds. No frame is repeated.
    `span` gives the seconds at which to start and to stop.
    """
    last_tick = -1
    for index, seconds, pixels in lazy_frames(Path(path), decoder, span, threads):
        if (tick := sampling_ticks(index, seconds, frame_step, fps)) > last_tick:
            last_tick = tick
            yield Frame(seconds, pixels())


def frame_times(path: Path, damage: Damage | None = None) -> list[float]:
    """Return the time of every frame. An image is opened too, so that a damaged one is found."""
    pictures = is_pictures(path)
    return [
        seconds for _, seconds, pixels in lazy_frames(path, damage=damage) if not pictures or pixels().size
    ]


def frames_at(path: Path, times: list[float]) -> Iterator[np.ndarray]:
    """Yield the first frame at or after each of these rising times, and seek over long gaps."""
    wanted = deque(times)
    while wanted:
        seek_cost = 0.0  # a seek arrives early, in some videos at their very start
        for seconds, pixels in decode(path, wanted[0]):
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
            return folder_decoder.frame_count(path), DEFAULT_FPS
        return timing(path)[:2]
