import shutil

import numpy as np
import pytest
from helpers import cosines, token_cache, walks

import tssl
from tssl import TsslError
from tssl.search import exact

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
    with pytest.raises(TsslError, match=r"did you mean .*index"):
        tssl.retrieve(VIDEO, finished)


def test_an_index_follows_its_cache_and_mends_itself(tmp_path):
    out = tmp_path / "index"
    assert tssl.build_index(token_cache(tmp_path / "a", walks(1)), out).retrieve("v000") == []
    (out / "mine.txt").touch()
    larger = token_cache(tmp_path / "b", walks(12))
    assert len(tssl.build_index(larger, out)) == 12
    (vectors,) = out.glob("*/vectors.faiss")
    vectors.write_bytes(vectors.read_bytes()[:200])
    with pytest.raises(TsslError, match="damaged"):
        tssl.VideoIndex.open(out)
    assert len(tssl.build_index(larger, out).retrieve("v000")) == 10
    assert (out / "mine.txt").exists()


def test_large_searches_move_to_the_gpu_within_its_limit_on_k(monkeypatch):
    moved = []
    monkeypatch.setattr(exact.faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(exact.faiss, "index_cpu_to_all_gpus", lambda index: moved.append(1) or index)
    vectors = np.random.default_rng(0).normal(size=(3000, 4))
    search, counts = exact.ExactSearch.over(vectors), []
    for queries, k in [(1, 5), (2000, 2500), (1, 5), (1, 5)]:
        search.search(vectors[:queries], k)
        counts.append(len(moved))
    assert counts == [0, 0, 1, 1]
