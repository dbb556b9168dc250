"""These functions find the videos that a cache still needs, and estimate how much work they are."""

import math
import os
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tssl._core.artefact import fingerprint
from tssl._core.errors import SettingError, TsslError, VideoError
from tssl._core.launch import under_torchrun
from tssl.cache.reader import FeatureCache
from tssl.cache.records import Catalogue, Record, catalogue
from tssl.cache.spec import ExtractSettings
from tssl.cache.streams import FLOW, TOKENS
from tssl.cache.upkeep import stream_readers
from tssl.video.sources import Source

_HEADERS_READ = 64


class Start(NamedTuple):
    revision: int = 0
    first: int = 0  # the rows before this one are already stored


@dataclass(frozen=True)
class Job:
    source: Source
    starts: Mapping[str, Start] = field(default_factory=dict)  # of each stream that the video lacks
    donor: FeatureCache | None = None  # a cache that already has all of this video but its augmented views
    span: tuple[float, float] = (0.0, math.inf)  # seconds; a query may take less than all

    @property
    def first_frame(self) -> float:
        """Return the first frame that must be embedded, or infinity if only flow is lacking."""
        return min((start.first for name, start in self.starts.items() if name != FLOW), default=math.inf)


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


def _start(source: Source, known: Catalogue, moved: list[Record]) -> Start | None:
    """Return where a video must be taken up in one stream, or None if the stream has all of it."""
    stored, begun = known.videos.get(source.id), known.unfinished.get(source.id)
    if stored and _same_content(source, stored.source, moved):
        return None
    if begun and _same_content(source, begun.source, moved):
        return Start(begun.source.revision, begun.frames)
    return Start(known.revisions.get(source.id, -1) + 1)


def donor_for(like: FeatureCache | None, settings: ExtractSettings) -> FeatureCache | None:
    """Return `like` if its rows of view 0 can be copied into a cache of these settings."""
    return like if like is not None and like.spec.settings.perturbation == settings.perturbation else None


def plan_jobs(
    sources: list[Source], streams: Iterable[str], cache: FeatureCache | None, like: FeatureCache | None
) -> tuple[list[Job], dict[str, list[Record]]]:
    """Return the jobs that are left to do, and each stream's records for the videos that have moved."""

    def with_donor(job: Job) -> Job:
        stored = like.catalogue.videos.get(job.source.id) if like else None
        return replace(job, donor=like) if stored and _same_content(job.source, stored.source, []) else job

    readers = {} if cache is None else stream_readers(cache)
    known = {name: reader.catalogue for name, reader in readers.items()}
    moved: dict[str, list[Record]] = {name: [] for name in streams}
    jobs, nothing = [], catalogue([])
    for source in sources:
        starts = {name: _start(source, known.get(name, nothing), moved[name]) for name in moved}
        if lacking := {name: start for name, start in starts.items() if start is not None}:
            jobs.append(with_donor(Job(source, lacking)))
    if cache is not None:
        _check_ids(sources, [job.source for job in jobs if TOKENS in job.starts], cache)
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


class Estimate(NamedTuple):
    """This is what a sample of headers says about some videos."""

    frames: dict[str, int]  # that are kept, by video id
    seconds: dict[str, float]
    readable: list[Source]  # the sample
    problem: str  # the first error


def estimate(
    sources: list[Source], settings: ExtractSettings, span: tuple[float, float] = Job.span
) -> Estimate:
    from tssl.extraction.frames import kept_count
    from tssl.video.isolation import isolated_call
    from tssl.video.reader import header

    frames: dict[str, int] = {}
    seconds: dict[str, float] = {}
    readable, problem = [], ""
    for source in random.Random(0).sample(sources, len(sources)):
        try:
            count, fps = isolated_call(header, source.path)
            count = max(0, min(count, span[1] * fps) - span[0] * fps)
            frames[source.id], seconds[source.id] = kept_count(settings, count, fps), count / fps
            readable.append(source)
        except VideoError as error:
            frames[source.id], seconds[source.id], problem = 0, 0.0, problem or str(error)
        if len(readable) == _HEADERS_READ:
            break
    ids, read = [source.id for source in sources], max(1, len(frames))
    frames = dict.fromkeys(ids, round(sum(frames.values()) / read)) | frames
    return Estimate(frames, dict.fromkeys(ids, sum(seconds.values()) / read) | seconds, readable, problem)
