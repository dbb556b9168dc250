import numpy as np
import pytest
from helpers import token_cache, walks
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler, normalize

import tssl
from tssl.features.fusion import Mix, fuse, motion_scale


@given(st.integers(0, 99), st.floats(0.1, 9), st.integers(8, 25))
def test_a_fused_cosine_is_the_weighted_mean_of_the_components_cosines(seed, weight, gallery):
    rng = np.random.default_rng(seed)
    components = {"static": 5 + 3 * rng.normal(size=(30, 7)), "drift": rng.normal(size=(30, 4))}
    vectors = fuse(components, Mix({"static": 1, "drift": weight}), np.arange(gallery))
    static, drift = (normalize(StandardScaler().fit(x[:gallery]).transform(x)) for x in components.values())
    expected = (static @ static.T + weight * drift @ drift.T) / (1 + weight)
    np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-5)


def test_a_channel_that_is_still_in_the_gallery_does_not_rule_a_query():
    rows = np.random.default_rng(0).normal(size=(21, 50))
    rows[:, 0], rows[20, 0] = 0, 0.1
    assert abs(fuse({"static": rows}, Mix({"static": 1}), np.arange(20))[20, 0]) < 0.2


@pytest.mark.parametrize(("within", "expected"), [(0, 0), (1, 0.45), (400, 4)])
def test_motion_s_weight_follows_how_far_tokens_move(within, expected):
    components = {"static": np.array([[2.0], [-2.0]]), "motion": np.full(2, within)}
    assert motion_scale(components) == pytest.approx(expected)


@pytest.mark.parametrize("motion", [None, 0, 0.3, 1])
def test_an_index_scores_by_scikit_learn_s_standardisation(tmp_path, motion):
    cache = token_cache(tmp_path / "cache", walks(30))
    tokens = np.stack([cache.tokens(video)[:, 0] for video in cache.video_ids]).astype(float)
    static, drift = (
        normalize(StandardScaler().fit_transform(x))
        for x in (tokens.mean(1), tokens[:, 20:].mean(1) - tokens[:, :20].mean(1))
    )
    share = 0.5 if motion is None else motion
    expected = dict(
        zip(cache.video_ids, (1 - share) * static @ static[0] + share * drift @ drift[0], strict=True)
    )
    del expected["v000"]
    hits = tssl.build_index(cache, tmp_path / "index").retrieve("v000", 29, motion=motion)
    assert {hit.video: hit.score for hit in hits} == pytest.approx(expected, abs=1e-4)
