"""The contrastive term draws together two views of a stretch of video, or its motion and its look."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.cache.reader import FeatureCache
from tssl.temporal.samplers import CLIP_FRAMES, spread_clips
from tssl.temporal.settings import TemporalSettings


class PairSampler:
    """Sample pairs of clips. If there are too few videos for a batch, a long one gives several pairs."""

    def __init__(self, settings: TemporalSettings, videos: np.ndarray, lengths: np.ndarray) -> None:
        self.videos, self.lengths = videos[lengths >= 2], lengths[lengths >= 2]
        self.longest = settings.window or CLIP_FRAMES
        self.shortest = min(self.longest, settings.span or self.longest)
        most = -(-settings.batch // max(1, len(self.videos)))
        self.stretches = np.clip(self.lengths // (2 * self.longest), 1, most)
        self.ends, self.size = np.cumsum(self.stretches), min(settings.batch, int(self.stretches.sum()))

    def sample(self, rng: np.random.Generator, cache: FeatureCache) -> tuple[np.ndarray, ...]:
        """Return [pair] videos, [2, pair, 8] frames and [2, pair] views. No two pairs overlap."""
        picks = rng.choice(self.ends[-1], self.size, replace=False)
        rows = np.searchsorted(self.ends, picks, side="right")
        room = self.lengths[rows] // self.stretches[rows]
        spans = np.rint(self.shortest * (self.longest / self.shortest) ** rng.random(self.size)).astype(int)
        spans = np.minimum(room, spans)
        starts = (self.ends[rows] - 1 - picks) * room + rng.integers(room - spans + 1)
        views = rng.integers(cache.views, size=self.size)
        others = (views + cache.augmented_views(rng, self.size)) % cache.views
        frames = starts[:, None] + spread_clips(spans, rng.random((2, self.size, CLIP_FRAMES)))
        return self.videos[rows], frames, np.stack([views, others])


def similarity(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return the logarithm of Eq. 3's d for each pair of rows, which are already projected."""
    with torch.autocast(first.device.type, enabled=False):  # bf16 would round it to a few hundredths
        return F.normalize(first.float(), dim=-1) @ F.normalize(second.float(), dim=-1).mT / temperature


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE in both directions. Row i of each view is a pair, and the other rows are negatives."""
    logits = similarity(first, second, temperature)
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
