"""The report shows scores, curves, a confusion matrix, maps and neighbours in one self-contained file."""

import base64
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint, write_file
from tssl._core.errors import TsslError, VideoError
from tssl._core.hardware import core_count
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.evaluation.scores import Evaluation
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.readout import cache_components
from tssl.metrics.names import heading, leak_sentences, pretext_text, score_keys
from tssl.report import figures
from tssl.search.store import VectorStore
from tssl.temporal.head import Head
from tssl.train.loop import METRICS
from tssl.video import previews
from tssl.video.isolation import isolated_call

_QUERIES, _NEIGHBOURS, _MAPPED, _UNLABELLED = 8, 3, 600, 5000
_START = '<!doctype html>\n<meta name="generator" content="tssl">'
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } img { max-width: 100% } small { color: #666 }
th, td { padding: 4px 12px; text-align: right; border-bottom: 1px solid #ddd }
:is(th, td):first-child { text-align: left }
.near { width: 100%; table-layout: fixed } .near :is(th, td) { text-align: left; vertical-align: top }
figure { margin: 4px 0 8px; padding-left: 6px; border-left: 4px solid #ccc }
figcaption { font-size: 12px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.same { border-color: #2a8f4a } .other { border-color: #d9534f }
"""


def check_target(path: PathLike) -> None:
    if Path(path).exists():
        with open(path, "rb") as file:
            if file.read(len(_START)) != _START.encode():
                raise TsslError(f"{path} exists and is not a tssl report; move it, or choose another name")


def _image(data: bytes, kind: str, alt: str) -> str:
    return f'<img alt="{alt}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


def _table(header: Iterable[str], rows: Iterable[Iterable[str]], style: str = "") -> str:
    """Return an HTML table. The header is escaped here, but the cells must be HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<table class="{style}"><tr>{"".join(f"<th>{escape(h)}</th>" for h in header)}</tr>{body}</table>'


def _scores(scores: dict[str, Any]) -> Iterator[str]:
    def cell(feature: str, key: str) -> str:
        text, span = f"{scores['features'][feature][key]:.1f}", scores["intervals"][feature].get(key)
        return text + " <small>({:.0f} to {:.0f})</small>".format(*span) if span else text

    features = list(scores["features"])
    yield f"<h2>Scores</h2><p>{escape(scores['protocol'])}. Percent, with 95% intervals.</p>"
    rows = ([escape(heading(key)), *(cell(f, key) for f in features)] for key in scores["features"]["fused"])
    yield _table(["", *features], rows)
    if (pretext := scores.get("pretext", {})).get("videos"):
        yield f"<p>On {pretext['videos']:,} unseen query videos: {escape(pretext_text(pretext))}.</p>"
    yield from (f"<p><b>{sentence}</b></p>" for sentence in leak_sentences(scores))
    if "confusion" in scores:
        yield "<h2>Confusion of the linear probe on the fused feature</h2>"
        matrix = figures.confusion(scores["confusion"]["fused"], scores["classes"])
        yield _image(matrix, "png", "confusion matrix")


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

    def strip(row: int) -> str:
        video = rows[row].video
        times = cache.timestamps(video)
        try:
            chosen = times[[0, len(times) // 2, -1]].tolist()
            poster = isolated_call(previews.poster, cache.source(video), chosen, 120)
            return _image(poster, "jpeg", "three frames")
        except VideoError:
            return "<small>No picture: the video has moved, or its tokens were imported.</small>"

    shown = list({*queries.tolist(), *(row for found in hits.values() for row, _ in found)})
    with ThreadPoolExecutor(core_count()) as pool:
        strips = dict(zip(shown, pool.map(strip, shown), strict=True))

    def figure(row: int, score: float | None, query: int) -> str:
        own, same = rows[row], set(rows[row].label.split("|")) & set(rows[query].label.split("|"))
        style = "" if score is None or not own.label else "same" if same else "other"
        text = " · ".join(filter(None, ["" if score is None else f"{score:.2f}", own.label, own.video]))
        mark = {"same": "✓ ", "other": "✗ "}.get(style, "")
        caption = f'<figcaption title="{escape(text)}">{mark}{escape(text)}</figcaption>'
        return f'<figure class="{style}">{strips[row]}{caption}</figure>'

    lines = []
    for query in queries.tolist():
        cells = ("".join(figure(*hit, query) for hit in hits[query, name]) for name in vectors)
        lines.append([figure(query, None, query), *cells])
    return _table(["query", *(f"{name} neighbours" for name in vectors)], lines, "near")


def write_report(
    path: PathLike, cache: FeatureCache, head: Head | None, scored: Evaluation | None = None
) -> None:
    """Write the report. Without scores, it shows a sample of the collection."""
    check_target(path)
    if scored:
        rows, components = scored.protocol.rows, scored.components
        gallery, queries = map(np.flatnonzero, scored.protocol.folds[0])
    else:
        rows = [Row(video) for video in sorted(cache.video_ids, key=fingerprint)[:_UNLABELLED]]
        components = cache_components(cache, [row.video for row in rows], head)
        gallery = queries = np.arange(len(rows))
    mixes, rng = feature_mixes(head, cache), np.random.default_rng(0)
    vectors = {name: fuse(components, mixes[name], gallery) for name in ("static", "fused")}
    about = "{videos:,} videos, {frames:,} frames; {encoder} in {precision}".format(**cache.info())
    parts = [f'{_START}<meta charset="utf-8"><title>tssl report</title><style>{_STYLE}</style>']
    parts += ["<h1>tssl report</h1>", f"<p>{escape(about)}.</p>", *(_scores(scored.scores) if scored else ())]
    if head is not None and (head.path / METRICS).is_file():
        history = list(map(json.loads, (head.path / METRICS).read_text().splitlines()))
        curves = figures.curves(history, score_keys(head.pretext["train"]))
        parts += ["<h2>Training the head</h2>", _image(curves, "png", "training curves")]
    if len(rows) >= 5:
        some = rng.permutation(len(rows))[:_MAPPED]
        labels = [rows[row].label.partition("|")[0] for row in some]
        maps = figures.embedding_maps({name: each[some] for name, each in vectors.items()}, labels)
        parts += [f"<h2>Map</h2><p>t-SNE of {len(some):,} videos.</p>"]
        parts += [_image(maps, "png", "maps of the embeddings")]
    parts += ["<h2>Neighbours</h2><p>Random queries. A video shows its first, middle and last frame.</p>"]
    parts += [_neighbours(cache, rows, vectors, gallery, rng.permutation(queries)[:_QUERIES])]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_file(Path(path), "\n".join(parts).encode(errors="backslashreplace"))
