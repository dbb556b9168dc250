"""Dividing videos without ever dividing a group."""

from collections.abc import Sequence

import numpy as np

from tssl.artefact import fingerprint


def group_folds(groups: Sequence[str], count: int, seed: int = 0) -> list[np.ndarray]:
    """Masks of up to `count` folds of about equal size. With that few groups, each is a fold."""
    names, members, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    shuffled = np.argsort([fingerprint([seed, name]) for name in names.tolist()])
    fold_of, filled = np.empty(len(names), int), [0] * min(count, len(names))
    for group in shuffled:
        fold_of[group] = smallest = filled.index(min(filled))
        filled[smallest] += sizes[group]
    return [fold_of[members] == fold for fold in range(len(filled))]
