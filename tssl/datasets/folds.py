"""Divide videos into folds and splits without ever dividing a group."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tssl._core.artefact import fingerprint
from tssl.datasets.table import Row

VALIDATION = "unseen"  # what manifests and metrics files call the validation split
MAX_HELD_OUT = 500  # videos, unless more than a tenth is asked for


def group_folds(groups: Sequence[str], count: int, seed: int = 0) -> list[np.ndarray]:
    """Return masks of `count` folds of about equal size, or one for each group if there are fewer groups."""
    names, members, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    shuffled = np.argsort([fingerprint([seed, name]) for name in names.tolist()])
    fold_of, filled = np.empty(len(names), int), [0] * min(count, len(names))
    for group in shuffled:
        fold_of[group] = smallest = filled.index(min(filled))
        filled[smallest] += sizes[group]
    return [fold_of[members] == fold for fold in range(len(filled))]


def hold_out(rows: list[Row], share: float) -> dict[str, list[str]]:
    """Split the ids into train and validation by whole groups, the same way for every seed."""
    ids, groups = np.array([row.video for row in rows]), [row.group for row in rows]
    if not share or len(set(groups)) < 3:
        return {"train": ids.tolist()}
    count = Fraction(share).limit_denominator(20).denominator  # 0.4 is two folds of five
    folds = group_folds(groups, count if share > 0.1 else max(round(1 / share), len(rows) // MAX_HELD_OUT))
    taken = min(max(1, round(share * len(folds))), len(folds) - 1)
    held = np.any(folds[-taken:], axis=0)
    if held.mean() > 2 * share:  # one group is much larger than the others
        held = np.any(sorted(folds, key=np.sum)[:taken], axis=0)
    return {"train": ids[~held].tolist(), VALIDATION: ids[held].tolist()}
