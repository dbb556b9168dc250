"""Results know which videos they learned from, and none outlives what it was computed from."""

import json
import shutil
from functools import partial

import pytest
from helpers import SMALL_HEAD, Notes, command

import tssl
from tssl import TsslError

QUICK = {"steps": 1, "batch": 4, "blocks": 1, "holdout": 0}


def test_run_never_scores_with_an_encoder_that_trained_on_the_test_videos(tmp_path, clips, encoder):
    options = {
        "encoder": encoder,
        "pretrain_frames": True,
        "encoder_steps": 1,
        "steps": 2,
        "precision": "fp32",
    }
    run, table = partial(tssl.run, clips / "videos", tmp_path, **options | SMALL_HEAD), clips / "dataset.csv"
    run(seed=7)
    assert json.loads((tmp_path / "encoder/encoder.json").read_text())["asked"]["seed"] == 7
    scores = tssl.evaluate(tmp_path / "cache", table, progress=(notes := Notes()))
    assert scores["queries_seen_by_encoder"] >= 4
    assert f"The encoder trained on {scores['queries_seen_by_encoder']} query videos" in notes.text
    with pytest.raises(TsslError, match=r"trained on \d videos that .*dataset.csv holds out.*--overwrite"):
        run(dataset=table, seed=7)
    with pytest.raises(TsslError, match=r"holds out.*add --pretrain-frames --overwrite"):
        tssl.run(clips / "videos", tmp_path, dataset=table, steps=2, seed=7, **SMALL_HEAD)
    assert len(tssl.VideoIndex.open(tmp_path / "index")) == 18
    assert run(dataset=table, overwrite=True).scores["queries_seen_by_encoder"] == 0
    assert run(dataset=table).extraction.extracted == []
    assert tssl.run(clips / "videos", tmp_path, dataset=table, steps=2, **SMALL_HEAD).scores


def test_every_descendant_knows_the_videos_of_its_ancestors(tmp_path, clips, encoder):
    videos, table = clips / "videos", clips / "dataset.csv"
    parent = tssl.pretrain_frames(videos, tmp_path / "parent", encoder=encoder, **QUICK)
    child = tssl.pretrain_joint(
        videos, tmp_path / "child", encoder=parent, dataset=table, keep="last", **QUICK
    )
    masked = tssl.pretrain_masked(
        videos, tmp_path / "masked", encoder=child, dataset=table, frames=2, vocabulary=2, **QUICK
    )
    tuned = tssl.finetune(videos, table, tmp_path / "tuned", encoder=child, **QUICK)
    assert tuned.scores["queries_seen_by_encoder"] == 6
    for name, descendant in {"a": masked.video, "b": tuned.path, "c": child}.items():
        tssl.extract(videos, tmp_path / name, encoder=descendant, precision="fp32", views=1)
    tssl.extract(videos, tmp_path / "d", like=tmp_path / "c")
    for folder in ("parent", "child", "masked", "tuned"):
        shutil.rmtree(tmp_path / folder)
    assert [tssl.evaluate(tmp_path / name, table)["queries_seen_by_encoder"] for name in "abcd"] == [6] * 4
    assert (
        "The encoder trained on 6"
        in tssl.ablate(tmp_path / "c", table, tmp_path / "e", feature="static").markdown()
    )


def test_a_classifier_and_an_index_know_the_videos_of_their_head(tmp_path, clips, dense):
    table = clips / "dataset.csv"
    head = tssl.pretrain_temporal(dense / "cache", tmp_path / "head", steps=1, holdout=0, **SMALL_HEAD)
    tuned = tssl.finetune(clips / "videos", table, tmp_path / "tuned", head=head, **QUICK)
    assert tuned.scores["queries_seen_by_encoder"] == 6
    tssl.build_index(dense / "cache", tmp_path / "index", head)
    (copy,) = tmp_path.glob("index/model-*/head")
    assert tssl.evaluate(dense / "cache", table, copy)["queries_seen_by_head"] == 6


def test_a_classifier_is_not_reused_for_a_head_that_pools_differently(tmp_path, clips, dense):
    def tune(pooling):
        head = tssl.pretrain_temporal(dense / "cache", tmp_path / "head", steps=1, pooling=pooling)
        return tssl.finetune(clips / "videos", clips / "dataset.csv", tmp_path / "out", head=head, **QUICK)

    assert tune("halves") == tune("halves")
    with pytest.raises(TsslError, match="pooling halves, not mean"):
        tune("mean")


def test_groups_in_both_train_and_test_are_named_and_counted(tmp_path, finished, capsys):
    videos = tssl.FeatureCache.open(finished / "cache").video_ids
    groups = {0: "ann", 1: "ann", 2: "ann", 3: "bo", 5: "bo"}
    rows = [
        f"{v},{v[:4]},{'test' if '_02' in v else 'train'},{groups.get(i, v)}" for i, v in enumerate(videos)
    ]
    (table := tmp_path / "t.csv").write_text("\n".join(["video,label,split,group", *rows]))
    done = command(capsys, "evaluate", finished / "cache", "--dataset", table, "--json", "--report", "r.html")
    assert (json.loads(done.out)["groups_in_train_and_test"], "They are: ann, bo" in done.err) == (2, True)
    with open("r.html") as report:
        assert "2 groups have both train and query videos" in report.read()
    result = tssl.ablate(
        finished / "cache", table, tmp_path / "out", feature="static", progress=(notes := Notes())
    )
    assert ("2 groups have both" in result.markdown(), "They are: ann, bo" in notes.text) == (True, True)
    assert json.loads((finished / "scores.json").read_text())["groups_in_train_and_test"] == 0


def test_scores_do_not_outlive_their_head_but_survive_a_refusal(tmp_path, clips, finished):
    run = partial(tssl.run, clips / "videos", out := shutil.copytree(finished, tmp_path / "out"))
    stored = json.loads((out / "scores.json").read_text())
    assert stored["computed_from"]["head"] == tssl.Head.load(out / "head").manifest["weights"]
    for wrong, message in (
        ({"steps": 11}, "steps 10, not 11"),
        ({"steps": 10, "views": 3}, "views 2, not 3"),
    ):
        with pytest.raises(TsslError, match=message):
            run(**wrong)
    assert (out / "scores.json").exists()
    run(steps=10)
    assert not (out / "scores.json").exists()
    assert "Scores" not in (out / "report.html").read_text()


def test_a_replaced_encoder_leaves_no_head_or_video_model_behind(tmp_path, clips, encoder):
    options = QUICK | {"encoder": encoder, "overwrite": True, "keep": "last"}
    tssl.pretrain_joint(clips / "videos", tmp_path, **options)
    tssl.pretrain_masked(clips / "videos", tmp_path, frames=2, vocabulary=2, **options)
    assert not list(tmp_path.glob("head*"))
    tssl.pretrain_frames(clips / "videos", tmp_path, **options)
    assert not {"video", "codebook.safetensors"} & {path.name for path in tmp_path.iterdir()}
