"""The web page in Chromium, which shares the cores with the server.

python benchmarks/page.py DATA RUNS

DATA is as for quality.py. RUNS holds jigsaws and jhmdb, each the folder of a finished `tssl run`.
"""

import json
import re
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count, cycle, islice, takewhile
from pathlib import Path
from threading import Event
from typing import Any

import av
import numpy as np
from harness import parser, repeat_video, report, run_parts, seconds
from playwright.sync_api import Page, sync_playwright
from search import Server, large_index, served

import tssl
from tssl.cache.writer import CacheWriter, copy_settings
from tssl.datasets.table import read_table, table_bytes

LOOP_SECONDS = 25
# Chromium has neither codec. The second has the usual distance between key frames, which is 8 seconds.
CODECS = {
    "MPEG-4, 640 x 480": ("mpeg4", 640, 480, {"g": "250", "b": "2M"}),
    "HEVC, 1080p": ("libx265", 1920, 1080, {"preset": "ultrafast", "x265-params": "log-level=none"}),
}


@contextmanager
def browser(server: Server) -> Iterator[Page]:
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page(base_url=f"http://127.0.0.1:{server.port}")
        page.set_default_timeout(300_000)
        yield page


def ask(server: Server, route: str, body: Any = None) -> Any:
    connection = HTTPConnection("127.0.0.1", server.port)
    given = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(given[0], f"/api/{route}", given[1], {"content-type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return json.load(response)


def spread(times: list[float]) -> str:
    return f"median {np.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}"


def an_hour(cache: tssl.FeatureCache, codec: str, folder: Path) -> Path:
    """Return the index of the start of a recording, repeated for an hour. Its streams are repeated too."""
    (name, width, height, options), video = CODECS[codec], cache.video_ids[0]
    with av.open(loop := folder / "loop.mp4", "w") as container:
        stream = container.add_stream(name, 30, options, width=width, height=height)
        for frame in islice(tssl.read_frames(cache.source(video)), 30 * LOOP_SECONDS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.pixels, "rgb24")))
        container.mux(stream.encode())
    repeat_video(loop, LOOP_SECONDS, turns := 3600 // LOOP_SECONDS, hour := folder / "hour.mkv")
    copy_settings(cache, cache.spec, folder / "cache")
    with CacheWriter(folder / "cache", cache.spec) as writer:
        for kind, (rows, times) in cache.tracks(video).items():
            writer.begin("hour", 0, 0, str(hour), "", "", kind)
            kept = slice(np.searchsorted(times, LOOP_SECONDS))
            for turn in range(turns):
                writer.add("hour", rows[kept], times[kept] + turn * LOOP_SECONDS, turn == turns - 1, kind)
    return tssl.build_index(folder / "cache", folder / "index").path


def click(arguments: Namespace, scratch: Path) -> None:
    """a click on a hit in the second half of an hour, until the video has played a frame"""
    cache = tssl.FeatureCache.open(arguments.runs / "jigsaws/cache")
    for number, codec in enumerate(CODECS):
        (folder := scratch / str(number)).mkdir()
        with served(an_hour(cache, codec, folder)) as server, browser(server) as page:
            times = []
            for start in np.linspace(0.5, 20, 10):  # so that the hits lie at all distances from a key frame
                page.goto(f"/?view=search&video=hour&start={start}&end={start + 3}&k=100")
                hit = page.locator(".card .open").filter(has_text=re.compile(r"^hour[345]\d:")).first
                hit.scroll_into_view_if_needed()
                page.wait_for_timeout(2000)  # a person looks first
                second = float(re.search("&t=([^&]+)", hit.get_attribute("href"))[1])
                started = time.perf_counter()
                hit.dispatch_event("click")
                page.wait_for_function(
                    f"() => document.querySelector('.screen video')?.currentTime > {second + 0.03}"
                )
                times.append(time.perf_counter() - started)
            report(codec, spread(times))


def large(arguments: Namespace, scratch: Path) -> None:
    """100,000 videos, which are mixtures of JHMDB's"""
    large_index(tssl.VideoIndex.open(arguments.runs / "jhmdb/index"), scratch / "index")
    with served(scratch / "index") as server, browser(server) as page:

        def shown(address: str, selector: str) -> float:
            return seconds(
                lambda: (page.goto(address, wait_until="commit"), page.wait_for_selector(selector))
            )

        report("until the cards show, the first time", f"{shown('/', '.card'):.2f} s")
        report(
            "until a picture shows, on other pages",
            spread([shown(f"/?from={48 * n}", "img") for n in (1, 2, 3)]),
        )
        report("the map, the first time", f"{shown('/?view=map', '.chip'):.1f} s")
        report("the map, again", spread([shown("/?view=map", ".chip") for _ in range(3)]))
        gaps = page.evaluate("""async () => {
          const canvas = document.querySelector('canvas'), times = [];
          for (let n = 0; n < 240; n++) {
            canvas.dispatchEvent(new KeyboardEvent('keydown', {key: n % 8 < 4 ? 'ArrowLeft' : 'ArrowRight'}));
            times.push(await new Promise(requestAnimationFrame));
          }
          return times.slice(1).map((time, n) => time - times[n]);
        }""")
        report(
            "panning",
            f"{1000 / np.mean(gaps):.0f} frames a second; p95 of a frame {np.percentile(gaps, 95):.0f} ms",
        )


def marked_copy(arguments: Namespace, scratch: Path, every: int) -> tuple[Any, ...]:
    """Return the server's options for a copy of JIGSAWS's index, with the marks of every nth recording."""
    run, rows = arguments.runs / "jigsaws", read_table(arguments.data / "jigsaws/intervals.csv")
    videos = sorted({row.video for row in rows})[::every]
    (table := scratch / f"{every}.csv").write_bytes(table_bytes([row for row in rows if row.video in videos]))
    return (
        shutil.copytree(run / "index", scratch / f"index{every}"),
        "--dataset",
        table,
        "--cache",
        run / "cache",
    )


def fit(arguments: Namespace, scratch: Path) -> None:
    """a click on "Fit and suggest" until the suggestions show, on JIGSAWS: in a new server, and then again"""
    for every in (18, 2):
        with served(*marked_copy(arguments, scratch, every)) as server, browser(server) as page:
            page.goto("/?view=label")
            times = []
            for _ in range(3):
                started = time.perf_counter()
                page.get_by_text("Fit and suggest").click()
                page.wait_for_selector("progress")
                page.wait_for_selector("#status:focus")
                times.append(f"{time.perf_counter() - started:.1f}")
            report(f"the marks of {36 // every} recordings", f"{', '.join(times)} s")


def load(arguments: Namespace, scratch: Path) -> None:
    """searches by id from 16 clients that never pause, for as long as a fit on JIGSAWS runs"""
    ids, fitting = tssl.VideoIndex.open(arguments.runs / "jigsaws/index").video_ids, Event()
    with served(*marked_copy(arguments, scratch, 18)) as server, ThreadPoolExecutor(16) as pool:
        for name, more in {"whole videos": "", "ranges": "&start=10&end=14"}.items():
            started, queries = time.perf_counter(), [f"video={video}{more}" for video in ids]
            ask(server, "jobs/fit", {})
            fitting.set()
            clients = [
                pool.submit(server, takewhile(lambda _: fitting.is_set(), cycle(queries))) for _ in range(16)
            ]
            while (state := ask(server, "jobs/fit"))["state"] in ("waiting", "running"):
                time.sleep(0.2)
            fitting.clear()
            assert state["state"] == "done"
            times = np.concatenate([client.result() for client in clients])
            took = time.perf_counter() - started
            report(
                name,
                f"p95 {np.percentile(times, 95):.0f} ms; all {len(times):,} answered in {took:.0f} s",
            )


def kills(arguments: Namespace, scratch: Path) -> None:
    """50 kills of the server while two clients mark"""
    index, _, table, *_ = marked_copy(arguments, scratch, 36)
    ids, numbers, acknowledged = tssl.VideoIndex.open(index).video_ids[1:], count(), set()

    def mark(server: Server) -> None:
        with suppress(OSError, HTTPException):
            for number in numbers:
                video, start = ids[number % len(ids)], number // len(ids) / 10
                ask(
                    server,
                    "marks",
                    {"add": [{"video": video, "label": "a", "start": start, "end": start + 0.1}]},
                )
                acknowledged.add((video, start))

    for wait in np.random.default_rng(0).uniform(0.2, 0.7, 50):
        with served(index, "--dataset", table) as server, ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(mark, server) for _ in range(2)]
            time.sleep(wait)
            server.process.kill()
            [client.result() for client in clients]
        lost = acknowledged - {(row.video, row.start) for row in read_table(table)}
        assert not lost, lost
    report("acknowledged marks, of which none is lost", f"{len(acknowledged):,}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("runs", type=Path)
    run_parts(options.parse_args(), click, large, fit, load, kills)
