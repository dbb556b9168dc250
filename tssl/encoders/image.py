"""Load a timm model as a function from uint8 crops to frame tokens."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tssl.encoders.files import EncoderFiles, find_files, video_model  # isort: skip  (it silences the hub)

import timm
import torch
import torch.nn.functional as F
from timm.layers import Attention, create_act_layer
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from tssl._core.artefact import read_json
from tssl._core.errors import TsslError, one_line
from tssl._core.progress import SILENT, Progress
from tssl.encoders.checkpoints import foreign_model
from tssl.encoders.info import EncoderInfo

_DINOV2_SIZE = 518


def _has_plain_last_block(model: Any) -> bool:
    if type(model) is not VisionTransformer:
        return False
    block: Any = model.blocks[-1]
    return (
        type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None
    )


def _cls_through_last_block(block: Any, x: Tensor) -> Tensor:
    """Run the last ViT block for the CLS row alone. No other row is read, and skipping them saves 6%."""
    attention = block.attn
    qkv = attention.qkv(block.norm1(x)).unflatten(-1, (3, attention.num_heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)  # each [crop, head, patch, channel]
    mixed = F.scaled_dot_product_attention(attention.q_norm(q[:, :, :1]), attention.k_norm(k), v)
    x = x[:, :1] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return x + block.ls2(block.mlp(block.norm2(x)))


class FrameEncoder(nn.Module):
    """This is the paper's F. It normalises [crop, size, size, 3] uint8 and maps it to [crop, dim]."""

    mean: Tensor
    std: Tensor
    sparse = False  # whether a short clip has only a few crops, which a larger batch would have to pad

    def __init__(self, model: Any, info: EncoderInfo) -> None:
        super().__init__()
        self.model = model
        self.info = info
        self.register_buffer("mean", 255 * torch.tensor(info.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(info.std).view(3, 1, 1))

    @property
    def frames(self) -> int:
        return self.info.frames

    @property
    def can_split(self) -> bool:
        """Tell whether the model can be run in two halves, by `first_blocks` and `last_blocks`."""
        return self.info.pooling == "cls" and _has_plain_last_block(self.model)

    def normalised(self, crops: Tensor) -> Tensor:
        return (crops.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std

    def first_blocks(self, crops: Tensor, count: int) -> Tensor:
        model = self.model
        return model.blocks[:count](
            model.norm_pre(model._pos_embed(model.patch_embed(self.normalised(crops))))
        )

    def last_blocks(self, x: Tensor, first: int) -> Tensor:
        blocks = self.model.blocks
        return self._cls(self.model.norm(_cls_through_last_block(blocks[-1], blocks[first:-1](x))))

    def forward(self, crops: Tensor) -> Tensor:
        if self.can_split:
            return self.last_blocks(self.first_blocks(crops, 0), 0)
        x = self.normalised(crops)
        return self.model(x) if self.info.pooling == "pooled" else self._cls(self.model.forward_features(x))

    def _cls(self, x: Tensor) -> Tensor:
        # A model that was made for average pooling keeps its last norm after the pooling.
        return self.projected(self.model.fc_norm(x[:, 0]) if hasattr(self.model, "fc_norm") else x[:, 0])

    def projected(self, x: Tensor) -> Tensor:
        """Apply CLIP's projection, if the model has kept one."""
        return self.model.head(x) if isinstance(getattr(self.model, "head", None), nn.Linear) else x

    def save(self, folder: Path) -> None:
        """Write the configuration and the weights in timm's format."""
        size = self.info.image_size
        timm.models.save_for_hf(
            self.model, str(folder), safe_serialization=True, data_config={"input_size": (3, size, size)}
        )


class WithPatches(nn.Module):
    """Map crops to [crop, 1 + patch, dim]: the frame's token, then the last layer's patch tokens by rows."""

    sparse = True

    def __init__(self, encoder: FrameEncoder) -> None:
        super().__init__()
        self.encoder, self.info = encoder, encoder.info
        self.eval()

    def forward(self, crops: Tensor) -> Tensor:
        encoder, model = self.encoder, self.encoder.model
        x = model.forward_features(encoder.normalised(crops))
        token = model.forward_head(x) if self.info.pooling == "pooled" else encoder._cls(x)
        if x.ndim == 4:
            x = x.flatten(1, 2) if getattr(model, "output_fmt", "") == "NHWC" else x.flatten(2).mT
        count = math.isqrt(x.shape[1] - getattr(model, "num_prefix_tokens", 0)) ** 2
        patches = encoder.projected(x[:, -count:])
        if (lacking := self.info.dim - patches.shape[2]) != 0:  # some CNNs change the width after pooling
            patches = F.pad(patches, (0, lacking))
        return torch.cat([token[:, None], patches], dim=1)


def from_folder(folder: Path, pretrained: bool) -> Any:
    return timm.create_model(f"local-dir:{folder}", pretrained=pretrained)


def _has_projection(model: Any) -> bool:
    """Tell whether timm's classifier is CLIP's projection, which unlike a trained classifier has no bias."""
    head, is_clip = model.get_classifier(), "_clip_" in model.pretrained_cfg.get("architecture", "")
    return (
        is_clip and type(model) is VisionTransformer and isinstance(head, nn.Linear) and not head.bias.any()
    )


def _create(files: EncoderFiles, projected: bool) -> Any:
    if files.timm_name:
        overlay = {"file": str(files.weights), "custom_load": False}
        model: Any = timm.create_model(files.name, pretrained=True, pretrained_cfg_overlay=overlay)
    elif files.config and "architecture" in read_json(files.config):
        model = from_folder(files.config.parent, pretrained=True)
    else:
        model = foreign_model(files.weights, files.part, read_json(files.config) if files.config else None)
    if not (projected and _has_projection(model)):
        model.reset_classifier(0)  # only now: asked to drop it while loading, timm loads non-strictly
    elif files.config is None or "architecture" in read_json(files.config):
        # timm gives OpenAI's weights another activation than they were trained with.
        for block in model.blocks if model.pretrained_cfg.get("tag") == "openai" else ():
            block.mlp.act = create_act_layer("quick_gelu")
    return model


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any failure inside the block into an error that names the encoder."""
    try:
        yield
    except TsslError:
        raise
    except Exception as error:  # timm reports a file that does not fit in many ways
        raise TsslError(
            f"cannot load the encoder {name} ({one_line(error)}); check its files and the image size"
        ) from None


def describe(files: EncoderFiles, model: Any, image_size: int | None) -> FrameEncoder:
    """Freeze a timm model and wrap it with its preprocessing."""
    config = timm.data.resolve_model_data_config(model)
    size = image_size or config["input_size"][-1]
    if size == _DINOV2_SIZE and image_size is None and not files.weights.with_name("encoder.json").exists():
        size = 224  # a seventh of the cost, and the size of DINOv2's own evaluations
    if size != config["input_size"][-1] and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    model.eval().requires_grad_(False)
    pooling = "cls" if getattr(model, "cls_token", None) is not None else "pooled"
    example = torch.zeros(1, 3, size, size)
    dim = (model.forward_features(example) if pooling == "cls" else model(example)).shape[-1]
    dim = model.head.out_features if _has_projection(model) else dim
    info = EncoderInfo(
        name=files.name,
        weights=files.digest(),
        dim=dim,
        pooling=pooling,
        image_size=size,
        crop_fraction=min(1.0, config["crop_pct"]),
        crop_mode=config["crop_mode"],
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=list(config["mean"]),
        std=list(config["std"]),
    )
    return FrameEncoder(model, info).eval()


def load_encoder(
    name: str, image_size: int | None = None, progress: Progress = SILENT, projected: bool = False
) -> FrameEncoder:
    """Load a frozen encoder from a timm name, a Hugging Face id, a model's folder, or a checkpoint.

    An `image_size` of 0 keeps the size that the weights were made for, even for DINOv2. If `projected`,
    CLIP gives its image vector, which can be compared with text, and not its CLS token.
    """
    files = find_files(name, progress)
    with loading(name):
        if video_model(name):
            raise TsslError(
                f"{name} is a video model, and this needs an image encoder; give its image stream"
            )
        return describe(files, _create(files, projected), image_size)
