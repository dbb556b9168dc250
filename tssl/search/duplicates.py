"""`tssl duplicates` finds copies, excerpts and shared parts.

An index proposes pairs, and their flow lines them up in time. Two takes of one action pass that too, so a
few frames of both files then decide.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from threadpoolctl import threadpool_limits

from tssl._core.artefact import PathLike
from tssl._core.errors import VideoError, check_range
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import match_rows
from tssl.search.alignment import Alignment, Recording, align
from tssl.search.candidates import Candidate, candidates
from tssl.video import likeness
from tssl.video.isolation import isolated_call
from tssl.video.sources import Source

THRESHOLD = 0.5
_ENOUGH = 1.15  # evidence, for a pair whose files cannot be looked at
_BEYOND_DOUBT = 1.5  # evidence that counts even against the frames, which may show little but noise
_LOOKED_SECONDS, _LEAST_PART = 1.5, 0.3

Kind = Literal["copy", "excerpt", "part"]
_KINDS: tuple[Kind, ...] = get_args(Kind)  # by how many of the two videos have something that the other lacks


@dataclass(frozen=True)
class Duplicate:
    video: str  # the shorter of the two
    other: str
    score: float  # from 0 to 1
    offset: float  # the second of `other` at which `video` starts
    leak: str = ""  # such as "test/train", where a table has the two in different splits
    kind: Kind = "copy"
    start: float = 0.0  # the seconds of `video` that `other` has too
    end: float = 0.0
    group: int | None = None  # all copies of one video have the same


class _Verifier:
    def __init__(self, cache: FeatureCache, threshold: float) -> None:
        self.cache, self.threshold, self.durations = cache, threshold, cache.durations_by_video()
        self.recording = lru_cache(256)(lambda video: Recording(cache, video, self.durations[video]))
        self.gone: set[str] = set()  # videos whose files were wanted, and are missing or changed

    def alignments(self, proposed: Iterable[Candidate]) -> Iterator[Alignment]:
        """Yield the alignments that are worth a look, but only one for a pair and an offset."""
        tried, offsets = set[tuple](), set[tuple]()
        for video, other, here, there in proposed:
            if {(video, other, here, there), (other, video, there, here)} & tried:
                continue
            tried.add((video, other, here, there))
            for found in align(self.recording(video), self.recording(other), here, there):
                quarters = round(4 * found.offset)
                if (key := min((video, other, quarters), (other, video, -quarters))) not in offsets:
                    offsets.add(key)
                    yield found

    def _is_there(self, video: str) -> bool:
        source, record = Source(video, self.cache.source(video)), self.cache.catalogue.videos[video].source
        with suppress(OSError):
            if source.stamp() == record.stamp or source.digest() == record.digest:
                return True
        self.gone.add(video)
        return False

    def _score(self, found: Alignment, start: float, end: float) -> float:
        """Score the liveliest frames or, without the files, the cache's evidence. Enough gives 0.5."""
        videos, by_cache = (
            (found.ours.video, found.theirs.video),
            min(1, THRESHOLD * found.evidence / _ENOUGH),
        )
        if not self.cache.spec.imported and all(map(self._is_there, videos)):
            start, end = max(found.span[0] - found.tick, start), min(found.span[1], end)
            starts = np.arange(start, max(start, end - _LOOKED_SECONDS) + 1e-6, 0.25)
            start = float(starts[found.ours.liveliness(starts, _LOOKED_SECONDS).argmax()])
            where = (start, min(end, start + _LOOKED_SECONDS)), found.offset, 2 * found.tick
            with suppress(VideoError):
                path, other = map(self.cache.source, videos)
                alike = isolated_call(likeness.likeness, path, other, *where)
                score = 1 - (1 - THRESHOLD) * (1 - alike) / (1 - likeness.SAME)
                return max(score, by_cache) if found.evidence >= _BEYOND_DOUBT else score
        return by_cache

    def verified(self, found: Alignment) -> Duplicate | None:
        (start, end), offset, short, long = found.shared(), found.offset, found.ours, found.theirs
        if end - start < min(_LEAST_PART, short.duration / 2):
            return None
        if (score := self._score(found, start, end)) < self.threshold:
            return None
        if (long.duration, long.video) < (short.duration, short.video):
            short, long, start, end, offset = long, short, start + offset, end + offset, -offset
        slack = min(2, 0.05 * short.duration) + 2 * found.tick
        kind = _KINDS[sum(each.duration - (end - start) > slack for each in (short, long))]
        score, offset, start, end = (round(float(value), 3) + 0.0 for value in (score, offset, start, end))
        return Duplicate(short.video, long.video, score, offset, "", kind, start, end)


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
    verifier, by_digest = _Verifier(cache, threshold), dict[str, str]()
    first = {video: by_digest.setdefault(cache.digest(video), video) for video in cache.video_ids}
    twins = (video for video in first if first[video] != video)
    found = [Duplicate(first[v], v, 1.0, 0.0, end=round(verifier.durations[v], 3)) for v in twins]
    alignments = verifier.alignments(candidates(cache, first, verifier.recording, progress))
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(workers := worker_count(DECODER_BYTES)) as pool:
        found += filter(None, pool.map(verifier.verified, alignments, buffersize=4 * workers))
    if verifier.gone:
        progress.note(
            f"The files of some videos, such as {min(verifier.gone)}, are gone or changed, so fewer of their "
            "copies are found; if they have moved, run `tssl extract` on their new folder."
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
