"""What every trainer on pixels does before its first step."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint
from tssl._core.errors import SettingError, TsslError, check_choice
from tssl._core.optimisation import OptimiserSettings
from tssl._core.progress import Progress
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.datasets.folds import hold_out
from tssl.datasets.table import Row, train_rows
from tssl.encoders.image import FrameEncoder, load_encoder
from tssl.encoders.info import BACKBONE_ENCODERS
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import backbone_for
from tssl.temporal.batches import default_window
from tssl.train.collection import Collection
from tssl.video.sources import Source, find_videos

TOKEN_OPTIONS = ("encoder", "image_size", "frame_step", "fps", "fit")


@dataclass(frozen=True)
class Start:
    """The starting encoder, and how frames are sampled for it."""

    encoder: FrameEncoder
    spec: CacheSpec

    @classmethod
    def load(
        cls,
        options: dict[str, Any],
        out: Path,
        progress: Progress,
        backbone: str | None = None,
        load: Callable[..., FrameEncoder] = load_encoder,
    ) -> Start:
        """Takes `TOKEN_OPTIONS` out of `options`. A `backbone` has its own default encoder."""
        given = {name: value for name in TOKEN_OPTIONS if (value := options.pop(name, None)) is not None}
        if backbone is not None:
            check_choice("backbone", backbone, tuple(BACKBONE_ENCODERS))
            given.setdefault("encoder", BACKBONE_ENCODERS[backbone])
        settings = ExtractSettings(**{k: os.fspath(v) if k == "encoder" else v for k, v in given.items()})
        if os.path.realpath(settings.encoder) == os.path.realpath(out):
            raise SettingError(f"{out} is both the starting encoder and the output; choose a new folder")
        encoder = load(settings.encoder, settings.image_size, progress)
        if backbone is not None and (kind := backbone_for(encoder).kind) != backbone:
            raise SettingError(
                f"{settings.encoder} makes a {kind}, not a {backbone}; leave the backbone or the encoder out"
            )
        return cls(encoder, CacheSpec(settings, encoder.info))


def clip_window(backbone: VideoBackbone, asked: int | None, fps: float) -> int:
    """The kept frames that a clip is spread over, at the backbone's pace unless asked. It notes that pace."""
    pace = backbone.fps or backbone.usual_frames * fps / default_window(fps)
    window = asked or max(backbone.frames, round(backbone.frames * fps / pace))
    backbone.fps = round(backbone.frames * fps / window, 3)
    return window


def pretraining_videos(
    videos: PathLike | list[Source], dataset: PathLike | None, progress: Progress
) -> tuple[list[Source], list[Row]]:
    sources = videos if isinstance(videos, list) else find_videos(videos)
    ids = [source.id for source in sources]
    return sources, [Row(video) for video in ids] if dataset is None else train_rows(dataset, ids, progress)


def enough_rows(rows: list[Row], settings: OptimiserSettings) -> list[Row]:
    """A seeded sample, if there are more videos than the run can draw: the rest need no decoding."""
    steps = settings.step_range[1] if settings.steps is None else settings.steps
    most = max(100, 2 * steps * settings.batch * settings.accumulate)
    chosen = np.sort(np.random.default_rng(settings.seed).permutation(len(rows))[:most])
    return [rows[place] for place in chosen]


def sources_of(rows: Sequence[Row], sources: Sequence[Source]) -> list[Source]:
    by_id = {source.id: source for source in sources}
    return [by_id[row.video] for row in rows]


def data_fingerprint(rows: Sequence[Row], sources: Sequence[Source], labels: bool = False) -> str:
    """Ids, groups and sizes. Digests would read the whole collection at every resume."""

    def size(source: Source) -> str:
        with suppress(OSError):  # decoding will say what is wrong
            return source.stamp().partition(":")[0]
        return ""

    described = [[row.video, row.group, *[row.label, row.split] * labels] for row in rows]
    return fingerprint([described, list(map(size, sources_of(rows, sources)))])


def divide(rows: list[Row], collection: Collection, share: float) -> dict[str, np.ndarray]:
    """The places of the "train" and "unseen" videos. Without a table, copies of a video stay together."""
    indices, metadata = collection.indices, collection.metadata
    rows = [
        replace(row, group=row.group or metadata[indices[row.video]].digest)
        for row in rows
        if row.video in indices
    ]
    if len(rows) < 2:
        raise TsslError(
            f"training on pixels needs 2 {collection.unit} that decode, and there are {len(rows)}; add more"
        )
    splits = hold_out(rows, max(share, 1 / (len(rows) // 2)) if share and len(rows) >= 6 else share)
    if min(map(len, splits.values())) < 2:  # one video has no negatives
        splits = hold_out(rows, 0)
    return {split: np.array([indices[video] for video in ids]) for split, ids in splits.items()}
