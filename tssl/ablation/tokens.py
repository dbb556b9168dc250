"""An ablation's variant may need a cache of its own, and an encoder that is trained for it."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tssl._core.artefact import fingerprint
from tssl.ablation.plan import Variant
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.encoders.files import video_model
from tssl.encoders.info import DEFAULT_ENCODER
from tssl.extraction.variants import CacheVariants
from tssl.temporal.custom import code_name
from tssl.train.settings import FrameSettings

_SAMPLING = ("encoder", "image_size", "frame_step", "fps")
_EVERY_FRAME = {"frame_step": 1, "fps": None, "adaptive": False}


def _folder(caches: CacheVariants, options: dict[str, Any], train: list[Row]) -> Path:
    """Return the folder of the encoder that is trained with these options on these rows."""
    plain = {
        k: os.fspath(v) if isinstance(v, os.PathLike) else code_name(v) if callable(v) else v
        for k, v in options.items()
    }
    return caches.out / "encoders" / fingerprint([plain, caches.base.fingerprint(row.video for row in train)])


def variant_cache(caches: CacheVariants, variant: Variant, train: list[Row], seed: int) -> FeatureCache:
    """Return the base cache, or one that is extracted from the same videos. Encoders learn from `train`."""
    stored, tokens = caches.base.spec.settings, variant.tokens
    changes: dict[str, Any] = {"augmentation": replace(stored.augmentation, **variant.views)}
    if variant.views:  # these need an augmented view to act on
        changes |= {"views": max(2, stored.views), "augmented_share": 1.0}
    if "views" in tokens:
        changes["augmented_share"] = 1.0
    if not tokens.get("flow", True) or (
        stored.adaptive and variant.needs_head and not variant.settings(True).motion
    ):
        changes |= {"flow": False, "moving": False, "augmented_share": 1.0} | (
            _EVERY_FRAME if stored.adaptive else {}
        )
    if tokens.get("encoder", stored.encoder) != stored.encoder:
        changes |= {"image_size": None, "precision": "auto"}
    if tokens.keys() & {"frame_step", "fps"}:
        changes |= _EVERY_FRAME
    wanted = replace(stored, **changes | tokens)
    options = {name: getattr(wanted, name) for name in _SAMPLING}
    if wanted.adaptive:  # training on pixels needs every frame
        options["fps"] = None
    how: dict[str, Any] = {"device": caches.device, "progress": caches.progress}
    if variant.stage_one is not None:
        from tssl.train.frames import train_encoder

        settings = FrameSettings.of(variant.stage_one | {"seed": seed})
        folder = _folder(caches, options | asdict(settings), train)
        train_encoder(caches.sources(), folder, train, settings, options | how)
        wanted = replace(wanted, encoder=str(folder.absolute()))
    elif variant.masked is not None:
        from tssl.bevt.pretrain import pretrain_masked

        options |= variant.masked | {"seed": seed}
        if ("backbone" in options or stored.encoder == DEFAULT_ENCODER) and "encoder" not in tokens:
            # The cache's encoder may be of the other kind, or have patches that no tokenizer fits.
            options |= {"encoder": None, "image_size": None}
        folder = _folder(caches, options, train)
        model = pretrain_masked(caches.sources(), folder, dataset=train, **options | how)
        tokens = {name: value for name, value in tokens.items() if name not in _SAMPLING}
        tokens["encoder"] = str(model.video.absolute())
    if variant.stage_one is None and video_model(tokens.get("encoder", "")):  # it brings its own sampling
        options = {"fit": stored.fit, "decoder": stored.decoder} | tokens
        return caches.extract(variant.name, fingerprint(options), options)
    return caches.with_settings(variant.name, wanted)
