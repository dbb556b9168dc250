"""`tssl retrieve` queries an index, which holds all that a query needs except weights that the hub has."""

from __future__ import annotations  # signatures name `Head`, which is too slow to import here

import difflib
import os
import shlex
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

import numpy as np

from tssl._core.artefact import PathLike, is_kind, located, read_json, read_manifest
from tssl._core.errors import SettingError, TsslError, check_range
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import CacheSpec, TextSpec
from tssl.cache.streams import FLOW, TEXT, TOKENS, Tracks, covered_seconds
from tssl.encoders.info import EncoderInfo
from tssl.features.readout import load_head, span_components
from tssl.features.windows import HOPS, window_counts, window_spans
from tssl.features.words import Matcher
from tssl.search.examples import refined_hits
from tssl.search.moments import QueryVectors, find_moments, find_videos_like, query_windows
from tssl.search.queries import Examples, Query, SearchOptions
from tssl.search.subindex import Hit, SubIndex
from tssl.search.words import WordSearch
from tssl.video.sources import Source, as_video_error, is_image

if TYPE_CHECKING:
    from tssl.extraction.query import QueryEmbedder
    from tssl.temporal.head import Head

HEAD, ENCODER, SOURCES = "head", "encoder", "sources.json"
LONG_SECONDS = 20.0  # from this length on, a video counts as a recording in which moments may recur


class VideoIndex:
    """An open index answers queries, from several threads at once if need be."""

    def __init__(self, path: Path, head: Head | None, device: str, progress: Progress) -> None:
        self.path, self._head, self._device, self._progress = path, head, device, progress
        self._manifest = read_manifest(path, "index")
        if not self._manifest["layers"]:
            raise TsslError(f"{path} is not finished; run `tssl index` again")
        self._model, self._lock = path / Path(self._manifest["model"]).name, threading.Lock()
        self.window: float = self._manifest["options"]["window"]
        self.videos, self._text_lock = self._subindex("videos"), threading.Lock()
        self._tracks, self._embedded = lru_cache(2)(self._read_file), lru_cache(64)(self._embed_file)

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
        return path if isinstance(path, VideoIndex) else cls(located(path, "index"), head, device, progress)

    def _subindex(self, kind: str) -> SubIndex:
        return SubIndex.read(self.path / Path(self._manifest["layers"][kind]).name, device=self._device)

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

    @property
    def head_folder(self) -> Path | None:
        """Return the folder of the index's own copy of its head, if it has one."""
        return folder if (folder := self._model / HEAD).exists() else None

    def find_cache(self) -> Path | None:
        """Return the cache that this was built from: where it was, or beside it if they have been moved."""
        beside = self.path.absolute().with_name("cache")
        recorded = Path(self._manifest.get("cache", beside))
        # A copy of a run's folder must not work on the original's cache.
        order = (beside, recorded) if self._manifest.get("beside_cache", True) else (recorded, beside)
        return next((path for path in order if is_kind(path, "cache")), None)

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

    def vector(self, video_id: str) -> np.ndarray:
        """Return the fused feature of an indexed video."""
        return self.videos.fused(self.videos.store.vectors(np.array(self._position(video_id))))

    def stored_vectors(self, video_ids: Sequence[str]) -> np.ndarray:
        return self.videos.store.vectors(np.array(list(map(self._position, video_ids))))

    def embed(self, video: PathLike) -> np.ndarray:
        """Return the fused feature of any video file or folder of frames, made as the stored ones were."""
        return self.videos.fused(self._of_file(Query(video), self.videos).vectors[0])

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
        embedder = QueryEmbedder(spec, self._model, self._device, self._progress)  # before PyTorch's import
        self._head = self._head or load_head(self.head_folder, self._device)
        return embedder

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

    def _read_file(self, path: Path, stamp: str, span: tuple[float, float]) -> Tracks:
        return self._embedder.tracks(path, span)

    def _embed_file(
        self, path: Path, stamp: str, span: tuple[float, float], of_moments: bool
    ) -> QueryVectors:
        subindex, tracks = self.moments if of_moments else self.videos, self._tracks(path, stamp, span)
        start, by_flow = tracks[TOKENS].seconds[0], self._embedder.spec.settings.timed_by_flow
        seconds = tracks[FLOW if by_flow else TOKENS].seconds
        length = float(covered_seconds(max(0, seconds[-1] - start), len(seconds), by_flow))
        offsets = query_windows(int(window_counts(np.array(length), subindex.window)))
        components = span_components([(tracks, window_spans(start, subindex.window, offsets))], self._head)
        return QueryVectors(subindex.fusion.weighted(components), offsets, length)

    def _of_file(self, query: Query, subindex: SubIndex) -> QueryVectors:
        """Embed a file. The latest are remembered until they change, so other options answer at once."""
        with as_video_error(path := Path(query.source).absolute()):
            stamp = Source("", path).stamp()
        with self._lock:
            return self._embedded(path, stamp, query.span, bool(subindex.window))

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
        like: Examples = (),
        unlike: Examples = (),
        within: str | None = None,
        moments: bool | None = None,
        motion: float | None = None,
    ) -> list[Hit]:
        """Return the videos or moments that show what the words say, best first.

        A score of 0.5 or more is a match, whatever the query, and a `k` of None finds every match. `like`
        and `unlike` are examples of what is wanted and what is not. The rest is as in `retrieve_many`.
        """
        self._check_options(k, within, motion)
        wanted, unwanted = Query.listed(like), Query.listed(unlike)
        if moments is None:
            moments = within is not None or any(query.ranged for query in (*wanted, *unwanted))
        by_windows = moments or self.window
        words, fused = (self.text_moments, self.moments) if by_windows else (self.text_videos, self.videos)
        with self._text_lock:  # so that the first queries of a server load it only once
            matcher = self.matcher
        wordings = matcher.wordings(text)
        logits = matcher.logits(wordings, words.store.scores(wordings))
        examples = [[self._vectors(query, fused) for query in queries] for queries in (wanted, unwanted)]
        return WordSearch(words, fused, logits, examples[0], examples[1], motion).best(k, moments, within)

    def _subindex_for(self, queries: list[Query], moments: bool | None, motion: float | None) -> SubIndex:
        """Choose what a query and its examples are matched with."""
        if not (any(map(self._suggests_moments, queries)) if moments is None else moments):
            return self.videos
        recurs = all(self._is_id(query) and self._recurs(os.fspath(query.source), query) for query in queries)
        return (self.occurrences if recurs and motion is None else None) or self.moments

    def retrieve_many(
        self,
        queries: Sequence[PathLike | Query],
        k: int | None = 10,
        *,
        like: Examples = (),
        unlike: Examples = (),
        within: str | None = None,
        moments: bool | None = None,
        motion: float | None = None,
    ) -> list[list[Hit]]:
        """Return each query's nearest videos or moments, best first. An indexed query never finds itself.

        Time ranges and images find moments unless `moments` is False. `motion` is motion's share of the
        score, from 0 (appearance alone) to 1, and None keeps the fused feature's share. A still image is
        matched by appearance. A `k` of None finds every moment that is like the query, and `within` is the
        one video to look in. `like` and `unlike` are further examples of what is wanted and what is not.
        """
        self._check_options(k, within, motion)
        if k is None or within is not None:
            if moments is False:
                raise SettingError("all and within find moments; leave --whole out")
            moments = True
        wanted, unwanted = Query.listed(like), Query.listed(unlike)
        results: list[list[Hit]] = [[] for _ in queries]
        whole: dict[float | None, list[tuple[int, QueryVectors]]] = {}
        for number, query in enumerate(map(Query.of, queries)):
            subindex = self._subindex_for([query, *wanted, *unwanted], moments, motion)
            embedded = self._vectors(query, subindex)
            share = motion if embedded.seconds else 0.0
            if wanted or unwanted:
                examples = [[self._vectors(each, subindex) for each in side] for side in (wanted, unwanted)]
                results[number] = refined_hits(
                    subindex, [embedded, *examples[0]], examples[1], k, share, within
                )
            elif subindex.window:
                results[number] = find_moments(subindex, embedded, k, share, within)
            else:
                whole.setdefault(share, []).append((number, embedded))
        for share, waiting in whole.items():
            found = find_videos_like(self.videos, [embedded for _, embedded in waiting], k or 0, share)
            for (number, _), hits in zip(waiting, found, strict=True):
                results[number] = hits
        return results

    def retrieve(
        self,
        query: PathLike,
        k: int | None = 10,
        *,
        start: float | None = None,
        end: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """Answer one query, as `retrieve_many` does."""
        return self.retrieve_many([Query(query, start, end)], k, **options)[0]


def retrieve(
    query: PathLike,
    index: PathLike | VideoIndex,
    k: int | None = 10,
    *,
    start: float | None = None,
    end: float | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
    **options: Unpack[SearchOptions],
) -> list[Hit]:
    """Answer one query. For several, open a `VideoIndex` once, which keeps the encoder loaded."""
    opened = VideoIndex.open(index, device=device, progress=progress)
    return opened.retrieve(query, k, start=start, end=end, **options)


def retrieve_text(
    text: str,
    index: PathLike | VideoIndex,
    k: int | None = 10,
    *,
    device: str = "auto",
    progress: Progress = SILENT,
    **options: Unpack[SearchOptions],
) -> list[Hit]:
    """Answer one query by words. For several, open a `VideoIndex` once, which keeps the text tower loaded."""
    return VideoIndex.open(index, device=device, progress=progress).retrieve_text(text, k, **options)
