"""The settings of a cache are everything that decides what its tokens are."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from tssl._core.artefact import PathLike
from tssl._core.errors import SettingError
from tssl._core.settings import Count, Range, Settings
from tssl.encoders.files import trained_on
from tssl.encoders.info import DEFAULT_ENCODER, EncoderInfo
from tssl.video.views import Augmentation

MAX_VIEWS = 64
HDF5_SUFFIXES = (".h5", ".hdf5")  # of the files that tokens are imported from and exported to


Fit = Literal["crop", "whole"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
Decoder = Literal["pyav", "decord"]


@dataclass(frozen=True)
class ExtractSettings(Settings):
    encoder: str = DEFAULT_ENCODER
    image_size: Annotated[int, Range(16, 2048)] | None = None  # None: the encoder's own
    views: Annotated[int, Range(1, MAX_VIEWS)] = 2  # with view 0
    frame_step: Count = 1
    fps: Annotated[float, Range(0.001, 1000)] | None = None
    fit: Fit = "whole"
    precision: Precision = "auto"
    decoder: Decoder = "pyav"
    seed: int = 0
    augmentation: Augmentation = field(default_factory=Augmentation)
    perturbation: str | None = None  # of every frame, as in "jpeg:3"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.perturbation is not None:
            from tssl.video.perturb import parse

            parse(self.perturbation)
        if self.fps is not None and self.frame_step != 1:
            raise SettingError("frame-step and fps are two ways to sample frames; give one of them")


class TokenOptions(TypedDict, total=False):
    """These options decide which tokens a head fits. One that is None counts as left out."""

    encoder: PathLike | None
    image_size: int | None
    frame_step: int | None
    fps: float | None
    fit: Fit | None


class ExtractOptions(TokenOptions, total=False):
    views: int | None
    precision: Precision | None
    decoder: Decoder | None
    seed: int
    augmentation: Augmentation | None
    perturbation: str | None


@dataclass(frozen=True)
class CacheSpec:
    """A spec holds settings in which nothing is left to `auto`, and the encoder that they led to."""

    settings: ExtractSettings
    encoder: EncoderInfo
    imported: bool = False  # by `tssl import`, so that no further video can be embedded
    trained_on: tuple[str, ...] = ()  # digests of the videos that the encoder and its ancestors learned from

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> CacheSpec:
        settings = stored["settings"] | {"augmentation": Augmentation(**stored["settings"]["augmentation"])}
        encoder = EncoderInfo(**stored["encoder"])
        # A cache from before 0.3.0 has no record of its own, but its encoder's folder may still have one.
        known = stored["trained_on"] if "trained_on" in stored else trained_on(encoder.name, encoder.weights)
        return cls(ExtractSettings(**settings), encoder, stored["imported"], tuple(known))

    def token_space(self) -> dict[str, Any]:
        """Return the values that two caches must share for a head trained on one to serve the other."""
        encoder = {key: value for key, value in asdict(self.encoder).items() if key != "name"}
        return encoder | {key: getattr(self.settings, key) for key in ("fit", "frame_step", "fps")}
