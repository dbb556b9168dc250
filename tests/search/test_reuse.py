import shutil

import numpy as np
import pytest

import tssl
from tssl.features import motion
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.readout import cache_components
from tssl.search import store
from tssl.search.reuse import video_components


@pytest.fixture
def run(tmp_path, finished):
    return shutil.copytree(finished, tmp_path / "run")


def compare(cache, head):
    """Check every feature against a fresh read-out, and return whether the head had to run."""
    cache, head = tssl.FeatureCache.open(cache), tssl.Head.load(head)
    videos = cache.video_ids[::-2]
    found, ran = video_components(cache, videos, head), bool(head.remembered)
    expected, mixes = cache_components(cache, videos, head), feature_mixes(head, cache)
    for mix in (*mixes.values(), *mixes["fused"].for_probes()):
        np.testing.assert_allclose(fuse(found, mix), fuse(expected, mix), atol=1e-3)
    return ran


def test_the_commands_on_a_run_do_not_read_it_out_again(run, clips, monkeypatch):
    assert not compare(run, run)
    monkeypatch.delattr(motion, "wide_components")
    tssl.evaluate(run, clips / "dataset.csv")
    assert len(tssl.classify(run, tssl.fit(run, clips / "dataset.csv", "model", folds=0)).rows) == 18
    vectors, index = np.load(tssl.export(run, "vectors.npy")), tssl.VideoIndex.open(run)
    np.testing.assert_allclose(vectors, list(map(index.vector, index.video_ids)), atol=1e-5)


@pytest.mark.parametrize("change", ["video", "head", "damage", "approximate", "another cache"])
def test_an_index_that_differs_in_any_way_is_not_used(run, clips, monkeypatch, change):
    cache = run / "cache"
    if change == "video":
        (videos := run / "videos/rise").mkdir(parents=True)
        shutil.copy(clips / "videos/fall/fall_00.mp4", videos / "rise_02.mp4")
        tssl.drop(cache, "rise/rise_02.mp4")
        tssl.extract(videos.parent, cache)
    elif change == "head":
        tssl.pretrain_temporal(cache, run / "head", steps=0, overwrite=True)
    elif change == "damage":
        next(run.glob("index/videos-*/vectors.faiss")).write_bytes(b"")
    elif change == "approximate":
        monkeypatch.setattr(store, "MAX_EXACT", 4)
        tssl.build_index(run, run / "index", window=0)
    else:
        cache = shutil.copytree(cache, run / "other")
    assert compare(cache, run)


def test_a_new_head_does_not_run_again_on_the_videos_of_its_read_out(finished, monkeypatch):
    cache = tssl.FeatureCache.open(finished)
    head = tssl.pretrain_temporal(cache, "head", steps=2, holdout=0)
    expected = cache_components(cache, cache.video_ids, tssl.Head.load("head"))
    monkeypatch.delattr(motion, "describe")
    np.testing.assert_equal(cache_components(cache, cache.video_ids, head), expected)


def test_an_index_follows_a_head_that_differs_in_its_read_out_alone(run, clips):
    """Untrained heads have the same weights, whichever videos their read-out was fitted to."""
    for table in (None, clips / "dataset.csv"):
        head = tssl.pretrain_temporal(run, run / "head", dataset=table, steps=0, overwrite=True)
        index = tssl.build_index(run, run / "index")
    video = index.video_ids[0]
    np.testing.assert_allclose(index.vector(video), tssl.embed(clips / "videos" / video, head), atol=2e-3)
