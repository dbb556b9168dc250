"""SIGKILL at random moments of extraction, compaction, training and indexing.

python benchmarks/kills.py [--kills 100]

Each run is a fork of this process, so that kills land in the work and not in imports. Stages store their
work every few milliseconds here, so that many land in a write.
"""

import argparse
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import timm
import torch

import tssl
from tssl._core import artefact
from tssl.encoders.video import loading  # noqa: F401
from tssl.engines import choice
from tssl.extraction import pipeline  # noqa: F401
from tssl.search import builder, store
from tssl.train import temporal  # noqa: F401
from tssl.video.synthetic import write_motion_clips

artefact.SAVE_SECONDS = 0.02
store.TRAINING_ROWS, builder._VIDEOS_AT_ONCE, choice.MIN_CROPS_TO_CONVERT = 8, 2, 10**9
torch.optim.AdamW([torch.zeros(1)])  # its first use imports for a second


def forked(work: Callable[[], object], kill_after: float | None = None) -> bool:
    """Whether the work finished."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), "a stage failed"
    return status == 0


def stages(scratch: Path, out: Path) -> dict[str, Callable[[], object]]:
    cache, head = out / "cache", out / "head"
    return {
        "extract": lambda: tssl.extract(scratch / "clips/videos", cache, encoder=scratch / "encoder"),
        "compact": lambda: tssl.compact(cache),
        "train": lambda: tssl.pretrain_temporal(cache, head, steps=20, width=32, batch=8, holdout=0),
        "index": lambda: tssl.build_index(cache, out / "index", head, window=0.4),
    }


def check(out: Path, clean: Path, finished: bool) -> None:
    """Whatever is visible equals the clean run's, and at the end everything is."""
    expected = tssl.FeatureCache.open(clean / "cache")
    if (out / "cache/settings").exists() or finished:
        cache = tssl.FeatureCache.open(out / "cache")
        assert tssl.verify(cache.path).sound
        for stream, video in product(cache.spec.streams, cache.video_ids):
            assert (cache.reader(stream).rows(video) == expected.reader(stream).rows(video)).all(), stream
        assert cache.video_ids == expected.video_ids or not finished

    def head() -> None:
        ours, theirs = (tssl.Head.load(run / "head").manifest for run in (out, clean))
        assert (ours["weights"], ours["readout"]) == (theirs["weights"], theirs["readout"])

    def index() -> None:
        for moments in (False, True):
            query = partial(tssl.retrieve, expected.video_ids[0], k=99, moments=moments)
            assert query(out / "index") == query(clean / "index")

    for compare in (head, index):
        try:
            compare()
        except tssl.TsslError as error:
            assert not finished and "damaged" not in str(error)  # noqa: PT017, PT018


def main(kills: int, scratch: Path) -> None:
    def prepare() -> None:
        write_motion_clips(scratch / "clips", per_class=2, frames=20)
        tiny = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
        timm.models.save_for_hf(tiny, scratch / "encoder", safe_serialization=True)

    forked(prepare)
    clean, lengths, rng, landed = scratch / "clean", {}, random.Random(0), Counter[str]()
    for name, work in stages(scratch, clean).items():
        started = time.perf_counter()
        forked(work)
        lengths[name] = time.perf_counter() - started
    while landed.total() < kills:
        out = Path(tempfile.mkdtemp(dir=scratch))
        for name, work in stages(scratch, out).items():
            for _ in range(2):
                landed[name] += not forked(work, rng.uniform(0.1, 1) * lengths[name])
                forked(lambda out=out: check(out, clean, False))
            forked(work)
        forked(lambda out=out: check(out, clean, True))
    print(f"{landed.total()} kills {dict(landed)}: nothing corrupt, and every result equal to a clean run")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--kills", type=int, default=100)
    with tempfile.TemporaryDirectory() as folder:
        main(options.parse_args().kills, Path(folder))
