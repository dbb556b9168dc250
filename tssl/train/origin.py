"""Fine-tuning starts from an image encoder with a trained or a new head, or from a video backbone."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tssl._core.artefact import PathLike, read_manifest
from tssl._core.errors import SettingError, TsslError
from tssl._core.progress import SILENT
from tssl.cache.spec import TokenOptions
from tssl.encoders.files import VIDEO_MODEL
from tssl.encoders.video.base import VideoBackbone
from tssl.encoders.video.loading import as_backbone, backbone_for, load_model
from tssl.temporal.head import Head
from tssl.temporal.model import TemporalModel
from tssl.temporal.settings import TemporalSettings
from tssl.train.collection import Collection
from tssl.train.settings import FinetuneSettings, finetune_settings
from tssl.train.start import Start, clip_window


def _head_options(head: Head, options: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what `options` leave out with the head's encoder and sampling."""
    if head.manifest["model"]:
        raise TsslError(f"{head.path} has your own model, which a classifier cannot store; use a plain head")
    beside = (head.path / "encoder.json").is_file()  # after joint training, wherever the folder has moved
    tokens = head.manifest["tokens"] | {"encoder": head.path if beside else head.manifest["encoder"]}
    missing = [name for name in TokenOptions.__annotations__ if options.get(name) is None]
    if head.settings.motion:  # its tokens were sparse, and a classifier's clips need every frame
        missing = [name for name in missing if name not in ("fps", "frame_step")]
    return {**options} | {name: tokens[name] for name in missing}


def starting_point(
    head: PathLike | Head | None, backbone: str | None, options: Mapping[str, Any], out: PathLike
) -> tuple[Start, Head | None, FinetuneSettings]:
    """Load the encoder and the head, and choose the settings.

    An encoder from joint training brings its head, and one from masked pretraining its video model.
    """
    if head is not None and backbone is not None:
        raise SettingError("a video backbone takes no head; leave one of them out")
    if head is None and (encoder := options.get("encoder")) and Path(encoder, "encoder.json").is_file():
        stored = read_manifest(Path(encoder), "encoder")
        head = encoder if stored["method"] == "joint" and backbone is None else None
        if stored["method"] == "masked" and stored["weights"]:
            options = {**options, "encoder": Path(encoder, VIDEO_MODEL)}
    if head is not None:
        # Read it again, which leaves the caller's head as it is and drops the layers of their own tasks.
        head = Head.load(head.path if isinstance(head, Head) and not head.manifest["model"] else head)
        options = _head_options(head, options)
    start = Start.load({**options, "backbone": backbone}, out, load_model)
    if head is not None:
        inherited = set(start.spec.trained_on)
        inherited.update(head.manifest.get("encoder_trained_on", ()))  # a copy of the encoder may not know
        if head.settings.motion:
            note = f"{head.path} reads flow, which a classifier lacks; its encoder is used, with a new head."
            options.get("progress", SILENT).note(note)
            head = None
        else:
            head.check_fits(start.spec, start.spec.encoder.name)
            inherited.update(head.manifest["trained_on"])
        start = Start(start.encoder, replace(start.spec, trained_on=tuple(sorted(inherited))))
    if backbone is None and start.encoder.frames == 1:
        return start, head, finetune_settings(None, options)
    settings = finetune_settings(backbone_for(start.encoder).kind, options)
    model = as_backbone(start.encoder, settings.frames)
    return Start(model, replace(start.spec, encoder=model.info)), None, settings


def starting_model(
    start: Start, pretrained: Head | None, preset: str, settings: FinetuneSettings, collection: Collection
) -> tuple[TemporalModel | None, dict[str, Any]]:
    """Return the head, if any, and for the manifest its settings or how the backbone's clips are sampled."""
    if isinstance(start.encoder, VideoBackbone):
        window = clip_window(start.encoder, settings.window, collection.fps)
        return None, {"head": None, "clips": {"rate": collection.fps, "window": window}}
    if pretrained:
        return pretrained.model, {"head": asdict(pretrained.settings)}
    asked = TemporalSettings.of({"preset": preset.removesuffix("-ssv2")})
    derived = asked.derived(collection.fps, collection.train_lengths)
    return TemporalModel(start.spec.encoder.dim, derived), {"head": asdict(derived)}
