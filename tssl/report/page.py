"""The report shows scores, curves, a confusion matrix, maps and neighbours in one self-contained file."""

import json
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.evaluation.scores import Evaluation
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.spans import Components
from tssl.labelling.validation import TimelineOutcome
from tssl.metrics.names import heading, leak_sentences, names_sentence, pretext_text, score_keys
from tssl.report import figures, summary
from tssl.report.html import check_target, figure, image, strips, table, write_page
from tssl.search.index import VideoIndex
from tssl.search.reuse import video_components
from tssl.search.store import VectorStore
from tssl.temporal.head import Head
from tssl.train.loop import METRICS

_QUERIES, _NEIGHBOURS, _MAPPED, _UNLABELLED = 8, 3, 600, 5000


def _scores(scores: dict[str, Any]) -> Iterator[str]:
    def cell(feature: str, key: str) -> str:
        text, span = f"{scores['features'][feature][key]:.1f}", scores["intervals"][feature].get(key)
        return text + " <small>({:.0f} to {:.0f})</small>".format(*span) if span else text

    features = list(scores["features"])
    yield f"<h2>Scores</h2><p>{escape(scores['protocol'])}. The figures are percentages. In brackets is the"
    yield "95% interval: the range that other videos of this kind might give. Each column is a feature, which"
    yield "is one way to turn a video into numbers:</p><ul>"
    yield from (f"<li><b>{name}</b> is {escape(summary.FEATURES[name])}.</li>" for name in features)
    rows = (
        [
            f"{escape(heading(key))}<br><small>{summary.meaning(key)}</small>",
            *(cell(f, key) for f in features),
        ]
        for key in scores["features"]["fused"]
    )
    yield "</ul>" + table(["", *features], rows)
    if (pretext := scores.get("pretext", {})).get("videos"):
        yield f"<p>On {pretext['videos']:,} unseen query videos: {escape(pretext_text(pretext))}."
        yield f"{summary.PRETEXT}</p>"
    if "names" in scores:
        yield f"<p>{escape(names_sentence(scores['names']))}"
        if "p10" in scores["names"]:
            yield "Top-1 and top-5 count a right guess among so many. mAP says how well a search by each name"
            yield "ranks its class first, and P@10 is the share of its first 10 results that are right.</p>"
    yield from (f"<p><b>{sentence}</b></p>" for sentence in leak_sentences(scores))
    if "confusion" in scores:
        unit = "seconds" if "accuracy" in scores["features"]["fused"] else "videos"
        yield f"<h2>Confusion</h2><p>What the fused feature's model takes each class for, in {unit}."
        yield "A row is a true class, so whatever lies off the diagonal is a mistake.</p>"
        matrix = figures.confusion(scores["confusion"]["fused"], scores["classes"])
        yield image(matrix, "png", "confusion matrix")


def _timelines(outcome: TimelineOutcome, scores: dict[str, Any]) -> Iterator[str]:
    yield "<h2>Classes</h2><p>Recall is the share of a class's time that is found. Precision is the share of"
    yield "the time given to a class that is right.</p>"
    cells = (
        [escape(label), str(row["queries"]), f"{row['recall']:.1f}", f"{row['precision']:.1f}"]
        for label, row in scores["per_class"]["fused"].items()
    )
    yield table(["class", "intervals", "recall", "precision"], cells)
    yield "<h2>Timelines</h2><p>A video's marked intervals are above the prediction. White is unmarked.</p>"
    ribbons = {video.truth[0].video: [video.truth, video.predicted] for video in outcome.videos}
    yield image(figures.ribbons(ribbons), "png", "true and predicted timelines")


def _neighbours(
    cache: FeatureCache,
    rows: list[Row],
    vectors: dict[str, np.ndarray],
    gallery: np.ndarray,
    queries: np.ndarray,
) -> str:
    """Return a table that shows each query beside its nearest gallery videos under each feature."""
    hits: dict[tuple[int, str], list[tuple[int, float]]] = {}  # (query, feature) to (row, cosine) pairs
    for name, each in vectors.items():
        cosines, nearest = VectorStore.over(each[gallery]).search(each[queries], _NEIGHBOURS + 1)
        for query, found, scores in zip(queries.tolist(), gallery[nearest], cosines, strict=True):
            pairs = zip(found.tolist(), scores.tolist(), strict=True)
            hits[query, name] = [(row, score) for row, score in pairs if row != query][:_NEIGHBOURS]

    pictures = strips(
        cache, (rows[row] for row in {*queries, *(row for found in hits.values() for row, _ in found)})
    )

    def shown(row: int, score: float | None, query: int) -> str:
        own, same = rows[row], set(rows[row].label.split("|")) & set(rows[query].label.split("|"))
        style = "" if score is None or not own.label else "same" if same else "other"
        text = " · ".join(filter(None, ["" if score is None else f"{score:.2f}", own.label, own.video]))
        return figure(pictures[own], {"same": "✓ ", "other": "✗ "}.get(style, "") + text, style)

    lines = []
    for query in queries.tolist():
        cells = ("".join(shown(*hit, query) for hit in hits[query, name]) for name in vectors)
        lines.append([shown(query, None, query), *cells])
    return table(["query", *(f"{name} neighbours" for name in vectors)], lines, "near")


def _features(
    components: Components, cache: FeatureCache, head: Head | None, gallery: np.ndarray
) -> dict[str, np.ndarray]:
    mixes = feature_mixes(head, cache)
    return {name: fuse(components, mixes[name], gallery) for name in ("static", "fused")}


def _sample(
    cache: FeatureCache, head: Head | None, source: Evaluation | VideoIndex
) -> tuple[list[Row], dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the rows to show, their static and fused features, and which are gallery and queries."""
    if isinstance(source, Evaluation) and source.components:
        gallery, queries = map(np.flatnonzero, source.protocol.folds[0])
        return source.protocol.rows, _features(source.components, cache, head, gallery), gallery, queries
    videos = sorted(cache.video_ids, key=fingerprint)[:_UNLABELLED]
    every = np.arange(len(videos))
    if isinstance(source, VideoIndex):  # it holds the features already
        stored = source.stored_vectors(videos)
        vectors = {"static": source.videos.fused(stored, motion=0), "fused": source.videos.fused(stored)}
    else:
        vectors = _features(video_components(cache, videos, head), cache, head, every)
    return list(map(Row, videos)), vectors, every, every


def write_report(
    path: PathLike, cache: FeatureCache, head: Head | None, source: Evaluation | VideoIndex
) -> None:
    """Write the report of an evaluation, or without one a report that shows a sample of an index."""
    check_target(path)
    scored, rng = source if isinstance(source, Evaluation) else None, np.random.default_rng(0)
    rows, vectors, gallery, queries = _sample(cache, head, source)
    about = "{videos:,} videos, {frames:,} frames; {encoder} in {precision}".format(**cache.info())
    opening = "".join(f"<p>{escape(text)}</p>" for text in summary.sentences(head, scored))
    parts = [f'<div class="summary">{opening}</div>', f"<p><small>{escape(about)}.</small></p>"]
    parts += _scores(scored.scores) if scored else ()
    if scored and isinstance(timelines := scored.outcomes["fused"], TimelineOutcome):
        parts += _timelines(timelines, scored.scores)
    if head is not None and (head.path / METRICS).is_file():
        history = list(map(json.loads, (head.path / METRICS).read_text().splitlines()))
        curves = figures.curves(history, score_keys(head.pretext["train"]))
        parts += [
            "<h2>Training the head</h2><p>The head is the small model that tssl trains on the cache.",
            "" if scored and scored.scores.get("pretext", {}).get("videos") else summary.PRETEXT,
            "The loss should fall and the scores rise. If they do so only on the train videos, and not on",
            "the unseen ones that were held out, the head has learned those by heart.</p>",
        ]
        parts += [image(curves, "png", "training curves")]
    if len(rows) >= 5:
        some = rng.permutation(len(rows))[:_MAPPED]
        labels = [rows[row].label.partition("|")[0] for row in some]
        maps = figures.embedding_maps({name: each[some] for name, each in vectors.items()}, labels)
        parts += [f"<h2>Map</h2><p>Each point is one of {len(some):,} videos. t-SNE has placed alike ones"]
        parts += ["together; the distances between groups mean little. Static is by looks alone, and fused"]
        parts += ["by looks and motion.</p>"]
        parts += [image(maps, "png", "maps of the embeddings")]
    parts += ["<h2>Neighbours</h2><p>These are random videos, and what a search by each finds. A video shows"]
    parts += ["its first, middle and last frame. The number is a cosine: 1 is the same, and 0 unrelated.</p>"]
    parts += [_neighbours(cache, rows, vectors, gallery, rng.permutation(queries)[:_QUERIES])]
    write_page(path, "tssl report", parts)
