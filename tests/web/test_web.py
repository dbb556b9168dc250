import base64
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import nbformat
import pytest
from fastapi.testclient import TestClient
from helpers import command
from nbclient import NotebookClient
from playwright.sync_api import expect, sync_playwright

import tssl
from tssl import TsslError
from tssl.video.writer import write_video
from tssl.web import app

NASTY = "<img src=x onerror=alert(1)> & é #?.avi"


@pytest.fixture(scope="module")
def site(tmp_path_factory, clips, finished):
    folder = tmp_path_factory.mktemp("site")
    videos = shutil.copytree(clips / "videos", folder / "videos")
    write_video(
        videos / NASTY, (frame.pixels[::-1] for frame in tssl.read_frames(videos / "rise/rise_00.mp4"))
    )
    cache = tssl.extract(videos, folder / "cache", like=finished / "cache").cache
    tssl.build_index(cache, folder / "index", finished / "head")
    (videos / "fall/fall_00.mp4").rename(folder / "gone.mp4")
    return folder


@pytest.fixture(scope="module")
def client(site):
    return TestClient(tssl.create_app(site / "index"), base_url="http://localhost:8000")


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
    for route in ("search", "poster", "preview"):
        for video in (str(site / "gone.mp4"), "../gone.mp4"):
            assert client.get(f"/api/{route}", params={"video": video}).status_code == 404
    assert client.get("/", headers={"host": "example.test"}).status_code == 400
    assert client.post("/api/search", headers={"origin": "http://example.test"}).status_code == 403
    assert client.get("/api/videos", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert (
        "notes.txt: it is damaged or is no video"
        in client.post("/api/search?name=notes.txt", content=b"hello").text
    )
    assert "before 9 s" in client.get("/api/search?video=rise/rise_00.mp4&start=9").text
    monkeypatch.setattr(app, "MAX_UPLOAD_BYTES", 10)
    for body in (b"x" * 11, iter([b"x" * 6] * 2)):
        assert client.post("/api/search", content=body).status_code == 413


def test_a_moved_video_is_explained_and_found_again(site, client, clips):
    assert "--videos" in client.get("/api/poster?video=fall/fall_00.mp4").json()["detail"]
    told = TestClient(tssl.create_app(site / "index", clips / "videos"), base_url="http://127.0.0.1")
    assert told.get("/api/poster?video=fall/fall_00.mp4").content[:2] == b"\xff\xd8"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_chromium(site):
    serving = [Path(sys.executable).with_name("tssl"), "serve", "--index", site / "index", "--port", "0"]
    with (
        subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            url, requests, errors = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0], [], []
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", errors.append)
            page.goto(url)
            expect(page.locator(".missing")).to_contain_text("has moved", timeout=30_000)
            page.get_by_text(NASTY).click()
            expect(page.locator("#status")).to_contain_text("18 nearest videos")
            expect(page.locator("#asked video")).not_to_have_js_property("currentTime", 0, timeout=30_000)
            before = page.locator("#grid .facts").first.inner_text()
            page.locator("#motion").fill("1")
            expect(page.locator("#grid .facts").first).not_to_have_text(before)
            page.locator("#file").set_input_files(site / "gone.mp4")
            expect(page.locator("#grid .name").first).to_have_text("fall/fall_00.mp4", timeout=60_000)
            assert not errors
            assert not page.locator("img").count()
            assert all(request.removeprefix("blob:").startswith(url) for request in requests)
        finally:
            server.terminate()


def test_the_report_is_one_file_and_shows_names_as_text(tmp_path, site, finished, capsys):
    videos = tssl.FeatureCache.open(site / "cache").video_ids
    rows = (f"{video},<b>$x_{n % 2}$,{'train' if n % 3 else 'test'}\n" for n, video in enumerate(videos))
    (table := tmp_path / "t.csv").write_text("video,label,split\n" + "".join(rows))
    assert (
        command(capsys, "evaluate", site / "cache", "--dataset", table, "--head", finished / "head").code == 0
    )
    page = Path("tssl-report.html").read_text()
    assert "&lt;img src=x" in page
    assert not re.search('<b>|<img src=x|<script|<link|src="(?!data:)', page)
    assert [base64.b64decode(png)[1:4] for png in re.findall('png;base64,([^"]+)', page)] == [b"PNG"] * 3
    with pytest.raises(TsslError, match="is not a tssl report"):
        tssl.evaluate(site / "cache", table, report=table)
    assert (finished / "report.html").is_file()


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)
def test_a_notebook_runs(path, encoder):
    notebook = nbformat.read(path, 4)
    assert not re.search(r"(from|import) tssl\.|\._[a-z]", "".join(cell.source for cell in notebook.cells))
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += (
        f"\nTOKENS = {{'encoder': {encoder!r}, 'precision': 'fp32'}}\nSTEPS, SEEDS, PER_CLASS = 5, 1, 3"
    )
    NotebookClient(notebook, timeout=300).execute()
    assert any(
        "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
    )
