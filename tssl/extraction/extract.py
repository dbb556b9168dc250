"""`tssl extract` works out what a cache lacks, and adds it."""

import shutil
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tssl._core.artefact import PathLike, existing_manifest
from tssl._core.errors import TsslError, VideoError
from tssl._core.progress import SILENT, Phase, Progress
from tssl._core.settings import given, named_options
from tssl._core.text import some
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS, Record
from tssl.cache.spec import CacheSpec, ExtractOptions, ExtractSettings
from tssl.cache.upkeep import mended
from tssl.cache.writer import CacheWriter, create_cache, record_encoder_path
from tssl.extraction.agreement import new_settings, stored_spec
from tssl.extraction.jobs import Job, Shard, estimate_crops, plan_jobs
from tssl.video.sources import Source, find_videos

if TYPE_CHECKING:
    from tssl.engines.base import Engine


@dataclass
class Extraction:
    """This reports what one call of `extract` did."""

    cache: FeatureCache
    extracted: list[str] = field(default_factory=list)
    unchanged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # video id to cause
    crops: int = 0
    seconds: float = 0.0  # decoding, inference and writing
    startup_seconds: float = 0.0  # everything before: finding videos, loading, converting, calibrating


def _record_moves(cache: FeatureCache, spec: CacheSpec, moved: list[Record]) -> FeatureCache:
    """Record the new paths of the encoder and of these videos, and return the updated cache."""
    if encoder_moved := spec.encoder != cache.spec.encoder:
        record_encoder_path(cache.path, spec.encoder.name)
    if moved:
        with CacheWriter(cache.path, spec) as writer:
            for record in moved:
                writer.put(record)
    return FeatureCache.open(cache.path) if moved or encoder_moved else cache


def _note_missing(cache: FeatureCache, sources: list[Source], progress: Progress) -> None:
    named = {source.id for source in sources}
    gone = [video for video in cache.video_ids if video not in named and not cache.source(video).exists()]
    if gone:
        progress.note(
            f"{len(gone):,} cached videos, such as {gone[0]}, are gone from disk; their tokens are kept "
            "until `tssl drop --missing`."
        )


def _announce(
    out: Path, spec: CacheSpec, engine: Engine, videos: int, crops: int, progress: Progress
) -> None:
    size = 2 * crops * spec.encoder.dim
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    progress.note(
        f"Extracting {videos:,} videos with {engine}: about {crops:,} crops, "
        f"{size / 1e6:,.1f} MB on disk ({free / 1e9:,.1f} GB free)."
    )
    if size > 2 * free:  # headers overstate lengths, so only a clear case is refused
        raise TsslError(f"{out} would need about {size / 1e9:,.0f} GB; free space, or lower views or fps")


def _fill(
    result: Extraction,
    spec: CacheSpec,
    engine: Engine,
    jobs: list[Job],
    crops: dict[str, int],
    progress: Progress,
) -> None:
    from tssl.extraction.pipeline import Opened, stream_tokens

    writer, events = CacheWriter(result.cache.path, spec), stream_tokens(spec, engine, jobs)
    with writer, Phase(progress, "Extracting", "crops", sum(crops.values())) as phase, closing(events):
        for job, event in events:
            video, made = job.source.id, 0
            if isinstance(event, Opened):
                writer.begin(video, job.revision, job.first, str(job.source.path), event.stamp, event.digest)
                continue
            if isinstance(event, VideoError):
                writer.abandon(video)
                result.skipped[video] = event.cause
                kept = " (its earlier tokens are kept)" if video in result.cache.catalogue.videos else ""
                progress.note(f"Skipped {event}{kept}")
            else:
                writer.add(video, event.tokens, event.seconds, event.ends)
                made = len(event.tokens) * spec.settings.views
                result.crops += made
                crops[video] -= made
                result.extracted += [video] * event.ends
            if isinstance(event, VideoError) or event.ends:
                phase.total -= crops[video]  # what the estimate was off by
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
    spec = stored_spec(chosen, cache, template)
    wanted = spec.settings if spec else wanted
    same_view = template is not None and template.spec.settings.perturbation == wanted.perturbation
    jobs, moved = plan_jobs(sources, cache, template if same_view else None)
    if cache is not None and spec is not None:
        cache = _record_moves(cache, spec, moved)
        if changed := [job.source.id for job in jobs if job.source.id in cache.catalogue.videos]:
            progress.note(f"{len(changed):,} videos have changed, and get new tokens: {some(changed)}")
        _note_missing(cache, everything, progress)
    if cache is not None and not jobs:
        return Extraction(cache, unchanged=len(sources), startup_seconds=time.perf_counter() - started)

    # Only now is anything slow imported: a rerun with nothing to do never gets here.
    from tssl._core.hardware import pick_device
    from tssl.extraction.embedder import new_engine, stored_engine

    # The engine follows from the whole collection, so that every shard and every resumed run has the same.
    trials: list[Any] = []
    if cache is None:
        whole, readable, problem = estimate_crops([Job(source) for source in everything], wanted)
        crops, size = {job.source.id: whole[job.source.id] for job in jobs}, sum(whole.values())
    else:
        crops = estimate_crops(jobs, wanted)[0]
        size = wanted.views * int(cache.frame_counts.sum()) + share.count * sum(crops.values())
        size += wanted.views * sum(job.first for job in jobs)
    if spec is None:
        if not readable:
            raise TsslError(f"none of the {len(everything):,} videos can be read. The first is {problem}")
        spec, engine, trials = new_engine(wanted, readable, size, pick_device(device), progress)
    else:
        origin = template.path if template is not None and cache is None else out
        engine = stored_engine(spec, origin / SETTINGS, size, pick_device(device), progress)
    _announce(out, spec, engine, len(jobs), sum(crops.values()), progress)
    if cache is None and not create_cache(out, spec, list(map(asdict, trials)), engine.quantised_model()):
        progress.note("Another writer has started this cache, so its settings and calibration are used.")
        return extract(everything, out, like=like, shard=shard, device=device, progress=progress, **settings)

    cache = FeatureCache.open(out) if cache is None else cache
    result = Extraction(cache, unchanged=len(sources) - len(jobs))
    result.startup_seconds = time.perf_counter() - started
    _fill(result, spec, engine, jobs, crops, progress)
    result.seconds = time.perf_counter() - started - result.startup_seconds
    result.cache = FeatureCache.open(out)
    if clashes := sorted(result.cache.catalogue.clashes.intersection(result.extracted)):
        raise TsslError(
            f"another writer has given {len(clashes):,} ids of {out} to other videos ({some(clashes)}); "
            "extract a folder above both into a new cache"
        )
    return result
