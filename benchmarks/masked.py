"""BEVT: a step against plain PyTorch, and what a short run on JHMDB gives. A rerun resumes.

python benchmarks/masked.py DATA --out FOLDER

DATA holds jhmdb/videos and jhmdb/split1.csv.
"""

import copy
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from extraction import opencv_images
from harness import parser, report, run_parts, seconds
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d
from torchvision.transforms import v2

import tssl
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT
from tssl.bevt.masks import tube_mask
from tssl.bevt.pretrain import make_streams
from tssl.bevt.settings import MaskedSettings
from tssl.bevt.targets import choose_tokenizer
from tssl.bevt.tasks import TwoStreams
from tssl.encoders.info import BACKBONE_ENCODERS
from tssl.encoders.video.loading import as_backbone
from tssl.encoders.video.windows import WindowAttention
from tssl.train.collection import Collection
from tssl.train.loop import Schedule, Stepper
from tssl.train.start import Start
from tssl.video.sources import Source, find_videos

CROP = v2.Compose([v2.RandomResizedCrop(224, (0.35, 0.85)), v2.RandomHorizontalFlip()])


def plain_loop(streams: TwoStreams, sources: list[Source], settings: MaskedSettings) -> Callable:
    """fp32 throughout, torchvision's attention and crops, and tokens and logits at every position."""
    device, rng = pick_device(), np.random.default_rng(0)
    model, tokenizer = copy.deepcopy(streams.model), copy.deepcopy(streams.video.tokenizer.module).to(device)
    for module in model.modules():
        if isinstance(module, WindowAttention):
            module.__class__ = ShiftedWindowAttention3d
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # timm's default, and the faster in fp32
    backbone, optimiser = model.encoder, torch.optim.AdamW(model.parameters(), 1e-5)

    def clip(source: Source, frames: int) -> torch.Tensor:
        images = list(opencv_images(source.path))
        chosen = [v2.functional.pil_to_tensor(images[n]) for n in np.sort(rng.choice(len(images), frames))]
        return CROP(torch.stack(chosen)).permute(0, 2, 3, 1)

    def loss(stream: torch.nn.Module, batch: int, frames: int) -> torch.Tensor:
        clips = torch.stack([clip(sources[n], frames) for n in rng.choice(len(sources), batch)]).to(device)
        patches = backbone.patches(clips)
        masks = [tube_mask(rng, patches.shape[1], backbone.grid, settings.mask_share) for _ in clips]
        mask = torch.from_numpy(np.stack(masks)).to(device)
        hidden = F.interpolate(mask.float(), patches.shape[2:4])[..., None]
        maps = backbone.maps(patches * (1 - hidden) + stream.mask_token * hidden)
        rows = stream.rows(maps, torch.ones_like(mask))
        logits = stream.classify(rows).view(*mask.shape, frames // mask.shape[1], -1)
        with torch.no_grad():
            tokens = tokenizer(clips.flatten(0, 1)).view(*mask.shape[:2], -1, *mask.shape[2:]).movedim(2, -1)
        return F.cross_entropy(logits[mask].flatten(0, 1), tokens[mask].flatten())

    def step() -> None:
        optimiser.zero_grad()
        images, clips = (
            loss(model.image, settings.image_batch, 1),
            loss(model.video, settings.batch, backbone.frames),
        )
        (images + settings.video_weight * clips).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimiser.step()

    return step


def step(arguments: Namespace, scratch: Path) -> None:
    """clips per second in a joint step with the defaults, decoding and tokenizing included"""
    sources, device, settings = (
        find_videos(arguments.data / "jhmdb/videos")[::29],
        pick_device(),
        MaskedSettings(anchor_weight=0),  # which the plain loop lacks
    )
    for kind in arguments.backbone:
        start = Start.load({"backbone": kind}, scratch)
        videos = Collection(sources, start.spec, None, SILENT)
        backbone = as_backbone(start.encoder)
        tokenizer, _ = choose_tokenizer(None, backbone, settings, device, SILENT)
        with make_streams(backbone, tokenizer, videos, videos, settings, scratch / "codebook") as streams:
            plain, numbers = plain_loop(streams, sources, settings), count()
            stepper = Stepper(
                streams, replace(Schedule.of(settings, 1), clip_norm=settings.clip_norm), device
            )
            stepper(next(numbers), 1e-5)
            turns = [
                [seconds(lambda s=stepper, n=numbers: s(next(n), 1e-5), 3), seconds(plain)] for _ in range(3)
            ]
        ours, usual = settings.batch / np.median(turns, axis=0)
        ratios = ", ".join(f"{theirs / own:.1f}" for own, theirs in turns)
        report(kind, f"{ours:.2f} against {usual:.2f}: {ours / usual:.1f}x (by turn {ratios})")


def jhmdb(arguments: Namespace, scratch: Path) -> None:
    """the default run on split 1's train videos; then R@1 / linear of its clip features, before and after"""
    videos, table = arguments.data / "jhmdb/videos", arguments.data / "jhmdb/split1.csv"
    for kind in arguments.backbone:
        for name, options in (("trained", {"steps": arguments.steps}), ("inflated", {"steps": 0})):
            out = arguments.out / f"{kind}-{name}"
            started = time.monotonic()
            model = tssl.pretrain_masked(videos, out / "model", dataset=table, backbone=kind, **options)
            minutes = (time.monotonic() - started) / 60
            extraction = tssl.extract(videos, out / "cache", encoder=model.video)
            scores = tssl.evaluate(extraction.cache, table)["features"]["static"]
            report(f"{kind}, {name}", f"{scores['r1']:.1f} / {scores['linear_top1']:.1f}")
            report("  minutes to train, and to extract", f"{minutes:.1f}, {extraction.seconds / 60:.1f}")
            report("  on held-out videos", ", ".join(f"{k} {v:.1f}" for k, v in model.kept["unseen"].items()))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--out", type=Path, required=True, help="models and caches are kept here")
    options.add_argument("--backbone", nargs="+", choices=BACKBONE_ENCODERS, default=list(BACKBONE_ENCODERS))
    options.add_argument("--steps", type=int, help="instead of the default's")
    run_parts(options.parse_args(), step, jhmdb)
