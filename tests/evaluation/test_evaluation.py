import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_HEAD, Notes, command, token_cache, walks
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

import tssl
from tssl import TsslError
from tssl.video.sources import find_videos


def classed(count, dim=24, motion=0.3, seed=0):
    """Return videos whose class shows in their appearance, and their labels."""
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


def reference_recall(components, labels, train):
    joined = np.hstack([normalize(StandardScaler().fit(part[train]).transform(part)) for part in components])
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
    for name, components in {"static": [static], "drift": [static, drift], "fused": [static, drift]}.items():
        hits = np.concatenate(
            [reference_recall(components, labels, third != f) for f in range(1 if by == "split" else 3)]
        )
        assert [scores["features"][name][k] for k in ("r1", "r5", "r10")] == pytest.approx(100 * hits.mean(0))


@pytest.mark.parametrize("count", [36, 200])
def test_fusion_does_no_harm_where_scenes_are_still(tmp_path, count):
    videos, labels = classed(count, motion=0.05)
    cache = token_cache(tmp_path / "cache", videos)
    split = np.where(np.arange(count) % 3, "train", "test")
    table = write_table(tmp_path / "t.csv", "video,label,split", videos, labels, split)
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
    assert "The head trained on 18 query videos" in notes.text


@pytest.mark.parametrize(
    ("header", "labels", "column", "message"),
    [
        ("split", "ab", ["train", "train"], "no test row"),
        ("split", ["a", ""], ["train", "test"], "no label"),
        ("split", ["Run", "run"], ["train", "test"], "spell them alike"),
        ("group", "ab", "gg", "one group"),
    ],
)
def test_tables_that_cannot_be_scored(tmp_path, header, labels, column, message):
    cache = token_cache(tmp_path / "cache", videos := walks(2))
    with pytest.raises(TsslError, match=message):
        tssl.evaluate(cache, write_table(tmp_path / "t.csv", f"video,label,{header}", videos, labels, column))


def test_breakdowns_add_up_to_the_scores(tmp_path, capsys):
    videos, labels = classed(90)
    cache, split = token_cache(tmp_path / "cache", videos), np.where(np.arange(90) % 3, "train", "test")
    table = write_table(
        tmp_path / "t.csv", "video,label,split", videos, np.array(["NA", "007", "7", "b"])[labels], split
    )
    scores = tssl.evaluate(cache, table)
    static, confusion = scores["features"]["static"], np.array(scores["confusion"]["static"])
    assert scores["classes"] == ["007", "7", "NA", "b"]
    assert 100 * np.trace(confusion) / 30 == pytest.approx(static["linear_top1"])
    per_class = scores["per_class"]["static"].values()
    assert [row["queries"] for row in per_class] == confusion.sum(1).tolist()
    assert sum(row["r1"] * row["queries"] for row in per_class) / 30 == pytest.approx(static["r1"])
    assert all(low <= static[name] <= high for name, (low, high) in scores["intervals"]["static"].items())
    assert "taken for" in command(capsys, "evaluate", cache.path, "--dataset", table, "--per-class").out


def test_several_labels_get_a_map_for_each_category(tmp_path, capsys):
    videos, labels = classed(120)
    tags = [f"scene:{label}|scene:any|noise:{number // 12 % 2}" for number, label in enumerate(labels)]
    cache, split = token_cache(tmp_path / "cache", videos), np.where(np.arange(120) % 3, "train", "val")
    table = write_table(tmp_path / "t.csv", "video,label,split", videos, tags, split)
    scores = tssl.evaluate(cache, table)
    static, each = scores["features"]["static"], scores["per_class"]["static"]
    assert static["map_scene"] > 90 > 75 > static["map_noise"]
    assert static["map_noise"] == pytest.approx((each["noise:0"]["ap"] + each["noise:1"]["ap"]) / 2)
    assert static["map"] == pytest.approx((static["map_scene"] + static["map_noise"]) / 2)
    assert "mAP scene" in command(capsys, "evaluate", cache.path, "--dataset", table, "--per-class").out


def test_casia_b_from_names_to_rank_1(tmp_path):
    rng, walks_of = np.random.default_rng(0), ["nm-01", "nm-02", "nm-05", "bg-01", "cl-01"]
    looks = {(person, view): rng.normal(size=64) for person in range(74, 85) for view in ("000", "090")}
    videos = {
        f"{p:03}-{walk}-{v}.avi": look + np.zeros((4, 1, 1))
        for (p, v), look in looks.items()
        for walk in walks_of
    }
    (tmp_path / "names.txt").write_text("\n".join(videos))
    table = tssl.make_table("casia-b", tmp_path / "names.txt", tmp_path / "t.csv")
    assert table.splits == {"train": 40, "test": 60}
    static = tssl.evaluate(token_cache(tmp_path / "cache", videos), table)["features"]["static"]
    assert static["gait_cl"] < 40  # a person looks the same only within a view
    assert static["gait_mean_all_views"] == pytest.approx((100 + static["gait_mean"]) / 2)


def test_robustness_perturbs_both_splits_and_reports_the_relative_drop(tmp_path, clips, finished, capsys):
    table = clips / "dataset.csv"
    arguments = finished / "cache", "--dataset", table, "--head", finished / "head", "--out", tmp_path
    scores = json.loads(command(capsys, "robustness", *arguments, "--severity", 5, "--json").out)
    assert list(scores) == ["clean", "translation:5", "gaussian:5", "jpeg:5"]
    clean, noisy = scores["clean"]["fused"], scores["gaussian:5"]["fused"]
    assert clean["r1"] == json.loads((finished / "scores.json").read_text())["features"]["fused"]["r1"]
    assert noisy["drop"] == pytest.approx(100 * (clean["r1"] - noisy["r1"]) / clean["r1"])
    base = tssl.FeatureCache.open(finished / "cache")
    for cache in map(tssl.FeatureCache.open, tmp_path.glob("caches/*")):
        assert not any(np.array_equal(cache.tokens(v)[:, 0], base.tokens(v)[:, 0]) for v in base.video_ids)
    assert command(capsys, "robustness", *arguments, "--severity", 6).code == 2


def test_a_head_refuses_tokens_of_another_kind(tmp_path, clips, encoder, finished):
    other = tssl.extract(clips / "videos", tmp_path, encoder=encoder, views=1, frame_step=2).cache
    with pytest.raises(TsslError, match="frame-step 1, not 2"):
        tssl.evaluate(other, clips / "dataset.csv", finished / "head")


def test_a_head_from_jhmdb_works_on_weizmann(tmp_path, data, encoder):
    """The encoder's weights are random, so the flow must do the work."""
    options = {"encoder": encoder, "precision": "fp32"}
    jhmdb = tssl.extract(find_videos(data / "jhmdb/videos")[::25], tmp_path / "jhmdb", **options).cache
    head = tssl.pretrain_temporal(jhmdb, tmp_path / "head", steps=100, batch=32)
    people = [source for source in find_videos(data / "weizmann") if Path(source.id).name < "i"]
    weizmann = tssl.extract(people, tmp_path / "weizmann", like=jhmdb.path, views=1).cache
    scores = tssl.evaluate(weizmann, data / "weizmann.csv", head)
    assert scores["pretext"]["videos"] == 30
    assert scores["pretext"]["tsp_top1"] > scores["pretext"]["tsp_chance"] + 2
    static, fused = (scores["features"][name] for name in ("static", "fused"))
    assert fused["r1"] + fused["linear_top1"] > static["r1"] + static["linear_top1"] + 60


def test_drawing_the_maps_prints_nothing():
    """OpenBLAS warns from C, and only if the libraries are loaded in this order, hence the new process."""
    script = (
        "import numpy, torch, faiss; from tssl.report.figures import embedding_maps\n"
        "embedding_maps({'a': (x := numpy.random.rand(600, 1664).astype('f')), 'b': x}, [''] * 600)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
