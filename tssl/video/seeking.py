"""Frames by number, for training on pixels. A video is decoded once in full, and later only where needed."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import numpy as np

from tssl._core.errors import VideoError
from tssl.video import folder_decoder, pyav_decoder
from tssl.video.frames import DEFAULT_FPS, with_times
from tssl.video.isolation import alive
from tssl.video.reader import as_video_error
from tssl.video.sources import Source, is_pictures

_LANDMARK_GAP = 32  # nearer than this, decoding on is as quick as seeking


@dataclass(frozen=True)
class VideoMetadata:
    stamp: str
    frames: int
    fps: float  # on average
    landmarks: list[list[int]]  # the number and the time stamp of key frames
    digest: str = ""  # of the content, for whoever has read it


def read_metadata(path: Path) -> VideoMetadata:
    """Raises `VideoError` for a video that is damaged anywhere."""
    source, frames, seconds = Source("", path), 0, 0.0
    landmarks: list[list[int]] = []
    with as_video_error(path):
        stamp = source.stamp()
        if is_pictures(path):
            frames = sum(1 for _, pixels in folder_decoder.decode(path) if pixels().size)
        else:
            with pyav_decoder.open_stream(path) as (container, stream):
                latest, stamped = -np.inf, ((frame.time, frame) for frame in container.decode(stream))
                for seconds, frame in with_times(stamped, pyav_decoder.frame_rate(stream)):  # noqa: B007
                    if frame.pts is not None and frame.pts > latest:  # a repeated stamp names no one frame
                        latest = frame.pts
                        if frame.key_frame and frames >= _LANDMARK_GAP + (landmarks or [[0]])[-1][0]:
                            landmarks.append([frames, frame.pts])
                    frames += 1
        if not frames:
            raise VideoError(path, "no frame of it decodes; copy it again or re-encode it")
        fps = (frames - 1) / seconds if seconds else DEFAULT_FPS
        return VideoMetadata(stamp, frames, fps, landmarks)


def _from_landmark(path: Path, landmark: list[int] | None) -> Generator[tuple[int, Callable[[], np.ndarray]]]:
    """Numbered frames. If a seek does not arrive at the landmark itself, they start from the beginning."""
    if is_pictures(path):
        yield from enumerate(pixels for _, pixels in folder_decoder.decode(path))
        return
    with pyav_decoder.open_stream(path) as (container, stream):
        stream.cctx.thread_count = 1
        first, stamp = landmark or (0, None)
        if stamp is not None:
            container.seek(stamp, stream=stream)
        frames = dropwhile(lambda f: stamp is not None and (f.pts or 0) < stamp, container.decode(stream))
        lazily = pyav_decoder.converter(path, stream)
        for number, frame in enumerate(frames, first):
            alive()
            if landmark and number == first and not (frame.key_frame and frame.pts == stamp):
                break
            yield number, lazily(frame)
    if landmark:
        yield from _from_landmark(path, None)


def frames_at(path: Path, known: VideoMetadata, numbers: list[int]) -> Iterator[np.ndarray]:
    """The pixels of these frames, whose numbers rise."""
    starts, done = [number for number, _ in known.landmarks], 0
    with as_video_error(path):
        while done < len(numbers):
            place = bisect_right(starts, numbers[done])
            with closing(_from_landmark(path, known.landmarks[place - 1] if place else None)) as frames:
                for number, pixels in frames:
                    if number == numbers[done]:
                        yield pixels()
                        done += 1
                        if done == len(numbers) or _far(starts, number, numbers[done]):
                            break
                else:
                    raise VideoError(path, "it changed while it was being read; run the command again")


def _far(starts: list[int], here: int, wanted: int) -> bool:
    """Whether a seek to the landmark before `wanted` saves enough decoding."""
    return bisect_right(starts, wanted) > bisect_right(starts, here + _LANDMARK_GAP)
