"""These are the settings of masked pretraining, and its preset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from tssl._core.artefact import PathLike
from tssl._core.settings import Count, CountOrZero, Range, Size, Weight
from tssl.train.settings import Batch, EncoderOptions, EncoderSettings

MAX_VOCABULARY = 2**16
_PAPER_LENGTH = {"epochs": 150, "step_range": (0, 2**31), "batch": 64, "image_batch": 512}
_PAPER = _PAPER_LENGTH | {
    "learning_rate": 5e-4,
    "encoder_rate": 1.0,
    "checkpointing": True,
    "anchor_weight": 0.0,
}


@dataclass(frozen=True)
class MaskedSettings(EncoderSettings):
    """`steps`, `epochs` and `batch` count the joint phase and its clips."""

    presets: ClassVar = {"default": {}, "paper": _PAPER}

    epochs: Size = 1
    step_range: tuple[int, ...] = (150, 2000)
    batch: Batch = 4
    learning_rate: Annotated[float, Range(1e-9)] = 2e-4
    encoder_rate: Weight = 0.1
    blocks: Count | None = None
    keep: Literal["best", "last"] = "last"
    image_batch: Batch = 16
    image_steps: CountOrZero | None = None  # of the image stream alone; None: half as many as the joint ones
    video_weight: Annotated[float, Range(0, 1000)] = 1.0  # lambda
    anchor_weight: Weight = 10.0  # of the term that holds a CLS token to the starting encoder's
    mask_share: Annotated[float, Range(0.05, 0.95)] = 0.5
    vocabulary: Annotated[int, Range(2, MAX_VOCABULARY)] | None = None  # None: the tokenizer's own
    codebook_encoder: str | None = None  # whose patch tokens are clustered; None: the starting encoder
    clip_norm: Annotated[float, Range(1e-3)] = 3.0

    def for_images(self, joint_steps: int) -> MaskedSettings:
        steps = joint_steps // 2 if self.image_steps is None else self.image_steps
        return replace(self, batch=self.image_batch, steps=steps)


class MaskedOptions(EncoderOptions, total=False):
    backbone: str | None
    images: PathLike | None
    tokenizer: PathLike | Callable[..., Any] | None
    image_batch: int
    image_steps: int | None
    video_weight: float
    anchor_weight: float
    mask_share: float
    vocabulary: int | None
    codebook_encoder: PathLike | None
    clip_norm: float
