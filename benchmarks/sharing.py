"""tssl on a machine that it shares.

python benchmarks/sharing.py
"""

import os
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from harness import parser, report, run_parts

import tssl
from tssl.video import isolation
from tssl.video.synthetic import synthetic_clips
from tssl.video.writer import write_video

# This prints the seconds of a step, over 8 seconds of training.
TRAINING = """
import os, sys, tempfile, time
import {}
from tssl._core.progress import Progress

class Timer(Progress):
    times = []
    def start(self, label, *_):
        self.trains = label == "Training"
    def update(self, done, total):
        self.times += [time.perf_counter()] * self.trains
        if self.times and (passed := self.times[-1] - self.times[0]) > 8:
            print(passed / (len(self.times) - 1), flush=True)
            os._exit(0)

tssl.pretrain_temporal(sys.argv[1], tempfile.mkdtemp(dir=sys.argv[2]), steps=5000, progress=Timer())
"""


def trainings(_: Namespace, scratch: Path) -> None:
    """A step of the default head, alone and with two trainings at once."""
    tssl.extract(synthetic_clips(scratch / "clips") / "videos", scratch / "cache", image_size=98)
    unset = {
        name: value for name, value in os.environ.items() if not name.startswith(("GOMP", "OMP", "OPENB"))
    }
    ways = {
        "tssl": ("tssl", {}),
        "tssl, with torch imported first": ("torch, tssl", {}),
        "OpenMP's own default": ("tssl", {"GOMP_SPINCOUNT": "300000"}),
    }
    for name, (imports, variables) in ways.items():
        call = [sys.executable, "-c", TRAINING.format(imports), scratch / "cache", scratch]

        def step(_: int, call: list = call, variables: dict = variables) -> float:
            return float(subprocess.check_output(call, env=unset | variables))

        with ThreadPoolExecutor(2) as pool:
            alone, both = median(map(step, range(3))), max(pool.map(step, range(2)))
        report(name, f"{1000 * alone:.0f} ms alone, {1000 * both:.0f} ms together: {both / alone:.1f}x")


def decoders(_: Namespace, scratch: Path) -> None:
    """The peak memory of a decoder process, against that of a process that only imports torch."""
    rng = np.random.default_rng(0)
    picture = rng.integers(256, size=(135, 240, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    write_video(scratch / "hd/a.mp4", (np.roll(picture, 4 * n, 1) for n in range(50)))
    tssl.extract(scratch / "hd", scratch / "cache")
    status = "print(open('/proc/self/status').read())"
    texts = {
        "a decoder of 1080p": Path(f"/proc/{isolation._idle[-1].pid}/status").read_text(),
        "import torch": subprocess.check_output([sys.executable, "-c", f"import torch; {status}"], text=True),
    }
    for name, text in texts.items():
        report(name, f"{int(text.partition('VmHWM:')[2].split()[0]) / 1024:.0f} MB")


if __name__ == "__main__":
    run_parts(parser(__doc__).parse_args(), decoders, trainings)
