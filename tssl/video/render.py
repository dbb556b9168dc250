"""Turn frames into the encoder's square crops, on the device that holds the frames.

Frames and crops are uint8 tensors of [frame, height, width, 3].
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.video.views import ViewPlan

_ERASED_GREY = 127


def _to_bytes(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 255).round_().to(torch.uint8)


def _resize(frames: Tensor, height: int, width: int, mode: str) -> Tensor:
    """Resize with Pillow's anti-aliasing. On a CPU, PyTorch has a SIMD kernel for channels-last bytes."""
    planes = frames.permute(0, 3, 1, 2)
    if frames.is_cpu:
        planes = F.interpolate(planes, (height, width), mode=mode, antialias=True)
    else:
        planes = _to_bytes(F.interpolate(planes.float(), (height, width), mode=mode, antialias=True))
    return planes.permute(0, 2, 3, 1)


def resize_for_crop(frames: Tensor, size: int, crop_fraction: float, keep_aspect: bool, mode: str) -> Tensor:
    """Resize and round as timm's evaluation transform does. Doing it twice changes nothing."""
    _, height, width, _ = frames.shape
    side, short = math.floor(size / crop_fraction), min(height, width)
    shape = (side * height // short, side * width // short) if keep_aspect else (side, side)
    return frames if shape == (height, width) else _resize(frames, *shape, mode)


def squares(crops: Tensor, size: int) -> Tensor:
    return resize_for_crop(crops, size, 1.0, False, "bicubic")


def batch_of(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None]


def resized(pixels: np.ndarray, height: int, width: int, mode: str = "bicubic") -> np.ndarray:
    return _resize(batch_of(pixels), height, width, mode)[0].numpy()


def evaluation_crops(frames: Tensor, size: int, count: int) -> Tensor:
    """Return [crop, frame, size, size, 3] crops for testing a classifier.

    A single crop is the whole frame. Several crops each cover three quarters of its long side, which at 4:3
    gives the usual three squares. Wider frames are squeezed, as they are in training.
    """
    axis = 1 if frames.shape[1] > frames.shape[2] else 2
    long = frames.shape[axis]
    side = long if count == 1 else max(1, long * 3 // 4)
    starts = np.linspace(0, long - side, count).astype(int).tolist()
    crops = [frames.narrow(axis, start, side) for start in starts]
    return torch.stack([_resize(crop, size, size, "bilinear") for crop in crops])


def plain_view(frames: Tensor, size: int, crop_fraction: float, keep_aspect: bool, mode: str) -> Tensor:
    """Render view 0, by resizing the frames and cropping their centre."""
    frames = resize_for_crop(frames, size, crop_fraction, keep_aspect, mode)
    top, left = (round((length - size) / 2) for length in frames.shape[1:3])
    return frames[:, top : top + size, left : left + size]


def crop_each(frames: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """Crop and resize each box on its own, which is fastest on a CPU."""
    crops = []
    for frame, (left, top, right, bottom) in zip(frames, boxes.tolist(), strict=True):
        crops.append(_resize(frame[None, top:bottom, left:right], size, size, "bilinear"))
    return torch.cat(crops)


def crop_batched(frames: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """Crop and resize all boxes in one kernel, which is fastest on a GPU."""
    from torchvision.ops import roi_align

    regions = torch.from_numpy(np.column_stack([np.arange(len(boxes)), boxes]).astype(np.float32))
    planes = roi_align(frames.permute(0, 3, 1, 2).float(), regions.to(frames.device), size, aligned=True)
    return _to_bytes(planes).permute(0, 2, 3, 1)


def augmented_view(frames: Tensor, plan: ViewPlan, size: int) -> Tensor:
    count, height, width, _ = frames.shape
    extent = np.array([width, height])
    corners = np.minimum(np.rint(plan.boxes[:, :2] * extent), extent - 1)
    boxes = np.hstack([corners, np.maximum(np.rint(plan.boxes[:, 2:] * extent), corners + 1)]).astype(int)
    crops = (crop_batched if frames.is_cuda else crop_each)(frames, boxes, size)

    colours = torch.from_numpy(plan.colours).to(frames.device)
    crops = _to_bytes(torch.baddbmm(colours[:, 3:], crops.reshape(count, -1, 3).float(), colours[:, :3]))
    crops = crops.view(count, size, size, 3)
    if plan.erased.any():
        left, top, right, bottom = torch.from_numpy(np.rint(plan.erased.T * size).astype(int)[..., None])
        along = torch.arange(size)
        rows = ((top <= along) & (along < bottom)).to(frames.device)
        columns = ((left <= along) & (along < right)).to(frames.device)
        crops.masked_fill_(rows[:, :, None, None] & columns[:, None, :, None], _ERASED_GREY)
    if plan.flips.any():
        flipped = torch.from_numpy(np.flatnonzero(plan.flips)).to(frames.device)
        crops[flipped] = crops[flipped].flip(2)
    return crops
