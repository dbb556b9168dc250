"""These functions score each feature by retrieval and a linear probe, and look for leaks."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl._core.hardware import pick_device
from tssl._core.progress import Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.protocol import Protocol, make_protocol
from tssl.datasets.table import by_video, has_intervals, shared_groups
from tssl.evaluation.outcome import Outcome
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components
from tssl.features.spans import Components
from tssl.labelling.names import Names
from tssl.labelling.validation import HeldOut, Recordings, TimelineOutcome, labelled_rows
from tssl.metrics.classification import interval, mean_average_precision, precision_at, top_hits
from tssl.metrics.names import leak_sentences
from tssl.search.reuse import video_components
from tssl.temporal.head import Head
from tssl.temporal.objective import pretext_scores

MAX_CONFUSION_CLASSES = 1000


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    protocol: Protocol
    components: Components  # of the protocol's rows, unless those are intervals
    outcomes: dict[str, Outcome | TimelineOutcome]  # by feature
    without_head: Callable[[], Outcome | TimelineOutcome]  # scores what is fused if there is no head


def gain(better: Outcome | TimelineOutcome, base: Outcome | TimelineOutcome, metric: str) -> list[float]:
    """Return a score's gain and its 95% interval. Both sides are resampled alike, which narrows that."""

    def difference(times: np.ndarray) -> float:
        return better.mean(metric, times) - base.mean(metric, times)

    count = len(better.groups)
    return [float(difference(np.ones(count))), *interval(difference, better.groups, count, -100).tolist()]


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


def score_names(
    cache: FeatureCache, protocol: Protocol, head: Head | None, components: Components, progress: Progress
) -> dict[str, float]:
    """Score the labels that the queries get from the classes' names alone, and a search by each name."""
    if has_intervals(protocol.rows):
        names = Names.for_cache(cache, sorted({row.label for row in protocol.rows}), progress)
        truth = by_video(protocol.rows[row] for row in protocol.query_indices)
        timelines = names.cached_timelines(cache, list(truth), progress)
        held_out = [HeldOut.of(truth[found[0]], names.labels, *found[1:]) for found in timelines]
        return TimelineOutcome(names.labels, held_out).scores()
    (labels, matrix, _), rows = protocol.labels, protocol.query_indices
    own, right = {name: each[rows] for name, each in components.items()}, matrix[rows]
    logits = Names.for_cache(cache, labels, progress).of_components(cache, protocol.queries, head, own)
    return {f"top{k}": 100 * float(top_hits(logits, right, k).mean()) for k in (1, 5)} | {
        "map": mean_average_precision(logits, right),
        "p10": precision_at(logits, right, 10),
    }


def score_features(
    cache: FeatureCache,
    dataset: PathLike,
    head: Head | None,
    background: bool,
    device: str,
    progress: Progress,
) -> Evaluation:
    protocol = make_protocol(labelled_rows(cache, dataset, progress, background), dataset)
    mixes = feature_mixes(head, cache)
    outcomes: dict[str, Outcome | TimelineOutcome] = {}
    if has_intervals(protocol.rows):
        recordings = Recordings.read(cache, protocol.rows, head, protocol.withheld, progress)
        components, classes, multi_label = {}, recordings.classes, False
        for name in mixes:
            if name == "drift":  # the model sees change by itself
                outcomes[name] = outcomes["static"]
            else:
                outcomes[name] = TimelineOutcome.of(recordings.of_feature(name), protocol, 0, progress)
    else:
        components, (classes, _, multi_label) = (
            video_components(cache, protocol.video_ids, head, progress),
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
    if cache.spec.text:
        try:
            result["names"] = score_names(cache, protocol, head, components, progress)
        except TsslError as error:  # the other scores need neither the text model nor names that it can read
            progress.note(f"Labels from names are not scored: {error}.")
    result["computed_from"] = {
        "tokens": cache.fingerprint(protocol.video_ids),
        "head": head and head.manifest["weights"],
    }

    def without_head() -> Outcome | TimelineOutcome:
        if has_intervals(protocol.rows):
            return TimelineOutcome.of(recordings.of_feature("headless"), protocol, 0, progress)
        plain, mix = cache_components(cache, protocol.video_ids, None, progress), feature_mixes(None, cache)
        return Outcome.of(plain, mix["fused"], protocol, pick_device(device))

    result |= count_leaks(cache, protocol, head, progress)
    return Evaluation(result, protocol, components, outcomes, without_head)
