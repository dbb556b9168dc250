"""Identify an encoder without importing timm or PyTorch."""

from dataclasses import dataclass

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"  # of a new cache
DEFAULT_IMAGE_SIZE = 196  # where no encoder is named; the default one does as well with it as with 224
DINO = "vit_small_patch16_224.dino"  # of the paper's preset, of training on pixels, and of propagation
# Each video backbone starts from this image encoder unless another is named.
BACKBONE_ENCODERS = {"timesformer": DINO, "swin": "swin_tiny_patch4_window7_224.ms_in1k"}


def clip_pooling(frames: int) -> str:
    return f"{frames}-frame"


@dataclass(frozen=True)
class EncoderInfo:
    name: str  # a timm name, a Hugging Face id, or an absolute path
    weights: str  # a digest of the weights file
    dim: int
    pooling: str  # "cls" or "pooled"; for a video model, its `clip_pooling`
    image_size: int
    crop_fraction: float
    crop_mode: str
    interpolation: str
    mean: list[float]
    std: list[float]

    @property
    def frames(self) -> int:
        """Return how many consecutive frames the encoder reads together."""
        return int(self.pooling.removesuffix("-frame")) if self.pooling.endswith("-frame") else 1
