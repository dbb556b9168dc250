"""Marks are edited in an ordinary table, which people and other programs may be editing too.

Each change is applied to the file as it is at that moment, and is on disk before it returns. Rows and columns
that the change does not touch stay as they were typed.
"""

import csv
import io
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tssl._core.artefact import new_file, read_json, write_file
from tssl._core.errors import SettingError, TsslError
from tssl._core.locks import locked
from tssl._core.text import inert
from tssl.datasets.sheet import Sheet, clean_cell, read_sheet_text
from tssl.datasets.table import COLUMNS, Row, checked_rows, match_names, video_name

MAX_LABEL = 100  # characters
_OWN = ("video", "start", "end", "label")
_SHORTEST = 0.002  # seconds; a shorter overlap or remainder is rounding
_SLIVER = 1.0  # seconds


class Conflict(TsslError):
    """A change rests on marks that have since been changed elsewhere."""


@dataclass(frozen=True)
class Mark:
    """A mark gives a label to an interval or, without times, to a whole video."""

    video: str
    label: str
    start: float | None = None
    end: float | None = None
    cells: tuple[str, ...] = field(default=(), compare=False)  # its row as typed, with any other columns

    def clashes(self, other: Mark) -> bool:
        """Return whether both cannot stand in one table. They must be of the same video."""
        if self.end is None or other.end is None:
            return self.end is other.end
        return min(self.end, other.end) - max(self.start or 0, other.start or 0) >= _SHORTEST

    def without(self, other: Mark) -> list[Mark]:
        """Return what is left of this mark where `other` is not."""
        if not self.clashes(other):
            return [self]
        sides = [] if self.end is None else [(self.start, other.start), (other.end, self.end)]
        return [replace(self, start=a, end=b) for a, b in sides if (b or 0) - (a or 0) >= _SHORTEST]


class Change(NamedTuple):
    """Undoing a change is to remove what it added, and to add what it removed."""

    removed: list[Mark]
    added: list[Mark]


@dataclass(frozen=True)
class _State:
    sheet: Sheet
    records: list[tuple[list[str], Mark | None]]  # a record has no mark unless it is of a known video

    @cached_property
    def by_video(self) -> dict[str, list[Mark]]:
        grouped = defaultdict[str, dict[Mark, None]](dict)
        for _, mark in self.records:
            if mark:
                grouped[mark.video][mark] = None
        return {video: list(marks) for video, marks in grouped.items()}

    def text(self) -> str:
        csv.writer(text := io.StringIO(), delimiter=self.sheet.separator, lineterminator="\n").writerows(
            [self.sheet.header, *(cells for cells, _ in self.records)]
        )
        return "".join(self.sheet.title) + text.getvalue()


def _checked(mark: Mark, duration: float | None, spellings: dict[str, str]) -> Mark:
    """Return a mark as a table would give it back. A label takes the letter case that it already has."""
    label = clean_cell(" ".join(mark.label.split()))
    if duration is None:
        raise SettingError(f"there is no video {mark.video!r} to mark")
    # A spreadsheet that takes semicolons for separators would start a cell after one.
    if not (label.isprintable() and 0 < len(label) <= MAX_LABEL) or re.search(r"; *[=+@-]", label):
        raise SettingError(f"a label is 1 to {MAX_LABEL} characters of plain text; got {label[:40]!r}")
    label = spellings.setdefault(label.casefold(), label)
    if (mark.start, mark.end) == (None, None):
        return replace(mark, label=label)
    if "|" in label:
        raise SettingError("an interval has one label; join several by +")
    start, end = (math.nan if time is None else time for time in (mark.start, mark.end))
    if not 0 <= start <= min(end, duration) - _SHORTEST:
        raise SettingError(f"an interval must start before its end, and before {duration:.1f} s")
    return replace(mark, label=label, start=round(start, 3), end=round(min(end, duration), 3))


class MarkTable:
    """Threads and processes may share a table. `durations` has the videos that can be marked."""

    def __init__(self, path: Path, durations: dict[str, float]) -> None:
        self.path, self.durations = path.resolve(), durations
        # A spreadsheet that saves an older copy takes newer marks away, so those made here are listed again.
        self._journal = self.path.with_name(f".{self.path.name}.marked")
        self._latest: tuple[str, _State] | None = None

    def _text(self) -> str:
        text = read_sheet_text(self.path) if self.path.exists() else ""
        return text if text.strip() else ",".join(_OWN) + "\n"

    def _state(self, text: str) -> _State:
        if (latest := self._latest) and latest[0] == text:
            return latest[1]
        sheet = Sheet.of(self.path, text, COLUMNS)
        rows = {row.line: row for row in checked_rows(self.path, sheet.rows(COLUMNS), False)}
        matched = match_names({row.video for row in rows.values()}, self.durations, self.path)
        ids, records = {name: video for video, name in matched.items()}, []
        for line, cells in sheet.records():
            row = rows.get(line)
            known = row and row.label and row.video in ids and (ids[row.video], row.label, row.start, row.end)
            records.append((cells, Mark(*known, tuple(cells)) if known else None))
        self._latest = text, (state := _State(sheet, records))
        return state

    def marks(self) -> dict[str, list[Mark]]:
        """Return the marks of each video that has any, as the file is now."""
        return self._state(self._text()).by_video

    def _made_here(self) -> list[Mark]:
        listed = read_json(self._journal) if self._journal.exists() else []
        return [Mark(*fields) for fields in listed if fields[0] in self.durations]

    def missing(self) -> list[Mark]:
        """Return the marks made here that something else has removed, and has put nothing in place of."""
        if not self._journal.exists():
            return []
        with self._locked():
            marks, made = self.marks(), self._made_here()
        there = {mark for own in marks.values() for mark in own}
        return [m for m in made if m not in there and not any(map(m.clashes, marks.get(m.video, ())))]

    def forget(self, marks: Iterable[Mark]) -> None:
        """Accept that these missing marks were removed on purpose."""
        with self._locked():
            self._note(Change(list(marks), []))

    def _note(self, change: Change) -> None:
        gone, listed = set(change.removed), read_json(self._journal) if self._journal.exists() else []
        kept = [fields for fields in listed if Mark(*fields) not in gone]
        new = ([mark.video, mark.label, mark.start, mark.end] for mark in change.added)
        write_file(self._journal, json.dumps([*kept, *new]).encode())

    def _locked(self) -> AbstractContextManager[bool]:
        return locked(self.path.with_name(f".{self.path.name}.lock"), wait=True)

    def _rewritten(self, state: _State, change: Change) -> str:
        """Return the table's text after a change. A new row has the name, split and group of its video."""
        sheet, gone = state.sheet, set(change.removed)
        needed = _OWN if any(mark.end is not None for mark in change.added) else ("label",)
        sheet = sheet._replace(header=sheet.header + [name for name in needed if name not in sheet.names])
        names, records = sheet.names, [record for record in state.records if record[1] not in gone]
        ids = {mark.video for mark in change.added}
        typed = (dict(zip(names, cells, strict=False)) for cells, _ in state.records)
        siblings = {video_name(clean_cell(row["video"])): row for row in typed if row.get("video")}
        known = match_names(siblings.keys() - {"video"}, self.durations, self.path)
        if unwritable := [v for v in ids if v.encode(errors="replace").decode() != v or v != v.strip()]:
            raise SettingError(f"a table cannot hold the name {unwritable[0]!r}; rename that video")
        point = "." if sheet.separator != ";" else ","
        for mark in change.added:
            sibling = siblings.get(known.get(mark.video, ""), {})
            row = {"video": inert(mark.video), "split": "train"} | dict(zip(names, mark.cells, strict=False))
            row |= {name: sibling[name] for name in ("video", "split", "group", "gait") if name in sibling}
            for name, time in (("start", mark.start), ("end", mark.end)):
                row[name] = "" if time is None else f"{time:.10g}".replace(".", point)
            row["label"] = inert(mark.label)
            records.append(([row.get(name, "") if name else "" for name in names], mark))
        return _State(sheet, records).text()

    def _planned(self, state: _State, remove: Sequence[Mark], add: Sequence[Mark], over: set[Mark]) -> Change:
        marks, before = state.by_video, {mark.video for mark in (*remove, *add)}
        after = {video: list(marks.get(video, ())) for video in before}
        spellings = {mark.label.casefold(): mark.label for own in marks.values() for mark in own}
        for mark in remove:
            if mark in after[mark.video]:
                after[mark.video].remove(mark)
        for mark in (_checked(mark, self.durations.get(mark.video), spellings) for mark in add):
            if mark in (own := after[mark.video]):  # a request may be repeated if its answer was lost
                continue
            for other in filter(mark.clashes, own):
                if other not in over:
                    raise Conflict(
                        f"{mark.video} has meanwhile been marked {other.label!r} there, in another tab or in "
                        "the file; look at that mark, and mark it again to replace it"
                    )
                over.update(other.without(mark))
            after[mark.video] = [*(rest for other in own for rest in other.without(mark)), mark]
        old, new = ([m for video in before for m in side.get(video, ())] for side in (marks, after))
        was, now = set(old), set(new)
        return Change([m for m in old if m not in now], [m for m in new if m not in was])

    def change(
        self, remove: Sequence[Mark] = (), add: Sequence[Mark] = (), over: Iterable[Mark] = ()
    ) -> Change:
        """Remove marks, and add others. A new mark cuts or replaces those in `over`, and never any other."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            change = self._planned(state := self._state(text := self._text()), remove, add, set(over))
            if not any(change):
                return change
            written = self._rewritten(state, change)
            found = self._state(written).by_video
            for mark in (mark for mark in change.added if mark not in found.get(mark.video, ())):
                raise SettingError(f"a table cannot hold the name {mark.video!r}; rename that video")
            marked = self.path.exists() and self.path.read_bytes().startswith(b"\xef\xbb\xbf")
            with new_file(self.path) as file:
                file.write_text(written, "utf-8-sig" if marked else "utf-8")  # Excel goes by that first mark
                if self.path.exists():
                    shutil.copymode(self.path, file)
                if self._text() != text:
                    raise Conflict(f"{self.path} was saved by another program just now; mark that again")
            self._note(change)
        return change


def unreviewed(predicted: Iterable[Row], marks: Mapping[str, list[Mark]]) -> Iterator[Row]:
    """Yield the parts of predictions that no mark covers, in their order.

    A sliver at the border of two classes is always uncertain, and nobody could judge it. So a part must last
    a second, or half as long as the marks of its label usually do.
    """
    lengths = defaultdict[str, list[float]](list)
    for mark in (mark for own in marks.values() for mark in own if mark.end is not None):
        lengths[mark.label].append((mark.end or 0) - (mark.start or 0))
    least = {label: min(_SLIVER, median(own) / 2) for label, own in lengths.items()}
    for row in predicted:
        parts = [Mark(row.video, row.label, row.start, row.end)]
        for mark in marks.get(row.video, ()):
            # A mark without times speaks for all the time that has no other.
            parts = [] if mark.end is None else [rest for part in parts for rest in part.without(mark)]
        for part in parts:
            if part.end is None or part.end - (part.start or 0) >= least.get(row.label, _SLIVER):
                yield replace(row, start=part.start, end=part.end)
