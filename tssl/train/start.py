"""Every trainer on pixels starts by loading an encoder and choosing its videos."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint
from tssl._core.errors import SettingError, check_choice
from tssl._core.optimisation import OptimiserSettings
from tssl._core.progress import SILENT
from tssl._core.settings import given
from tssl.cache.spec import CacheSpec, ExtractSettings, TokenOptions
from tssl.datasets.table import Row
from tssl.encoders.files import trained_on
from tssl.encoders.image import FrameEncoder, load_encoder
from tssl.encoders.info import BACKBONE_ENCODERS
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import backbone_for
from tssl.temporal.samplers import default_window
from tssl.video.sources import Source


@dataclass(frozen=True)
class Start:
    """This is the starting encoder, with the settings by which frames are sampled for it."""

    encoder: FrameEncoder
    spec: CacheSpec

    @classmethod
    def load(
        cls, options: Mapping[str, Any], out: PathLike, load: Callable[..., FrameEncoder] = load_encoder
    ) -> Start:
        """Load the encoder that `options` name. Each `backbone` has its own default encoder."""
        tokens = given({name: options.get(name) for name in TokenOptions.__annotations__})
        if (backbone := options.get("backbone")) is not None:
            check_choice("backbone", backbone, tuple(BACKBONE_ENCODERS))
            tokens.setdefault("encoder", BACKBONE_ENCODERS[backbone])
        settings = ExtractSettings.of(tokens)
        if os.path.realpath(settings.encoder) == os.path.realpath(out):
            raise SettingError(f"{out} is both the starting encoder and the output; choose a new folder")
        encoder = load(settings.encoder, settings.image_size, options.get("progress", SILENT))
        if backbone is not None and (kind := backbone_for(encoder).kind) != backbone:
            raise SettingError(
                f"{settings.encoder} makes a {kind}, not a {backbone}; leave the backbone or the encoder out"
            )
        info = encoder.info
        return cls(encoder, CacheSpec(settings, info, trained_on=trained_on(info.name, info.weights)))


def clip_window(backbone: VideoBackbone, asked: int | None, fps: float) -> int:
    """Return how many frames a clip is spread over, and record the resulting frame rate in the backbone."""
    clip_fps = backbone.fps or backbone.usual_frames * fps / default_window(fps)
    window = asked or max(backbone.frames, round(backbone.frames * fps / clip_fps))
    backbone.fps = round(backbone.frames * fps / window, 3)
    return window


def enough_rows(rows: list[Row], settings: OptimiserSettings) -> list[Row]:
    """Take a seeded sample if there are more videos than the run can use, so the rest need no decoding."""
    most = max(100, 2 * settings.most_steps * settings.batch * settings.accumulate)
    indices = np.random.default_rng(settings.seed).permutation(len(rows))[:most]
    return [rows[index] for index in np.sort(indices)]


def sources_of(rows: Sequence[Row], sources: Sequence[Source]) -> list[Source]:
    by_id = {source.id: source for source in sources}
    return [by_id[row.video] for row in rows]


def data_fingerprint(rows: Sequence[Row], sources: Sequence[Source], labels: bool = False) -> str:
    """Return a fingerprint of ids, groups and file sizes. Digests would read every video at each resume."""

    def size(source: Source) -> str:
        with suppress(OSError):  # decoding will say what is wrong
            return source.stamp().partition(":")[0]
        return ""

    described = [[row.video, row.group, *[row.label, row.split] * labels] for row in rows]
    return fingerprint([described, list(map(size, sources_of(rows, sources)))])
