"""The report opens with what its scores come to, and explains each term where it uses it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tssl.evaluation.scores import Evaluation, gain
from tssl.metrics.names import heading
from tssl.temporal.head import Head

FEATURES = {
    "static": "the encoder's mean token, which says how a video looks and needs no training",
    "drift": "static, with how the tokens of the second half differ from those of the first",
    "temporal": "what the head makes of the motion",
    "fused": "looks and motion together, which is what a search uses",
}
_MEANINGS = {
    "r1": "how often the nearest labelled video has the right class",
    "r5": "how often one of the 5 nearest has it",
    "r10": "how often one of the 10 nearest has it",
    "linear_top1": "how often a linear classifier, fitted to the labelled videos, is right",
    "linear_top5": "how often one of its 5 best guesses is right",
    "knn_top1": "how often a vote of the 20 nearest is right",
    "map": "mean average precision: how well the videos of each class are ranked before the others",
    "accuracy": "the share of the marked time that gets the right label",
    "edit": "how nearly the segments come in the right order, whatever their lengths",
    "f1": "how well segments are found, if one must overlap a true one by this percentage",
    "gait": "R@1 for this walking condition, from other camera angles unless it says all views",
}
PRETEXT = (
    "The head learns from puzzles that need no label. In OFL (out-of-order frame localisation) it finds the "
    "frames that were swapped into a clip, scored by average precision (AP). In TSP (time-varying skiprate "
    "prediction) it tells how many frames were skipped at each step. Chance is what guessing would score."
)
_CONFUSIONS = 3


def meaning(metric: str) -> str:
    return _MEANINGS.get(metric) or _MEANINGS.get(metric.partition("_")[0], "")


def _change(metric: str, points: float, low: float, high: float) -> str:
    return f"{heading(metric)} by {points:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"


def _training(scored: Evaluation, metrics: list[str]) -> str:
    fused, plain = scored.outcomes["fused"], scored.without_head()
    gains = {metric: gain(fused, plain, metric) for metric in metrics}
    helped, harmed = (any(sign * g[1] > 0 and sign * g[2] > 0 for g in gains.values()) for sign in (1, -1))
    verdict = {
        (True, False): "Training helped.",
        (False, True): "Training did harm here.",
        (True, True): "Training helped in one way and did harm in another.",
        (False, False): "These videos cannot show whether training helped.",
    }[helped, harmed]
    if helped != harmed and any(low <= 0 <= high for _, low, high in gains.values()):
        verdict = f"{verdict[:-1]}, by one score of two."
    changes = ", and ".join(_change(metric, *found) for metric, found in gains.items())
    rule = "A change counts only if its interval, the range that other such videos might give, leaves out 0."
    parts = "The head's weights and its fitted read-out count together here; `tssl ablate` tells them apart."
    return f"{verdict} Against the same cache without a head, the head changes {changes}. {rule} {parts}"


def _confusions(scores: dict[str, Any]) -> str:
    counts, classes = np.array(scores["confusion"]["fused"]), scores["classes"]
    totals, unit = counts.sum(1), "seconds" if "accuracy" in scores["features"]["fused"] else "videos"
    np.fill_diagonal(counts, 0)
    worst = zip(
        *np.unravel_index(np.argsort(-counts, None, "stable")[:_CONFUSIONS], counts.shape), strict=True
    )
    pairs = [
        f"“{classes[true]}” for “{classes[given]}” ({counts[true, given]:,} of its {totals[true]:,} {unit})"
        for true, given in worst
        if counts[true, given]
    ]
    return f"Most often it takes {'; '.join(pairs)}." if pairs else "No class is taken for another."


def sentences(head: Head | None, scored: Evaluation | None) -> Iterator[str]:
    """Yield the opening paragraphs, as plain text."""
    if scored is None:
        yield (
            "Without labels, no score can say whether training helped your task. The neighbours at the end "
            "show what a search finds; for scores, give `tssl evaluate` a table with a few labels."
        )
        return
    features = scored.scores["features"]
    shown = ["accuracy"] if "accuracy" in features["fused"] else ["r1", "linear_top1"]
    yield "No head was given, so nothing here was trained." if head is None else _training(scored, shown)
    for metric in shown:
        name, (fused, static) = heading(metric), (features[each][metric] for each in ("fused", "static"))
        figures = f"{fused:.1f}% with looks and motion, and {static:.1f}% with looks alone"
        yield f"{name[0].upper()}{name[1:]} is {meaning(metric)}: {figures}."
    if "confusion" in scored.scores:
        yield _confusions(scored.scores)
