"""These functions turn the windows that match a query into stretches of video that do not overlap."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter, mul

import numpy as np

from tssl.features.windows import HOPS
from tssl.search.store import VectorStore
from tssl.search.subindex import Hit, SubIndex

MAX_QUERY_WINDOWS = 16
ALIKE = 0.3
_NEARLY_AS_GOOD = 0.9  # a still's hit grows over neighbouring windows with this share of its score


@dataclass(frozen=True)
class QueryVectors:
    """These vectors stand for a query. For moments there are several, each `offsets` hops after the first."""

    vectors: np.ndarray
    offsets: np.ndarray
    seconds: float  # 0 for a still image
    own: tuple[str, float, float] | None = None  # the indexed stretch that it is, which is no result


def query_windows(count: int) -> np.ndarray:
    """Choose query windows that lie about end to end. The last is left out, since it may be cut short."""
    last = max(0, count - 2)
    return np.unique(np.linspace(0, last, min(MAX_QUERY_WINDOWS, 1 + round(last / HOPS))).round()).astype(int)


def _placements(
    subindex: SubIndex, query: QueryVectors, depth: int, motion: float | None, within: str | None
) -> list[Hit]:
    """Score the whole query at each position that a matching window implies. Return the best first."""
    if within is None:
        scores, rows = subindex.search(query.vectors, depth, motion)
    else:
        own = subindex.rows_of(within)
        scores, rows = VectorStore.over(subindex.store.vectors(own)).search(
            query.vectors * subindex.scales(motion), depth
        )
        rows = rows + own[0]
    found, starts = rows >= 0, subindex.starts
    videos = np.searchsorted(starts, rows, side="right") - 1
    latest = np.maximum(starts[videos], starts[videos + 1] - 1 - query.offsets[-1])
    implied = np.clip(rows - query.offsets[:, None], starts[videos], latest)
    firsts, indices = np.unique(implied[found], return_index=True)
    videos, scores = videos[found][indices], scores[found][indices]
    if len(query.offsets) > 1:
        kept = np.argsort(-scores)[: 2 * depth]
        firsts, videos, scores = firsts[kept], videos[kept], np.zeros(len(kept))
        for offset, vector in zip(query.offsets, query.vectors * subindex.scales(motion), strict=True):
            scores += subindex.store.vectors(np.minimum(firsts + offset, starts[videos + 1] - 1)) @ vector
        scores /= len(query.offsets)
    order = np.argsort(-scores, kind="stable")
    return subindex.hits(firsts[order], scores[order], query.seconds)


def merged(
    candidates: list[Hit], own: tuple[str, float, float] | None, least: Callable[[float], float] | None
) -> list[Hit]:
    """Keep the best of the hits that overlap, and none that overlaps `own`.

    An image or a text has no length, so its hit grows over the windows that reach `least` of its score.
    """
    # Each video has a sorted list of (start, end, score) spans that do not overlap.
    taken = {own[0]: [(own[1], own[2], math.inf)]} if own else {}
    for hit in candidates:
        start, end, spans = hit.start or 0.0, hit.end or 0.0, taken.setdefault(hit.video, [])
        slack = min(1e-3, end - start - 1e-3)  # spans that touch do not overlap, unless they have no length
        first = bisect(spans, start + slack, key=itemgetter(1))
        stop = bisect(spans, end - slack, key=itemgetter(0))
        if not (met := spans[first:stop]):
            spans.insert(first, (start, end, hit.score))
        elif least and hit.score >= least(best := max(span[2] for span in met)):
            spans[first:stop] = [(min(start, met[0][0]), max(end, met[-1][1]), best)]
    hits = (
        Hit(video, score, *times)
        for video, spans in taken.items()
        for *times, score in spans
        if score < math.inf
    )
    return sorted(hits, key=lambda hit: -hit.score)


def find_moments(
    subindex: SubIndex, query: QueryVectors, k: int | None, motion: float | None, within: str | None
) -> list[Hit]:
    """Return the best `k` moments or, if `k` is None, all that score at least `ALIKE`."""
    depth, least = 2 * HOPS * ((k or 100) + 1), None if query.seconds else partial(mul, _NEARLY_AS_GOOD)
    while True:
        hits = merged(_placements(subindex, query, depth, motion, within), query.own, least)
        alike = [hit for hit in hits if hit.score >= ALIKE]
        if (len(hits) >= k if k else len(hits) > 2 * len(alike)) or depth >= len(subindex.store):
            return hits[:k] if k else alike
        depth *= 4


def find_videos_like(
    subindex: SubIndex, queries: list[QueryVectors], k: int, motion: float | None
) -> list[list[Hit]]:
    """Return each query's best `k` whole videos, from one search for all of them."""
    found, results = subindex.search(np.concatenate([q.vectors for q in queries]), k + 1, motion), []
    for query, scores, rows in zip(queries, *found, strict=True):
        hits = subindex.hits(rows[rows >= 0], scores[rows >= 0])
        results.append([hit for hit in hits if not query.own or hit.video != query.own[0]][:k])
    return results
