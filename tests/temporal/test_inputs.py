"""The head whitens tokens and measures their distances before its transformer."""

import numpy as np
import scipy.linalg
import torch
from helpers import token_cache
from scipy.spatial.distance import cdist
from torch import nn

from tssl.temporal.model import Distances
from tssl.temporal.whitening import jitter_whitening


def test_whitening_is_the_inverse_root_of_the_shrunk_covariance_of_augmented_steps(tmp_path):
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(10, 30, 2, 6))
    tokens[:, :, 1] = tokens[:, :, 1] * [9, 3, 1, 1, 1, 0.3] @ np.linalg.qr(rng.normal(size=(6, 6)))[0]
    cache = token_cache(tmp_path, {f"v{number}": video for number, video in enumerate(tokens)})
    covariance = np.zeros((6, 6))
    for video in tokens[:8]:
        for step in np.diff(video[:, 1], axis=0):
            covariance += np.outer(step, step) / (step @ step)
    expected = np.linalg.inv(scipy.linalg.sqrtm(covariance + np.eye(6) * np.trace(covariance) / 6))
    expected *= np.sqrt(6) / np.linalg.norm(expected)
    np.testing.assert_allclose(jitter_whitening(cache, cache.video_ids[:8]), expected, atol=0.02)


def test_distance_features_are_scipy_s_squared_distances():
    layer, tokens = Distances(4), torch.randn(3, 8, 5, generator=torch.Generator().manual_seed(0))
    layer.embed = nn.Identity()
    for clip, found in zip(tokens, layer(tokens), strict=True):
        expected = np.log(cdist(clip, clip, "sqeuclidean") / 5 + 0.05)
        np.fill_diagonal(expected, 0)
        np.testing.assert_allclose(found, np.hstack([expected, np.eye(8)]), atol=1e-5)
