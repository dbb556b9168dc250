import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, top_k_accuracy_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from tssl.datasets.table import Row
from tssl.evaluation.gait import gait_scores
from tssl.labelling import probe
from tssl.metrics import classification as metrics
from tssl.search.store import VectorStore
from tssl.video.perturb import perturbed

CPU = torch.device("cpu")


def blobs(count, dim, classes=6):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=count)
    features = rng.normal(size=(classes, dim))[labels] * 2 / dim**0.5 + rng.normal(size=(count, dim)) + 1
    return normalize(features).astype("f4"), labels, np.eye(classes, dtype=bool)[labels]


@given(st.integers(0, 10**6), st.integers(2, 40), st.sampled_from([2, 5, 1000]))
def test_average_precision_is_scikit_learn_s_with_ties_and_weights(seed, count, levels):
    rng = np.random.default_rng(seed)
    scores, truth = rng.integers(levels, size=(count, 3)).astype(float), rng.random((count, 3)) < 0.4
    truth[0], truth[:, 2], weights = True, False, rng.integers(1, 4, count).astype(float)
    expected = average_precision_score(truth[:, :2], scores[:, :2], average=None, sample_weight=weights)
    np.testing.assert_allclose(metrics.AveragePrecision(scores, truth)(weights), [*100 * expected, np.nan])
    plain = average_precision_score(truth[:, :2], scores[:, :2])
    assert metrics.mean_average_precision(scores, truth) == pytest.approx(100 * plain)


def test_top_5_and_weighted_knn_are_scikit_learn_s():
    features, labels, truth = blobs(400, 12, 9)
    hits = metrics.top_hits(features[:, :9], truth, 5)
    assert hits.mean() == pytest.approx(top_k_accuracy_score(labels, features[:, :9], k=5))
    reference = KNeighborsClassifier(
        20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07)
    )
    votes = metrics.knn_votes(*VectorStore.over(features[:300]).search(features[300:], 20), truth[:300])
    expected = reference.fit(features[:300], labels[:300]).predict_proba(features[300:])
    np.testing.assert_allclose(votes / votes.sum(1, keepdims=True), expected, atol=1e-5)


@pytest.mark.parametrize("C", [1, 100])
@pytest.mark.parametrize("dim", [20, 300])
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_probe_is_scikit_learn_s(dim, C, multi_label):
    features, labels, truth = blobs(300, dim)
    reference = LogisticRegression(alpha=1 / C, max_iter=5000, tol=1e-8)
    if multi_label:
        labels = truth = truth | np.roll(truth, 1, axis=0)
        reference = OneVsRestClassifier(reference)
    expected = reference.fit(features[:150].astype(float), labels[:150]).predict_proba(features[150:])
    fitted = probe.LinearProbe(features[:150], truth[:150], multi_label, CPU).fit(C)
    found = fitted.log_probabilities(features[150:])
    probabilities = 1 / (1 + np.exp(-found)) if multi_label else np.exp(found)
    np.testing.assert_allclose(probabilities, expected, atol=0.01)


def test_the_probe_for_large_inputs_agrees_with_the_exact_one(monkeypatch):
    features, _, truth = blobs(4000, 40)
    exact = probe.LinearProbe(features, truth, False, CPU).fit(10).log_probabilities(features)
    monkeypatch.setattr(probe, "_LARGE", 0)
    monkeypatch.setattr(probe, "_BASIS_ROWS", 500)
    quick = probe.LinearProbe(features, truth, False, CPU).fit(10).log_probabilities(features)
    assert (exact.argmax(1) == quick.argmax(1)).mean() > 0.98


def test_a_class_that_train_lacks_is_never_a_hit():
    features, _, truth = blobs(60, 8, 3)
    train = ~truth[:, 0]
    _, fitted = probe.best_probe(
        [features[train]], truth[train], list(map(str, range(train.sum()))), False, CPU
    )
    scores = fitted.log_probabilities(features)
    assert metrics.top_hits(scores, truth, 5).tolist() == train.tolist()


@pytest.mark.parametrize("cells", [400, 10**6])
def test_an_interval_counts_groups_and_not_rows(cells):
    hits = np.arange(400) // 4 % 2 * 100.0
    for groups, reach in ((np.arange(400), 4.9), (np.arange(400) // 4, 9.8)):  # 1.96 x 50 / sqrt(groups)
        found = metrics.interval(lambda weights: hits @ weights / weights.sum(), groups, cells)
        assert found == pytest.approx([50 - reach, 50 + reach], abs=0.15 * reach)


def test_gait_on_a_case_worked_by_hand():
    # Each person is recognised in their own view. Across views, only a's query at 090 is.
    rows = [Row("", person, gait=f"nm/{view}") for view in ("000", "090") for person in "ab"]
    gallery = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], float)
    queries = np.array([[1, 0, 0, 0.5], [0, 1, 0.5, 0], [0.5, 0, 1, 0], [0.5, 0, 0, 1]])
    scores = gait_scores(gallery, rows, queries, rows)
    assert scores == {"other_views": {"nm": 25, "mean": 25}, "all_views": {"nm": 62.5, "mean": 62.5}}


def test_perturbations_have_their_severities():
    rng, grey = np.random.default_rng(0), np.full((100, 100, 3), 128, np.uint8)
    assert perturbed(grey, "gaussian:2", rng).std() / 255 == pytest.approx(0.12, rel=0.02)
    grey[50, 50] = 255
    shifts = [np.argwhere(perturbed(grey, "translation:2", rng)[..., 0] == 255)[0] - 50 for _ in range(300)]
    assert (np.min(shifts), np.max(shifts)) == (-16, 16)
    noise = rng.integers(100, 150, grey.shape, np.uint8)
    errors = [
        np.abs(perturbed(noise, f"jpeg:{severity}", rng) - noise.astype(int)).mean() for severity in (1, 5)
    ]
    assert 0 < errors[0] < errors[1]


def test_the_interval_of_one_group_is_not_a_point():
    hits = np.arange(100) % 2 * 100.0
    low, high = metrics.interval(lambda weights: hits @ weights / weights.sum(), np.zeros(100), 100)
    assert (low, high) == pytest.approx((40.2, 59.8), abs=1.5)
