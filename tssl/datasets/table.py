"""Read a dataset table as people save it, and match its rows to a cache's videos."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import normpath, splitext

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl._core.progress import Progress
from tssl._core.text import inert, some
from tssl.datasets.sheet import column_rows
from tssl.metrics.names import leak_sentences
from tssl.video.sources import VIDEO_SUFFIXES

COLUMNS = ("video", "label", "split", "group", "gait", "start", "end")
_WRITTEN = ("video", "start", "end", "label", "score", "split", "group", "gait")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):(?=[0-5]?\d(?!\d)))?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)")
_CLIP_TIMES = re.compile(r"(?<=^[\w-]{11})_\d{6}_\d{6}$")


@dataclass(frozen=True)
class Row:
    video: str
    label: str = ""
    split: str = ""  # empty in a table that has only groups
    group: str = ""  # the video itself in a table that has only splits
    gait: str = ""  # the walking condition and the camera's angle, as in nm/090
    start: float | None = None  # seconds; None if the row is about the whole video
    end: float | None = None
    score: float | None = None  # of a prediction or a hit; it is written, and never read
    line: int = field(default=0, compare=False, repr=False)  # in the file, for messages

    @property
    def span(self) -> tuple[float, float]:
        return self.start or 0.0, math.inf if self.end is None else self.end


def has_intervals(rows: Iterable[Row]) -> bool:
    return any(row.end is not None for row in rows)


def by_video(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.video].append(row)
    return dict(grouped)


def per_video(rows: Iterable[Row]) -> list[Row]:
    """Return one row for each video. A video's intervals all have the same split and group."""
    return [replace(own[0], start=None, end=None) for own in by_video(rows).values()]


def split_clash(first: Row, second: Row) -> str:
    """Say for a message that two rows of one video differ in their split, or return "" if they do not."""
    return f"in both {first.split} and {second.split}" if first.split != second.split else ""


def seconds_of(text: str, where: str) -> float:
    """Read a time in seconds, or as m:ss.s or h:mm:ss.s."""
    if not (found := _TIME.fullmatch(text)):
        raise TsslError(f"{where}: {text!r} is no time; write seconds, such as 83.5, or 0:01:23.5")
    hours, minutes, seconds = map(float, found.groups("0"))
    return round(3600 * hours + 60 * minutes + seconds, 6)


def _times(cells: dict[str, str], where: str) -> tuple[float | None, float | None]:
    if not (given := [name for name in ("start", "end") if cells.get(name)]):
        return None, None
    if len(given) == 1:
        raise TsslError(f"{where}: an interval needs both `start` and `end`, and this has only `{given[0]}`")
    start, end = (seconds_of(cells[name], where) for name in given)
    if end <= start:
        raise TsslError(f"{where}: the end, {end:g} s, is not after the start, {start:g} s; correct them")
    return start, end


def video_name(cell: str) -> str:
    return normpath(cell.replace("\\", "/"))


def checked_rows(path: Path, read: Iterable[tuple[int, dict[str, str]]], needs_splits: bool) -> Iterator[Row]:
    """Turn the numbered lines of a table into rows, repeated ones too."""
    firsts, wholes = dict[str, Row](), dict[str, Row]()
    for line, cells in read:
        where, split = f"{path}, line {line}", cells.get("split")
        if needs_splits and not cells.keys() & {"split", "group", "start", "end"}:
            raise TsslError(f"{path} has neither a `split` nor a `group` column; add one")
        if not cells["video"]:
            raise TsslError(f"{where}: the video is empty; fill it in or delete the row")
        if split is not None and split.lower() not in _SPLITS:
            raise TsslError(f"{where}: the split is {split!r}; write train, val or test")
        video, label = video_name(cells["video"]), cells.get("label", "")
        about = _SPLITS[split.lower()] if split else "", cells.get("group") or video, cells.get("gait", "")
        row = Row(video, label, *about, *_times(cells, where), line=line)
        other = firsts.setdefault(video, row)
        if (row.end is None and wholes.setdefault(video, row) != row) or (other.split, other.group) != (
            row.split,
            row.group,
        ):
            clash = split_clash(other, row) or "listed with another label or group"
            raise TsslError(f"{where}: {video} is {clash}; keep one")
        yield row


def read_table(path: PathLike, needs_splits: bool = True) -> list[Row]:
    """Read a CSV with `video`, `label`, and `split`, `group` or both. A table of intervals needs neither."""
    path = Path(path)
    if not (rows := dict.fromkeys(checked_rows(path, column_rows(path, COLUMNS), needs_splits))):
        raise TsslError(f"{path} has a header and no rows; add a row for each video")
    return list(rows)


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[str | float | None]]) -> bytes:
    """Return a CSV in which numbers have three decimals at most, and text cannot become a formula."""

    def cell(value: str | float | None) -> object:
        return inert(value) if isinstance(value, str) else value if value is None else round(value, 3)

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(cell, r) for r in (header, *rows))
    return text.getvalue().encode(errors="surrogateescape")


def table_bytes(rows: Sequence[Row], *always: str) -> bytes:
    """Return the CSV that `read_table` reads back. Empty columns are left out, apart from those named."""
    used = {name for row in rows for name, value in vars(row).items() if value not in ("", None)}
    columns = [name for name in _WRITTEN if name in used or name in always]
    return csv_bytes(columns, ([getattr(row, name) for name in columns] for row in rows))


def _key(video: str) -> str:
    """Remove what differs between copies of a data set from an id: the extension and the Unicode form."""
    stem, suffix = splitext(unicodedata.normalize("NFC", video))
    return stem if suffix.lower() in VIDEO_SUFFIXES else stem + suffix


def _tails(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def match_names(names: Collection[str], video_ids: Iterable[str], table: PathLike) -> dict[str, str]:
    """Map video ids to their names in a table.

    A name matches its exact id or, failing that, the one video that differs only in its extension or in
    leading folders.
    """
    exact = set(video_ids)
    matched = {name: name for name in names if name in exact}
    loose = [name for name in names if name not in exact]
    by_key, by_tail = defaultdict(list), defaultdict(list)
    for video in exact - matched.keys() if loose else ():
        by_key[_key(video)].append(video)
        for tail in _tails(_key(video)):
            by_tail[tail].append(video)
    for name in loose:
        key = _key(name)
        key = key if key in by_tail else _CLIP_TIMES.sub("", key)  # some copies of Kinetics leave them out
        found = by_key.get(key) or by_tail.get(key) or next(filter(None, map(by_key.get, _tails(key))), [])
        if len(found) > 1:
            candidates = " or ".join(sorted(found)[:2])
            raise TsslError(f"{table}: {name} could be {candidates}; write the whole id")
        if found and found[0] in matched:
            raise TsslError(f"{table}: two rows mean the video {found[0]}; keep one, or write whole ids")
        if found:
            matched[found[0]] = name
    return matched


def match_rows(
    table: PathLike, video_ids: Sequence[str], progress: Progress, needs_splits: bool = True
) -> list[Row]:
    """Return the table's rows that have a video, renamed to its id and sorted by it. Others are reported."""
    rows = by_video(read_table(table, needs_splits))
    named = set((matched := match_names(rows, video_ids, table)).values())
    missing = [name for name in rows if name not in named]
    if not matched:
        have = f"ids look like {video_ids[0]!r}" if video_ids else "there are none"
        raise TsslError(f"no row of {table} names one of the videos: it has {missing[0]!r}, and {have}")
    if missing:
        progress.note(
            f"{sum(len(rows[name]) for name in missing):,} of {sum(map(len, rows.values())):,} rows "
            f"of {table} have no video and are left out: {some(missing)}"
        )
    return [replace(row, video=video) for video in sorted(matched) for row in rows[matched[video]]]


def shared_groups(rows: Sequence[Row], progress: Progress) -> list[str]:
    """Return the groups that have both train rows and other rows, and name them in a note."""
    train = {row.group for row in rows if row.split == "train"}
    if shared := sorted(train.intersection(row.group for row in rows if row.split != "train")):
        (sentence,) = leak_sentences({"groups_in_train_and_test": len(shared)})
        progress.note(f"{sentence} They are: {some(shared, 50)}")
    return shared


def train_rows(table: PathLike | list[Row] | None, video_ids: Sequence[str], progress: Progress) -> list[Row]:
    """Return what pretraining may read: a table's train rows, or every video if there are no splits."""
    if table is None or isinstance(table, list):
        return per_video(table or map(Row, video_ids))
    rows = [row for row in match_rows(table, video_ids, progress) if row.split in ("train", "")]
    if not rows:
        raise TsslError(f"{table} has no train row that names one of the videos; check its split column")
    if has_intervals(rows):
        progress.note(f"Pretraining reads the whole of each train video of {table}, not only its intervals.")
    return per_video(rows)
