"""torchvision's shifted-window attention without its masks.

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

type Sides = tuple[int, ...]  # time, height, width


@lru_cache(64)
def _boxes(size: Sides, window: Sides, shift: Sides) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each shape of box: the [box, patch] numbers of its patches, and their places in a full window."""
    spans = [
        pairwise(sorted({0, length, *range(offset if length > side else 0, length, side)}))
        for length, side, offset in zip(size, window, shift, strict=True)
    ]
    numbers, places = (np.arange(np.prod(sides)).reshape(sides) for sides in (size, window))
    by_shape = defaultdict(list)
    for box in product(*spans):
        patches = numbers[tuple(slice(*span) for span in box)]
        by_shape[patches.shape].append(patches.ravel())
    return [(np.stack(boxes), places[tuple(map(slice, shape))].ravel()) for shape, boxes in by_shape.items()]


@lru_cache(64)
def _orders(size: Sides, window: Sides, shift: Sides) -> tuple[np.ndarray, np.ndarray]:
    """The patches box by box, and the order that undoes it."""
    order = np.concatenate([boxes.ravel() for boxes, _ in _boxes(size, window, shift)])
    return order, order.argsort()


class WindowAttention(ShiftedWindowAttention3d):
    def define_relative_position_index(self) -> None:
        super().define_relative_position_index()
        self.register_buffer("relative_position_index", self.relative_position_index, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """On [clip, time, height, width, dim]."""
        layout = tuple(map(int, x.shape[1:4])), tuple(self.window_size), tuple(self.shift_size)
        kinds, heads = _boxes(*layout), self.num_heads
        there, back = (torch.from_numpy(index).to(x.device) for index in _orders(*layout))
        qkv, mixed = self.qkv(x.flatten(1, 3).index_select(1, there)), []
        for part, (boxes, places) in zip(qkv.split([b.size for b, _ in kinds], 1), kinds, strict=True):
            inside = torch.from_numpy(places).to(x.device)
            pairs = self.relative_position_index[inside][:, inside]
            bias = self.relative_position_bias_table.T.index_select(1, pairs.flatten())
            q, k, v = part.reshape(-1, len(places), 3, heads, x.shape[-1] // heads).permute(2, 0, 3, 1, 4)
            found = attend(q, k, v, bias.view(1, heads, *pairs.shape))
            mixed.append(found.transpose(1, 2).reshape(-1, boxes.size, x.shape[-1]))
        return self.proj(torch.cat(mixed, 1).index_select(1, back)).view(x.shape)
