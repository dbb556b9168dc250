"""`tssl duplicates` finds re-encoded, rescaled and trimmed copies.

Similar appearance only makes two videos candidates, because different shots of one scene also look alike.
A copy also changes alike: aligned in time, its tokens fluctuate from frame to frame as the original's do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import check_range
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW
from tssl.datasets.table import match_rows
from tssl.features.windows import HOPS, window_counts
from tssl.search.builder import SubIndexBuilder
from tssl.search.subindex import SubIndex

THRESHOLD = 0.18
_WINDOW_SECONDS, _QUERY_WINDOWS, _NEIGHBOURS, _CANDIDATES = 2.0, 3, 60, 8
_VIDEOS_AT_ONCE = 256
_EXACT_WINDOWS = 100_000  # up to here, one large matrix product beats an inverted file
_MIN_SIMILARITY = 0.35  # the cosine of standardised mean tokens, below which a pair is not examined
_STILL, _SAME_STILL = 1e-3, 0.95  # tokens that move less than this share say nothing by their change
_MIN_OVERLAP, _MAX_FRAMES, _WHITENED_FRAMES = 0.75, 256, 40
_CONTAINED = 0.95  # a pair that overlaps less is more often a repeated action, so its score is halved

type Video = tuple[np.ndarray, np.ndarray]  # tokens and seconds


@dataclass(frozen=True)
class Duplicate:
    video: str  # the shorter of the two
    other: str
    score: float  # the cosine of their changes, which is squared if it is of flow
    offset: float  # the second of `other` at which `video` starts
    leak: str = ""  # such as "test/train", where a table has the two in different splits


def _changing(cache: FeatureCache, video_id: str) -> Video:
    """Return the rows whose changes are compared: the tokens of view 0, or the flow if those are sparse."""
    if not cache.spec.settings.timed_by_flow:
        return cache.tokens(video_id)[:, 0], cache.timestamps(video_id)
    flow = cache.reader(FLOW)
    return flow.rows(video_id).reshape(-1, flow.stream.row_bytes), flow.timestamps(video_id)


def _at(video: Video, times: np.ndarray) -> np.ndarray:
    tokens, seconds = video
    return tokens[np.searchsorted((seconds[1:] + seconds[:-1]) / 2, times)].astype(np.float32)


def _frame_time(video: Video, second: float) -> float:
    return float(video[1][min(int(np.searchsorted(video[1], second)), len(video[1]) - 1)])


def _best_shift(a: np.ndarray, b: np.ndarray) -> int:
    """Return the row of `b` at which `a` starts, by the correlation of their changes where they overlap."""
    a, b = a - a.mean(0), b - a.mean(0)
    least = max(1, round(_MIN_OVERLAP * min(len(a), len(b))))
    shifts = np.arange(least - len(a), len(b) - least + 1)
    starts, stops = np.maximum(0, -shifts), np.minimum(len(a), len(b) - shifts)

    def sums(rows: np.ndarray, by: np.ndarray | int) -> np.ndarray:
        totals = np.cumsum(np.concatenate([0 * rows[:1], rows]), axis=0, dtype=np.float64)
        return totals[stops + by] - totals[starts + by]

    diagonals = np.arange(len(b)) - np.arange(len(a))[:, None] + len(a) - 1
    products = np.bincount(diagonals.ravel(), (a @ b.T).ravel())[shifts + len(a) - 1]
    sum_a, sum_b, counts = sums(a, 0), sums(b, shifts), stops - starts
    variance_a = sums(np.vecdot(a, a), 0) - np.vecdot(sum_a, sum_a) / counts
    variance_b = sums(np.vecdot(b, b), shifts) - np.vecdot(sum_b, sum_b) / counts
    shared = products - np.vecdot(sum_a, sum_b) / counts
    return int(shifts[np.argmax(shared / np.sqrt(np.abs(variance_a * variance_b) + 1e-9))])


def _whitened_changes(tokens: np.ndarray) -> np.ndarray:
    """Return the quick changes of the tokens, whitened so that every direction counts alike.

    These are particular to one recording. A second swing or a slow pan would share the slower changes, and
    a repeated action would share the few largest.
    """
    changes, whitened = tokens[4:] - 2 * tokens[2:-2] + tokens[:-4], []
    for chunk in np.array_split(changes, -(-len(changes) // _WHITENED_FRAMES)):
        energy, axes = np.linalg.eigh(chunk @ chunk.T)
        whitened.append(axes / np.sqrt(np.maximum(energy, 1e-4 * energy[-1] + 1e-12)) @ axes.T @ chunk)
    return np.concatenate(whitened).ravel()


def compare(short: Video, long: Video, here: float, there: float, similarity: float) -> tuple[float, float]:
    """Return the score and offset of a pair whose windows at the seconds `here` and `there` look alike."""
    gaps = [float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0.04 for _, seconds in (short, long)]
    tick = max(*gaps, 1 / 60)
    here, first = _frame_time(short, here), _frame_time(long, there - 4 * _WINDOW_SECONDS)
    ours = np.arange(here, max(here, min(short[1][-1], here + 2 * _WINDOW_SECONDS)) + tick / 2, tick)
    theirs = np.arange(first, max(first, min(long[1][-1], there + 6 * _WINDOW_SECONDS)) + tick / 2, tick)
    offset = first + tick * _best_shift(_at(short, ours), _at(long, theirs)) - here
    times = short[1][:: -(-len(short[1]) // _MAX_FRAMES)]
    shared = times[(times + offset > -tick / 2) & (times + offset < long[1][-1] + tick / 2)]
    if len(shared) < max(1, round(_MIN_OVERLAP * len(times))):
        return 0.0, offset
    a, b = _at(short, shared), _at(long, shared + offset)
    if len(shared) < 6 or a.var(0).sum() < _STILL * np.vecdot(a, a).mean():
        return similarity * (similarity >= _SAME_STILL), offset
    a, b = _whitened_changes(a), _whitened_changes(b)
    score = float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
    return score if len(shared) >= _CONTAINED * len(times) else score / 2, offset


def _searched(subindex: SubIndex) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each video's index, a few of its rows, and the scores and rows of their neighbours."""
    starts, counts = subindex.starts, np.diff(subindex.starts)
    through = np.arange(1, _QUERY_WINDOWS + 1) / (_QUERY_WINDOWS + 1)
    for first in range(0, len(counts), _VIDEOS_AT_ONCE):
        indices = range(first, min(len(counts), first + _VIDEOS_AT_ONCE))
        own = [np.unique(starts[index] + (through * (counts[index] - 1)).astype(int)) for index in indices]
        depth = _NEIGHBOURS + min(2000, int(counts[indices].max()))  # a video's own windows come first
        found = subindex.search(subindex.store.vectors(np.concatenate(own)), depth, 0.0)
        cuts = np.cumsum(list(map(len, own)))[:-1]
        yield from zip(indices, own, np.split(found[0], cuts), np.split(found[1], cuts), strict=True)


def _candidates(
    subindex: SubIndex, index: int, own: np.ndarray, scores: np.ndarray, rows: np.ndarray
) -> dict[int, tuple[float, float, float]]:
    """Map the videos that look most like this one to a cosine and the start seconds of the two windows."""
    starts, hop = subindex.starts, _WINDOW_SECONDS / HOPS
    found: dict[int, tuple[float, float, float]] = {}
    for query, rank in zip(*np.unravel_index(np.argsort(-scores, axis=None), scores.shape), strict=True):
        if scores[query, rank] < _MIN_SIMILARITY or len(found) == _CANDIDATES:
            break
        if (other := int(np.searchsorted(starts, rows[query, rank], side="right")) - 1) != index:
            seconds = hop * (own[query] - starts[index]), hop * (rows[query, rank] - starts[other])
            found.setdefault(other, (float(scores[query, rank]), *seconds))
    return found


def find_duplicates(
    cache: PathLike | FeatureCache,
    dataset: PathLike | None = None,
    *,
    threshold: float = THRESHOLD,
    progress: Progress = SILENT,
) -> list[Duplicate]:
    """Find pairs where one video is the other, or lies mostly within it. Leaks across splits come first."""
    check_range("threshold", threshold, 0.01, 1)
    cache = FeatureCache.open(cache)
    rows = match_rows(dataset, cache.video_ids, progress) if dataset else []
    splits = {row.video: row.split for row in rows}
    if len(cache) < 2:
        return []
    exact = bool(window_counts(cache.durations, _WINDOW_SECONDS).sum() <= _EXACT_WINDOWS)
    subindex = SubIndexBuilder(cache, None, _WINDOW_SECONDS, exact, progress).build()
    subindex.tune(0.95)
    videos, durations = subindex.videos, subindex.durations
    pairs: dict[tuple[str, str], tuple[float, float]] = {}
    firsts: dict[str, str] = {}
    for video in cache.video_ids:  # identical files, however many there are
        if (first := firsts.setdefault(cache.digest(video), video)) != video:
            pairs[first, video] = 1.0, 0.0
    compared = tracked(videos, "Comparing", "videos", progress)
    for _, (index, *neighbours) in zip(compared, _searched(subindex), strict=True):
        for other, (similarity, here, there) in _candidates(subindex, index, *neighbours).items():
            short, long = videos[index], videos[other]
            if (durations[other], long) < (durations[index], short):
                short, long, here, there = long, short, there, here
            if (short, long) not in pairs:
                tokens = _changing(cache, short), _changing(cache, long)
                score, offset = compare(*tokens, here, there, similarity)
                if cache.spec.settings.timed_by_flow:  # a repeated action has more alike flow than tokens
                    score *= abs(score)
                if score >= threshold:
                    pairs[short, long] = score, offset

    def leak(*pair: str) -> str:
        names = [splits.get(video, "") for video in pair]
        return "/".join(names) if all(names) and names[0] != names[1] else ""

    found = [
        Duplicate(*pair, score, round(float(at), 3) + 0.0, leak(*pair)) for pair, (score, at) in pairs.items()
    ]
    return sorted(found, key=lambda pair: (not pair.leak, -pair.score, pair.video, pair.other))
