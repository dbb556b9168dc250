"""`tssl pretrain-frames` (stage one) and `tssl pretrain-joint` (the paper's own method)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tssl._core import ranks
from tssl._core.artefact import PathLike, read_manifest, write_manifest
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl.datasets.table import Row
from tssl.temporal import samplers
from tssl.temporal.batches import default_window, derive_for
from tssl.temporal.head import WEIGHTS, head_manifest, write_weights
from tssl.temporal.model import TemporalModel
from tssl.temporal.objective import PRETEXT_SCORES
from tssl.train.collection import Collection
from tssl.train.loader import Loader, augmenter
from tssl.train.loop import CHECKPOINT, Schedule, seeded, train
from tssl.train.pixels import FrameObjective, JointObjective, projection_head
from tssl.train.run import begin, status_of
from tssl.train.settings import FrameSettings, JointSettings, tuning_settings
from tssl.train.start import (
    TOKEN_OPTIONS,
    Start,
    data_fingerprint,
    divide,
    enough_rows,
    pretraining_videos,
    sources_of,
)
from tssl.train.trainable import TrainableEncoder, write_encoder
from tssl.video.sources import Source


@dataclass(frozen=True)
class TrainedEncoder:
    """`path` serves as `encoder=`, and after joint training as a head too."""

    path: Path
    first: dict[str, Any]  # the line of the metrics file from before training
    kept: dict[str, Any]  # and that of the weights which were stored
    skipped: dict[str, str]  # video id to cause

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def make_objective(
    start: Start, collection: Collection, splits: dict[str, np.ndarray], settings: Any, device: torch.device
) -> Iterator[FrameObjective]:
    info, lengths = start.spec.encoder, collection.lengths[splits["train"]]
    window, joint = settings.window or default_window(collection.fps), isinstance(settings, JointSettings)
    crops = settings.total_steps(samplers.epoch_clips(lengths, window)) * settings.batch * 2 * settings.frames
    model = nn.ModuleDict({"encoder": TrainableEncoder(start.encoder, settings, device, crops)})
    with seeded(settings.seed):
        model["project"] = projection_head(info.dim)
        if joint:
            model["head"] = TemporalModel(info.dim, derive_for(settings.for_head(), collection.fps, lengths))
    with Loader(collection, augmenter(info.image_size, start.spec.settings.augmentation), device) as loader:
        yield (JointObjective if joint else FrameObjective)(
            model.to(device), loader, splits, settings, window
        )


def _write_head(
    out: Path, task: Any, start: Start, splits: dict[str, np.ndarray], stored: dict[str, Any]
) -> None:
    head, kept, metadata = task.model.head, stored["kept"], task.loader.collection.metadata
    spec = replace(
        start.spec, encoder=replace(start.spec.encoder, name=str(out.absolute()), weights=stored["weights"])
    )
    digests = (metadata[video].digest for video in splits["train"])
    manifest = head_manifest(task.settings.for_head(), head.settings, spec, stored["data"], digests)
    pretext = {
        split: {"videos": len(videos)} | {name: kept[split].get(name) for name in PRETEXT_SCORES}
        for split, videos in splits.items()
    }
    finished = {"weights": write_weights(out / WEIGHTS, head), "step": kept["step"], "pretext": pretext}
    write_manifest(out, "head", **manifest | finished)


def train_encoder(
    kind: type[FrameSettings],
    sources: list[Source],
    rows: list[Row],
    out: Path,
    *,
    preset: str = "default",
    overwrite: bool = False,
    keep_finished: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
    **options: Any,
) -> TrainedEncoder:
    """With `keep_finished`, a finished encoder stays although its videos or our defaults have changed."""
    settings = tuning_settings(kind, preset, {k: v for k, v in options.items() if k not in TOKEN_OPTIONS})
    start, where, rows = Start.load(options, out, progress), ranks.join(device), enough_rows(rows, settings)
    about = {"method": "joint" if kind is JointSettings else "frames", "start": start.spec.token_space()}
    data, decides = data_fingerprint(rows, sources), about | asdict(settings)
    if keep_finished:  # its caller chooses only the preset, which `epochs` tells, and the steps
        decides = about | {"epochs": settings.epochs, "steps": settings.steps}
    status = status_of(out, "encoder", decides, data, overwrite, keep_finished)
    if status == "finished" or (status == "outdated" and read_manifest(out, "encoder")["weights"]):
        progress.note(f"{out} is already trained.")
        stored = read_manifest(out, "encoder")
        return TrainedEncoder(out, stored["first"], stored["kept"], stored["skipped"])

    stored = about | {"encoder": start.spec.encoder.name, "asked": asdict(settings), "data": data}
    begin(out, "encoder", stored | {"weights": None}, status)
    collection = Collection.of(sources_of(rows, sources), start.spec, out, progress)
    splits = divide(rows, collection, settings.holdout)
    if settings.holdout and "unseen" not in splits:
        progress.note("There are too few videos to hold any out, so training is watched on its own videos.")
    if kind is JointSettings and collection.lengths[splits["train"]].max() < samplers.MIN_OFL_LENGTH:
        raise TsslError(f"no video has the {samplers.MIN_OFL_LENGTH} frames of an OFL clip; keep more frames")
    with make_objective(start, collection, splits, settings, where) as task:
        schedule = Schedule.of(
            settings,
            task.epoch_clips,
            encoder_rate=settings.encoder_rate,
            min_cosine=settings.min_cosine,
            not_worse=None if kind is JointSettings else "token_loss",
        )
        first, kept = train(task, schedule, out, where, progress, tensorboard)
    if kind is JointSettings and schedule.steps and not kept["step"]:
        raise TsslError(
            f"no step of {out} was kept, so its head is untrained; lower encoder_rate, with --overwrite"
        )
    stored |= {"first": first, "kept": kept, "skipped": collection.skipped}

    def finish() -> None:
        stored["weights"] = write_encoder(out, start.encoder)
        if kind is JointSettings:
            _write_head(out, task, start, splits, stored)
        write_manifest(out, "encoder", **stored)
        (out / CHECKPOINT).unlink(missing_ok=True)

    ranks.on_first(finish)
    return TrainedEncoder(out, first, kept, collection.skipped)


def pretrain_frames(
    videos: PathLike,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> TrainedEncoder:
    """Stage one: train an encoder on unlabelled videos into the folder `out`, or resume the run there.

    `options` are `encoder`, `image_size`, `frame_step`, `fps`, `preset`, `overwrite`, `tensorboard`, `device`
    and the fields of `FrameSettings`. With a `dataset` table, only its train rows are used.
    """
    sources, rows = pretraining_videos(videos, dataset, progress)
    return train_encoder(FrameSettings, sources, rows, Path(out), progress=progress, **options)


def pretrain_joint(
    videos: PathLike,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> TrainedEncoder:
    """Train encoder and head together on Eq. 5. As `pretrain_frames`, with `fit` and `JointSettings`."""
    sources, rows = pretraining_videos(videos, dataset, progress)
    return train_encoder(JointSettings, sources, rows, Path(out), progress=progress, **options)
