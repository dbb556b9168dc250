"""`tssl finetune`: train encoder and head with labels, and test on several clips and crops (Table 10)."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl._core import ranks
from tssl._core.artefact import PathLike, read_json, write_json, write_manifest
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl.datasets.labels import label_matrix
from tssl.datasets.table import Row, match_rows
from tssl.metrics.classification import mean_average_precision, top_hits
from tssl.temporal import samplers
from tssl.temporal.head import Head, write_weights
from tssl.train.classifier import WEIGHTS, Classifier, ClipClassifier
from tssl.train.collection import Collection
from tssl.train.loader import BatchPlan, Loader, augmenter
from tssl.train.loop import CHECKPOINT, Schedule, seeded, train
from tssl.train.origin import starting_model, starting_point
from tssl.train.pixels import PixelObjective
from tssl.train.run import begin, status_of
from tssl.train.start import data_fingerprint, divide, sources_of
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
        """`truth`: [video of the collection, class] bool."""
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
        return {"loss": loss} | (
            {} if self.model.training else _scores(logits.cpu().numpy(), truth, self.multi_label)
        )


def _scores(chances: np.ndarray, truth: np.ndarray, multi_label: bool) -> dict[str, float]:
    if multi_label:
        return {"map": mean_average_precision(chances, truth)}
    return {f"top{k}": 100 * float(top_hits(chances, truth, k).mean()) for k in (1, 5)}


def _splits(rows: list[Row], table: PathLike) -> dict[str, list[Row]]:
    split_rows = {name: [row for row in rows if row.split == name] for name in ("train", "val", "test")}
    if len(split_rows["train"]) < 2:
        raise TsslError(
            f"{table} needs a `split` column with 2 train rows or more whose videos decode; add them"
        )
    return split_rows


def finetune(
    videos: PathLike,
    dataset: PathLike,
    out: PathLike,
    *,
    head: PathLike | Head | None = None,
    backbone: str | None = None,
    preset: str = "default",
    overwrite: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
    **options: Any,
) -> Finetuned:
    """Train a classifier on a table's train rows into `out`, and score its test rows (or else its val rows).

    `options` are `encoder`, `image_size`, `frame_step`, `fps` and the fields of `FinetuneSettings`. A `head`
    brings its own encoder and sampling; without one, a new head of the preset is trained. A video model as
    the encoder needs no head, and `backbone` ("swin" or "timesformer") inflates an image encoder to one.
    """
    out, sources = Path(out), find_videos(videos)
    rows = match_rows(dataset, [source.id for source in sources], progress)
    _splits(rows, dataset)
    labels, truth, multi_label = label_matrix(rows, dataset)
    start, pretrained, settings = starting_point(head, backbone, preset, options, out, progress)
    where = ranks.join(device)
    about = {
        "start": start.spec.token_space(),
        "from_head": pretrained.manifest["weights"] if pretrained else preset,
    }
    data = data_fingerprint(rows, sources, labels=True)
    status = status_of(out, "classifier", about | asdict(settings), data, overwrite)
    stored = about | {"asked": asdict(settings), "data": data, "labels": labels, "multi_label": multi_label}
    if status == "finished" and (out / SCORES).exists():
        progress.note(f"{out} is already trained.")
        scores = read_json(out / SCORES)
        return Finetuned(out, scores, scores["skipped"])

    if status != "finished":
        ranks.on_first(lambda: (out / SCORES).unlink(missing_ok=True) if status != "new" else None)
        begin(out, "classifier", stored | {"weights": None}, status)
    collection = Collection.of(sources_of(rows, sources), start.spec, out, progress)
    collection.rate = pretrained.settings.rate if pretrained else None
    truth = truth[[row.video in collection.indices for row in rows]]
    split_rows = _splits([row for row in rows if row.video in collection.indices], dataset)
    indices = {
        name: np.array([collection.indices[row.video] for row in part], int)
        for name, part in split_rows.items()
    }
    if status != "finished":
        # Val rows may choose the weights only if they are not the rows that are scored.
        validates = len(indices["val"]) > 1 and len(indices["test"]) > 0
        splits = divide(split_rows["train"], collection, 0 if validates else settings.holdout)
        splits |= {"unseen": indices["val"]} if validates else {}
        with seeded(settings.seed):
            temporal, described = starting_model(
                start, pretrained, preset, settings, collection, splits["train"]
            )
            crops = settings.total_steps(len(splits["train"])) * settings.batch * samplers.CLIP_FRAMES
            model = ClipClassifier(start.encoder, temporal, len(labels), settings, where, crops)
        window = (described["head"] or described["clips"])["window"]
        crop = augmenter(start.spec.encoder.image_size, Augmentation(frame_crop=False), settings.flip)
        with Loader(collection, crop, where) as loader:
            task = LabelObjective(truth, multi_label, model, loader, splits, settings, window)
            schedule = Schedule.of(settings, task.epoch_clips, encoder_rate=settings.encoder_rate)
            _, kept = train(task, schedule, out, where, progress, tensorboard)

        def finish() -> None:
            weights = {
                "encoder_weights": write_encoder(out, start.encoder),
                "weights": write_weights(out / WEIGHTS, model.top),
            }
            write_manifest(
                out, "classifier", **stored | described | weights, spec=asdict(start.spec), kept=kept
            )
            (out / CHECKPOINT).unlink(missing_ok=True)

        ranks.on_first(finish)

    split = "test" if len(indices["test"]) else "val"
    chances = Classifier.load(out, str(where)).chances(collection, indices[split], progress)
    scores = {
        "split": split,
        "videos": len(chances),
        "clips": settings.test_clips,
        "crops": settings.test_crops,
    }
    if chances:
        scored = truth[[collection.indices[video] for video in chances]]
        scores |= _scores(np.stack(list(chances.values())), scored, multi_label)
    scores["skipped"] = collection.skipped
    ranks.on_first(lambda: write_json(out / SCORES, scores))
    return Finetuned(out, scores, collection.skipped)
