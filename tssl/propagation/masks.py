"""`tssl propagate masks` does semi-supervised video object segmentation (Table 12)."""

import os
from collections.abc import Iterator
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
from tssl.propagation.tracker import LabelledVideo, PropagationOptions, ShowFrame, Tracker, run_jobs
from tssl.video.reader import first_frame
from tssl.video.sources import frame_files

VOID, MAX_OBJECTS = 255, 64
# DAVIS uses PASCAL VOC's palette, in which an id's bits are dealt out to red, green and blue from the top.
PALETTE = np.array(
    [[sum((n >> 3 * b + c & 1) << 7 - b for b in range(3)) for c in range(3)] for n in range(256)], np.uint8
)


def read_mask(path: Path) -> np.ndarray:
    """Return [height, width] object ids. Without a palette, each colour other than black is an object."""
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
    grey = rgba[..., 0]
    if image.mode == "L" and 0 < grey.max(initial=0, where=grey != VOID) <= MAX_OBJECTS:  # the values are ids
        return grey.astype(np.uint8)
    return np.searchsorted(colours, packed).astype(np.uint8)


def input_shape(height: int, width: int, size: int, patch: int) -> tuple[int, int]:
    """Follow DINO: the short side is `size`, and the long one is floored to a multiple of 4 patches."""
    short, unit = max(patch, size // patch * patch), 4 * patch if patch <= 16 else patch
    scaled = short * max(height, width) // min(height, width)
    long = max(short if height == width else unit, scaled // unit * unit)
    return (short, long) if height <= width else (long, short)


def _first_labels(mask: np.ndarray, ids: np.ndarray, soft: bool, rows: int, columns: int) -> Tensor:
    planes = torch.from_numpy(mask == ids[:, None, None]).float()[None]
    planes = F.interpolate(planes, (rows, columns), mode="area" if soft else "nearest-exact")
    return planes[0].permute(1, 2, 0)


def _stretched(planes: Tensor) -> Tensor:
    """Scale each label's plane to run from 0 to 1, since a small object would otherwise fade away."""
    low, high = planes.amin((2, 3), keepdim=True), planes.amax((2, 3), keepdim=True)
    return torch.where(high > low, (planes - low) / (high - low), planes)


def _protocol_readout(labels: Tensor, shape: tuple[int, int], pixels: np.ndarray) -> Tensor:
    planes = _stretched(F.interpolate(labels.permute(2, 0, 1)[None], shape, mode="bilinear"))
    return F.interpolate(planes.max(1, keepdim=True)[1].float(), pixels.shape[:2], mode="nearest-exact")[0, 0]


def _guided(labels: Tensor, pixels: np.ndarray) -> Tensor:
    """Apply He's guided filter, which fits each label as a linear function of colour around each patch."""
    planes = _stretched(labels.permute(2, 0, 1)[None])
    frame = torch.from_numpy(pixels.copy()).to(labels).permute(2, 0, 1)[None] / 255
    grid = [2 * side for side in planes.shape[2:]]
    colours, planes = F.interpolate(frame, grid, mode="area"), F.interpolate(planes, grid, mode="bilinear")

    def local_mean(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)

    def covariance(a: Tensor, b: Tensor) -> Tensor:
        pairs = local_mean(a[0, :, None] * b[0]) - local_mean(a)[0, :, None] * local_mean(b)[0]
        return pairs.permute(2, 3, 0, 1)  # [row, column, a, b]

    ridge = 1e-3 * torch.eye(3, device=labels.device)
    slopes = torch.linalg.solve(covariance(colours, colours) + ridge, covariance(colours, planes))
    slopes = slopes.permute(3, 2, 0, 1)
    intercepts = local_mean(planes)[0, :, None] - (slopes * local_mean(colours)).sum(1, True)
    fits = local_mean(torch.cat([slopes, intercepts], 1))
    fitted = (F.interpolate(fit[None], frame.shape[2:], mode="bilinear")[0] for fit in fits)
    return torch.stack([(fit[:3] * frame[0]).sum(0) + fit[3] for fit in fitted])


def _refined_readout(labels: Tensor, shape: tuple[int, int], pixels: np.ndarray) -> Tensor:
    """Move the edges to the frame's, but keep each object's area. The filter alone shrinks small objects."""
    planes, plain = _guided(labels, pixels), _protocol_readout(labels, shape, pixels)
    planes[0] = 0  # the background is where no object passes its threshold
    for index, plane in enumerate(planes[1:], 1):
        plane -= plane.flatten().kthvalue(max(1, int((plain != index).sum())))[0]
    return planes.max(0)[1]


def _overlay(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    shown, inside = pixels.copy(), mask > 0
    shown[inside] = pixels[inside] // 2 + np.minimum(PALETTE[mask[inside]], 128)
    return shown


def _follow(job: LabelledVideo, tracker: Tracker, folder: Path, show: ShowFrame) -> dict[str, Any]:
    """Propagate the first mask. Score each object on any later masks, leaving out the last frame."""
    video, masks, settings = job.video, job.annotations, tracker.settings
    first = read_mask(masks[0])
    first = np.where(first == VOID, 0, first)
    ids, frame = np.union1d(first, [0]).astype(np.uint8), first_frame(video)
    if first.shape != frame.shape[:2]:
        mask_size, frame_size = (f"{x.shape[1]} x {x.shape[0]}" for x in (first, frame))
        cause = f"the mask is {mask_size} and the frames are {frame_size}; draw it on a frame"
        raise VideoError(masks[0], cause)
    if not 2 <= len(ids) <= MAX_OBJECTS + 1:
        raise VideoError(masks[0], f"the mask marks {len(ids) - 1} objects; mark 1 to {MAX_OBJECTS}")
    shape = input_shape(first.shape[0], first.shape[1], settings.size, tracker.patch)
    names = [path.stem for path in frame_files(video)] if video.is_dir() else []
    truths, scores = {path.stem: path for path in masks[1:] if path.stem not in names[-1:]}, []
    read_out = _refined_readout if settings.refine else _protocol_readout
    first_labels = partial(_first_labels, first, ids, settings.refine)
    for number, (pixels, labels) in enumerate(tracker.follow(video, shape, first_labels)):
        mask = ids[read_out(labels, shape, pixels).long().cpu().numpy()] if number else first
        image, name = Image.fromarray(mask), names[number] if names else f"{number:05}"
        image.putpalette(PALETTE.tobytes())
        image.save(folder / f"{name}.png", compress_level=1)
        show(_overlay(pixels, mask))
        if name in truths:
            true = read_mask(truths[name])
            if true.shape != mask.shape:
                raise VideoError(truths[name], "the mask has another size than its frame; download it again")
            pairs = [
                (mask == one, true == one) for one in ids[1:]
            ]  # here the toolkit takes void for background
            scores.append([(region_similarity(*pair), boundary_similarity(*pair)) for pair in pairs])
    means = 100 * np.mean(scores, axis=0) if scores else ()
    return {str(one): {"j": float(j), "f": float(f)} for one, (j, f) in zip(ids[1:], means, strict=False)}


def _davis_jobs(root: Path, subset: str) -> Iterator[LabelledVideo]:
    if not (root / "JPEGImages").is_dir():
        raise TsslError(f"{root} has no JPEGImages folder; give DAVIS's root, or a video with --first MASK")
    for name in read_text(root / "ImageSets/2017" / f"{subset}.txt").split():
        video = root / "JPEGImages/480p" / Path(name).name
        annotations = root / "Annotations/480p" / Path(name).name
        if name.startswith(".") or not (annotations.is_dir() and (masks := frame_files(annotations))):
            raise TsslError(f"{annotations} holds no masks; download DAVIS 2017 at 480p again")
        yield LabelledVideo(video.name, video, masks)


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

    Write `out/NAME/*.png` and `out/NAME.mp4`, and return {"jf", "j", "f", "sequences", "skipped"}. The
    scores are None without true masks.
    """
    root, out = Path(os.path.abspath(root)), Path(out)
    if first is None:
        jobs = list(_davis_jobs(root, subset))
    else:
        jobs = [LabelledVideo(root.stem, root, [Path(first)])]
    sequences, skipped = run_jobs("masks", _follow, jobs, out, {"size": 480, **options})
    objects = [(one["j"], one["f"]) for sequence in sequences.values() for one in sequence.values()]
    j, f = np.mean(objects, axis=0).tolist() if objects else (None, None)
    result = {"jf": float(np.mean(objects)) if objects else None, "j": j, "f": f}
    result |= {"sequences": sequences, "skipped": skipped}
    write_json(out / "scores.json", result)
    return result
