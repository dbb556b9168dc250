"""These functions say how well spans match words. Search and labels from names both use them."""

import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import TextSpec
from tssl.cache.streams import Track
from tssl.encoders.aligned import DEFAULT_TEXT_MODEL, with_text_tower
from tssl.encoders.files import find_text_model
from tssl.encoders.text import TextEncoder
from tssl.features.spans import text_vectors, unit
from tssl.features.windows import HOPS, window_spans

_BARE_WORDS = 2  # a text of no more words than this may name an action, and is also tried with a subject
_BEST_SPANS = 10  # by which a wording is judged
CANDIDATES = 500  # the best matches, which are compared with each other
_NEIGHBOURS, _PULL = 10, 0.75  # among those, and the weight of a neighbour whose cosine is 1
_FEEDBACK = 6.0  # logits, for looking and moving exactly like the best match
_SHARPNESS = 2.0  # with which the very best matches dominate that feedback


def window_vectors(track: Track, window_seconds: float, count: int) -> np.ndarray:
    """Return the text vectors of a video's windows. Each reads its middle, to keep brief events sharp."""
    spans = window_spans(0, window_seconds, np.arange(count)) + np.array([0.15, -0.15]) * window_seconds
    spans[0, 0], spans[-1, 1] = -np.inf, np.inf
    return text_vectors(track, spans)


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Matcher:
    """This compares texts with the vectors of a text stream. Threads may share it."""

    def __init__(self, stream: TextSpec, progress: Progress) -> None:
        self.encoder = TextEncoder(find_text_model(stream.encoder.name, progress))
        if self.encoder.digest != stream.text_tower:
            raise TsslError(
                f"the weights of {stream.encoder.name} have changed since the text stream was made; "
                "restore them, or extract into a new cache"
            )
        self.wordings = lru_cache(1024)(self._wordings)

    def _wordings(self, text: str) -> np.ndarray:
        """Return the [wording, dim] unit vectors of a text. Alone, "catch" or "wave" is read as a noun."""
        self.encoder.token_ids(text := text.replace("_", " "))  # this refuses an empty text
        bare = len(text.split()) <= _BARE_WORDS and len(text) < 30
        return unit(self.encoder([text, *[f"someone {text}"] * bare]))

    def logits(self, wordings: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        """Turn [wording, span] cosines into each span's logit. The wording that fits better counts more."""
        best = np.sort(cosines)[:, -_BEST_SPANS:].mean(1)
        weights = _softmax(self.encoder.logits(best))
        return self.encoder.logits(weights @ cosines / np.linalg.norm(weights @ wordings))


def smoothed(logits: np.ndarray, fused: np.ndarray, numbers: np.ndarray | None = None) -> np.ndarray:
    """Average each candidate's logit with those of its nearest neighbours by the fused feature.

    If the spans are windows with these `numbers`, those that overlap are no neighbours of each other.
    """
    best, result = np.argsort(-logits, kind="stable")[:CANDIDATES], logits.copy()
    cosines = (candidates := fused[best]) @ candidates.T
    numbers = HOPS * best if numbers is None else numbers[best]
    cosines[np.abs(numbers[:, None] - numbers) < HOPS] = 0
    near = np.argpartition(-cosines, min(_NEIGHBOURS, len(best) - 1))[:, :_NEIGHBOURS]
    pulls = _PULL * np.take_along_axis(cosines, near, 1).clip(0) ** 2
    result[best] = (logits[best] + np.vecdot(pulls, logits[best][near])) / (1 + pulls.sum(1))
    return result


def refined(logits: np.ndarray, fused: np.ndarray) -> np.ndarray:
    """Smooth the videos' logits. If anything matches, raise those that look and move like the best."""
    smooth = smoothed(logits, fused)
    typical = _softmax(_SHARPNESS * smooth) @ fused
    return smooth + _FEEDBACK * np.clip(logits.max(), 0, 1) * (fused @ typical)


def embed_text(
    texts: str | Sequence[str], model: PathLike = DEFAULT_TEXT_MODEL, *, progress: Progress = SILENT
) -> np.ndarray:
    """Return the [text, dim] vectors of a SigLIP or CLIP model, to compare with a cache's text stream."""
    encoder = TextEncoder(find_text_model(with_text_tower(os.fspath(model)), progress))
    return encoder([texts] if isinstance(texts, str) else texts)
