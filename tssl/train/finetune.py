"""`tssl finetune` trains encoder and head with labels, and tests on several clips and crops (Table 10)."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl._core import ranks
from tssl._core.artefact import PathLike, read_json, write_json
from tssl._core.errors import TsslError
from tssl._core.locks import sole_writer
from tssl._core.settings import named_options
from tssl.datasets.folds import VALIDATION
from tssl.datasets.labels import label_matrix
from tssl.datasets.table import Row, match_rows, shared_groups
from tssl.metrics.classification import mean_average_precision, top_hits
from tssl.temporal import samplers
from tssl.temporal.head import Head, write_weights
from tssl.train.classifier import WEIGHTS, Classifier, ClipClassifier
from tssl.train.collection import Collection
from tssl.train.loader import BatchPlan, Loader, augmenter
from tssl.train.loop import Schedule, seeded
from tssl.train.origin import starting_model, starting_point
from tssl.train.pixels import PixelObjective
from tssl.train.run import TrainingRun
from tssl.train.settings import FinetuneOptions
from tssl.train.start import data_fingerprint, sources_of
from tssl.train.trainable import write_encoder
from tssl.video.sources import find_videos
from tssl.video.views import Augmentation

SCORES = "scores.json"


@dataclass(frozen=True)
class Finetuned:
    path: Path  # for `Classifier.load`
    scores: dict[str, Any]
    skipped: dict[str, str]  # video id to cause


class LabelObjective(PixelObjective):
    def __init__(self, truth: np.ndarray, multi_label: bool, *arguments: Any) -> None:
        """`truth` is a [video, class] mask, with a row for each video of the collection."""
        self.truth, self.multi_label = truth, multi_label
        super().__init__(*arguments)

    def plan(self, key: str, videos: np.ndarray, rng: np.random.Generator) -> BatchPlan:
        clips = samplers.window_clips(rng, self.lengths[videos], self.window, self.model.frames)
        return BatchPlan(key, videos, clips[:, None])

    def terms(self, inputs: Tensor, plan: BatchPlan) -> dict[str, Any]:
        logits, truth = self.model(inputs, len(plan.videos))[:, 0], self.truth[plan.videos]
        target = torch.from_numpy(truth).to(logits)
        if self.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / len(target)
        else:
            loss = F.cross_entropy(logits, target, label_smoothing=self.settings.smoothing)
        scores = {} if self.model.training else _scores(logits.cpu().numpy(), truth, self.multi_label)
        return {"loss": loss} | scores


def _scores(predicted: np.ndarray, truth: np.ndarray, multi_label: bool) -> dict[str, float]:
    if multi_label:
        return {"map": mean_average_precision(predicted, truth)}
    return {f"top{k}": 100 * float(top_hits(predicted, truth, k).mean()) for k in (1, 5)}


def _train_rows(rows: list[Row], table: PathLike) -> list[Row]:
    if len(train := [row for row in rows if row.split == "train"]) < 2:
        raise TsslError(
            f"{table} needs a `split` column with 2 train rows or more whose videos decode; add them"
        )
    return train


def _test(run: TrainingRun, collection: Collection, videos: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """Score the stored classifier on these videos."""
    classifier = Classifier.load(run.folder, str(run.device))
    found, settings = classifier.probabilities(collection, videos), classifier.settings
    scores = dict[str, Any](videos=len(found), clips=settings.test_clips, crops=settings.test_crops)
    if found:
        scored = truth[[collection.indices[video] for video in found]]
        scores |= _scores(np.stack(list(found.values())), scored, classifier.multi_label)
    learned = set(collection.spec.trained_on)
    if seen := sum(collection.metadata[video].digest in learned for video in videos):
        run.progress.note(
            f"The starting encoder or head trained on {seen:,} of the {len(videos):,} scored videos."
        )
    return scores | {"queries_seen_by_encoder": seen, "skipped": collection.skipped}


@named_options
@sole_writer
def finetune(
    videos: PathLike,
    dataset: PathLike,
    out: PathLike,
    *,
    head: PathLike | Head | None = None,
    backbone: str | None = None,
    **options: Unpack[FinetuneOptions],
) -> Finetuned:
    """Train a classifier on a table's train rows into `out`, and score its test rows (or else its val rows).

    A `head` brings its own encoder and sampling; without one, a new head of the preset is trained. A video
    model as the encoder needs no head, and `backbone` ("swin" or "timesformer") inflates an encoder to one.
    """
    run = TrainingRun(out, "classifier", options)
    sources = find_videos(videos, run.progress)
    preset = options.get("preset", "default")
    rows = match_rows(dataset, [source.id for source in sources], run.progress)
    _train_rows(rows, dataset)
    labels, truth, multi_label = label_matrix(rows, dataset)
    start, pretrained, settings = starting_point(head, backbone, options, out)
    identity = {
        "start": start.spec.token_space(),
        "from_head": pretrained.manifest["weights"] if pretrained else preset,
    }
    identity |= {"head": {"pooling": pretrained.settings.pooling}} if pretrained else {}  # no weight shows it
    finished = run.stored_result(asdict(settings), identity, data_fingerprint(rows, sources, labels=True))
    if finished and (run.folder / SCORES).exists():
        return Finetuned(run.folder, scores := read_json(run.folder / SCORES), scores["skipped"])

    if not finished:
        run.begin(labels=labels, multi_label=multi_label)
    fps = pretrained.settings.rate if pretrained else None
    collection = Collection(sources_of(rows, sources), start.spec, run.folder, run.progress, fps)
    truth = truth[[row.video in collection.indices for row in rows]]
    rows = [row for row in rows if row.video in collection.indices]
    val, test = (np.flatnonzero([row.split == split for row in rows]) for split in ("val", "test"))
    split, scored = ("test", test) if len(test) else ("val", val)
    shared = shared_groups([row for row in rows if row.split in ("train", split)], run.progress)
    if not finished:
        # Val rows may choose the weights only if they are not the rows that are scored.
        validates = len(val) > 1 and len(test) > 0
        collection.split(_train_rows(rows, dataset), 0 if validates else settings.holdout)
        collection.splits |= {VALIDATION: val} if validates else {}
        with seeded(settings.seed):
            temporal, described = starting_model(start, pretrained, preset, settings, collection)
            steps = settings.total_steps(len(collection.train_lengths))
            crops = steps * settings.batch * samplers.CLIP_FRAMES
            model = ClipClassifier(start.encoder, temporal, len(labels), settings, run.device, crops)
        window = (described["head"] or described["clips"])["window"]
        crop = augmenter(start.spec.encoder.image_size, Augmentation(frame_crop=False), settings.flip)
        with Loader(collection, crop, run.device) as loader:
            objective = LabelObjective(truth, multi_label, model, loader, settings, window)
            _, kept = run.train(objective, Schedule.of(settings, objective.epoch_clips))

        def write() -> str:
            run.manifest["encoder_weights"] = write_encoder(run.folder, start.encoder)
            return write_weights(run.folder / WEIGHTS, model.top)

        run.finish(write, **described, spec=asdict(start.spec), kept=kept, trained_on=collection.trained_on())

    scores = {"split": split, "groups_in_train_and_test": len(shared)}
    scores |= _test(run, collection, scored, truth)
    ranks.on_first(lambda: write_json(run.folder / SCORES, scores))
    return Finetuned(run.folder, scores, collection.skipped)
