"""A protocol says which rows of a table are queries, and which are the gallery that they search."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl.datasets.folds import group_folds
from tssl.datasets.intervals import checked_intervals
from tssl.datasets.labels import label_matrix
from tssl.datasets.table import Row, has_intervals

MAX_FOLDS = 10


@dataclass(frozen=True)
class Protocol:
    """Each fold is a pair of masks over the labelled `rows`: its gallery and its queries."""

    rows: list[Row]
    folds: list[tuple[np.ndarray, np.ndarray]]
    description: str
    withheld: frozenset[str] = frozenset()  # other videos of the table, which nothing may learn from

    @property
    def video_ids(self) -> list[str]:
        return list(dict.fromkeys(row.video for row in self.rows))

    @cached_property
    def query_indices(self) -> np.ndarray:
        """Return the indices of the rows that are queries, fold by fold."""
        return np.concatenate([np.flatnonzero(queries) for _, queries in self.folds])

    @property
    def queries(self) -> list[str]:
        return list(dict.fromkeys(self.rows[row].video for row in self.query_indices))

    @cached_property
    def labels(self) -> tuple[list[str], np.ndarray, bool]:
        """Return the sorted labels, the [row, label] truth, and whether any row has several labels."""
        return label_matrix(self.rows, "the table")


def _counted(rows: Iterable[Row]) -> str:
    return f"{len({row.video for row in rows}):,}"


def cross_validation(rows: list[Row], folds: int, table: PathLike) -> Protocol:
    held = group_folds([row.group for row in rows], folds)
    if len(held) < 2:
        raise TsslError(f"{table} has one group, and cross-validation needs two; add a split column")
    kind = "leaving one group out" if len(held) == len({row.group for row in rows}) else "by group"
    return Protocol(rows, [(~h, h) for h in held], f"{_counted(rows)} videos in {len(held)} folds, {kind}")


def make_protocol(rows: list[Row], table: PathLike) -> Protocol:
    """Test rows query train rows (val rows, if there are no test rows); groups alone are cross-validated."""
    splits = {row.split for row in rows}
    query_split = "test" if "test" in splits else "val"
    withheld = frozenset(row.video for row in rows if row.split not in ("", "train", query_split))
    rows = [row for row in rows if row.video not in withheld]
    (checked_intervals if has_intervals(rows) else label_matrix)(rows, table)  # refuses what cannot be scored
    if splits == {""}:
        return cross_validation(rows, MAX_FOLDS, table)
    train = np.array([row.split == "train" for row in rows])
    if train.all() or not train.any():
        raise TsslError(f"{table} has no {'test' if train.all() else 'train'} row with a video; add some")
    if not any(row.label for row in rows if row.split == "train"):
        raise TsslError(f"{table} has no train row with a label; fill them in")
    queries, gallery = (_counted(compress(rows, mask)) for mask in (~train, train))
    return Protocol(
        rows, [(train, ~train)], f"{queries} {query_split} against {gallery} train videos", withheld
    )
