"""The caches, and the encoders of stage one, that an ablation's variants need."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tssl.ablation.plan import Variant
from tssl.artefact import PathLike, fingerprint
from tssl.cache.extract import FREE_OF_LIKE, extract
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import ExtractSettings
from tssl.datasets.table import Row
from tssl.errors import TsslError
from tssl.progress import Progress
from tssl.video.sources import Source, find_videos


@dataclass(frozen=True)
class TokenMaker:
    base: FeatureCache
    ids: set[str]
    videos: PathLike | None
    out: Path
    device: str
    progress: Progress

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

    def _stage_one(self, wanted: ExtractSettings, steps: int | None, train: list[Row]) -> ExtractSettings:
        from tssl.tuning.pretrain import train_encoder
        from tssl.tuning.settings import FrameSettings

        options = {name: getattr(wanted, name) for name in ("encoder", "image_size", "frame_step", "fps")}
        options["steps"] = steps
        folder = self.out / "encoders" / fingerprint([options, self.base.fingerprint(r.video for r in train)])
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

    def cache(self, variant: Variant, train: list[Row]) -> FeatureCache:
        """The given cache, or one that is extracted from the same videos."""
        stored = self.base.spec.settings
        changes: dict[str, Any] = {"augmentation": replace(stored.augmentation, **variant.views)}
        if variant.views:  # these need an augmented view to act on
            changes["views"] = max(2, stored.views)
        if variant.tokens.get("encoder", stored.encoder) != stored.encoder:
            changes |= {"image_size": None, "precision": "auto"}
        if variant.tokens.keys() & {"frame_step", "fps"}:
            changes |= {"frame_step": 1, "fps": None}
        wanted = replace(stored, **changes | variant.tokens)
        if variant.pretrain_frames:
            wanted = self._stage_one(wanted, variant.encoder_steps, train)
        if wanted == stored:
            return self.base
        same_engine = replace(wanted, **{name: getattr(stored, name) for name in FREE_OF_LIKE}) == stored
        self.progress.note(f"{variant.name} needs other tokens.")
        result = extract(
            self._sources(),
            self.out / "caches" / fingerprint(asdict(wanted)),
            like=self.base.path if same_engine else None,
            device=self.device,
            progress=self.progress,
            **vars(wanted),
        )
        for video, cause in result.skipped.items():
            raise TsslError(f"{video} cannot be extracted, so the variants would not be comparable: {cause}")
        return result.cache
