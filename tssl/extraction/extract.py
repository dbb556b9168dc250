"""`tssl extract` works out what a cache lacks, and adds it."""

import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tssl._core.artefact import PathLike, discard, existing_manifest
from tssl._core.errors import TsslError, VideoError
from tssl._core.launch import collector_paused
from tssl._core.progress import SILENT, Phase, Progress
from tssl._core.settings import given, named_options
from tssl._core.text import some
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS, Record
from tssl.cache.spec import CacheSpec, ExtractOptions, ExtractSettings
from tssl.cache.streams import TOKENS
from tssl.cache.upkeep import mended, stream_readers
from tssl.cache.writer import CacheWriter, create_cache, update_spec
from tssl.extraction.agreement import Contradiction, new_settings, stored_spec, within_budget
from tssl.extraction.jobs import Job, Shard, estimate, plan_jobs
from tssl.video.sources import Source, find_videos

if TYPE_CHECKING:
    from tssl.engines.base import Engine

_FRAMES_WORTH_KEEPING = 1000  # of unfinished videos; a cache with fewer, and no whole video, counts as empty


@dataclass
class Extraction:
    """This reports what one call of `extract` did."""

    cache: FeatureCache
    extracted: list[str] = field(default_factory=list)
    unchanged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # video id to cause
    crops: int = 0  # that the encoder ran on
    seconds: float = 0.0  # decoding, inference and writing
    startup_seconds: float = 0.0  # everything before: finding videos, loading, converting, calibrating


def _record_changes(cache: FeatureCache, spec: CacheSpec, moved: dict[str, list[Record]]) -> FeatureCache:
    """Record a new stream and the new paths of the encoder and of videos, and return the updated cache."""
    if changed := spec.encoder != cache.spec.encoder or spec.streams != cache.spec.streams:
        update_spec(cache.path, spec)
    if any(moved.values()):
        with CacheWriter(cache.path, spec) as writer:
            for stream, records in moved.items():
                for record in records:
                    writer.put(record, stream=stream)
    return FeatureCache.open(cache.path) if any(moved.values()) or changed else cache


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


def _fill(
    result: Extraction,
    spec: CacheSpec,
    engine: Engine,
    jobs: list[Job],
    frames: dict[str, int],
    progress: Progress,
) -> None:
    """Do the jobs. `frames` estimates how many frames each video keeps."""
    from tssl.extraction.pipeline import Opened, stream_rows

    left = {job.source.id: max(1, frames[job.source.id] - min(job.first_frame, 2**62)) for job in jobs}
    writer, events = CacheWriter(result.cache.path, spec), stream_rows(spec, engine, jobs)
    with writer, Phase(progress, "Extracting", "frames", int(sum(left.values()))) as phase, closing(events):
        for job, event in events:
            video, made, ends = job.source.id, 0, True
            if isinstance(event, Opened):
                for name, start in job.starts.items():
                    writer.begin(video, *start, str(job.source.path), event.stamp, event.digest, name)
                continue
            if isinstance(event, VideoError):
                writer.abandon(video)
                result.skipped[video] = event.cause
                kept = " (its earlier tokens are kept)" if video in result.cache.catalogue.videos else ""
                progress.note(f"Skipped {event}{kept}")
            else:
                for name in filter(job.starts.__contains__, event.rows):
                    new = slice(max(0, job.starts[name].first - event.first), None)
                    writer.add(video, event.rows[name][new], event.seconds[new], event.ends, name)
                ends = event.ends and (TOKENS in event.rows or job.first_frame == math.inf)
                made = len(event.seconds) if TOKENS in event.rows else int(ends)
                result.crops += event.crops
                result.extracted += [video] * ends
            left[video] -= made
            phase.total -= int(left[video]) * ends  # what the estimate was off by
            phase.advance(made)


@named_options
def extract(
    videos: PathLike | list[Source],
    out: PathLike,
    *,
    like: PathLike | None = None,
    shard: str | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
    **settings: Unpack[ExtractOptions],
) -> Extraction:
    """Embed the videos that are new, changed or unfinished into the cache at `out`.

    Settings that are left out or None come from the cache if it exists, else from the cache `like`, else
    from the defaults. Views, seed, augmentation and perturbation may differ from those of `like`. A video
    that cannot be read is reported in the result, and the others are kept. With `shard`, as in "0/4", or
    under torchrun, several writers share the work.
    """
    started = time.perf_counter()
    out, chosen = Path(out), ExtractSettings.pick(given(settings))
    wanted, share, everything = new_settings(chosen), Shard.of(shard), find_videos(videos)
    sources = list(filter(share.holds, everything))

    cache = mended(out, progress) if existing_manifest(out, "cache") and (out / SETTINGS).exists() else None
    template = None if like is None else FeatureCache.open(like)
    cache, spec = _settled(chosen, cache, template)
    wanted = spec.settings if spec else wanted
    same_view = template is not None and template.spec.settings.perturbation == wanted.perturbation
    jobs, moved = plan_jobs(sources, wanted.stream_names, cache, template if same_view else None)
    if cache is not None and spec is not None:
        cache = _record_changes(cache, spec, moved)
        if changed := [
            job.source.id for job in jobs if TOKENS in job.starts and job.source.id in cache.catalogue.videos
        ]:
            progress.note(f"{len(changed):,} videos have changed, and get new tokens: {some(changed)}")
        _note_missing(cache, everything, progress)
    if cache is not None and not jobs:
        return Extraction(cache, unchanged=len(sources), startup_seconds=time.perf_counter() - started)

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
        return extract(everything, out, like=like, shard=shard, device=device, progress=progress, **settings)

    cache = FeatureCache.open(out) if cache is None else cache
    result = Extraction(cache, unchanged=len(sources) - len(jobs))
    result.startup_seconds = time.perf_counter() - started
    _fill(result, spec, engine, jobs, found.frames, progress)
    result.seconds = time.perf_counter() - started - result.startup_seconds
    result.cache = FeatureCache.open(out)
    if clashes := sorted(result.cache.catalogue.clashes.intersection(result.extracted)):
        raise TsslError(
            f"another writer has given {len(clashes):,} ids of {out} to other videos ({some(clashes)}); "
            "extract a folder above both into a new cache"
        )
    return result
