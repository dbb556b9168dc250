"""What identifies an encoder, in a form that needs neither timm nor PyTorch."""

from dataclasses import dataclass

DEFAULT_ENCODER = "vit_small_patch16_224.dino"


@dataclass(frozen=True)
class EncoderInfo:
    name: str  # a timm name, a Hugging Face id, or an absolute path
    weights: str  # a digest of the weights file
    dim: int
    pooling: str  # "cls" or "pooled"
    image_size: int
    crop_fraction: float
    crop_mode: str
    interpolation: str
    mean: list[float]
    std: list[float]
