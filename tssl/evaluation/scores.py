"""`tssl evaluate`: retrieval and linear-probe scores of each feature, side by side."""

from typing import Any

from tssl._core.artefact import PathLike
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import match_rows
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.protocol import make_protocol
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components, load_head
from tssl.temporal.head import Head
from tssl.temporal.objective import pretext_scores

MAX_CONFUSION_CLASSES = 1000


def held_out_pretext(head: Head, cache: FeatureCache, video_ids: list[str]) -> dict[str, Any]:
    seen = head.has_seen(cache, video_ids)
    unseen = [video for video, was_seen in zip(video_ids, seen, strict=True) if not was_seen]
    return {**pretext_scores(head.model, cache, unseen), "videos": len(unseen)}


def evaluate(
    cache: PathLike | FeatureCache,
    dataset: PathLike,
    head: PathLike | Head | None = None,
    *,
    report: PathLike | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Scores in percent: {"features": {name: {"r1", "linear_top1", ...}}, "pretext": {...}, ...}.

    Without a head there is no temporal feature and no "pretext", and fused is drift (for a video model,
    static). `report` is an HTML file to write.
    """
    from tssl.report.page import check_target, write_report

    if report is not None:
        check_target(report)
    cache = FeatureCache.open(cache)
    protocol = make_protocol(match_rows(dataset, cache.video_ids, progress), dataset)
    head = load_head(head, device)
    components, features = (
        cache_components(cache, protocol.video_ids, head, progress),
        feature_mixes(head, cache),
    )
    outcomes: dict[str, Outcome] = {}
    progress.start("Scoring", "features", len(features))
    try:
        for name, mix in features.items():
            same = next((outcomes[other] for other in outcomes if features[other] == mix), None)
            outcomes[name] = same or Outcome.of(components, mix, protocol, pick_device(device))
            progress.update(len(outcomes), len(features))
    finally:
        progress.finish()
    classes, _, multi_label = protocol.labels
    result: dict[str, Any] = {
        "protocol": protocol.description,
        "features": {name: outcome.scores() for name, outcome in outcomes.items()},
        "intervals": {name: outcome.intervals() for name, outcome in outcomes.items()},
        "classes": classes,
        "per_class": {name: outcome.by_class() for name, outcome in outcomes.items()},
    }
    if not multi_label and len(classes) <= MAX_CONFUSION_CLASSES:
        result["confusion"] = {name: outcome.confusion() for name, outcome in outcomes.items()}
    if head is not None:
        queries = protocol.queries
        result["pretext"] = held_out_pretext(head, cache, queries)
        result["queries_seen_by_head"] = seen = len(queries) - result["pretext"]["videos"]
        if seen:
            progress.note(
                f"The head trained on {seen:,} of the {len(queries):,} query videos, without their labels; "
                "pretext scores leave those out."
            )
    if report is not None:
        write_report(report, cache, head, (result, protocol, components))
    return result
