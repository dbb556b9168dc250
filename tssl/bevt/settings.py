"""The settings of masked pretraining, and its preset."""

from dataclasses import dataclass, replace
from typing import Any

from tssl._core.errors import check_choice, check_range
from tssl._core.settings import convert_fields
from tssl.temporal.settings import PRESETS
from tssl.train.settings import EncoderTraining

MAX_VOCABULARY = 2**16


@dataclass(frozen=True)
class MaskedSettings(EncoderTraining):
    """`steps`, `epochs` and `batch` count the joint phase and its clips."""

    epochs: int = 1
    step_range: tuple[int, ...] = (150, 2000)
    batch: int = 4
    learning_rate: float = 2e-4
    encoder_rate: float = 0.1
    blocks: int | None = None
    keep: str = "last"
    image_batch: int = 16
    image_steps: int | None = None  # of the image stream alone; None: half as many as the joint ones
    video_weight: float = 1.0  # lambda
    frames: int | None = None  # of a clip; None: the backbone's usual number
    window: int | None = None  # the frames that they are spread over
    mask_share: float = 0.5
    vocabulary: int | None = None  # None: the tokenizer's own
    codebook_encoder: str | None = None  # whose patch tokens are clustered; None: the starting encoder
    clip_norm: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("image_batch", self.image_batch, 2, 2**16)
        check_range("image_steps", self.image_steps or 0, 0)
        check_range("video_weight", self.video_weight, 0, 1000)
        check_range("window", 1 if self.window is None else self.window, 1)
        check_range("mask_share", self.mask_share, 0.05, 0.95)
        check_range("vocabulary", 2 if self.vocabulary is None else self.vocabulary, 2, MAX_VOCABULARY)
        check_range("clip_norm", self.clip_norm, 1e-3)

    def for_images(self, joint_steps: int) -> MaskedSettings:
        steps = joint_steps // 2 if self.image_steps is None else self.image_steps
        return replace(self, batch=self.image_batch, steps=steps)


_PAPER = MaskedSettings(
    epochs=150,
    step_range=(0, 2**31),
    batch=64,
    image_batch=512,
    learning_rate=5e-4,
    encoder_rate=1.0,
    checkpointing=True,
)


def masked_settings(preset: str = "default", **changes: Any) -> MaskedSettings:
    check_choice("preset", preset, tuple(PRESETS))
    return replace(
        _PAPER if preset == "paper" else MaskedSettings(), **convert_fields(MaskedSettings, changes)
    )
