"""What a release has stored must open in every later one. `stored/N` was made by `generate` at format N."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_VIT, save_encoder

import tssl
from tssl.artefact import FORMAT
from tssl.encoder.model import load_encoder
from tssl.video.synthetic import write_motion_clips

STORED, VIDEO = Path(__file__).with_name("stored"), "rise/rise_00.mp4"
MANIFESTS = {"cache": "zarr.json", "head": "head.json", "encoder": "encoder.json", "index": "index.json"}


def answers(folder):
    query, cache = folder / "query.mp4", tssl.FeatureCache.open(folder / "cache")
    index = tssl.VideoIndex.open(folder / "index")
    return {
        "tokens": cache.tokens(VIDEO).astype(float).mean(0).tolist(),
        "by id": [hit.score for hit in index.retrieve(VIDEO)],
        "by file": [hit.score for hit in index.retrieve(query, moments=True)],
        "head": tssl.Head.load(folder / "head")
        .embed_clips("order", cache.tokens(VIDEO)[None, :8, 0])
        .tolist(),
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
    head = tssl.pretrain_temporal(cache, work / "head", width=8, layers=1, change_width=8, **quick)
    tssl.build_index(cache, work / "index", head)
    tssl.finetune(videos, work / "dataset.csv", work / "classifier", head=head, **quick)
    for name in (*MANIFESTS, "classifier"):
        shutil.copytree(work / name, STORED / str(FORMAT) / name)
    shutil.copy(videos / VIDEO, STORED / str(FORMAT) / "query.mp4")
    (STORED / str(FORMAT) / "answers.json").write_text(json.dumps(answers(STORED / str(FORMAT))))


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
    generate(Path(sys.argv[1]))
