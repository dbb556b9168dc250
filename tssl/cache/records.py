"""The table in each part, and the rule that turns all the tables into the cache's videos."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

PARTS = "parts"
INCOMING = "incoming"


class Record(NamedTuple):
    """A run of consecutive frames of one video, stored in consecutive rows of one part."""

    video: str
    revision: int  # a higher one supersedes a lower one, once it is complete
    first: int  # the first frame of the run
    frames: int
    ends: bool  # the video ends with this run; a revision that ends with no frames deletes the video
    row: int
    crc32: int  # of the run's tokens
    path: str
    stamp: str
    digest: str
    part: str = ""  # not stored: the part that holds the table


COLUMNS = Record._fields[:-1]


@dataclass(frozen=True, slots=True)
class Revision:
    """One version of a video: records that follow on from each other from frame 0."""

    records: list[Record]
    frames: int
    complete: bool


def _chain(records: list[Record]) -> Revision:
    """Join the runs of one revision. They overlap only if two writers did the same work."""
    chain, frames = [], 0
    for record in sorted(records, key=lambda r: r.first):
        if record.first > frames:
            break
        overlap = frames - record.first
        if record.frames > overlap or record.ends:
            if overlap:
                record = record._replace(
                    first=frames, frames=record.frames - overlap, row=record.row + overlap
                )
            chain.append(record)
            frames += record.frames
            if record.ends:
                return Revision(chain, frames, complete=True)
    return Revision(chain, frames, complete=False)


@dataclass(frozen=True)
class Catalogue:
    videos: dict[str, Revision]  # the latest complete revision of each video, by id
    unfinished: dict[str, Revision]  # a later one that an extraction began
    revisions: dict[str, int]  # the highest number in use


def catalogue(records: Iterable[Record]) -> Catalogue:
    versions: dict[tuple[str, int, str], list[Record]] = defaultdict(list)
    for record in records:
        versions[record.video, record.revision, record.digest].append(record)
    found = Catalogue({}, {}, {})
    for key in sorted(versions):
        video, revision = key[0], _chain(versions[key])
        found.revisions[video] = key[1]
        found.unfinished.pop(video, None)
        if revision.complete and revision.frames:
            found.videos[video] = revision
        elif revision.complete:
            found.videos.pop(video, None)
        elif revision.frames:
            found.unfinished[video] = revision
    return found
