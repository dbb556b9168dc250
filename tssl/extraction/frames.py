"""One pass over a video gives its flow and the frames to embed. It runs in a decoder process."""

import math
import os
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tssl.cache.spec import TEXT_FPS, CacheSpec, ExtractSettings
from tssl.encoders.info import EncoderInfo
from tssl.video.clock import sampling_ticks
from tssl.video.damage import Damage
from tssl.video.frames import FLOW_FPS, thumbnail
from tssl.video.isolation import isolated
from tssl.video.perturb import perturbed
from tssl.video.reader import WHOLE, decode, header, lazy_frames

MIN_FRAMES = 4  # that a very short clip gets, or half as many at a rate as low as the text stream's
_LONGEST_STILL = 10.0  # seconds, after which even an unchanged frame is encoded
_FAINT_WAIT = 2.0  # seconds that the faintest change waits to be encoded; one twice as strong waits half
_REACH = 0.2  # seconds before and after a frame, whose flow says which of its patches move
_ROWS_AT_ONCE = 128


@dataclass
class KeptFrame:
    seconds: float
    number: int  # among the kept frames; an unchanged frame has the number of the last one that changed
    pixels: np.ndarray | None  # None if the frame before it has the same number
    flow: np.ndarray | None = None  # the rows around it, unless it is unchanged


@dataclass(frozen=True)
class FlowRows:
    rows: np.ndarray
    seconds: np.ndarray
    ends: bool


@dataclass(frozen=True)
class Findings:
    """This follows the last frame of a whole video. Both are empty for nearly every video."""

    loss: str
    remark: str


def shrunk(pixels: np.ndarray, encoder: EncoderInfo) -> np.ndarray:
    """Shrink a large frame once, with timm's own resize, before any view is cut from it.

    Scaling while decoding is no faster, and moves tokens further from timm's (a cosine of 0.9986 at 720p).
    The caller does this and not the decoder process, which so needs no PyTorch.
    """
    if min(pixels.shape[:2]) <= 1.5 * encoder.image_size:
        return pixels
    from tssl.video import render

    how = encoder.crop_fraction, encoder.crop_mode != "squash", encoder.interpolation
    return render.resize_for_crop(render.batch_of(pixels), encoder.image_size, *how)[0].numpy()


def _least_frames(settings: ExtractSettings) -> int:
    return MIN_FRAMES if (settings.fps or 1) > TEXT_FPS else MIN_FRAMES // 2


def kept_count(settings: ExtractSettings, frames: float, source_fps: float) -> int:
    """Estimate how many of these frames are kept."""
    kept = frames * min(1, settings.fps / source_fps) if settings.fps else frames / settings.frame_step
    return max(1, math.ceil(max(kept, min(frames, _least_frames(settings)) * settings.adaptive)))


def _clock(path: Path, settings: ExtractSettings, span: tuple[float, float]) -> Callable[[int, float], float]:
    """Return the function that gives a frame's tick. The first frame of each tick is kept."""
    frames, source_fps = header(path) if settings.adaptive else (0, 1)
    length, fps = min(frames / source_fps, span[1]) - span[0], settings.fps or 1
    if not 0 < length < (least := _least_frames(settings)) / fps:
        return partial(sampling_ticks, frame_step=settings.frame_step, fps=settings.fps)

    def tick(number: int, seconds: float) -> float:
        """A clip that is longer than its header says goes on at the usual rate."""
        since = seconds - span[0]
        return sampling_ticks(
            number, min(since, length) * least / length / fps + max(0, since - length), 1, fps
        )

    return tick


def _pictures(
    path: Path, settings: ExtractSettings, seconds: float, pixels: Callable[..., np.ndarray]
) -> Any:
    """Return a function like a lazy frame's, which applies any perturbation and keeps its results."""
    if not (perturbation := settings.perturbation):
        return cache(pixels)
    key = [settings.seed, zlib.crc32(os.fsencode(path.name)), round(1e6 * seconds)]
    whole = cache(lambda: perturbed(pixels(), perturbation, np.random.default_rng(key)))
    return lambda small=False: thumbnail(whole()) if small else whole()


class _FlowBuffer:
    """This holds each frame back until the flow after it is known, and hands the flow on in batches."""

    def __init__(self) -> None:
        from tssl.video.flow import FlowMeter

        self.meter = FlowMeter()
        self.frames: deque[tuple[KeptFrame, bool]] = deque()  # each with whether it needs its flow
        self._recent: deque[tuple[float, np.ndarray]] = deque(maxlen=4 * FLOW_FPS)
        self._unsent: list[tuple[float, np.ndarray]] = []

    def release(
        self, rows: list[tuple[float, np.ndarray]], ends: bool = False
    ) -> Iterator[KeptFrame | FlowRows]:
        self._recent += rows
        self._unsent += rows
        if ends or len(self._unsent) > _ROWS_AT_ONCE:
            count = len(self._unsent) - (not ends)  # the last batch must not be empty
            seconds, flow = zip(*self._unsent[:count], strict=True)
            yield FlowRows(np.stack(flow), np.array(seconds), ends)
            del self._unsent[:count]
        while self.frames and (ends or (rows and rows[-1][0] >= self.frames[0][0].seconds + _REACH)):
            frame, needs_flow = self.frames.popleft()
            if needs_flow:
                gaps = np.array(
                    [abs(seconds - 0.5 / FLOW_FPS - frame.seconds) for seconds, _ in self._recent]
                )
                frame.flow = np.stack(
                    [self._recent[i][1] for i in np.flatnonzero(gaps <= max(_REACH, gaps.min()))]
                )
            yield frame

    def finish(self) -> Iterator[KeptFrame | FlowRows]:
        return self.release(self.meter.finish(empty=not self._recent), ends=True)


def kept_frames(
    path: Path, spec: CacheSpec, skip: float = 0, span: tuple[float, float] = WHOLE, **options: Any
) -> Iterator[KeptFrame | FlowRows | Findings]:
    """Yield the frames to embed, apart from the first `skip`, and all of the flow if the cache has any."""
    settings, tick_of = spec.settings, _clock(path, spec.settings, span)
    flow = _FlowBuffer() if settings.flow else None
    if settings.adaptive:
        from tssl.video.flow import changed
    count, last_tick, sent = 0, -1.0, -1
    number, changed_at = 0, -math.inf  # of the last frame that changed
    changed_picture: Any = None
    damage = Damage() if span == WHOLE else None
    for index, seconds, pixels in lazy_frames(path, settings.decoder, span=span, damage=damage, **options):
        picture = _pictures(path, settings, seconds, pixels)
        if (tick := tick_of(index, seconds)) > last_tick:
            # A frame is compared with the last one that was encoded, so that a slow change adds up.
            waited = seconds - changed_at if settings.adaptive else _LONGEST_STILL
            margin = max(1.0, _FAINT_WAIT / max(0.5, waited)) if count >= MIN_FRAMES else 1.0
            if waited >= _LONGEST_STILL or changed(changed_picture(small=True), picture(small=True), margin):
                number, changed_at, changed_picture = count, seconds, picture
            if count >= skip:
                frame = KeptFrame(seconds, number, None if number == sent else changed_picture())
                sent = number
                if flow:
                    flow.frames.append((frame, settings.moving and number == count))
                else:
                    yield frame
            count, last_tick = count + 1, tick
        if flow and flow.meter.wants(seconds):
            yield from flow.release(flow.meter.add(seconds, picture(small=True)))
    if flow:
        yield from flow.finish()
    if damage:
        yield Findings(damage.loss(), damage.remark())


def frames_of(spec: CacheSpec, path: Path, **options: Any) -> Generator[KeptFrame | FlowRows | Findings]:
    """Decode a video in a separate process. `options` are those of `kept_frames` and `lazy_frames`."""
    with closing(isolated(kept_frames, path, spec, **options)) as items:
        for item in items:
            if isinstance(item, KeptFrame) and item.pixels is not None:
                item.pixels = shrunk(item.pixels, spec.encoder)
            yield item


def first_frames(path: Path, spec: CacheSpec, position: float, count: int) -> Iterator[np.ndarray]:
    """Yield the pixels of `count` frames from a key frame before `position`, a fraction of the length."""
    plain = replace(spec, settings=replace(spec.settings, flow=False, adaptive=False, decoder="pyav"))
    frames, fps = header(path)
    start, _ = next(decode(path, position * frames / fps), (0.0, None))  # nothing before it must be decoded
    kept: Iterator[Any] = kept_frames(path, plain, span=(start, math.inf))
    return (frame.pixels for frame in islice(kept, count) if not isinstance(frame, Findings))
