"""The settings of a cache: everything that decides what its tokens are."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tssl._core.errors import SettingError, check_choice, check_range
from tssl.encoders.info import DEFAULT_ENCODER, EncoderInfo
from tssl.video.views import Augmentation

MAX_VIEWS = 64


@dataclass(frozen=True)
class ExtractSettings:
    encoder: str = DEFAULT_ENCODER
    image_size: int | None = None  # the encoder's own
    views: int = 2  # with view 0
    frame_step: int = 1
    fps: float | None = None
    fit: str = "whole"
    precision: str = "auto"
    decoder: str = "pyav"
    seed: int = 0
    augmentation: Augmentation = field(default_factory=Augmentation)
    perturbation: str | None = None  # of every frame, as in "jpeg:3"

    def __post_init__(self) -> None:
        check_range("views", self.views, 1, MAX_VIEWS)
        check_range("frame-step", self.frame_step, 1)
        check_choice("fit", self.fit, ("crop", "whole"))
        check_choice("precision", self.precision, ("auto", "fp32", "fp16", "bf16", "int8"))
        check_choice("decoder", self.decoder, ("pyav", "decord"))
        if self.perturbation is not None:
            from tssl.video.perturb import parse

            parse(self.perturbation)
        if self.image_size is not None:
            check_range("image-size", self.image_size, 16, 2048)
        if self.fps is not None:
            check_range("fps", self.fps, 0.001, 1000)
            if self.frame_step != 1:
                raise SettingError("frame-step and fps are two ways to sample frames; give one of them")


@dataclass(frozen=True)
class CacheSpec:
    """Settings with nothing left to `auto`, and the encoder that they led to."""

    settings: ExtractSettings
    encoder: EncoderInfo
    imported: bool = False  # by `tssl import`, so that no further video can be embedded

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> CacheSpec:
        settings = stored["settings"] | {"augmentation": Augmentation(**stored["settings"]["augmentation"])}
        return cls(ExtractSettings(**settings), EncoderInfo(**stored["encoder"]), stored["imported"])

    def token_space(self) -> dict[str, Any]:
        """What two caches must share for a head of one to serve the other."""
        encoder = {key: value for key, value in asdict(self.encoder).items() if key != "name"}
        return encoder | {key: getattr(self.settings, key) for key in ("fit", "frame_step", "fps")}
