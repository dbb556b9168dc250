"""`tssl propagate masks`: semi-supervised video object segmentation (Table 12)."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tssl._core.artefact import PathLike, write_json
from tssl._core.errors import TsslError, VideoError
from tssl._core.settings import named_options
from tssl._core.text import read_text
from tssl.metrics.propagation import boundary_similarity, region_similarity
from tssl.propagation.tracker import LabelledVideo, PropagationOptions, Tracker, carry_out
from tssl.video.reader import first_frame
from tssl.video.sources import frame_files

VOID, MAX_OBJECTS = 255, 64
# PASCAL VOC's palette, which DAVIS uses: an id's bits are dealt out to red, green and blue from the top.
PALETTE = np.array(
    [[sum((n >> 3 * b + c & 1) << 7 - b for b in range(3)) for c in range(3)] for n in range(256)], np.uint8
)


def read_mask(path: Path) -> np.ndarray:
    """[height, width] object ids. Without a palette, each colour other than black is an object."""
    try:
        with Image.open(path) as image:
            if image.mode == "P":
                return np.asarray(image)
            rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise VideoError(path, f"the mask is unreadable ({error}); save it as a PNG") from None
    packed = (rgba[..., :3] @ [65536, 256, 1]) * (rgba[..., 3] > 127)
    colours = np.union1d(packed, [0])
    if len(colours) > MAX_OBJECTS + 1:
        raise VideoError(path, f"the mask has {len(colours)} colours; save it as a PNG with hard edges")
    if (
        image.mode == "L" and 0 < rgba[..., 0].max(initial=0, where=rgba[..., 0] != VOID) <= MAX_OBJECTS
    ):  # ids
        return rgba[..., 0].astype(np.uint8)
    return np.searchsorted(colours, packed).astype(np.uint8)


def input_shape(height: int, width: int, size: int, patch: int) -> tuple[int, int]:
    """DINO's: the short side is `size`, and the long one is floored to a multiple of 4 patches."""
    short, unit = max(patch, size // patch * patch), 4 * patch if patch <= 16 else patch
    long = max(
        short if height == width else unit, short * max(height, width) // min(height, width) // unit * unit
    )
    return (short, long) if height <= width else (long, short)


def _first_labels(mask: np.ndarray, ids: np.ndarray, soft: bool, rows: int, columns: int) -> Tensor:
    planes = torch.from_numpy(mask == ids[:, None, None]).float()[None]
    return F.interpolate(planes, (rows, columns), mode="area" if soft else "nearest-exact")[0].permute(
        1, 2, 0
    )


def _stretched(planes: Tensor) -> Tensor:
    """Each label's plane scaled to run from 0 to 1, without which a small object fades away."""
    low, high = planes.amin((2, 3), keepdim=True), planes.amax((2, 3), keepdim=True)
    return torch.where(high > low, (planes - low) / (high - low), planes)


def _protocol_readout(labels: Tensor, shape: tuple[int, int], pixels: np.ndarray) -> Tensor:
    planes = _stretched(F.interpolate(labels.permute(2, 0, 1)[None], shape, mode="bilinear"))
    return F.interpolate(planes.max(1, keepdim=True)[1].float(), pixels.shape[:2], mode="nearest-exact")[0, 0]


def _refined_readout(labels: Tensor, shape: tuple[int, int], pixels: np.ndarray) -> Tensor:
    """He's guided filter: around each patch, a label is fitted as a linear function of colour."""
    planes = _stretched(labels.permute(2, 0, 1)[None])
    frame = torch.from_numpy(pixels.copy()).to(labels).permute(2, 0, 1)[None] / 255
    grid = [2 * side for side in planes.shape[2:]]
    colours, planes = F.interpolate(frame, grid, mode="area"), F.interpolate(planes, grid, mode="bilinear")

    def around(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)

    def covariance(a: Tensor, b: Tensor) -> Tensor:
        pairs = around(a[0, :, None] * b[0]) - around(a)[0, :, None] * around(b)[0]
        return pairs.permute(2, 3, 0, 1)  # [row, column, a, b]

    ridge = 1e-3 * torch.eye(3, device=labels.device)
    slopes = torch.linalg.solve(covariance(colours, colours) + ridge, covariance(colours, planes)).permute(
        3, 2, 0, 1
    )
    fits = around(
        torch.cat([slopes, around(planes)[0, :, None] - (slopes * around(colours)).sum(1, True)], 1)
    )
    fitted = (F.interpolate(fit[None], frame.shape[2:], mode="bilinear")[0] for fit in fits)
    return torch.stack([(fit[:3] * frame[0]).sum(0) + fit[3] for fit in fitted]).max(0)[1]


def _overlay(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    shown, inside = pixels.copy(), mask > 0
    shown[inside] = pixels[inside] // 2 + np.minimum(PALETTE[mask[inside]], 128)
    return shown


def _follow(
    video: Path, masks: list[Path], tracker: Tracker, folder: Path, show: Callable[[np.ndarray], None]
) -> dict[str, Any]:
    """`masks` are the first frame's, or every frame's. Scores are by object, without the two end frames."""
    first, settings = read_mask(masks[0]), tracker.settings
    first = np.where(first == VOID, 0, first)
    ids, frame = np.union1d(first, [0]).astype(np.uint8), first_frame(video)
    if first.shape != frame.shape[:2]:
        sizes = [f"{x.shape[1]} x {x.shape[0]}" for x in (first, frame)]
        raise VideoError(
            masks[0], f"the mask is {sizes[0]} and the frames are {sizes[1]}; draw it on a frame"
        )
    if not 2 <= len(ids) <= MAX_OBJECTS + 1:
        raise VideoError(masks[0], f"the mask marks {len(ids) - 1} objects; mark 1 to {MAX_OBJECTS}")
    shape = input_shape(first.shape[0], first.shape[1], settings.size, tracker.patch)
    names = [path.stem for path in frame_files(video)] if video.is_dir() else []
    truths, scores = {path.stem: path for path in masks[1:] if path.stem not in names[-1:]}, []
    read_out = _refined_readout if settings.refine else _protocol_readout
    for number, (pixels, labels) in enumerate(
        tracker.follow(video, shape, partial(_first_labels, first, ids, settings.refine))
    ):
        mask = ids[read_out(labels, shape, pixels).long().cpu().numpy()] if number else first
        image, name = Image.fromarray(mask), names[number] if names else f"{number:05}"
        image.putpalette(PALETTE.tobytes())
        image.save(folder / f"{name}.png", compress_level=1)
        show(_overlay(pixels, mask))
        if name in truths:
            true = read_mask(truths[name])
            if true.shape != mask.shape:
                raise VideoError(truths[name], "the mask has another size than its frame; download it again")
            pairs = [((mask == one) & (true != VOID), true == one) for one in ids[1:]]
            scores.append([(region_similarity(*pair), boundary_similarity(*pair)) for pair in pairs])
    means = 100 * np.mean(scores, axis=0) if scores else ()
    return {str(one): {"j": float(j), "f": float(f)} for one, (j, f) in zip(ids[1:], means, strict=False)}


def _davis_jobs(root: Path, subset: str) -> Iterator[LabelledVideo]:
    if not (root / "JPEGImages").is_dir():
        raise TsslError(f"{root} has no JPEGImages folder; give DAVIS's root, or a video with --first MASK")
    for name in read_text(root / "ImageSets/2017" / f"{subset}.txt").split():
        video, annotations = (
            root / kind / "480p" / Path(name).name for kind in ("JPEGImages", "Annotations")
        )
        if name.startswith(".") or not (annotations.is_dir() and (masks := frame_files(annotations))):
            raise TsslError(f"{annotations} holds no masks; download DAVIS 2017 at 480p again")
        yield LabelledVideo(video.name, video, masks, partial(_follow, video, masks))


@named_options
def propagate_masks(
    root: PathLike,
    out: PathLike,
    *,
    first: PathLike | None = None,
    subset: str = "val",
    **options: Unpack[PropagationOptions],
) -> dict[str, Any]:
    """Propagate through DAVIS at `root`, or through the video `root` from the mask `first`.

    Writes `out/NAME/*.png` and `out/NAME.mp4`. Returns {"jf", "j", "f", "sequences", "skipped"}; the scores
    are None without true masks.
    """
    root, out = Path(os.path.abspath(root)), Path(out)
    if first is None:
        jobs = list(_davis_jobs(root, subset))
    else:
        jobs = [LabelledVideo(root.stem, root, [Path(first)], partial(_follow, root, [Path(first)]))]
    sequences, skipped = carry_out("masks", jobs, out, {"size": 480, **options})
    objects = [(one["j"], one["f"]) for sequence in sequences.values() for one in sequence.values()]
    j, f = np.mean(objects, axis=0).tolist() if objects else (None, None)
    result = {"jf": float(np.mean(objects)) if objects else None, "j": j, "f": f}
    result |= {"sequences": sequences, "skipped": skipped}
    write_json(out / "scores.json", result)
    return result
