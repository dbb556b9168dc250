"""`tssl evaluate`: retrieval and linear-probe scores of each feature, side by side."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tssl.artefact import PathLike
from tssl.cache.reader import FeatureCache
from tssl.datasets.folds import group_folds
from tssl.datasets.table import Row, match_rows
from tssl.errors import TsslError
from tssl.evaluation.metrics import probe_predictions, retrieval_hits
from tssl.models.features import Blocks, cache_blocks, load_head
from tssl.models.fusion import Fusion, Mix, feature_mixes
from tssl.progress import SILENT, Progress

if TYPE_CHECKING:
    from tssl.models.head import Head

KS = (1, 5, 10)
METRICS = ("r1", "r5", "r10", "linear_top1")
MAX_FOLDS = 10


@dataclass(frozen=True)
class Protocol:
    """Labelled rows, and for each fold which of them are its gallery and which its queries."""

    rows: list[Row]
    folds: list[tuple[np.ndarray, np.ndarray]]
    description: str

    @property
    def video_ids(self) -> list[str]:
        return [row.video for row in self.rows]

    @property
    def queries(self) -> list[str]:
        return [self.rows[row].video for _, asked in self.folds for row in np.flatnonzero(asked)]


def cross_validation(rows: list[Row], folds: int, table: PathLike) -> Protocol:
    held = group_folds([row.group for row in rows], folds)
    if len(held) < 2:
        raise TsslError(f"{table} has one group, and cross-validation needs two; add a split column")
    kind = "leaving one group out" if len(held) == len({row.group for row in rows}) else "by group"
    return Protocol(rows, [(~h, h) for h in held], f"{len(rows):,} videos in {len(held)} folds, {kind}")


def make_protocol(rows: list[Row], table: PathLike) -> Protocol:
    """Test rows query train rows (val rows, if there are no test rows); groups alone are cross-validated."""
    splits = {row.split for row in rows}
    asked = "test" if "test" in splits else "val"
    rows = [row for row in rows if row.split in ("", "train", asked)]
    for row in rows:
        if not row.label or "|" in row.label:
            problem = "several labels" if row.label else "no label"
            raise TsslError(f"{table}: {row.video} has {problem}; evaluation needs one for each video")
    spellings: dict[str, str] = {}
    for label in sorted({row.label for row in rows}):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise TsslError(
                f"{table} has the labels {other!r} and {label!r}; spell them alike, or rename one"
            )
    if splits == {""}:
        return cross_validation(rows, MAX_FOLDS, table)
    train = np.array([row.split == "train" for row in rows])
    if train.all() or not train.any():
        raise TsslError(f"{table} has no {'test' if train.all() else 'train'} row with a video; add some")
    return Protocol(
        rows, [(train, ~train)], f"{(~train).sum():,} {asked} against {train.sum():,} train videos"
    )


def score_feature(blocks: Blocks, mix: Mix, protocol: Protocol) -> dict[str, float]:
    """Percentages over the queries of all folds. Each fold fits everything on its own gallery."""
    labels = np.unique([row.label for row in protocol.rows], return_inverse=True)[1]
    groups = np.array([row.group for row in protocol.rows])
    results = []
    for gallery, asked in protocol.folds:
        vectors = Fusion.fit({name: block[gallery] for name, block in blocks.items()}, mix)(blocks)
        hits = retrieval_hits(vectors[gallery], labels[gallery], vectors[asked], labels[asked], KS)
        predicted = probe_predictions(
            vectors[gallery], labels[gallery], groups[gallery].tolist(), vectors[asked]
        )
        results.append(np.column_stack([hits, predicted == labels[asked]]))
    return dict(zip(METRICS, (100 * np.concatenate(results).mean(0)).tolist(), strict=True))


def unseen_pretext(head: "Head", cache: FeatureCache, video_ids: list[str]) -> dict[str, Any]:
    from tssl.training.objective import pretext_scores

    seen = head.has_seen(cache, video_ids)
    unseen = [video for video, was_seen in zip(video_ids, seen, strict=True) if not was_seen]
    return {**pretext_scores(head.model, cache, unseen), "videos": len(unseen)}


def evaluate(
    cache: PathLike | FeatureCache,
    dataset: PathLike,
    head: "PathLike | Head | None" = None,
    *,
    device: str = "auto",
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Scores in percent: {"features": {name: {"r1", "r5", "r10", "linear_top1"}}, "pretext": {...}}.

    Without a head there is no temporal feature and no "pretext", and fused is drift.
    """
    cache = FeatureCache.open(cache)
    protocol = make_protocol(match_rows(dataset, cache.video_ids, progress), dataset)
    head = load_head(head, device)
    blocks, features = cache_blocks(cache, protocol.video_ids, head, progress), feature_mixes(head)
    scores: dict[str, dict[str, float]] = {}
    progress.start("Scoring", "features", len(features))
    for name, mix in features.items():
        same = next((other for other in scores if features[other] == mix), None)
        scores[name] = dict(scores[same]) if same else score_feature(blocks, mix, protocol)
        progress.update(len(scores), len(features))
    progress.finish()
    result: dict[str, Any] = {"protocol": protocol.description, "features": scores}
    if head is not None:
        queries = protocol.queries
        result["pretext"] = unseen_pretext(head, cache, queries)
        result["queries_seen_by_head"] = seen = len(queries) - result["pretext"]["videos"]
        if seen:
            progress.note(
                f"The head trained on {seen:,} of the {len(queries):,} query videos, without their labels; "
                "pretext scores leave those out."
            )
    return result
