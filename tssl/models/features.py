"""From a video's frame tokens to one vector: blocks, and their fusion. PyTorch is needed only for a head."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tssl.artefact import PathLike
from tssl.cache.reader import FeatureCache
from tssl.pretext.samplers import CLIP_FRAMES, spread_clips
from tssl.progress import SILENT, Progress

if TYPE_CHECKING:
    from tssl.models.head import Head

READOUT_CLIPS = 10
MIN_VIDEOS_TO_STANDARDISE = 8  # fewer say too little of a mean and a spread
_VIDEOS_AT_ONCE = 64

Blocks = dict[str, np.ndarray]  # each [video, its own width]


def load_head(head: "PathLike | Head | None", device: str) -> "Head | None":
    if head is None:
        return None
    from tssl.hardware import pick_device
    from tssl.models.head import Head

    return Head.load(head, device=pick_device(device))


def drift(tokens: np.ndarray) -> np.ndarray:
    """The second half's mean token minus the first's."""
    half = len(tokens) // 2
    return tokens[half:].mean(0) - tokens[:half].mean(0) if half else np.zeros_like(tokens[0])


def readout_frames(length: int, window: int) -> np.ndarray:
    """[10, 8]: clips at even steps through a video, and at even phases where it is only one window long."""
    span, through = min(length, window), (np.arange(READOUT_CLIPS)[:, None] + 0.5) / READOUT_CLIPS
    starts = (through * (length - span + 1)).astype(np.int64)
    return starts + spread_clips(np.full(READOUT_CLIPS, span), through)


def token_blocks(videos: Iterable[np.ndarray], head: "Head | None") -> Blocks:
    """The static, drift and (with a head) temporal block of videos given as [frame, dim] tokens."""
    static: list[np.ndarray] = []
    drifts, clips = [], []
    for stored in videos:
        tokens = stored.astype(np.float32)
        if head is not None:
            frames = readout_frames(len(tokens), head.settings.window or CLIP_FRAMES)
            if head.settings.shuffle_frames:
                rng = np.random.default_rng([head.settings.seed, len(tokens), len(static)])
                clips.append(tokens[rng.permuted(frames, axis=1)])
                tokens = rng.permutation(tokens)
            else:
                clips.append(tokens[frames])
        static.append(tokens.mean(0))
        drifts.append(drift(tokens))
    blocks = {"static": np.stack(static), "drift": np.stack(drifts)}
    if head is not None:
        blocks["temporal"] = (
            head.embed_clips(np.concatenate(clips)).reshape(len(clips), READOUT_CLIPS, -1).mean(1)
        )
    return blocks


def _in_groups(video_ids: list[str], progress: Progress) -> Iterator[list[str]]:
    progress.start("Reading out", "videos", len(video_ids))
    try:
        for start in range(0, len(video_ids), _VIDEOS_AT_ONCE):
            yield video_ids[start : start + _VIDEOS_AT_ONCE]
            progress.update(min(start + _VIDEOS_AT_ONCE, len(video_ids)), len(video_ids))
    finally:
        progress.finish()


def cache_blocks(
    cache: FeatureCache, video_ids: list[str], head: "Head | None", progress: Progress = SILENT
) -> Blocks:
    """The blocks of cached videos, from view 0."""
    if head is not None:
        head.check_fits(cache)
    parts = [
        token_blocks((cache.tokens(video)[:, 0] for video in group), head)
        for group in _in_groups(video_ids, progress)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def feature_weights(head: "Head | None") -> dict[str, dict[str, float]]:
    """For each feature, the share of its cosine that each block gives, up to scale."""
    weights = {"static": {"static": 1.0}, "drift": {"static": 1.0, "drift": 1.0}}
    if head is None:
        return weights | {"fused": weights["drift"]}
    fused = {"static": 1.0, "drift": head.settings.drift_weight, "temporal": head.settings.temporal_weight}
    return weights | {"temporal": {"temporal": 1.0}, "fused": {k: w for k, w in fused.items() if w}}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Fusion:
    """Standardises each block, scales it to its weight, and joins them into a vector of unit length."""

    weights: Mapping[str, float]
    statistics: Blocks  # each [2, width]: mean and spread

    @classmethod
    def fit(cls, blocks: Blocks, weights: Mapping[str, float]) -> "Fusion":
        statistics = {}
        for name in weights:
            block = blocks[name]
            mean, spread = block.mean(0), block.std(0)
            # With nothing to go by (few videos, or all alike) the block is left as it is.
            if len(block) < MIN_VIDEOS_TO_STANDARDISE or spread.max() <= 1e-5 * np.abs(mean).max():
                mean, spread = np.zeros_like(mean), np.ones_like(spread)
            statistics[name] = np.stack([mean, np.maximum(spread, 1e-3 * spread.max())])
        return cls(weights, statistics)

    def __call__(self, blocks: Blocks) -> np.ndarray:
        joined = [
            weight**0.5 * _unit((blocks[name] - self.statistics[name][0]) / self.statistics[name][1])
            for name, weight in self.weights.items()
        ]
        return _unit(np.hstack(joined)).astype(np.float32)
