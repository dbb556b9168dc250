"""A tube is the motion of one place in the frame over the 8 ticks of a clip.

At each tick it holds the histograms of 2 x 2 blocks, which together cover 2/7 of the frame's side. A tube
says little about which video it comes from, so the head cannot learn its tasks by heart.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl.temporal.samplers import CLIP_FRAMES
from tssl.video.frames import FLOW_GRID
from tssl.video.histograms import CHANNELS, DIRECTIONS, mirrored, motion_histograms

TUBE_WIDTH = 4 * CHANNELS
_SIDE = 4  # in cells of the histograms, each of which is two cells of the flow
_PLACES = FLOW_GRID // 2 - _SIDE + 1  # along each axis
_HOP = 3  # ticks from one clip of the read-out to the next
TUBES_A_CLIP = _PLACES**2 // 5  # the read-out takes the fifth of the places that move most


def _normalised(tubes: Tensor) -> Tensor:
    roots = tubes.sqrt()
    return roots * torch.rsqrt(roots.square().mean((-2, -1), keepdim=True) + 1e-6)


def _blocks(histograms: Tensor, stride: int) -> Tensor:
    """Average [tick, row, column, 24] histograms over blocks of 2 x 2 cells."""
    return F.avg_pool2d(histograms.permute(0, 3, 1, 2), 2, stride).permute(0, 2, 3, 1)


def sample_tubes(flow: Tensor, rng: np.random.Generator) -> Tensor:
    """Return one [8, 96] tube of each stored [8, 2, 28, 28] clip, at a place that is drawn by its motion."""
    count, device = len(flow), flow.device
    flow = flow.view(count, 2 * CLIP_FRAMES, FLOW_GRID, FLOW_GRID)
    energy = F.avg_pool2d(flow.abs().sum(1, dtype=torch.int16).float(), 2)
    energy = F.avg_pool2d(energy, _SIDE, 1).flatten(1)
    noise = torch.from_numpy(rng.gumbel(size=energy.shape)).float().to(device)
    places = (2 * (energy + 1e-6).log() + noise).argmax(1, keepdim=True)
    around = torch.arange(-1, 2 * _SIDE + 1, device=device)  # with a margin for the gradients
    rows, columns = (
        (2 * at + around).clamp(0, FLOW_GRID - 1) for at in (places // _PLACES, places % _PLACES)
    )
    cells = (rows[:, :, None] * FLOW_GRID + columns[:, None]).view(count, 1, -1)
    cropped = flow.flatten(2).gather(2, cells.expand(-1, 2 * CLIP_FRAMES, -1))
    cropped = cropped.view(count, CLIP_FRAMES, 2, len(around), len(around))
    flipped = torch.from_numpy(np.flatnonzero(rng.random(count) < 0.5)).to(device)
    cropped[flipped] = mirrored(cropped[flipped])
    blocks = _blocks(motion_histograms(cropped.flatten(0, 1)), 2)
    return _normalised(blocks.reshape(count, CLIP_FRAMES, TUBE_WIDTH))


def mirrored_tubes(tubes: Tensor) -> Tensor:
    """Return the [..., 96] tubes of the same video with left and right exchanged."""
    blocks = torch.arange(TUBE_WIDTH, device=tubes.device).view(2, 2, 3, DIRECTIONS).flip(1)
    # Mirroring negates the flow's x and every derivative along x. The gradient of x is thus negated twice.
    axes = torch.tensor([[DIRECTIONS // 2], [0], [DIRECTIONS // 2]], device=tubes.device)
    turned = (axes - torch.arange(DIRECTIONS, device=tubes.device)) % DIRECTIONS
    return tubes[..., blocks.gather(3, turned.expand_as(blocks)).flatten()]


def facing_right(tubes: Tensor) -> Tensor:
    """Mirror the [tube, 8, 96] tubes that move mostly left, so that an action is alike in both directions."""
    votes = tubes.unflatten(2, (4, 3, DIRECTIONS))[..., 0, :].sum((1, 2))
    leftward = votes[:, 3:6].sum(1) > votes[:, [7, 0, 1]].sum(1)
    return tubes.index_put((leftward,), mirrored_tubes(tubes[leftward]))


def readout_clips(ticks: int) -> np.ndarray:
    """Return the [clip, 8] ticks that cover a whole video. One that is shorter than a clip repeats ticks."""
    last = max(0, ticks - CLIP_FRAMES)
    starts = np.append(np.arange(0, last, _HOP), last)
    return starts[:, None] + np.arange(CLIP_FRAMES) * min(CLIP_FRAMES, ticks) // CLIP_FRAMES


def moving_tubes(histograms: Tensor, clips: Tensor, count: int = TUBES_A_CLIP) -> tuple[Tensor, Tensor]:
    """Return the [clip, count, 8, 96] tubes that move most in these clips of ticks, and how much."""
    blocks = _blocks(histograms, 1).flatten(1, 2)
    side, at = _PLACES + 2, torch.arange(_PLACES, device=blocks.device)
    corners = (at[:, None] * side + at).view(-1, 1) + at.new_tensor([0, 2, 2 * side, 2 * side + 2])
    energies, places = blocks.mean(2)[:, corners].mean(2)[clips].mean(1).topk(count)
    rows = clips[:, None, :, None] * side**2 + corners[places][:, :, None]
    return _normalised(F.embedding(rows, blocks.reshape(-1, CHANNELS)).flatten(3)), energies
