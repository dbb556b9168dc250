"""Put scores into the headings and sentences that people read."""

from collections.abc import Mapping
from typing import Any

HEADINGS = {"r1": "R@1", "r5": "R@5", "r10": "R@10", "linear_top1": "linear", "linear_top5": "linear top-5"}
HEADINGS |= {"knn_top1": "kNN", "map": "mAP", "ap": "AP", "ofl_ap": "OFL AP", "tsp_top1": "TSP top-1"}
HEADINGS |= {"accuracy": "accuracy", "edit": "edit", "f1_10": "F1@10", "f1_25": "F1@25", "f1_50": "F1@50"}
HEADINGS |= {"top1": "top-1", "top5": "top-5", "p10": "P@10"}
_LEAKS = {
    "groups_in_train_and_test": "{:,} groups have both train and query videos, which flatters the scores.",
    "queries_seen_by_encoder": "The encoder trained on {:,} query videos, which may flatter the scores.",
    "queries_seen_by_head": "The head trained on {:,} query videos, unlabelled; pretext scores omit them.",
}


def heading(key: str) -> str:
    return HEADINGS.get(key, key.replace("map_", "mAP ").replace("_", " "))


def score_keys(pretext: Mapping[str, Any]) -> list[str]:
    """Return the keys of the pretext tasks' own scores, without their chance levels."""
    return [key for key in pretext if key != "videos" and not key.endswith("_chance")]


def pretext_text(pretext: Mapping[str, Any]) -> str:
    def text(key: str) -> str:
        if pretext[key] is None:
            return f"no {heading(key)}"
        chance = pretext.get(f"{key.rpartition('_')[0]}_chance")
        return f"{heading(key)} {pretext[key]:.1f}" + ("" if chance is None else f" (chance {chance:.1f})")

    return ", ".join(map(text, score_keys(pretext)))


def names_sentence(scores: Mapping[str, float]) -> str:
    figures = ", ".join(f"{heading(key)} {score:.1f}" for key, score in scores.items())
    return f"From the names of the classes alone, with no example: {figures}."


def leak_sentences(scores: Mapping[str, Any]) -> list[str]:
    return [sentence.format(scores[key]) for key, sentence in _LEAKS.items() if scores.get(key)]
