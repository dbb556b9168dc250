import json
import shutil

import numpy as np
import pytest
from helpers import command
from sklearn.metrics import average_precision_score

import tssl
from tssl import TsslError
from tssl.video.writer import write_video

QUICK = {"steps": 40, "batch": 8, "learning_rate": 5e-3, "test_clips": 2}


@pytest.fixture(scope="module")
def fades(tmp_path_factory):
    """Write striped clips that brighten or darken, and return rows of video, motion, look and split."""
    folder, rng, rows = tmp_path_factory.mktemp("fades"), np.random.default_rng(0), []
    for number in range(32):
        up, fine = number % 2, number // 2 % 2
        stripes = np.indices((32, 48, 3))[fine] // 4 % 2 * rng.integers(50, 70)
        levels = np.linspace(20, 180, 16)[:: 1 if up else -1]
        write_video(folder / f"{number}.mp4", ((stripes + level).astype(np.uint8) for level in levels))
        split = "train" if number < 24 else "test"
        rows.append((f"{number}.mp4", ["down", "up"][up], ["across", "along"][fine], split))
    return folder, rows


def table(path, rows):
    path.write_text("video,label,split\n" + "".join(",".join(row) + "\n" for row in rows))
    return path


def test_one_label_is_learned_from_motion_and_the_stored_model_predicts_it(tmp_path, fades, encoder, capsys):
    folder, rows = fades
    dataset = table(tmp_path / "t.csv", [(video, motion, split) for video, motion, _, split in rows])
    result = tssl.finetune(folder, dataset, tmp_path / "out", encoder=encoder, **QUICK)
    assert (result.scores["top1"], result.scores["videos"]) == (100, 8)
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    done = command(capsys, "classify", folder / "31.mp4", "--model", moved, "-k", 1, "--json")
    assert list(json.loads(done.out)["31.mp4"]) == ["up"]


def test_several_labels_get_scikit_learn_s_map(tmp_path, fades, encoder):
    folder, rows = fades
    dataset = table(
        tmp_path / "t.csv", [(video, f"{motion}|{look}", split) for video, motion, look, split in rows]
    )
    result = tssl.finetune(folder, dataset, tmp_path / "out", encoder=encoder, **QUICK | {"steps": 10})
    model = tssl.Classifier.load(result.path)
    probabilities = model.predict(folder).chances
    truth = [[label in row for label in model.labels] for row in rows[24:]]
    scores = [[probabilities[row[0]][label] for label in model.labels] for row in rows[24:]]
    assert result.scores["map"] == pytest.approx(100 * average_precision_score(truth, scores))


def test_test_labels_never_reach_the_weights(tmp_path, fades, encoder):
    folder, rows = fades
    for name, wrong in (("a", False), ("b", True)):
        labelled = [
            (video, "up" if wrong and split == "test" else motion, split) for video, motion, _, split in rows
        ]
        options = QUICK | {"steps": 2, "keep": "best", "holdout": 0.2}
        tssl.finetune(
            folder, table(tmp_path / "t.csv", labelled), tmp_path / name, encoder=encoder, **options
        )
    assert len({(tmp_path / name / "classifier.safetensors").read_bytes() for name in "ab"}) == 1


def test_a_head_brings_its_encoder_and_refuses_another(tmp_path, clips, dense, capsys):
    arguments = "finetune", clips / "videos", "--dataset", clips / "dataset.csv", "--head", dense / "head"
    done = command(capsys, *arguments, "--out", tmp_path / "a", "--steps", 2, "--json")
    assert (done.code, json.loads(done.out)["crops"]) == (0, 3)
    refused = command(capsys, *arguments, "--out", tmp_path / "b", "--frame-step", 2)
    assert (refused.code, "frame-step 1, not 2" in refused.err) == (1, True)


def test_a_head_tells_what_its_encoder_trained_on(tmp_path, clips, finished):
    head = shutil.copytree(finished / "head", tmp_path / "head")
    cache = tssl.FeatureCache.open(finished / "cache")
    manifest = json.loads((head / "head.json").read_text())
    manifest["encoder_trained_on"] = [cache.digest(video) for video in cache.video_ids]
    (head / "head.json").write_text(json.dumps(manifest))
    result = tssl.finetune(clips / "videos", clips / "dataset.csv", tmp_path / "out", head=head, steps=1)
    assert result.scores["queries_seen_by_encoder"] == 6


def test_a_table_of_groups_alone_is_refused(tmp_path, fades, encoder):
    (tmp_path / "t.csv").write_text("video,label,group\n0.mp4,a,x\n1.mp4,b,y\n")
    with pytest.raises(TsslError, match="needs a `split` column"):
        tssl.finetune(fades[0], tmp_path / "t.csv", tmp_path / "out", encoder=encoder)


def test_classes_that_differ_in_left_and_right_are_learned_by_default(tmp_path, encoder):
    rng, rows = np.random.default_rng(0), []
    for number in range(24):
        picture = np.indices((32, 32, 3))[1] * rng.uniform(6, 7) + rng.integers(30)
        write_video(tmp_path / f"v/{number}.mp4", [picture[:, :: 1 - 2 * (number % 2)].astype(np.uint8)] * 16)
        rows.append((f"{number}.mp4", ["left", "right"][number % 2], "train" if number < 16 else "test"))
    result = tssl.finetune(
        tmp_path / "v", table(tmp_path / "t.csv", rows), tmp_path / "out", encoder=encoder, **QUICK
    )
    assert result.scores["top1"] > 80
