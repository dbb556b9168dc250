"""Each part has a table of records. Together the tables decide which videos the cache holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

INCOMING, SETTINGS = "incoming", "settings"


class Record(NamedTuple):
    """A record describes a run: consecutive frames of one video in one stream, stored in one part."""

    video: str
    revision: int  # a higher one supersedes a lower one, once it is complete
    first: int = 0  # the first frame of the run
    frames: int = 0
    ends: bool = False  # the video ends with this run; a revision that ends with no frames deletes the video
    row: int = 0
    path: str = ""
    stamp: str = ""
    digest: str = ""
    moves: int = 0  # of a revision's records, the one with the most gives its path and stamp
    last: float = 0.0  # the time of the run's last frame
    shortest: float = 0.0  # gap between two of its frames, in seconds
    longest: float = 0.0
    crc32: int = 0  # of the run's rows
    seconds_crc32: int = 0
    loss: str = ""  # to damage in the source, on the run that ends the video
    part: str = ""  # not stored: the part that holds the table


COLUMNS = Record._fields[:-1]


class Revision(NamedTuple):
    """A revision is one version of a video. Its records follow each other without a gap from frame 0."""

    records: list[Record]
    frames: int
    complete: bool
    source: Record  # where the video was last seen


def _chain(records: list[Record]) -> Revision:
    """Join the runs of one revision. They overlap only if two writers did the same work."""
    chain, frames, source = [], 0, max(records, key=attrgetter("moves"))
    for record in sorted(records, key=attrgetter("first")):
        if record.first > frames:
            break
        if record.first + record.frames > frames or record.ends:
            chain.append(record)
            frames = record.first + record.frames
            if record.ends:
                return Revision(chain, frames, True, source)
    return Revision(chain, frames, False, source)


@dataclass(frozen=True)
class Catalogue:
    videos: dict[str, Revision]  # the latest complete revision of each video, by id
    unfinished: dict[str, Revision]  # a later one that an extraction began
    revisions: dict[str, int]  # the highest number in use
    dropped: dict[str, int]  # the revision that deleted a video
    clashes: set[str]  # ids that two writers gave to different files at the same time

    def needs(self, record: Record) -> bool:
        """Return whether a record still counts, which it does until a complete revision supersedes it."""
        stored = self.videos.get(record.video)
        return record.revision >= (stored.source.revision if stored else self.dropped.get(record.video, 0))


def _enter(found: Catalogue, video: str, number: int, revision: Revision) -> None:
    """Add a revision to the catalogue. A video's revisions must be added from the lowest up."""
    found.revisions[video] = number
    found.unfinished.pop(video, None)
    if revision.complete and (before := found.videos.pop(video, None)):
        rivals = before.source.revision == number and before.source.path != revision.source.path
        (found.clashes.add if rivals else found.clashes.discard)(video)
    if revision.complete and revision.frames:
        found.videos[video] = revision
    elif revision.complete:
        found.dropped[video] = number
    elif revision.frames:
        found.unfinished[video] = revision


def catalogue(records: Iterable[Record]) -> Catalogue:
    found, version = Catalogue({}, {}, {}, {}, set()), attrgetter("revision", "digest")
    for video, group in groupby(sorted(records, key=itemgetter(0)), itemgetter(0)):
        own = list(group)
        if len(own) == 1 and (only := own[0]).ends and only.frames and not only.first:  # nearly every video
            found.videos[video] = Revision(own, only.frames, True, only)
            found.revisions[video] = only.revision
        else:
            for (number, _), runs in groupby(sorted(own, key=version), version):
                _enter(found, video, number, _chain(list(runs)))
    return found
