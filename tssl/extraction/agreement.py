"""The settings of an extraction must agree with those of its cache, and of the cache given as `like`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tssl._core.artefact import differences, read_manifest
from tssl._core.errors import TsslError
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.encoders.files import local_files, video_model
from tssl.encoders.info import DEFAULT_ENCODER, DEFAULT_IMAGE_SIZE

# These settings may differ from those of `like`, because a head of one cache still serves the other.
FREE_OF_LIKE = ("views", "seed", "augmentation", "perturbation", "augmented_share")
DEFAULT_FPS = 2.0
# Unless `views` is given, a quarter of the frames get augmented views, within these bounds.
AUGMENTED_FRAMES = 100, 1000


class Contradiction(TsslError):
    """The given settings differ from a cache's."""


def _agreed(cache: FeatureCache, stored: CacheSpec, given: dict[str, Any]) -> CacheSpec:
    """Return the stored settings, after checking that the given ones do not contradict them."""
    if stored.imported:
        raise TsslError(
            f"{cache.path} holds imported tokens, which no encoder continues; extract into a new folder"
        )
    wanted = {key: value for key, value in asdict(ExtractSettings(**given)).items() if key in given}
    settings = replace(stored.settings, decoder=wanted.pop("decoder", stored.settings.decoder))
    encoder = stored.encoder
    if wanted.get("flow"):  # it needs no encoder, so any cache can gain it
        settings = replace(settings, flow=True)
    if wanted.get("precision") == "auto":
        del wanted["precision"]
    if files := local_files(wanted.get("encoder", "")):  # known by its weights, wherever it has moved
        del wanted["encoder"]
        wanted["weights"] = files.digest()
        settings, encoder = replace(settings, encoder=files.name), replace(encoder, name=files.name)
    if found := differences(asdict(settings) | {"weights": encoder.weights}, wanted):
        raise Contradiction(
            f"{cache.path} was made with {found}; keep its settings, or extract into a new folder"
        )
    return replace(stored, settings=settings, encoder=encoder)


def stored_spec(
    given: dict[str, Any], cache: FeatureCache | None, like: FeatureCache | None
) -> CacheSpec | None:
    """Return the settings that `cache` and `like` dictate, or None if neither cache is given."""
    spec = None
    if like is not None:
        own: dict[str, Any] = {"augmented_share": 1.0} if "views" in given else {}
        own |= {key: given[key] for key in FREE_OF_LIKE if key in given}
        spec = _agreed(like, replace(like.spec, settings=replace(like.spec.settings, **own)), given)
        given = vars(spec.settings) | {"encoder": spec.encoder.name}
    return spec if cache is None else _agreed(cache, cache.spec, given)


def new_settings(given: dict[str, Any]) -> ExtractSettings:
    """Fill in the defaults of a new cache."""
    encoder = given.get("encoder", DEFAULT_ENCODER)
    sampling: dict[str, Any] = {"fps": DEFAULT_FPS, "adaptive": True}
    defaults: dict[str, Any] = {"encoder": encoder, "flow": True}
    if "encoder" not in given:
        defaults["image_size"] = DEFAULT_IMAGE_SIZE
    if video := video_model(encoder):  # it reads motion itself, at the fps of its training, and needs no head
        defaults, sampling = {"views": 1}, {"fps": video["fps"]}
    elif Path(encoder, "head.json").is_file():  # joint training has made a head for this encoder's frames
        tokens = read_manifest(Path(encoder), "head")["tokens"]
        sampling = {"frame_step": tokens["frame_step"], "fps": tokens["fps"]}
    if given.keys() & {"frame_step", "fps"} or not given.get(
        "flow", True
    ):  # without flow, tokens must be dense
        sampling = sampling if video and "frame_step" not in given else {}
    settings = ExtractSettings(**defaults | sampling | given)
    moving, adaptive = (
        given.get("moving", True) and settings.flow and not video,
        settings.adaptive and settings.fps,
    )
    return replace(settings, moving=moving, adaptive=bool(adaptive))


def within_budget(settings: ExtractSettings, given: dict[str, Any], frames: int) -> ExtractSettings:
    """Give augmented views to only a part of a collection of this many frames, unless `views` was given."""
    if given.keys() & {"views", "augmented_share"} or not settings.moving:
        return settings
    budget = min(max(frames / 4, AUGMENTED_FRAMES[0]), AUGMENTED_FRAMES[1])
    return replace(settings, augmented_share=min(1.0, float(f"{budget / max(1, frames):.2g}")))
