"""Histograms of flow (HOF) and of its gradients (MBH) describe the motion in each cell of a frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.video.frames import FLOW_UNIT

DIRECTIONS = 8  # clockwise from the right, so 2 is down and 6 is up
CHANNELS = 3 * DIRECTIONS
_NOISE = 0.05  # thumbnail pixels a tick; a gradient's floor is half of it


def speeds(stored: Tensor) -> Tensor:
    """Turn stored flow into thumbnail pixels a tick."""
    roots = stored.float() / FLOW_UNIT
    return roots * roots.abs()


def motion_histograms(stored: Tensor) -> Tensor:
    """Map stored [tick, 2, 2n, 2n] flow to [tick, 24, n, n]: the flow's 8 directions, then its gradients'.

    Each vector votes for the two directions nearest to it, with the root of its length above the noise.
    """
    flow, cells, device = speeds(stored), stored.shape[-1] // 2, stored.device
    padded = F.pad(flow, (1, 1, 1, 1), mode="replicate") / 2
    right, down = (
        padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
    )
    x, y = torch.cat([flow[:, :1], right], 1), torch.cat([flow[:, 1:], down], 1)
    floors = flow.new_tensor([_NOISE, _NOISE / 2, _NOISE / 2])[:, None, None]
    votes = ((x * x + y * y).sqrt_() - floors).clamp_(min=0).sqrt_() / 4
    turns = torch.atan2(y, x) * (DIRECTIONS / 2 / torch.pi) + DIRECTIONS
    lower, share = turns.long(), turns.frac()
    # Each vote is added straight to its place among the [channel, row, column] of the coarser cells.
    cell = torch.arange(2 * cells, device=device) // 2
    places = (
        torch.arange(3, device=device)[:, None, None] * DIRECTIONS * cells**2 + cell[:, None] * cells + cell
    )
    histograms = flow.new_zeros(len(flow), CHANNELS * cells**2)
    for direction, part in ((lower, 1 - share), (lower + 1, share)):
        index = (direction & (DIRECTIONS - 1)) * cells**2 + places
        histograms.scatter_add_(1, index.flatten(1), (votes * part).flatten(1))
    return histograms.view(-1, CHANNELS, cells, cells)


def mirrored(stored: Tensor) -> Tensor:
    """Return the stored [..., 2, 28, 28] flow of the same video with left and right exchanged."""
    return stored.flip(-1) * stored.new_tensor([-1, 1])[:, None, None]
