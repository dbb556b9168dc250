"""Build torchvision's Video Swin (Liu et al., 2022) with the weights of a timm Swin."""

import copy
import re
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.models.video.swin_transformer import SwinTransformer3d

from tssl._core.errors import SettingError
from tssl.encoders.image import FrameEncoder
from tssl.encoders.video.base import MAX_FRAMES, VideoBackbone
from tssl.encoders.video.windows import WindowAttention

WINDOW_TIME = 8  # patches, so 16 frames
_TABLE = "relative_position_bias_table"


def _video_name(name: str) -> str:
    """Return our name for a weight of timm's Swin, in which a stage starts with its patch merging."""
    name = re.sub(r"^layers\.(\d+)\.downsample", lambda m: f"features.{2 * int(m[1]) - 1}", name)
    name = re.sub(r"^layers\.(\d+)\.blocks", lambda m: f"features.{2 * int(m[1])}", name)
    name = name.replace("mlp.fc1", "mlp.0").replace("mlp.fc2", "mlp.3")
    return name.replace("patch_embed", "image_embed") if name.startswith("patch_embed") else f"swin.{name}"


def _block(*arguments: Any, attn_layer: Any, **options: Any) -> nn.Module:
    return SwinTransformerBlock(*arguments, attn_layer=WindowAttention, **options)


def _same_time(table: Tensor) -> Tensor:
    """Return the part of a 3D relative position bias that applies between patches of the same time."""
    return table.unflatten(0, (2 * WINDOW_TIME - 1, -1))[WINDOW_TIME - 1]


class VideoSwin(VideoBackbone):
    kind, tubelet, usual_frames = "swin", 2, 16

    @classmethod
    def check_frames(cls, frames: int) -> None:
        window = cls.tubelet * WINDOW_TIME
        if not 0 < frames <= MAX_FRAMES or frames % (window if frames > window else cls.tubelet):
            raise SettingError(
                f"Video Swin takes an even number of frames up to {window}, or a multiple of {window} up to "
                f"{MAX_FRAMES}; got frames={frames}"
            )

    def _build(self, image: FrameEncoder, frames: int) -> nn.Module:
        source, size = image.model, image.info.image_size
        blocks = [stage.blocks[0] for stage in source.layers]
        patch, window = source.patch_embed.patch_size[0], blocks[0].window_size[0]
        if len(blocks) < 2 or size % (patch * 2 ** (len(blocks) - 1) * window):
            raise SettingError(
                f"at {size} px, the windows of {image.info.name} do not fill its stages; use its own size"
            )
        self.grid = size // patch // 2 ** (len(blocks) - 2)
        self.widths = [image.info.dim // 2, image.info.dim]
        swin = SwinTransformer3d(
            [self.tubelet, patch, patch],
            source.embed_dim,
            [len(stage.blocks) for stage in source.layers],
            [block.attn.num_heads for block in blocks],
            [WINDOW_TIME, window, window],
            blocks[0].mlp_ratio,
            stochastic_depth_prob=0.0,
            norm_layer=partial(nn.LayerNorm, eps=source.norm.eps),
            block=_block,
        )
        del swin.head
        model = nn.ModuleDict({"image_embed": copy.deepcopy(source.patch_embed), "swin": swin})
        for name, value in self._shared(model, image).items():
            value.copy_(source.get_parameter(name).detach())
        return model

    @staticmethod
    def _shared(model: nn.Module, image: FrameEncoder) -> dict[str, Tensor]:
        """Return views of the weights that images use, under timm's names."""
        state = model.state_dict()
        found = {name: state[_video_name(name)] for name, _ in image.model.named_parameters()}
        return {name: _same_time(value) if name.endswith(_TABLE) else value for name, value in found.items()}

    def inflate(self) -> None:
        state = self.model.state_dict()
        for name, value in state.items():
            if name.startswith("swin.patch_embed"):
                flat = state[name.replace("swin.patch_embed", "image_embed")]
                value.copy_(flat[:, :, None] / self.tubelet if value.ndim == 5 else flat)
            elif name.endswith(_TABLE):
                value.copy_(_same_time(value).repeat(2 * WINDOW_TIME - 1, 1))

    def _image_state(self) -> dict[str, Tensor]:
        return self._shared(self.model, self._source[0])

    def patches(self, clips: Tensor) -> Tensor:
        frames = self.normalised(clips.flatten(0, 1))
        if clips.shape[1] == 1:
            return self.model.image_embed(frames)[:, None]
        return self.model.swin.patch_embed(frames.unflatten(0, clips.shape[:2]).transpose(1, 2))

    def _cut(self, blocks: int) -> tuple[nn.Module, nn.Module]:
        """Split the layers into those before the block of this index and the rest."""
        stages = self.model.swin.features
        layers = [layer for index, part in enumerate(stages) for layer in ([part] if index % 2 else part)]
        cut = [n for n, layer in enumerate(layers) if isinstance(layer, SwinTransformerBlock)][blocks]
        return nn.Sequential(*layers[:cut]), nn.Sequential(*layers[cut:])

    def first_blocks(self, crops: Tensor, count: int) -> Tensor:
        x = self._cut(count)[0](self.patches(crops.unflatten(0, (-1, self.frames))))
        return x.reshape(crops.shape[0], *x.shape[2:4], -1)  # a row for each crop; `last_blocks` undoes it

    def last_blocks(self, x: Tensor, first: int) -> Tensor:
        x = x.reshape(-1, self.frames // self.tubelet, *x.shape[1:3], self.tubelet * x.shape[3])
        features = self.model.swin.norm(self._cut(first)[1](x)).mean((1, 2, 3))
        return features[:, None].expand(-1, self.frames, -1).flatten(0, 1)

    def maps(self, patches: Tensor) -> list[Tensor]:
        swin = self.model.swin
        fine = swin.features[:-2](patches)
        return [fine, swin.norm(swin.features[-2:](fine))]
