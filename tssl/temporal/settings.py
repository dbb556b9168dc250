"""These are the settings of stage two, and its two presets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np

from tssl._core.errors import SettingError, check_range
from tssl._core.optimisation import OptimiserSettings, TrainingOptions
from tssl._core.settings import Count, CountOrZero, PartialShare, Range, Share, Size, Weight
from tssl.temporal.samplers import CLIP_FRAMES, default_window, span_frames

MAX_OUTLIERS = CLIP_FRAMES // 2
# These need no new training.
MOTION_SHARES = ("moving_share", "flow_share", "order_share", "layout_share", "agreement_share")
READOUT_FIELDS = (
    "pooling",
    "temporal_weight",
    "adapt_weight",
    "neighbour_weight",
    "text_weight",
    *MOTION_SHARES,
)
Temperature = Annotated[float, Range(1e-3, 100)]

_STRIDE_SECONDS = 0.148  # the paper's stride of 4, at 24 to 30 frames per second
_SPAN_SECONDS = 0.27
_SMALLER_SKIPS = ((1, 2, 4), (1, 2, 3), (1, 2))

# These follow Appendix C. Where it is silent we use nn.TransformerEncoderLayer's defaults, but no dropout.
PAPER_OPTIMISER = {
    "epochs": 80,
    "step_range": (1, 2**31),
    "batch": 128,
    "learning_rate": 1e-4,
    "weight_decay": 0.0,
    "schedule": "plateau",
    "keep": "last",
}
_PAPER_MODEL = {"width": 512, "layers": 6, "heads": 8, "mlp_ratio": 4, "pre_norm": False}
_PAPER_CLIPS = {"stride": 4, "skips": (1, 4, 8), "window": 32, "span": 32, "plain_share": 0.0}
_PAPER_READOUT = {"pooling": "mean", "temporal_weight": 1.0, "adapt_weight": False}
_WITHOUT_OUR_INPUTS = {"centre": False, "whiten": False, "distances": False, "channel_dropout": 0.0}
PAPER_HEAD = _PAPER_MODEL | _PAPER_CLIPS | _PAPER_READOUT | _WITHOUT_OUR_INPUTS | {"change_width": 0}

# These replace the class's defaults where the head reads tubes of flow.
_FOR_TOKENS_ALONE = _WITHOUT_OUR_INPUTS | {"change_width": 0}
_MOTION = {"width": 64, "distances": True, "temperature": 0.2, "temporal_weight": 5.0}


def fitting_skips(skips: tuple[int, ...], lengths: np.ndarray) -> tuple[int, ...]:
    """Return `skips` if half of the videos hold its longest clip, else the first smaller set that they do."""
    options = [skips, *(smaller for smaller in _SMALLER_SKIPS if max(smaller) < max(skips))]
    return next((option for option in options if np.median(lengths) >= span_frames(max(option))), options[-1])


@dataclass(frozen=True)
class TemporalSettings(OptimiserSettings):
    """The defaults are those of a head that reads tokens alone. What is None is derived from the cache."""

    presets: ClassVar = {
        "default": {},
        "paper": PAPER_OPTIMISER | PAPER_HEAD | {"contrast": 0.0, "motion": False},
    }

    # The head
    motion: bool | None = None  # read tubes of flow, and not tokens; None: if the cache has flow
    width: Size = 128
    layers: Size = 2
    heads: Size = 4
    mlp_ratio: Size = 2
    dropout: PartialShare = 0.0
    pre_norm: bool = True
    centre: bool = True  # take away the clip's mean token and rescale, so that the head sees change alone
    whiten: bool = True  # turn down the directions in which frame-wise crops shake a token
    distances: bool = True  # tell each frame its distance to the others
    channel_dropout: PartialShare = 0.5
    change_width: CountOrZero = 1024  # 0: no change layer, and the contrastive loss trains the transformer

    # The objective: weights of Eq. 5, and of the contrastive loss between views
    ofl: Weight = 1.0
    tsp: Weight = 1.0
    contrast: Weight = 1.0
    temperature: Temperature = 0.5
    clip_level: bool = False  # Table 3: one label for a clip, instead of one for each frame

    # Clips
    rate: Annotated[float, Range(1e-3)] | None = None  # frames a second of the clock that skips count in
    stride: Count | None = None
    max_distance: int = 64
    min_distance: Size = 1
    outliers: tuple[int, ...] = (0, MAX_OUTLIERS)
    skips: tuple[int, ...] | None = None
    window: Count | None = None  # frames in the transformer's read-out clips; no contrastive clip is longer
    span: Count | None = None  # frames in the change layer's read-out clips; no contrastive clip is shorter
    plain_share: Share = 0.5  # the share of the pretext tasks' clips that come from view 0
    shuffle_frames: bool = False  # a control: train and read with each clip's frames in random order

    # Read-out
    pooling: Literal["mean", "halves"] = "halves"
    temporal_weight: Weight = 3.0  # against static's 1
    order_share: Share = 0.2  # the transformer's share of the temporal feature; the change layer has the rest
    adapt_weight: bool = True  # give motion more weight where the videos differ less in appearance
    # With `motion`, these and `order_share` divide the temporal feature, up to a common scale.
    moving_share: Share = 0.4  # the patch tokens that move
    flow_share: Share = 0.2  # the tubes themselves
    layout_share: Share = 0.02  # where things move, and which way
    agreement_share: Share = 0.2  # what appearance and motion say alike
    text_weight: Weight = 1.5  # of the text stream, if the cache has one, against static's 1
    neighbour_weight: Weight = 0.7  # of the nearest training windows, which are added to the temporal feature

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("max_distance", self.max_distance, self.min_distance + MAX_OUTLIERS - 1)
        if self.width % self.heads:
            raise SettingError(f"width must be a multiple of heads; got {self.width} and {self.heads}")
        if len(self.outliers) != 2 or not 0 <= self.outliers[0] <= self.outliers[1] <= MAX_OUTLIERS:
            raise SettingError(f"outliers must be a lowest and a highest count, 0 to 4; got {self.outliers}")
        if self.skips is not None and (len(set(self.skips)) < max(2, len(self.skips)) or min(self.skips) < 1):
            raise SettingError(f"skips must be two or more different numbers from 1; got {self.skips}")
        if self.motion and not any(getattr(self, name) for name in MOTION_SHARES):
            raise SettingError(f"{', '.join(MOTION_SHARES)} are all 0; give one of them a share")

    @classmethod
    def for_cache(cls, options: Mapping[str, Any], has_flow: bool) -> Self:
        """Return the settings that `options` mean on a cache with or without flow."""
        if (motion := cls.of(options).motion) is None:
            motion = has_flow and not any(options.get(name) for name in ("whiten", "change_width"))
        if motion and (
            options.get("whiten") or options.get("change_width") or options.get("preset") == "paper"
        ):
            raise SettingError("whiten, change_width and the paper's preset are for tokens; leave motion out")
        return cls.of(
            {**(_FOR_TOKENS_ALONE | _MOTION if motion else {}), **options, "motion": motion or False}
        )

    def derived(self, fps: float, lengths: np.ndarray) -> Self:
        """Fill in the settings that are None, for videos of this frame rate and these lengths."""
        if self.motion:  # a tick of flow already spans two frames
            skips, window = fitting_skips(self.skips or (1, 2, 4), lengths), self.window or CLIP_FRAMES
            return replace(
                self, rate=fps, stride=self.stride or 1, skips=skips, window=window, span=self.span or window
            )
        stride = self.stride or max(1, round(_STRIDE_SECONDS * fps))
        skips = fitting_skips(self.skips or ((1, 4, 8) if stride > 2 else (1, 2, 4)), lengths)
        window, span = self.window or default_window(fps), max(CLIP_FRAMES, round(_SPAN_SECONDS * fps))
        return replace(self, rate=fps, stride=stride, skips=skips, window=window, span=self.span or span)


class TemporalOptions(TrainingOptions, total=False):
    motion: bool | None
    width: int
    layers: int
    heads: int
    mlp_ratio: int
    dropout: float
    pre_norm: bool
    centre: bool
    whiten: bool
    distances: bool
    channel_dropout: float
    change_width: int
    ofl: float
    tsp: float
    contrast: float
    temperature: float
    clip_level: bool
    rate: float | None
    stride: int | None
    max_distance: int
    min_distance: int
    outliers: tuple[int, ...]
    skips: tuple[int, ...] | None
    window: int | None
    span: int | None
    plain_share: float
    shuffle_frames: bool
    pooling: str
    temporal_weight: float
    order_share: float
    adapt_weight: bool
    moving_share: float
    flow_share: float
    layout_share: float
    agreement_share: float
    text_weight: float
    neighbour_weight: float
