"""Ablations and robustness tests extract a cache's videos again with other settings."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tssl._core.artefact import PathLike, fingerprint
from tssl._core.errors import TsslError
from tssl._core.progress import Progress
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import ExtractSettings
from tssl.extraction.agreement import FREE_OF_LIKE
from tssl.extraction.extract import extract
from tssl.video.sources import Source, find_videos


@dataclass(frozen=True)
class CacheVariants:
    base: FeatureCache
    video_ids: set[str]
    videos: PathLike | None  # their folder, if they have moved
    out: Path
    device: str
    progress: Progress

    def sources(self) -> list[Source]:
        if self.videos is None:
            sources = [Source(video, self.base.source(video)) for video in sorted(self.video_ids)]
        else:
            sources = [source for source in find_videos(self.videos) if source.id in self.video_ids]
        if missing := self.video_ids - {source.id for source in sources if source.path.exists()}:
            raise TsslError(
                f"other tokens must be extracted, and the video {min(missing)} is not at "
                f"{self.videos or 'its recorded path'}; name the videos' folder with --videos"
            )
        return sources

    def with_settings(self, name: str, wanted: ExtractSettings) -> FeatureCache:
        """Return a cache of these settings. It has the base's engine if the settings allow that."""
        if wanted == (stored := self.base.spec.settings):
            return self.base
        same_engine = replace(wanted, **{name: getattr(stored, name) for name in FREE_OF_LIKE}) == stored
        like = self.base.path if same_engine else None
        return self.extract(name, fingerprint(asdict(wanted)), vars(wanted) | {"like": like})

    def extract(self, name: str, key: str, options: dict[str, Any]) -> FeatureCache:
        self.progress.note(f"{name} needs other tokens.")
        out = self.out / "caches" / key
        if text := self.base.spec.text:  # so that the variants have the same streams
            options = options | {"text_model": text.encoder.name}
        result = extract(self.sources(), out, device=self.device, progress=self.progress, **options)
        for video, cause in result.skipped.items():
            raise TsslError(f"{video} cannot be extracted, so the variants would not be comparable: {cause}")
        return result.cache
