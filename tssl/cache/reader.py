"""A cache is read as its stream of tokens, from which the other streams are opened when needed."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint, is_kind, located, read_json, read_manifest
from tssl._core.errors import TsslError
from tssl._core.text import some
from tssl.cache.parts import read_parts
from tssl.cache.records import SETTINGS
from tssl.cache.spec import UNSET_IN_FORMAT_1, CacheSpec
from tssl.cache.stream_reader import StreamReader
from tssl.cache.streams import FLOW, MOVING, TEXT, TOKENS, Tracks, covered_seconds


def read_spec(path: Path) -> tuple[CacheSpec, list[dict[str, Any]]]:
    """Return a cache's settings, and the trials by which its precision was chosen."""
    read_manifest(path, "cache")
    if not (path / SETTINGS).exists():
        raise TsslError(f"{path} was stopped before its first video; run `tssl extract` again")
    stored = read_json(path / SETTINGS / "zarr.json")["attributes"]
    if (text := path / SETTINGS / TEXT).exists():
        stored["text"] = read_json(text / "zarr.json")["attributes"]
    return CacheSpec.from_json(stored), stored["trials"]


class FeatureCache(StreamReader):
    """This reads a cache. It holds the videos whose tokens were complete when it was opened."""

    def __init__(self, path: Path, only: Iterable[str] | None = None) -> None:
        self.spec, self.trials = read_spec(path)
        self.views, self.dim = self.spec.settings.views, self.spec.encoder.dim
        super().__init__(path, self.spec.streams[TOKENS], only)
        self._readers: dict[str, StreamReader] = {}

    @classmethod
    def open(cls, path: PathLike | FeatureCache) -> FeatureCache:
        return path if isinstance(path, FeatureCache) else cls(located(path, "cache"))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files for itself, and must find the same videos at the same indices."""
        return _reopened, (self.path.absolute(), self.video_ids, self.fingerprint())

    def check_filled(self) -> FeatureCache:
        if not len(self):
            raise TsslError(f"{self.path} holds no videos; run `tssl extract` first")
        return self

    def __repr__(self) -> str:
        return f"FeatureCache({str(self.path)!r}, {len(self)} videos, {self.views} views of {self.dim})"

    def reader(self, name: str) -> StreamReader:
        """Return the reader of a stream. It has the same videos as this cache, at the same positions."""
        if name == TOKENS:
            return self
        if name not in self.spec.streams:
            how = "extract into a new cache" if name == MOVING else f"add it with `tssl extract --{name}`"
            raise TsslError(f"{self.path} has no stream {name!r}, only {', '.join(self.spec.streams)}; {how}")
        with self._lock:
            if name not in self._readers:
                reader = StreamReader(self.path, self.spec.streams[name], self.video_ids)
                stored = {(video, reader.digest(video)) for video in reader.video_ids}
                if lacking := [
                    video for video in self.video_ids if (video, self.digest(video)) not in stored
                ]:
                    raise TsslError(
                        f"{len(lacking):,} videos of {self.path} lack the stream {name} ({some(lacking)}); "
                        "run `tssl extract` again, or `tssl drop` them"
                    )
                self._readers[name] = reader
            return self._readers[name]

    def tracks(self, video_id: str) -> Tracks:
        """Return a video's track of each stream, by the stream's name."""
        return {name: self.reader(name).track(video_id) for name in self.spec.streams}

    def tokens(self, video_id: str) -> np.ndarray:
        """Return a video's tokens as [frame, view, dim] float16. View 0 is not augmented."""
        return self.rows(video_id)

    @cached_property
    def durations(self) -> np.ndarray:
        """Return each video's length in seconds, by the stream that has the most rows a second."""
        densest = self.reader(FLOW if self.spec.settings.timed_by_flow else TOKENS)
        return covered_seconds(densest.last_seconds, densest.frame_counts, densest is not self)

    def durations_by_video(self) -> dict[str, float]:
        return dict(zip(self.video_ids, self.durations.tolist(), strict=True))

    def losses(self) -> dict[str, str]:
        """Say for each damaged source video what was lost of it."""
        ends = ((video, stored.records[-1]) for video, stored in self.catalogue.videos.items())
        return {video: record.loss for video, record in ends if record.loss}

    def augmented_views(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw random views other than view 0, unless that is the only one."""
        return rng.integers(min(1, self.views - 1), self.views, count)

    def among(self, video_ids: Iterable[str], digests: Iterable[str]) -> np.ndarray:
        """Return a mask that is True for each video whose content has one of the digests."""
        digests = set(digests)
        return np.array([self.digest(video) in digests for video in video_ids], bool)

    def fingerprint(self, video_ids: Iterable[str] | None = None) -> str:
        """Return a digest that changes with the settings, the set of videos, or any video's content."""
        ids = self.video_ids if video_ids is None else video_ids
        settings = asdict(self.spec.settings) | {"encoder": None, "decoder": None}  # known by their results
        settings = {k: v for k, v in settings.items() if (k, v) not in UNSET_IN_FORMAT_1.items()}
        digests = [(video, self.digest(video)) for video in ids]
        return fingerprint([settings, self.spec.token_space(), digests])

    def info(self) -> dict[str, Any]:
        """Return the facts that `tssl info` shows."""
        counts, settings = self.frame_counts, self.spec.settings
        lengths = np.percentile(counts, [0, 50, 100]).tolist() if len(self) else [0, 0, 0]
        parts = {name: read_parts(self.path, s)[0] for name, s in self.spec.streams.items() if name != TOKENS}
        parts = {TOKENS: list(self.parts.values())} | parts
        sizes = {name: sum(part.size for part in found) for name, found in parts.items()}
        return {
            "path": str(self.path),
            "videos": len(self),
            "frames": int(counts.sum()),
            "frames_per_video": dict(zip(("min", "median", "max"), map(round, lengths), strict=True)),
            "unfinished_videos": len(self.catalogue.unfinished),
            "damaged_videos": self.losses(),
            **vars(settings),
            "augmentation": vars(settings.augmentation),
            "dim": self.dim,
            "pooling": self.spec.encoder.pooling,
            "weights": self.spec.encoder.weights,
            "imported": self.spec.imported,
            "text": (text := self.spec.text) and {"model": text.encoder.name, "precision": text.precision},
            "parts": sum(map(len, parts.values())),
            "bytes": sum(sizes.values()),
            "streams": sizes,
            "trials": self.trials,
        }


def cache_among(videos: PathLike | FeatureCache) -> FeatureCache | None:
    """Open an argument that may be a cache, a run's folder or videos. Return None if it is videos."""
    if isinstance(videos, FeatureCache) or is_kind(videos, "cache"):
        return FeatureCache.open(videos)
    cache = FeatureCache.open(videos) if is_kind(Path(videos, "cache"), "cache") else None
    # A run inside its videos' folder must not hide the videos that came later.
    inside = cache and cache.source(cache.video_ids[0]).resolve().is_relative_to(Path(videos).resolve())
    return None if inside else cache


def _reopened(path: Path, video_ids: list[str], expected: str) -> FeatureCache:
    if (cache := FeatureCache(path, video_ids)).fingerprint() != expected:
        raise TsslError(f"videos of {path} have changed or left since it was pickled; open it again")
    return cache
