"""These are the settings of stage one, joint training and fine-tuning, and their presets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tssl._core.errors import SettingError
from tssl._core.optimisation import OptimiserSettings, TrainingOptions
from tssl._core.settings import Count, PartialShare, Range, Size, Weight
from tssl.cache.spec import TokenOptions
from tssl.temporal.settings import PAPER_HEAD, PAPER_OPTIMISER, Temperature, TemporalOptions, TemporalSettings

Batch = Annotated[int, Range(2, 2**16)]  # one video alone would have no negatives

# These follow Appendix C.2. A batch of 128 videos is thousands of crops, so they need checkpointing.
_PAPER = PAPER_OPTIMISER | {"blocks": None, "encoder_rate": 1.0, "checkpointing": True}
_PAPER_FRAMES = _PAPER | {"frames": 8, "window": 32, "cross_weight": 1.0, "min_cosine": -1.0}
_PAPER_FINETUNE = _PAPER | {"schedule": "cosine", "test_clips": 10}
# These follow BEVT's Appendices D and E, which leave open TimeSformer's batch, and Swin's clips at test.
_BEVT = {"learning_rate": 5e-4, "encoder_rate": 0.1, "weight_decay": 0.05, "batch": 64}
_BEVT_BACKBONES = {
    "swin": _BEVT | {"frames": 32, "epochs": 60, "test_clips": 4},
    "timesformer": _BEVT | {"frames": 8, "epochs": 30, "test_clips": 1},
}
_FIXED_IN_JOINT = (
    "motion",
    "frames",
    "rate",
    "whiten",
    "change_width",
    "plain_share",
    "clip_level",
    "shuffle_frames",
)


@dataclass(frozen=True)
class EncoderSettings(OptimiserSettings):
    epochs: Size = 5
    step_range: tuple[int, ...] = (100, 2000)
    batch: Batch = 16
    learning_rate: Annotated[float, Range(1e-9)] = 1e-3
    encoder_rate: Weight = 0.02  # the encoder's share of the learning rate
    blocks: Count | None = 2  # how many of the encoder's last blocks are trained; None: all of it
    checkpointing: bool = False  # compute activations again in the backward pass, instead of keeping them
    frames: int | None = None  # in a clip; None: the video backbone's own number
    window: Count | None = None  # how many frames of the video a clip is spread over


class EncoderOptions(TrainingOptions, TokenOptions, total=False):
    encoder_rate: float
    blocks: int | None
    checkpointing: bool
    frames: int | None
    window: int | None


@dataclass(frozen=True)
class FrameSettings(EncoderSettings):
    presets: ClassVar = {"default": {}, "paper": _PAPER_FRAMES}

    frames: Literal[2, 4, 8] = 4
    temperature: Temperature = 0.1
    cross_weight: Weight = 0.1  # Eq. 4 has weight 1; Eq. 2 has less, as it also parts videos of one kind
    min_cosine: Annotated[float, Range(-1, 1)] = 0.9  # training ends before tokens move further than this


class FrameOptions(EncoderOptions, total=False):
    temperature: float
    cross_weight: float
    min_cosine: float


@dataclass(frozen=True)
class JointSettings(FrameSettings, TemporalSettings):
    """Here `contrast` is the weight of Eq. 2 and 4."""

    presets: ClassVar = {"default": {}, "paper": PAPER_HEAD | _PAPER_FRAMES}

    batch: Batch = 8
    frames: Literal[2, 4, 8] = 8
    motion: bool | None = False
    whiten: bool = False
    change_width: int = 0
    plain_share: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _FIXED_IN_JOINT:
            if getattr(self, name) != getattr(JointSettings, name):
                raise SettingError(f"joint training cannot change {name}; leave it out")
        if not (self.ofl or self.tsp):
            raise SettingError("ofl and tsp are both 0, which is stage one; use `tssl pretrain-frames`")

    def for_head(self) -> TemporalSettings:
        return TemporalSettings.of(vars(self) | {"contrast": 0.0})


class JointOptions(FrameOptions, TemporalOptions): ...


@dataclass(frozen=True)
class FinetuneSettings(EncoderSettings):
    presets: ClassVar = {
        "default": {},
        "paper": _PAPER_FINETUNE | {"flip": True},
        "paper-ssv2": _PAPER_FINETUNE,
    }

    epochs: Size = 10
    step_range: tuple[int, ...] = (100, 2**31)
    encoder_rate: Weight = 0.05
    keep: Literal["best", "last"] = "last"
    holdout: PartialShare = 0.0  # for a table without val rows
    dropout: PartialShare = 0.3  # before the classifier
    smoothing: PartialShare = 0.1  # of single labels
    flip: bool = False  # it would ruin classes that differ in left and right alone
    test_clips: Annotated[int, Range(1, 100)] = 3
    test_crops: Literal[1, 3] = 3


class FinetuneOptions(EncoderOptions, total=False):
    dropout: float
    smoothing: float
    flip: bool
    test_clips: int
    test_crops: int


def finetune_settings(backbone: str | None, options: Mapping[str, Any]) -> FinetuneSettings:
    """Make the settings. Presets depend on the video `backbone`, which is None for an image encoder."""
    preset, defaults = options.get("preset", "default"), {}
    if backbone and preset != "default":
        shorter = (preset, backbone) == ("paper-ssv2", "timesformer")
        defaults = _BEVT_BACKBONES[backbone] | ({"epochs": 15} if shorter else {})
    settings = FinetuneSettings.of({**defaults, **options})
    if not backbone and (settings.frames, settings.window) != (None, None):
        raise SettingError("frames and window are for a video backbone; leave them out, or choose a backbone")
    return settings
