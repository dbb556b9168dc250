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
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.cache.streams import MOVING, TOKENS
from tssl.encoders.files import trained_on
from tssl.engines.base import Engine, TorchEngine
from tssl.engines.choice import Trial, choose_engine, float_engine
from tssl.extraction.frames import KeptFrame, first_frames, shrunk
from tssl.extraction.jobs import Job
from tssl.extraction.moving import pooled_patches
from tssl.extraction.quantised import int8_engine
from tssl.video import render
from tssl.video.isolation import isolated
from tssl.video.sources import Source
from tssl.video.views import ViewPlan, is_augmented, plan_view

if TYPE_CHECKING:
    from tssl.encoders.image import FrameEncoder, WithPatches

CALIBRATION_CROPS, CALIBRATION_CLIPS = 16, 4
HELD_OUT_CLIPS, HELD_OUT_FRAMES, HELD_OUT_STRIDE = 4, 8, 2


def _in_clips(spec: CacheSpec, frames: list[np.ndarray]) -> list[np.ndarray]:
    """Repeat the last frame until the frames fill whole clips of a video model."""
    return frames + frames[-1:] * (-len(frames) % spec.encoder.frames)


def _framing(spec: CacheSpec) -> tuple[float, bool]:
    """Return the share of the resized frame's side that view 0 keeps, and whether its aspect is kept."""
    whole = spec.settings.fit == "whole"
    return (1.0, False) if whole else (spec.encoder.crop_fraction, spec.encoder.crop_mode != "squash")


def _extent(spec: CacheSpec, frames: Tensor) -> tuple[float, float]:
    """Return the share of the frames' width and height that view 0 shows."""
    (fraction, keeps_aspect), (height, width) = _framing(spec), frames.shape[1:3]
    side = fraction * min(height, width)
    return (side / width, side / height) if keeps_aspect else (fraction, fraction)


def render_view(spec: CacheSpec, frames: Tensor, video_id: str, view: int, numbers: np.ndarray) -> Tensor:
    """Render one view of frames, which have these rising numbers among their video's kept frames."""
    settings, size, first = spec.settings, spec.encoder.image_size, int(numbers[0])
    if view == 0:
        return render.plain_view(frames, size, *_framing(spec), spec.encoder.interpolation)
    plan = plan_view(
        settings.augmentation, settings.seed, video_id, view, first, int(numbers[-1]) + 1 - first
    )
    return render.augmented_view(frames, ViewPlan(*(x[numbers - first] for x in vars(plan).values())), size)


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
        pixels: list[np.ndarray] = []
        with suppress(VideoError):  # extraction will report it; the frames before it still serve
            decoded = isolated(first_frames, source.path, self.spec, position, frames.stop)
            pixels.extend(shrunk(frame, self.spec.encoder) for frame in decoded)
        if not pixels:
            return self._clip(source, 0.0, frames, view) if position else []  # not every file can seek
        stacked = torch.from_numpy(np.stack(_in_clips(self.spec, pixels[frames] or pixels[-1:])))
        return [render_view(self.spec, stacked, source.id, view, np.arange(len(stacked)))]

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


def _load(
    settings: ExtractSettings, progress: Progress, dim: int | None = None
) -> FrameEncoder | WithPatches:
    """Load an encoder. A stored cache's `dim` shows whether it has CLIP's image vectors or its CLS tokens."""
    from tssl.encoders.image import WithPatches  # an int8 cache never needs timm's slow import
    from tssl.encoders.video.loading import load_model

    encoder = load_model(settings.encoder, settings.image_size, progress, projected=True)
    if dim not in (None, encoder.info.dim):
        encoder = load_model(settings.encoder, settings.image_size, progress)
    encoder.sparse = settings.adaptive
    return WithPatches(encoder) if settings.moving else encoder


def new_engine(
    settings: ExtractSettings,
    sources: Sequence[Source],
    crops: int,
    device: torch.device,
    progress: Progress,
    for_words: bool = False,
) -> tuple[CacheSpec, Engine, list[Trial]]:
    """Settle everything that `settings` leaves open, for a new cache of about `crops` crops."""
    encoder = _load(settings, progress)
    info, size = encoder.info, encoder.info.image_size
    # Sparse frames would take long to decode, and a short clip would have too few.
    sampler = _Sampler(
        CacheSpec(replace(settings, fps=None) if settings.adaptive else settings, info), sources
    )
    device = torch.device("cpu") if settings.precision == "int8" else device
    engine, trials = choose_engine(
        encoder,
        size,
        settings.precision,
        device,
        crops,
        sampler.calibration,
        sampler.held_out,
        progress,
        for_words,
    )
    settled: dict[str, Any] = {"encoder": info.name, "image_size": size, "precision": engine.precision}
    settings = replace(settings, **settled)
    return CacheSpec(settings, info, trained_on=trained_on(info.name, info.weights)), engine, trials


def idle_engine() -> Engine:
    """Return an engine without an encoder, for work that embeds nothing."""
    return TorchEngine(torch.nn.Identity(), "fp32", torch.device("cpu"))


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
        return int8_engine(folder)
    settings = replace(spec.settings, encoder=spec.encoder.name, image_size=spec.encoder.image_size)
    encoder = _load(settings, progress, spec.encoder.dim)
    if encoder.info.weights != spec.encoder.weights:
        raise TsslError(
            f"the weights of {spec.encoder.name} have changed since {folder.parent} was made; "
            "restore them, or extract into a new cache"
        )
    size, precision = spec.encoder.image_size, spec.settings.precision
    return float_engine(encoder, size, precision, device, crops, progress, repeatable)


def embed_frames(
    spec: CacheSpec, engine: Engine, job: Job, first: int, frames: list[KeptFrame], encoded: str
) -> tuple[dict[str, np.ndarray], int]:
    """Embed consecutive kept frames from frame `first` on. Return their rows by stream, and the crops spent.

    The tokens are returned as the stream `encoded`. Those of a frame without pixels are left at 0, for the
    caller to copy from the frame before.
    """
    settings, video, count = spec.settings, job.source.id, len(frames)
    rows = {MOVING: np.zeros((count, *spec.streams[MOVING].shape), np.float32)} if settings.moving else {}
    rows[encoded] = tokens = np.zeros((count, *spec.streams[TOKENS].shape), np.float32)
    crops = 0
    fresh = np.flatnonzero([frame.pixels is not None for frame in frames])
    if job.donor:
        tokens[:, 0] = job.donor.reader(encoded).rows(video, slice(first, first + count))[:, 0]
        if MOVING in rows:
            rows[MOVING][:] = job.donor.reader(MOVING).rows(video, slice(first, first + count))
    if len(fresh):
        pixels = _in_clips(spec, [frame.pixels for frame in frames if frame.pixels is not None])
        stacked, numbers = engine.upload(pixels), np.array([frames[index].number for index in fresh])
        numbers = np.append(numbers, numbers[-1] + 1 + np.arange(len(pixels) - len(fresh)))
        share, everything = settings.augmented_share, np.arange(len(pixels))
        augmented = np.flatnonzero([is_augmented(share, settings.seed, video, n) for n in numbers.tolist()])
        wanted = {0: everything[: 0 if job.donor else None]} | dict.fromkeys(
            range(1, settings.views), augmented
        )
        wanted = {view: which for view, which in wanted.items() if len(which)}
        rendered = [
            render_view(
                spec, stacked if len(which) == len(pixels) else stacked[which], video, view, numbers[which]
            )
            for view, which in wanted.items()
        ]
        outputs = engine.run(torch.cat(rendered)).split(list(map(len, rendered))) if wanted else ()
        if 0 not in wanted:
            tokens[:] = tokens[:, :1]
        for (view, which), output in zip(wanted.items(), outputs, strict=True):
            real = which[which < len(fresh)]
            found = (output[:, 0] if settings.moving else output)[: len(real)].float().cpu().numpy()
            tokens[fresh[real], slice(view, view + 1 if view else None)] = found[:, None]  # view 0 fills all
            crops += len(real)
            flows = {index: flow for index in fresh.tolist() if (flow := frames[index].flow) is not None}
            if not view and flows:
                patches = output[len(fresh) - len(flows) :, 1:]  # only a resumed first frame can lack flow
                pooled = pooled_patches(patches, list(flows.values()), _extent(spec, stacked))
                rows[MOVING][list(flows)] = pooled.cpu().numpy()
    with np.errstate(over="ignore"):  # the caller refuses infinities
        return {name: values.astype(np.float16) for name, values in rows.items()}, crops
