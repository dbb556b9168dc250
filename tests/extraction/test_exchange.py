import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import SMALL_HEAD, command, token_cache, walks

import tssl
from tssl import TsslError


def test_tokens_go_out_and_in_and_their_head_still_fits(tmp_path, clips, finished, capsys):
    cache, file = tssl.FeatureCache.open(finished / "cache"), tmp_path / "tokens.h5"
    assert command(capsys, "export", cache.path, "--out", file).code == 0
    assert command(capsys, "export", cache.path, "--out", file).code == 1
    with h5py.File(file) as stored:
        np.testing.assert_array_equal(stored["rise/rise_01.mp4"], cache.tokens("rise/rise_01.mp4"))
        np.testing.assert_array_equal(
            stored["rise/rise_01.mp4"].attrs["timestamps"], cache.timestamps("rise/rise_01.mp4")
        )
    again = tssl.import_features(file, tmp_path / "cache").cache
    expected = json.loads((finished / "scores.json").read_text())["features"]
    assert tssl.evaluate(again, clips / "dataset.csv", finished / "head")["features"] == expected


def test_a_long_video_keeps_its_timestamps(tmp_path):
    file = tssl.export(token_cache(tmp_path / "a", {"v": np.ones((20_000, 1, 3))}, fps=7), tmp_path / "t.h5")
    np.testing.assert_array_equal(
        tssl.import_features(file, tmp_path / "b").cache.timestamps("v"), np.arange(20_000) / 7
    )


def test_every_format_holds_the_index_s_vectors(tmp_path, finished):
    index = tssl.VideoIndex.open(finished / "index")
    files = {
        s: tssl.export(finished / "cache", tmp_path / f"v.{s}", finished / "head")
        for s in ("npz", "npy", "parquet", "h5")
    }
    table, arrays = pq.read_table(files["parquet"]).to_pydict(), np.load(files["npz"])
    assert (
        table["video"]
        == arrays["videos"].tolist()
        == json.loads((tmp_path / "v.ids.json").read_text())
        == index.video_ids
    )
    with h5py.File(files["h5"]) as stored:
        for vectors in (
            table["vector"],
            arrays["vectors"],
            np.load(files["npy"]),
            [stored[v] for v in index.video_ids],
        ):
            np.testing.assert_allclose(vectors, list(map(index.vector, index.video_ids)), atol=1e-4)


def test_a_user_s_features_train_a_head_and_bad_ones_are_named(tmp_path, clips, capsys):
    (folder := tmp_path / "features/deep").mkdir(parents=True)
    for video, tokens in walks(6, views=1, dim=15).items():
        np.save(folder / f"{video}.npy", tokens[:, 0])
    with h5py.File(folder / "timed.h5", "w") as file:
        file["feats"], file["timestamps"] = np.ones((3, 15)), [5, 5.5, 7]
    bad = {
        "x_nan": np.full((4, 15), np.nan),
        "x_wide": np.ones((4, 16)),
        "x_flat": np.ones(15),
        "x_code": np.array([{}]),
    }
    for name, array in bad.items():
        np.save(folder / f"{name}.npy", array)
    done = command(capsys, "import", folder.parent, "--out", tmp_path / "cache", "--fps", 10)
    assert (done.code, [f"{name}.npy" in done.err for name in bad]) == (3, [True] * 4)
    cache = tssl.FeatureCache.open(tmp_path / "cache")
    assert (len(cache), cache.timestamps("deep/timed").tolist(), cache.timestamps("deep/v000")[1]) == (
        7,
        [0, 0.5, 2],
        0.1,
    )
    assert tssl.import_features(folder.parent, cache.path, fps=10).unchanged == 7
    index = tssl.build_index(
        cache, tmp_path / "index", tssl.pretrain_temporal(cache, tmp_path / "head", steps=2, **SMALL_HEAD)
    )
    assert len(index.retrieve("deep/v000")) == 6
    for refused in (
        lambda: index.retrieve(clips / "videos/rise/rise_00.mp4"),
        lambda: tssl.extract(clips / "videos", cache.path),
    ):
        with pytest.raises(TsslError, match="imported"):
            refused()


def test_odd_timestamps_are_named_and_an_imported_file_is_not_missing(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        for name, times in {"good": [0, 1], "milliseconds": [0, 40], "text": ["0:00", "0:01"]}.items():
            file.create_dataset(name, data=np.ones((2, 4))).attrs["timestamps"] = times
    assert sorted(tssl.import_features(tmp_path / "f.h5", tmp_path / "cache").skipped) == [
        "milliseconds",
        "text",
    ]
    assert tssl.drop(tmp_path / "cache", missing=True) == []
