"""These functions find the videos that a cache still needs, and estimate how much work they are."""

import os
import random
import re
from dataclasses import dataclass, replace
from statistics import mean

from tssl._core.artefact import fingerprint
from tssl._core.errors import SettingError, TsslError, VideoError
from tssl._core.launch import under_torchrun
from tssl.cache.reader import FeatureCache
from tssl.cache.records import Record
from tssl.cache.spec import ExtractSettings
from tssl.video.sources import Source

_HEADERS_READ = 64


@dataclass(frozen=True)
class Job:
    source: Source
    first: int = 0  # frames before this one are already stored
    revision: int = 0
    donor: FeatureCache | None = None  # a cache that already has this video's view 0
    span: tuple[float, float] = (0.0, float("inf"))  # seconds; a query may take less than all


def _same_content(source: Source, record: Record, moved: list[Record]) -> bool:
    """Return whether a video's content is unchanged.

    A video that was moved or touched is added to `moved`, so that it is read in full only once.
    """
    try:
        path, stamp = str(source.path), source.stamp()
        if (record.path, record.stamp) == (path, stamp):
            return True
        if same := source.digest() == record.digest:
            moved.append(record._replace(ends=False, moves=record.moves + 1, path=path, stamp=stamp))
        return same
    except OSError:
        return False  # decoding will say what is wrong


def _check_ids(sources: list[Source], changed: list[Source], cache: FeatureCache) -> None:
    """Refuse a changed video that is really another one with the same id, unless its folder has moved."""

    def elsewhere(source: Source) -> bool:
        stored = source.id in cache.catalogue.videos
        return stored and os.path.realpath(source.path) != os.path.realpath(cache.source(source.id))

    clashes = list(filter(elsewhere, changed))
    if clashes and sum(map(elsewhere, set(sources) - set(changed))) >= len(clashes):
        clashes = [source for source in clashes if cache.source(source.id).exists()]
    for source in clashes:
        raise TsslError(
            f"{cache.path} has the id {source.id} from {cache.source(source.id)}, and {source.path} is "
            "another video; extract a folder above both, "
            "use a new cache with --like, or `tssl drop` the id"
        )


def _job(source: Source, cache: FeatureCache | None, moved: list[Record]) -> Job | None:
    if cache is None:
        return Job(source)
    known = cache.catalogue
    stored, begun = known.videos.get(source.id), known.unfinished.get(source.id)
    if stored and _same_content(source, stored.source, moved):
        return None
    if begun and _same_content(source, begun.source, moved):
        return Job(source, begun.frames, begun.source.revision)
    return Job(source, 0, known.revisions.get(source.id, -1) + 1)


def plan_jobs(
    sources: list[Source], cache: FeatureCache | None, like: FeatureCache | None
) -> tuple[list[Job], list[Record]]:
    """Return the jobs that are left to do, and records for the stored videos that have moved."""

    def with_donor(job: Job) -> Job:
        stored = like.catalogue.videos.get(job.source.id) if like else None
        return replace(job, donor=like) if stored and _same_content(job.source, stored.source, []) else job

    moved: list[Record] = []
    jobs = [with_donor(job) for source in sources if (job := _job(source, cache, moved))]
    if cache is not None:
        _check_ids(sources, [job.source for job in jobs], cache)
    return jobs, moved


@dataclass(frozen=True)
class Shard:
    """A shard is one of `count` shares of the videos. A hash of the id decides, so every listing agrees."""

    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, text: str | None) -> Shard:
        """Parse "I/N". Under torchrun, each rank takes a share of that shard."""
        found = re.fullmatch(r"(\d+)/(\d+)", text or "0/1")
        if not found or int(found[1]) >= int(found[2]):
            raise SettingError(f"a shard is I/N, with I from 0 to N - 1; got {text!r}")
        rank, ranks = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if under_torchrun() else (0, 1)
        return cls(int(found[1]) + rank * int(found[2]), int(found[2]) * ranks)

    def holds(self, source: Source) -> bool:
        return self.count == 1 or int(fingerprint(source.id), 16) % self.count == self.index


def estimate_crops(jobs: list[Job], settings: ExtractSettings) -> tuple[dict[str, int], list[Source], str]:
    """Estimate each video's crops from a sample of headers. Also return that sample and the first error."""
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
