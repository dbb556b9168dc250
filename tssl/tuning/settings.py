"""The settings of stage one, joint training and fine-tuning, and their presets."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tssl.errors import SettingError, check_choice, check_range
from tssl.optimisation import Optimisation
from tssl.pretext.settings import PRESETS, TemporalSettings
from tssl.values import convert_fields


@dataclass(frozen=True)
class EncoderTraining(Optimisation):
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
    min_cosine: float = 0.9  # training ends before unseen tokens are less like the starting encoder's

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("frames", self.frames, (2, 4, 8))
        check_range("window", 1 if self.window is None else self.window, 1)
        check_range("temperature", self.temperature, 1e-3, 100)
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dropout", "smoothing"):
            check_range(name, getattr(self, name), 0, 0.95)
        check_range("test_clips", self.test_clips, 1, 100)
        check_choice("test_crops", self.test_crops, (1, 3))


# Appendix C.2. A batch of 128 videos is thousands of crops, which fit only with checkpointing.
_PAPER: dict[str, Any] = {field.name: getattr(PRESETS["paper"], field.name) for field in fields(Optimisation)}
_PAPER |= {"blocks": None, "encoder_rate": 1.0, "checkpointing": True}
_PAPER_FRAMES = _PAPER | {"frames": 8, "window": 32, "min_cosine": -1.0}
_PAPER_PRESETS = {
    FrameSettings: _PAPER_FRAMES,
    JointSettings: vars(PRESETS["paper"]) | _PAPER_FRAMES | {"contrast": 1.0, "temperature": 0.1},
    FinetuneSettings: _PAPER | {"schedule": "cosine", "holdout": 0.0, "test_clips": 10},
}


def tuning_settings(kind: Any, preset: str, changes: dict[str, Any]) -> Any:
    """An instance of `kind`, one of the classes here."""
    check_choice("preset", preset, tuple(PRESETS))
    return replace(kind(**_PAPER_PRESETS[kind] if preset == "paper" else {}), **convert_fields(kind, changes))
