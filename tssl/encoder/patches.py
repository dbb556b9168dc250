"""An encoder's patch tokens, for frames of any shape."""

import copy
from typing import Any

from torch import Tensor, nn

from tssl.encoder.model import FrameEncoder
from tssl.errors import TsslError, check_range


class PatchEncoder(nn.Module):
    """[frame, height, width, 3] uint8 to [frame, row, column, dim], after the final norm."""

    def __init__(self, encoder: FrameEncoder, height: int, width: int, layer: int | None = None) -> None:
        """`layer` counts blocks (or timm's stages of a Swin or CNN) from 1; None is the last."""
        super().__init__()
        self.encoder = copy.deepcopy(encoder)
        model: Any = self.encoder.model
        if not hasattr(model, "forward_intermediates"):
            raise TsslError(f"{encoder.info.name} gives no patch tokens; use a ViT, a Swin or a ResNet")
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(height, width))
        check_range("layer", 1 if layer is None else layer, 1, len(model.feature_info))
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
    """The side of a patch, or the stride of the last stage."""
    return int(encoder.model.feature_info[-1]["reduction"]) if hasattr(encoder.model, "feature_info") else 32
