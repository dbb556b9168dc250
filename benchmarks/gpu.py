"""Check each CUDA path against the CPU, and time it. Nothing is downloaded: models and videos are generated.

python benchmarks/gpu.py

It exits with 1 if a check fails. `--device cpu` tries the script itself on a machine without a GPU.
"""

import json
import subprocess
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from extraction import opencv_images, rate
from harness import TSSL, machine, parser, report, seconds
from PIL import Image
from tuning import EACH_FRAME

import tssl
from tssl._core.limits import core_count
from tssl._core.progress import SILENT
from tssl.search import store
from tssl.train.collection import Collection
from tssl.train.frames import FrameObjective, cross_clip_loss, projection_head, within_clip_loss
from tssl.train.loader import Loader, augmenter
from tssl.train.loop import Schedule, Stepper
from tssl.train.settings import FrameSettings
from tssl.train.start import Start
from tssl.video.sources import Source, find_videos
from tssl.video.synthetic import write_motion_clips

TINY = {
    "vit_tiny_patch16_224": {"img_size": 64, "patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "embed_dim": 16,
        "depths": [2, 2, 2],
        "num_heads": [1, 2, 4],
        "window_size": 4,
    },
}
failures: list[str] = []


def saved(folder: Path, architecture: str, **arguments: Any) -> str:
    torch.manual_seed(0)
    model, size = timm.create_model(architecture, num_classes=0, **arguments), arguments.get("img_size", 224)
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, size, size), "num_classes": 0}
    timm.models.save_for_hf(model, folder / architecture, model_args=arguments, safe_serialization=True)
    return str(folder / architecture)


def last_loss(folder: Path) -> list[float]:
    return [json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["train"]["loss"]]


def check(arguments: Namespace, name: str, work: Callable[[str, Path], Any], tolerance: float) -> None:
    """Run `work(device, folder)` on both devices. Its numbers may differ by this share of their norm."""
    if arguments.only and name not in arguments.only:
        return
    results, times = [], []
    try:
        for device in ("cpu", arguments.device):
            with tempfile.TemporaryDirectory() as folder:
                times.append(
                    seconds(
                        lambda device=device: results.append(
                            np.asarray(work(device, Path(folder, "out")), float)
                        )
                    )
                )
        error = np.linalg.norm(results[1] - results[0]) / np.linalg.norm(results[0])
        text = f"differs by {error:.4f} (at most {tolerance}); {times[0]:.1f} s, then {times[1]:.1f} s"
    except Exception:  # the other paths are still checked
        error, text = np.inf, traceback.format_exc()
    failures.extend([] if error <= tolerance else [name])
    report(f"{name}: {'ok' if error <= tolerance else 'FAILED'}", text)


def paths(arguments: Namespace, scratch: Path) -> None:
    write_motion_clips(scratch, per_class=4, frames=40, size=96)
    videos, table = scratch / "videos", scratch / "dataset.csv"
    vit, swin = (saved(scratch, architecture, **shape) for architecture, shape in TINY.items())
    cache = tssl.extract(videos, scratch / "cache", encoder=vit, precision="fp32", device="cpu").cache
    quick = {"steps": 6, "batch": 4, "keep": "last"}

    def rows(precision: str, stream: str, view: Any, device: str, out: Path) -> np.ndarray:
        precision = "fp32" if device == "cpu" else precision
        made = tssl.extract(videos, out, encoder=vit, views=2, precision=precision, device=device).cache
        found = np.concatenate([made.reader(stream).rows(video)[:, view] for video in made.video_ids])
        return found - found.astype(float).mean(0)  # what all frames share would hide an error

    def loss(train: Callable[..., Any], options: dict[str, Any], device: str, out: Path) -> float:
        return train(videos, out, device=device, **quick | options).kept["train"]["loss"]

    def head(device: str, out: Path) -> list[float]:
        return last_loss(tssl.pretrain_temporal(cache, out, steps=20, device=device).path)

    def scores(device: str, out: Path) -> list[float]:
        run = tssl.run(videos, out, dataset=table, encoder=vit, precision="fp32", steps=0, device=device)
        query = run.index.embed(videos / run.index.video_ids[0]) @ run.index.vector(run.index.video_ids[0])
        return [100 * query, *(run.scores["features"]["fused"][name] for name in ("r1", "linear_top1"))]

    def finetuned(device: str, out: Path) -> list[float]:
        tssl.finetune(videos, table, out, encoder=vit, device=device, **quick)
        chances = tssl.classify(videos, out, device=device).chances
        return [chance for video in sorted(chances) for _, chance in sorted(chances[video].items())]

    def masks(device: str, out: Path) -> np.ndarray:
        Image.fromarray(np.pad(np.full((48, 48), 1, np.uint8), 24)).save(mask := scratch / "mask.png")
        tssl.propagate_masks(
            videos / cache.video_ids[0], out, first=mask, encoder=vit, size=96, device=device
        )
        return np.array([np.asarray(Image.open(path)) for path in sorted(out.glob("*/*.png"))[:4]])

    def search(exact: bool, device: str, _: Path) -> np.ndarray:
        vectors = np.random.default_rng(0).normal(size=(50_000, 256)).astype(np.float32)
        index = (
            store.VectorStore.over(vectors[:0]) if exact else store.VectorStore.trained(vectors, len(vectors))
        )
        index.add(vectors)
        index.device = device
        found = index.search(vectors[:4000], 10, 16)[0]
        assert device == "cpu" or index._on_gpu is not None, "FAISS cannot use this GPU"
        return found

    def ranks(device: str, out: Path) -> list[float]:
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node",
            "2",
            "--no-python",
        ]
        training = "pretrain-temporal", cache.path, "--out", out, "--set", "steps=20", "--device", device
        subprocess.run([*launch, TSSL, *training], check=True, capture_output=True)
        return last_loss(out)

    masked = {"vocabulary": 8, "frames": 4, "image_batch": 8}
    checks = {
        "fp32": (partial(rows, "fp32", "tokens", 0), 0.05),
        "fp16": (partial(rows, "fp16", "tokens", 0), 0.1),
        "crops": (partial(rows, "fp32", "tokens", 1), 0.2),
        "moving": (partial(rows, "fp16", "moving", slice(None)), 0.05),
        "head": (head, 0.05),
        "run": (scores, 0.1),
        "frames": (
            partial(loss, tssl.pretrain_frames, {"encoder": vit, "blocks": 1, "min_cosine": -1}),
            0.05,
        ),
        "joint": (partial(loss, tssl.pretrain_joint, {"encoder": vit, "blocks": 1, "min_cosine": -1}), 0.05),
        "timesformer": (partial(loss, tssl.pretrain_masked, {"encoder": vit} | masked), 0.1),
        "swin": (partial(loss, tssl.pretrain_masked, {"encoder": swin} | masked), 0.1),
        "finetune": (finetuned, 0.1),
        "masks": (masks, 0.3),
        "faiss": (partial(search, True), 0.001),
        "faiss-inverted": (partial(search, False), 0.01),
        "ranks": (ranks, 0.05),
    }
    if arguments.device != "cpu" and torch.cuda.device_count() < 2:
        report("ranks", "not checked: NCCL needs two GPUs")
        del checks["ranks"]
    for name, (work, tolerance) in checks.items():
        check(arguments, name, work, tolerance)


class Frames(torch.utils.data.Dataset):
    """The usual way to feed a GPU: workers decode a video, and transform each frame once per view."""

    def __init__(self, sources: list[Source], transforms: list[Any]) -> None:
        self.sources, self.transforms = sources, transforms

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> torch.Tensor:
        images = opencv_images(self.sources[index].path)
        return torch.stack([transform(image) for image in images for transform in self.transforms])


def throughput(arguments: Namespace, scratch: Path) -> None:
    """Time ViT-B/16 on 4 views of every frame, against a DataLoader with autocast."""
    small = (device := torch.device(arguments.device)).type == "cpu"
    write_motion_clips(scratch, per_class=1 if small else 32, frames=2 if small else 48, size=256)
    encoder, sources = saved(scratch, "vit_base_patch16_224"), find_videos(scratch / "videos")
    model = timm.create_model(f"local-dir:{encoder}", pretrained=True).eval().to(device)
    augment = timm.data.create_transform(224, is_training=True, scale=(0.35, 0.85))
    dataset = Frames(sources, [timm.data.create_transform(224), *[augment] * 3])
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=core_count(), pin_memory=not small, persistent_workers=True
    )
    with torch.inference_mode(), torch.autocast(device.type, enabled=not small):
        model(next(iter(loader)).to(device))  # neither side is timed while it starts
        tokens: list[np.ndarray] = []
        took = seconds(
            lambda: tokens.extend(
                model(crops.to(device, non_blocking=True)).half().cpu().numpy() for crops in loader
            )
        )
    usual, options = sum(map(len, tokens)) / took, {"encoder": encoder, "device": arguments.device}
    ours = rate(tssl.extract(sources, scratch / "cache", views=4, flow=False, **options))
    report("crops a second", f"tssl {ours:.0f}, the DataLoader {usual:.0f}: {ours / usual:.1f}x")
    done = tssl.extract(sources, scratch / "default", **options)
    report(
        "the default recipe, seconds of video a second", f"{done.cache.durations.sum() / done.seconds:.0f}"
    )


class Clips(Frames):
    """The same for stage one: two views of four frames."""

    def __getitem__(self, index: int) -> torch.Tensor:
        images = list(opencv_images(self.sources[index].path))
        chosen = np.sort(np.random.default_rng().choice(len(images), 4, replace=False))
        return torch.stack([transform(images[n]) for transform in self.transforms for n in chosen])


def training(arguments: Namespace, scratch: Path) -> None:
    """Time stage one with every block of ViT-S/16, against a DataLoader with autocast."""
    small = (device := torch.device(arguments.device)).type == "cpu"
    batch, steps = (2, 2) if small else (32, 30)
    write_motion_clips(scratch, per_class=1 if small else 32, frames=48, size=256)
    name, sources = saved(scratch, "vit_small_patch16_224"), find_videos(scratch / "videos")
    settings, start = FrameSettings(blocks=None, batch=batch), Start.load({"encoder": name}, scratch / "out")
    with Loader(
        Collection(sources, start.spec, None, SILENT),
        augmenter(224, start.spec.settings.augmentation),
        device,
    ) as loader:
        stepper, numbers = (
            Stepper(FrameObjective(start, loader, settings), Schedule.of(settings, 1), device),
            count(),
        )
        ours = seconds(lambda: [stepper(next(numbers), 1e-5) for _ in range(steps)], warm=True)
    model = timm.create_model(f"local-dir:{name}", pretrained=True)
    model = torch.nn.Sequential(model, projection_head(model.num_features)).to(device)
    optimiser, dataset = torch.optim.AdamW(model.parameters(), 1e-5), Clips(sources, [EACH_FRAME] * 2)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=2 * steps * batch)
    batches = iter(
        torch.utils.data.DataLoader(
            dataset, batch, sampler=sampler, num_workers=core_count(), pin_memory=not small
        )
    )

    def plain() -> None:
        for crops in islice(batches, steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=not small):
                views = (
                    model(crops.to(device, non_blocking=True).flatten(0, 1))
                    .unflatten(0, (batch, 2, 4))
                    .unbind(1)
                )
                loss = 0.1 * cross_clip_loss(*views, 0.1) + within_clip_loss(*views, 0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    usual, clips = seconds(plain, warm=True), batch * steps
    report(
        "stage one, clips a second",
        f"tssl {clips / ours:.1f}, the DataLoader {clips / usual:.1f}: {usual / ours:.1f}x",
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--device", default="cuda")
    asked = options.parse_args()
    if asked.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here.")
    print(machine(), flush=True)
    for part in (
        paths,
        *(part for part in (throughput, training) if part.__name__ in (asked.only or part.__name__)),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            part(asked, Path(scratch))
    sys.exit(f"These failed: {', '.join(failures)}." if failures else 0)
