"""Compute an encoder's patch tokens for frames of any shape."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl._core.errors import TsslError, check_range
from tssl.encoders.image import FrameEncoder


def _positions(stored: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """Resize a ViT's position embeddings as DINO does. timm's rule moves J&F by 0.3 from DINO's script."""
    if old == new:
        return stored
    prefix, grid = stored.split([stored.shape[1] - old[0] * old[1], old[0] * old[1]], dim=1)
    scales = [(now + 0.1) / before for before, now in zip(old, new, strict=True)]
    grid = F.interpolate(grid.mT.unflatten(2, old), scale_factor=scales, mode="bicubic")
    return torch.cat([prefix, grid.flatten(2).mT], dim=1)


def patch_layers(encoder: FrameEncoder) -> Any:
    """Return timm's description of each layer that gives patch tokens."""
    if not hasattr(encoder.model, "forward_intermediates"):
        raise TsslError(f"{encoder.info.name} gives no patch tokens; use a ViT, a Swin or a ResNet")
    return encoder.model.feature_info


class PatchEncoder(nn.Module):
    """Map [frame, height, width, 3] uint8 to [frame, row, column, dim] tokens, after the final norm."""

    def __init__(self, encoder: FrameEncoder, height: int, width: int, layer: int | None = None) -> None:
        """`layer` counts blocks (or timm's stages of a Swin or CNN) from 1; None is the last."""
        super().__init__()
        self.encoder = copy.deepcopy(encoder)
        model: Any = self.encoder.model
        layers = patch_layers(encoder)
        if hasattr(model, "set_input_size") and {height, width} != {encoder.info.image_size}:
            model.set_input_size(img_size=(height, width))
        if encoder.can_split and model.pos_embed is not None:
            grids = encoder.model.patch_embed.grid_size, model.patch_embed.grid_size
            model.pos_embed.data = _positions(encoder.model.pos_embed, *grids)
        check_range("layer", 1 if layer is None else layer, 1, len(layers))
        self.index = -1 if layer is None else layer - 1
        self.eval().requires_grad_(False)

    def forward(self, frames: Tensor) -> Tensor:
        (tokens,) = self.encoder.model.forward_intermediates(
            self.encoder.normalised(frames),
            indices=[self.index],
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
        return tokens.permute(0, 2, 3, 1)


def patch_size(encoder: FrameEncoder) -> int:
    """Return the side of a patch in pixels, or the stride of the last stage."""
    return int(encoder.model.feature_info[-1]["reduction"]) if hasattr(encoder.model, "feature_info") else 32
