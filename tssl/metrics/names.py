"""Scores as people read them."""

from typing import Any

HEADINGS = {"r1": "R@1", "r5": "R@5", "r10": "R@10", "linear_top1": "linear", "linear_top5": "linear top-5"}
HEADINGS |= {"knn_top1": "kNN", "map": "mAP", "ap": "AP", "ofl_ap": "OFL AP", "tsp_top1": "TSP top-1"}


def heading(key: str) -> str:
    return HEADINGS.get(key, key.replace("map_", "mAP ").replace("_", " "))


def pretext_text(scores: dict[str, Any]) -> str:
    return ", ".join(
        f"no {HEADINGS[key]}"
        if scores[key] is None
        else f"{HEADINGS[key]} {scores[key]:.1f} (chance {scores[chance]:.1f})"
        for key, chance in (("ofl_ap", "ofl_chance"), ("tsp_top1", "tsp_chance"))
    )
