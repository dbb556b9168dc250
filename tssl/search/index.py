"""`tssl retrieve` queries an index, which holds all that a query needs except weights that the hub has."""

from __future__ import annotations  # signatures name `Head`, which is too slow to import here

import difflib
import math
import os
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tssl._core.artefact import PathLike, read_json, read_manifest
from tssl._core.errors import SettingError, TsslError, check_range
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import CacheSpec, TextSpec
from tssl.cache.streams import FLOW, TEXT, TOKENS, covered_seconds
from tssl.encoders.info import EncoderInfo
from tssl.features.readout import load_head, span_components
from tssl.features.windows import HOPS, window_counts, window_spans
from tssl.features.words import Matcher
from tssl.search.moments import QueryVectors, find_moments, query_windows
from tssl.search.subindex import Hit, SubIndex
from tssl.search.words import WordSearch
from tssl.video.sources import is_image

if TYPE_CHECKING:
    from tssl.extraction.query import QueryEmbedder
    from tssl.temporal.head import Head

HEAD, ENCODER, SOURCES = "head", "encoder", "sources.json"
LONG_SECONDS = 20.0  # from this length on, a video counts as a recording in which moments may recur


@dataclass(frozen=True)
class Query:
    """A query is an indexed id or the path of a video or an image. A video may have a range in seconds."""

    source: PathLike
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.span[0] < self.span[1]:
            raise SettingError(f"a time range needs 0 <= start < end; got {self.start} to {self.end}")

    @classmethod
    def of(cls, query: PathLike | Query) -> Query:
        return query if isinstance(query, Query) else cls(query)

    @property
    def span(self) -> tuple[float, float]:
        return self.start or 0.0, math.inf if self.end is None else self.end

    @property
    def ranged(self) -> bool:
        return (self.start, self.end) != (None, None)


class VideoIndex:
    """An open index answers queries, from several threads at once if need be."""

    def __init__(self, path: Path, head: Head | None, device: str, progress: Progress) -> None:
        self.path, self._head, self._device, self._progress = path, head, device, progress
        self._manifest = read_manifest(path, "index")
        if not self._manifest["layers"]:
            raise TsslError(f"{path} is not finished; run `tssl index` again")
        self._model, self._lock = path / Path(self._manifest["model"]).name, threading.Lock()
        self.window: float = self._manifest["options"]["window"]
        self.videos = self._subindex("videos")

    @classmethod
    def open(
        cls,
        path: PathLike | VideoIndex,
        *,
        head: Head | None = None,
        device: str = "auto",
        progress: Progress = SILENT,
    ) -> VideoIndex:
        """Open an index. `head` is needed only for file queries with a head of your own model."""
        return path if isinstance(path, VideoIndex) else cls(Path(path), head, device, progress)

    def _subindex(self, kind: str) -> SubIndex:
        return SubIndex.read(self.path / Path(self._manifest["layers"][kind]).name)

    @cached_property
    def moments(self) -> SubIndex:
        if not self.window:
            raise TsslError(f"{self.path} has no windows; run `tssl index` with --window 2")
        return self._subindex("moments")

    @cached_property
    def occurrences(self) -> SubIndex | None:
        return self._subindex("occurrences") if "occurrences" in self._manifest["layers"] else None

    def read_all(self) -> None:
        """Read every subindex now, and not at its first query."""
        for kind in self._manifest["layers"]:
            getattr(self, kind.replace("-", "_"))

    def _recurs(self, video: str, query: Query) -> bool:
        """Return whether a query is a small part of a long recording, and so asks where else that happens."""
        duration = self.duration(video)
        return duration >= max(LONG_SECONDS, 2 * (min(query.span[1], duration) - query.span[0]))

    def __len__(self) -> int:
        return len(self.videos.store)

    def __contains__(self, video_id: str) -> bool:
        return video_id in self.videos.positions

    @cached_property
    def video_ids(self) -> list[str]:
        return sorted(self.videos.videos)

    @cached_property
    def _sources(self) -> dict[str, str]:
        return read_json(self.path / SOURCES)

    def _position(self, video_id: str) -> int:
        if video_id not in self:
            close = difflib.get_close_matches(video_id, self.video_ids[:5000], n=1, cutoff=0)[0]
            raise TsslError(f"{video_id} is neither a file nor an id in {self.path}; ids look like {close!r}")
        return self.videos.positions[video_id]

    def duration(self, video_id: str) -> float:
        return self.videos.durations[self._position(video_id)]

    def source(self, video_id: str) -> Path:
        """Return the path at which the video was last seen."""
        self._position(video_id)
        return Path(self._sources.get(video_id, video_id))

    def _fused(self, stored: np.ndarray) -> np.ndarray:
        return stored * np.sqrt(self.videos.scales(None))

    def vector(self, video_id: str) -> np.ndarray:
        """Return the fused feature of an indexed video."""
        return self._fused(self.videos.store.vectors(np.array(self._position(video_id))))

    def embed(self, video: PathLike) -> np.ndarray:
        """Return the fused feature of any video file or folder of frames, made as the stored ones were."""
        return self._fused(self._of_file(Query(video), self.videos).vectors[0])

    @cached_property
    def _spec(self) -> CacheSpec:
        """Return the cache's settings, with this index's own copies of the models that it has."""

        def own(encoder: EncoderInfo, copy: Path) -> EncoderInfo:
            file = copy if (copy / "config.json").exists() else copy / os.path.basename(encoder.name)
            return replace(encoder, name=str(file)) if copy.exists() else encoder

        if not self._model.exists():
            raise TsslError(
                f"{self.path} has been built again meanwhile; open it, or start the server, again"
            )
        spec = CacheSpec.from_json(self._manifest)
        text = spec.text and replace(spec.text, encoder=own(spec.text.encoder, self._model / TEXT / ENCODER))
        return replace(spec, encoder=own(spec.encoder, self._model / ENCODER), text=text)

    @cached_property
    def _embedder(self) -> QueryEmbedder:
        from tssl.extraction.query import QueryEmbedder

        spec = self._spec.as_read_by(self.videos.weights)
        if self._head is None and (self._model / HEAD).exists():
            self._head = load_head(self._model / HEAD, self._device)
        return QueryEmbedder(spec, self._model, self._device, self._progress)

    @property
    def has_text(self) -> bool:
        """Return whether this index can be searched by words."""
        return "text-videos" in self._manifest["layers"]

    def _check_text(self) -> None:
        if not self.has_text:
            cache, index = (
                shlex.quote(str(path)) for path in (self._manifest.get("cache", "CACHE"), self.path)
            )
            raise TsslError(
                f"{self.path} has no text stream, so words cannot search it; run `tssl extract VIDEOS "
                f"--out {cache} --text`, then `tssl index {cache} --out {index}`"
            )

    @cached_property
    def text_videos(self) -> SubIndex:
        self._check_text()
        return self._subindex("text-videos")

    @cached_property
    def text_moments(self) -> SubIndex:
        self._check_text()
        return self._subindex("text-moments") if self.window else self.moments  # which refuses

    @cached_property
    def matcher(self) -> Matcher:
        """Load the text tower, which only a query by words needs."""
        self._check_text()
        return Matcher(cast(TextSpec, self._spec.text), self._progress)

    def _of_file(self, query: Query, subindex: SubIndex) -> QueryVectors:
        window = subindex.window
        with self._lock:
            tracks = self._embedder.tracks(Path(query.source), query.span)
            start, by_flow = tracks[TOKENS].seconds[0], self._embedder.spec.settings.timed_by_flow
            seconds = tracks[FLOW if by_flow else TOKENS].seconds
            length = float(covered_seconds(max(0, seconds[-1] - start), len(seconds), by_flow))
            offsets = query_windows(int(window_counts(np.array(length), window)))
            components = span_components([(tracks, window_spans(start, window, offsets))], self._head)
        return QueryVectors(subindex.fusion.weighted(components), offsets, length)

    def _of_id(self, video: str, query: Query, subindex: SubIndex) -> QueryVectors:
        """Return the stored vectors of an indexed video. A time range is rounded to the stored windows."""
        duration, window, (start, end) = self.duration(video), subindex.window, query.span
        if start and start >= duration:
            raise TsslError(f"{video} ends at {duration:.1f} s, before {start:g} s; choose an earlier start")
        if query.ranged and not window:
            raise SettingError("a time range of an indexed video is matched with moments; ask for those")
        position, end = subindex.positions[video], min(end, duration)
        first, last = subindex.starts[position], subindex.starts[position + 1] - 1
        if window:  # a range shorter than a window gets the window around it
            first += max(0, round(min(start, (start + end - window) / 2) * HOPS / window))
        offsets = query_windows(int(window_counts(np.array(end - start), window)))
        vectors = subindex.store.vectors(np.minimum(first + offsets, last))
        return QueryVectors(vectors, offsets, end - start, (video, start, end))

    def _is_id(self, query: Query) -> bool:
        return os.fspath(query.source) in self or not os.path.exists(query.source)

    def _suggests_moments(self, query: Query) -> bool:
        return query.ranged or (bool(self.window) and not self._is_id(query) and is_image(Path(query.source)))

    def _vectors(self, query: Query, subindex: SubIndex) -> QueryVectors:
        if self._is_id(query):
            return self._of_id(os.fspath(query.source), query, subindex)
        return self._of_file(query, subindex)

    def _check_options(self, k: int | None, within: str | None, motion: float | None) -> None:
        check_range("k", 1 if k is None else k, 1)
        check_range("motion", motion or 0, 0, 1)
        if within is not None:
            self._position(within)

    def retrieve_text(
        self,
        text: str,
        k: int | None = 10,
        *,
        like: Sequence[PathLike | Query] = (),
        unlike: Sequence[PathLike | Query] = (),
        within: str | None = None,
        moments: bool | None = None,
        motion: float | None = None,
    ) -> list[Hit]:
        """Return the videos or moments that show what the words say, best first.

        A score of 0.5 or more is a match, whatever the query, and a `k` of None finds every match. `like`
        and `unlike` are examples of what is wanted and what is not. The rest is as in `retrieve_many`.
        """
        self._check_options(k, within, motion)
        wanted, unwanted = (
            list(map(Query.of, [q] if isinstance(q, str | os.PathLike | Query) else q))
            for q in (like, unlike)
        )
        if moments is None:
            moments = within is not None or any(query.ranged for query in (*wanted, *unwanted))
        by_windows = moments or self.window
        words, fused = (self.text_moments, self.moments) if by_windows else (self.text_videos, self.videos)
        with self._lock:  # so that the first queries of a server load it only once
            matcher = self.matcher
        wordings = matcher.wordings(text)
        logits = matcher.logits(wordings, words.store.scores(wordings))
        examples = [[self._vectors(query, fused) for query in queries] for queries in (wanted, unwanted)]
        return WordSearch(words, fused, logits, examples[0], examples[1], motion).best(k, moments, within)

    def retrieve_many(
        self,
        queries: Sequence[PathLike | Query],
        k: int | None = 10,
        *,
        within: str | None = None,
        moments: bool | None = None,
        motion: float | None = None,
    ) -> list[list[Hit]]:
        """Return each query's nearest videos or moments, best first. An indexed query never finds itself.

        Time ranges and images find moments unless `moments` is False. `motion` is motion's share of the
        score, from 0 (appearance alone) to 1, and None keeps the fused feature's share. A still image is
        matched by appearance. A `k` of None finds every moment that is like the query, and `within` is the
        one video to look in.
        """
        self._check_options(k, within, motion)
        if k is None or within is not None:
            if moments is False:
                raise SettingError("all and within find moments; leave --whole out")
            moments = True
        results: list[list[Hit]] = [[] for _ in queries]
        whole: dict[float | None, list[tuple[int, QueryVectors]]] = {}
        for number, query in enumerate(map(Query.of, queries)):
            name = os.fspath(query.source)
            subindex = (
                self.moments
                if (self._suggests_moments(query) if moments is None else moments)
                else self.videos
            )
            if subindex.window and self._is_id(query) and motion is None and self._recurs(name, query):
                subindex = self.occurrences or subindex
            embedded = self._vectors(query, subindex)
            share = motion if embedded.seconds else 0.0
            if subindex.window:
                results[number] = find_moments(subindex, embedded, k, share, within)
            else:
                whole.setdefault(share, []).append((number, embedded))
        for share, waiting in whole.items():
            vectors = np.concatenate([embedded.vectors for _, embedded in waiting])
            found, ids = self.videos.search(vectors, (k or 0) + 1, share), self.videos.videos
            for (number, embedded), scores, rows in zip(waiting, *found, strict=True):
                own = embedded.own[0] if embedded.own else None
                hits = (Hit(ids[r], float(s)) for s, r in zip(scores, rows, strict=True) if r >= 0)
                results[number] = [hit for hit in hits if hit.video != own][:k]
        return results

    def retrieve(
        self,
        query: PathLike,
        k: int | None = 10,
        *,
        start: float | None = None,
        end: float | None = None,
        within: str | None = None,
        moments: bool | None = None,
        motion: float | None = None,
    ) -> list[Hit]:
        """Answer one query, as `retrieve_many` does."""
        return self.retrieve_many(
            [Query(query, start, end)], k, within=within, moments=moments, motion=motion
        )[0]


def retrieve(
    query: PathLike,
    index: PathLike | VideoIndex,
    k: int | None = 10,
    *,
    start: float | None = None,
    end: float | None = None,
    within: str | None = None,
    moments: bool | None = None,
    motion: float | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> list[Hit]:
    """Answer one query. For several, open a `VideoIndex` once, which keeps the encoder loaded."""
    opened = VideoIndex.open(index, device=device, progress=progress)
    return opened.retrieve(query, k, start=start, end=end, within=within, moments=moments, motion=motion)


def retrieve_text(
    text: str,
    index: PathLike | VideoIndex,
    k: int | None = 10,
    *,
    like: Sequence[PathLike | Query] = (),
    unlike: Sequence[PathLike | Query] = (),
    within: str | None = None,
    moments: bool | None = None,
    motion: float | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> list[Hit]:
    """Answer one query by words. For several, open a `VideoIndex` once, which keeps the text tower loaded."""
    opened = VideoIndex.open(index, device=device, progress=progress)
    return opened.retrieve_text(
        text, k, like=like, unlike=unlike, within=within, moments=moments, motion=motion
    )
