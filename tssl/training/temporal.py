"""`tssl pretrain-temporal`: stage two. It reads cached tokens, and never a label or the encoder."""

import math
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tssl.artefact import (
    PathLike,
    differences,
    existing_manifest,
    file_digest,
    new_folder,
    write_file,
    write_manifest,
)
from tssl.cache.reader import FeatureCache
from tssl.datasets.folds import group_folds
from tssl.datasets.table import Row, match_rows
from tssl.errors import SettingError, TsslError
from tssl.hardware import pick_device
from tssl.models.head import WEIGHTS, Head
from tssl.models.temporal import ModelFactory, TemporalModel
from tssl.pretext import samplers
from tssl.pretext.batches import ClipBatches, derive
from tssl.pretext.settings import READOUT_FIELDS, TemporalSettings, temporal_settings
from tssl.pretext.whitening import jitter_whitening
from tssl.progress import SILENT, Progress
from tssl.training.identity import code_name
from tssl.training.loop import CHECKPOINT, METRICS, Schedule, seed_torch, train
from tssl.training.objective import Loss, loss_terms, pretext_scores

MAX_HELD_OUT = 500
_MEASURED_CLIPS = 128


class TemporalTask:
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
            side: batches(fixed, ids, tasks=self.batches.tasks).batch(0) for side, ids in videos.items()
        }

    def loss(self, step: int) -> Tensor:
        return loss_terms(self.network, self.batches.batch(step), self.extra)["loss"]

    def measure(self) -> dict[str, dict[str, float]]:
        figures = {}
        for side, batch in self._fixed.items():
            terms = {name: term.item() for name, term in loss_terms(self.network, batch, self.extra).items()}
            scores = pretext_scores(self.network, self.cache, self.videos[side], _MEASURED_CLIPS)
            figures[side] = terms | {
                name: v for name in ("ofl_ap", "tsp_top1") if (v := scores[name]) is not None
            }
        return figures


def training_rows(cache: FeatureCache, dataset: PathLike | None, progress: Progress) -> list[Row]:
    if not len(cache):
        raise TsslError(f"{cache.path} holds no videos; run `tssl extract` first")
    if dataset is None:
        return [Row(video, group=cache.digest(video)) for video in cache.video_ids]  # copies stay together
    rows = [row for row in match_rows(dataset, cache.video_ids, progress) if row.split in ("train", "")]
    if not rows:
        raise TsslError(f"{dataset} has no train row with a video in {cache.path}; check its split column")
    return rows


def _hold_out(rows: list[Row], share: float) -> dict[str, list[str]]:
    """Whole groups to measure on, the same for every seed. Too few groups leave none."""
    ids, groups = np.array([row.video for row in rows]), [row.group for row in rows]
    if not share or len(set(groups)) < 3:
        return {"train": ids.tolist()}
    folds = group_folds(groups, max(2, round(1 / share), len(rows) // MAX_HELD_OUT))
    held = folds[-1] if folds[-1].mean() <= 2 * share else min(folds, key=np.sum)  # groups may be lopsided
    return {"train": ids[~held].tolist(), "unseen": ids[held].tolist()}


def _schedule(settings: TemporalSettings, lengths: np.ndarray) -> Schedule:
    # An epoch draws a clip from each video, and from a long one a clip for every 16 windows.
    clips = np.maximum(1, lengths // (16 * (settings.window or 1))).sum()
    epoch = math.ceil(clips / settings.batch)
    fewest, most = settings.step_range
    steps = min(max(settings.epochs * epoch, fewest), most) if settings.steps is None else settings.steps
    return Schedule(
        steps=steps,
        warmup=steps // 16,  # the paper's 5 epochs of 80
        measure_every=max(25, epoch if settings.schedule == "plateau" else steps // 8),
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        decay=settings.schedule,
        keep=settings.keep,
        seed=settings.seed,
    )


def _explain(task: TemporalTask, asked: TemporalSettings, progress: Progress) -> None:
    """Say what the policy for short videos did."""
    batches, total = task.batches, len(task.videos["train"])
    if asked.skips and batches.skips != asked.skips and asked.tsp:
        progress.note(f"Most videos are too short for skips {asked.skips}, so TSP uses {batches.skips}.")
    needs = {
        "ofl": samplers.ofl_min_length(asked.min_distance),
        "tsp": samplers.tsp_min_length(batches.skips),
    }
    for name, frames in needs.items():
        if short := total - len(batches.videos.get(name, range(total))):
            progress.note(
                f"{short:,} of {total:,} videos have under {frames} frames and give no {name.upper()} clip."
            )


def _conflict(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """How a stored run's settings differ from the wanted ones, leaving aside the read-out."""
    asked = {key: value for key, value in wanted["asked"].items() if key not in READOUT_FIELDS}
    code = {key: wanted[key] for key in ("model", "loss")}
    return differences(stored | stored["asked"], asked | code)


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
    videos = _hold_out(rows, asked.holdout)
    settings, where = derive(asked, cache, videos["train"]), pick_device(device)
    manifest = {
        "asked": asdict(asked),
        "settings": asdict(settings),
        "model": code_name(model),
        "loss": code_name(loss),
        "encoder": cache.spec.encoder.name,
        "tokens": cache.spec.token_space(),
        "data": [cache.fingerprint(ids) for ids in videos.values()],
        "weights": None,
        "trained_on": sorted({cache.digest(video) for video in videos["train"]}),
    }
    stored = existing_manifest(out, "head")
    if (
        stored
        and not stored["weights"]
        and not _conflict(stored, manifest)
        and stored["data"] == manifest["data"]
    ):
        overwrite = False  # this very run, interrupted
    if stored and not overwrite:
        way_out = "choose a new folder, or replace it with --overwrite"
        if found := _conflict(stored, manifest):
            raise TsslError(f"{out} was trained with {found}; {way_out}")
        if stored["data"] != manifest["data"]:
            if not follow_data:
                raise TsslError(f"{out} was trained on other videos or tokens; {way_out}")
            progress.note("The training videos have changed, so the head is trained again.")
            overwrite = True
        elif stored["weights"]:
            if differences(stored["asked"], asdict(asked)):  # only the read-out
                write_manifest(out, "head", **stored | {key: manifest[key] for key in ("asked", "settings")})
            progress.note(f"{out} is already trained.")
            return Head.load(out, model, where)

    with torch.random.fork_rng([]):
        seed_torch(settings.seed, torch.device("cpu"))
        network = TemporalModel(cache.dim, settings, model)
    if network.whitening is not None:
        network.whitening.copy_(torch.from_numpy(jitter_whitening(cache, videos["train"])))
    task = TemporalTask(network, cache, videos, loss, where)
    schedule = _schedule(settings, cache.frame_counts[cache.positions(videos["train"])])
    if schedule.steps and not (settings.ofl or settings.tsp or settings.contrast or loss):
        raise SettingError("ofl, tsp and contrast are all 0; give one a weight, or set steps to 0")
    if schedule.steps and not task.batches.tasks:
        raise TsslError(
            f"the videos of {cache.path} are too few or too short to train on (OFL needs "
            f"{samplers.MIN_OFL_LENGTH} frames); add videos, or extract with a smaller frame step"
        )
    _explain(task, asked, progress)

    if stored is None:
        with new_folder(out) as folder:
            write_manifest(folder, "head", **manifest)
    elif overwrite:
        for name in (CHECKPOINT, METRICS):
            (out / name).unlink(missing_ok=True)
        shutil.rmtree(out / "tensorboard", ignore_errors=True)
        write_manifest(out, "head", **manifest)
    kept = train(task, schedule, out, where, progress, tensorboard)
    pretext = {
        side: {"videos": len(ids), **pretext_scores(network, cache, ids)} for side, ids in videos.items()
    }
    weights = {
        name: value.detach().cpu().contiguous().clone() for name, value in network.state_dict().items()
    }
    write_file(out / WEIGHTS, safetensors.torch.save(weights))
    finished = {"weights": file_digest(out / WEIGHTS), "step": kept["step"], "pretext": pretext}
    write_manifest(out, "head", **manifest | finished)
    (out / CHECKPOINT).unlink(missing_ok=True)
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
