"""These parts let an encoder's last blocks learn, and store it as a folder that plain timm loads."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tssl._core import ranks
from tssl._core.artefact import file_digest, publish
from tssl._core.errors import SettingError
from tssl.encoders.files import CONFIG, WEIGHTS
from tssl.encoders.image import FrameEncoder
from tssl.engines.base import Engine, whole_groups
from tssl.engines.choice import float_engine
from tssl.train.settings import EncoderSettings

_BLOCK = "(Block|Bottleneck|Residual|SeparableConv)$"  # how the names of timm's classes of blocks end
_CPU_CHUNK, _GPU_CHUNK = 16, 128  # crops; on a CPU, small chunks stay in the cache


def unfreeze(model: nn.Module, blocks: int | None) -> int:
    """Let the last `blocks` blocks learn, and what follows them. Return how many blocks stay frozen."""
    found = [module for module in model.modules() if re.search(_BLOCK, type(module).__name__)]
    if blocks and not found:
        raise SettingError(f"the blocks of a {type(model).__name__} are not known; train all with blocks=all")
    frozen = max(0, len(found) - (blocks or len(found)))
    first, learns = next(found[frozen].parameters()) if frozen else None, not frozen
    for parameter in model.parameters():
        learns |= parameter is first
        parameter.requires_grad_(learns)
    return frozen


def unfuse_attention(model: nn.Module, device: torch.device) -> None:
    """On a CPU, timm's blocks that learn use plain products: PyTorch's fused kernel is slow there in bf16."""
    for module in model.modules():
        if device.type == "cpu" and isinstance(module, Attention) and module.qkv.weight.requires_grad:
            module.fused_attn = False  # type: ignore[misc]


def in_chunks(
    function: Any, rows: Tensor, checkpointing: bool, crops_a_row: int = 1, group_crops: int = 1
) -> Tensor:
    """Compute `function(rows)` in chunks that never divide a group of `together` rows.

    With checkpointing, only one chunk's activations are alive at a time.
    """
    size = _CPU_CHUNK if rows.is_cpu else _GPU_CHUNK if checkpointing else len(rows) * crops_a_row
    chunks = rows.split(whole_groups(max(1, size // crops_a_row), group_crops))
    if checkpointing and torch.is_grad_enabled():
        return torch.cat([checkpoint(function, chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([function(chunk) for chunk in chunks])


class _Trunk(nn.Module):
    def __init__(self, encoder: FrameEncoder, blocks: int) -> None:
        super().__init__()
        self.encoder, self.blocks, self.frames = encoder, blocks, encoder.frames

    def forward(self, crops: Tensor) -> Tensor:
        return self.encoder.first_blocks(crops, self.blocks)


class TrainableEncoder(nn.Module):
    """The encoder stays in evaluation mode, so that BatchNorm keeps its statistics and no path is dropped."""

    def __init__(self, encoder: FrameEncoder, settings: EncoderSettings, device: torch.device, crops: int):
        """`crops` is about how many crops the encoder will see. On a CPU, frozen blocks run in OpenVINO."""
        super().__init__()
        self.device, self.checkpointing, self.frames = device, settings.checkpointing, encoder.frames
        frozen = unfreeze(encoder.model, settings.blocks)
        unfuse_attention(encoder.model, device)
        self.frame_encoder, self.split = encoder.to(device), frozen if encoder.can_split else 0
        self._engine: Engine | None = None
        if self.split and device.type == "cpu":
            precision = "bf16" if settings.mixed_precision else "fp32"
            trunk = _Trunk(encoder, frozen).eval()
            self._engine = float_engine(trunk, encoder.info.image_size, precision, device, crops)

    def train(self, mode: bool = True) -> TrainableEncoder:
        return self

    @torch.no_grad()
    def frozen_part(self, crops: Tensor) -> Tensor:
        """Run the frozen blocks on [video, clip, frame, size, size, 3] crops, giving `forward`'s input."""
        rows = crops.flatten(0, 2).to(self.device)
        if self._engine:
            rows = torch.from_numpy(self._engine.embed_all(rows))
        elif self.split:
            rows = in_chunks(_Trunk(self.frame_encoder, self.split), rows, True, group_crops=self.frames)
        return rows.unflatten(0, crops.shape[:3])

    def _rest(self, rows: Tensor) -> Tensor:
        return self.frame_encoder.last_blocks(rows, self.split) if self.split else self.frame_encoder(rows)

    def forward(self, own: Tensor, videos: int) -> Tensor:
        """Return the [video, clip, frame, dim] tokens of a whole batch, given this rank's `frozen_part`."""
        tokens = in_chunks(self._rest, own.flatten(0, 2), self.checkpointing, group_crops=self.frames).float()
        return ranks.gather(tokens.unflatten(0, own.shape[:3]), videos)


def write_encoder(folder: Path, encoder: FrameEncoder) -> str:
    """Store an encoder's configuration and weights, and return the digest of the weights."""
    with tempfile.TemporaryDirectory(".tmp", ".", folder) as temporary:
        encoder.save(Path(temporary))
        shutil.copymode(Path(temporary, CONFIG), Path(temporary, WEIGHTS))  # safetensors makes it private
        for name in (CONFIG, WEIGHTS):
            publish(Path(temporary, name), folder / name)
    return file_digest(folder / WEIGHTS)
