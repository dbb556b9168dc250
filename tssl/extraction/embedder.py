"""These functions turn decoded frames into tokens, exactly as a cache's settings say."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tssl._core.errors import TsslError, VideoError
from tssl._core.progress import Progress
from tssl.cache import arrays
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.encoders.files import trained_on
from tssl.engines.base import Engine
from tssl.engines.choice import Trial, choose_engine, float_engine
from tssl.extraction.frames import frames_of
from tssl.extraction.jobs import Job
from tssl.video import render
from tssl.video.sources import Source
from tssl.video.views import plan_view

if TYPE_CHECKING:
    from tssl.encoders.image import FrameEncoder

CALIBRATION_CROPS, CALIBRATION_CLIPS = 24, 4
HELD_OUT_CLIPS, HELD_OUT_FRAMES, HELD_OUT_STRIDE = 4, 8, 2


def _in_clips(spec: CacheSpec, frames: list[np.ndarray]) -> list[np.ndarray]:
    """Repeat the last frame until the frames fill whole clips of a video model."""
    return frames + frames[-1:] * (-len(frames) % spec.encoder.frames)


def render_view(spec: CacheSpec, frames: Tensor, video_id: str, view: int, first: int) -> Tensor:
    settings, encoder = spec.settings, spec.encoder
    if view > 0:
        plan = plan_view(settings.augmentation, settings.seed, video_id, view, first, len(frames))
        return render.augmented_view(frames, plan, encoder.image_size)
    fraction, keep_aspect = encoder.crop_fraction, encoder.crop_mode != "squash"
    if settings.fit == "whole":
        fraction, keep_aspect = 1.0, False
    return render.plain_view(frames, encoder.image_size, fraction, keep_aspect, encoder.interpolation)


@dataclass
class _Sampler:
    """This draws held-out and calibration crops from shuffled videos, and from different ones if it can."""

    spec: CacheSpec
    sources: Sequence[Source]

    @cached_property
    def _sets(self) -> tuple[list[Source], list[Source]]:
        """Split the videos that decode into those to hold out and those to calibrate on."""
        decoding = (source for source in self.sources if self._clip(source, 0.0, slice(0, 1), 0))
        usable = list(islice(decoding, HELD_OUT_CLIPS + CALIBRATION_CROPS))
        held = min(HELD_OUT_CLIPS, max(1, len(usable) // 2))
        return usable[:held], usable[held:] or usable

    def _clip(self, source: Source, position: float, frames: slice, view: int) -> list[Tensor]:
        for start in (position, 0.0):  # not every file can seek
            pixels: list[np.ndarray] = []
            with suppress(VideoError):  # extraction will report it; the frames before it still serve
                decoded = frames_of(self.spec, source.path, position=start, limit=frames.stop)
                pixels.extend(frame.pixels for frame in decoded)
            if pixels:
                stacked = torch.from_numpy(np.stack(_in_clips(self.spec, pixels[frames] or pixels[-1:])))
                return [render_view(self.spec, stacked, source.id, view, 0)]
        return []

    def _clips(self, sources: Sequence[Source], wanted: list[tuple[float, slice, int]]) -> list[Tensor]:
        clips = [clip for source, want in zip(cycle(sources), wanted) for clip in self._clip(source, *want)]
        if not clips:
            raise TsslError(f"no video decodes, not {self.sources[0].path} or any other; re-encode them")
        return clips

    def _model_clips(self, sources: Sequence[Source], count: int) -> Tensor:
        frames = slice(self.spec.encoder.frames)
        return torch.cat(self._clips(sources, [(i / count, frames, 0) for i in range(count)]))

    def held_out(self) -> list[Tensor]:
        if self.spec.encoder.frames > 1:  # a clip has one feature, so the change between clips is what counts
            return [self._model_clips(self._sets[0], HELD_OUT_CLIPS)]
        frames = slice(0, HELD_OUT_FRAMES * HELD_OUT_STRIDE, HELD_OUT_STRIDE)
        wanted = [((i + 0.5) / HELD_OUT_CLIPS, frames, 0) for i in range(HELD_OUT_CLIPS)]
        # Neighbouring frames have nearly the same error, so half of them measure it as well as all.
        return [clip[::2] if len(clip) > 4 else clip for clip in self._clips(self._sets[0], wanted)]

    def calibration(self) -> Tensor:
        if self.spec.encoder.frames > 1:
            return self._model_clips(self._sets[1], CALIBRATION_CLIPS)
        # Calibration takes the odd frames after a key frame, because the held-out clips take the even ones.
        wanted = [
            (i / CALIBRATION_CROPS, slice(1 + i % 4 * 2, 2 + i % 4 * 2), i % self.spec.settings.views)
            for i in range(CALIBRATION_CROPS)
        ]
        return torch.cat(self._clips(self._sets[1], wanted))


def _load(name: str, image_size: int | None, progress: Progress) -> FrameEncoder:
    from tssl.encoders.video.loading import load_model  # an int8 cache never needs timm's slow import

    return load_model(name, image_size, progress)


def new_engine(
    settings: ExtractSettings, sources: Sequence[Source], crops: int, device: torch.device, progress: Progress
) -> tuple[CacheSpec, Engine, list[Trial]]:
    """Settle everything that `settings` leaves open, for a new cache of about `crops` crops."""
    encoder = _load(settings.encoder, settings.image_size, progress)
    info, size = encoder.info, encoder.info.image_size
    sampler = _Sampler(CacheSpec(settings, info), sources)
    device = torch.device("cpu") if settings.precision == "int8" else device
    engine, trials = choose_engine(
        encoder, size, settings.precision, device, crops, sampler.calibration, sampler.held_out, progress
    )
    settled: dict[str, Any] = {"encoder": info.name, "image_size": size, "precision": engine.precision}
    settings = replace(settings, **settled)
    return CacheSpec(settings, info, trained_on=trained_on(info.name, info.weights)), engine, trials


def stored_engine(
    spec: CacheSpec,
    folder: Path,
    crops: int,
    device: torch.device,
    progress: Progress,
    repeatable: bool = True,
) -> Engine:
    """Return an engine that embeds as a cache or an index did. `folder` holds its int8 model, if any."""
    if spec.imported:
        raise TsslError("these tokens were imported, so no encoder can embed a file alike; query by id")
    if spec.settings.precision == "int8":
        from tssl.engines.openvino import OpenVinoEngine, from_bytes

        return OpenVinoEngine(from_bytes(*arrays.read_model(folder)), "int8")
    encoder = _load(spec.encoder.name, spec.encoder.image_size, progress)
    if encoder.info.weights != spec.encoder.weights:
        raise TsslError(
            f"the weights of {spec.encoder.name} have changed since {folder.parent} was made; "
            "restore them, or extract into a new cache"
        )
    size, precision = spec.encoder.image_size, spec.settings.precision
    return float_engine(encoder, size, precision, device, crops, progress, repeatable)


def embed_frames(
    spec: CacheSpec, engine: Engine, job: Job, first: int, frames: list[np.ndarray]
) -> np.ndarray:
    """Embed consecutive frames of a video, which start at frame `first`, as [frame, view, dim] float16."""
    video, count = job.source.id, len(frames)
    tokens = np.empty((count, spec.settings.views, spec.encoder.dim), np.float16)
    views = range(1 if job.donor else 0, spec.settings.views)
    if job.donor:
        tokens[:, 0] = job.donor.gather(job.donor.positions([video]), first + np.arange(count))
    if views:
        stacked = engine.upload(_in_clips(spec, frames))
        crops = torch.cat([render_view(spec, stacked, video, view, first) for view in views])
        embedded = engine.embed(crops).reshape(len(views), len(stacked), -1)
        with np.errstate(over="ignore"):  # the caller refuses infinities
            tokens[:, views.start :] = embedded[:, :count].swapaxes(0, 1)
    return tokens
