"""Reading clips, training steps and command latency, on the folder of a finished `tssl run`.

python benchmarks/stage_two.py OUT
"""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import zarr
from harness import parser, report, run_parts, seconds
from torch import Tensor, nn

import tssl
from tssl._core.hardware import pick_device
from tssl.temporal.batches import derive
from tssl.temporal.model import TemporalModel
from tssl.train.loop import Schedule, Stepper
from tssl.train.temporal import TemporalObjective


def clips(arguments: Namespace, scratch: Path) -> None:
    """random 8-frame clips per second, in batches of 256, from the page cache"""
    cache, rng = tssl.FeatureCache.open(arguments.out / "cache"), np.random.default_rng(0)
    everything = np.concatenate([cache.tokens(video) for video in cache.video_ids])
    # zarr at its best for this job: uncompressed, in chunks about one clip long.
    array = zarr.create_array(scratch / "a", data=everything, chunks=(64, 1, cache.dim), compressors=None)
    starts = np.cumsum(cache.frame_counts) - cache.frame_counts
    videos = rng.integers(len(cache), size=256)
    frames = np.sort(rng.integers(np.minimum(cache.frame_counts[videos], 32)[:, None], size=(256, 8)))
    rows = starts[videos, None] + frames
    np.testing.assert_array_equal(cache.gather(videos[:, None], frames, 0)[0], array.oindex[rows[0], 0])
    each = 256 / seconds(lambda: [array.oindex[clip, 0] for clip in rows], 3, warm=True)
    group_crops = 256 / seconds(lambda: array.oindex[rows.ravel(), 0], 3, warm=True)
    ours = 256 / seconds(lambda: cache.gather(videos[:, None], frames, 0), 200, warm=True)
    report("zarr, a call for each clip", f"{each:,.0f}")
    report("zarr, a call for each batch", f"{group_crops:,.0f}")
    report(
        f"tssl, over {cache.info()['parts']} parts",
        f"{ours:,.0f}: {ours / each:.0f}x and {ours / group_crops:.0f}x",
    )


class PlainHead(nn.Module):
    """The paper's head as one would first write it. It gives the sum of the two losses."""

    def __init__(self, dim: int, skips: int = 3) -> None:
        super().__init__()
        self.reduce, self.positions = nn.Linear(dim, 512), nn.Embedding(8, 512)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True), 6
        )
        self.ofl, self.tsp = nn.Linear(512, 1), nn.Linear(512, skips)

    def forward(self, ofl: Tensor, replaced: Tensor, tsp: Tensor, skips: Tensor) -> Tensor:
        first, second = (self.encoder(F.gelu(self.reduce(x)) + self.positions.weight) for x in (ofl, tsp))
        loss = F.binary_cross_entropy_with_logits(self.ofl(first)[..., 0], replaced.float())
        return loss + F.cross_entropy(self.tsp(second.diff(dim=1)).mT, skips)


def plain_step(task: TemporalObjective, device: torch.device) -> Callable[[], None]:
    """fp32 and PyTorch's Adam, on a ready batch."""
    head, batch = PlainHead(task.cache.dim).to(device), task.batches.batch(0)
    optimiser = torch.optim.Adam(head.parameters(), 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        head(batch.ofl.tokens, batch.ofl.targets, batch.tsp.tokens, batch.tsp.targets).backward()
        optimiser.step()

    return step


def steps(arguments: Namespace, scratch: Path) -> None:
    """milliseconds for a training step"""
    cache, device = tssl.FeatureCache.open(arguments.out / "cache"), pick_device()
    for preset, repeats in (("default", 50), ("paper", 3)):
        settings = derive(tssl.TemporalSettings.of({"preset": preset}), cache, cache.video_ids)
        network = TemporalModel(cache.dim, settings).to(device)
        task = TemporalObjective(network, cache, {"train": cache.video_ids}, device)
        one_step = partial(Stepper(task, Schedule.of(settings, 1), device), 0, 1e-4)
        step = seconds(one_step, repeats, warm=True)
        data = seconds(partial(task.batches.batch, 0), 50, warm=True)
        report(f"{preset} head", f"{1000 * step:.1f}, of which {data / step:.1%} samples and reads clips")
    plain = plain_step(task, device)
    ours, usual = np.median([[seconds(one_step, 3), seconds(plain)] for _ in range(5)], axis=0)  # in turns
    report(
        "paper head against a plain fp32 loop",
        f"{1000 * ours:.0f} and {1000 * usual:.0f}: {usual / ours:.2f}x",
    )


def latency(arguments: Namespace, scratch: Path) -> None:
    """seconds for a whole command, the median of 5"""
    tssl_command, index = Path(sys.executable).with_name("tssl"), arguments.out / "index"
    cache = tssl.FeatureCache.open(arguments.out / "cache")
    video = cache.video_ids[0]
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "tssl --help": [tssl_command, "--help"],
        "tssl info": [tssl_command, "info", cache.path],
        "tssl retrieve ID": [tssl_command, "retrieve", video, "--index", index],
        "tssl retrieve FILE": [tssl_command, "retrieve", cache.source(video), "--index", index],
    }
    times = {}
    for name, command in commands.items():
        times[name] = seconds(partial(subprocess.check_output, command), 1 if "FILE" in name else 5)
        report(name, f"{times[name]:.2f}: {times[name] / times['import torch']:.2f}x")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("out", type=Path)
    run_parts(options.parse_args(), clips, steps, latency)
