"""Which videos a cache still needs, and about how much work they are."""

import os
from contextlib import suppress
from dataclasses import dataclass
from statistics import mean

from tssl.cache.reader import FeatureCache
from tssl.cache.records import Record
from tssl.cache.spec import ExtractSettings
from tssl.errors import TsslError, VideoError
from tssl.video.sources import Source

_HEADERS_READ = 64


@dataclass(frozen=True)
class Job:
    source: Source
    first: int = 0  # frames before this one are already stored
    revision: int = 0


def _same_content(source: Source, record: Record) -> bool:
    try:
        untouched = str(source.path) == record.path and source.stamp() == record.stamp
        return untouched or source.digest() == record.digest
    except OSError:
        return False  # decoding will say what is wrong


def _elsewhere(source: Source, record: Record) -> bool:
    return os.path.realpath(source.path) != os.path.realpath(record.path)


def plan_jobs(sources: list[Source], cache: FeatureCache | None) -> list[Job]:
    if cache is None:
        return [Job(source) for source in sources]
    known, jobs = cache.catalogue, []
    for source in sources:
        stored, begun = known.videos.get(source.id), known.unfinished.get(source.id)
        if stored and _same_content(source, stored.records[-1]):
            continue
        if stored and _elsewhere(source, stored.records[-1]):
            raise TsslError(
                f"{cache.path} has the id {source.id} from {stored.records[-1].path}, and {source.path} is "
                "another video; extract a folder above both, or use a new cache with --like"
            )
        if begun and _same_content(source, begun.records[-1]):
            jobs.append(Job(source, begun.frames, begun.records[-1].revision))
        else:
            jobs.append(Job(source, 0, known.revisions.get(source.id, -1) + 1))
    return jobs


def estimate_crops(jobs: list[Job], settings: ExtractSettings) -> tuple[dict[str, int], list[Source]]:
    """Crops per video id, from the headers of a spread of the videos; and those whose header was read."""
    from tssl.video.reader import estimate_frames

    spread = jobs[:: -(-len(jobs) // _HEADERS_READ)]
    frames = {job.source.id: 0 for job in spread}
    for job in spread:
        with suppress(VideoError):
            frames[job.source.id] = estimate_frames(job.source.path, settings.frame_step, settings.fps)
    usual = round(mean(frames.values()))
    crops = {
        job.source.id: settings.views * max(0, frames.get(job.source.id, usual) - job.first) for job in jobs
    }
    return crops, [job.source for job in spread if frames[job.source.id]]
