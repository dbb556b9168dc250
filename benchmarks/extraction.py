"""DINO on every frame, against the usual loop. Decoding and writing count, and start-up does not.

python benchmarks/extraction.py SHORT_CLIPS_FOLDER --large A_1080P_VIDEO
"""

import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import timm
import torch
from harness import ENCODER, parser, report, run_parts, seconds
from PIL import Image

import tssl
from tssl._core import hardware
from tssl._core.progress import SILENT
from tssl.engines.base import Engine
from tssl.extraction.embedder import stored_engine
from tssl.video.sources import Source, find_videos

LONG_JOB = 10**6
EVERY_FRAME = {"encoder": ENCODER, "flow": False}


def spread(folder: Path, count: int) -> list[Source]:
    sources = find_videos(folder)
    return sources[:: max(1, len(sources) // count)][:count]


@cache
def timm_model(name: str = ENCODER) -> tuple[Any, Any]:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def opencv_images(path: Path) -> Iterator[Image.Image]:
    capture = cv2.VideoCapture(str(path))
    while (read := capture.read())[0]:
        yield Image.fromarray(cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB))


def usual_loop(
    path: Path, scratch: Path, batch: int, bf16: bool = False, limit: int | None = None
) -> np.ndarray:
    model, transform = timm_model()
    images, tokens = islice(opencv_images(path), limit), []
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        while crops := [transform(image) for image in islice(images, batch)]:
            tokens.append(model(torch.stack(crops)).float().numpy())
    np.save(scratch / "tokens.npy", joined := np.concatenate(tokens))
    return joined


def loop_rate(sources: list[Source], scratch: Path, **options: Any) -> float:
    started = time.perf_counter()
    return sum(len(usual_loop(s.path, scratch, **options)) for s in sources) / (time.perf_counter() - started)


def as_long_job(sources: list[Source], out: Path, **options: Any) -> Any:
    """Extract with the engine that `auto` gives a large collection, however few videos are timed."""
    with mock.patch("tssl.engines.choice.MIN_CROPS_TO_CONVERT", 0):
        return tssl.extract(sources, out, **{"device": "cpu"} | options)


def rate(result: Any) -> float:
    return result.crops / result.seconds


def rate_like(like: Path, sources: list[Source], turn: int) -> float:
    renamed = [Source(f"again/{source.id}", source.path) for source in sources]  # so that nothing is copied
    return rate(as_long_job(renamed, like.with_name(f"{like.name}{turn}"), like=like))


def engine_rate(engine: Engine, size: int = 224, count: int = 400) -> float:
    crops = torch.randint(256, (count, size, size, 3), dtype=torch.uint8)
    engine.embed_all(crops[:8])
    return count / seconds(lambda: engine.embed_all(crops))


def throughput(arguments: Namespace, scratch: Path) -> None:
    """crops per second on the same clips, and the cosine of view 0 to the usual loop's tokens"""
    sources = spread(arguments.videos, arguments.clips)
    usual_loop(sources[0].path, scratch, 8, limit=8)
    batch = max((1, 4, 8, 32), key=lambda size: loop_rate(sources[:1], scratch, batch=size))
    native = hardware.has_bf16(torch.device("cpu"))
    expected = np.concatenate([usual_loop(source.path, scratch, batch) for source in sources])
    contenders: dict[str, Callable[[int], float]] = {
        f"usual loop, fp32, its best batch ({batch})": lambda _: loop_rate(
            sources[::4], scratch, batch=batch
        ),
        "usual loop, bf16 autocast": lambda _: loop_rate(
            sources[::4], scratch, batch=batch, bf16=True, limit=None if native else 1
        ),
    }
    for precision in ("auto", "fp32", *["bf16"] * native):
        cache = as_long_job(
            sources, scratch / precision, views=1, fit="crop", precision=precision, **EVERY_FRAME
        ).cache
        tokens = np.concatenate([cache.tokens(source.id)[:, 0] for source in sources])
        cosine = torch.cosine_similarity(torch.tensor(tokens).float(), torch.tensor(expected))
        name = f"tssl {precision} ({cache.spec.settings.precision})"
        report(name, f"cosine mean {cosine.mean():.4f}, lowest {cosine.min():.4f}")
        contenders[name] = partial(rate_like, cache.path, sources if precision == "auto" else sources[::2])
    # In turns, so that a machine whose speed wanders treats all alike.
    rates = np.array([[measure(turn) for measure in contenders.values()] for turn in range(3)])
    for name, own in zip(contenders, rates.T, strict=True):
        fp32, bf16 = np.median(own[:, None] / rates[:, :2], axis=0)
        spread_text = f"{np.median(own):.1f} ({own.min():.1f} to {own.max():.1f})"
        report(name, f"{spread_text}: {fp32:.2f}x fp32, {bf16:.2f}x bf16")
    weights = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / seconds(lambda: weights.numpy() @ weights.numpy(), 5, warm=True) / 1e9
    report("for scale: a large fp32 matrix product", f"{peak:.0f} GFLOP/s; a crop is 8.6 GFLOP")


def overhead(arguments: Namespace, scratch: Path) -> None:
    """crops per second as a share of the engine's own rate, with 2 views"""
    first = as_long_job(spread(arguments.videos, 8), scratch / "first", frame_step=16, **EVERY_FRAME).cache
    engine = stored_engine(first.spec, first.path / "settings", LONG_JOB, torch.device("cpu"), SILENT)
    inputs = {
        "200 short clips": (spread(arguments.videos, 200), 1),
        "the same, cut to 1 to 3 frames each": (spread(arguments.videos, 200), 16),
        "1080p": ([Source(str(copy), arguments.large) for copy in range(6)], 1),
    }
    for number, (name, (sources, step)) in enumerate(inputs.items()):
        options = {"frame_step": step, "precision": first.spec.settings.precision} | EVERY_FRAME
        before = engine_rate(engine)
        real = rate(as_long_job(sources, scratch / str(number), **options))
        own = (before + engine_rate(engine)) / 2
        report(name, f"{real:.1f}: {real / own:.0%} of {own:.1f}")


def startup(arguments: Namespace, scratch: Path) -> None:
    """seconds from starting Python to the first frame, with the weights on disk"""
    script = (
        "import os, sys, tssl\n"
        "class Stop(tssl.Progress):\n"
        "    def start(self, *_): os._exit(0)\n"
        "tssl.extract(*sys.argv[1:3], **eval(sys.argv[3]), progress=Stop())"
    )
    for name, options in (("the default", {}), ("DINO on every frame", EVERY_FRAME)):
        times = []
        for turn in range(3):
            out = scratch / f"{name} {turn}"
            command = [sys.executable, "-c", script, arguments.videos, out, repr(options)]
            times.append(seconds(partial(subprocess.run, command, check=True)))
        trial = "{precision}, cosine {cosine:.4f}".format(**tssl.FeatureCache.open(out).trials[-1])
        report(name, f"{np.median(times):.1f} ({min(times):.1f} to {max(times):.1f}); {trial}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("videos", type=Path)
    options.add_argument("--large", type=Path, required=True)
    options.add_argument("--clips", type=int, default=16, help="how many clips the throughput is timed on")
    run_parts(options.parse_args(), throughput, overhead, startup)
