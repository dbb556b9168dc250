"""Dividing videos without ever dividing a group."""

from collections.abc import Sequence

import numpy as np

from tssl._core.artefact import fingerprint
from tssl.datasets.table import Row

MAX_HELD_OUT = 500


def group_folds(groups: Sequence[str], count: int, seed: int = 0) -> list[np.ndarray]:
    """Masks of up to `count` folds of about equal size. With that few groups, each is a fold."""
    names, members, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    shuffled = np.argsort([fingerprint([seed, name]) for name in names.tolist()])
    fold_of, filled = np.empty(len(names), int), [0] * min(count, len(names))
    for group in shuffled:
        fold_of[group] = smallest = filled.index(min(filled))
        filled[smallest] += sizes[group]
    return [fold_of[members] == fold for fold in range(len(filled))]


def hold_out(rows: list[Row], share: float) -> dict[str, list[str]]:
    """Ids under "train" and "unseen": whole groups, the same for every seed. Too few groups leave none."""
    ids, groups = np.array([row.video for row in rows]), [row.group for row in rows]
    if not share or len(set(groups)) < 3:
        return {"train": ids.tolist()}
    folds = group_folds(groups, max(2, round(1 / share), len(rows) // MAX_HELD_OUT))
    held = folds[-1] if folds[-1].mean() <= 2 * share else min(folds, key=np.sum)  # groups may be lopsided
    return {"train": ids[~held].tolist(), "unseen": ids[held].tolist()}
