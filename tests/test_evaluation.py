import numpy as np
import pytest
from helpers import SMALL_HEAD, Notes, token_cache, walks
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

import tssl
from tssl import TsslError
from tssl.evaluation.metrics import choose_strength, probe_predictions
from tssl.video.sources import find_videos


def classed(count, dim=24, motion=0.3, seed=0):
    """Videos whose class shows in their appearance, and their labels."""
    rng = np.random.default_rng(seed)
    centres, labels = rng.normal(size=(4, dim)), np.arange(count) % 4
    videos = {
        f"v{i:03}": centres[label] + 1.5 * rng.normal(size=dim) + motion * rng.normal(size=(30, 2, dim))
        for i, label in enumerate(labels)
    }
    return videos, labels


def write_table(path, header, *columns):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]))
    return path


def reference_recall(blocks, labels, train):
    joined = np.hstack([normalize(StandardScaler().fit(block[train]).transform(block)) for block in blocks])
    rows = NearestNeighbors(n_neighbors=10, metric="cosine").fit(joined[train]).kneighbors(joined[~train])[1]
    hits = labels[train][rows] == labels[~train, None]
    return np.column_stack([hits[:, :k].any(1) for k in (1, 5, 10)])


@pytest.mark.parametrize("by", ["split", "group"])
def test_retrieval_equals_scikit_learn_s(tmp_path, by):
    videos, labels = classed(90)
    cache, third = token_cache(tmp_path / "cache", videos), np.arange(90) // 30
    column = np.where(third == 0, "test", "train") if by == "split" else third
    scores = tssl.evaluate(
        cache, write_table(tmp_path / "t.csv", f"video,label,{by}", videos, labels, column)
    )
    tokens = np.stack([cache.tokens(video)[:, 0] for video in videos]).astype(float)
    static, drift = tokens.mean(1), tokens[:, 15:].mean(1) - tokens[:, :15].mean(1)
    for name, blocks in {"static": [static], "drift": [static, drift], "fused": [static, drift]}.items():
        hits = np.concatenate(
            [reference_recall(blocks, labels, third != f) for f in range(1 if by == "split" else 3)]
        )
        assert [scores["features"][name][k] for k in ("r1", "r5", "r10")] == pytest.approx(100 * hits.mean(0))


@pytest.mark.parametrize("dim", [20, 300])
def test_the_probe_equals_scikit_learn_s(dim):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=300)
    features = normalize(
        rng.normal(size=(4, dim))[labels] * 2 / dim**0.5 + rng.normal(size=(300, dim))
    ).astype("f4")
    train, groups = slice(100), list(map(str, range(100)))
    reference = LogisticRegression(C=choose_strength(features[train], labels[train], groups), max_iter=500)
    expected = reference.fit(features[train], labels[train]).predict(features[100:])
    assert (
        probe_predictions(features[train], labels[train], groups, features[100:]) == expected
    ).mean() > 0.99
    assert (expected == labels[100:]).mean() > 0.4


@pytest.mark.parametrize("count", [36, 200])
def test_fusion_does_no_harm_where_scenes_are_still(tmp_path, count):
    videos, labels = classed(count, motion=0.05)
    cache = token_cache(tmp_path / "cache", videos)
    table = write_table(
        tmp_path / "t.csv",
        "video,label,split",
        videos,
        labels,
        np.where(np.arange(count) % 3, "train", "test"),
    )
    head = tssl.pretrain_temporal(cache, tmp_path / "head", dataset=table, steps=30, **SMALL_HEAD)
    features = tssl.evaluate(cache, table, head)["features"]
    assert features["temporal"]["r1"] < 50 < features["static"]["r1"]
    for metric in ("r1", "linear_top1"):
        assert features["fused"][metric] >= features["static"][metric] - 2


def test_seen_queries_are_reported_and_left_out_of_pretext_scores(tmp_path):
    cache, notes = token_cache(tmp_path / "cache", videos := walks(20)), Notes()
    table = write_table(
        tmp_path / "t.csv", "video,label,group", videos, np.arange(20) % 2, np.arange(20) // 10
    )
    head = tssl.pretrain_temporal(cache, tmp_path / "head", steps=2, **SMALL_HEAD)
    scores = tssl.evaluate(cache, table, head, progress=notes)
    assert (scores["queries_seen_by_head"], scores["pretext"]["videos"]) == (18, 2)
    assert "trained on 18 of the 20" in notes.text


@pytest.mark.parametrize(
    ("header", "labels", "column", "message"),
    [
        ("split", "ab", ["train", "train"], "no test row"),
        ("split", ["a", ""], ["train", "test"], "no label"),
        ("split", ["a", "a|b"], ["train", "test"], "several labels"),
        ("split", ["Run", "run"], ["train", "test"], "spell them alike"),
        ("group", "ab", "gg", "one group"),
    ],
)
def test_tables_that_cannot_be_scored(tmp_path, header, labels, column, message):
    cache = token_cache(tmp_path / "cache", videos := walks(2))
    with pytest.raises(TsslError, match=message):
        tssl.evaluate(cache, write_table(tmp_path / "t.csv", f"video,label,{header}", videos, labels, column))


def test_a_head_refuses_tokens_of_another_kind(tmp_path, clips, encoder, finished):
    other = tssl.extract(clips / "videos", tmp_path, encoder=encoder, views=1, frame_step=2).cache
    with pytest.raises(TsslError, match="frame-step 1, not 2"):
        tssl.evaluate(other, clips / "dataset.csv", finished / "head")


def test_a_head_from_jhmdb_works_on_weizmann(tmp_path, data):
    options = {"image_size": 64, "frame_step": 2, "precision": "fp32"}
    jhmdb = tssl.extract(find_videos(data / "jhmdb/videos")[::15], tmp_path / "jhmdb", **options).cache
    head = tssl.pretrain_temporal(jhmdb, tmp_path / "head", steps=100)
    weizmann = tssl.extract(data / "weizmann", tmp_path / "weizmann", like=jhmdb.path, views=1).cache
    scores = tssl.evaluate(weizmann, data / "weizmann.csv", head)
    assert scores["pretext"]["videos"] == 90
    assert scores["pretext"]["ofl_ap"] > 45
    assert scores["features"]["fused"]["r1"] > scores["features"]["static"]["r1"] > 30
