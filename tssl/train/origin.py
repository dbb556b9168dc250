"""What fine-tuning starts from: an image encoder with a trained or a new head, or a video backbone."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, read_manifest
from tssl._core.errors import SettingError, TsslError
from tssl._core.progress import Progress
from tssl.encoders.files import VIDEO_MODEL
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import as_backbone, backbone_for, load_model
from tssl.temporal.batches import derive_for
from tssl.temporal.head import Head
from tssl.temporal.model import TemporalModel
from tssl.temporal.settings import temporal_settings
from tssl.train.collection import Collection
from tssl.train.settings import FinetuneSettings, finetune_settings
from tssl.train.start import TOKEN_OPTIONS, Start, clip_window


def _starting_head(head: PathLike | Head | None, options: dict[str, Any]) -> Head | None:
    """The head to start from. Its sampling fills in what `options` leave out."""
    if head is None:
        return None
    head = Head.load(head)
    if head.manifest["model"]:
        raise TsslError(f"{head.path} has your own model, which a classifier cannot store; use a plain head")
    beside = (head.path / "encoder.json").is_file()  # after joint training, wherever the folder has moved
    tokens = head.manifest["tokens"] | {"encoder": head.path if beside else head.manifest["encoder"]}
    options |= {name: tokens[name] for name in TOKEN_OPTIONS if options.get(name) is None}
    return head


def starting_point(
    head: PathLike | Head | None,
    backbone: str | None,
    preset: str,
    options: dict[str, Any],
    out: Path,
    progress: Progress,
) -> tuple[Start, Head | None, FinetuneSettings]:
    """A joint folder as the encoder brings its head, and one of masked pretraining its video model."""
    if head is not None and backbone is not None:
        raise SettingError("a video backbone takes no head; leave one of them out")
    if head is None and options.get("encoder") and Path(options["encoder"], "encoder.json").is_file():
        stored = read_manifest(Path(options["encoder"]), "encoder")
        head = options["encoder"] if stored["method"] == "joint" and backbone is None else None
        if stored["method"] == "masked" and stored["weights"]:
            options["encoder"] = Path(options["encoder"], VIDEO_MODEL)
    pretrained = _starting_head(head, options)
    start = Start.load(options, out, progress, backbone, load_model)
    if pretrained:
        pretrained.check_fits(start.spec, start.spec.encoder.name)
    if backbone is None and start.encoder.frames == 1:
        return start, pretrained, finetune_settings(preset, None, options)
    settings = finetune_settings(preset, backbone_for(start.encoder).kind, options)
    model = as_backbone(start.encoder, settings.frames)
    return Start(model, replace(start.spec, encoder=model.info)), None, settings


def starting_model(
    start: Start,
    pretrained: Head | None,
    preset: str,
    settings: FinetuneSettings,
    collection: Collection,
    videos: np.ndarray,
) -> tuple[TemporalModel | None, dict[str, Any]]:
    """The head, if any; and for the manifest its settings, or else how the backbone's clips are sampled."""
    if isinstance(start.encoder, VideoBackbone):
        window = clip_window(start.encoder, settings.window, collection.fps)
        return None, {"head": None, "clips": {"rate": collection.fps, "window": window}}
    if pretrained:
        return copy.deepcopy(pretrained.model), {"head": asdict(pretrained.settings)}
    derived = derive_for(
        temporal_settings(preset.removesuffix("-ssv2")), collection.fps, collection.lengths[videos]
    )
    return TemporalModel(start.spec.encoder.dim, derived), {"head": asdict(derived)}
