import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from helpers import StopAt, command, cosines, token_cache, walks
from PIL import Image

import tssl
from tssl import TsslError
from tssl.search import store
from tssl.video.writer import write_video

VIDEO = "grow/grow_01.mp4"


def test_neighbours_equal_a_plain_sort(finished):
    index = tssl.VideoIndex.open(finished / "index")
    expected = {
        video: cosines(index.vector(VIDEO), index.vector(video))
        for video in index.video_ids
        if video != VIDEO
    }
    hits = index.retrieve(VIDEO, k=1000)
    assert [hit.video for hit in hits] == sorted(expected, key=expected.get, reverse=True)
    assert {hit.video: hit.score for hit in hits} == pytest.approx(expected, abs=1e-5)
    assert index.retrieve(VIDEO, k=3) == hits[:3]


def test_a_copied_index_embeds_a_file_as_the_cache_did(tmp_path, clips, finished):
    index = tssl.VideoIndex.open(shutil.copytree(finished / "index", tmp_path / "copy"))
    hits = index.retrieve(shutil.copy(clips / "videos" / VIDEO, tmp_path / "query.mp4"), k=4)
    assert (hits[0].video, hits[0].score) == (VIDEO, pytest.approx(1, abs=1e-3))
    assert [hit.video for hit in hits[1:]] == [hit.video for hit in index.retrieve(VIDEO, k=3)]


def test_bad_queries(tmp_path, finished):
    (tmp_path / "empty.mp4").touch()
    for query, message in [
        ("grow_01.mp4", f"ids look like '{VIDEO}'"),
        (tmp_path / "empty.mp4", "is empty"),
        (tmp_path, "no frame"),
    ]:
        with pytest.raises(TsslError, match=message):
            tssl.retrieve(query, finished / "index")


def test_an_index_follows_its_cache_and_mends_itself(tmp_path):
    out = tmp_path / "index"
    assert tssl.build_index(token_cache(tmp_path / "a", walks(1)), out).retrieve("v000") == []
    (out / "mine.txt").touch()
    larger = token_cache(tmp_path / "b", walks(12))
    assert len(tssl.build_index(larger, out)) == 12
    (vectors,) = out.glob("videos-*/vectors.faiss")
    vectors.write_bytes(vectors.read_bytes()[:200])
    with pytest.raises(TsslError, match="damaged"):
        tssl.VideoIndex.open(out)
    assert len(tssl.build_index(larger, out).retrieve("v000")) == 10
    assert (out / "mine.txt").exists()


@pytest.fixture
def gpus(monkeypatch):
    """The numbers of the GPUs to which an index has moved, on a machine whose trial of FAISS succeeds."""
    moved = []
    monkeypatch.setattr(store, "_MIN_GPU_PAIRS", 5_000_000)
    monkeypatch.setattr(store, "_TRIAL", "{}")
    monkeypatch.setattr(store, "find_library", lambda name: name)
    monkeypatch.setattr(store.faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(
        store.faiss, "index_cpu_to_gpu", lambda _, n, index: moved.append(n) or index, raising=False
    )
    store._gpu_of.cache_clear()
    yield moved
    store._gpu_of.cache_clear()


@pytest.mark.parametrize(("device", "used"), [("auto", [0]), ("cuda:2", [2]), ("cpu", []), ("mps", [])])
def test_large_searches_move_to_the_device_s_gpu_within_its_limit_on_k(gpus, device, used):
    vectors = np.random.default_rng(0).normal(size=(3000, 4))
    search, seen = store.VectorStore.over(vectors, device), []
    for queries, k in [(1, 5), (2000, 2500), (1, 5), (1, 5)]:
        search.search(vectors[:queries], k)
        seen.append(list(gpus))
    assert seen == [[], [], used, used]


def test_a_gpu_on_which_faiss_aborts_is_left_alone(gpus, monkeypatch):
    monkeypatch.setattr(store, "_TRIAL", "import os; os._exit(134 + {})")
    vectors = np.eye(3000)[:, :4]
    assert store.VectorStore.over(vectors, "cuda").search(vectors, 1)[1][:4, 0].tolist() == [0, 1, 2, 3]
    assert not gpus


def test_an_index_brings_its_encoder_along(tmp_path, clips, encoder):
    local = shutil.copytree(encoder, tmp_path / "encoder")
    cache = tssl.extract(clips / "videos/grow", tmp_path / "cache", encoder=local, precision="fp32").cache
    tssl.build_index(cache, tmp_path / "index")
    for folder in (local, cache.path):
        shutil.rmtree(folder)
    moved = shutil.move(tmp_path / "index", tmp_path / "moved")
    assert tssl.retrieve(clips / "videos" / VIDEO, moved)[0].video == "grow_01.mp4"


def test_the_weight_moves_from_appearance_to_motion(finished):
    index, cache = tssl.VideoIndex.open(finished / "index"), tssl.FeatureCache.open(finished / "cache")
    looks, motion, mixed = (
        {h.video: h.score for h in index.retrieve(VIDEO, 99, motion=m)} for m in (0, 1, 0.3)
    )
    means = np.stack([cache.tokens(video)[:, 0].astype(float).mean(0) for video in cache.video_ids])
    trained = means[tssl.Head.load(finished / "head").has_seen(cache, cache.video_ids)]
    means = dict(zip(cache.video_ids, (means - trained.mean(0)) / trained.std(0), strict=True))
    assert looks == pytest.approx({video: cosines(means[VIDEO], means[video]) for video in looks}, abs=1e-4)
    assert mixed == pytest.approx(
        {video: 0.7 * looks[video] + 0.3 * motion[video] for video in looks}, abs=1e-5
    )
    assert motion != pytest.approx(looks, abs=0.1)


def test_many_queries_equal_single_ones(clips, finished, capsys):
    queries = [VIDEO, str(clips / "videos/rise/rise_00.mp4")]
    group_crops = json.loads(
        command(capsys, "retrieve", *queries, "--index", finished / "index", "--json").out
    )
    for query in queries:
        assert [hit["video"] for hit in group_crops[query]] == [
            h.video for h in tssl.retrieve(query, finished / "index")
        ]


@pytest.fixture(scope="module")
def film(tmp_path_factory, clips, encoder, finished):
    """Join the 18 clips of 0.96 s forwards in one video and backwards in another."""
    folder = tmp_path_factory.mktemp("film")
    frames = [f.pixels for path in sorted(clips.glob("videos/*/*")) for f in tssl.read_frames(path)]
    write_video(folder / "videos/film.mp4", frames)
    write_video(folder / "videos/mlif.mp4", frames[::-1])
    cache = tssl.extract(folder / "videos", folder / "cache", like=finished / "cache", views=1).cache
    return folder, frames, tssl.build_index(cache, folder / "index", finished / "head")


@pytest.mark.parametrize(("first", "count"), [(103, 50), (230, 140), (0, 50)])
def test_an_excerpt_is_placed_within_half_a_second(tmp_path, film, first, count):
    folder, frames, index = film
    write_video(tmp_path / "excerpt.mp4", frames[first : first + count])
    start, end = first / 25, (first + count) / 25
    for hits in (
        index.retrieve(tmp_path / "excerpt.mp4", moments=True),
        index.retrieve(folder / "videos/film.mp4", start=start, end=end),
    ):
        assert (hits[0].video, hits[0].start, hits[0].end) == (
            "film.mp4",
            *(pytest.approx(t, abs=0.5) for t in (start, end)),
        )
        spans = sorted((hit.video, hit.start, hit.end) for hit in hits)
        assert all(a[0] != b[0] or a[2] <= b[1] + 1e-3 for a, b in pairwise(spans))


def test_a_range_of_an_id_finds_its_like_but_not_itself(film):
    hits = film[2].retrieve("film.mp4", 1000, start=4, end=6, motion=0)
    assert (hits[0].video, hits[0].start) == ("mlif.mp4", pytest.approx(17.28 - 6, abs=0.5))
    assert not [hit for hit in hits if hit.video == "film.mp4" and 2 < hit.start < 6]


def test_a_still_finds_its_scene(tmp_path, film):
    Image.fromarray(film[1][300]).save(tmp_path / "still.PNG")
    hits = film[2].retrieve(tmp_path / "still.PNG", 2, motion=1)  # a still has none
    hit = next(hit for hit in hits if hit.video == "film.mp4")
    assert hit.start <= 12 <= hit.end < hit.start + 6


def test_ranges_outside_a_video(film):
    folder, _, index = film
    for query in ("film.mp4", folder / "videos/film.mp4"):
        with pytest.raises(TsslError, match=r"ends at 17\.\d s, before 30 s"):
            index.retrieve(query, start=30, end=32)
        with pytest.raises(TsslError, match="start < end"):
            index.retrieve(query, start=3, end=2)
        assert index.retrieve(query, start=15, end=99) == index.retrieve(query, start=15)


@pytest.mark.parametrize("most_exact", [10**6, 50])
def test_videos_come_and_go_without_a_rebuild(tmp_path, monkeypatch, most_exact):
    monkeypatch.setattr(store, "MAX_EXACT", most_exact)
    videos = walks(260, frames=70, views=1)
    first = tssl.build_index(
        token_cache(tmp_path / "a", dict(list(videos.items())[:200])), tmp_path / "index"
    )
    before, read = {video: first.vector(video) for video in first.video_ids}, []
    later = token_cache(tmp_path / "b", dict(list(videos.items())[30:]))
    monkeypatch.setattr(later, "track", lambda video, track=later.track: read.append(video) or track(video))
    index = tssl.build_index(later, tmp_path / "index")
    assert (index.video_ids, len(set(read)), bool(index.videos.store.lists)) == (
        later.video_ids,
        60,
        most_exact == 50,
    )
    for video in index.video_ids[:170]:
        np.testing.assert_array_equal(index.vector(video), before[video])
    assert len(index.retrieve("v259", 1000)) == 229
    assert {hit.video for hit in index.retrieve("v100", 5000, start=0, end=1)} == set(later.video_ids)
    assert len(list((tmp_path / "index").glob("*/"))) == 3


def test_a_large_index_reaches_its_recall_at_any_weight(tmp_path, monkeypatch):
    cache = token_cache(tmp_path / "cache", walks(3000, frames=4, views=1, dim=12))
    exact = tssl.build_index(cache, tmp_path / "exact", window=0)
    monkeypatch.setattr(store, "MAX_EXACT", 100)
    quick = tssl.build_index(cache, tmp_path / "quick", window=0, recall=0.9)
    assert 0 < quick.videos.probes[0] < 0.6 * quick.videos.store.lists
    for motion in (None, 0, 1):
        found = (
            [{hit.video for hit in hits} for hits in one.retrieve_many(cache.video_ids[::10], motion=motion)]
            for one in (exact, quick)
        )
        assert np.mean([len(a & b) for a, b in zip(*found, strict=True)]) >= 9


def test_an_interrupted_build_is_invisible_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TRAINING_ROWS", 60)
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", -1)
    cache, read = token_cache(tmp_path / "cache", walks(300, frames=4)), []
    clean = tssl.build_index(cache, tmp_path / "clean", window=0)
    with pytest.raises(KeyboardInterrupt):
        tssl.build_index(cache, tmp_path / "index", window=0, progress=StopAt(128))
    with pytest.raises(TsslError, match="not finished"):
        tssl.VideoIndex.open(tmp_path / "index")
    monkeypatch.setattr(cache, "track", lambda video, track=cache.track: read.append(video) or track(video))
    assert tssl.build_index(cache, tmp_path / "index", window=0).retrieve("v007", 300) == clean.retrieve(
        "v007", 300
    )
    assert len(read) == 300 - 128


def test_an_update_keeps_the_head_and_a_rebuild_mends_its_copy(tmp_path, clips, finished):
    out, query = shutil.copytree(finished / "index", tmp_path / "index"), clips / "videos" / VIDEO
    expected, stale = tssl.retrieve(query, out), tssl.VideoIndex.open(out)
    assert tssl.build_index(finished / "cache", out).retrieve(query) == expected
    next(out.glob("model-*/head/head.safetensors")).write_text("damaged")
    tssl.build_index(finished / "cache", out, finished / "head", rebuild=True)
    assert tssl.retrieve(query, out) == expected
    tssl.build_index(finished / "cache", out, rebuild=True)
    with pytest.raises(TsslError, match="built again meanwhile"):
        stale.retrieve(query)


def test_a_collection_that_halves_is_fitted_again(tmp_path):
    cache = token_cache(tmp_path / "cache", walks(40) | {"one": np.ones((1, 2, 24))})
    tssl.build_index(cache, tmp_path / "index")
    tssl.drop(cache, cache.video_ids[10:])
    index = tssl.build_index(cache.path, tmp_path / "index")
    assert index.retrieve("v000") == tssl.build_index(cache.path, tmp_path / "fresh").retrieve("v000")
    assert "one" not in [hit.video for hit in index.retrieve("one", moments=True)]
