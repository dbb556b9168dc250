"""Which videos a cache still needs, and about how much work they are."""

import os
import random
from dataclasses import dataclass, replace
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
    donor: FeatureCache | None = None  # a cache that already has this video's view 0


def _same_content(source: Source, record: Record) -> bool:
    try:
        untouched = str(source.path) == record.path and source.stamp() == record.stamp
        return untouched or source.digest() == record.digest
    except OSError:
        return False  # decoding will say what is wrong


def _check_ids(sources: list[Source], changed: list[Source], cache: FeatureCache) -> None:
    """Refuse a changed video that is really another one with the same id, unless its folder has moved."""

    def elsewhere(source: Source) -> bool:
        stored = source.id in cache.catalogue.videos
        return stored and os.path.realpath(source.path) != os.path.realpath(cache.source(source.id))

    clashes = list(filter(elsewhere, changed))
    if clashes and any(map(elsewhere, set(sources) - set(changed))):
        clashes = [source for source in clashes if cache.source(source.id).exists()]
    for source in clashes:
        raise TsslError(
            f"{cache.path} has the id {source.id} from {cache.source(source.id)}, and {source.path} is "
            "another video; extract a folder above both, or use a new cache with --like"
        )


def _job(source: Source, cache: FeatureCache | None) -> Job | None:
    if cache is None:
        return Job(source)
    known = cache.catalogue
    stored, begun = known.videos.get(source.id), known.unfinished.get(source.id)
    if stored and _same_content(source, stored.records[-1]):
        return None
    if begun and _same_content(source, begun.records[-1]):
        return Job(source, begun.frames, begun.records[-1].revision)
    return Job(source, 0, known.revisions.get(source.id, -1) + 1)


def plan_jobs(sources: list[Source], cache: FeatureCache | None, like: FeatureCache | None) -> list[Job]:
    def with_donor(job: Job) -> Job:
        stored = like.catalogue.videos.get(job.source.id) if like else None
        return replace(job, donor=like) if stored and _same_content(job.source, stored.records[-1]) else job

    jobs = [with_donor(job) for source in sources if (job := _job(source, cache))]
    if cache is not None:
        _check_ids(sources, [job.source for job in jobs], cache)
    return jobs


def estimate_crops(jobs: list[Job], settings: ExtractSettings) -> tuple[dict[str, int], list[Source], str]:
    """Crops per video id, from the headers of some of the videos; those videos; and the first failure."""
    from tssl.video.reader import estimate_frames

    frames: dict[str, int] = {}
    readable, problem = [], ""
    for job in random.Random(0).sample(jobs, len(jobs)):
        try:
            frames[job.source.id] = estimate_frames(job.source.path, settings.frame_step, settings.fps)
            readable.append(job.source)
        except VideoError as error:
            frames[job.source.id], problem = 0, problem or str(error)
        if len(readable) == _HEADERS_READ:
            break
    usual = round(mean(frames.values()))
    left = {job.source.id: max(0, frames.get(job.source.id, usual) - job.first) for job in jobs}
    return {video: settings.views * count for video, count in left.items()}, readable, problem
