"""The default recipe on whole recordings, as commands with their start-up.

python benchmarks/recordings.py DATA [--baseline TSSL] [--keep FOLDER]

DATA holds jigsaws/videos, room, formats, weizmann, weizmann.csv, jhmdb/videos and jhmdb/split1.csv. The usual
loop is that of extraction.py: DINO ViT-S/16 in fp32 on every frame.
"""

import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from extraction import LONG_JOB, as_long_job, engine_rate, loop_rate, spread, usual_loop
from harness import TSSL, cost, parser, repeat_video, report, run_parts, seconds
from search import served

import tssl
from tssl._core.progress import SILENT
from tssl.extraction.embedder import stored_engine
from tssl.extraction.frames import kept_frames
from tssl.video.reader import header
from tssl.video.render import resized
from tssl.video.sources import find_videos
from tssl.video.writer import write_video

LOOP_BATCH, LOOP_FRAMES = 8, 96


def usual_rate(videos: Path, scratch: Path) -> float:
    """The usual loop's frames a second on the start of three videos. Its own start-up is left out."""
    sources = spread(videos, 3)
    usual_loop(sources[0].path, scratch, LOOP_BATCH, limit=LOOP_BATCH)
    return loop_rate(sources, scratch, batch=LOOP_BATCH, limit=LOOP_FRAMES)


def jigsaws(arguments: Namespace, scratch: Path) -> None:
    """`tssl extract` in frames of video a second, between two timings of the usual loop; and its disk"""
    videos, out = arguments.data / "jigsaws/videos", (arguments.keep or scratch) / "jigsaws/cache"
    frames, fps = np.array([header(source.path) for source in find_videos(videos)]).T
    before = usual_rate(videos, scratch)
    took, _ = cost("extract", videos, "--out", out)
    usual, ours, hours = (
        (before + usual_rate(videos, scratch)) / 2,
        frames.sum() / took,
        sum(frames / fps) / 3600,
    )
    report("the usual loop", f"{usual:.1f}")
    report(
        f"tssl, {took:.0f} s", f"{ours:.0f}: {ours / usual:.1f}x, and {3600 * hours / took:.1f}x real time"
    )
    size = sum(file.stat().st_size for file in out.glob("*/*/*/c*") if "settings" not in file.parts)
    report("MB for an hour, beside the int8 model", f"{size / 1e6 / hours:.0f}")


def engine(arguments: Namespace, scratch: Path) -> None:
    """crops a second of the default engine alone, in turns with the usual loop"""
    videos = arguments.data / "jhmdb/videos"
    cache = as_long_job(spread(videos, 28), scratch / "cache").cache
    made = stored_engine(cache.spec, cache.path / "settings", LONG_JOB, torch.device("cpu"), SILENT)
    size = cache.spec.encoder.image_size
    ours, usual = np.array([(engine_rate(made, size), usual_rate(videos, scratch)) for _ in range(3)]).T
    report(str(made), f"{np.median(ours):.1f} against {np.median(usual):.1f}: {np.median(ours / usual):.1f}x")


def decoding(arguments: Namespace, scratch: Path) -> None:
    """seconds of video that one core decodes in a second, with flow: this is what must keep a GPU fed"""
    spec = tssl.extract(spread(arguments.data / "jhmdb/videos", 1), scratch / "cache").cache.spec
    for path in (
        find_videos(arguments.data / "jigsaws/videos")[0].path,
        arguments.data / "formats/vp9_1080p.webm",
    ):
        frames, fps = header(path)
        took = seconds(lambda path=path: list(kept_frames(path, spec, threads=1)), 3, warm=True)
        report(path.name, f"{frames / fps / took:.1f}")


def busy_frames(arguments: Namespace, count: int) -> list[np.ndarray]:
    sources = spread(arguments.data / "jhmdb/videos", count // 10)
    frames = (frame.pixels for source in sources for frame in tssl.read_frames(source.path))
    return [resized(pixels, 240, 320) for pixels in islice(frames, count)]


def idle(arguments: Namespace, scratch: Path) -> None:
    """four minutes of a room against joined JHMDB clips of the same size and length"""
    (busy := scratch / "busy").mkdir()
    frames = busy_frames(arguments, 6000)
    for number in range(4):
        write_video(busy / f"{number}.mp4", frames[1500 * number : 1500 * (number + 1)])
    script = "import sys, tssl; r = tssl.extract(*sys.argv[1:]); print(r.crops, r.seconds, r.startup_seconds)"
    figures = []
    for videos in (busy, arguments.data / "room"):
        printed = subprocess.check_output(
            [sys.executable, "-c", script, videos, scratch / f"{videos.name}-cache"]
        )
        crops, working, starting = map(float, printed.split())
        figures.append((crops, working, working + starting))
        report(videos.name, f"{crops:.0f} crops in {working:.1f} s, after {starting:.1f} s of start-up")
    crops, working, whole = np.divide(*figures)
    report("the room is faster by", f"{whole:.1f}x; {working:.1f}x without start-up; {crops:.1f}x in crops")


def memory(arguments: Namespace, scratch: Path) -> None:
    """peak MB of `tssl extract` on one video; the encoder runs at 28 px, which shortens the wait"""
    write_video(minute := scratch / "1.mp4", islice(cycle(busy_frames(arguments, 300)), 1500))
    repeat_video(minute, 60, 60, scratch / "60.mp4")
    peaks, options = [], ("--image-size", "28", "--precision", "int8")
    for name in ("1", "60"):
        peaks.append(cost("extract", scratch / f"{name}.mp4", "--out", scratch / name, *options)[1])
        report(f"{name} min", f"{peaks[-1]:.0f}: {peaks[-1] / peaks[0]:.3f}x")


def whole_run(arguments: Namespace, scratch: Path) -> None:
    """seconds of `tssl run`, and of the same by another version's command if `--baseline` names one"""
    inputs = {
        "jhmdb": (2.5, [arguments.data / "jhmdb/videos", "--dataset", arguments.data / "jhmdb/split1.csv"]),
        "jigsaws": (8, [arguments.data / "jigsaws/videos"]),
    }
    for name, (ratio, given) in inputs.items():
        if arguments.data_set and arguments.data_set != name:
            continue
        ours, _ = cost("run", *given, "--out", (arguments.keep or scratch) / f"{name}-run")
        report(name, f"{ours:.0f}")
        if arguments.baseline:
            out, limit = scratch / f"{name}-baseline", ratio * ours
            other, _ = cost("run", *given, "--out", out, program=arguments.baseline, limit=limit)
            stored = int(tssl.FeatureCache.open(out / "cache").frame_counts.sum())
            ending = f", and stopped with {stored:,} frames in its cache" * (other == limit)
            report(f"{name}, the baseline", f"{other:.0f}: {other / ours:.1f}x{ending}")


def first_page(arguments: Namespace, scratch: Path) -> None:
    """seconds from the videos of Weizmann to the page's first search, and for a search by file"""
    videos, started = arguments.data / "weizmann", time.perf_counter()
    cost("run", videos, "--out", scratch)
    with served(scratch) as server:
        server(["video=run/ido_run.avi"])
    report("`run`, `serve` and a search", f"{time.perf_counter() - started:.0f}")
    report(
        "fused R@1 and linear",
        "{r1:.1f}, {linear_top1:.1f}".format_map(
            tssl.evaluate(scratch, videos.with_suffix(".csv"))["features"]["fused"]
        ),
    )
    query = [TSSL, "retrieve", videos / "run/ido_run.avi", "--index", scratch]
    commands = [
        partial(subprocess.run, each, check=True, capture_output=True)
        for each in (query, [sys.executable, "-c", "import torch"])
    ]
    ours, importing = np.median([list(map(seconds, commands)) for _ in range(3)], axis=0)
    report("`retrieve` by file", f"{ours:.1f}: {ours / importing:.1f}x `import torch`")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--baseline", type=Path, help="the `tssl` command of another version")
    options.add_argument("--data-set", choices=("jhmdb", "jigsaws"), help="limit `whole_run` to one")
    options.add_argument("--keep", type=Path, help="a new folder that keeps the caches and runs")
    run_parts(options.parse_args(), jigsaws, engine, decoding, idle, memory, whole_run, first_page)
