"""A fine-tuned video classifier: the model, its folder, and its predictions over clips and crops."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tssl._core import ranks
from tssl._core.artefact import PathLike, read_manifest
from tssl._core.errors import TsslError
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import CacheSpec
from tssl.encoders.image import FrameEncoder
from tssl.encoders.video.loading import load_model
from tssl.features.readout import readout_frames
from tssl.temporal.head import read_weights
from tssl.temporal.model import TemporalModel
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.settings import temporal_settings
from tssl.train.collection import Collection
from tssl.train.loader import BatchPlan, Loader
from tssl.train.loop import autocast, seeded
from tssl.train.settings import FinetuneSettings, tuning_settings
from tssl.train.trainable import TrainableEncoder
from tssl.video import render
from tssl.video.sources import find_videos

WEIGHTS = "classifier.safetensors"
_VIDEOS_AT_ONCE = 4


class ClipClassifier(nn.Module):
    """A linear layer on the mean token and the head's output, each standardised.

    A video backbone has no head: its mean token is its clip's feature.
    """

    def __init__(
        self,
        encoder: FrameEncoder,
        head: TemporalModel | None,
        classes: int,
        settings: FinetuneSettings,
        device: torch.device,
        crops: int,
    ) -> None:
        super().__init__()
        self.encoder = TrainableEncoder(encoder, settings, device, crops)
        self.frames, self.components = (CLIP_FRAMES, head.components) if head else (encoder.frames, ())
        width, probe = encoder.info.dim, torch.zeros(2, CLIP_FRAMES, encoder.info.dim)
        if head:
            with torch.no_grad():
                width += sum(
                    head.cpu().eval().read_out(probe, component).shape[1] for component in head.components
                )
        linear = nn.Linear(width, classes)
        nn.init.zeros_(linear.weight)  # so that no random gradient reaches the pretrained weights
        classify = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Dropout(settings.dropout), linear)
        self.top: Any = nn.ModuleDict(({"head": head} if head else {}) | {"classify": classify}).to(device)

    def forward(self, own: Tensor, videos: int) -> Tensor:
        """[video, clip, class] logits, from this rank's `encoder.frozen_part`."""
        clips = self.encoder(own, videos).flatten(0, 1)
        components = [
            clips.mean(1),
            *(self.top.head.read_out(clips, component) for component in self.components),
        ]
        return (
            self.top.classify(torch.cat([b.float() for b in components], 1))
            .float()
            .unflatten(0, (videos, -1))
        )


@dataclass(frozen=True)
class Classifier:
    path: Path
    model: Any
    spec: CacheSpec
    settings: FinetuneSettings
    labels: list[str]
    multi_label: bool
    rate: float  # frames a second, as in training
    window: int  # how many of those a clip is spread over

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> Classifier:
        path = Path(path)
        stored = read_manifest(path, "classifier")
        if not stored["weights"]:
            raise TsslError(f"{path} has not finished training; run the same command again to resume it")
        spec, settings = (
            CacheSpec.from_json(stored["spec"]),
            tuning_settings(FinetuneSettings, "default", stored["asked"]),
        )
        encoder = load_model(str(path), spec.encoder.image_size)
        if encoder.info.weights != stored["encoder_weights"]:
            raise TsslError(f"the encoder in {path} is damaged; restore it, or train with --overwrite")
        with seeded(0):
            head = stored["head"] and TemporalModel(encoder.info.dim, temporal_settings(**stored["head"]))
            model = ClipClassifier(encoder, head, len(stored["labels"]), settings, pick_device(device), 10**4)
        model.top.load_state_dict(read_weights(path / WEIGHTS, stored["weights"]))
        sampling = stored["head"] or stored["clips"]
        return cls(
            path,
            model.eval(),
            replace(spec, encoder=encoder.info),
            settings,
            stored["labels"],
            stored["multi_label"],
            sampling["rate"],
            sampling["window"],
        )

    def _crops(self, frames: Tensor, key: str) -> Tensor:
        return render.test_views(frames, self.spec.encoder.image_size, self.settings.test_crops)

    @torch.no_grad()
    def chances(
        self, collection: Collection, videos: np.ndarray, progress: Progress
    ) -> dict[str, np.ndarray]:
        """[class] for each video, by id: the mean over evenly spaced clips and their crops."""
        model, size = self.model.eval(), _VIDEOS_AT_ONCE * ranks.count()
        found: dict[str, np.ndarray] = {}

        def plans() -> Iterator[BatchPlan]:
            for start in range(0, len(videos), size):
                some = videos[start : start + size]
                clips = self.settings.test_clips, model.frames
                frames = [readout_frames(length, self.window, *clips) for length in collection.lengths[some]]
                yield BatchPlan(f"test/{start}", some, np.stack(frames))

        planned, device = list(plans()), model.encoder.device
        progress.start("Classifying", "videos", len(videos))
        try:
            with Loader(collection, self._crops, device) as loader, autocast(device, self.settings):
                for wanted, following in zip(planned, [*planned[1:], None], strict=False):
                    crops, plan = loader.crops(wanted, following)
                    logits = model(model.encoder.frozen_part(crops.flatten(1, 2)), len(plan.videos))
                    mean = (
                        (logits.sigmoid() if self.multi_label else logits.softmax(-1)).mean(1).cpu().numpy()
                    )
                    found |= {collection.sources[v].id: row for v, row in zip(plan.videos, mean, strict=True)}
                    progress.update(len(found), len(videos))
        finally:
            progress.finish()
        return found

    def predict(self, videos: PathLike, progress: Progress = SILENT) -> Predictions:
        """Classify a video, a folder of them, or a list."""
        collection = Collection.of(find_videos(videos), self.spec, None, progress)
        collection.rate = self.rate
        chances = self.chances(collection, np.arange(len(collection.sources)), progress)
        ranked = {v: {self.labels[c]: float(row[c]) for c in np.argsort(-row)} for v, row in chances.items()}
        return Predictions(ranked, collection.skipped)


@dataclass(frozen=True)
class Predictions:
    chances: dict[str, dict[str, float]]  # by video id, then by label, best first
    skipped: dict[str, str]  # video id to cause
