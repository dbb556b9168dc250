"""Large synthetic caches, and each command at ten times its usual input.

python benchmarks/scale.py [--only PART ...]        (it writes 12 GB of temporary files; Linux)
"""

import os
import re
import shutil
import subprocess
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import timm
import torch
from harness import TSSL, cost, parser, report, run_parts, seconds

import tssl
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.cache.writer import CacheWriter, create_cache
from tssl.encoders.info import EncoderInfo
from tssl.temporal.batches import derive
from tssl.temporal.model import TemporalModel
from tssl.train.loop import Schedule, Stepper
from tssl.train.temporal import TemporalObjective
from tssl.video.sources import find_videos

SPEC = CacheSpec(ExtractSettings(precision="fp32"), EncoderInfo("", "", 384, "cls", 224, 1, "", "", [], []))


def synthetic(path: Path, videos: int, frames: int) -> Path:
    """100 classes of random walks, with a table beside the cache."""
    rng = np.random.default_rng(0)
    walks = (0.2 * rng.standard_normal((997, frames, 1, 384), np.float32).cumsum(1)).repeat(2, 2)
    centres, pool = rng.standard_normal((100, 384), np.float32), torch.from_numpy(walks)
    create_cache(path, SPEC, [])
    with CacheWriter(path, SPEC) as writer, path.with_suffix(".csv").open("w") as table:
        print("video,label,split", file=table)
        for number in range(videos):
            video, look = (
                f"class{number % 100}/{number:011}_000010_000020.mp4",
                rng.standard_normal(384, np.float32),
            )
            walk = pool[number % 997] * torch.from_numpy(look).sign()  # no two videos move alike
            tokens = (walk + torch.from_numpy(0.3 * centres[number % 100] + look)).half().numpy()
            writer.begin(
                video, 0, 0, f"/data/kinetics/{video}", "1234567:1700000000000000000", f"{number:016}"
            )
            writer.add(video, tokens, np.arange(frames) / 30, ends=True)
            print(video, number % 100, "train" if number // 100 % 4 else "test", sep=",", file=table)
    return path


def step_milliseconds(cache: tssl.FeatureCache, steps: int) -> float:
    settings, cpu, numbers = (
        derive(tssl.TemporalSettings(), cache, cache.video_ids),
        torch.device("cpu"),
        count(),
    )
    task = TemporalObjective(TemporalModel(cache.dim, settings), cache, {"train": cache.video_ids}, cpu)
    stepper = Stepper(task, Schedule.of(settings, 1), cpu)
    return 1000 * seconds(lambda: stepper(next(numbers), 1e-4), steps, warm=True)


def private_megabytes() -> float:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def kinetics(arguments: Namespace, scratch: Path) -> None:
    """240,000 videos of 30 frames against 1,000"""
    small, large = (synthetic(scratch / str(videos), videos, 30) for videos in (1000, 240_000))
    report("opening it", f"{seconds(partial(tssl.FeatureCache.open, large), 3):.2f} s")
    caches = [tssl.FeatureCache.open(path) for path in (small, large)]
    few, many = np.min([[step_milliseconds(cache, 60) for cache in caches] for _ in range(2)], axis=0)
    report("a step", f"{many:.1f} ms against {few:.1f}: {many / few:.2f}x")
    del caches
    for chunk in large.glob("parts/*/*/c.*"):  # out of the page cache
        with chunk.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold = step_milliseconds(cache := tssl.FeatureCache.open(large), 40)
    report("a step from a cold disk", f"{cold:.1f} ms")
    report(
        f"private memory, beside {cache.info()['bytes'] / 1e9:.1f} GB of tokens",
        f"{private_megabytes():.0f} MB",
    )


def rerun(arguments: Namespace, scratch: Path) -> None:
    """`tssl extract` with nothing to do, on 10,000 videos"""
    (videos := scratch / "videos").mkdir()
    for number in range(10_000):
        (videos / f"{number}.mp4").write_text(str(number))
    create_cache(scratch / "cache", SPEC, [])  # its encoder does not exist, so it cannot be loaded
    with CacheWriter(scratch / "cache", SPEC) as writer:
        for source in find_videos(videos):
            writer.begin(source.id, 0, 0, str(source.path), source.stamp(), source.digest())
            writer.add(source.id, np.ones((1, 2, 384)), np.zeros(1), ends=True)
    command = [TSSL, "extract", videos, "--out", scratch / "cache"]
    report("the whole command", f"{seconds(partial(subprocess.check_output, command), 3):.2f} s")


def tenfold(arguments: Namespace, scratch: Path) -> None:
    """seconds and peak MB at 1,000 and 10,000 videos of 40 frames (for extract 90 and 900, at 32 px)"""
    tiny = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    timm.models.save_for_hf(tiny, scratch / "encoder", safe_serialization=True)
    clips, results = tssl.synthetic_clips(scratch / "clips") / "videos", {}
    for size in (1, 10):
        (out := scratch / f"{size}x").mkdir()
        cache, head = synthetic(out / "cache", 1000 * size, 40), ["--head", out / "head"]
        for copy in range(size):
            shutil.copytree(clips, out / "videos" / str(copy))
        commands = {
            "extract": [
                out / "videos",
                "--out",
                out / "real",
                "--encoder",
                scratch / "encoder",
                "--precision",
                "fp32",
            ],
            "pretrain-temporal": [cache, "--out", out / "head", "--steps", "100"],
            "index": [cache, *head, "--out", out / "index"],
            "retrieve": ["class0/00000000000_000010_000020.mp4", "--index", out / "index"],
            "evaluate": [cache, *head, "--dataset", out / "cache.csv", "--json"],
            "duplicates": [cache],
            "export": [cache, "--out", out / "tokens.h5"],
            "import": [out / "tokens.h5", "--out", out / "imported"],
            "verify": [cache],
        }
        for name, rest in commands.items():
            results.setdefault(name, []).append(cost(name, *rest))
    for name, ((short, low), (long, high)) in results.items():
        report(name, f"{short:.1f} to {long:.1f} s: {long / short:.1f}x; {low:.0f} to {high:.0f} MB")


if __name__ == "__main__":
    run_parts(parser(__doc__).parse_args(), kinetics, rerun, tenfold)
