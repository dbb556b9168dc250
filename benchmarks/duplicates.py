"""Duplicates among real videos, with copies planted.

python benchmarks/duplicates.py DATA OUT

DATA is as for quality.py. OUT is the folder of a finished `tssl run` of JHMDB; the copies stay in it.
"""

import time
from argparse import Namespace
from collections import Counter
from functools import cache
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import av
import cv2
import numpy as np
from harness import parser, report, run_parts, seconds

import tssl
from tssl.video.reader import header
from tssl.video.sources import Source, find_videos

KINDS = (
    "re-encoded",
    "resized",
    "darkened",
    "letterboxed",
    "mirrored",
    "a logo",
    "trimmed",
    "another frame rate",
)


def write(path: Path, frames: list[np.ndarray], fps: int, crf: int = 23) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", fps, options={"crf": str(crf), "preset": "veryfast"})
        stream.cctx.height, stream.cctx.width = height, width = [
            side // 2 * 2 for side in frames[0].shape[:2]
        ]
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[:height, :width]))))
        file.mux(stream.encode())


def plant(source: Path, target: Path, kind: str, rng: np.random.Generator) -> None:
    """Write a copy of one kind, with a random strength. Each is encoded anew."""
    frames, fps, crf = [frame.pixels for frame in tssl.read_frames(source)], round(header(source)[1]), 23
    height, width, _ = frames[0].shape
    if kind == "re-encoded":
        crf = rng.integers(28, 36)
    elif kind == "resized":
        scale = rng.choice([0.5, 0.75, 1.5])
        frames = [cv2.resize(pixels, None, None, scale, scale, cv2.INTER_AREA) for pixels in frames]
    elif kind == "darkened":
        gain = rng.uniform(0.25, 0.6)
        frames = [(gain * pixels).astype(np.uint8) for pixels in frames]
    elif kind == "letterboxed":
        bars, axis = [(0, 0)] * 3, int(rng.random() < 0.25)
        bars[axis] = (round(rng.uniform(0.1, 0.35) * frames[0].shape[axis]),) * 2
        frames = [np.pad(pixels, bars) for pixels in frames]
    elif kind == "mirrored":
        frames = [pixels[:, ::-1] for pixels in frames]
    elif kind == "a logo":
        left, top = int(width * rng.choice([0.03, 0.7])), int(height * rng.choice([0.03, 0.8]))
        frames = [pixels.copy() for pixels in frames]
        for pixels in frames:
            cv2.rectangle(pixels, (left, top), (left + width // 4, top + height // 6), (220, 30, 30), -1)
            cv2.putText(pixels, "TV 7", (left + 2, top + height // 8), 0, width / 360, (255, 255, 255), 2)
    elif kind == "trimmed":
        kept = round(len(frames) * rng.uniform(0.6, 0.85))
        frames = frames[rng.integers(len(frames) - kept + 1) :][:kept]
    else:
        rate = int(rng.choice([rate for rate in (12, 15, 20, 24, 25, 30, 60) if rate != fps]))
        frames, fps = [frames[int(at)] for at in np.arange(0, len(frames) - 1e-6, fps / rate)], rate
    write(target, frames, fps, crf)


def planted(
    arguments: Namespace, name: str, sources: list[Source], count: int
) -> tuple[tssl.FeatureCache, dict]:
    """Return a cache of the sources and of copies of some, and each copy's original."""
    folder, copies = arguments.out / f"duplicates-{name}-{arguments.seed}", {}
    order = np.random.default_rng(arguments.seed).permutation(len(sources))
    for number, kind, index in zip(range(count), cycle(KINDS), cycle(order.tolist())):
        copies[copy := f"{kind}/{number}.mp4"] = sources[index].id
        if not (folder / copy).exists():
            plant(sources[index].path, folder / copy, kind, np.random.default_rng([arguments.seed, number]))
    everything = sources + [Source(copy, folder / copy) for copy in copies]
    return tssl.extract(
        everything, folder / "cache", like=arguments.out / "cache", views=1, text=False
    ).cache, copies


@cache
def _changes(path: Path) -> np.ndarray:
    """Return how the pixels change over two frames, without the slow part of that."""
    grey = np.stack(
        [cv2.resize(f.pixels.mean(2), (64, 48), interpolation=cv2.INTER_AREA) for f in tssl.read_frames(path)]
    )
    return (grey[4:] - 2 * grey[2:-2] + grey[:-4]).reshape(-1, 64 * 48)


def pixel_overlap(first: Path, second: Path) -> float:
    """Return the best cosine of the pixels' changes, over 5 frames or more. It needs no cache."""
    a, b = _changes(first), _changes(second)
    products, own, other = a @ b.T, np.vecdot(a, a), np.vecdot(b, b)
    best = 0.0
    for shift in range(5 - len(a), len(b) - 4):
        rows = np.arange(max(0, -shift), min(len(a), len(b) - shift))
        best = max(
            best,
            products[rows, rows + shift].sum() / np.sqrt(own[rows].sum() * other[rows + shift].sum() + 1),
        )
    return best


def score(cache: tssl.FeatureCache, copies: dict[str, str], overlaps: bool) -> None:
    started = time.perf_counter()
    found = tssl.find_duplicates(cache, parts=True)
    report(
        f"{len(cache):,} videos",
        f"{time.perf_counter() - started:.1f} s; {dict(Counter(p.kind for p in found))}",
    )
    whole = {frozenset((pair.video, pair.other)) for pair in found if pair.kind != "part"}
    for kind in (*KINDS, ""):
        hits = [frozenset(pair) in whole for pair in copies.items() if pair[0].startswith(kind)]
        report(f"recall, {kind or 'all'}", f"{np.mean(hits):.3f} of {len(hits)}")
    origins = [sorted({copies.get(video, video) for video in (pair.video, pair.other)}) for pair in found]
    others = [pair for pair in origins if len(pair) == 2]
    false = [pair for pair in others if not overlaps or pixel_overlap(*map(cache.source, pair)) < 0.85]
    report("pairs that were not planted", f"{len(others)}, of which {len(false)} share no frames")
    report("precision", f"{1 - len(false) / len(found):.3f} of {len(found)}")
    for pair in false[:10]:
        report("", " and ".join(pair))


def jhmdb(arguments: Namespace, _: Path) -> None:
    """40 copies of each kind among JHMDB. Any other pair is true if its pixels change alike."""
    cache, copies = planted(arguments, "jhmdb", find_videos(arguments.data / "jhmdb/videos"), 40 * len(KINDS))
    score(cache, copies, True)
    by_class = sorted(cache.video_ids, key=lambda video: copies.get(video, video))
    tenths = [tssl.FeatureCache(cache.path, each.tolist()) for each in np.array_split(by_class, 10)]
    tenth = seconds(lambda: list(map(tssl.find_duplicates, tenths))) / 10
    report(
        "all, against the mean tenth of them",
        f"{seconds(lambda: tssl.find_duplicates(cache)) / tenth:.1f}x the time",
    )
    report("without the files", "")
    with patch("tssl.search.duplicates._Verifier._is_there", return_value=False):
        score(cache, copies, True)


def recordings(arguments: Namespace, _: Path) -> None:
    """Eight recordings of JIGSAWS, and a copy of each."""
    score(
        *planted(arguments, "jigsaws", find_videos(arguments.data / "jigsaws/videos")[:32:4], len(KINDS)),
        False,
    )


def one_scene(arguments: Namespace, _: Path) -> None:
    """Weizmann, the robot's episodes and 10-second stretches of the room, with 8 copies of each kind."""
    sources = [
        Source(f"{name}/{source.id}", source.path)
        for name in ("weizmann", "robot")
        for source in find_videos(arguments.data / name)
    ]
    for room in find_videos(arguments.data / "room"):
        for start in range(0, 60, 10):
            sources.append(Source(name := f"room/{room.path.stem}-{start}.mp4", arguments.out / name))
            if not sources[-1].path.exists():
                frames = [frame.pixels for frame in tssl.read_frames(room.path, span=(start, start + 10))]
                write(sources[-1].path, frames, round(header(room.path)[1]))
    score(*planted(arguments, "scenes", sources, 8 * len(KINDS)), False)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("out", type=Path)
    options.add_argument("--seed", type=int, default=1, help="of the copies; settings were chosen on seed 0")
    run_parts(options.parse_args(), jhmdb, one_scene, recordings)
