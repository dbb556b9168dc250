"""Rank-1 gait recognition, as on CASIA-B (Table 14)."""

from collections.abc import Sequence

import numpy as np

from tssl.datasets.table import Row
from tssl.metrics.classification import mean_of_known


def gait_scores(
    gallery: np.ndarray, gallery_rows: Sequence[Row], probes: np.ndarray, probe_rows: Sequence[Row]
) -> dict[str, dict[str, float]]:
    """For each walking condition and their mean: rank-1, averaged over pairs of a probe and a gallery view.

    "other_views" is the standard score, and "all_views" keeps the pairs of identical views.
    """

    def columns(rows: Sequence[Row]) -> np.ndarray:
        return np.array([(row.label, *row.gait.partition("/")[::2]) for row in rows]).T

    (known, _, known_views), (people, conditions, views) = columns(gallery_rows), columns(probe_rows)
    pairs: dict[str, list[tuple[bool, float]]] = {
        condition: [] for condition in dict.fromkeys(conditions.tolist())
    }
    for known_view in np.unique(known_views):
        shown = known_views == known_view
        right = known[shown][(probes @ gallery[shown].T).argmax(axis=1)] == people
        for condition, view in sorted(set(zip(conditions.tolist(), views.tolist(), strict=True))):
            pairs[condition].append(
                (view == known_view, 100 * right[(conditions == condition) & (views == view)].mean())
            )
    scores = {}
    for name, keeps_same in (("other_views", False), ("all_views", True)):
        each = {
            condition: mean_of_known(np.array([score for same, score in found if keeps_same or not same]))
            for condition, found in pairs.items()
        }
        scores[name] = each | {"mean": float(np.mean(list(each.values())))}
    return scores
