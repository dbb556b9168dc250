"""These functions score each feature by retrieval and a linear probe, and look for leaks."""

from itertools import compress
from typing import Any, NamedTuple

from tssl._core.artefact import PathLike
from tssl._core.hardware import pick_device
from tssl._core.progress import Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.protocol import Protocol, make_protocol
from tssl.datasets.table import has_intervals, shared_groups
from tssl.evaluation.outcome import Outcome
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components
from tssl.features.spans import Components
from tssl.labelling.validation import Recordings, TimelineOutcome, labelled_rows
from tssl.metrics.names import leak_sentences
from tssl.temporal.head import Head
from tssl.temporal.objective import pretext_scores

MAX_CONFUSION_CLASSES = 1000


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    protocol: Protocol
    components: Components  # of the protocol's rows, unless those are intervals
    timelines: TimelineOutcome | None  # of the fused feature, if they are


def held_out_pretext(head: Head, cache: FeatureCache, video_ids: list[str]) -> dict[str, Any]:
    """Return the pretext scores on these videos, leaving out any that the head trained on."""
    held_out = list(compress(video_ids, ~head.has_seen(cache, video_ids)))
    return {**pretext_scores(head.model, cache, held_out), "videos": len(held_out)}


def count_leaks(
    cache: FeatureCache, protocol: Protocol, head: Head | None, progress: Progress
) -> dict[str, int]:
    """Count and note the queries that the encoder and the head have learned from."""
    leaks = {"queries_seen_by_encoder": int(cache.among(protocol.queries, cache.spec.trained_on).sum())}
    if head is not None:
        leaks["queries_seen_by_head"] = int(head.has_seen(cache, protocol.queries).sum())
    for sentence in leak_sentences(leaks):
        progress.note(sentence)
    return leaks | {"groups_in_train_and_test": len(shared_groups(protocol.rows, progress))}


def score_features(
    cache: FeatureCache,
    dataset: PathLike,
    head: Head | None,
    background: bool,
    device: str,
    progress: Progress,
) -> Evaluation:
    protocol = make_protocol(labelled_rows(cache, dataset, progress, background), dataset)
    mixes, timelines = feature_mixes(head, cache), None
    outcomes: dict[str, Outcome | TimelineOutcome] = {}
    if has_intervals(protocol.rows):
        recordings = Recordings.read(cache, protocol.rows, head, protocol.withheld, progress)
        components, classes, multi_label = {}, recordings.classes, False
        for name in mixes:
            if name == "drift":  # the model sees change by itself
                outcomes[name] = outcomes["static"]
            else:
                outcomes[name] = timelines = TimelineOutcome.of(
                    recordings.of_feature(name), protocol, 0, progress
                )
    else:
        components, (classes, _, multi_label) = (
            cache_components(cache, protocol.video_ids, head, progress),
            protocol.labels,
        )
        for name in tracked(list(mixes), "Scoring", "features", progress):
            same = next((outcomes[other] for other in outcomes if mixes[other] == mixes[name]), None)
            outcomes[name] = same or Outcome.of(components, mixes[name], protocol, pick_device(device))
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
        result["pretext"] = held_out_pretext(head, cache, protocol.queries)
    result["computed_from"] = {
        "tokens": cache.fingerprint(protocol.video_ids),
        "head": head and head.manifest["weights"],
    }
    return Evaluation(result | count_leaks(cache, protocol, head, progress), protocol, components, timelines)
