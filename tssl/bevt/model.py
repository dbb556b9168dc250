"""The image and video streams share one backbone, and each has its own mask token and decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl.encoders.video.base import VideoBackbone
from tssl.train.trainable import in_chunks, unfreeze

_SHARPNESS = 16.0  # the first logits are about this many times a cosine


def _finer(x: Tensor, side: int) -> Tensor:
    """Rearrange [clip, time, row, column, side * side * dim] into a map that is `side` times as fine."""
    return x.unflatten(-1, (side, side, -1)).transpose(3, 4).flatten(4, 5).flatten(2, 3)


def _start_as(layer: nn.Linear, weight: Tensor, bias: Tensor | None = None) -> None:
    layer.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight)) if bias is None else bias})


class _Upsampling(nn.Module):
    """Swin's last stage is upsampled, joined with the stage before and projected, then upsampled in time.

    A transposed convolution whose stride is its kernel is a linear layer, and so is computed as one.
    """

    def __init__(self, fine: int, coarse: int, tubelet: int) -> None:
        super().__init__()
        self.norm, self.space = nn.LayerNorm(fine), nn.Linear(coarse, 4 * fine)
        self.project = nn.Linear(2 * fine, fine)
        self.time = nn.Linear(fine, tubelet * fine) if tubelet > 1 else nn.Identity()
        _start_as(self.project, torch.eye(fine, 2 * fine))  # the stage before, alone
        if isinstance(self.time, nn.Linear):  # each frame gets the prediction that an image would
            _start_as(self.time, torch.eye(fine).repeat(tubelet, 1))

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

    def rows(self, maps: list[Tensor], wanted: Tensor) -> Tensor:
        """Return the features to classify, as [wanted position, frame of its patch, dim]."""
        return self.upsample(maps, wanted) if self.upsample else maps[0][wanted][:, None]


class MaskedModel(nn.Module):
    def __init__(self, backbone: VideoBackbone, vocabulary: int, blocks: int | None = None) -> None:
        """With frozen blocks the mask tokens stay as primed, so that no gradient has to pass those blocks."""
        super().__init__()
        self.encoder, size = backbone, backbone.info.image_size
        width = backbone.patches(torch.zeros(1, 1, size, size, 3)).shape[-1]
        self.image: Any = _Stream(backbone, width, 1, vocabulary)
        self.video: Any = _Stream(backbone, width, backbone.tubelet, vocabulary)
        frozen = unfreeze(backbone.model, blocks)
        for stream in (self.image, self.video):
            stream.mask_token.requires_grad_(not frozen)

    def train(self, mode: bool = True) -> MaskedModel:
        super().train(mode).encoder.eval()  # as in every trainer, no path is dropped
        return self

    @torch.no_grad()
    def prime(self, crops: Tensor, tokens: Tensor) -> None:
        """Initialise the image stream to suit a pretrained encoder, given some crops and their tokens.

        The mask token is a patch of their mean colour: zeros would garble even the visible patches.
        Each token's weights point to the mean feature of the unmasked patches that have it.
        """
        backbone, classify, device = self.encoder, self.image.classify, self.image.mask_token.device
        colour = crops[:, ::8, ::8].float().mean((0, 1, 2)).expand(1, 1, *crops.shape[1:]).to(device)
        self.image.mask_token.copy_(backbone.patches(colour)[0, 0, 0, 0])

        def features(some: Tensor) -> Tensor:
            maps = backbone.maps(backbone.patches(some[:, None].to(device)))
            return self.image.rows(maps, torch.ones_like(maps[0][..., 0], dtype=torch.bool)).float().cpu()

        rows = in_chunks(features, crops, False)[:, 0]
        mean = rows.mean(0)
        sums = torch.zeros(classify.weight.shape).index_add_(0, tokens.flatten(), rows.sub_(mean))
        weight = F.normalize(sums, dim=1) * _SHARPNESS / rows.norm(dim=1).mean().clamp(min=1e-3)
        _start_as(classify, weight, -(weight * mean).sum(1))

    def inflate(self) -> None:
        """Start the video stream from the image stream."""
        self.encoder.inflate()
        self.video.load_state_dict(self.video.state_dict() | self.image.state_dict())

    def forward(self, clips: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return [masked position, frame of its patch, token] logits, and any CLS tokens.

        `clips` is [clip, frame, size, size, 3] uint8, and `mask` is [clip, time, grid, grid].
        An image is a clip of one frame.
        """
        stream, patches = self.image if clips.shape[1] == 1 else self.video, self.encoder.patches(clips)
        side = patches.shape[2] // mask.shape[2]
        hidden = mask.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., None]
        maps = self.encoder.maps(torch.where(hidden, stream.mask_token, patches))
        return stream.classify(stream.rows(maps, mask)), maps[-1]
