"""This module yields the frames that a cache embeds. It runs in decoder processes, so it imports little."""

import os
import zlib
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tssl.cache.spec import CacheSpec
from tssl.encoders.info import EncoderInfo
from tssl.video.frames import Frame
from tssl.video.isolation import isolated
from tssl.video.perturb import perturbed
from tssl.video.reader import frames_at, read_frames


def shrunk(pixels: np.ndarray, encoder: EncoderInfo) -> np.ndarray:
    """Shrink a large frame once, with timm's own resize, before any view is cut from it.

    Scaling while decoding is no faster, and moves tokens further from timm's (a cosine of 0.9986 at 720p).
    """
    if min(pixels.shape[:2]) <= 1.5 * encoder.image_size:
        return pixels
    from tssl.video import render

    how = encoder.crop_fraction, encoder.crop_mode != "squash", encoder.interpolation
    return render.resize_for_crop(render.batch_of(pixels), encoder.image_size, *how)[0].numpy()


def kept_frames(path: Path, spec: CacheSpec, limit: int | None = None, **options: Any) -> Iterator[Frame]:
    settings = spec.settings
    options |= {"decoder": settings.decoder, "frame_step": settings.frame_step, "fps": settings.fps}
    for frame in islice(read_frames(path, **options), limit):
        pixels = frame.pixels
        if settings.perturbation:
            key = [settings.seed, zlib.crc32(os.fsencode(path.name)), round(1e6 * frame.seconds)]
            pixels = perturbed(pixels, settings.perturbation, np.random.default_rng(key))
        yield Frame(frame.seconds, shrunk(pixels, spec.encoder))


def frames_of(spec: CacheSpec, path: Path, **options: Any) -> Generator[Frame]:
    """Decode a video in a separate process. `options` are `limit` and those of `read_frames`."""
    return isolated(kept_frames, path, spec, **options)


def shrunk_frames_at(path: Path, times: list[float], encoder: EncoderInfo) -> Iterator[np.ndarray]:
    return (shrunk(pixels, encoder) for pixels in frames_at(path, times))
