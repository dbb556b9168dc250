"""Histograms of flow (HOF) and of its gradients (MBH) describe the motion in each cell of a frame."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.video.frames import FLOW_UNIT

DIRECTIONS = 8  # clockwise from the right, so 2 is down and 6 is up
CHANNELS = 3 * DIRECTIONS
_NOISE = 0.05  # thumbnail pixels a tick


def speeds(stored: Tensor) -> Tensor:
    """Turn stored flow into thumbnail pixels a tick."""
    roots = stored.float() / FLOW_UNIT
    return roots * roots.abs()


@cache
def _votes(device: torch.device) -> Tensor:
    """Return a table of what each stored (x, y) adds to the 8 directions.

    A vector votes for the two directions nearest to it, with the root of its length above the noise.
    """
    x, y = speeds(torch.cartesian_prod(*[torch.arange(-127, 128)] * 2)).T
    turns = torch.atan2(y, x)[:, None] * DIRECTIONS / (2 * torch.pi) - torch.arange(DIRECTIONS)
    nearness = 1 - ((turns + DIRECTIONS / 2) % DIRECTIONS - DIRECTIONS / 2).abs()
    return (nearness.clamp(min=0) * (torch.hypot(x, y)[:, None] - _NOISE).clamp(min=0).sqrt()).to(device)


def _histograms(x: Tensor, y: Tensor) -> Tensor:
    """Map [..., 2n, 2n] stored values to the [..., n, n, 8] mean votes of each 2 x 2 cell."""
    codes = (x * 255 + y + 127 * 256).int()
    pairs = F.embedding_bag(codes.reshape(-1, 2), _votes(x.device), mode="sum")  # of neighbours in a row
    upper, lower = pairs.view(*codes.shape[:-2], -1, 2, codes.shape[-1] // 2, DIRECTIONS).unbind(-3)
    return (upper + lower).div_(4)


def flow_histograms(stored: Tensor) -> Tensor:
    """Map stored [tick, 2, 2n, 2n] flow to its [tick, n, n, 8] histograms."""
    return _histograms(*stored.float().unbind(1))


def motion_histograms(padded: Tensor) -> Tensor:
    """Map stored flow with a margin of one cell to [tick, n, n, 24]: its votes, then its gradients'."""
    inner, flow = slice(1, -1), speeds(padded)
    gradients = flow[..., inner, 2:] - flow[..., inner, :-2], flow[..., 2:, inner] - flow[..., :-2, inner]
    x, y = (g.abs().sqrt_().mul_(FLOW_UNIT).round_().clamp_(max=127).copysign_(g) for g in gradients)
    boundaries = _histograms(x, y) / 2**0.5  # each difference spans two cells
    return torch.cat([flow_histograms(padded[..., inner, inner]), *boundaries.unbind(1)], dim=-1)


def frame_histograms(stored: Tensor) -> Tensor:
    """Map stored flow of whole frames to its [tick, 14, 14, 24] motion histograms."""
    return motion_histograms(F.pad(stored, (1, 1, 1, 1), mode="replicate"))


def mirrored(stored: Tensor) -> Tensor:
    """Return the stored [..., 2, 28, 28] flow of the same video with left and right exchanged."""
    return stored.flip(-1) * stored.new_tensor([-1, 1])[:, None, None]
