"""Search at scale and for moments, on the folder of a finished `tssl run` of short clips.

python benchmarks/search.py OUT
"""

import json
import re
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path

import faiss
import numpy as np
from harness import TSSL, parser, report, run_parts, seconds

import tssl
from tssl._core.artefact import read_manifest, write_json, write_manifest
from tssl.search.store import TRAINING_ROWS, VectorStore
from tssl.search.subindex import SubIndex
from tssl.video.render import resized
from tssl.video.writer import write_video


def like_real(subindex: SubIndex, count: int, seed: int) -> Iterator[np.ndarray]:
    """Each is a real video's vector, plus 0.3 to 1 of each of three others."""
    real, rng = subindex.store.vectors(np.arange(len(subindex.store))), np.random.default_rng(seed)
    for start in range(0, count, 20_000):
        size = min(20_000, count - start)
        made = real[rng.integers(len(real), size=size)]
        for _ in range(3):
            made += (
                rng.uniform(0.3, 1.0, (size, 1)).astype(np.float32) * real[rng.integers(len(real), size=size)]
            )
        faiss.normalize_L2(made)
        yield made


def filled(index: tssl.VideoIndex, count: int) -> SubIndex:
    subindex = SubIndex.read(
        index.path / read_manifest(index.path, "index")["layers"]["videos"], to_change=True
    )
    subindex.store = VectorStore.trained(
        np.concatenate(list(like_real(index.videos, TRAINING_ROWS, 0))), count
    )
    for block in like_real(index.videos, count, 0):
        subindex.store.add(block)
    subindex.tune(0.95)
    return subindex


def million(arguments: Namespace, scratch: Path) -> None:
    """one query at a time against FAISS flat, with queries that are not in the index"""
    index, count = tssl.VideoIndex.open(arguments.out / "index"), arguments.vectors
    started = time.perf_counter()
    subindex = filled(index, count)
    report(
        f"building and tuning {count:,} x {subindex.store.index.d}", f"{time.perf_counter() - started:.0f} s"
    )
    flat = faiss.IndexFlatIP(subindex.store.index.d)
    for block in like_real(index.videos, count, 0):
        flat.add(block)
    queries = next(like_real(index.videos, 200, 1))
    exact = flat.search(queries * subindex.scales(None), 10)[1]
    usual = seconds(lambda: flat.search(queries[:1], 10), 5)
    started = time.perf_counter()
    found = [subindex.search(query[None], 10, None)[1][0] for query in queries]
    ours = (time.perf_counter() - started) / len(queries)
    recall = np.mean([len(set(a) & set(b)) for a, b in zip(exact, found, strict=True)]) / 10
    faiss.write_index(subindex.store.index, str(scratch / "index"))
    memory = (scratch / "index").stat().st_size / flat.codes.size()
    report("flat", f"{1000 * usual:.0f} ms")
    matrix = faiss.rev_swig_ptr(flat.get_xb(), count * flat.d).reshape(count, flat.d)
    product = seconds(lambda: np.argpartition(matrix @ queries[0], -10), 5)
    report("NumPy's product, which uses every core", f"{1000 * product:.0f} ms: {product / ours:.0f}x")
    report(
        f"tssl, {subindex.probes[0]} of {subindex.store.lists} lists",
        f"{1000 * ours:.1f} ms: {usual / ours:.0f}x; recall@10 {recall:.3f}; {memory:.0%} of the memory",
    )


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    port: int

    def __call__(self, queries: Iterable[str]) -> list[float]:
        """Search as one client, and return the milliseconds that each query took."""
        connection = HTTPConnection("127.0.0.1", self.port)

        def ask(query: str) -> None:
            connection.request("GET", f"/api/search?{query}")
            assert len(json.load(connection.getresponse())) == 10

        return [1000 * seconds(partial(ask, query)) for query in queries]


@contextmanager
def served(index: Path, *options: object) -> Iterator[Server]:
    command = [TSSL, "serve", "--index", index, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, int(re.search(r"1:(\d+)", process.stderr.readline())[1]))
        finally:
            process.terminate()


def large_index(index: tssl.VideoIndex, out: Path) -> list[str]:
    """Write an index of 100,000 videos like the real ones, whose files they borrow. Return their ids."""
    ids, subindex = [f"v{number}" for number in range(100_000)], filled(index, 100_000)
    subindex.videos, subindex.digests, subindex.durations = ids, ids, [1.0] * len(ids)
    (out / "videos").mkdir(parents=True)
    subindex.write(out / "videos")
    write_json(out / "sources.json", dict(zip(ids, cycle(str(index.source(v)) for v in index.video_ids))))
    manifest = read_manifest(index.path, "index")
    write_manifest(out, "index", **manifest | {"layers": {"videos": "videos"}, "options": {"window": 0}})
    return ids


def web(arguments: Namespace, scratch: Path) -> None:
    """queries by id among 100,000 videos, over HTTP"""
    ids = large_index(tssl.VideoIndex.open(arguments.out / "index"), scratch / "index")
    with served(scratch / "index") as client:
        client(["video=v0"])
        times = client([f"video={video}" for video in ids[1:301]])
        report("one client, p95", f"{np.percentile(times, 95):.1f} ms")
        times = client([f"video={video}&motion=1" for video in ids[1:101]])
        report("by motion alone, p95", f"{np.percentile(times, 95):.1f} ms")
        with ThreadPoolExecutor(16) as pool:
            queries = np.split(np.array([f"video={video}" for video in ids[1000:1800]]), 16)
            times = np.concatenate(list(pool.map(client, queries)))
        report("16 clients, p95", f"{np.percentile(times, 95):.1f} ms; all {len(times)} answered")


def half_size(pixels: np.ndarray) -> np.ndarray:
    return resized(pixels, pixels.shape[0] // 2, pixels.shape[1] // 2)


def moments(arguments: Namespace, scratch: Path) -> None:
    """2-second excerpts, re-encoded at half size, in 10 minutes of joined clips"""
    cache, rng = tssl.FeatureCache.open(arguments.out / "cache"), np.random.default_rng(0)
    frames = (
        f.pixels for video in rng.permutation(cache.video_ids) for f in tssl.read_frames(cache.source(video))
    )
    write_video(scratch / "film.mp4", islice(frames, 600 * 30), 30)
    film = tssl.extract(scratch / "film.mp4", scratch / "cache", like=cache.path, views=1).cache
    index, errors = tssl.build_index(film, scratch / "index", arguments.out / "head"), []
    for start in rng.integers(600 * 30 - 60, size=100) / 30:
        excerpt = tssl.read_frames(scratch / "film.mp4", span=(start, start + 2))
        write_video(scratch / "excerpt.mp4", (half_size(frame.pixels) for frame in excerpt), 30)
        errors.append(abs(index.retrieve(scratch / "excerpt.mp4", 1, moments=True)[0].start - start))
    report(
        "first hits within 0.5 s",
        f"{(np.array(errors) <= 0.5).sum()} of 100; median {np.median(errors):.2f} s",
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("out", type=Path)
    options.add_argument("--vectors", type=int, default=10**6)
    run_parts(options.parse_args(), million, web, moments)
