"""The temporal transformer E, and the small heads that its tasks read it through."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tssl.errors import SettingError
from tssl.pretext.samplers import CLIP_FRAMES
from tssl.pretext.settings import TemporalSettings

# Takes the tokens' dimension; its module maps [clip, 8, dim] to [clip, 8, any width].
ModelFactory = Callable[[int], nn.Module]


class TemporalTransformer(nn.Module):
    """Appendix C.1.1: a linear layer with GELU, learned positions, and PyTorch's transformer layers."""

    def __init__(self, dim: int, settings: TemporalSettings) -> None:
        super().__init__()
        width = settings.width
        self.reduce = nn.Sequential(nn.Linear(dim, width), nn.GELU())
        self.positions = nn.Embedding(CLIP_FRAMES, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width,
                    settings.heads,
                    settings.mlp_ratio * width,
                    settings.dropout,
                    batch_first=True,
                    norm_first=settings.pre_norm,
                )
                for _ in range(settings.layers)
            )
        )
        self.norm = nn.LayerNorm(width) if settings.pre_norm else nn.Identity()
        if settings.pre_norm:
            nn.init.normal_(self.positions.weight, std=0.2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.layers(self.reduce(tokens) + self.positions.weight))


class TemporalModel(nn.Module):
    def __init__(self, dim: int, settings: TemporalSettings, factory: ModelFactory | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = factory(dim) if factory else TemporalTransformer(dim, settings)
        with torch.no_grad():
            shape = self.backbone.eval()(torch.zeros(2, CLIP_FRAMES, dim)).shape
        if len(shape) != 3 or shape[:2] != (2, CLIP_FRAMES):
            raise SettingError(
                f"a model must map [2, 8, {dim}] to [2, 8, width]; this one gave {list(shape)}"
            )
        width = shape[-1]
        pooled = 2 * width
        self.ofl = nn.Linear(width, 1)
        self.tsp = nn.Linear(width, len(settings.skips or ()))
        self.project = nn.Sequential(nn.Linear(pooled, pooled), nn.ReLU(), nn.Linear(pooled, 128))
        self.train()

    def forward(self, tokens: Tensor) -> Tensor:
        """[clip, 8, dim] frame tokens f to [clip, 8, width] outputs e."""
        if self.settings.centre:
            tokens = tokens - tokens.mean(1, keepdim=True)
            tokens = tokens * torch.rsqrt(tokens.square().mean((1, 2), keepdim=True) + 1e-6)
        if self.training and self.settings.channel_dropout:
            # The same channels go from every frame of a clip: no clip can then be learned by heart.
            keep = 1 - self.settings.channel_dropout
            tokens = tokens * (torch.rand_like(tokens[:, :1]) < keep).div(keep)
        return self.backbone(tokens)

    def ofl_logits(self, outputs: Tensor) -> Tensor:
        """Eq. 1's linear layer: [clip, 8]."""
        return self.ofl(outputs)[..., 0]

    def tsp_logits(self, outputs: Tensor) -> Tensor:
        """A linear layer on the difference of consecutive outputs: [clip, 7, class]."""
        return self.tsp(outputs.diff(dim=1))

    def embedding(self, outputs: Tensor) -> Tensor:
        """What the contrastive loss compares."""
        return self.project(pool(outputs, "halves"))


def pool(outputs: Tensor, pooling: str) -> Tensor:
    """One vector for each clip. A plain mean loses the direction of time, which two halves keep."""
    parts = 2 if pooling == "halves" else 1
    return outputs.unflatten(1, (parts, -1)).mean(2).flatten(1)
