"""`tssl duplicates`: re-encoded, rescaled and trimmed copies.

Similar windows only propose a pair, since two cuts of one scene look alike too. A copy also changes alike:
lined up in time, its tokens wobble from frame to frame as the original's do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import check_range
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import match_rows
from tssl.features.readout import plain_view
from tssl.search.build import SubIndexBuilder
from tssl.search.subindex import SubIndex
from tssl.search.windows import HOPS, window_counts

THRESHOLD = 0.18
_WINDOW, _QUERY_WINDOWS, _NEIGHBOURS, _CANDIDATES = 2.0, 3, 60, 8
_VIDEOS_AT_ONCE = 256
_EXACT_WINDOWS = 100_000  # up to here, one large matrix product beats an inverted file
_MIN_LOOK = 0.35  # the cosine of standardised mean tokens, below which a pair is not examined
_STILL, _SAME_STILL = 1e-3, 0.95  # tokens that move less than this share say nothing by their change
_MIN_OVERLAP, _MAX_FRAMES, _WHITENED_FRAMES = 0.75, 256, 40
_CONTAINED = 0.95  # a pair that overlaps less is more often a repeated action, so its score is halved

type Video = tuple[np.ndarray, np.ndarray]  # tokens and seconds


@dataclass(frozen=True)
class Duplicate:
    video: str  # the shorter of the two
    other: str
    score: float  # the cosine of their changes
    offset: float  # the second of `other` at which `video` starts
    leak: str = ""  # such as "test/train", where a table has the two in different splits


def _at(video: Video, times: np.ndarray) -> np.ndarray:
    tokens, seconds = video
    return tokens[np.searchsorted((seconds[1:] + seconds[:-1]) / 2, times)].astype(np.float32)


def _frame_time(video: Video, second: float) -> float:
    return float(video[1][min(int(np.searchsorted(video[1], second)), len(video[1]) - 1)])


def _best_shift(a: np.ndarray, b: np.ndarray) -> int:
    """The row of b that a's first row belongs at, by the correlation of their changes where they overlap."""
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
    spread_a = sums(np.vecdot(a, a), 0) - np.vecdot(sum_a, sum_a) / counts
    spread_b = sums(np.vecdot(b, b), shifts) - np.vecdot(sum_b, sum_b) / counts
    shared = products - np.vecdot(sum_a, sum_b) / counts
    return int(shifts[np.argmax(shared / np.sqrt(np.abs(spread_a * spread_b) + 1e-9))])


def _wobbles(tokens: np.ndarray) -> np.ndarray:
    """What is a recording's own: its quick changes, with every direction of them counting alike.

    A second swing or a slow pan would share the slower changes, and a repeated action the few largest.
    """
    changes, whitened = tokens[4:] - 2 * tokens[2:-2] + tokens[:-4], []
    for block in np.array_split(changes, -(-len(changes) // _WHITENED_FRAMES)):
        energy, axes = np.linalg.eigh(block @ block.T)
        whitened.append(axes / np.sqrt(np.maximum(energy, 1e-4 * energy[-1] + 1e-12)) @ axes.T @ block)
    return np.concatenate(whitened).ravel()


def compare(short: Video, long: Video, here: float, there: float, look: float) -> tuple[float, float]:
    """The score and the offset, given that the windows at `here` and `there` look alike."""
    tick = max(
        float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0.04 for _, seconds in (short, long)
    )
    tick = max(tick, 1 / 60)
    here, first = _frame_time(short, here), _frame_time(long, there - 4 * _WINDOW)
    ours = np.arange(here, max(here, min(short[1][-1], here + 2 * _WINDOW)) + tick / 2, tick)
    theirs = np.arange(first, max(first, min(long[1][-1], there + 6 * _WINDOW)) + tick / 2, tick)
    offset = first + tick * _best_shift(_at(short, ours), _at(long, theirs)) - here
    times = short[1][:: -(-len(short[1]) // _MAX_FRAMES)]
    shared = times[(times + offset > -tick / 2) & (times + offset < long[1][-1] + tick / 2)]
    if len(shared) < max(1, round(_MIN_OVERLAP * len(times))):
        return 0.0, offset
    a, b = _at(short, shared), _at(long, shared + offset)
    if len(shared) < 6 or a.var(0).sum() < _STILL * np.vecdot(a, a).mean():
        return look * (look >= _SAME_STILL), offset
    a, b = _wobbles(a), _wobbles(b)
    score = float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
    return score if len(shared) >= _CONTAINED * len(times) else score / 2, offset


def _searched(subindex: SubIndex) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each video: its place, a few of its rows, and the scores and rows of their neighbours."""
    starts, counts = subindex.starts, np.diff(subindex.starts)
    through = np.arange(1, _QUERY_WINDOWS + 1) / (_QUERY_WINDOWS + 1)
    for first in range(0, len(counts), _VIDEOS_AT_ONCE):
        places = range(first, min(len(counts), first + _VIDEOS_AT_ONCE))
        own = [np.unique(starts[place] + (through * (counts[place] - 1)).astype(int)) for place in places]
        depth = _NEIGHBOURS + min(2000, int(counts[places].max()))  # a video's own windows come first
        found = subindex.search(subindex.store.vectors(np.concatenate(own)), depth, 0.0)
        cuts = np.cumsum(list(map(len, own)))[:-1]
        yield from zip(places, own, np.split(found[0], cuts), np.split(found[1], cuts), strict=True)


def _candidates(
    subindex: SubIndex, place: int, own: np.ndarray, scores: np.ndarray, rows: np.ndarray
) -> dict[int, tuple[float, float, float]]:
    """For the videos that look most like this one: a cosine, and the seconds of the two windows."""
    starts, hop = subindex.starts, _WINDOW / HOPS
    found: dict[int, tuple[float, float, float]] = {}
    for query, rank in zip(*np.unravel_index(np.argsort(-scores, axis=None), scores.shape), strict=True):
        if scores[query, rank] < _MIN_LOOK or len(found) == _CANDIDATES:
            break
        if (other := int(np.searchsorted(starts, rows[query, rank], side="right")) - 1) != place:
            seconds = hop * (own[query] - starts[place]), hop * (rows[query, rank] - starts[other])
            found.setdefault(other, (float(scores[query, rank]), *seconds))
    return found


def find_duplicates(
    cache: PathLike | FeatureCache,
    dataset: PathLike | None = None,
    *,
    threshold: float = THRESHOLD,
    progress: Progress = SILENT,
) -> list[Duplicate]:
    """Pairs of which one video is, or is mostly within, the other. Leaks across splits come first."""
    check_range("threshold", threshold, 0.01, 1)
    cache = FeatureCache.open(cache)
    splits = (
        {row.video: row.split for row in match_rows(dataset, cache.video_ids, progress)} if dataset else {}
    )
    if len(cache) < 2:
        return []
    exact = bool(window_counts(cache.durations, _WINDOW).sum() <= _EXACT_WINDOWS)
    subindex = SubIndexBuilder(cache, None, _WINDOW, exact, progress).build()
    subindex.tune(0.95)
    videos, durations = subindex.videos, subindex.durations
    pairs: dict[tuple[str, str], tuple[float, float]] = {}
    firsts: dict[str, str] = {}
    for video in cache.video_ids:  # identical files, however many there are
        if (first := firsts.setdefault(cache.digest(video), video)) != video:
            pairs[first, video] = 1.0, 0.0
    for _, searched in zip(
        tracked(videos, "Comparing", "videos", progress), _searched(subindex), strict=True
    ):
        place = searched[0]
        for other, (look, *seconds) in _candidates(subindex, *searched).items():
            sides = sorted(
                zip((place, other), seconds, strict=True), key=lambda s: (durations[s[0]], videos[s[0]])
            )
            (short, here), (long, there) = ((videos[one], at) for one, at in sides)
            if (short, long) not in pairs:
                score, offset = compare(plain_view(cache, short), plain_view(cache, long), here, there, look)
                if score >= threshold:
                    pairs[short, long] = score, offset

    def leak(*pair: str) -> str:
        sides = [splits.get(video, "") for video in pair]
        return "/".join(sides) if all(sides) and sides[0] != sides[1] else ""

    found = [
        Duplicate(*pair, score, round(float(at), 3) + 0.0, leak(*pair)) for pair, (score, at) in pairs.items()
    ]
    return sorted(found, key=lambda pair: (not pair.leak, -pair.score, pair.video, pair.other))
