"""Gait recognition is scored by rank-1 accuracy, as on CASIA-B (Table 14)."""

from collections.abc import Sequence

import numpy as np

from tssl.datasets.table import Row
from tssl.metrics.classification import mean_of_known


def gait_scores(
    gallery: np.ndarray, gallery_rows: Sequence[Row], queries: np.ndarray, query_rows: Sequence[Row]
) -> dict[str, dict[str, float]]:
    """Return the rank-1 accuracy of each walking condition, and their mean.

    Each is an average over the pairs of a query view and a gallery view. "other_views" is the standard score,
    and "all_views" also counts the pairs of identical views.
    """

    def columns(rows: Sequence[Row]) -> np.ndarray:
        return np.array([(row.label, *row.gait.partition("/")[::2]) for row in rows]).T

    (known, _, known_views), (people, conditions, views) = columns(gallery_rows), columns(query_rows)
    pairs: dict[str, list[tuple[bool, float]]] = {condition: [] for condition in conditions.tolist()}
    for known_view in np.unique(known_views):
        shown = known_views == known_view
        right = known[shown][(queries @ gallery[shown].T).argmax(axis=1)] == people
        for condition, view in sorted(set(zip(conditions.tolist(), views.tolist(), strict=True))):
            accuracy = 100 * right[(conditions == condition) & (views == view)].mean()
            pairs[condition].append((view == known_view, accuracy))
    scores = {}
    for name, keeps_same in (("other_views", False), ("all_views", True)):
        each = {
            condition: mean_of_known(np.array([score for same, score in found if keeps_same or not same]))
            for condition, found in pairs.items()
        }
        scores[name] = each | {"mean": float(np.mean(list(each.values())))}
    return scores
