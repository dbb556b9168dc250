"""The rule of DINO's script: each patch takes the labels of its nearest patches in the context."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

RECENT_FRAMES, TOP_K, TEMPERATURE = 7, 5, 0.1


@lru_cache(4096)
def _outside(queries: range, keys: range, radius: int) -> Tensor:
    """[key, query] along one axis."""
    return (torch.tensor(keys)[:, None] - torch.tensor(queries)).abs() > radius


def _tiles(length: int, size: int, radius: int) -> list[tuple[range, range]]:
    """Stretches of an axis, each with the stretch that its windows cover."""
    starts = range(0, length, size)
    return [
        (range(s, min(length, s + size)), range(max(0, s - radius), min(length, s + size + radius)))
        for s in starts
    ]


def _part(stretch: range) -> slice:
    return slice(stretch.start, stretch.stop)


class Propagator:
    """The context is the first frame and the 7 latest. Tokens and soft labels are [row, column, channel]."""

    def __init__(self, tokens: Tensor, labels: Tensor, radius: int) -> None:
        self.radius, self.seen = radius, 1
        self.tokens = F.normalize(tokens, dim=-1)[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
        self.labels = labels.to(tokens)[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)

    @staticmethod
    def _mix(queries: Tensor, keys: Tensor, labels: Tensor, outside: Tensor) -> Tensor:
        """Queries [n, dim], keys and labels [place, frame, channel], outside [place, n]."""
        cosines = keys @ queries.T
        # The best 5 of all lie at the 5 places whose best frame is best, so an eighth is searched.
        best, places = cosines.amax(1).masked_fill_(outside, -torch.inf).topk(min(TOP_K, len(keys)), dim=0)
        candidates = cosines[places, :, torch.arange(len(queries), device=keys.device)]  # [place, n, frame]
        candidates = candidates.masked_fill_(best.isinf()[..., None], -torch.inf).transpose(0, 1).flatten(1)
        top, picks = candidates.topk(min(TOP_K, candidates.shape[1]), dim=1)
        chosen = labels[places.T.gather(1, picks // keys.shape[1]), picks % keys.shape[1]]
        return ((top / TEMPERATURE).softmax(1)[..., None] * chosen).sum(1)

    def step(self, tokens: Tensor) -> Tensor:
        """The next frame's soft labels."""
        tokens, frames = F.normalize(tokens, dim=-1), min(self.seen, 1 + RECENT_FRAMES)
        height, width, _ = tokens.shape
        found = torch.empty_like(self.labels[:, :, 0])
        side = self.radius + 1 if tokens.is_cpu else 4 * self.radius + 1  # a GPU wants few, large products
        for columns, near_columns in _tiles(width, side, self.radius):
            keys, labels = (
                x[:, _part(near_columns), :frames].contiguous() for x in (self.tokens, self.labels)
            )
            across = _outside(columns, near_columns, self.radius).to(tokens.device)
            for rows, near_rows in _tiles(height, (side + 1) // 2, self.radius):
                down = _outside(rows, near_rows, self.radius).to(tokens.device)
                outside = (down[:, None, :, None] | across[None, :, None, :]).flatten(2).flatten(0, 1)
                near, tile = _part(near_rows), (_part(rows), _part(columns))
                mixed = self._mix(
                    tokens[tile].flatten(0, 1), keys[near].flatten(0, 1), labels[near].flatten(0, 1), outside
                )
                found[tile] = mixed.unflatten(0, (len(rows), len(columns)))
        slot = 1 + (self.seen - 1) % RECENT_FRAMES
        self.tokens[:, :, slot], self.labels[:, :, slot], self.seen = tokens, found, self.seen + 1
        return found
