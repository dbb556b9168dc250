"""The settings of stage one, joint training and fine-tuning, and their presets."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tssl._core.errors import SettingError, check_choice, check_range
from tssl._core.optimisation import OptimiserSettings
from tssl._core.settings import convert_fields
from tssl.temporal.settings import PRESETS, TemporalSettings


@dataclass(frozen=True)
class EncoderTraining(OptimiserSettings):
    epochs: int = 5
    step_range: tuple[int, ...] = (100, 2000)
    batch: int = 16
    learning_rate: float = 1e-3
    encoder_rate: float = 0.02  # the encoder's share of that
    blocks: int | None = 2  # how many of the encoder's last blocks are trained; None: all of it
    checkpointing: bool = False  # compute activations again in the backward pass, instead of keeping them

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("batch", self.batch, 2)
        check_range("encoder_rate", self.encoder_rate, 0)
        check_range("blocks", 1 if self.blocks is None else self.blocks, 1)


@dataclass(frozen=True)
class FrameSettings(EncoderTraining):
    frames: int = 4  # of each clip
    window: int | None = None  # the frames that they are spread over
    temperature: float = 0.1
    cross_weight: float = 0.1  # of Eq. 2, beside Eq. 4's 1: it also pushes apart videos of one kind
    min_cosine: float = 0.9  # training ends before unseen tokens are less like the starting encoder's

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("frames", self.frames, (2, 4, 8))
        check_range("window", 1 if self.window is None else self.window, 1)
        check_range("temperature", self.temperature, 1e-3, 100)
        check_range("cross_weight", self.cross_weight, 0)
        check_range("min_cosine", self.min_cosine, -1, 1)


@dataclass(frozen=True)
class JointSettings(FrameSettings, TemporalSettings):
    """`contrast` weighs Eq. 2 and 4 here."""

    batch: int = 8
    frames: int = 8
    whiten: bool = False
    change_width: int = 0
    plain_share: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (
            "frames",
            "rate",
            "whiten",
            "change_width",
            "plain_share",
            "clip_level",
            "shuffle_frames",
        ):
            if getattr(self, name) != getattr(JointSettings, name):
                raise SettingError(f"joint training cannot change {name}; leave it out")
        if not (self.ofl or self.tsp):
            raise SettingError("ofl and tsp are both 0, which is stage one; use `tssl pretrain-frames`")

    def for_head(self) -> TemporalSettings:
        values = {field.name: getattr(self, field.name) for field in fields(TemporalSettings)}
        return replace(TemporalSettings(**values), contrast=0.0)


@dataclass(frozen=True)
class FinetuneSettings(EncoderTraining):
    epochs: int = 10
    step_range: tuple[int, ...] = (100, 2**31)
    encoder_rate: float = 0.05
    keep: str = "last"
    holdout: float = 0.0  # for a table without val rows
    dropout: float = 0.3  # before the classifier
    smoothing: float = 0.1  # of single labels
    flip: bool = True
    test_clips: int = 3
    test_crops: int = 3
    frames: int | None = None  # of a video backbone's clip; None: its own number
    window: int | None = None  # the frames that they are spread over

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dropout", "smoothing"):
            check_range(name, getattr(self, name), 0, 0.95)
        check_range("test_clips", self.test_clips, 1, 100)
        check_range("window", 1 if self.window is None else self.window, 1)
        check_choice("test_crops", self.test_crops, (1, 3))


# Appendix C.2. A batch of 128 videos is thousands of crops, which fit only with checkpointing.
_PAPER: dict[str, Any] = {
    field.name: getattr(PRESETS["paper"], field.name) for field in fields(OptimiserSettings)
}
_PAPER |= {"blocks": None, "encoder_rate": 1.0, "checkpointing": True}
_PAPER_FRAMES = _PAPER | {"frames": 8, "window": 32, "cross_weight": 1.0, "min_cosine": -1.0}
_PAPER_PRESETS = {
    FrameSettings: _PAPER_FRAMES,
    JointSettings: vars(PRESETS["paper"]) | _PAPER_FRAMES | {"contrast": 1.0, "temperature": 0.1},
    FinetuneSettings: _PAPER | {"schedule": "cosine", "holdout": 0.0, "test_clips": 10},
}


def tuning_settings(kind: Any, preset: str, changes: dict[str, Any]) -> Any:
    """An instance of `kind`, one of the classes here."""
    check_choice("preset", preset, tuple(PRESETS))
    return replace(kind(**_PAPER_PRESETS[kind] if preset == "paper" else {}), **convert_fields(kind, changes))


# BEVT's Appendices D and E. They leave open TimeSformer's batch, and Swin's clips at test.
_BACKBONE_PAPER: dict[str, dict[str, Any]] = {
    "swin": {"frames": 32, "epochs": 60, "batch": 64, "test_clips": 4},
    "timesformer": {"frames": 8, "epochs": 30, "batch": 64, "test_clips": 1},
}
FINETUNE_PRESETS = (*PRESETS, "paper-ssv2")


def finetune_settings(preset: str, backbone: str | None, changes: dict[str, Any]) -> FinetuneSettings:
    """`backbone` is None for an image encoder with a head."""
    check_choice("preset", preset, FINETUNE_PRESETS)
    values: dict[str, Any] = {}
    if backbone and preset != "default":
        values = _BACKBONE_PAPER[backbone] | {
            "learning_rate": 5e-4,
            "encoder_rate": 0.1,
            "weight_decay": 0.05,
        }
    if preset == "paper-ssv2":  # some of its classes differ in left and right alone
        values |= {"flip": False} | ({"epochs": 15} if backbone == "timesformer" else {})
    values |= convert_fields(FinetuneSettings, changes)
    settings = tuning_settings(FinetuneSettings, preset.removesuffix("-ssv2"), values)
    if not backbone and (settings.frames, settings.window) != (None, None):
        raise SettingError("frames and window are for a video backbone; leave them out, or choose a backbone")
    return settings
