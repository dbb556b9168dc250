"""Training on pixels against plain PyTorch loops, and the cache against both.

python benchmarks/tuning.py OUT      (the folder of a finished `tssl run`, whose videos are still in place)
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import timm
import torch
from extraction import opencv_images
from harness import ENCODER, cost, parser, report, run_parts, seconds
from stage_two import PlainHead
from torchvision import transforms

import tssl
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT
from tssl.temporal.batches import derive
from tssl.temporal.model import TemporalModel
from tssl.train.collection import Collection
from tssl.train.frames import FrameObjective, cross_clip_loss, projection_head, within_clip_loss
from tssl.train.loader import Loader, augmenter
from tssl.train.loop import Schedule, Stepper
from tssl.train.settings import FrameSettings
from tssl.train.start import Start
from tssl.train.temporal import TemporalObjective
from tssl.train.trainable import unfreeze
from tssl.video.sources import Source

EACH_FRAME = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, (0.35, 0.85)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        transforms.RandomErasing(0.25),
    ]
)


def some_videos(arguments: Namespace) -> list[Source]:
    cache = tssl.FeatureCache.open(arguments.out / "cache")
    return [Source(video, cache.source(video)) for video in cache.video_ids[:: max(1, len(cache) // 64)]]


def plain_loop(sources: list[Source], batch: int, frames: int, blocks: int | None, joint: bool) -> Callable:
    """fp32, OpenCV and torchvision. A joint step has three clips of each video, and the paper's head."""
    device, rng = pick_device(), np.random.default_rng(0)
    encoder = timm.create_model(ENCODER, pretrained=True, num_classes=0)
    unfreeze(encoder, blocks)
    project, head = projection_head(encoder.num_features), PlainHead(encoder.num_features)
    optimiser = torch.optim.Adam(torch.nn.ModuleList([encoder, project, head]).to(device).parameters(), 1e-4)

    def clips(source: Source) -> torch.Tensor:
        images = list(opencv_images(source.path))
        chosen = np.sort(rng.choice(len(images), frames, replace=False))
        return torch.stack([EACH_FRAME(images[n]) for _ in range(2 + joint) for n in chosen])

    def step() -> None:
        crops = torch.cat([clips(sources[n]) for n in rng.choice(len(sources), batch, replace=False)])
        tokens = encoder(crops.to(device)).unflatten(0, (batch, -1, frames))
        first, second = project(tokens[:, :2].flatten(0, 2)).unflatten(0, (batch, 2, frames)).unbind(1)
        loss = 0.1 * cross_clip_loss(first, second, 0.1) + within_clip_loss(first, second, 0.1)
        if joint:
            targets = torch.randint(2, (batch, 8), device=device)
            loss = loss + head(tokens[:, 0], targets, tokens[:, 2], targets[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def stage_one(arguments: Namespace, scratch: Path) -> None:
    """clips per second, each 2 views of 4 frames; the same blocks learn on both sides"""
    sources, device = some_videos(arguments), pick_device()
    for name, blocks, batch in (("the last 2 blocks (default)", 2, 16), ("every block", None, 8)):
        settings, start = FrameSettings(blocks=blocks, batch=batch), Start.load({}, scratch)
        collection = Collection(sources, start.spec, None, SILENT)
        plain = plain_loop(sources, batch, settings.frames, blocks, False)
        with Loader(collection, augmenter(224, start.spec.settings.augmentation), device) as loader:
            task = FrameObjective(start, loader, settings)
            stepper, numbers = Stepper(task, Schedule.of(settings, 1), device), count()
            stepper(next(numbers), 1e-5)
            times, task.loader.waited = [], 0.0
            for _ in range(2):
                times.append([seconds(lambda s=stepper, n=numbers: s(next(n), 1e-5), 4), seconds(plain)])
            ours, usual = np.min(times, axis=0)
            waited = task.loader.waited / (4 * np.sum(times, axis=0)[0])
        report(
            name,
            f"{batch / ours:.2f} against {batch / usual:.2f}: {usual / ours:.1f}x; data wait {waited:.1%}",
        )


def cache_against_joint(arguments: Namespace, scratch: Path) -> None:
    """videos per second with the paper's head, and the total with extraction"""
    cache, device = tssl.FeatureCache.open(arguments.out / "cache"), pick_device()
    joint = 4 / seconds(plain_loop(some_videos(arguments), 4, 8, None, True), 2)
    settings = derive(tssl.TemporalSettings.of({"preset": "paper"}), cache, cache.video_ids)
    task = TemporalObjective(
        TemporalModel(cache.dim, settings).to(device), cache, {"train": cache.video_ids}, device
    )
    cached = settings.batch / seconds(
        partial(Stepper(task, Schedule.of(settings, 1), device), 0, 1e-4), 9, True
    )
    report("a plain fp32 joint step", f"{joint:.3f}")
    report("a step on the cache", f"{cached:.0f}: {cached / joint:,.0f}x")
    renamed = [Source(f"again/{source.id}", source.path) for source in some_videos(arguments)[::2]]
    done = tssl.extract(renamed, scratch / "cache", like=cache.path)
    each = done.seconds / len(renamed)
    report("80 epochs, with extraction", f"{80 / joint / (each + 80 / cached):.0f}x")
    report("the cache breaks even at epoch", f"{each / (1 / joint - 1 / cached):.2f}")


def memory(arguments: Namespace, scratch: Path) -> None:
    """peak GB of two joint steps with the paper's preset; a ViT of one block shows the batch's part"""
    cache, videos = tssl.FeatureCache.open(arguments.out / "cache"), scratch / "videos.txt"
    for size, depth, batch in (
        ("base", 1, 2),
        ("base", 1, 128),
        ("base", 12, arguments.batch),
        ("large", 24, arguments.batch),
    ):
        name = f"{size}, depth {depth}, batch {batch}"
        videos.write_text("\n".join(str(cache.source(video)) for video in cache.video_ids[:batch]))
        model = timm.create_model(f"vit_{size}_patch16_224", num_classes=0, depth=depth)
        timm.models.save_for_hf(model, scratch / name, safe_serialization=True)
        options = ["--encoder", scratch / name, "--preset", "paper", "--steps", "2", "--set", "holdout=0"]
        took, peak = cost("pretrain-joint", videos, "--out", scratch / f"{name}.out", *options)
        report(name, f"{peak / 1024:.1f}, in {took:.0f} s")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("out", type=Path)
    options.add_argument("--batch", type=int, default=2)
    run_parts(options.parse_args(), stage_one, cache_against_joint, memory)
