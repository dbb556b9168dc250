"""`tssl extract` works out what a cache lacks, and adds it."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from tssl._core.artefact import PathLike, discard, existing_manifest, located
from tssl._core.errors import TsslError
from tssl._core.launch import collector_paused
from tssl._core.progress import SILENT, Progress
from tssl._core.settings import given, named_options
from tssl._core.text import some
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS
from tssl.cache.spec import CacheOptions, CacheSpec, ExtractSettings
from tssl.cache.streams import TOKENS
from tssl.cache.upkeep import mended, stream_readers
from tssl.cache.writer import create_cache
from tssl.extraction.agreement import Contradiction, new_settings, stored_spec, within_budget
from tssl.extraction.filling import Extraction, fill, record_changes
from tssl.extraction.jobs import Shard, donor_for, estimate, plan_jobs
from tssl.extraction.text import extract_text, text_model
from tssl.video.sources import Source, find_videos

_FRAMES_WORTH_KEEPING = 1000  # of unfinished videos; a cache with fewer, and no whole video, counts as empty


def _settled(
    chosen: dict[str, Any], cache: FeatureCache | None, like: FeatureCache | None
) -> tuple[FeatureCache | None, CacheSpec | None]:
    """Return the cache and the settings that it dictates. One that is still empty gives way to others."""
    spec = stored_spec(chosen, None, like)
    try:
        return cache, spec if cache is None else stored_spec(chosen, cache, like)
    except Contradiction:
        if cache is None or len(cache):
            raise
        if sum(video.frames for video in cache.catalogue.unfinished.values()) > _FRAMES_WORTH_KEEPING:
            raise
    for reader in stream_readers(cache).values():
        for part in reader.parts.values():
            part.remove()
    discard(cache.path / SETTINGS)
    return None, spec


def _note_missing(cache: FeatureCache, sources: list[Source], progress: Progress) -> None:
    named = {source.id for source in sources}
    gone = [video for video in cache.video_ids if video not in named and not cache.source(video).exists()]
    if gone:
        progress.note(
            f"{len(gone):,} cached videos, such as {gone[0]}, are gone from disk; their tokens are kept "
            "until `tssl drop --missing`."
        )


def _extract_tokens(
    everything: list[Source],
    share: Shard,
    out: Path,
    chosen: dict[str, Any],
    template: FeatureCache | None,
    device: str,
    progress: Progress,
) -> Extraction:
    """Add the streams that come from one pass with the encoder, which are all but that of text."""
    wanted, sources = new_settings(chosen), list(filter(share.holds, everything))
    cache = mended(out, progress) if existing_manifest(out, "cache") and (out / SETTINGS).exists() else None
    cache, spec = _settled(chosen, cache, template)
    spec = spec and replace(spec, text=cache.spec.text if cache is not None else None)
    wanted = spec.settings if spec else wanted
    jobs, moved = plan_jobs(sources, wanted.stream_names, cache, donor_for(template, wanted))
    if cache is not None and spec is not None:
        cache = record_changes(cache, spec, moved)
        if changed := [
            job.source.id for job in jobs if TOKENS in job.starts and job.source.id in cache.catalogue.videos
        ]:
            progress.note(f"{len(changed):,} videos have changed, and get new tokens: {some(changed)}")
        _note_missing(cache, everything, progress)
    if cache is not None and not jobs:
        return Extraction(cache, unchanged=len(sources))

    # The engine follows from the whole collection, so that every shard and every resumed run has the same.
    found, trials = estimate(everything, wanted), list[Any]()
    stored = {} if cache is None else {video: v.frames for video, v in cache.catalogue.videos.items()}
    frames = sum((stored | found.frames).values())
    if spec is None and not found.readable:
        raise TsslError(f"none of the {len(everything):,} videos can be read. The first is {found.problem}")
    with collector_paused():  # only now is anything slow imported: a rerun with nothing to do never gets here
        from tssl._core.hardware import pick_device
        from tssl.extraction.embedder import idle_engine, new_engine, stored_engine
        from tssl.extraction.forecast import announce, crops_of

        wanted = wanted if spec else within_budget(wanted, chosen, frames)
        work = crops_of(wanted, frames), pick_device(device), progress
        if spec is None:
            spec, engine, trials = new_engine(wanted, found.readable, *work)
        elif cache is not None and all(job.first_frame == math.inf for job in jobs):
            engine = idle_engine()
        else:
            origin = template.path if template is not None and cache is None else out
            engine = stored_engine(spec, origin / SETTINGS, *work)
        found = found if len(jobs) == len(everything) else estimate([job.source for job in jobs], wanted)
        announce(out, spec, engine, jobs, found, progress)
    if cache is None and not create_cache(out, spec, list(map(asdict, trials)), engine.quantised_model()):
        progress.note("Another writer has started this cache, so its settings and calibration are used.")
        return _extract_tokens(everything, share, out, chosen, template, device, progress)

    cache = FeatureCache.open(out) if cache is None else cache
    result = Extraction(cache, unchanged=len(sources) - len(jobs))
    fill(result, spec, engine, jobs, found.frames, progress)
    if clashes := sorted(result.cache.catalogue.clashes.intersection(result.extracted)):
        raise TsslError(
            f"another writer has given {len(clashes):,} ids of {out} to other videos ({some(clashes)}); "
            "extract a folder above both into a new cache"
        )
    return result


@named_options
def extract(
    videos: PathLike | list[Source],
    out: PathLike,
    *,
    like: PathLike | None = None,
    shard: str | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
    **settings: Unpack[CacheOptions],
) -> Extraction:
    """Embed the videos that are new, changed or unfinished into the cache at `out`.

    Settings that are left out or None come from the cache if it exists, else from the cache `like`, else
    from the defaults. Views, seed, augmentation and perturbation may differ from those of `like`. A video
    that cannot be read is reported in the result, and so is a damaged one, of which the rest is kept.
    With `shard`, as in "0/4", or
    under torchrun, several writers share the work. `text` adds the stream that words can search, from
    `text_model` if that is given.
    """
    started = time.perf_counter()
    out, chosen = located(out, "cache"), ExtractSettings.pick(given(settings))
    new_settings(chosen)  # this refuses bad values before anything is downloaded
    share, everything = Shard.of(shard), find_videos(videos, progress)
    template = None if like is None else FeatureCache.open(like)
    model = text_model(out, template, settings.get("text"), settings.get("text_model"), progress)
    result = _extract_tokens(everything, share, out, chosen, template, device, progress)
    if model is not None:
        precision = chosen.get("precision", "auto")
        extract_text(result, everything, share, model, precision, template, device, progress)
    losses = result.cache.losses()
    for source in (source for source in everything if source.id in losses and share.holds(source)):
        result.damaged[source.id] = losses[source.id]
        progress.note(f"Damaged {source.path}: {losses[source.id]}")
    result.startup_seconds = time.perf_counter() - started - result.seconds
    return result
