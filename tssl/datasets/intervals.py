"""These functions check the intervals of a table, and turn them into a label for each moment and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl.datasets.labels import sorted_labels
from tssl.datasets.table import Row, by_video

UNLABELLED = -1
BACKGROUND = "background"
_ROUNDING = 0.0015  # seconds by which neighbours may overlap, as times with three decimals can
_OVERHANG = 1.0  # seconds by which an interval may pass the video's end, as players round its length


def checked_intervals(rows: Sequence[Row], table: PathLike) -> list[Row]:
    """Return the labelled rows in order of time. Refuse overlaps, and a moment with several labels."""
    rows = [replace(row, label=" ".join(row.label.split())) for row in rows if row.label]
    rows.sort(key=lambda row: (row.video, row.end is None, row.span))
    for row in rows:
        if "|" in row.label:
            raise TsslError(f"{table}, line {row.line}: an interval has one label; join several by +")
    for before, row in pairwise(rows):
        if before.video == row.video and row.end is not None and before.span[1] > row.span[0] + _ROUNDING:
            raise TsslError(
                f"{table}, line {row.line}: {row.label} overlaps {before.label} of line {before.line}, at "
                f"{row.span[0]:g} s of {row.video}; a moment has one label, so shorten or delete one"
            )
    if not sorted_labels({row.label for row in rows}, table):
        raise TsslError(f"{table} has no interval with a label; fill in its `label` column")
    return rows


def filled_intervals(
    rows: Sequence[Row], table: PathLike, durations: Mapping[str, float], background: bool = False
) -> list[Row]:
    """Return checked intervals, and new ones for the unmarked time that has a label.

    A row without times gives its label to its video's unmarked time. `background` does so for every video.
    """
    filled, labelled = [], by_video(checked_intervals(rows, table))
    for video, (first, *_) in by_video(rows).items():
        own, duration = labelled.get(video, []), durations[video]
        filler = replace(first, label=BACKGROUND) if background else None
        filler = own.pop() if own and own[-1].end is None else filler
        for row in own:
            if row.span[0] >= duration or row.span[1] > duration + _OVERHANG:
                raise TsslError(
                    f"{table}, line {row.line}: the interval ends at {row.end:g} s, but {video} at "
                    f"{duration:.1f} s; correct it, and give times in seconds, not in frames"
                )
        edges = np.reshape([0.0, *(time for row in own for time in row.span), duration], (-1, 2)).tolist()
        gaps = [replace(filler, start=a, end=b) for a, b in edges if b - a > _ROUNDING] if filler else []
        filled += sorted(own + gaps, key=lambda row: row.span)
    if len(labels := sorted_labels({row.label for row in filled}, table)) < 2:
        raise TsslError(
            f"{table} has only the label {labels[0]!r}; mark another, or add --background if all unmarked "
            "time is without it"
        )
    return filled


def labels_at(rows: Sequence[Row], classes: Sequence[str], times: np.ndarray) -> np.ndarray:
    """Return the index of the class at each of these rising times of one video, or `UNLABELLED`.

    An interval that falls between two times takes the nearest, so that no short one is lost.
    """
    found, indices = np.full(len(times), UNLABELLED), {label: index for index, label in enumerate(classes)}
    for row in sorted(rows, key=lambda row: row.span[0] - row.span[1]):  # the shortest are written last
        first, stop = np.searchsorted(times, row.span)
        if first == stop:
            around = times[max(0, first - 1) : first + 1]
            stop = (first := max(0, first - 1) + np.abs(around - sum(row.span) / 2).argmin()) + 1
        found[first:stop] = indices[row.label]
    return found
