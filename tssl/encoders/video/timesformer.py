"""Build TimeSformer (Bertasius et al., 2021) by adding attention over time to the blocks of a timm ViT."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl._core.errors import SettingError
from tssl.encoders.image import FrameEncoder
from tssl.encoders.video.attention import attend
from tssl.encoders.video.base import MAX_FRAMES, VideoBackbone


class _TimeAttention(nn.Module):
    """Each patch attends to its position in the other frames. The layer starts as a copy that adds zero."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm, self.attn = copy.deepcopy(block.norm1), copy.deepcopy(block.attn)
        self.out = nn.Linear(block.attn.proj.out_features, block.attn.proj.out_features)

    def restart(self, block: Any) -> None:
        self.norm.load_state_dict(block.norm1.state_dict())
        self.attn.load_state_dict(block.attn.state_dict())
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Attend over the frames of a [clip, frame, patch, dim] tensor."""
        attn, out = self.attn, self.out
        qkv = attn.qkv(self.norm(x)).unflatten(-1, (3, attn.num_heads, -1))
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in qkv.unbind(3))  # patches count as heads
        mixed = attend(attn.q_norm(q), attn.k_norm(k), v)
        mixed = attn.norm(mixed.transpose(1, 2).reshape(x.shape))
        # Two linear layers in a row are one, and the product of their weights costs next to nothing.
        bias = out.bias if attn.proj.bias is None else out(attn.proj.bias)
        return F.linear(mixed, out.weight @ attn.proj.weight, bias)


class _Network(nn.Module):
    def __init__(self, vit: Any, frames: int) -> None:
        super().__init__()
        self.times = nn.Parameter(torch.zeros(frames, 1, vit.embed_dim))
        self.video_embed = copy.deepcopy(vit.patch_embed)
        self.vit = copy.deepcopy(vit)
        for block in self.vit.blocks:
            block.time = _TimeAttention(block)


class TimeSformer(VideoBackbone):
    kind, tubelet, usual_frames = "timesformer", 1, 8
    has_cls = True

    @classmethod
    def check_frames(cls, frames: int) -> None:
        if not 2 <= frames <= MAX_FRAMES:
            raise SettingError(f"TimeSformer takes clips of 2 to {MAX_FRAMES} frames; got frames={frames}")

    def _build(self, image: FrameEncoder, frames: int) -> nn.Module:
        self.grid, self.widths = image.model.patch_embed.grid_size[0], [image.info.dim]
        return _Network(image.model, frames)

    def inflate(self) -> None:
        self.model.video_embed.load_state_dict(self.model.vit.patch_embed.state_dict())
        nn.init.zeros_(self.model.times)
        for block in self.model.vit.blocks:
            block.time.restart(block)

    def set_frames(self, frames: int) -> None:
        super().set_frames(frames)
        times = self.model.times
        times.data = times.data[((torch.arange(frames) + 0.5) * len(times) / frames).long()]

    def _image_state(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.model.vit.state_dict().items() if ".time." not in name}

    def patches(self, clips: Tensor) -> Tensor:
        embed = self.model.vit.patch_embed if clips.shape[1] == 1 else self.model.video_embed
        return embed(self.normalised(clips.flatten(0, 1))).reshape(*clips.shape[:2], self.grid, self.grid, -1)

    def _with_positions(self, patches: Tensor) -> Tensor:
        """Return [clip, frame, token, dim] with positions added, and a copy of CLS in every frame."""
        vit, frames = self.model.vit, patches.flatten(0, 1)
        if patches.shape[1] > 1:
            frames = (patches + self.model.times[:, None]).flatten(0, 1)
        x = vit.norm_pre(vit._pos_embed(frames if vit.dynamic_img_size else frames.flatten(1, 2)))
        return x.unflatten(0, patches.shape[:2])

    def _through(self, block: Any, x: Tensor, cls_alone: bool = False) -> Tensor:
        if x.shape[1] == 1:
            return block(x[:, 0])[:, None]
        prefix = self.model.vit.num_prefix_tokens
        x = x + F.pad(block.time(x[:, :, prefix:]), (0, 0, prefix, 0))
        change = block.ls1(block.attn(block.norm1(x).flatten(0, 1))).view(x.shape)
        shared = change[:, :, :prefix].mean(1, keepdim=True).expand(-1, x.shape[1], -1, -1)
        x = x[:, :, :prefix] + shared if cls_alone else x + torch.cat([shared, change[:, :, prefix:]], 2)
        return x + block.ls2(block.mlp(block.norm2(x)))

    def _blocks(self, x: Tensor, which: slice) -> Tensor:
        for block in self.model.vit.blocks[which]:
            x = self._through(block, x)
        return x

    def first_blocks(self, crops: Tensor, count: int) -> Tensor:
        x = self._with_positions(self.patches(crops.unflatten(0, (-1, self.frames))))
        return self._blocks(x, slice(count)).flatten(0, 1)

    def last_blocks(self, x: Tensor, first: int) -> Tensor:
        vit, x = self.model.vit, self._blocks(x.unflatten(0, (-1, self.frames)), slice(first, -1))
        return vit.fc_norm(vit.norm(self._through(vit.blocks[-1], x, cls_alone=True))[:, :, 0].flatten(0, 1))

    def maps(self, patches: Tensor) -> list[Tensor]:
        vit, x = self.model.vit, self._blocks(self._with_positions(patches), slice(None))
        return [
            vit.norm(x[:, :, vit.num_prefix_tokens :]).view(patches.shape),
            vit.fc_norm(vit.norm(x[:, 0, 0])),
        ]
