"""Words are matched with a subindex of the text stream, and the fused feature then reorders the matches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tssl._core.artefact import fingerprint
from tssl.cache.streams import TEXT
from tssl.features.fusion import Fusion, Mix
from tssl.features.spans import Components
from tssl.features.windows import HOPS
from tssl.features.words import CANDIDATES, refined, smoothed, window_vectors
from tssl.search.builder import SubIndexBuilder
from tssl.search.examples import example_vectors, penalties, without_examples
from tssl.search.moments import QueryVectors, merged
from tssl.search.store import VectorStore
from tssl.search.subindex import Hit, SubIndex

MATCH = 0.5  # a lower score says that a video or a moment does not show what the words say
_NEARLY_AS_GOOD = 1.0  # logits; a moment grows over neighbouring windows that are no further below it
_COSINE = 12.0  # logits, for a cosine of 1 with an example


@dataclass
class TextBuilder(SubIndexBuilder):
    """Texts lie far from all images, where an inverted file has poor recall. So this search is exact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.key = fingerprint([self.cache.spec.for_text.token_space(), self.window_seconds])

    def serves(self, subindex: SubIndex) -> bool:
        return subindex.key == self.key

    def _read(self, videos: list[str]) -> Components:
        counts, reader = self.counts[self.cache.positions(videos)], self.cache.reader(TEXT)
        pairs = zip(map(reader.track, videos), counts, strict=True)
        return {
            "static": np.concatenate([window_vectors(track, self.window_seconds, n) for track, n in pairs])
        }

    def _empty(self, sample: Components, mixes: dict[str, Mix]) -> SubIndex:
        vectors, weights = sample["static"], {"static": 1.0}
        unscaled = Fusion(weights, {"static": np.indices((2, vectors.shape[1]), np.float32)[0]})
        store, window = VectorStore.over(vectors[:0]), self.window_seconds
        return SubIndex(unscaled, store, key=self.key, window=window, weights=weights, motion=0, fitted=0)


@dataclass(frozen=True)
class WordSearch:
    """This is one query of a text subindex, and of the fused subindex that has the same windows."""

    words: SubIndex
    fused: SubIndex
    logits: np.ndarray  # of every row of `words`
    like: Sequence[QueryVectors]
    unlike: Sequence[QueryVectors]
    motion: float | None

    def _examples(self, queries: Sequence[QueryVectors]) -> np.ndarray:
        return example_vectors(self.fused, queries, self.motion)

    def _near_examples(self, depth: int) -> np.ndarray:
        near = self.fused.store.search(self._examples(self.like), depth, self.fused.probes[1])[1]
        return self.fused.rows_in(self.words, near[near >= 0])

    def _best_rows(self) -> np.ndarray:
        """Return the best window of each video, since a long one may show the words only for a moment."""
        starts = self.words.starts
        best = np.maximum.reduceat(self.logits, starts[:-1]).repeat(np.diff(starts))
        rows = np.flatnonzero(self.logits == best)
        return rows[rows.searchsorted(starts[:-1])]

    def _hits(self, rows: np.ndarray, moments: bool) -> list[Hit]:
        """Return these rows with logits for scores, best first."""
        logits, stored = self.logits[rows], self.fused.store.vectors(self.words.rows_in(self.fused, rows))
        if self.like:
            logits += _COSINE * (stored @ self._examples(self.like).T).mean(1)
        if self.unlike:
            logits -= _COSINE * penalties(stored, self._examples(self.unlike))
        fused = self.fused.fused(stored, self.motion)
        # Among moments, feedback would fill the first places with one scene.
        ranking = smoothed(logits, fused, rows) if moments else refined(logits, fused)
        logits = ranking + (logits.max() - ranking.max())  # so that no score exceeds the best plain match
        order = np.argsort(-logits, kind="stable")
        return without_examples(self.words.hits(rows[order], logits[order]), [*self.like, *self.unlike])

    def best(self, k: int | None, moments: bool, within: str | None) -> list[Hit]:
        """Return the best `k` videos or moments or, if `k` is None, all that match."""
        rows = np.arange(len(self.logits)) if moments else self._best_rows()
        rows = rows if within is None else np.intersect1d(rows, self.words.rows_of(within))
        rows, depth = rows[np.argsort(-self.logits[rows])], max(CANDIDATES, 2 * HOPS * (k or 0))
        while True:
            near = self._near_examples(depth) if self.like and within is None else rows[:0]
            hits = self._hits(np.union1d(rows[:depth], near), moments)
            hits = merged(hits, None, lambda best: best - _NEARLY_AS_GOOD) if moments else _whole(hits)
            if depth >= len(rows) or (len(hits) >= k if k else self.logits[rows[depth]] < 0):
                kept = hits[:k] if k else [hit for hit in hits if hit.score >= 0]
                # This is a sigmoid at half the model's slope, so that good scores still differ when printed.
                return [replace(hit, score=0.5 + 0.5 * math.tanh(hit.score / 4)) for hit in kept]
            depth *= 4


def _whole(hits: list[Hit]) -> list[Hit]:
    videos: dict[str, Hit] = {}
    for hit in hits:
        videos.setdefault(hit.video, Hit(hit.video, hit.score))
    return list(videos.values())
