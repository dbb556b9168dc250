"""The linear probe against scikit-learn, and mask propagation against a dense version of its protocol.

python benchmarks/evaluation.py DAVIS
"""

import math
import subprocess
import sys
import time
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from harness import ENCODER, parser, report, run_parts, seconds
from PIL import Image
from sklearn.linear_model import LogisticRegression

import tssl
from tssl._core.hardware import pick_device
from tssl.labelling.probe import LinearProbe
from tssl.video.sources import frame_files
from tssl.video.writer import write_video


def probe(arguments: Namespace, scratch: Path) -> None:
    """100,000 x 768, 400 classes: seconds, and accuracy on 20,000 others"""
    rng, labels = np.random.default_rng(0), np.arange(120_000) % 400
    # Synthetic, with the decaying spectrum of real tokens, and standardised.
    mixing = (rng.normal(size=(768, 768)) * np.arange(1, 769)[:, None] ** -0.5).astype(np.float32)
    centres = 0.25 * rng.standard_normal((400, 768), np.float32) * np.arange(1, 769, dtype=np.float32) ** -0.1
    features = (centres[labels] + rng.standard_normal((len(labels), 768), np.float32)) @ mixing
    features /= features.std(0)
    train, test, truth = features[:100_000], features[100_000:], np.eye(400, dtype=bool)[labels[:100_000]]
    inverse_regularisation, reference = 10 / 768, LogisticRegression(alpha=768 / 10, max_iter=1000)
    usual = seconds(lambda: reference.fit(train, labels[:100_000]))
    started = time.perf_counter()
    fitted = LinearProbe(train, truth, False, pick_device()).fit(inverse_regularisation)
    ours = time.perf_counter() - started
    report("scikit-learn", f"{usual:.1f}: {100 * reference.score(test, labels[100_000:]):.2f}%")
    right = fitted.log_probabilities(test).argmax(1) == labels[100_000:]
    report("tssl", f"{ours:.1f}: {100 * right.mean():.2f}%; {usual / ours:.1f}x")


@torch.no_grad()
def dense_rate(frames: list[Path], first: Path, scratch: Path) -> float:
    """fp32, with the whole affinity matrix. Start-up and the first frame do not count."""
    model = timm.create_model(ENCODER, pretrained=True, dynamic_img_size=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    cells = torch.cartesian_prod(torch.arange(30), torch.arange(52)).float()
    near = (torch.cdist(cells, cells, math.inf) <= 12).float()

    def tokens(path: Path) -> torch.Tensor:
        pixels = torch.from_numpy(np.array(Image.open(path).resize((832, 480), Image.BILINEAR))) / 255
        return F.normalize(
            model.forward_features(((pixels - mean) / std).permute(2, 0, 1)[None])[0, 1:], dim=1
        )

    mask = Image.open(first)
    labels = F.one_hot(torch.from_numpy(np.array(mask.resize((52, 30), Image.NEAREST))).long().ravel())
    context, started = [(tokens(frames[0]), labels.float())], time.perf_counter()
    for path in frames[1:]:
        now = tokens(path)
        affinity = (torch.exp(torch.stack([t for t, _ in context]) @ now.T / 0.1) * near).flatten(0, 1)
        affinity[affinity < affinity.topk(5, dim=0)[0][-1]] = 0
        soft = (affinity / affinity.sum(0)).T @ torch.cat([known for _, known in context])
        context = [context[0], *context[1:][-6:], (now, soft)]
        planes = F.interpolate(soft.T.view(1, -1, 30, 52), scale_factor=16, mode="bilinear")[0]
        planes -= planes.amin((1, 2), keepdim=True)
        found = (planes / planes.amax((1, 2), keepdim=True)).argmax(0).byte().numpy()
        Image.fromarray(found).resize(mask.size, Image.NEAREST).save(scratch / path.with_suffix(".png").name)
    return (len(frames) - 1) / (time.perf_counter() - started)


def _sequence(root: Path) -> tuple[Path, Path]:
    video = sorted((root / "JPEGImages/480p").iterdir())[0]
    return video, frame_files(root / "Annotations/480p" / video.name)[0]


def propagation(arguments: Namespace, scratch: Path) -> None:
    """frames per second at 480 x 832; tssl also writes the overlay and scores every frame"""
    times = []

    class Clock(tssl.Progress):
        def update(self, done: int, total: int) -> None:
            times.append(time.perf_counter())

    video, first = _sequence(arguments.davis)
    usual = dense_rate(frame_files(video)[:25], first, scratch)
    scores = tssl.propagate_masks(arguments.davis, scratch / "out", device="cpu", progress=Clock())
    ours = (len(times) - 1) / (times[-1] - times[0])
    report("dense fp32", f"{usual:.2f}")
    report("tssl", f"{ours:.2f}: {ours / usual:.1f}x; J&F {scores['jf']:.1f}")


def memory(arguments: Namespace, scratch: Path) -> None:
    """peak resident MB of propagation at a size of 128"""
    video, first = _sequence(arguments.davis)
    script = (
        "import resource, sys, tssl; tssl.propagate_masks(sys.argv[1], sys.argv[2], first=sys.argv[3], "
        "size=128); print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    frames = [frame.pixels for frame in tssl.read_frames(video)]
    for length in (80, 800):
        write_video(scratch / "video.mp4", islice(cycle(frames), length))
        peak = subprocess.check_output(
            [sys.executable, "-c", script, scratch / "video.mp4", scratch / "out", first]
        )
        report(f"{length} frames", f"{int(peak) / 1024:.0f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("davis", type=Path)
    run_parts(options.parse_args(), probe, propagation, memory)
