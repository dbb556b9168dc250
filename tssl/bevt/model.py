"""The two streams: one backbone, and for each a mask token and a decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from tssl.backbones.base import VideoBackbone
from tssl.tuning.trainable import unfreeze


def _finer(x: Tensor, side: int) -> Tensor:
    """[clip, time, row, column, side * side * dim] to a map that is `side` times as fine."""
    return x.unflatten(-1, (side, side, -1)).transpose(3, 4).flatten(4, 5).flatten(2, 3)


class _Upsampling(nn.Module):
    """Swin's last stage is upsampled, joined with the stage before and projected, then upsampled in time.

    A transposed convolution whose stride is its kernel is a linear layer, and so is computed as one.
    """

    def __init__(self, fine: int, coarse: int, tubelet: int) -> None:
        super().__init__()
        self.norm, self.space = nn.LayerNorm(fine), nn.Linear(coarse, 4 * fine)
        self.project = nn.Linear(2 * fine, fine)
        self.time = nn.Linear(fine, tubelet * fine) if tubelet > 1 else nn.Identity()
        if tubelet > 1:  # each frame starts with the prediction that an image would get
            self.time.load_state_dict(
                {"weight": torch.eye(fine).repeat(tubelet, 1), "bias": torch.zeros(tubelet * fine)}
            )

    def forward(self, maps: list[Tensor], mask: Tensor) -> Tensor:
        fine, coarse = self.norm(maps[0][mask]), _finer(self.space(maps[1]), 2)[mask]
        return self.time(self.project(torch.cat([fine, coarse], 1))).view(len(fine), -1, fine.shape[1])


class _Stream(nn.Module):
    def __init__(self, backbone: VideoBackbone, patch_width: int, tubelet: int, vocabulary: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(torch.zeros(patch_width))
        fine, *coarse = backbone.widths
        self.upsample = _Upsampling(fine, coarse[0], tubelet) if coarse else None
        self.classify = nn.Linear(fine, vocabulary)
        nn.init.zeros_(self.classify.weight)  # so that no random gradient reaches the pretrained weights


class MaskedModel(nn.Module):
    def __init__(self, backbone: VideoBackbone, vocabulary: int, blocks: int | None = None) -> None:
        """With frozen blocks the mask tokens stay at zero, so that no gradient has to pass those blocks."""
        super().__init__()
        self.encoder, size = backbone, backbone.info.image_size
        width = backbone.patches(torch.zeros(1, 1, size, size, 3)).shape[-1]
        self.image: Any = _Stream(backbone, width, 1, vocabulary)
        self.video: Any = _Stream(backbone, width, backbone.tubelet, vocabulary)
        frozen = unfreeze(backbone.model, blocks)
        for stream in (self.image, self.video):
            stream.mask_token.requires_grad_(not frozen)

    def train(self, mode: bool = True) -> "MaskedModel":
        super().train(mode).encoder.eval()  # as in every trainer, no path is dropped
        return self

    def inflate(self) -> None:
        """Start the video stream from the image stream."""
        self.encoder.inflate()
        self.video.load_state_dict(self.video.state_dict() | self.image.state_dict())

    def forward(self, clips: Tensor, mask: Tensor) -> Tensor:
        """[masked position, frame of its patch, token] logits. Images are clips of one frame.

        `clips` is [clip, frame, size, size, 3] uint8, and `mask` is [clip, time, grid, grid].
        """
        stream, patches = self.image if clips.shape[1] == 1 else self.video, self.encoder.patches(clips)
        side = patches.shape[2] // mask.shape[2]
        hidden = mask.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., None]
        maps = self.encoder.maps(torch.where(hidden, stream.mask_token, patches))
        return stream.classify(stream.upsample(maps, mask) if stream.upsample else maps[0][mask][:, None])
