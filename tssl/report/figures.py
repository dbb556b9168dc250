"""These functions draw the report's figures, and return them as PNG bytes."""

import io
import warnings
from collections import Counter
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from tssl.datasets.folds import VALIDATION
from tssl.metrics.names import heading

_MAX_NAMED = 40


def png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # a label may be in any script
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _short(label: str) -> str:
    return label[:24].encode(errors="replace").decode()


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
    axes.set(xlabel="the probe's class", ylabel="true class")
    if named:
        names: Any = (range(len(classes)), list(map(_short, classes)))
        axes.set_xticks(*names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(*names, parse_math=False)
        for row, column in np.argwhere(matrix):
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", size=7, color=colour)
    return png(figure)


def embedding_maps(vectors: dict[str, np.ndarray], labels: list[str]) -> bytes:
    """Draw a t-SNE map of each feature. The 30 commonest labels get their own marks; the rest are grey."""
    from sklearn.manifold import TSNE
    from sklearn.metrics import euclidean_distances

    figure, palette = Figure((11, 5), layout="constrained"), colormaps["tab10"]
    common = sorted(label for label, _ in Counter(filter(None, labels)).most_common(30))
    for axes, (name, rows) in zip(figure.subplots(1, len(vectors)), vectors.items(), strict=True):
        mapper = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=400, init="random", random_state=0)
        # Its own neighbour search calls OpenBLAS inside OpenMP, which may hang once PyTorch is loaded.
        points = mapper.set_params(metric="precomputed").fit_transform(euclidean_distances(rows))
        axes.scatter(*points[~np.isin(labels, common)].T, s=12, color="0.6")
        marks = []
        for n, label in enumerate(common):
            x, y = points[np.array(labels) == label].T
            marks.append(axes.scatter(x, y, s=16, color=palette(n % 10), marker="o^s"[n // 10], lw=0))
        axes.set(title=name, xticks=[], yticks=[])
    if common:
        names = [" " + _short(label) for label in common]
        legend = figure.legend(marks, names, loc="outside right center", fontsize=7, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return png(figure)
