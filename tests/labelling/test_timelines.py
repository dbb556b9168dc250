"""The commands, on recordings in which a square moves down, moves right, or rests."""

import csv
import json
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import Notes, command, cosines, scene, token_cache, walks
from sklearn.metrics import normalized_mutual_info_score

import tssl
from tssl import TsslError
from tssl.datasets.intervals import labels_at
from tssl.datasets.table import Row, by_video, read_table, table_bytes
from tssl.features.steps import StepReader
from tssl.report.classify import subtitles
from tssl.video.writer import write_video

MOTIONS = {"<down>": (0, 24), "=right": (24, 0), "rest": (0, 0)}
TIMES = np.arange(0.05, 21, 0.1)


@pytest.fixture(scope="module")
def made(tmp_path_factory, encoder):
    """Four recordings of over 21 s, their table, a whole run and a model. Tests must not change them."""
    folder, rng, rows = tmp_path_factory.mktemp("recordings"), np.random.default_rng(0), []
    for number in range(4):
        frames = []
        for label in np.tile(list(MOTIONS), 3).tolist():
            start = len(frames) / 15
            frames += scene(15, rng.choice([2.4, 2.8, 3.2]), MOTIONS[label], seed=number)
            rows.append(
                Row(
                    f"{number}.mp4",
                    label,
                    "train" if number < 2 else "test",
                    start=start,
                    end=len(frames) / 15,
                )
            )
        write_video(folder / f"videos/{number}.mp4", frames, 15)
    (folder / "table.csv").write_bytes(table_bytes(rows))
    options = {"encoder": encoder, "precision": "fp32", "steps": 10, "views": 1}
    tssl.run(folder / "videos", folder, dataset=folder / "table.csv", **options)
    tssl.fit(folder / "cache", folder / "table.csv", folder / "model", folder / "head")
    return folder


def frames_of(rows, classes=tuple(MOTIONS)):
    return np.concatenate([labels_at(own, classes, TIMES) for own in by_video(rows).values()])


def test_run_scores_timelines_and_draws_them(made):
    scores, page = json.loads((made / "scores.json").read_text()), (made / "report.html").read_text()
    assert scores["protocol"] == "2 test against 2 train videos"
    assert list(scores["features"]["fused"]) == ["accuracy", "edit", "f1_10", "f1_25", "f1_50"]
    assert scores["features"]["fused"]["accuracy"] > 90 > scores["features"]["static"]["accuracy"]
    assert (scores["queries_seen_by_head"], scores["per_class"]["fused"]["rest"]["queries"]) == (0, 6)
    assert np.trace(scores["confusion"]["fused"]) > 40
    assert "true and predicted timelines" in page
    assert "&lt;down&gt;" in page
    assert "<down>" not in page


def test_labels_are_written_corrected_and_fitted_again(made, tmp_path, capsys):
    out = tmp_path / "labels.csv"
    options = (
        "--model",
        made / "model",
        "--out",
        out,
        "--vtt",
        tmp_path / "vtt",
        "--ribbons",
        tmp_path / "r.png",
    )
    assert "least sure" in command(capsys, "classify", made / "cache", *options).out
    assert out.read_text().startswith("video,start,end,label,score\n0.mp4,0.0,")
    assert ",=right" not in out.read_text()
    assert (frames_of(read_table(out)) == frames_of(read_table(made / "table.csv"))).mean() > 0.9
    assert (tmp_path / "r.png").read_bytes()[1:4] == b"PNG"
    with av.open(tmp_path / "vtt/3.vtt") as cues:
        starts = [float(packet.pts * packet.time_base) for packet in cues.demux() if packet.size]
    assert starts == [row.start for row in by_video(read_table(out))["3.mp4"]]

    out.write_text(corrected := out.read_text().replace("rest", "pause"))
    assert command(capsys, "classify", made / "cache", *options).code == 1
    assert out.read_text() == corrected
    model = shutil.copytree(made / "model", tmp_path / "model")
    with pytest.raises(TsslError, match="holds another model"):
        tssl.fit(made / "cache", out, model, folds=0)
    assert tssl.fit(made / "cache", out, model, folds=0, overwrite=True).labels == [
        "<down>",
        "=right",
        "pause",
    ]
    assert len(list(model.glob("files-*"))) == 1


def test_fit_reports_each_group_and_the_classes_that_need_labels(made, capsys):
    options = "--dataset", made / "table.csv", "--head", made / "head", "--out", made / "model"
    scores = json.loads(command(capsys, "fit", made / "cache", *options, "--json").out)
    assert (list(scores["per_group"]), scores["needs_labels"]) == (["0.mp4", "1.mp4"], [])
    assert scores["mean"]["accuracy"] > 85
    assert "2 videos in 2 folds" in command(capsys, "fit", made / "cache", *options).out


def test_one_recording_with_one_marked_class_and_background_is_enough(made, tmp_path):
    rows = [row for row in read_table(made / "table.csv") if (row.video, row.label) == ("0.mp4", "=right")]
    (tmp_path / "t.csv").write_bytes(table_bytes(rows))
    model = tssl.fit(made / "cache", tmp_path / "t.csv", tmp_path / "model", background=True)
    assert list(model.scores["per_group"]) == ["first half", "second half"]
    assert "=right" in model.scores["needs_labels"]
    found = frames_of(model.predict(made / "cache").rows, ["background", "=right"])
    assert (found == (frames_of(read_table(made / "table.csv")) == 1)).mean() > 0.9


def test_a_new_file_is_labelled_as_its_cached_copy_is(made, tmp_path):
    shutil.copy(made / "videos/3.mp4", tmp_path)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    new, cached = (tssl.classify(source, made / "model") for source in (tmp_path, made / "cache"))
    expected = by_video(cached.rows)["3.mp4"]
    assert list(new.skipped) == ["broken.mp4"]
    assert [(r.label, r.span) for r in new.rows] == [(r.label, r.span) for r in expected]
    assert [r.score for r in new.rows] == pytest.approx([r.score for r in expected], abs=0.01)


def test_a_model_refuses_a_cache_of_other_tokens(made, tmp_path):
    with pytest.raises(TsslError, match=r"model does not fit .*other: it is for tokens of .* dim 48, not 24"):
        tssl.classify(token_cache(tmp_path / "other", walks(2)), made / "model")


def test_subtitles_keep_labels_as_text():
    assert subtitles([Row("v", "a --> <b>", start=59.9996, end=3723.5)]) == (
        b"WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na --&gt; &lt;b&gt;\n"
    )


def test_no_command_ignores_the_intervals(made, tmp_path):
    with pytest.raises(TsslError, match="has intervals, and this needs labels of whole videos"):
        tssl.finetune(made / "videos", made / "table.csv", tmp_path / "a")
    with pytest.raises(TsslError, match="has intervals"):
        tssl.robustness(made / "cache", made / "table.csv", tmp_path / "b")
    head = tssl.pretrain_temporal(
        made / "cache", tmp_path / "c", dataset=made / "table.csv", steps=0, progress=(notes := Notes())
    )
    assert "the whole of each train video" in notes.text
    assert head.pretext["train"]["videos"] == 2


def test_ablate_compares_timelines(made, tmp_path):
    variants = {"static": {"feature": "drift"}, "untrained": {"steps": 0}}
    table = tssl.ablate(made / "cache", made / "table.csv", tmp_path, variants=variants, seeds=1, jobs=1)
    assert table.cells()[0][:4] == ["variant", "accuracy", "edit", "F1@50"]
    assert table.scores["untrained"]["accuracy"].mean > 90 > table.scores["static"]["accuracy"].mean


def test_discover_finds_the_phases_and_the_rests(made, tmp_path, capsys):
    assert command(capsys, "discover", made / "cache", "--clusters", 3, "--out", tmp_path).code == 0
    truth, phases = read_table(made / "table.csv"), read_table(tmp_path / "phases.csv")
    assert (
        normalized_mutual_info_score(frames_of(truth), frames_of(phases, [f"phase {n}" for n in (1, 2, 3)]))
        > 0.6
    )
    rests = [row.span for row in truth if row.label == "rest"]
    np.testing.assert_allclose([row.span for row in read_table(tmp_path / "idle.csv")], rests, atol=0.5)
    assert (tmp_path / "videos.csv").read_text().startswith("video,cluster,outlier,reason\n0.mp4,")
    assert (tmp_path / "report.html").read_text().count("three frames") >= 12
    (tmp_path / "phases.csv").write_text("corrected")
    with pytest.raises(TsslError, match=r"phases.csv exists and holds something else"):
        tssl.discover(made / "cache", tmp_path)


def test_reversed_short_and_frozen_episodes_are_the_oddest_without_flow_too(tmp_path):
    rng = np.random.default_rng(0)
    course = 20 + rng.normal(size=(200, 1, 24)).cumsum(0)
    videos = {f"{n:02}": course + 0.5 * rng.normal(size=course.shape) for n in range(12)}
    videos |= {
        "00": videos["00"][::-1],
        "01": videos["01"][:110],
        "02": videos["02"][np.minimum(np.arange(200), 140)],
    }
    found = tssl.discover(token_cache(tmp_path / "cache", videos), tmp_path / "found")
    assert {facts.video for facts in found.oddest[:3]} == {"00", "01", "02"}
    assert [(row.video, row.span) for row in found.idle] == [("02", pytest.approx((5.6, 8), abs=0.1))]


@pytest.mark.parametrize("frames", [1, 3])
def test_discover_takes_one_tiny_video(tmp_path, frames):
    found = tssl.discover(token_cache(tmp_path / "cache", walks(1, frames)), tmp_path / "found")
    assert (len(found.phases), found.idle, found.videos[0][:3]) == (1, [], ("v000", 1, 0))


def test_every_occurrence_of_a_marked_moment_is_found_and_cut(made, tmp_path, capsys):
    mark, *others = (row for row in read_table(made / "table.csv") if row.label == "=right")
    query = (
        "retrieve",
        mark.video,
        "--start",
        mark.start,
        "--end",
        mark.end,
        "--index",
        made / "index",
        "--all",
    )
    assert command(capsys, *query, "--out", tmp_path / "hits.csv").code == 0
    hits = sorted(read_table(tmp_path / "hits.csv"), key=lambda row: (row.video, row.start))
    assert [hit.video for hit in hits] == [row.video for row in others]
    np.testing.assert_allclose([hit.start for hit in hits], [row.start for row in others], atol=1)
    inside = json.loads(command(capsys, *query, "--within", "2.mp4", "--json").out)
    assert sorted(hit["start"] for hit in inside) == [hit.start for hit in hits if hit.video == "2.mp4"]

    cuts = tssl.cut(made / "cache", tmp_path / "hits.csv", tmp_path / "clips")
    assert [row.video for row in read_table(tmp_path / "clips/clips.csv")] == [row.video for row in cuts.rows]
    first = read_table(tmp_path / "hits.csv")
    first = next(row for row in first if row.video == "0.mp4")
    clip, source = (
        tssl.read_frames(cuts.path / cuts.rows[0].video),
        tssl.read_frames(made / "videos/0.mp4", span=first.span),
    )
    assert max(np.abs(a.pixels - b.pixels.astype(int)).mean() for a, b in zip(clip, source, strict=True)) < 6
    with pytest.raises(TsslError, match="clips of another table"):
        tssl.cut(made / "videos", made / "table.csv", tmp_path / "clips")


def test_an_index_of_recordings_takes_new_ones_without_changing_the_others(made, tmp_path):
    tssl.build_index(tssl.FeatureCache(made / "cache", ["0.mp4", "1.mp4", "2.mp4"]), tmp_path)
    before = tssl.retrieve("0.mp4", tmp_path, start=3, end=5, within="1.mp4")
    index = tssl.build_index(made / "cache", tmp_path)
    assert index.retrieve("0.mp4", start=3, end=5, within="1.mp4") == before
    assert index.retrieve("0.mp4", start=3, end=5, within="3.mp4")[0].score > 0.3


def test_exported_moments_are_the_index_s(made, tmp_path):
    table = pq.read_table(
        tssl.export(made / "cache", tmp_path / "m.parquet", made / "head", moments=True)
    ).to_pydict()
    moments = tssl.VideoIndex.open(made / "index").moments
    row = moments.starts[moments.positions["0.mp4"]] + 3
    assert (len(table["video"]), table["video"][3], table["start"][3], table["end"][3]) == (
        len(moments.store),
        "0.mp4",
        1.5,
        3.5,
    )
    assert (
        cosines(table["vector"][3], moments.store.vectors(np.array(row)) * moments.scales(None) ** 0.5)
        > 0.9999
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_probe_labels_whole_videos(tmp_path, multi_label, capsys):
    rng, labels = np.random.default_rng(0), ["a", "b", "a|b" if multi_label else "c"] * 12
    centres = dict(zip("abc", 2 * rng.normal(size=(3, 24)), strict=True))
    videos = {
        f"{n:02}": sum(map(centres.get, label.split("|"))) + rng.normal(size=(6, 1, 24))
        for n, label in enumerate(labels)
    }
    cache = token_cache(tmp_path / "cache", videos)
    with (tmp_path / "t.csv").open("w") as file:
        csv.writer(file).writerows([("video", "label"), *list(zip(videos, labels, strict=True))[:24]])
    model = tssl.fit(cache, tmp_path / "t.csv", tmp_path / "model")
    assert list(model.scores["mean"].values()) == [100]
    found = tssl.classify(cache, model, tmp_path / "labels.csv")
    assert [sorted(row.label.split("|")) for row in found.rows] == [label.split("|") for label in labels]
    assert 0.7 < np.median([row.score for row in found.rows]) < 1
    assert tssl.fit(cache, tmp_path / "labels.csv", tmp_path / "again", folds=0).labels == model.labels
    shown = json.loads(command(capsys, "classify", cache.path, "--model", model.path, "-k", 1, "--json").out)
    assert list(shown["00"]) == ["a"]
    assert command(capsys, "classify", cache.path, "--model", model.path, "--vtt", tmp_path).code == 2


def test_a_head_of_tokens_gives_steps_too(dense, tmp_path):
    cache = tssl.FeatureCache.open(dense / "cache")
    reader = StepReader.fit(cache, cache.video_ids, tssl.Head.load(dense / "head"))
    ((_, steps),) = reader.read(cache, cache.video_ids[:1], Notes())
    assert (reader.components, steps.shape) == (["static", "order", "change"], (4, 3, 32))


def test_a_probe_learns_from_one_video_of_each_class(tmp_path):
    cache = token_cache(tmp_path / "cache", walks(3))
    (tmp_path / "t.csv").write_text("video,label\nv000,a\nv001,b\n")
    model = tssl.fit(cache, tmp_path / "t.csv", tmp_path / "model")
    assert (model.scores["mean"], model.scores["needs_labels"]) == ({"accuracy": 0}, ["a", "b"])
    assert [row.label for row in model.predict(cache).rows[:2]] == ["a", "b"]
