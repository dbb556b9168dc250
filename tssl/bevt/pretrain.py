"""`tssl pretrain-masked`: the image stream alone, then both streams together."""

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
from tssl._core.progress import SILENT, Progress
from tssl.bevt.model import MaskedModel
from tssl.bevt.settings import MaskedSettings, masked_settings
from tssl.bevt.targets import CODEBOOK, PRIMING_CROPS, choose_tokenizer, fit_codebook, sample_crops
from tssl.bevt.tasks import StreamObjective, TwoStreams
from tssl.bevt.tokenizer import Tokenizer
from tssl.datasets.table import Row
from tssl.encoders.files import VIDEO_MODEL
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import as_backbone
from tssl.temporal import samplers
from tssl.train.collection import Collection
from tssl.train.loader import Loader, augmenter
from tssl.train.loop import CHECKPOINT, Schedule, autocast, seeded, train
from tssl.train.run import FIRST_PHASE, begin, status_of
from tssl.train.start import (
    TOKEN_OPTIONS,
    Start,
    clip_window,
    data_fingerprint,
    divide,
    enough_rows,
    pretraining_videos,
    sources_of,
)
from tssl.train.trainable import unfuse_attention, write_encoder
from tssl.video.sources import Source, find_images
from tssl.video.views import Augmentation

_WARM_UP = 10 / 150  # of the steps, as in the authors' configuration

type Splits = dict[str, np.ndarray]


@dataclass(frozen=True)
class MaskedEncoder:
    """`path` is the image stream and `video` the video model; each serves as `encoder=`."""

    path: Path
    kept: dict[str, Any]  # the line of the metrics file of the weights which were stored
    skipped: dict[str, str]  # video or image id to cause

    @property
    def video(self) -> Path:
        return self.path / VIDEO_MODEL

    def __fspath__(self) -> str:
        return str(self.path)


def _schedule(settings: MaskedSettings, epoch_clips: int, **options: Any) -> Schedule:
    made = Schedule.of(
        settings, epoch_clips, encoder_rate=settings.encoder_rate, clip_norm=settings.clip_norm
    )
    return replace(made, warmup=round(_WARM_UP * made.steps), measure_every=2 * made.measure_every, **options)


@contextmanager
def make_streams(
    backbone: VideoBackbone,
    tokenizer: Tokenizer,
    videos: tuple[Collection, Splits],
    images: tuple[Collection, Splits],
    settings: MaskedSettings,
    codebook: Path,
    resumes: bool = False,
) -> Iterator[TwoStreams]:
    (clips, splits), (stills, image_splits), device = videos, images, tokenizer.device
    window = clip_window(backbone, settings.window, clips.fps)
    steps = settings.total_steps(samplers.epoch_clips(clips.lengths[splits["train"]], window))
    for_images = settings.for_images(steps)
    tokenizer = replace(tokenizer, crops=steps * settings.batch * backbone.frames)
    with seeded(settings.seed):
        model = MaskedModel(backbone, tokenizer.vocabulary, settings.blocks).to(device)
    unfuse_attention(model, device)
    crop = augmenter(backbone.info.image_size, Augmentation(frame_crop=False), colour=False)
    with Loader(clips, crop, device) as clip_loader, Loader(stills, crop, device) as image_loader:
        crops = sample_crops(tokenizer, clip_loader, splits["train"], settings.seed)
        clips.progress.note(f"Preparing {tokenizer.vocabulary:,} tokens on {len(crops):,} crops.")
        fit_codebook(tokenizer, crops, settings.seed, codebook, resumes)
        crops = crops[:: -(-len(crops) // PRIMING_CROPS)].clone()
        tokens = tokenizer(crops)
        with autocast(device, settings):
            model.prime(crops, tokens)
        yield TwoStreams(
            model,
            StreamObjective(tokenizer, 1, model, image_loader, image_splits, for_images, window),
            StreamObjective(tokenizer, backbone.frames, model, clip_loader, splits, settings, window),
            settings.video_weight,
            (for_images.steps or 0) * settings.accumulate,
        )


def _train_phases(
    streams: TwoStreams, out: Path, device: torch.device, progress: Progress, tensorboard: bool
) -> dict[str, Any]:
    """The first phase keeps its last checkpoint, so a run that resumes in the second passes it at once."""
    alone = _schedule(streams.image.settings, 1, title="Training on images", saves_end=True)
    if alone.steps:
        train(streams.image, alone, out / FIRST_PHASE, device, progress, tensorboard)
    streams.model.inflate()
    joint = _schedule(streams.video.settings, streams.video.epoch_clips, title="Training both streams")
    return train(streams, joint, out, device, progress, tensorboard)[1]


def _image_rows(images: PathLike | None, settings: MaskedSettings) -> tuple[list[Source], list[Row]]:
    sources = [] if images is None else find_images(images)
    joint = settings.step_range[1] if settings.steps is None else settings.steps
    both = replace(alone := settings.for_images(joint), steps=joint + (alone.steps or 0))
    return sources, enough_rows([Row(source.id) for source in sources], both)


def train_masked(
    sources: list[Source],
    rows: list[Row],
    out: Path,
    *,
    images: PathLike | None = None,
    tokenizer: PathLike | nn.Module | None = None,
    backbone: str | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
    **options: Any,
) -> MaskedEncoder:
    settings = masked_settings(**{k: v for k, v in options.items() if k not in TOKEN_OPTIONS})
    rows, (pictures, image_rows) = enough_rows(rows, settings), _image_rows(images, settings)
    start, where = Start.load(options, out, progress, backbone), ranks.join(device)
    model = as_backbone(start.encoder, settings.frames)
    chosen, identity = choose_tokenizer(tokenizer, model, settings, where, progress)
    about = {"method": "masked", "start": start.spec.token_space(), "tokenizer": identity}
    data = [data_fingerprint(rows, sources), data_fingerprint(image_rows, pictures)]
    status = status_of(out, "encoder", about | asdict(settings), data, overwrite)
    if status == "finished":
        progress.note(f"{out} is already trained.")
        stored = read_manifest(out, "encoder")
        return MaskedEncoder(out, stored["kept"], stored["skipped"])

    stored = about | {"encoder": start.spec.encoder.name, "asked": asdict(settings), "data": data}
    begin(out, "encoder", stored | {"weights": None}, status)
    (out / FIRST_PHASE).mkdir(exist_ok=True)
    clips = stills = Collection.of(sources_of(rows, sources), start.spec, out, progress)
    splits = image_splits = divide(rows, clips, settings.holdout)
    if pictures:
        stills = Collection.of(
            sources_of(image_rows, pictures), start.spec, out / FIRST_PHASE, progress, "images"
        )
        image_splits = divide(image_rows, stills, settings.holdout)
    with make_streams(
        model,
        chosen,
        (clips, splits),
        (stills, image_splits),
        settings,
        out / CODEBOOK,
        status == "unfinished",
    ) as streams:
        stored["kept"] = _train_phases(streams, out, where, progress, tensorboard)
    stored["skipped"] = stills.skipped | clips.skipped

    def finish() -> None:
        (out / VIDEO_MODEL).mkdir(exist_ok=True)
        write_encoder(out / VIDEO_MODEL, model)
        write_manifest(out, "encoder", **stored, weights=write_encoder(out, model.image_encoder()))
        for folder in (out, out / FIRST_PHASE):
            (folder / CHECKPOINT).unlink(missing_ok=True)

    ranks.on_first(finish)
    return MaskedEncoder(out, stored["kept"], stored["skipped"])


def pretrain_masked(
    videos: PathLike,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> MaskedEncoder:
    """BEVT: train an image encoder and a video model on masked tokens into `out`, or resume the run there.

    `options` are those of `pretrain_frames`, with the fields of `MaskedSettings`; `backbone` ("swin" or
    "timesformer"); `images`, a folder to use in place of the videos' frames; and `tokenizer`, the file of
    DALL-E's encoder or a module from [image, 3, size, size] in [0, 1] to [image, row, column] tokens.
    """
    sources, rows = pretraining_videos(videos, dataset, progress)
    return train_masked(sources, rows, Path(out), progress=progress, **options)
