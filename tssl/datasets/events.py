"""Read annotations that say what happens when, as rows of an interval table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from tssl._core.errors import TsslError
from tssl._core.text import read_text
from tssl.datasets.official import Annotations, matching_lines
from tssl.datasets.sheet import column_rows
from tssl.datasets.table import Row, seconds_of

_JIGSAWS_FPS = 30
_POINT_SECONDS = 0.5  # the length that an event without one is given
_MEDIA = ("media file name", "media file path", "media file")  # as BORIS's versions call it
_BORIS = (
    "behavior",
    "start (s)",
    "stop (s)",
    "time",
    "status",
    "behavior type",
    "subject",
    "source",
    *_MEDIA,
)

type Event = tuple[float, float, str, str]  # start, end, subject and behaviour


def jigsaws(source: Annotations) -> Iterator[Row]:
    """Read transcriptions, which count frames from 1. A row names the left camera's video."""
    for path in source.files(r".+_[A-Z]\d{3}\.txt", "Knot_Tying_B001.txt"):
        if path.parent.name.lower() not in (
            "master",
            "slave",
            "allgestures",
        ):  # kinematics have these names too
            for found in matching_lines(path, r"(\d+)\s+(\d+)\s+(\S+)", "45 85 G12"):
                start, end = (int(found[1]) - 1) / _JIGSAWS_FPS, int(found[2]) / _JIGSAWS_FPS
                yield Row(f"{path.stem}_capture1.avi", found[3], "", path.stem[-4], start=start, end=end)


def _boris_events(path: Path) -> Iterator[tuple[str, Event]]:
    """Yield each video and event of an export of aggregated or of tabular events."""
    above = re.search(r"(?im)^time offset \(s\)[,;\t]\"?(-?\d[\d.]*)", read_text(path))  # before version 8
    started: dict[tuple[str, ...], tuple[float, str]] = {}
    for line, cells in column_rows(path, (*_BORIS, "time offset (s)")):
        where, video = f"{path}, line {line}", next(filter(None, map(cells.get, _MEDIA)), "NA")
        if video in ("NA", "Not found") or not cells.keys() & {"start (s)", "time"}:
            raise TsslError(f"{where}: the event has no media file or no time; export coded videos alone")
        if ";" in cells.get("source", "") + video:
            raise TsslError(f"{where}: its times run through several videos; use an observation for each")

        def seconds(text: str, where: str = where) -> float:
            return seconds_of(text.removeprefix("-").replace(",", "."), where) * (
                -1 if text[:1] == "-" else 1
            )

        offset = seconds(cells.get("time offset (s)") or (above[1] if above else "0"))
        time, key = (
            seconds(cells.get("start (s)") or cells.get("time", "")) - offset,
            (video, cells.get("subject", ""), cells["behavior"]),
        )
        kind = (cells.get("status") or cells.get("behavior type", "")).upper()
        if kind == "POINT":
            yield video, (max(0, time - _POINT_SECONDS / 2), time + _POINT_SECONDS / 2, *key[1:])
        elif "stop (s)" in cells:
            yield video, (time, seconds(cells["stop (s)"]) - offset, *key[1:])
        elif key in started:
            yield video, (started.pop(key)[0], time, *key[1:])
        else:
            started[key] = time, where
    for (*_, behaviour), (_, where) in started.items():
        raise TsslError(f"{where}: {behaviour} starts and never stops; end it in BORIS, and export again")


def boris(source: Annotations) -> Iterator[Row]:
    """Read BORIS's exports. What happens at once becomes one label, such as `chew+walk`."""
    videos: dict[str, list[Event]] = defaultdict(list)
    for path in source.files(r".+\.[ct]sv", "events.tsv"):
        for video, event in _boris_events(path):
            videos[video.replace("\\", "/")].append(event)
    for video, events in videos.items():
        subjects = {subject for _, _, subject, _ in events}
        group = min(subjects) if len(subjects) == 1 and min(subjects) != "No focal subject" else ""
        changes, going_on = defaultdict[float, Counter[str]](Counter), Counter[str]()
        for start, end, _, behaviour in events:
            changes[round(start, 3)][behaviour] += 1
            changes[round(end, 3)][behaviour] -= 1
        for start, end in pairwise(sorted(changes)):
            going_on += changes[start]
            if going_on:
                yield Row(video, "+".join(sorted(going_on)), "", group, start=start, end=end)
