"""The text stream has a pass of its own after the tokens, so it is added to any cache in the same way."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tssl._core.artefact import PathLike, existing_manifest
from tssl._core.errors import SettingError, TsslError
from tssl._core.launch import collector_paused
from tssl._core.progress import Progress
from tssl.cache.reader import FeatureCache, read_spec
from tssl.cache.records import SETTINGS
from tssl.cache.spec import CacheSpec, Precision, TextSpec
from tssl.cache.streams import TEXT
from tssl.cache.upkeep import stream_readers
from tssl.cache.writer import add_text_stream
from tssl.encoders.aligned import DEFAULT_TEXT_MODEL, with_text_tower
from tssl.encoders.files import find_text_model, local_files
from tssl.extraction.filling import Extraction, fill, record_changes
from tssl.extraction.jobs import Shard, donor_for, estimate, plan_jobs
from tssl.video.sources import Source

if TYPE_CHECKING:
    from tssl.engines.base import Engine


class TextModel(NamedTuple):
    name: str
    text_tower: str  # a digest


def _stored_model(stored: TextSpec, name: str | None, owner: Path) -> TextModel:
    """Check that `name`, if given, is the stored model. A folder is known by its weights, wherever it is."""
    files = local_files(name or "")
    if name and not (files.digest() == stored.encoder.weights if files else name == stored.encoder.name):
        raise TsslError(
            f"{owner} has the text stream of {stored.encoder.name}, not {name}; "
            "keep that model, or extract into a new folder"
        )
    return TextModel(files.name if files else stored.encoder.name, stored.text_tower)


def text_model(
    out: Path, like: FeatureCache | None, wanted: bool | None, asked: PathLike | None, progress: Progress
) -> TextModel | None:
    """Return the model of the text stream that `out` is to have. It is fetched before the hours of work."""
    name = with_text_tower(os.fspath(asked or ""))
    if name and wanted is False:
        raise SettingError("text-model is for the text stream; leave it or --no-text out")
    if existing_manifest(out, "cache") and (out / SETTINGS).exists() and (own := read_spec(out)[0].text):
        if wanted is False:
            raise TsslError(f"{out} has the text stream; leave --no-text out, or extract into a new folder")
        return _stored_model(own, name, out)
    if like is not None and like.spec.text and wanted is not False:
        return _stored_model(like.spec.text, name, like.path)
    if not (wanted or name):
        return None
    from tssl.encoders.text import TextEncoder

    files = find_text_model(name or DEFAULT_TEXT_MODEL, progress)
    model = TextModel(files.name, TextEncoder(files).digest)
    progress.note("The text stream is extracted after the tokens, and gets a forecast of its own.")
    return model


def _renamed(cache: FeatureCache, origin: FeatureCache, name: str) -> CacheSpec:
    """Return the spec of `cache` with the text stream of `origin`, whose model is now at `name`."""
    text = origin.spec.text
    return replace(cache.spec, text=text and replace(text, encoder=replace(text.encoder, name=name)))


def _with_engine(
    cache: FeatureCache,
    origin: FeatureCache,
    model: TextModel,
    precision: Precision,
    device: str,
    progress: Progress,
) -> tuple[CacheSpec, Engine]:
    """Return the spec with its text stream, and the engine: that of `origin` if it has one, or a new one."""
    from tssl._core.hardware import pick_device
    from tssl.extraction.embedder import new_engine, stored_engine

    settings = cache.spec.settings.for_text(model.name, precision)
    found = estimate([Source(video, cache.source(video)) for video in cache.video_ids], settings)
    work = sum(found.frames.values()), pick_device(device), progress
    if (spec := _renamed(cache, origin, model.name)).text:
        return spec, stored_engine(spec.for_text, origin.path / SETTINGS / TEXT, *work)
    if not found.readable:
        raise TsslError(f"no video of {cache.path} can be read for its text stream: {found.problem}")
    tower, engine, _ = new_engine(settings, found.readable, *work, for_words=True)
    return replace(spec, text=TextSpec(tower.encoder, tower.settings.precision, model.text_tower)), engine


def extract_text(
    result: Extraction,
    everything: list[Source],
    share: Shard,
    model: TextModel,
    precision: Precision,
    like: FeatureCache | None,
    device: str,
    progress: Progress,
) -> None:
    """Add the text stream of the videos that have tokens. Those not named get it too, if they have none."""
    cache, asked = result.cache, {source.id for source in everything}
    origin = cache if cache.spec.text or like is None else like
    done = stream_readers(cache)[TEXT].catalogue.videos if cache.spec.text else {}
    usable = cache.catalogue.videos.keys() - result.skipped.keys()
    others = (Source(video, cache.source(video)) for video in sorted(usable - asked - done.keys()))
    sources = [source for source in (*everything, *others) if source.id in usable and share.holds(source)]
    same_model = like is not None and like.spec.text and like.spec.text == origin.spec.text
    jobs, moved = plan_jobs(
        sources, [TEXT], cache, donor_for(like, cache.spec.settings) if same_model else None
    )
    cache = result.cache = record_changes(cache, _renamed(cache, cache, model.name), moved)
    if not jobs:
        return
    with collector_paused():
        from tssl.extraction.forecast import announce

        spec, engine = _with_engine(cache, origin, model, precision, device, progress)
        found = estimate([job.source for job in jobs], spec.for_text.settings)
        announce(cache.path, spec, engine, jobs, found, progress)
    if not (cache.spec.text or add_text_stream(cache.path, spec, engine.quantised_model())):
        progress.note("Another writer has started the text stream, so its calibration is used.")
        result.cache, first = (
            FeatureCache.open(cache.path),
            text_model(cache.path, None, True, model.name, progress),
        )
        return extract_text(result, everything, share, first or model, precision, like, device, progress)
    result.unchanged -= len(asked.intersection(job.source.id for job in jobs).difference(result.extracted))
    fill(result, spec, engine, jobs, found.frames, progress, TEXT)
    result.extracted = [video for video in dict.fromkeys(result.extracted) if video not in result.skipped]
