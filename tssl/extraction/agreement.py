"""The settings of an extraction must agree with those of its cache, and of the cache given as `like`."""

from dataclasses import asdict, replace
from typing import Any

from tssl._core.artefact import differences
from tssl._core.errors import TsslError
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.encoders.files import local_files, video_model

# These settings may differ from those of `like`, because a head of one cache still serves the other.
FREE_OF_LIKE = ("views", "seed", "augmentation", "perturbation")


def _agreed(cache: FeatureCache, stored: CacheSpec, given: dict[str, Any]) -> CacheSpec:
    """Return the stored settings, after checking that the given ones do not contradict them."""
    if stored.imported:
        raise TsslError(
            f"{cache.path} holds imported tokens, which no encoder continues; extract into a new folder"
        )
    wanted = {key: value for key, value in asdict(ExtractSettings(**given)).items() if key in given}
    settings = replace(stored.settings, decoder=wanted.pop("decoder", stored.settings.decoder))
    encoder = stored.encoder
    if wanted.get("precision") == "auto":
        del wanted["precision"]
    if files := local_files(wanted.get("encoder", "")):  # known by its weights, wherever it has moved
        del wanted["encoder"]
        wanted["weights"] = files.digest()
        settings, encoder = replace(settings, encoder=files.name), replace(encoder, name=files.name)
    if found := differences(asdict(settings) | {"weights": encoder.weights}, wanted):
        raise TsslError(
            f"{cache.path} was made with {found}; keep its settings, or extract into a new folder"
        )
    return replace(stored, settings=settings, encoder=encoder)


def stored_spec(
    given: dict[str, Any], cache: FeatureCache | None, like: FeatureCache | None
) -> CacheSpec | None:
    """Return the settings that `cache` and `like` dictate, or None if neither cache is given."""
    spec = None
    if like is not None:
        own = {key: given[key] for key in FREE_OF_LIKE if key in given}
        spec = _agreed(like, replace(like.spec, settings=replace(like.spec.settings, **own)), given)
        given = vars(spec.settings) | {"encoder": spec.encoder.name}
    return spec if cache is None else _agreed(cache, cache.spec, given)


def new_settings(given: dict[str, Any]) -> ExtractSettings:
    """Fill in defaults. A video model gets the fps of its training, and one view, as it needs no head."""
    defaults: dict[str, Any] = {}
    if video := video_model(given.get("encoder", "")):
        defaults = {"views": 1} | ({} if "frame_step" in given else {"fps": video["fps"]})
    return ExtractSettings(**defaults | given)
