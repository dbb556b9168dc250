"""`tssl fit` learns labels from a cache: a probe for whole videos, or a timeline model for intervals."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tssl._core.artefact import PathLike, existing_manifest, fingerprint, head_of_run
from tssl._core.errors import SettingError, TsslError, check_range
from tssl._core.hardware import pick_device
from tssl._core.launch import check_alone
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.datasets.labels import label_matrix
from tssl.datasets.protocol import Protocol, cross_validation
from tssl.datasets.table import Row, by_video, has_intervals
from tssl.features.fusion import feature_mixes
from tssl.features.readout import load_head
from tssl.labelling.model import Model, write_model
from tssl.labelling.probe import VideoProbe
from tssl.labelling.validation import Recordings, TimelineOutcome, fold_rows, labelled_rows
from tssl.metrics.classification import fitted_temperature, mean_average_precision
from tssl.search.reuse import video_components
from tssl.temporal.head import Head

_ENOUGH_EXAMPLES, _ENOUGH_PERCENT = 5, 60

type Learned = tuple[dict[str, np.ndarray], dict[str, Any]]  # the weights, and the manifest's fields


def _protocol(rows: list[Row], folds: int, table: PathLike) -> Protocol:
    """Cross-validate by group. With one group, divide by video; with one video, into its two halves."""
    if len({row.group for row in rows}) == 1:
        rows = [replace(row, group=row.video) for row in rows]
    if len(by_video(rows)) == 1:
        halves = "first half", "second half"
        rows = [replace(row, group=halves[2 * index // len(rows)]) for index, row in enumerate(rows)]
    return cross_validation(rows, folds, table) if folds else Protocol(rows, [], "")


def _needing_labels(per_class: dict[str, dict[str, Any]]) -> list[str]:
    """Return the classes that have few examples, or that are often missed or wrongly found. Worst first."""
    worst = {label: min(row["recall"], row["precision"]) for label, row in per_class.items()}
    few = {label for label, row in per_class.items() if row["queries"] < _ENOUGH_EXAMPLES}
    return sorted((c for c in worst if c in few or worst[c] < _ENOUGH_PERCENT), key=worst.__getitem__)


def _timeline(recordings: Recordings, protocol: Protocol, seed: int, progress: Progress) -> Learned:
    fields: dict[str, Any] = {"labels": recordings.classes}
    model, *others = recordings.models([(protocol.rows, ()), *fold_rows(protocol)], seed, progress)
    if others:
        outcome = TimelineOutcome.of_models(recordings, protocol, others)
        scores = {"mean": outcome.scores(), "per_group": outcome.by_group(), "per_class": outcome.by_class()}
        fields |= {"temperature": outcome.temperature(), "scores": scores}
    return {**model.state(), **recordings.reader.fitted}, fields


def _probe_scores(logits: np.ndarray, protocol: Protocol) -> dict[str, Any]:
    labels, truth, multi_label = protocol.labels
    guessed = logits > 0 if multi_label else np.eye(len(labels), dtype=bool)[logits.argmax(1)]

    def scores(rows: np.ndarray | slice) -> dict[str, float]:
        if multi_label:
            return {"map": mean_average_precision(logits[rows], truth[rows])}
        return {"accuracy": 100 * float((guessed & truth)[rows].any(1).mean())}

    groups: dict[str, list[int]] = {}
    for index, row in enumerate(protocol.rows):
        groups.setdefault(row.group, []).append(index)
    counts = zip(labels, *(each.sum(0).tolist() for each in (truth, guessed, guessed & truth)), strict=True)
    return {
        "mean": scores(slice(None)),
        "per_group": {group: scores(np.array(rows)) for group, rows in sorted(groups.items())},
        "per_class": {
            label: {"queries": true, "recall": 100 * right / true, "precision": 100 * right / max(1, given)}
            for label, true, given, right in counts
        },
    }


def _probe(
    cache: FeatureCache, head: Head | None, protocol: Protocol, device: torch.device, progress: Progress
) -> Learned:
    labels, truth, multi_label = protocol.labels
    components, mix = (
        video_components(cache, protocol.video_ids, head, progress),
        feature_mixes(head, cache)["fused"],
    )
    probe = VideoProbe.train(components, mix, protocol, np.ones(len(truth), bool), device)
    fields: dict[str, Any] = {"labels": labels, "multi_label": multi_label, "mix": probe.fusion.weights}
    if protocol.folds:
        logits = np.zeros(truth.shape, np.float32)
        for train, held in tracked(protocol.folds, "Validating", "folds", progress):
            fold = VideoProbe.train(components, mix, protocol, train, device)
            logits[held] = fold({name: rows[held] for name, rows in components.items()})
        temperature = fitted_temperature(
            logits, truth, multi_label, truth.size if multi_label else len(truth)
        )
        fields |= {"temperature": temperature, "scores": _probe_scores(logits, protocol)}
    return {**probe.fusion.statistics, "layer": probe.layer}, fields


@sole_writer
def fit(
    cache: PathLike | FeatureCache,
    dataset: PathLike,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    background: bool = False,
    folds: int = 4,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Model:
    """Learn from a table's train rows, or from all if it has no splits, and store the model in `out`.

    With `background`, the unmarked time of the table's videos is a class. Without, it is unlabelled.
    Cross-validation in `folds` gives the model's `scores` and calibrates it; 0 leaves both out.
    """
    check_alone("fit")
    check_range("seed", seed, 0)
    if folds < 0 or folds == 1:
        raise SettingError(f"folds must be at least 2, or 0 for no cross-validation; got {folds}")
    cache, out, head = (
        FeatureCache.open(cache).check_filled(),
        Path(out),
        load_head(head_of_run(cache, head), device),
    )
    listed = labelled_rows(cache, dataset, progress, background, needs_splits=False)
    rows, timeline = [row for row in listed if row.split in ("train", "")], has_intervals(listed)
    if len({row.label for row in rows} if timeline else label_matrix(rows, dataset)[0]) < 2:
        raise TsslError(f"{dataset} has train rows of fewer than two labels; add some, or check its splits")
    key = fingerprint([cache.fingerprint(), list(map(repr, listed)), head and head.key, folds, seed])
    if (stored := existing_manifest(out, "model")) and stored["weights"] and not overwrite:
        if stored["key"] != key:
            raise TsslError(f"{out} holds another model; choose a new folder, or replace it with --overwrite")
        return Model.load(out, head, device)
    protocol = _protocol(rows, folds, dataset)
    steps = {}
    if timeline:
        withheld = {row.video for row in listed} - {row.video for row in rows}
        recordings = Recordings.read(cache, rows, head, withheld, progress)
        weights, fields = _timeline(recordings, protocol, seed, progress)
        steps = {cache.fingerprint([video]): own for video, own in recordings.steps.items()}
    else:
        weights, fields = _probe(cache, head, protocol, pick_device(device), progress)
    if scores := fields.get("scores"):
        scores |= {"protocol": protocol.description, "needs_labels": _needing_labels(scores["per_class"])}
    fields = {"temperature": 1.0, "scores": None} | fields | {"key": key, "timeline": timeline}
    trained_on = sorted({cache.digest(row.video) for row in rows})
    write_model(out, cache, head, weights, **fields, trained_on=trained_on)
    return replace(Model.load(out, head, device), steps=steps)
