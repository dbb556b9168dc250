"""`tssl pretrain-temporal` is stage two. It reads the cache, and never a label or the encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from tssl._core import ranks
from tssl._core.artefact import PathLike, differences, write_manifest
from tssl._core.errors import SettingError, TsslError
from tssl._core.locks import sole_writer
from tssl._core.progress import Progress
from tssl._core.settings import given, named_options
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW, TOKENS
from tssl.datasets.folds import VALIDATION, hold_out
from tssl.datasets.table import Row, train_rows
from tssl.features.fitting import fit_readout
from tssl.metrics.names import score_keys
from tssl.temporal import samplers
from tssl.temporal.batches import ClipBatches, derive
from tssl.temporal.custom import CustomCode, Loss, ModelFactory
from tssl.temporal.head import (
    WEIGHTS,
    Head,
    discard_other_readouts,
    head_fields,
    stream_fields,
    write_readout,
    write_weights,
)
from tssl.temporal.model import TemporalModel
from tssl.temporal.objective import loss_terms, pretext_scores
from tssl.temporal.settings import READOUT_FIELDS, TemporalOptions, TemporalSettings
from tssl.temporal.tasks.base import PretextTask
from tssl.temporal.whitening import jitter_whitening
from tssl.train.loop import Schedule, seeded
from tssl.train.run import TrainingRun

_MEASURED_CLIPS = 128


class TemporalObjective:
    def __init__(
        self, model: TemporalModel, cache: FeatureCache, splits: dict[str, list[str]], device: torch.device
    ) -> None:
        self.model, self.cache, self.splits, settings = model, cache, splits, model.settings
        weights = {task.name: task.weight for task in model.tasks} | {"pair": settings.contrast}
        wanted = [name for name, weight in weights.items() if weight or model.code.loss]

        def batches(settings: TemporalSettings, video_ids: list[str], names: list[str]) -> ClipBatches:
            made = ClipBatches(
                cache, settings, video_ids, tasks=model.code.tasks, device=device, derived=True
            )
            made.sampled = [name for name in made.sampled if name in names]
            return made

        self.batches = batches(settings, splits["train"], wanted)
        fixed = replace(settings, seed=settings.seed + 1, batch=_MEASURED_CLIPS)
        measured = {split: batches(fixed, ids, self.batches.sampled) for split, ids in splits.items()}
        # Validation videos may be too few or too short for a kind of clip, which a user's loss then misses.
        complete = {split: made.sampled == self.batches.sampled for split, made in measured.items()}
        self._fixed = {split: made.batch(0) for split, made in measured.items()}
        self._own_loss = {split: model.code.loss for split in measured if complete[split]}
        self.validation_videos = len(splits[VALIDATION]) if complete.get(VALIDATION) else 0

    def loss(self, batch: int) -> Tensor:
        return loss_terms(self.model, self.batches.batch(batch), self.model.code.loss)["loss"]

    def measure(self) -> dict[str, dict[str, float]]:
        figures = {}
        for split, batch in self._fixed.items():
            losses = loss_terms(self.model, batch, self._own_loss.get(split))
            terms = {name: term.item() for name, term in losses.items()}
            scores = pretext_scores(self.model, self.cache, self.splits[split], _MEASURED_CLIPS)
            figures[split] = terms | given({key: scores[key] for key in score_keys(scores)})
        return figures


def _explain(batches: ClipBatches, videos: int, asked: TemporalSettings, progress: Progress) -> None:
    """Tell the user which videos are too short for each task."""
    if asked.skips and (skips := batches.settings.skips) != asked.skips and asked.tsp:
        progress.note(f"Most videos are too short for skips {asked.skips}, so TSP uses {skips}.")
    if batches.cache.spec.settings.adaptive and not asked.motion:
        progress.note(
            "This head reads tokens alone, and the cache has few; extract with --no-flow for every frame."
        )
    unit = "ticks of flow" if asked.motion else "frames"
    slow = "" if batches.clock.steady.all() else f", or well under {batches.settings.rate:g} a second,"
    for name, task in batches.tasks.items():
        if task.weight and (short := videos - len(batches.videos[name])):
            progress.note(
                f"{short:,} of {videos:,} videos have under {task.min_frames} {unit}"
                f"{slow * task.needs_steady_rate} and give no {name.upper()} clip."
            )


@sole_writer
def train_head(
    cache: FeatureCache,
    out: PathLike,
    dataset: PathLike | list[Row] | None,
    code: CustomCode,
    options: Mapping[str, Any],
) -> Head:
    """Train or resume a head. With `follow_data`, one that differs only in its videos is replaced."""
    asked, run = (
        TemporalSettings.for_cache(options, cache.spec.settings.flow),
        TrainingRun(out, "head", options),
    )
    if cache.spec.encoder.frames > 1:
        raise TsslError(f"{cache.path} holds a video model's features; evaluate or index it without a head")
    if dataset is None:
        dataset = [Row(video, group=cache.digest(video)) for video in cache.video_ids]  # copies stay together
    splits = hold_out(train_rows(dataset, cache.video_ids, run.progress), asked.holdout)
    settings = derive(asked, cache, splits["train"])
    data = [cache.fingerprint(ids) for ids in splits.values()]
    names, remembered = code.names(), dict[Any, Any]()

    def trained() -> Head:
        """Return the stored head. It need not run again on the videos that its read-out was fitted to."""
        return replace(Head.read(run.folder, code, run.device), remembered=remembered)

    def fit(model: TemporalModel, manifest: dict[str, Any]) -> None:
        head = Head(run.folder, model, settings, manifest, remembered=remembered)
        manifest["readout"] = write_readout(
            run.folder, fit_readout(head, cache, splits["train"], run.progress)
        )

    def rewrite(manifest: dict[str, Any], refits: bool) -> None:
        if refits:
            model = Head.read(run.folder, code, run.device).model
            model.settings = settings
            fit(model, manifest)
        write_manifest(run.folder, "head", **manifest)
        discard_other_readouts(run.folder, manifest.get("readout", ""))

    if stored := run.stored_result(asdict(asked), names, data, any(names.values()), READOUT_FIELDS):
        streams = stream_fields(settings, cache.spec) if "readout" in stored else {}
        other_streams = stored.get("text") != streams.get("text")
        # Either way, only the read-out has changed.
        if other_streams or differences(
            asdict(TemporalSettings.for_cache(stored["asked"], False)), asdict(asked)
        ):
            refits = other_streams or (
                "readout" in stored and stored["settings"]["pooling"] != settings.pooling
            )
            stored |= {"asked": asdict(asked), "settings": asdict(settings)} | streams
            ranks.on_first(partial(rewrite, stored, refits))
        return trained()

    with seeded(settings.seed):
        model = TemporalModel(cache.dim, settings, code)
    if model.whitening is not None:
        model.whitening.copy_(torch.from_numpy(jitter_whitening(cache, splits["train"])))
    objective = TemporalObjective(model, cache, splits, run.device)
    lengths = cache.reader(FLOW if settings.motion else TOKENS).frame_counts[cache.positions(splits["train"])]
    schedule = Schedule.of(settings, samplers.epoch_clips(lengths, settings.window or 1))
    if schedule.steps and not code.trains(settings):
        raise SettingError("every loss has the weight 0; give one a weight, or set steps to 0")
    if schedule.steps and not objective.batches.sampled:
        needs = ", ".join(f"{task.name.upper()} needs {task.min_frames} frames" for task in model.tasks)
        raise TsslError(
            f"the videos of {cache.path} are too few or too short to train on ({needs}); "
            "add videos, or extract with a smaller frame step"
        )
    _explain(objective.batches, len(lengths), asked, run.progress)

    run.begin(**head_fields(settings, cache.spec, map(cache.digest, splits["train"])))
    _, kept = run.train(objective, schedule)
    pretext = {
        split: {"videos": len(ids), **pretext_scores(model, cache, ids)} for split, ids in splits.items()
    }

    def write() -> str:
        fit(model, run.manifest)
        discard_other_readouts(run.folder, run.manifest["readout"])
        return write_weights(run.folder / WEIGHTS, model)

    run.finish(write, step=kept["step"], pretext=pretext)
    return trained()


@named_options
def pretrain_temporal(
    cache: PathLike | FeatureCache,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    tasks: Sequence[PretextTask] = (),
    **options: Unpack[TemporalOptions],
) -> Head:
    """Train a temporal head into the folder `out`, or resume the run that is there.

    With a `dataset` table, only its train rows are used. `model` replaces the transformer, and `loss` and
    `tasks` are added to the objective. A run with such code is reused only under the same `code_version`.
    """
    cache = FeatureCache.open(cache).check_filled()
    return train_head(cache, out, dataset, CustomCode(model, loss, tasks), options)
