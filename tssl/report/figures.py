"""These functions draw the report's figures, and return them as PNG bytes."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tssl.datasets.folds import VALIDATION
from tssl.datasets.table import Row
from tssl.labelling.atlas import tsne
from tssl.metrics.names import heading

_MAX_NAMED, _MAX_RIBBONS = 40, 60
_PALETTE = (("tab10", (*range(7), 8, 9)), ("tab20b", range(0, 20, 2)), ("tab20", range(1, 20, 2)))
_GREYS = {"background": "0.9", "idle": "0.2"}


def png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # a label may be in any script
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _short(label: str, length: int = 24) -> str:
    return label[:length].encode(errors="replace").decode()


def _naturally(label: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(9), label)


def _legend(figure: Figure, marks: list[Any], labels: list[str], **options: Any) -> None:
    """Add a legend whose labels stay text. One that began with an underscore would be left out."""
    names = [" " + _short(label) for label in labels]
    for text in figure.legend(marks, names, frameon=False, **options).get_texts():
        text.set_parse_math(False)


def curves(history: list[dict[str, Any]], scores: list[str]) -> bytes:
    titles = {"loss": "loss"} | {key: f"{heading(key)} (%)" for key in scores}
    shown = [name for name in titles if name in history[0]["train"]]
    figure = Figure((3.4 * len(shown), 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for split in ("train", VALIDATION):
            points = [(line["step"], line[split][name]) for line in history if name in line.get(split, {})]
            if points:
                axes.plot(*zip(*points, strict=True), "o-", ms=3, label=f"{split} videos")
        axes.set(title=titles[name], xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return png(figure)


def confusion(counts: list[list[int]], classes: list[str]) -> bytes:
    matrix, named = np.array(counts), len(classes) <= _MAX_NAMED
    figure = Figure((8, 7), layout="constrained")
    axes = figure.subplots()
    shares = 100 * matrix / np.maximum(1, matrix.sum(1, keepdims=True))
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    axes.set(xlabel="predicted class", ylabel="true class")
    if named:
        names: Any = (range(len(classes)), list(map(_short, classes)))
        axes.set_xticks(*names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(*names, parse_math=False)
        for row, column in np.argwhere(matrix):
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", size=7, color=colour)
    return png(figure)


def ribbons(timelines: Mapping[str, list[list[Row]]]) -> bytes:
    """Draw each video's timelines one above the other, as bands with a colour for each label."""
    shown = dict(islice(timelines.items(), _MAX_RIBBONS))
    labels = sorted({row.label for own in shown.values() for rows in own for row in rows}, key=_naturally)
    palette = [colormaps[name](n) for name, ns in _PALETTE for n in ns]
    colours = dict(zip((label for label in labels if label not in _GREYS), cycle(palette))) | _GREYS
    bands, longest = (
        max(map(len, shown.values())),
        max(rows[-1].span[1] for own in shown.values() for rows in own if rows),
    )
    unit, seconds = (
        ("hours", 3600) if longest > 10_800 else ("minutes", 60) if longest > 600 else ("seconds", 1)
    )
    legend_rows = -(-len(labels[:_MAX_NAMED]) // 7)
    figure = Figure((11, 0.8 + 0.25 * legend_rows + (0.14 + 0.12 * bands) * len(shown)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / bands
    for position, own in enumerate(shown.values()):
        for band, rows in enumerate(own):
            spans = [(row.span[0] / seconds, (row.span[1] - row.span[0]) / seconds) for row in rows]
            place = position - 0.4 + band * height, 0.9 * height
            axes.broken_barh(spans, place, facecolors=[colours[row.label] for row in rows], linewidth=0)
    names = [_short(video[-34:], 34) for video in shown]
    axes.set_yticks(range(len(shown)), names, parse_math=False, fontsize=8)
    more = f" (the first {len(shown)} of {len(timelines):,} videos)" * (len(shown) < len(timelines))
    axes.set(xlabel=unit + more, xlim=(0, longest / seconds), ylim=(len(shown) - 0.5, -0.5))
    axes.spines[["top", "right", "left"]].set_visible(False)
    patches = [Patch(color=colours[label]) for label in labels[:_MAX_NAMED]]
    _legend(figure, patches, labels[:_MAX_NAMED], loc="outside upper center", ncols=7, fontsize=9)
    return png(figure)


def embedding_maps(vectors: dict[str, np.ndarray], labels: list[str]) -> bytes:
    """Draw a t-SNE map of each feature. The 30 commonest labels get their own marks; the rest are grey."""
    figure, palette = Figure((11, 5), layout="constrained"), colormaps["tab10"]
    common = sorted(label for label, _ in Counter(filter(None, labels)).most_common(30))
    for axes, (name, rows) in zip(figure.subplots(1, len(vectors)), vectors.items(), strict=True):
        points = tsne(rows)
        axes.scatter(*points[~np.isin(labels, common)].T, s=12, color="0.6")
        marks = []
        for n, label in enumerate(common):
            x, y = points[np.array(labels) == label].T
            marks.append(axes.scatter(x, y, s=16, color=palette(n % 10), marker="o^s"[n // 10], lw=0))
        axes.set(title=name, xticks=[], yticks=[])
    if common:
        _legend(figure, marks, common, loc="outside right center", fontsize=7)
    return png(figure)
