"""Turn a table's labels into a matrix."""

from collections.abc import Sequence

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl.datasets.table import Row, has_intervals


def sorted_labels(labels: set[str], table: PathLike) -> list[str]:
    """Sort the labels, and refuse two that differ only in letter case."""
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise TsslError(
                f"{table} has the labels {other!r} and {label!r}; spell them alike, or rename one"
            )
    return list(spellings.values())


def label_matrix(rows: Sequence[Row], table: PathLike) -> tuple[list[str], np.ndarray, bool]:
    """Return the sorted labels, a boolean [row, label] matrix, and whether any row has several labels.

    A row may have no label only in such a multi-label table.
    """
    if has_intervals(rows):
        raise TsslError(
            f"{table} has intervals, and this needs labels of whole videos; use `tssl fit`, "
            "or make clips of them with `tssl cut`"
        )
    listed = [{" ".join(label.split()) for label in row.label.split("|")} - {""} for row in rows]
    multi_label = any(len(labels) > 1 for labels in listed)
    for row, own in zip(rows, listed, strict=True):
        if not own and not multi_label:
            raise TsslError(f"{table}: {row.video} has no label; fill it in or delete the row")
    labels = sorted_labels(set().union(*listed), table)
    columns = {label: column for column, label in enumerate(labels)}
    matrix = np.zeros((len(rows), len(labels)), bool)
    for index, own in enumerate(listed):
        matrix[index, [columns[label] for label in own]] = True
    return labels, matrix, multi_label
