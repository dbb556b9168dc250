"""The caches, and the trained encoders, that an ablation's variants need."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tssl._core.artefact import PathLike, fingerprint
from tssl._core.errors import TsslError
from tssl._core.progress import Progress
from tssl.ablation.plan import Variant
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import ExtractSettings
from tssl.datasets.table import Row
from tssl.encoders.files import video_model
from tssl.extraction.agreement import FREE_OF_LIKE
from tssl.extraction.extract import extract
from tssl.train.identity import code_name
from tssl.video.sources import Source, find_videos

_SAMPLING = ("encoder", "image_size", "frame_step", "fps")


@dataclass(frozen=True)
class TokenMaker:
    base: FeatureCache
    ids: set[str]
    videos: PathLike | None
    out: Path
    device: str
    progress: Progress
    _made: dict[str, FeatureCache] = field(default_factory=dict)

    def _sources(self) -> list[Source]:
        if self.videos is None:
            sources = [Source(video, self.base.source(video)) for video in sorted(self.ids)]
        else:
            sources = [source for source in find_videos(self.videos) if source.id in self.ids]
        if missing := self.ids - {source.id for source in sources if source.path.exists()}:
            raise TsslError(
                f"this ablation extracts other tokens, and the video {min(missing)} is not at "
                f"{self.videos or 'its recorded path'}; name the videos' folder with --videos"
            )
        return sources

    def _folder(self, options: dict[str, Any], train: list[Row]) -> Path:
        plain = {
            name: os.fspath(v) if isinstance(v, os.PathLike) else code_name(v) if callable(v) else v
            for name, v in options.items()
        }
        return self.out / "encoders" / fingerprint([plain, self.base.fingerprint(row.video for row in train)])

    def _stage_one(self, wanted: ExtractSettings, steps: int | None, train: list[Row]) -> ExtractSettings:
        from tssl.train.frames import train_encoder
        from tssl.train.settings import FrameSettings

        options = {name: getattr(wanted, name) for name in _SAMPLING}
        options |= asdict(FrameSettings(steps=steps))
        folder = self._folder(options, train)
        train_encoder(
            FrameSettings,
            self._sources(),
            train,
            folder,
            device=self.device,
            progress=self.progress,
            **options,
        )
        return replace(wanted, encoder=str(folder.absolute()))

    def _masked(
        self, variant: Variant, wanted: ExtractSettings, train: list[Row], seed: int
    ) -> dict[str, Any]:
        """The variant's settings of tokens, once its video model is trained."""
        from tssl.bevt.pretrain import train_masked

        options = {name: getattr(wanted, name) for name in _SAMPLING} | variant.masked
        options["seed"] = seed
        if "backbone" in options and "encoder" not in variant.tokens:  # the cache's may be of the other kind
            options |= {"encoder": None, "image_size": None}
        folder = self._folder(options, train)
        trained = train_masked(
            self._sources(), train, folder, device=self.device, progress=self.progress, **options
        )
        own = {name: value for name, value in variant.tokens.items() if name not in _SAMPLING}
        return own | {"encoder": str(trained.video.absolute())}

    def cache(self, variant: Variant, train: list[Row], seed: int = 0) -> FeatureCache:
        """The given cache, or one that is extracted from the same videos."""
        trains = variant.pretrain_frames or variant.pretrain_masked
        key = fingerprint(
            [variant.name, [row.video for row in train if trains], seed * variant.pretrain_masked]
        )
        if key not in self._made:
            self._made[key] = self._make(variant, train, seed)
        return self._made[key]

    def _make(self, variant: Variant, train: list[Row], seed: int) -> FeatureCache:
        stored = self.base.spec.settings
        changes: dict[str, Any] = {"augmentation": replace(stored.augmentation, **variant.views)}
        if variant.views:  # these need an augmented view to act on
            changes["views"] = max(2, stored.views)
        if variant.tokens.get("encoder", stored.encoder) != stored.encoder:
            changes |= {"image_size": None, "precision": "auto"}
        if variant.tokens.keys() & {"frame_step", "fps"}:
            changes |= {"frame_step": 1, "fps": None}
        wanted = replace(stored, **changes | variant.tokens)
        if variant.pretrain_masked or video_model(variant.tokens.get("encoder", "")):
            own = self._masked(variant, wanted, train, seed) if variant.pretrain_masked else variant.tokens
            settings = {"fit": stored.fit, "decoder": stored.decoder} | own  # it brings its own sampling
            return self._extract(variant, fingerprint(settings), settings)
        if variant.pretrain_frames:
            wanted = self._stage_one(wanted, variant.encoder_steps, train)
        if wanted == stored:
            return self.base
        same_engine = replace(wanted, **{name: getattr(stored, name) for name in FREE_OF_LIKE}) == stored
        like = self.base.path if same_engine else None
        return self._extract(variant, fingerprint(asdict(wanted)), vars(wanted) | {"like": like})

    def _extract(self, variant: Variant, name: str, settings: dict[str, Any]) -> FeatureCache:
        self.progress.note(f"{variant.name} needs other tokens.")
        out = self.out / "caches" / name
        result = extract(self._sources(), out, device=self.device, progress=self.progress, **settings)
        for video, cause in result.skipped.items():
            raise TsslError(f"{video} cannot be extracted, so the variants would not be comparable: {cause}")
        return result.cache
