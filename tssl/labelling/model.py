"""A model from `tssl fit` is a probe or a timeline model, stored with all that it needs for new videos."""

import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from scipy.special import expit, softmax

from tssl._core.artefact import (
    PathLike,
    claim_folder,
    discard,
    file_digest,
    finished_manifest,
    new_folder,
    write_manifest,
)
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl._core.tensors import safetensors_bytes
from tssl.cache.reader import FeatureCache, cache_among
from tssl.cache.writer import copy_settings
from tssl.datasets.predictions import Predictions
from tssl.extraction.extract import extract
from tssl.features.fusion import Fusion
from tssl.features.readout import load_head
from tssl.features.spans import Components
from tssl.features.steps import StepReader
from tssl.labelling.probe import VideoProbe
from tssl.labelling.timeline import TimelineModel, interval_rows
from tssl.search.reuse import video_components
from tssl.temporal.head import Head, read_weights

_WEIGHTS = "model.safetensors"


def write_model(
    out: Path, cache: FeatureCache, head: Head | None, weights: Mapping[str, np.ndarray], **fields: Any
) -> None:
    """Store a model. Its files go into a new subfolder, so that a kill leaves an older model whole."""
    reads = cache.spec.streams.keys()
    if not fields["timeline"]:  # a probe reads what its head does or, without one, what is in its mix
        reads = head.manifest.get("streams", ()) if head else fields["mix"]
    spec = cache.spec.as_read_by(reads)
    claim_folder(out, "model", weights=None)
    with new_folder(files := out / f"files-{uuid.uuid4().hex[:16]}") as folder:
        (folder / _WEIGHTS).write_bytes(safetensors_bytes(weights))
        if head is not None:
            head.copy_to(folder / "head")
        copy_settings(cache, spec, folder / "cache")
    fits = spec.requirements()
    fields["head"] = head and head.manifest["weights"]
    write_manifest(out, "model", **fields, **fits, files=files.name, weights=file_digest(files / _WEIGHTS))
    discard(*set(out.glob(f"files-{'[0-9a-f]' * 16}")) - {files})


@dataclass(frozen=True)
class Model:
    path: Path
    manifest: dict[str, Any]
    weights: dict[str, np.ndarray] = field(repr=False)
    head: Head | None = field(repr=False)
    device: str = "auto"
    # These are the steps that `fit` has just read, by the fingerprint of their video and its cache.
    steps: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def load(cls, path: PathLike, head: Head | None = None, device: str = "auto") -> Self:
        """Load a model. Pass its `head` again only if that has a model of your own."""
        manifest = finished_manifest(path := Path(path), "model")
        files = path / Path(manifest["files"]).name
        weights = {k: v.numpy() for k, v in read_weights(files / _WEIGHTS, manifest["weights"]).items()}
        return cls(
            path,
            manifest,
            weights,
            load_head(head or files / "head", device) if manifest["head"] else None,
            device,
        )

    @property
    def labels(self) -> list[str]:
        return self.manifest["labels"]

    @property
    def scores(self) -> dict[str, Any] | None:
        """Return the cross-validated scores, unless there was no cross-validation."""
        return self.manifest["scores"]

    def _timelines(self, cache: FeatureCache, progress: Progress) -> Predictions:
        model, rows, durations = TimelineModel.of(self.weights), [], cache.durations_by_video()
        keys = {video: cache.fingerprint([video]) for video in durations} if self.steps else {}
        known = {video: self.steps[key] for video, key in keys.items() if key in self.steps}
        others = [video for video in durations if video not in known]
        read = StepReader(self.weights, self.head).read(cache, others, progress) if others else ()
        for video, steps in chain(known.items(), read):
            timeline, logits = model(steps)
            logits = logits / self.manifest["temperature"]
            rows += interval_rows(video, durations[video], timeline, logits, self.labels)
        return Predictions(sorted(rows, key=lambda row: row.video), {})

    def of_components(self, videos: list[str], components: Components) -> Predictions:
        """Label whole videos whose components have been read."""
        manifest = self.manifest
        probe = VideoProbe(
            Fusion(manifest["mix"], self.weights), self.weights["layer"], manifest["multi_label"]
        )
        logits = probe(components) / manifest["temperature"]
        chances = expit(logits) if probe.multi_label else softmax(logits, axis=1)
        return Predictions.of_videos(
            dict(zip(videos, chances, strict=True)), self.labels, probe.multi_label, {}
        )

    def _of_cache(self, cache: FeatureCache, progress: Progress) -> Predictions:
        videos = cache.check_filled().video_ids
        cache.spec.check_serves(self.manifest, self.path, "model", cache.path)
        if self.manifest["timeline"]:
            return self._timelines(cache, progress)
        return self.of_components(videos, video_components(cache, videos, self.head, progress))

    def predict(self, videos: PathLike | FeatureCache, progress: Progress = SILENT) -> Predictions:
        """Label a cache, or videos. Those are extracted as the model's cache was, into a temporary one."""
        like = self.path / Path(self.manifest["files"]).name / "cache"
        return on_cache(videos, partial(self._of_cache, progress=progress), self.device, progress, like=like)


def on_cache(
    videos: PathLike | FeatureCache,
    label: Callable[[FeatureCache], Predictions],
    device: str,
    progress: Progress,
    **settings: Any,
) -> Predictions:
    """Label a cache, or videos, which are first extracted with these settings into a temporary one."""
    if (cache := cache_among(videos)) is not None:
        return label(cache)
    with tempfile.TemporaryDirectory(prefix="tssl-") as folder:
        made = extract(
            cast("PathLike", videos), folder, views=1, device=device, progress=progress, **settings
        )
        if made.skipped and not made.extracted:
            video, cause = next(iter(made.skipped.items()))
            raise TsslError(f"no video of {videos} can be read. The first is {video}: {cause}")
        return replace(label(made.cache), skipped=made.faults)
