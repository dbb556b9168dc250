"""Before an extraction starts, it says how long it will take and how much disk it needs."""

import shutil
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import torch

from tssl._core.errors import TsslError, VideoError
from tssl._core.limits import core_count
from tssl._core.progress import Progress
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.cache.streams import FLOW, TEXT
from tssl.engines.base import Engine
from tssl.extraction.frames import frames_of
from tssl.extraction.jobs import Estimate, Job
from tssl.video.frames import FLOW_FPS

_LONG_CROPS, _LONG_SECONDS = 2000, 600  # a smaller job is not worth timing first
_SAMPLE_SECONDS = 3.0


def crops_of(settings: ExtractSettings, frames: float) -> int:
    """Return how many crops these frames cost, if none of them is unchanged."""
    return round(frames * (1 + (settings.views - 1) * settings.augmented_share))


def _decoding_cost(spec: CacheSpec, found: Estimate) -> float:
    """Return the seconds of one core that a second of video takes to decode, with its flow."""
    cost = 0.0
    for source in (*found.readable[:1], *found.readable[:3]):  # the first turn only starts the decoder
        with suppress(VideoError):
            started = perf_counter()
            list(frames_of(spec, source.path, span=(0.0, _SAMPLE_SECONDS)))
            own = (perf_counter() - started) / max(0.1, min(_SAMPLE_SECONDS, found.seconds[source.id]))
            cost = min(cost or own, own)
    return cost


def _duration(spec: CacheSpec, engine: Engine, found: Estimate, crops: int, seconds: float) -> str:
    encoding, size = 0.0, spec.encoder.image_size
    if crops:
        batch = torch.zeros(engine.workers * engine.batch_crops, size, size, 3, dtype=torch.uint8)
        engine.embed_all(batch[: engine.workers * engine.group_crops])  # this only starts the engine
        started = perf_counter()
        engine.embed_all(batch)
        encoding = crops * (perf_counter() - started) / len(batch)
    decoding = seconds * _decoding_cost(spec, found)
    shared = encoding + decoding / core_count() if engine.device.type == "cpu" else encoding
    total = max(shared, decoding / min(core_count(), len(found.seconds)))
    if total < 90:
        return f"{max(10, round(total, -1)):.0f} seconds"
    return f"{total / 60:.0f} minutes" if total < 5400 else f"{total / 3600:,.1f} hours"


def announce(
    out: Path, spec: CacheSpec, engine: Engine, jobs: list[Job], found: Estimate, progress: Progress
) -> None:
    """Tell the user what these jobs cost, and refuse them if they clearly do not fit on the disk."""
    size = crops = 0
    streams, for_text = spec.streams, any(TEXT in job.starts for job in jobs)
    spec = spec.for_text if for_text else spec
    for job in jobs:
        frames, ticks = found.frames[job.source.id], round(FLOW_FPS * found.seconds[job.source.id])
        crops += crops_of(spec.settings, max(0, frames - job.first_frame))
        for name, start in job.starts.items():
            size += streams[name].row_bytes * max(0, (ticks if name == FLOW else frames) - start.first)
    seconds = sum(found.seconds[job.source.id] for job in jobs)
    free = shutil.disk_usage(
        next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    ).free
    if size > 2 * free:  # headers overstate lengths, so only a clear case is refused
        raise TsslError(f"{out} would need about {size / 1e9:,.0f} GB; free space, or lower views or fps")
    what = f"with {engine}: about {crops:,} crops," if crops else "for their flow alone: about"
    videos = "the text stream of " * for_text + f"{len(jobs):,} videos"
    text = f"Extracting {videos} {what} {size / 1e6:,.1f} MB on disk ({free / 1e9:,.1f} GB free)."
    if jobs and (crops >= _LONG_CROPS or seconds >= _LONG_SECONDS):
        idle = ", or less if the footage is often idle" * spec.settings.adaptive
        text += f" That will take about {_duration(spec, engine, found, crops, seconds)}{idle}."
    progress.note(text)
