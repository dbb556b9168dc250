"""`tssl pretrain-temporal`: stage two. It reads cached tokens, and never a label or the encoder."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tssl._core import ranks
from tssl._core.artefact import PathLike, differences, read_manifest, write_manifest
from tssl._core.errors import SettingError, TsslError
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.folds import hold_out
from tssl.datasets.table import Row, train_rows
from tssl.temporal import samplers
from tssl.temporal.batches import ClipBatches, derive
from tssl.temporal.head import WEIGHTS, Head, head_manifest, write_weights
from tssl.temporal.model import ModelFactory, TemporalModel
from tssl.temporal.objective import Loss, loss_terms, pretext_scores
from tssl.temporal.settings import READOUT_FIELDS, TemporalSettings, temporal_settings
from tssl.temporal.whitening import jitter_whitening
from tssl.train.identity import code_name
from tssl.train.loop import CHECKPOINT, Schedule, seeded, train
from tssl.train.run import begin, status_of

_MEASURED_CLIPS = 128


class TemporalObjective:
    def __init__(
        self,
        network: TemporalModel,
        cache: FeatureCache,
        videos: dict[str, list[str]],
        extra: Loss | None,
        device: torch.device,
    ) -> None:
        settings = network.settings
        self.model: nn.Module = network
        self.network, self.cache, self.videos, self.extra = network, cache, videos, extra
        weights = {"ofl": settings.ofl, "tsp": settings.tsp, "pair": settings.contrast}
        tasks = [task for task, weight in weights.items() if weight or extra]
        batches = partial(ClipBatches, cache, device=device, derived=True)
        self.batches = batches(settings, videos["train"], tasks=tasks)
        fixed = replace(settings, seed=settings.seed + 1, batch=_MEASURED_CLIPS)
        self._fixed = {
            split: batches(fixed, ids, tasks=self.batches.tasks).batch(0) for split, ids in videos.items()
        }

    def loss(self, batch: int) -> Tensor:
        return loss_terms(self.network, self.batches.batch(batch), self.extra)["loss"]

    def measure(self) -> dict[str, dict[str, float]]:
        figures = {}
        for split, batch in self._fixed.items():
            terms = {name: term.item() for name, term in loss_terms(self.network, batch, self.extra).items()}
            scores = pretext_scores(self.network, self.cache, self.videos[split], _MEASURED_CLIPS)
            figures[split] = terms | {
                name: v for name in ("ofl_ap", "tsp_top1") if (v := scores[name]) is not None
            }
        return figures


def training_rows(cache: FeatureCache, dataset: PathLike | None, progress: Progress) -> list[Row]:
    if not len(cache):
        raise TsslError(f"{cache.path} holds no videos; run `tssl extract` first")
    if dataset is None:
        return [Row(video, group=cache.digest(video)) for video in cache.video_ids]  # copies stay together
    return train_rows(dataset, cache.video_ids, progress)


def _explain(task: TemporalObjective, asked: TemporalSettings, progress: Progress) -> None:
    """Say what the policy for short videos did."""
    batches, total = task.batches, len(task.videos["train"])
    if asked.skips and batches.skips != asked.skips and asked.tsp:
        progress.note(f"Most videos are too short for skips {asked.skips}, so TSP uses {batches.skips}.")
    slow = "" if batches.clock.steady.all() else f", or well under {batches.settings.rate:g} a second,"
    needs = {
        "ofl": samplers.ofl_min_length(asked.min_distance),
        "tsp": samplers.tsp_min_length(batches.skips),
    }
    for name, frames in needs.items():
        if short := total - len(batches.videos.get(name, range(total))):
            progress.note(
                f"{short:,} of {total:,} videos have under {frames} frames{slow * (name == 'tsp')} "
                f"and give no {name.upper()} clip."
            )


def train_head(
    cache: FeatureCache,
    rows: list[Row],
    asked: TemporalSettings,
    out: Path,
    *,
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    overwrite: bool = False,
    follow_data: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Head:
    """`pretrain_temporal`, for rows and settings that are already at hand.

    With `follow_data`, a head that differs only in its videos is replaced without `overwrite`.
    """
    if cache.spec.encoder.frames > 1:
        raise TsslError(f"{cache.path} holds a video model's features; evaluate or index it without a head")
    videos = hold_out(rows, asked.holdout)
    settings, where = derive(asked, cache, videos["train"]), ranks.join(device)
    code = {"model": code_name(model), "loss": code_name(loss)}
    data = [cache.fingerprint(ids) for ids in videos.values()]
    manifest = head_manifest(asked, settings, cache.spec, data, map(cache.digest, videos["train"])) | code
    decides = {key: value for key, value in asdict(asked).items() if key not in READOUT_FIELDS} | code
    status = status_of(out, "head", decides, data, overwrite, follow_data)
    if status == "outdated":
        progress.note("The training videos have changed, so the head is trained again.")
    if status == "finished":
        stored = read_manifest(out, "head")
        if differences(stored["asked"], asdict(asked)):  # only the read-out
            stored |= {key: manifest[key] for key in ("asked", "settings")}
            ranks.on_first(lambda: write_manifest(out, "head", **stored))
        progress.note(f"{out} is already trained.")
        return Head.load(out, model, where)

    with seeded(settings.seed):
        network = TemporalModel(cache.dim, settings, model)
    if network.whitening is not None:
        network.whitening.copy_(torch.from_numpy(jitter_whitening(cache, videos["train"])))
    task = TemporalObjective(network, cache, videos, loss, where)
    lengths = cache.frame_counts[cache.positions(videos["train"])]
    schedule = Schedule.of(settings, samplers.epoch_clips(lengths, task.batches.window))
    if schedule.steps and not (settings.ofl or settings.tsp or settings.contrast or loss):
        raise SettingError("ofl, tsp and contrast are all 0; give one a weight, or set steps to 0")
    if schedule.steps and not task.batches.tasks:
        raise TsslError(
            f"the videos of {cache.path} are too few or too short to train on (OFL needs "
            f"{samplers.MIN_OFL_LENGTH} frames); add videos, or extract with a smaller frame step"
        )
    _explain(task, asked, progress)

    begin(out, "head", manifest, status)
    _, kept = train(task, schedule, out, where, progress, tensorboard)
    pretext = {
        split: {"videos": len(ids), **pretext_scores(network, cache, ids)} for split, ids in videos.items()
    }

    def finish() -> None:
        finished = {
            "weights": write_weights(out / WEIGHTS, network),
            "step": kept["step"],
            "pretext": pretext,
        }
        write_manifest(out, "head", **manifest | finished)
        (out / CHECKPOINT).unlink(missing_ok=True)

    ranks.on_first(finish)
    return Head.load(out, model, where)


def pretrain_temporal(
    cache: PathLike | FeatureCache,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    preset: str = "default",
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
    **settings: Any,
) -> Head:
    """Train a temporal head into the folder `out`, or resume the run that is there.

    With a `dataset` table, only its train rows are used. `settings` change fields of the preset's
    `TemporalSettings`. `model` replaces the transformer, and `loss` is added to the objective.
    """
    asked = temporal_settings(preset, **settings)
    cache = FeatureCache.open(cache)
    return train_head(
        cache,
        training_rows(cache, dataset, progress),
        asked,
        Path(out),
        model=model,
        loss=loss,
        overwrite=overwrite,
        tensorboard=tensorboard,
        device=device,
        progress=progress,
    )
