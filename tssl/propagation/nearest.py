"""As in DINO's script, each patch takes the labels of its nearest patches in the context frames."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

RECENT_FRAMES, TOP_K, TEMPERATURE = 7, 5, 0.1


@lru_cache(4096)
def _outside(queries: range, keys: range, radius: int) -> Tensor:
    """Return [key, query] booleans that mark the pairs further apart than `radius` along one axis."""
    return (torch.tensor(keys)[:, None] - torch.tensor(queries)).abs() > radius


def _tiles(length: int, size: int, radius: int) -> list[tuple[range, range]]:
    """Cut an axis into tiles, and pair each with the range that lies within `radius` of it."""
    starts = range(0, length, size)
    return [
        (range(s, min(length, s + size)), range(max(0, s - radius), min(length, s + size + radius)))
        for s in starts
    ]


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


class Propagator:
    """The context is the first frame and the 7 latest. Tokens and soft labels are [row, column, channel]."""

    def __init__(self, tokens: Tensor, labels: Tensor, radius: int) -> None:
        self.radius, self.seen = radius, 1
        self.tokens = F.normalize(tokens, dim=-1)[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
        self.labels = labels.to(tokens)[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)

    @staticmethod
    def _mix(queries: Tensor, keys: Tensor, labels: Tensor, outside: Tensor) -> Tensor:
        """Return the weighted mean of the labels of each query's nearest keys.

        `queries` is [n, dim], `keys` and `labels` are [position, frame, channel], and `outside` is
        [position, n].
        """
        cosines = keys @ queries.T
        # The best 5 of all lie at the 5 positions whose best frame is best, so an eighth is searched.
        best, indices = cosines.amax(1).masked_fill_(outside, -torch.inf).topk(min(TOP_K, len(keys)), dim=0)
        candidates = cosines[indices, :, torch.arange(len(queries), device=keys.device)]  # [index, n, frame]
        candidates = candidates.masked_fill_(best.isinf()[..., None], -torch.inf).transpose(0, 1).flatten(1)
        top, picks = candidates.topk(min(TOP_K, candidates.shape[1]), dim=1)
        chosen = labels[indices.T.gather(1, picks // keys.shape[1]), picks % keys.shape[1]]
        return ((top / TEMPERATURE).softmax(1)[..., None] * chosen).sum(1)

    def step(self, tokens: Tensor) -> Tensor:
        """Return the next frame's soft labels, and add that frame to the context."""
        tokens, frames = F.normalize(tokens, dim=-1), min(self.seen, 1 + RECENT_FRAMES)
        height, width, _ = tokens.shape
        found = torch.empty_like(self.labels[:, :, 0])
        side = self.radius + 1 if tokens.is_cpu else 4 * self.radius + 1  # a GPU wants few, large products
        for columns, near_columns in _tiles(width, side, self.radius):
            keys = self.tokens[:, _slice(near_columns), :frames].contiguous()
            labels = self.labels[:, _slice(near_columns), :frames].contiguous()
            across = _outside(columns, near_columns, self.radius).to(tokens.device)
            for rows, near_rows in _tiles(height, (side + 1) // 2, self.radius):
                down = _outside(rows, near_rows, self.radius).to(tokens.device)
                outside = (down[:, None, :, None] | across[None, :, None, :]).flatten(2).flatten(0, 1)
                near, tile = _slice(near_rows), (_slice(rows), _slice(columns))
                queries = tokens[tile].flatten(0, 1)
                mixed = self._mix(queries, keys[near].flatten(0, 1), labels[near].flatten(0, 1), outside)
                found[tile] = mixed.unflatten(0, (len(rows), len(columns)))
        slot = 1 + (self.seen - 1) % RECENT_FRAMES
        self.tokens[:, :, slot], self.labels[:, :, slot], self.seen = tokens, found, self.seen + 1
        return found
