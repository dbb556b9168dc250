"""What a release has stored must open in every later one. `stored/N` was made by `generate` at format N."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_VIT, cosines, save_encoder

import tssl
from tssl._core.artefact import FORMAT
from tssl.encoders.image import load_encoder
from tssl.encoders.video.loading import load_model
from tssl.features import fitting
from tssl.train.run import TrainingRun
from tssl.video.synthetic import write_motion_clips

STORED, VIDEO = Path(__file__).with_name("stored"), "rise/rise_00.mp4"
MANIFESTS = {"cache": "zarr.json", "head": "head.json", "encoder": "encoder.json", "index": "index.json"}


def answers(folder):
    query, cache = folder / "query.mp4", tssl.FeatureCache.open(folder / "cache")
    index, head = tssl.VideoIndex.open(folder / "index"), tssl.Head.load(folder / "head")
    tube = np.linspace(0, 2, 8 * 96, dtype=np.float32).reshape(1, 8, 96)
    clip = tube if head.settings.motion else cache.tokens(VIDEO)[None, :8, 0]
    return {
        "tokens": cache.tokens(VIDEO).astype(float).mean(0).tolist(),
        "by id": [hit.score for hit in index.retrieve(VIDEO)],
        "by file": [hit.score for hit in index.retrieve(query, moments=True)],
        "head": head.embed_clips("order", clip).tolist(),
        "labels": sorted(
            tssl.Classifier.load(folder / "classifier").predict(query).chances[query.name].values()
        ),
    }


def generate(work):
    """Run `python tests/test_stored.py /tmp/tssl` once for each new format. That folder is recorded."""
    write_motion_clips(work, per_class=1, frames=16, size=32)
    start = save_encoder(work / "start", arguments=TINY_VIT | {"embed_dim": 8, "patch_size": 4})
    videos, quick = work / "videos", {"steps": 2, "mixed_precision": False, "keep": "last"}
    encoder = tssl.pretrain_frames(videos, work / "encoder", encoder=start, **quick)
    cache = tssl.extract(videos, work / "cache", encoder=encoder, precision="fp32").cache
    head = tssl.pretrain_temporal(cache, work / "head", width=8, layers=1, holdout=0, **quick)
    tssl.build_index(cache, work / "index", head)
    dense = tssl.extract(videos, work / "dense", encoder=encoder, precision="fp32", flow=False).cache
    small = tssl.pretrain_temporal(dense, work / "small", width=8, layers=1, change_width=8, **quick)
    tssl.finetune(videos, work / "dataset.csv", work / "classifier", head=small, **quick)
    for name in (*MANIFESTS, "classifier"):
        shutil.copytree(work / name, STORED / str(FORMAT) / name)
    shutil.copy(videos / VIDEO, STORED / str(FORMAT) / "query.mp4")
    (STORED / str(FORMAT) / "answers.json").write_text(json.dumps(answers(STORED / str(FORMAT))))


def int8_answers(folder):
    hits = tssl.retrieve(folder.parent / "query.mp4", folder / "index")
    return {hit.video: hit.score for hit in hits}


def generate_int8(work):
    """Format 1's was made by release 0.2.0 on Python 3.11 and torch 2.14.1, so through `torch.jit.trace`."""
    encoder = save_encoder(work / "int8-start", arguments=TINY_VIT | {"embed_dim": 16})
    cache = tssl.extract(work / "videos", work / "int8/cache", encoder=encoder, precision="int8").cache
    tssl.build_index(cache, work / "int8/index")
    folder = shutil.copytree(work / "int8", STORED / str(FORMAT) / "int8")
    (folder / "answers.json").write_text(json.dumps(int8_answers(folder)))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_int8_index_answers_a_file_alike(version, monkeypatch):
    for name in ("openvino.has_int8", "graphs._has_bf16"):  # as on the machine that made the answers
        monkeypatch.setattr(f"tssl.engines.{name}", lambda: False)
    folder = STORED / str(version) / "int8"
    assert int8_answers(folder) == pytest.approx(json.loads((folder / "answers.json").read_text()), abs=0.02)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_int8_cache_and_index_take_new_videos(tmp_path, version):
    folder = shutil.copytree(STORED / str(version) / "int8", tmp_path / "int8")
    cache = tssl.extract(STORED / str(version) / "query.mp4", folder / "cache").cache
    assert (len(cache.video_ids), cache.spec.settings.precision, tssl.verify(cache.path).sound) == (
        7,
        "int8",
        True,
    )
    assert cosines(cache.tokens("query.mp4")[:, 0], cache.tokens(VIDEO)[:, 0]).min() > 0.99
    tssl.build_index(cache, folder / "index")
    assert tssl.retrieve("query.mp4", folder / "index")[0].video == VIDEO


def fit_timeline(folder, work):
    rows = (f"{VIDEO},0,0.3,first", f"{VIDEO},0.3,0.6,second")
    (work / "intervals.csv").write_text("\n".join(["video,start,end,label", *rows]))
    return tssl.fit(folder / "cache", work / "intervals.csv", work / "model", folds=0)


def timeline_answers(folder):
    return [[row.label, row.end, row.score] for row in tssl.classify(folder / "cache", folder / "model").rows]


def generate_model(work):
    folder = STORED / str(FORMAT)
    shutil.copytree(fit_timeline(folder, work), folder / "model")
    (folder / "model/answers.json").write_text(json.dumps(timeline_answers(folder)))


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_a_stored_timeline_model_answers_alike(version):
    folder = STORED / str(version)
    expected = json.loads((folder / "model/answers.json").read_text())
    assert timeline_answers(folder) == [pytest.approx(row, abs=0.01) for row in expected]


def test_a_cache_of_format_1_gives_a_timeline(tmp_path):
    rows = fit_timeline(STORED / "1", tmp_path).predict(STORED / "1/cache").rows
    assert [row.label for row in rows if row.video == VIDEO] == ["first", "second"]


def clip_feature(folder):
    crops = torch.arange(4 * 32 * 32 * 3).remainder(251).byte().view(4, 32, 32, 3)
    return load_model(str(folder))(crops)[0].tolist()


def generate_video_models(work):
    arguments = TINY_VIT | {"embed_dim": 8, "depth": 1}
    swin = {"img_size": 32, "embed_dim": 4, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
    for kind, start in {
        "timesformer": save_encoder(work / "vit", arguments=arguments),
        "swin": save_encoder(work / "swin", "swin_tiny_patch4_window7_224", swin),
    }.items():
        options = {"encoder": start, "steps": 4, "frames": 4, "vocabulary": 4, "encoder_rate": 50}
        model = tssl.pretrain_masked(work / "videos", work / f"masked-{kind}", **options)
        folder = shutil.copytree(model.video, STORED / str(FORMAT) / kind)
        (folder / "answer.json").write_text(json.dumps(clip_feature(folder)))


@pytest.mark.parametrize("kind", ["timesformer", "swin"])
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_video_models_give_their_features(version, kind):
    folder = STORED / str(version) / kind
    np.testing.assert_allclose(
        clip_feature(folder), json.loads((folder / "answer.json").read_text()), atol=1e-4
    )


def test_a_released_encoder_and_its_cache_know_the_videos_that_it_read(tmp_path):
    folder = shutil.copytree(STORED / "1", tmp_path / "stored")
    cache = tssl.extract(folder / "query.mp4", folder / "cache", encoder=folder / "encoder").cache
    assert cache.among(cache.video_ids, cache.spec.trained_on).all()


def test_an_encoder_from_before_cross_weight_counts_as_trained_with_1():
    stored = json.loads((STORED / "1/encoder/encoder.json").read_text())
    run = TrainingRun(STORED, "encoder", {})
    assert not run.contradicts(stored, {"cross_weight": 1.0})
    with pytest.raises(tssl.TsslError, match=r"cross-weight 1\.0, not 0\.1"):
        run.contradicts(stored, {"cross_weight": 0.1})


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_artefacts_give_their_answers(tmp_path, version):
    folder = shutil.copytree(STORED / str(version), tmp_path / "stored")
    expected = json.loads((folder / "answers.json").read_text())
    for name, found in answers(folder).items():
        np.testing.assert_allclose(
            found, expected[name], atol=0.02 if name == "by file" else 1e-3, err_msg=name
        )
    assert tssl.verify(folder / "cache").sound
    stored = tssl.FeatureCache.open(folder / "cache").spec.encoder
    assert replace(load_encoder(str(folder / "encoder")).info, name=stored.name) == stored


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        ("cache", tssl.FeatureCache.open),
        ("head", tssl.Head.load),
        ("encoder", load_encoder),
        ("index", tssl.VideoIndex.open),
        ("classifier", tssl.Classifier.load),
    ],
)
def test_a_newer_format_is_refused(tmp_path, kind, read):
    folder = shutil.copytree(STORED / str(FORMAT) / kind, tmp_path / kind)
    manifest = folder / MANIFESTS.get(kind, "classifier.json")
    manifest.write_text(manifest.read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT + 1}'))
    with pytest.raises(tssl.TsslError, match="upgrade tssl"):
        read(str(folder))


if __name__ == "__main__":
    # These keep the stored read-out small, and let six clips fill every part of it.
    fitting._WIDTHS, fitting._WORDS = dict.fromkeys(fitting._WIDTHS, 4), 4
    fitting._WORD_WIDTH, fitting._MIN_WINDOWS_TO_LEARN = 4, 6
    generate(Path(sys.argv[1]))
    generate_int8(Path(sys.argv[1]))
    generate_model(Path(sys.argv[1]))
    generate_video_models(Path(sys.argv[1]))
