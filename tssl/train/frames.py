"""`tssl pretrain-frames` is stage one, which trains the encoder contrastively (Eq. 2 to 4)."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl._core.artefact import PathLike
from tssl._core.locks import sole_writer
from tssl._core.settings import named_options
from tssl.datasets.folds import VALIDATION
from tssl.datasets.table import Row, train_rows
from tssl.temporal import samplers
from tssl.temporal.contrast import similarity
from tssl.train.collection import Collection
from tssl.train.loader import BatchPlan, Loader, augmenter
from tssl.train.loop import Schedule, autocast, seeded
from tssl.train.pixels import PixelObjective
from tssl.train.run import TrainingRun
from tssl.train.settings import FrameOptions, FrameSettings
from tssl.train.start import Start, data_fingerprint, enough_rows, sources_of
from tssl.train.trainable import TrainableEncoder, write_encoder
from tssl.video.sources import Source, find_videos


def cross_clip_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return Eq. 2, negated and as a mean, on two views of [clip, frame, dim].

    Every frame of a clip's other view is a positive. As in the equation, the denominator holds the frames
    of the other clips and no positive, so the loss can fall below zero.
    """
    logits = similarity(first.flatten(0, 1), second.flatten(0, 1), temperature)
    clips = torch.arange(len(first), device=first.device).repeat_interleave(first.shape[1])
    same = clips[:, None] == clips
    positives = (logits * same).sum(1) / first.shape[1]
    return (logits.masked_fill(same, -torch.inf).logsumexp(1) - positives).mean()


def within_clip_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return Eq. 4, negated and as a mean: a frame picks itself out among those of its clip's other view."""
    return -similarity(first, second, temperature).log_softmax(-1).diagonal(0, 1, 2).mean()


def projection_head(dim: int) -> nn.Module:
    """Return Appendix C.1.2's projection. It serves only in training, so it has no running statistics."""
    norm = nn.BatchNorm1d(512, track_running_stats=False)
    return nn.Sequential(nn.Linear(dim, 512, bias=False), norm, nn.ReLU(), nn.Linear(512, 128))


class FrameObjective(PixelObjective):
    method: ClassVar = "frames"
    not_worse: ClassVar[str | None] = "token_loss"

    def __init__(self, start: Start, loader: Loader, settings: FrameSettings) -> None:
        collection, dim = loader.collection, start.spec.encoder.dim
        window = settings.window or samplers.default_window(collection.fps)
        steps = settings.total_steps(samplers.epoch_clips(collection.train_lengths, window))
        crops = steps * settings.batch * 2 * settings.frames
        model = nn.ModuleDict({"encoder": TrainableEncoder(start.encoder, settings, loader.device, crops)})
        with seeded(settings.seed):
            model.update(self.new_modules(dim, collection, settings))
        super().__init__(model.to(loader.device), loader, settings, window)
        with torch.no_grad(), autocast(self.device, self.settings):  # before a checkpoint is loaded
            self._start = {s: self.model.encoder(x, len(plan.videos)) for s, (x, plan) in self._fixed.items()}

    def new_modules(self, dim: int, collection: Collection, settings: Any) -> dict[str, nn.Module]:
        return {"project": projection_head(dim)}

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        clips = samplers.window_clips(rng, self.lengths[videos], self.window, self.settings.frames)
        return BatchPlan(key, videos, np.stack([clips, clips], axis=1))

    def _contrast(self, views: Tensor) -> dict[str, Tensor]:
        arguments = views[:, 0], views[:, 1], self.settings.temperature
        cross, within = cross_clip_loss(*arguments), within_clip_loss(*arguments)
        return {"cross": cross, "within": within, "loss": self.settings.cross_weight * cross + within}

    def of_tokens(self, tokens: Tensor, plan: BatchPlan) -> dict[str, Any]:
        views = tokens[:, :2]
        return self._contrast(self.model.project(views.flatten(0, 2)).unflatten(0, views.shape[:3]))

    def terms(self, inputs: Tensor, plan: BatchPlan) -> dict[str, Any]:
        tokens = self.model.encoder(inputs, len(plan.videos))
        terms = self.of_tokens(tokens, plan)
        if not self.model.training:
            # The projection starts at random, so the loss would fall even if the encoder learned nothing.
            terms["token_loss"] = self._contrast(tokens)["loss"]
            terms["cosine"] = F.cosine_similarity(tokens, self._start[plan.key], dim=-1).mean()
        return terms

    def write(self, run: TrainingRun) -> str:
        """Store what was trained, and return the digest of the encoder's weights."""
        return write_encoder(run.folder, self.model.encoder.frame_encoder)


@dataclass(frozen=True)
class TrainedEncoder:
    """`path` serves as `encoder=`, and after joint training as a head too."""

    path: Path
    first: dict[str, Any]  # the line of the metrics file from the first measurement
    kept: dict[str, Any]  # the line of the weights that were stored
    skipped: dict[str, str]  # video id to cause

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def of(cls, path: Path, manifest: Mapping[str, Any]) -> Self:
        return cls(path, manifest.get("first", {}), manifest["kept"], manifest["skipped"])


@sole_writer
def train_encoder(
    videos: PathLike | list[Source],
    out: PathLike,
    dataset: PathLike | list[Row] | None,
    settings: FrameSettings,
    options: Mapping[str, Any],
    kind: type[FrameObjective] = FrameObjective,
) -> TrainedEncoder:
    run = TrainingRun(out, "encoder", options)
    sources = find_videos(videos, run.progress)
    rows = enough_rows(train_rows(dataset, [source.id for source in sources], run.progress), settings)
    start = Start.load(options, out)
    identity = {"method": kind.method, "start": start.spec.token_space()}
    if stored := run.stored_result(asdict(settings), identity, data_fingerprint(rows, sources)):
        return TrainedEncoder.of(run.folder, stored)

    run.begin(encoder=start.spec.encoder.name)
    collection = Collection(sources_of(rows, sources), start.spec, run.folder, run.progress)
    collection.split(rows, settings.holdout)
    if settings.holdout and VALIDATION not in collection.splits:
        run.progress.note(
            "There are too few videos to hold any out, so training is watched on its own videos."
        )
    crop = augmenter(start.spec.encoder.image_size, start.spec.settings.augmentation)
    with Loader(collection, crop, run.device) as loader:
        objective = kind(start, loader, settings)
        schedule = Schedule.of(settings, objective.epoch_clips)
        schedule.min_cosine, schedule.not_worse = settings.min_cosine, kind.not_worse
        first, kept = run.train(objective, schedule)
    results = {"first": first, "kept": kept, "skipped": collection.skipped}
    manifest = run.finish(lambda: objective.write(run), **results, trained_on=collection.trained_on())
    return TrainedEncoder.of(run.folder, manifest)


@named_options
def pretrain_frames(
    videos: PathLike, out: PathLike, *, dataset: PathLike | None = None, **options: Unpack[FrameOptions]
) -> TrainedEncoder:
    """Train an encoder on unlabelled videos into the folder `out`, or resume the run that is there.

    With a `dataset` table, only its train rows are used.
    """
    return train_encoder(videos, out, dataset, FrameSettings.of(options), options)
