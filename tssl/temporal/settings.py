"""The settings of stage two, and its two presets."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tssl._core.errors import SettingError, check_choice, check_range
from tssl._core.optimisation import OptimiserSettings
from tssl._core.settings import convert_fields
from tssl.temporal.samplers import MAX_OUTLIERS


@dataclass(frozen=True)
class TemporalSettings(OptimiserSettings):
    """The defaults are the default preset. None means: derived from the cache."""

    # The head
    width: int = 128
    layers: int = 2
    heads: int = 4
    mlp_ratio: int = 2
    dropout: float = 0.0
    pre_norm: bool = True
    centre: bool = True  # take away the clip's mean token and rescale, so that the head sees change alone
    whiten: bool = True  # turn down the directions in which frame-wise crops shake a token
    distances: bool = True  # tell each frame its distance to the others
    channel_dropout: float = 0.5
    change_width: int = 1024  # 0: no change layer, and the contrastive loss trains the transformer

    # The objective: weights of Eq. 5, and of the contrastive loss between views
    ofl: float = 1.0
    tsp: float = 1.0
    contrast: float = 1.0
    temperature: float = 0.5
    clip_level: bool = False  # Table 3: one label for a clip, instead of one for each frame

    # Clips
    rate: float | None = None  # frames per second of the clock that strides and skips count in
    stride: int | None = None
    max_distance: int = 64
    min_distance: int = 1
    outliers: tuple[int, ...] = (0, MAX_OUTLIERS)
    skips: tuple[int, ...] | None = None
    window: int | None = None  # the frames that a read-out clip is spread over, and a contrastive one at most
    span: int | None = None  # the same for the change layer's read-out, and a contrastive clip at least
    plain_share: float = 0.5  # of OFL and TSP clips, the share drawn from view 0
    shuffle_frames: bool = False  # a control: train and read with each clip's frames in random order

    # Read-out
    pooling: str = "halves"
    temporal_weight: float = 3.0  # against static's 1
    order_share: float = 0.2  # of the temporal feature, the transformer's; the change layer has the rest
    adapt_weight: bool = True  # scale temporal_weight by how much the collection's videos move

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "layers", "heads", "mlp_ratio", "min_distance"):
            check_range(name, getattr(self, name), 1, 2**16)
        for name in ("ofl", "tsp", "contrast", "temporal_weight", "change_width"):
            check_range(name, getattr(self, name), 0)
        for name in ("dropout", "channel_dropout"):
            check_range(name, getattr(self, name), 0, 0.95)
        for name in ("stride", "window", "span"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1)
        for name in ("plain_share", "order_share"):
            check_range(name, getattr(self, name), 0, 1)
        check_range("rate", 1 if self.rate is None else self.rate, 1e-3)
        check_range("temperature", self.temperature, 1e-3, 100)
        check_range("max_distance", self.max_distance, self.min_distance + MAX_OUTLIERS - 1)
        check_choice("pooling", self.pooling, ("mean", "halves"))
        if self.width % self.heads:
            raise SettingError(f"width must be a multiple of heads; got {self.width} and {self.heads}")
        if len(self.outliers) != 2 or not 0 <= self.outliers[0] <= self.outliers[1] <= MAX_OUTLIERS:
            raise SettingError(f"outliers must be a lowest and a highest count, 0 to 4; got {self.outliers}")
        if self.skips is not None and (len(set(self.skips)) < max(2, len(self.skips)) or min(self.skips) < 1):
            raise SettingError(f"skips must be two or more different numbers from 1; got {self.skips}")


PRESETS = {
    "default": TemporalSettings(),
    # Appendix C. What it leaves unsaid is torch.nn.TransformerEncoderLayer's default, except for dropout.
    "paper": TemporalSettings(
        width=512,
        layers=6,
        heads=8,
        mlp_ratio=4,
        pre_norm=False,
        centre=False,
        whiten=False,
        distances=False,
        channel_dropout=0.0,
        change_width=0,
        contrast=0.0,
        stride=4,
        skips=(1, 4, 8),
        window=32,
        span=32,
        plain_share=0.0,
        pooling="mean",
        temporal_weight=1.0,
        adapt_weight=False,
        epochs=80,
        step_range=(1, 2**31),
        batch=128,
        learning_rate=1e-4,
        weight_decay=0.0,
        schedule="plateau",
        keep="last",
    ),
}
TEMPORAL_FIELDS = tuple(field.name for field in fields(TemporalSettings))
READOUT_FIELDS = ("pooling", "temporal_weight", "order_share", "adapt_weight")  # these need no new training


def temporal_settings(preset: str = "default", **changes: Any) -> TemporalSettings:
    check_choice("preset", preset, tuple(PRESETS))
    return replace(PRESETS[preset], **convert_fields(TemporalSettings, changes))
