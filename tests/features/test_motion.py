from dataclasses import replace

import numpy as np
import pytest
from helpers import cosines, scene
from sklearn.decomposition import PCA

import tssl
from tssl.cache.streams import Track
from tssl.datasets.protocol import make_protocol
from tssl.datasets.table import Row
from tssl.evaluation.outcome import Outcome
from tssl.features.fitting import principal_axes
from tssl.features.fusion import Mix
from tssl.features.readout import span_components, tracks_for
from tssl.features.spans import WHOLE_VIDEO, span_means
from tssl.video.writer import write_video

VIDEO = "rise/rise_00.mp4"


def exported(cache, head, file):
    stored = np.load(tssl.export(cache, file, head=head))
    return dict(zip(stored["videos"].tolist(), stored["vectors"], strict=True))


def test_one_video_and_one_head_give_one_vector(tmp_path, finished, clips):
    head, file = finished / "head", clips / "videos" / VIDEO
    vector = exported(finished / "cache", head, tmp_path / "all.npz")[VIDEO]
    alone = tssl.extract(file, tmp_path / "alone", encoder=tssl.Head.load(head).manifest["encoder"]).cache
    index = tssl.VideoIndex.open(finished / "index")
    others = [
        exported(alone, head, tmp_path / "one.npz")[file.name],
        tssl.embed(file, head),
        index.vector(VIDEO),
    ]
    assert cosines(others, vector).min() > 0.9999


def test_a_head_of_format_1_says_why_it_cannot_embed(clips, request):
    with pytest.raises(tssl.TsslError, match="no read-out of its own"):
        tssl.embed(clips / "videos" / VIDEO, request.path.parents[1] / "stored/1/head")


@pytest.mark.parametrize("tick", [0, 777, 1492])
def test_every_stretch_of_a_long_video_counts(finished, tick):
    cache, head = tssl.FeatureCache.open(finished / "cache"), tssl.Head.load(finished / "head")
    tracks, flow = tracks_for(cache, VIDEO, head), np.zeros((1500, 2, 28, 28), np.int8)
    flow[300:308] = cache.reader("flow").rows("grow/grow_00.mp4")[:8]

    def components():
        return span_components([(tracks | {"flow": Track(flow, np.arange(1500) / 15)}, WHOLE_VIDEO)], head)

    before = components()
    flow[tick : tick + 8] = cache.reader("flow").rows(VIDEO)[:8]
    after = components()
    assert all(cosines(before[name], after[name]) < 0.99 for name in ("flow", "order", "layout"))


def test_only_the_layout_tells_left_from_right(tmp_path, finished):
    frames = scene(25, velocity=(30, 10))
    write_video(tmp_path / "videos/right.mp4", frames)
    write_video(tmp_path / "videos/left.mp4", [frame[:, ::-1].copy() for frame in frames])
    cache = tssl.extract(tmp_path / "videos", tmp_path / "cache", like=finished / "cache").cache
    head = tssl.Head.load(finished / "head")
    found = span_components(
        [(tracks_for(cache, video, head), WHOLE_VIDEO) for video in cache.video_ids], head
    )
    assert cosines(*found["layout"]) < 0.5 < 0.8 < cosines(*found["flow"])


def test_span_means_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    rows, seconds = rng.normal(size=(2500, 3, 2)), np.sort(rng.uniform(0, 100, 2500))
    spans = np.array([[0, 100], [10, 11], [39, 85]])
    expected = [rows[(start <= seconds) & (seconds < end)].mean(0) for start, end in spans]
    np.testing.assert_allclose(span_means(Track(rows, seconds), spans), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_principal_axes_equal_scikit_learn_s(shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=shape)
    axes, _ = principal_axes(rows - rows.mean(0), 5, rng)
    np.testing.assert_allclose(abs(cosines(axes.T, PCA(5).fit(rows).components_)), 1, atol=1e-4)


def test_the_probe_ignores_motion_where_appearance_decides():
    rng, labels = np.random.default_rng(0), np.arange(120) % 6
    rows = [
        Row(f"{n:03}", str(label), "train" if n < 60 else "test", str(n)) for n, label in enumerate(labels)
    ]
    components = {"static": rng.normal(size=(6, 30))[labels] + 1.5 * rng.normal(size=(120, 30))}
    components["flow"] = rng.normal(size=(120, 30))
    static, fused = (
        Outcome.of(components, Mix(weights), make_protocol(rows, "table")).scores()
        for weights in ({"static": 1.0}, {"static": 1.0, "flow": 20.0})
    )
    assert fused["r1"] < static["r1"] - 20
    assert fused["linear_top1"] >= static["linear_top1"] - 2


@pytest.mark.parametrize(("mean", "expected"), [(0, 0.5), (1, 1), (3, 5), (100, 5)])
def test_motion_counts_more_where_all_videos_show_one_scene(finished, mean, expected):
    head = tssl.Head.load(finished / "head")
    head.fitted["static statistics"] = np.array([[mean] * 48, [1] * 48], np.float32)
    fixed = replace(head, settings=replace(head.settings, adapt_weight=False)).component_shares()
    ratios = {name: weight / fixed[name] for name, weight in head.component_shares().items()}
    assert ratios == pytest.approx({"moving": 1} | dict.fromkeys(("flow", "order", "layout"), expected))


def test_a_probe_tells_left_from_right(tmp_path, encoder):
    rows = ["video,label,split"]
    for number in range(24):
        way, speed = ("left", "right")[number % 2], 20 + number
        frames = scene(15, velocity=(speed * (1 if way == "right" else -1), 0), seed=number)
        write_video(tmp_path / f"videos/{number}.mp4", frames, 15)
        rows.append(f"{number}.mp4,{way},{'train' if number < 16 else 'test'}")
    (table := tmp_path / "table.csv").write_text("\n".join(rows))
    cache = tssl.extract(tmp_path / "videos", tmp_path / "cache", encoder=encoder, views=1).cache
    head = tssl.pretrain_temporal(cache, tmp_path / "head", dataset=table, steps=0)
    assert tssl.evaluate(cache, table, head)["features"]["fused"]["linear_top1"] == 100
