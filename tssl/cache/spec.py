"""The settings of a cache are everything that decides what its streams hold."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, TypedDict

from tssl._core.artefact import PathLike, differences
from tssl._core.errors import SettingError, TsslError
from tssl._core.settings import Count, Range, Settings, Share
from tssl.cache.streams import FLOW, MOVING, TEXT, TOKENS, Stream, all_streams
from tssl.encoders.files import trained_on
from tssl.encoders.info import DINO, EncoderInfo
from tssl.video.views import Augmentation

MAX_VIEWS = 64
TEXT_FPS = 1.0
HDF5_SUFFIXES = (".h5", ".hdf5")  # of the files that tokens are imported from and exported to


Fit = Literal["crop", "whole"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
Decoder = Literal["pyav", "decord"]


@dataclass(frozen=True)
class ExtractSettings(Settings):
    """These defaults are the paper's. `extraction.agreement` puts ours in their place for a new cache."""

    encoder: str = DINO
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
    flow: bool = False
    moving: bool = False  # whether the patch tokens that move are stored, which needs flow
    adaptive: bool = False  # a very short clip gets more than `fps`, and an unchanged frame is not encoded
    augmented_share: Share = 1.0  # of all stretches of video; in the others, every view repeats view 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.perturbation is not None:
            from tssl.video.perturb import parse

            parse(self.perturbation)
        if self.fps is not None and self.frame_step != 1:
            raise SettingError("frame-step and fps are two ways to sample frames; give one of them")

    @property
    def timed_by_flow(self) -> bool:
        """Return whether the tokens are too sparse to say how long a video is."""
        return self.flow and self.adaptive

    @property
    def stream_names(self) -> list[str]:
        """Return the names of the streams that these settings store, with the tokens last."""
        return [*[FLOW] * self.flow, *[MOVING] * self.moving, TOKENS]

    def for_text(self, model: str, precision: Precision) -> ExtractSettings:
        """Return the settings under which an image tower's tokens are the text stream of such a cache."""
        sampling: dict[str, Any] = {"views": 1, "fps": TEXT_FPS, "adaptive": True, "fit": "crop"}
        shared = {name: getattr(self, name) for name in ("decoder", "seed", "perturbation")}
        return ExtractSettings(model, precision=precision, **sampling, **shared)


# Format 1 lacks these settings. At these values they stay out of fingerprints, so that stored ones hold.
UNSET_IN_FORMAT_1 = {"flow": False, "moving": False, "adaptive": False, "augmented_share": 1.0}


class TokenOptions(TypedDict, total=False):
    """These options decide which tokens a head fits. One that is None counts as left out."""

    encoder: PathLike | None
    image_size: int | None
    frame_step: int | None
    fps: float | None
    fit: Fit | None


class ExtractOptions(TokenOptions, total=False):
    views: int | None
    flow: bool | None
    moving: bool | None
    adaptive: bool | None
    augmented_share: float | None
    precision: Precision | None
    decoder: Decoder | None
    seed: int
    augmentation: Augmentation | None
    perturbation: str | None


class CacheOptions(ExtractOptions, total=False):
    text: bool | None
    text_model: PathLike | None


@dataclass(frozen=True)
class TextSpec:
    """This describes the model behind the text stream, whose image vectors can be compared with words."""

    encoder: EncoderInfo  # its image tower
    precision: Precision
    text_tower: str  # a digest

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TextSpec:
        return cls(EncoderInfo(**stored["encoder"]), stored["precision"], stored["text_tower"])


@dataclass(frozen=True)
class CacheSpec:
    """A spec holds settings in which nothing is left to `auto`, and the encoder that they led to."""

    settings: ExtractSettings
    encoder: EncoderInfo
    imported: bool = False  # by `tssl import`, so that no further video can be embedded
    trained_on: tuple[str, ...] = ()  # digests of the videos that the encoder and its ancestors learned from
    text: TextSpec | None = None  # a cache can gain this at any time, so no fingerprint has it

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> CacheSpec:
        settings = stored["settings"] | {"augmentation": Augmentation(**stored["settings"]["augmentation"])}
        encoder = EncoderInfo(**stored["encoder"])
        # A cache from before 0.3.0 has no record of its own, but its encoder's folder may still have one.
        known = stored["trained_on"] if "trained_on" in stored else trained_on(encoder.name, encoder.weights)
        text = TextSpec.from_json(stored["text"]) if stored.get("text") else None
        return cls(ExtractSettings(**settings), encoder, stored["imported"], tuple(known), text)

    @property
    def for_text(self) -> CacheSpec:
        """Return the spec whose tokens are this one's text stream."""
        assert self.text is not None
        encoder = self.text.encoder
        return CacheSpec(self.settings.for_text(encoder.name, self.text.precision), encoder, self.imported)

    def as_read_by(self, streams: Collection[str]) -> CacheSpec:
        """Return the spec without its text stream unless that is among `streams`, since it is costly."""
        return self if TEXT in streams else replace(self, text=None)

    @property
    def has_int8_model(self) -> bool:
        """Return whether the cache stores its quantised encoder. An imported cache has no encoder."""
        return self.settings.precision == "int8" and not self.imported

    @property
    def streams(self) -> dict[str, Stream]:
        possible = all_streams(
            self.settings.views, self.encoder.dim, self.text.encoder.dim if self.text else 0
        )
        return {name: possible[name] for name in [*[TEXT] * bool(self.text), *self.settings.stream_names]}

    def token_space(self) -> dict[str, Any]:
        """Return the values that two caches must share for a head trained on one to serve the other."""
        encoder = {key: value for key, value in asdict(self.encoder).items() if key != "name"}
        return encoder | {key: getattr(self.settings, key) for key in ("fit", "frame_step", "fps")}

    def check_serves(self, manifest: dict[str, Any], owner: object, kind: str, name: object) -> None:
        """Refuse the cache `name` unless it has the tokens and streams that a head or model was made for."""
        if found := differences(manifest["tokens"], self.token_space()):
            raise TsslError(
                f"{owner} does not fit {name}: it is for tokens of {manifest['encoder']} "
                f"with {found}; use the {kind}'s settings (`extract` has --like), or train another {kind}"
            )
        if lacking := set(manifest.get("streams", ())) - self.streams.keys():
            flags = " ".join(f"--{stream}" for stream in sorted(lacking))
            how = f"add it with `extract {flags}`"
            how = f"extract with --like the {kind}'s cache" if MOVING in lacking else how
            raise TsslError(f"{owner} reads the stream {min(lacking)}, which {name} lacks; {how}")
        if self.text and (wanted := manifest.get("text")) and wanted["weights"] != self.text.encoder.weights:
            raise TsslError(
                f"{owner} reads the text stream of {wanted['name']}, and {name} has that of "
                f"{self.text.encoder.name}; extract with --like the {kind}'s cache, or train another {kind}"
            )

    def requirements(self) -> dict[str, Any]:
        """Return the fields that `check_serves` reads, for a head or model that reads every stream."""
        text = self.text and {"name": self.text.encoder.name, "weights": self.text.encoder.weights}
        fields = {"encoder": self.encoder.name, "tokens": self.token_space(), "streams": list(self.streams)}
        return fields | {"text": text}
