"""Loading a timm model as a function from uint8 crops to frame tokens."""

import difflib
import os
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, when huggingface_hub is imported

import huggingface_hub
import timm
import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from tssl.artefact import file_digest
from tssl.encoder.info import DEFAULT_ENCODER, EncoderInfo
from tssl.errors import TsslError
from tssl.progress import SILENT, Progress

_WEIGHTS = "model.safetensors"


def _has_plain_last_block(model: Any) -> bool:
    if type(model) is not VisionTransformer:
        return False
    block: Any = model.blocks[-1]
    return (
        type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None
    )


def _cls_through_last_block(block: Any, x: Tensor) -> Tensor:
    """A ViT block for the CLS row alone. No other row of the last block is read, which saves 6%."""
    attention = block.attn
    qkv = attention.qkv(block.norm1(x)).unflatten(-1, (3, attention.num_heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)  # each [crop, head, patch, channel]
    mixed = F.scaled_dot_product_attention(attention.q_norm(q[:, :, :1]), attention.k_norm(k), v)
    x = x[:, :1] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return x + block.ls2(block.mlp(block.norm2(x)))


class FrameEncoder(nn.Module):
    """The paper's F: [crop, size, size, 3] uint8 to [crop, dim]. Normalising is part of the graph."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, info: EncoderInfo) -> None:
        super().__init__()
        self.model = model
        self.info = info
        self.register_buffer("mean", 255 * torch.tensor(info.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(info.std).view(3, 1, 1))

    def forward(self, crops: Tensor) -> Tensor:
        model = self.model
        x = (crops.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        if self.info.pooling == "pooled":
            return model(x)
        if _has_plain_last_block(model):
            x = model.blocks[:-1](model.norm_pre(model._pos_embed(model.patch_embed(x))))
            x = model.norm(_cls_through_last_block(model.blocks[-1], x))
        else:
            x = model.forward_features(x)
        # A model that was made for average pooling keeps its last norm after the pooling.
        return model.fc_norm(x[:, 0]) if hasattr(model, "fc_norm") else x[:, 0]


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _hub_weights(name: str, progress: Progress) -> Path:
    """The weights of a timm name. The network is used only if they are not on this machine yet."""
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None or not config.hf_hub_id:
        close = difflib.get_close_matches(name, timm.list_pretrained(), n=1) or [DEFAULT_ENCODER]
        raise TsslError(
            f"unknown encoder {name!r}; give a pretrained timm name, such as {close[0]}, "
            f"or a folder with timm's config.json and {_WEIGHTS}"
        )
    cached = huggingface_hub.try_to_load_from_cache(config.hf_hub_id, _WEIGHTS)
    if isinstance(cached, str):
        return Path(cached)
    progress.note(f"Downloading {config.hf_hub_id} from huggingface.co.")
    try:
        return Path(huggingface_hub.hf_hub_download(config.hf_hub_id, _WEIGHTS))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise TsslError(
            f"cannot download the encoder {name} ({_first_line(error)}); check the connection, "
            "or give a folder that holds the model"
        ) from None


def load_encoder(name: str, image_size: int | None = None, progress: Progress = SILENT) -> FrameEncoder:
    """A frozen encoder from a timm name, or from a folder with timm's config.json and model.safetensors."""
    if os.path.isdir(name):
        name = os.path.abspath(name)
        source, weights = f"local-dir:{name}", Path(name, _WEIGHTS)
        if not (weights.is_file() and Path(name, "config.json").is_file()):
            raise TsslError(f"the encoder folder {name} needs timm's config.json and {_WEIGHTS}; add them")
    else:
        source, weights = name, _hub_weights(name, progress)
    if image_size is None and "dinov2" in name and not os.path.isdir(name):
        image_size = 224  # timm's 518 costs seven times as much; DINOv2's own evaluations use 224

    options: dict[str, Any] = {}
    if source == name:
        options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    try:
        # The classifier is dropped only afterwards: asked to drop it, timm loads non-strictly.
        model: Any = timm.create_model(source, pretrained=True, **options)
        model.reset_classifier(0)
        config = timm.data.resolve_model_data_config(model)
        size = image_size or config["input_size"][-1]
        if size != config["input_size"][-1] and hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(size, size))
        model.eval().requires_grad_(False)
        pooling = "cls" if getattr(model, "cls_token", None) is not None else "pooled"
        probe = torch.zeros(1, 3, size, size)
        dim = (model.forward_features(probe) if pooling == "cls" else model(probe)).shape[-1]
    except Exception as error:  # timm reports a file that does not fit in many ways
        raise TsslError(
            f"cannot load the encoder {name} ({_first_line(error)}); check its files and the image size"
        ) from None
    info = EncoderInfo(
        name=name,
        weights=file_digest(weights),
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
