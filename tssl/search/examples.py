"""Further examples refine a search: more like these, and not like those."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tssl.features.spans import unit
from tssl.features.windows import HOPS, window_counts
from tssl.search.moments import ALIKE, QueryVectors, find_moments, find_videos_like
from tssl.search.subindex import Hit, SubIndex

_CANDIDATES = 100  # that are ranked again, beside those that are asked for
_UNWANTED = 4 / 3  # the cosine that a copy of an unwanted example loses


def example_vectors(subindex: SubIndex, queries: Sequence[QueryVectors], motion: float | None) -> np.ndarray:
    """Return vectors whose products with a stored one are their cosines. A still has no motion."""
    scales = np.sqrt([subindex.scales(motion if query.seconds else 0.0) for query in queries])
    return unit(scales * [query.vectors.mean(0) for query in queries]) * scales


def penalties(stored: np.ndarray, unwanted: np.ndarray) -> np.ndarray:
    """A wrong result resembles the right ones a little, so only a close likeness to it counts."""
    return _UNWANTED * (stored @ unwanted.T).max(1).clip(0) ** 4


def without_examples(hits: list[Hit], examples: Sequence[QueryVectors]) -> list[Hit]:
    return [hit for hit in hits if not any(query.own and hit.overlaps(*query.own) for query in examples)]


def _mean_vector(subindex: SubIndex, hit: Hit) -> np.ndarray:
    first = round((hit.start or 0) * HOPS / (subindex.window or 1))
    count = int(window_counts(np.array((hit.end or 0) - (hit.start or 0)), subindex.window))
    return unit(subindex.store.vectors(subindex.rows_of(hit.video)[first : first + count]).mean(0))


def refined_hits(
    subindex: SubIndex,
    like: Sequence[QueryVectors],
    unlike: Sequence[QueryVectors],
    k: int | None,
    motion: float | None,
    within: str | None,
) -> list[Hit]:
    """Search by the mean of the wanted examples, at the first one's length, and lower what is unwanted."""
    query, depth = like[0], k and k + _CANDIDATES + len(like) + len(unlike)
    if len(like) > 1:
        mean = unit(np.mean([unit(each.vectors.mean(0)) for each in like], 0))
        query = replace(query, vectors=np.tile(mean, (len(query.offsets), 1)))
    if subindex.window:
        hits = find_moments(subindex, query, depth, motion, within)
    else:
        (hits,) = find_videos_like(subindex, [query], depth or 0, motion)
    if (hits := without_examples(hits, [*like, *unlike])) and unlike:
        stored = np.stack([_mean_vector(subindex, hit) for hit in hits])
        lost = penalties(stored, example_vectors(subindex, unlike, motion)).tolist()
        hits = [replace(hit, score=max(-1.0, hit.score - less)) for hit, less in zip(hits, lost, strict=True)]
    hits.sort(key=lambda hit: -hit.score)
    return hits[:k] if k else [hit for hit in hits if hit.score >= ALIKE]
