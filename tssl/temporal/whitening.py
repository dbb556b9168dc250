"""Whitening is a linear map that turns down the directions in which frame-wise crops shake a token."""

from collections.abc import Sequence

import numpy as np

from tssl.cache.reader import FeatureCache

_PAIRS = 16_384


def jitter_whitening(cache: FeatureCache, video_ids: Sequence[str]) -> np.ndarray:
    """Return the [dim, dim] matrix that whitens the differences between neighbouring frames.

    In an augmented view, those frames differ by little but their crops. The covariance of the differences
    is shrunk halfway to the identity, so that a few videos are enough.
    """
    rng, videos = np.random.default_rng(0), cache.positions(video_ids)
    videos = videos[cache.frame_counts[videos] > 1]
    covariance = np.zeros((cache.dim, cache.dim))
    if len(videos):
        videos = rng.choice(videos, (_PAIRS, 1))
        frames = rng.integers(cache.frame_counts[videos] - 1) + np.arange(2)
        pairs = cache.gather(videos, frames, cache.augmented_views(rng, _PAIRS)[:, None]).astype(np.float32)
        steps = pairs[:, 1] - pairs[:, 0]
        steps /= np.linalg.norm(steps, axis=1, keepdims=True) + 1e-6
        covariance += steps.T @ steps
    energy, axes = np.linalg.eigh(covariance)
    gains = (energy + energy.mean() + 1e-6) ** -0.5
    return ((axes * gains / np.sqrt(np.mean(gains**2))) @ axes.T).astype(np.float32)
