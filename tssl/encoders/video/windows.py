"""Compute torchvision's shifted-window attention without its masks.

A shifted window that wraps round an edge falls into boxes that may not attend to each other. Here each box is
a smaller window of its own, which gives the same result and leaves out the pairs that a mask would discard.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d

from tssl.encoders.video.attention import attend

type Shape = tuple[int, ...]  # time, height, width


@lru_cache(64)
def _boxes(size: Shape, window: Shape, shift: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each box shape, return its [box, patch] patch indices and their positions in a full window."""
    spans = [
        pairwise(sorted({0, length, *range(offset if length > side else 0, length, side)}))
        for length, side, offset in zip(size, window, shift, strict=True)
    ]
    fitting = tuple(map(min, size, window, strict=True))
    indices, in_window = (np.arange(np.prod(shape)).reshape(shape) for shape in (size, fitting))
    groups = defaultdict(list)
    for box in product(*spans):
        patches, corner = indices[tuple(slice(*span) for span in box)], [0, 0, 0]
        # On a map that is smaller than a window, torchvision takes the first rows of the bias. Then a box's
        # place in its window matters, and not only its shape.
        if fitting[1:] != window[1:]:
            corner = [
                (span[0] - by) % side * (n > side)
                for span, by, side, n in zip(box, shift, window, size, strict=True)
            ]
        groups[tuple(zip(corner, patches.shape, strict=True))].append(patches.ravel())
    return [
        (np.stack(boxes), in_window[tuple(slice(first, first + n) for first, n in place)].ravel())
        for place, boxes in groups.items()
    ]


@lru_cache(64)
def _orders(size: Shape, window: Shape, shift: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation that sorts the patches box by box, and its inverse."""
    order = np.concatenate([boxes.ravel() for boxes, _ in _boxes(size, window, shift)])
    return order, order.argsort()


class WindowAttention(ShiftedWindowAttention3d):
    def define_relative_position_index(self) -> None:
        super().define_relative_position_index()
        self.register_buffer("relative_position_index", self.relative_position_index, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Attend within the windows of a [clip, time, height, width, dim] tensor."""
        layout = tuple(map(int, x.shape[1:4])), tuple(self.window_size), tuple(self.shift_size)
        kinds, heads = _boxes(*layout), self.num_heads
        order, inverse = (torch.from_numpy(index).to(x.device) for index in _orders(*layout))
        qkv, mixed = self.qkv(x.flatten(1, 3).index_select(1, order)), []
        for part, (boxes, positions) in zip(qkv.split([b.size for b, _ in kinds], 1), kinds, strict=True):
            inside = torch.from_numpy(positions).to(x.device)
            pairs = self.relative_position_index[inside][:, inside]
            bias = self.relative_position_bias_table.T.index_select(1, pairs.flatten())
            q, k, v = part.reshape(-1, len(positions), 3, heads, x.shape[-1] // heads).permute(2, 0, 3, 1, 4)
            found = attend(q, k, v, bias.view(1, heads, *pairs.shape))
            mixed.append(found.transpose(1, 2).reshape(-1, boxes.size, x.shape[-1]))
        return self.proj(torch.cat(mixed, 1).index_select(1, inverse)).view(x.shape)
