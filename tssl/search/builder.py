"""A builder fills a subindex from a cache, or brings one up to date with it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise
from typing import TYPE_CHECKING

import numpy as np

from tssl._core.artefact import (
    SaveTimer,
    fingerprint,
)
from tssl._core.errors import TsslError
from tssl._core.progress import Phase, Progress
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW
from tssl.features.fusion import MIN_VIDEOS_TO_STANDARDISE, Mix, feature_mixes
from tssl.features.readout import cache_components
from tssl.features.spans import Components, joined
from tssl.features.windows import window_counts
from tssl.search import store
from tssl.search.subindex import SubIndex

if TYPE_CHECKING:
    from tssl.temporal.head import Head

_VIDEOS_AT_ONCE = 64
_MAX_WINDOWS_A_FRAME = 200


def too_sparse(cache: FeatureCache, window_seconds: float) -> bool:
    """Return whether nearly all windows of this length would only repeat their neighbours."""
    densest = cache.reader(FLOW) if cache.spec.settings.timed_by_flow else cache
    return (
        window_counts(cache.durations, window_seconds).sum()
        > _MAX_WINDOWS_A_FRAME * densest.frame_counts.sum()
    )


@dataclass
class SubIndexBuilder:
    cache: FeatureCache
    head: Head | None
    window_seconds: float
    exact: bool
    progress: Progress

    def __post_init__(self) -> None:
        self.counts = window_counts(self.cache.durations, self.window_seconds)
        self.rows = int(self.counts.sum())
        if too_sparse(self.cache, self.window_seconds):
            raise TsslError(
                f"the frames of {self.cache.path} are too sparse for such windows; raise --window"
            )
        self.exact = self.exact or self.rows <= store.MAX_EXACT
        settings = self.cache.fingerprint([])
        # A head says which streams it reads. Without one, the feature changes when the cache gains text.
        readout = self.head.key if self.head else (text := self.cache.spec.text) and text.encoder.weights
        self.key = fingerprint([settings, readout, self.window_seconds, self.exact])

    def serves(self, subindex: SubIndex) -> bool:
        """Return whether a subindex can be updated. It is refitted once its rows have doubled or halved."""
        fitted = subindex.fitted
        if self.exact and self.head is not None and self.head.fitted:  # nothing in it depends on the rows
            return subindex.key == self.key
        similar = fitted / 2 < self.rows < 2 * fitted and fitted >= MIN_VIDEOS_TO_STANDARDISE
        return subindex.key == self.key and (similar or (self.rows == fitted and self.current(subindex)))

    def _kept(self, subindex: SubIndex) -> np.ndarray:
        stored = self.cache.catalogue.videos
        pairs = zip(subindex.videos, subindex.digests, strict=True)
        kept = [video in stored and stored[video].source.digest == digest for video, digest in pairs]
        return np.array(kept, bool)

    def current(self, subindex: SubIndex) -> bool:
        return len(subindex.videos) == len(self.cache) and bool(self._kept(subindex).all())

    def _read(self, videos: list[str]) -> Components:
        return cache_components(self.cache, videos, self.head, window_seconds=self.window_seconds)

    def _empty(self, sample: Components, mixes: dict[str, Mix]) -> SubIndex:
        return SubIndex.fit(sample, mixes, self.key, self.window_seconds, self.rows, self.exact)

    def _components(self, videos: list[str]) -> Iterator[tuple[list[str], Components]]:
        # A group depends only on where it starts, so a resumed build has the same batches and rounds alike.
        ends, cuts = np.append(0, np.cumsum(self.counts[self.cache.positions(videos)])), [0]
        while (start := cuts[-1]) < len(videos):
            full = int(np.searchsorted(ends, ends[start] + 16 * _VIDEOS_AT_ONCE))
            cuts.append(min(full, start + _VIDEOS_AT_ONCE, len(videos)))
        label = "Indexing moments" if self.window_seconds else "Indexing"
        with Phase(self.progress, label, "videos", len(videos)) as phase:
            for start, stop in pairwise(cuts):
                group = videos[start:stop]
                yield group, self._read(group)
                phase.advance(len(group))

    def _add(self, subindex: SubIndex, videos: list[str], components: Components) -> None:
        subindex.store.add(subindex.fusion.weighted(components))
        subindex.videos += videos
        subindex.digests += map(self.cache.digest, videos)
        subindex.durations += self.cache.durations[self.cache.positions(videos)].tolist()

    def build(
        self, subindex: SubIndex | None = None, save: Callable[[SubIndex], object] = lambda _: None
    ) -> SubIndex:
        """Remove the videos that have left the cache, and add the new ones. `save` is called now and then."""
        if subindex is not None and not (kept := self._kept(subindex)).all():
            counts = window_counts(np.array(subindex.durations), self.window_seconds)
            subindex.store.keep(np.repeat(kept, counts))
            for name in ("videos", "digests", "durations"):
                setattr(subindex, name, list(compress(getattr(subindex, name), kept)))
        # Videos are added in a scattered order, so that the first rows are a fair sample.
        wanted = sorted(set(self.cache.video_ids) - set(subindex.videos if subindex else ()), key=fingerprint)
        stream, sample = self._components(wanted), []
        if subindex is None:
            for group, components in stream:
                sample.append((group, components))
                if sum(len(components["static"]) for _, components in sample) >= store.TRAINING_ROWS:
                    break
            first = joined([components for _, components in sample])
            subindex = self._empty(first, feature_mixes(self.head, self.cache))
            self._add(subindex, [video for group, _ in sample for video in group], first)
            del sample, first
        timer = SaveTimer()
        for group, components in stream:
            self._add(subindex, group, components)
            timer.save_if_due(partial(save, subindex))
        return subindex
