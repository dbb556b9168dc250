"""`tssl duplicates` finds copies, excerpts and shared parts.

An index proposes pairs, and their flow lines them up in time. Two takes of one action pass that too, so a
few frames of both files then decide.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import batched
from typing import Literal

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from threadpoolctl import threadpool_limits

from tssl._core.artefact import PathLike
from tssl._core.errors import VideoError, check_range
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import match_rows
from tssl.features.layout import mirrored_layouts
from tssl.features.windows import HOPS, MOMENT_SECONDS, window_counts
from tssl.search.alignment import Alignment, Recording, align
from tssl.search.builder import SubIndexBuilder, too_sparse
from tssl.search.subindex import SubIndex
from tssl.video import likeness
from tssl.video.isolation import isolated_call
from tssl.video.sources import Source

THRESHOLD = 0.5
_STRETCH_SECONDS = 15  # each gives one query
_NEIGHBOURS, _CANDIDATES, _MOTION, _VIDEOS_AT_ONCE = 60, 6, 0.7, 256
_EXACT_WINDOWS = 20_000
_DOUBTFUL, _SURE = 0.45, 1.15  # evidence from which on frames are looked at, and which is enough without them
_LOOKED_SECONDS, _LEAST_PART = 1.5, 0.3
_KINDS = "copy", "excerpt", "part"

type Proposal = tuple[str, str, float, float]  # two videos, and the seconds at which their windows are alike


@dataclass(frozen=True)
class Duplicate:
    video: str  # the shorter of the two
    other: str
    score: float  # from 0 to 1
    offset: float  # the second of `other` at which `video` starts
    leak: str = ""  # such as "test/train", where a table has the two in different splits
    kind: Literal["copy", "excerpt", "part"] = "copy"
    start: float = 0.0  # the seconds of `video` that `other` has too
    end: float = 0.0
    group: int | None = None  # all copies of one video have the same


class _Search:
    def __init__(self, cache: FeatureCache, threshold: float) -> None:
        self.cache, self.threshold, self.durations = cache, threshold, cache.durations_by_video()
        self.recording = lru_cache(512)(lambda video: Recording(cache, video, self.durations[video]))
        firsts: dict[str, str] = {}
        self.first = {video: firsts.setdefault(cache.digest(video), video) for video in cache.video_ids}
        self.unseen: set[str] = set()  # videos whose files were wanted, and are gone or changed

    def _queries(self, video: str, windows: int) -> np.ndarray:
        """Return the numbers of a video's first window, and of the liveliest in each stretch."""
        if windows == 1:
            return np.zeros(1, int)
        lively = self.recording(video).liveliness(np.arange(windows) * MOMENT_SECONDS / HOPS, MOMENT_SECONDS)
        count = 1 + self.durations[video] // _STRETCH_SECONDS
        stretches = np.array_split(np.arange(windows), min(windows, int(count) + 1))
        return np.unique([0, *(each[lively[each].argmax()] for each in stretches)])

    def proposals(self, subindex: SubIndex, progress: Progress) -> Iterator[Proposal]:
        """Yield the videos that are nearest to some windows of each, as they are and in a mirror."""
        starts, videos, hop = subindex.starts, subindex.videos, subindex.window / HOPS
        wanted = [n for n, video in enumerate(videos) if self.first[video] == video]
        for group in tracked(
            list(batched(wanted, _VIDEOS_AT_ONCE, strict=False)), "Comparing", "batches", progress
        ):
            asked = [
                (n, at) for n in group for at in self._queries(videos[n], starts[n + 1] - starts[n]).tolist()
            ]
            sides = [subindex.store.vectors(np.array([starts[n] + at for n, at in asked]))]
            if "layout" in (components := subindex.components(sides[0])):
                sides.append(
                    subindex.fusion.weighted(components | {"layout": mirrored_layouts(components["layout"])})
                )
            depth = _NEIGHBOURS + min(
                2000, max(starts[n + 1] - starts[n] for n in group)
            )  # its own come first
            motion = _MOTION if len(sides) > 1 else 0.0
            scores, rows = map(
                np.hstack, zip(*(subindex.search(side, int(depth), motion) for side in sides), strict=True)
            )
            for (n, at), own_scores, own_rows in zip(asked, scores, rows, strict=True):
                ranked = (ranked := own_rows[np.argsort(-own_scores)])[ranked >= 0]
                others = {videos[n]: 0.0}
                for row, owner in zip(ranked, starts.searchsorted(ranked, "right") - 1, strict=True):
                    others.setdefault(self.first[videos[owner]], hop * (row - starts[owner]))
                    if len(others) > _CANDIDATES:
                        break
                yield from ((videos[n], other, hop * at, there) for other, there in list(others.items())[1:])

    def _is_there(self, video: str) -> bool:
        source, record = Source(video, self.cache.source(video)), self.cache.catalogue.videos[video].source
        with suppress(OSError):
            return source.stamp() == record.stamp or source.digest() == record.digest
        return False

    def _score(self, found: Alignment, shared: tuple[float, float]) -> float:
        """Return the frames' likeness or, without the files, the cache's evidence. Enough of either gives 0.5."""
        videos, tick = (found.ours.video, found.theirs.video), found.tick
        if not (gone := [video for video in videos if self.cache.spec.imported or not self._is_there(video)]):
            start, end = max(found.span[0] - tick, shared[0]), min(found.span[1], shared[1])
            starts = np.arange(start, max(start, end - _LOOKED_SECONDS) + 1e-6, 0.25)
            first = float(starts[found.ours.liveliness(starts, _LOOKED_SECONDS).argmax()])
            span = first, min(end, first + _LOOKED_SECONDS)
            with suppress(VideoError):
                paths = map(self.cache.source, videos)
                return (
                    THRESHOLD
                    * isolated_call(likeness.likeness, *paths, span, found.offset, 1.5 * tick)
                    / likeness.SAME
                )  # type: ignore[call-arg]
        self.unseen.update(gone)
        return THRESHOLD * found.evidence / _SURE

    def verified(self, found: Alignment) -> Duplicate | None:
        start, end = found.shared()
        if (
            end - start < min(_LEAST_PART, found.ours.duration / 2)
            or (score := self._score(found, (start, end))) < self.threshold
        ):
            return None
        videos, offset = [found.ours.video, found.theirs.video], found.offset
        if (found.theirs.duration, videos[1]) < (found.ours.duration, videos[0]):
            videos, start, end, offset = videos[::-1], start + offset, end + offset, -offset
        lengths = [self.durations[video] for video in videos]
        lacking = sum(length - (end - start) > min(2, 0.05 * length) + 2 * found.tick for length in lengths)
        offset, start, end = (round(seconds, 3) + 0.0 for seconds in (offset, start, end))
        return Duplicate(*videos, min(1.0, score), offset, "", _KINDS[lacking], start, end)  # type: ignore[arg-type, call-arg]

    def alignments(self, proposals: Iterator[Proposal]) -> Iterator[Alignment]:
        """Yield the alignments that are worth a look, but none of a pair and an offset that came before."""
        tried, offsets = set(), set()
        for video, other, here, there in proposals:
            if (other, video, there, here) in tried:
                continue
            tried.add((video, other, here, there))
            found = align(self.recording(video), self.recording(other), here, there)
            if found and found.evidence >= _DOUBTFUL:
                key = (
                    *sorted((video, other)),
                    round(4 * math.copysign(1, (video < other) - 0.5) * found.offset),
                )
                if key not in offsets:
                    offsets.add(key)
                    yield found


def _grouped(pairs: list[Duplicate]) -> list[Duplicate]:
    """Number the groups of copies. An excerpt links nothing, since it may lie in two different videos."""
    copies = [(pair.video, pair.other) for pair in pairs if pair.kind == "copy"]
    sets = DisjointSet(video for pair in copies for video in pair)
    for pair in copies:
        sets.merge(*pair)
    numbers = {video: n for n, group in enumerate(sorted(sets.subsets(), key=min), 1) for video in group}
    return [replace(pair, group=numbers[pair.video]) if pair.kind == "copy" else pair for pair in pairs]


def find_duplicates(
    cache: PathLike | FeatureCache,
    dataset: PathLike | None = None,
    *,
    threshold: float = THRESHOLD,
    parts: bool = False,
    progress: Progress = SILENT,
) -> list[Duplicate]:
    """Find pairs in which one video is a copy or an excerpt of the other. Leaks across splits come first.

    With `parts`, pairs that share only a part are listed too. Neither video of those can replace the other.
    """
    check_range("threshold", threshold, 0.3, 1)
    cache = FeatureCache.open(cache)
    splits = {
        row.video: row.split for row in (match_rows(dataset, cache.video_ids, progress) if dataset else [])
    }
    if len(cache) < 2:
        return []
    search, window = _Search(cache, threshold), 0.0 if too_sparse(cache, MOMENT_SECONDS) else MOMENT_SECONDS
    exact = bool(window_counts(cache.durations, window).sum() <= _EXACT_WINDOWS)
    (subindex := SubIndexBuilder(cache, None, window, exact, progress).build()).tune(0.95)
    found = [
        Duplicate(first, video, 1.0, 0.0, end=round(search.durations[video], 3))
        for video, first in search.first.items()
        if first != video
    ]
    alignments = search.alignments(search.proposals(subindex, progress))
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(workers := worker_count(DECODER_BYTES)) as pool:
        found += filter(None, pool.map(search.verified, alignments, buffersize=4 * workers))
    if search.unseen and not cache.spec.imported:
        progress.note(
            f"The files of {len(search.unseen):,} videos, such as {min(search.unseen)}, are gone or changed, so "
            "fewer of their copies are found; if they have moved, run `tssl extract` on their new folder."
        )
    best: dict[tuple[str, str], Duplicate] = {}
    for pair in sorted(found, key=lambda pair: (_KINDS.index(pair.kind), pair.start - pair.end, -pair.score)):
        names = [splits.get(video, "") for video in (pair.video, pair.other)]
        if parts or pair.kind != "part":
            best.setdefault(
                (pair.video, pair.other),
                replace(pair, leak="/".join(names) * (all(names) and names[0] != names[1])),
            )
    return sorted(
        _grouped(list(best.values())),
        key=lambda pair: (not pair.leak, _KINDS.index(pair.kind), -pair.score, pair.video, pair.other),
    )
