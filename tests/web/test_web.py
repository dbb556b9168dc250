import base64
import io
import re
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import NASTY, Notes, command
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import tssl
from tssl import TsslError
from tssl.extraction.query import QueryEmbedder
from tssl.features.spans import unit
from tssl.labelling import atlas
from tssl.labelling.suggest import suggest
from tssl.video.previews import shown_at
from tssl.web import searching


@pytest.fixture(scope="module")
def client(site):
    yield TestClient(app := tssl.create_app(site / "index"), base_url="http://localhost:8000")
    app.state.close()


def test_the_api_answers_as_python_does(site, client):
    hits = client.get("/api/search", params={"video": NASTY, "k": 1000, "motion": 0.8}).json()
    assert [(h["video"], h["score"]) for h in hits] == [
        (h.video, h.score) for h in tssl.retrieve(NASTY, site / "index", 1000, motion=0.8)
    ]
    assert client.get("/api/videos?text=RISE&offset=2").json()["videos"][0]["video"] == "rise/rise_02.mp4"
    best = client.post("/api/search?name=a.mp4", content=(site / "gone.mp4").read_bytes()).json()[0]
    assert (best["video"], "start" in best) == ("fall/fall_00.mp4", False)


@pytest.mark.parametrize("container", ["webm", "mp4"])
def test_an_avi_gets_a_preview_that_browsers_play(tmp_path, client, container):
    (tmp_path / "preview").write_bytes(
        client.get("/api/preview", params={"video": NASTY, "container": container}).content
    )
    with av.open(tmp_path / "preview") as stored:
        assert stored.streams.video[0].cctx.name == {"webm": "vp9", "mp4": "h264"}[container]
        assert len(list(stored.decode(video=0))) >= 14


def test_the_server_keeps_to_its_index_and_its_own_pages(site, client, monkeypatch):
    for route in ("search", "poster", "preview", "playback", "file", "part", "tracks", "marks"):
        for video in (str(site / "gone.mp4"), "../gone.mp4"):
            assert client.get(f"/api/{route}", params={"video": video, "seconds": 1}).status_code == 404
    assert client.get("/", headers={"host": "example.test"}).status_code == 400
    for route in ("search", "uploads", "marks", "jobs/fit", "clips"):
        for foreign in (
            {"origin": "http://example.test"},
            {"origin": "null"},
            {"sec-fetch-site": "same-site"},
        ):
            assert client.post(f"/api/{route}", headers=foreign).status_code == 403
    assert client.get("/api/videos", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert (
        "notes.txt: it is damaged or is no video"
        in client.post("/api/search?name=notes.txt", content=b"hello").text
    )
    assert "before 9 s" in client.get("/api/search?video=rise/rise_00.mp4&start=9").text
    monkeypatch.setattr(searching, "MAX_UPLOAD_BYTES", 10)
    for body in (b"x" * 11, iter([b"x" * 6] * 2)):
        assert client.post("/api/search", content=body).status_code == 413


def test_a_moved_video_is_explained_and_found_again(site, client, clips):
    assert "--videos" in client.get("/api/poster?video=fall/fall_00.mp4").json()["detail"]
    told = TestClient(tssl.create_app(site / "index", clips / "videos"), base_url="http://127.0.0.1")
    assert told.get("/api/poster?video=fall/fall_00.mp4").content[:2] == b"\xff\xd8"


def test_the_report_is_one_file_and_shows_names_as_text(tmp_path, site, finished, capsys):
    videos = tssl.FeatureCache.open(site / "cache").video_ids
    rows = (f"{video},<b>$x_{n % 2}$,{'train' if n % 3 else 'test'}\n" for n, video in enumerate(videos))
    (table := tmp_path / "t.csv").write_text("video,label,split\n" + "".join(rows))
    assert (
        command(capsys, "evaluate", site / "cache", "--dataset", table, "--head", finished / "head").code == 0
    )
    page = Path("tssl-report.html").read_text()
    assert "&lt;img src=x" in page
    assert not re.search(r'<b>\$|<img src=x|<script|<link|src="(?!data:)', page)
    assert [base64.b64decode(png)[1:4] for png in re.findall('png;base64,([^"]+)', page)] == [b"PNG"] * 3
    with pytest.raises(TsslError, match="is not a tssl report"):
        tssl.evaluate(site / "cache", table, report=table)
    assert (finished / "report.html").is_file()


def test_the_report_says_whether_training_helped(finished, clips, tmp_path):
    cache, table, page = finished / "cache", clips / "dataset.csv", (finished / "report.html").read_text()
    trained, plain = (
        tssl.evaluate(cache, table, head)["features"]["fused"] for head in (finished / "head", None)
    )
    opening = re.search('class="summary">(.*?)</div>', page)[1]
    for metric, name in (("r1", "R@1"), ("linear_top1", "linear")):
        gain, low, high = map(
            float, re.search(rf"{name} by (\S+) points .95% interval (\S+) to ([^)]+)", opening).groups()
        )
        assert gain == pytest.approx(trained[metric] - plain[metric], abs=0.051)
        assert low <= gain <= high
    assert re.search("Most often it takes “|No class is taken", opening)


@pytest.mark.parametrize("container", ["webm", "mp4"])
def test_a_part_shows_the_right_frames_at_a_steady_rate(site, client, container):
    """The recording has 5 frames a second, and each is 2 levels brighter than the one before."""
    asked = {"video": "long.avi", "start": 7.3, "seconds": 2, "container": container}
    with av.open(io.BytesIO(client.get("/api/part", params=asked).content)) as part:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")[:8].mean()) for frame in part.decode(video=0)]
    times, levels = np.transpose(frames)
    np.testing.assert_allclose(times, np.arange(20) / 10, atol=0.002)
    expected = 2 * np.floor(5 * (7.3 + times) + 0.02)
    stored = [frame.pixels for frame in tssl.read_frames(site / "videos/long.avi")]
    shown = shown_at(site / "videos/long.avi", 7.3 + times)
    np.testing.assert_array_equal(list(shown), [stored[int(level) // 2] for level in expected])
    np.testing.assert_allclose(levels, expected, atol=4)  # the codecs pass over so small a change


def test_an_upload_is_embedded_once(site, client, monkeypatch):
    stored = client.post("/api/uploads?name=a.mp4", content=(site / "gone.mp4").read_bytes()).json()
    assert stored["duration"] == pytest.approx(24 / 25, abs=0.05)
    first = client.get("/api/search", params={"upload": stored["upload"]}).json()
    monkeypatch.delattr(QueryEmbedder, "tracks")
    other = client.get(
        "/api/search", params={"upload": stored["upload"], "motion": 0, "moments": True}
    ).json()
    assert first[0]["video"] == other[0]["video"] == "fall/fall_00.mp4"
    assert "choose it again" in client.get("/api/search?upload=../gone.mp4").text


def test_examples_refine_a_search(site, client, capsys):
    index, (query, liked, disliked) = (
        tssl.VideoIndex.open(site / "index"),
        ("rise/rise_00.mp4", "fall/fall_01.mp4", NASTY),
    )
    others = sorted(set(index.video_ids) - {query, liked, disliked})
    stored = {
        video: index.videos.store.vectors(np.array(row)) for video, row in index.videos.positions.items()
    }
    mean, vectors = stored[query] + stored[liked], np.stack(list(map(index.vector, others)))
    expected = vectors @ index.videos.fused(mean / np.linalg.norm(mean))
    expected -= 4 / 3 * (vectors @ index.vector(disliked)).clip(0) ** 4
    found = client.get("/api/search", params={"video": query, "like": liked, "not": disliked, "k": 99}).json()
    assert {hit["video"]: hit["score"] for hit in found} == pytest.approx(
        dict(zip(others, expected, strict=True)), abs=1e-4
    )
    printed = command(
        capsys, "retrieve", query, "--like", liked, "--not", disliked, "--index", index.path, "-k", 1
    ).out
    assert found[0]["video"] in printed
    found = client.get(
        "/api/search", params={"like": ["2,4,long.avi", "6,8,long.avi"], "not": "10,12,long.avi"}
    ).json()
    for start in (2, 6, 10):
        assert not any(
            h["video"] == "long.avi" and h["start"] < start + 2 and start < h["end"] for h in found
        )


def finish(client, job):
    while (state := client.get(f"/api/jobs/{job}").json())["state"] in ("waiting", "running"):
        time.sleep(0.05)
    return state


def test_lists_are_saved_as_tables_and_as_clips(client):
    listed = [{"key": "long.avi", "start": 1, "end": 2, "label": "=1+1", "score": 0.5}, 0]
    lines = client.post("/api/table", json=listed).text.splitlines()
    assert lines == ["video,start,end,label,score", "long.avi,1.0,2.0,'=1+1,0.5", f"{NASTY},,,,"]
    job = client.post("/api/clips", json=listed).json()["job"]
    assert finish(client, job)["result"]["clips"] == 2
    with zipfile.ZipFile(io.BytesIO(client.get(f"/api/clips/{job}").content)) as archive:
        lengths = [
            len(list(av.open(archive.open(n)).decode())) for n in archive.namelist() if n.endswith(".mp4")
        ]
    assert sorted(lengths) == [5, 24]
    assert client.post("/api/table", json=[{"key": "../gone.mp4"}]).status_code == 404


def test_suggestions_for_whole_videos_are_those_of_classify(site, tmp_path):
    index, cache = tssl.VideoIndex.open(site / "index"), tssl.FeatureCache.open(site / "cache")
    rows = (f"{video},{video[:4]}\n" for video in index.video_ids if video.endswith("_01.mp4"))
    (table := tmp_path / "marks.csv").write_text("video,label\n" + "".join(rows))
    found, expected = (
        suggest(index, cache, table, tmp_path / "m", False, Notes()),
        tssl.classify(cache, tmp_path / "m").rows,
    )
    assert [(row.video, row.label) for row in found] == [(row.video, row.label) for row in expected]
    assert [row.score for row in found] == pytest.approx([row.score for row in expected], abs=1e-3)


def test_a_large_map_keeps_neighbours_together(monkeypatch):
    monkeypatch.setattr(atlas, "_LANDMARKS", 60)
    rng = np.random.default_rng(0)
    vectors = unit(rng.normal(size=(3, 80))[np.arange(600) % 3] + 0.3 * rng.normal(size=(600, 80))).astype(
        "f"
    )
    index = SimpleNamespace(
        video_ids=list(range(600)), stored_vectors=vectors.__getitem__, videos=SimpleNamespace(fused=np.array)
    )
    points, clusters, _ = atlas.make_atlas(index, Notes())
    assert adjusted_rand_score(np.arange(600) % 3, clusters) == 1
    assert cross_val_score(KNeighborsClassifier(1), points, clusters).min() == 1
    assert 0 <= points.min() < points.max() <= 1
