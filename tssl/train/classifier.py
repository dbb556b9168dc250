"""A fine-tuned video classifier is loaded from its folder, and predicts from several clips and crops."""

from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tssl._core import ranks
from tssl._core.artefact import PathLike, finished_manifest
from tssl._core.errors import TsslError
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT, Phase, Progress
from tssl.cache.spec import CacheSpec
from tssl.datasets.predictions import Predictions
from tssl.encoders.image import FrameEncoder
from tssl.encoders.video.loading import load_model
from tssl.features.readout import readout_frames
from tssl.temporal.head import read_weights
from tssl.temporal.model import TemporalModel
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.settings import TemporalSettings
from tssl.train.collection import Collection
from tssl.train.loader import BatchPlan, Loader
from tssl.train.loop import autocast, seeded
from tssl.train.settings import FinetuneSettings
from tssl.train.trainable import TrainableEncoder
from tssl.video import render
from tssl.video.sources import Source, find_videos

WEIGHTS = "classifier.safetensors"
_VIDEOS_AT_ONCE = 4


class ClipClassifier(nn.Module):
    """Apply a linear layer to the mean token and the head's output, after standardising both.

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
        width, example = encoder.info.dim, torch.zeros(2, CLIP_FRAMES, encoder.info.dim)
        if head:
            with torch.no_grad():
                width += sum(head.cpu().eval().read_out(example, name).shape[1] for name in head.components)
        linear = nn.Linear(width, classes)
        nn.init.zeros_(linear.weight)  # so that no random gradient reaches the pretrained weights
        classify = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Dropout(settings.dropout), linear)
        self.top: Any = nn.ModuleDict(({"head": head} if head else {}) | {"classify": classify}).to(device)

    def forward(self, own: Tensor, videos: int) -> Tensor:
        """Return [video, clip, class] logits, given this rank's `encoder.frozen_part`."""
        clips = self.encoder(own, videos).flatten(0, 1)
        components = [clips.mean(1), *(self.top.head.read_out(clips, name) for name in self.components)]
        features = torch.cat([component.float() for component in components], 1)
        return self.top.classify(features).float().unflatten(0, (videos, -1))


@dataclass(frozen=True)
class Classifier:
    path: Path
    model: Any
    spec: CacheSpec
    settings: FinetuneSettings
    labels: list[str]
    multi_label: bool
    fps: float  # frames a second, as in training
    window: int  # how many frames at that rate a clip covers

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> Classifier:
        path = Path(path)
        stored = finished_manifest(path, "classifier")
        spec, settings = CacheSpec.from_json(stored["spec"]), FinetuneSettings.of(stored["asked"])
        encoder = load_model(str(path), spec.encoder.image_size)
        if encoder.info.weights != stored["encoder_weights"]:
            raise TsslError(f"the encoder in {path} is damaged; restore it, or train with --overwrite")
        with seeded(0):
            head = stored["head"] and TemporalModel(encoder.info.dim, TemporalSettings.of(stored["head"]))
            model = ClipClassifier(encoder, head, len(stored["labels"]), settings, pick_device(device), 10**4)
        model.top.load_state_dict(read_weights(path / WEIGHTS, stored["weights"]))
        sampling, spec = stored["head"] or stored["clips"], replace(spec, encoder=encoder.info)
        classes = stored["labels"], stored["multi_label"]
        return cls(path, model.eval(), spec, settings, *classes, sampling["rate"], sampling["window"])

    def _crops(self, frames: Tensor, key: str) -> Tensor:
        return render.evaluation_crops(frames, self.spec.encoder.image_size, self.settings.test_crops)

    @torch.no_grad()
    def probabilities(self, collection: Collection, videos: np.ndarray) -> dict[str, np.ndarray]:
        """Return each video's [class] probabilities: the mean over evenly spaced clips and their crops."""
        model, device = self.model.eval(), self.model.encoder.device
        plans: list[BatchPlan] = []
        found: dict[str, np.ndarray] = {}
        for group in map(np.array, batched(videos, _VIDEOS_AT_ONCE * ranks.count(), strict=False)):
            clips = self.window, self.settings.test_clips, model.frames
            frames = [readout_frames(length, *clips) for length in collection.clock.lengths[group]]
            plans.append(BatchPlan(f"test/{len(plans)}", group, np.stack(frames)))
        phase = Phase(collection.progress, "Classifying", "videos", len(videos))
        with phase, Loader(collection, self._crops, device) as loader, autocast(device, self.settings):
            for wanted, following in zip(plans, [*plans[1:], None], strict=False):
                crops, plan = loader.crops(wanted, following)
                logits = model(model.encoder.frozen_part(crops.flatten(1, 2)), len(plan.videos))
                mean = (logits.sigmoid() if self.multi_label else logits.softmax(-1)).mean(1).cpu().numpy()
                found |= {collection.sources[v].id: row for v, row in zip(plan.videos, mean, strict=True)}
                phase.advance(len(plan.videos))
        return found

    def predict(self, videos: PathLike | list[Source], progress: Progress = SILENT) -> Predictions:
        """Classify a video, a folder of them, or a list."""
        collection = Collection(find_videos(videos, progress), self.spec, None, progress, self.fps)
        found = self.probabilities(collection, np.arange(len(collection.sources)))
        return Predictions.of_videos(found, self.labels, self.multi_label, collection.skipped)
