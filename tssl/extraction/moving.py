"""The moving stream pools a frame's patch tokens by how much each patch moves, and in which direction."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.video.histograms import flow_histograms

_POOL_OF_DIRECTION = (2, 3, 4, 3, 2, 1, 0, 1)  # indices into `cache.streams.POOLS`
_FAINT = 1e-4  # the mean squared vote of a frame that gets half of the full weight
_FLOOR = 1e-8  # with it, a frame in which nothing moves gives the plain mean of its patches


def pooled_patches(patches: Tensor, flows: list[np.ndarray], extent: tuple[float, float]) -> Tensor:
    """Pool [frame, patch, dim] tokens by each frame's nearby rows of flow, to [frame, pool, dim + 1].

    A pool is a weighted sum, followed by the sum of its weights. A frame's weights add up to nearly 1 if
    anything moves. `extent` is the share of the frame's width and height that the patches cover.
    """
    device, side = patches.device, math.isqrt(patches.shape[1])
    votes = flow_histograms(torch.from_numpy(np.concatenate(flows)).to(device)).permute(0, 3, 1, 2)
    votes = torch.stack([rows.mean(0) for rows in votes.split(list(map(len, flows)))])
    zoom = votes.new_tensor([[extent[0], 0, 0], [0, extent[1], 0]]).expand(len(votes), 2, 3)
    grid = F.affine_grid(zoom, [len(votes), 1, side, side], align_corners=False)
    weights = F.grid_sample(votes, grid, padding_mode="border", align_corners=False).flatten(2).square()
    weights = F.one_hot(torch.tensor(_POOL_OF_DIRECTION, device=device)).T.float() @ (weights + _FLOOR)
    weights = weights / (weights.sum((1, 2), keepdim=True) + _FAINT * side**2)
    return torch.cat([weights @ patches.float(), weights.sum(2, keepdim=True)], dim=2)
