"""An ablation reports each score's mean and standard deviation across seeds, as tables and a plot."""

import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tssl._core.artefact import write_file, write_json
from tssl.datasets.table import csv_bytes
from tssl.metrics.names import HEADINGS, heading

_SHOWN = ("r1", "r5", "linear_top1", "map", "accuracy", "edit", "f1_50", "ofl_ap", "tsp_top1")


@dataclass(frozen=True)
class Score:
    mean: float
    spread: float | None  # the sample standard deviation across seeds
    seeds: dict[int, float]

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.spread is None else f" ± {self.spread:.1f}")


@dataclass(frozen=True)
class Ablation:
    title: str
    notes: list[str]
    scores: dict[str, dict[str, Score]]  # by variant, then by metric
    heads: dict[str, list[str]]  # by variant: folders under `heads/`, by seed, then table, then fold

    @property
    def metrics(self) -> list[str]:
        found = dict.fromkeys(metric for row in self.scores.values() for metric in row)
        custom = [metric for metric in found if metric not in HEADINGS]  # these come from users' tasks
        return [metric for metric in _SHOWN if metric in found] + custom

    def cells(self) -> list[list[str]]:
        """Return the rows of the table as text, with the header first."""
        return [
            ["variant", *map(heading, self.metrics)],
            *([name, *(str(row.get(m, "")) for m in self.metrics)] for name, row in self.scores.items()),
        ]

    def markdown(self) -> str:
        def literal(text: str) -> str:
            return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))

        header, *rows = ("| " + " | ".join(map(literal, cells)) + " |" for cells in self.cells())
        rule = "|---|" + "---:|" * len(self.metrics)
        return "\n".join([f"# {self.title}", "", header, rule, *rows, "", *map(literal, self.notes), ""])

    _repr_markdown_ = markdown  # notebooks show the table

    def csv(self) -> str:
        columns = list(product(self.metrics, ("mean", "spread")))
        rows = (
            [name, len(row[self.metrics[0]].seeds), *(getattr(row.get(m), s, None) for m, s in columns)]
            for name, row in self.scores.items()
        )
        return csv_bytes(["variant", "seeds", *map("_".join, columns)], rows).decode()

    def png(self) -> bytes:
        from tssl.report.figures import Figure, png

        names, metrics = list(self.scores), [metric for metric in self.metrics if metric != "r5"]
        width = 2.6 * len(metrics) + 0.08 * min(60, max(map(len, names))) + 0.5
        figure = Figure((width, 1.3 + 0.34 * len(names)), layout="constrained")
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for axes, metric in zip(panels, metrics, strict=True):
            for position, row in enumerate(self.scores.values()):
                if score := row.get(metric):
                    axes.plot(
                        list(score.seeds.values()), [position] * len(score.seeds), "|", color="0.55", ms=9
                    )
                    axes.errorbar(score.mean, position, xerr=score.spread, fmt="o", color="C0", ms=5)
            axes.set_xlabel(f"{heading(metric)} (%)")
            axes.grid(color="0.92")
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_yticks(range(len(names)), [name[:60] for name in names], parse_math=False)
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        figure.suptitle(f"{self.title}\nmean ± standard deviation; a tick for each seed", fontsize=10)
        return png(figure)

    def write(self, folder: Path) -> None:
        write_file(folder / "results.md", self.markdown().encode())
        write_file(folder / "results.csv", self.csv().encode())
        write_json(folder / "results.json", asdict(self))
        write_file(folder / "results.png", self.png())


def summarise(
    title: str, notes: list[str], runs: dict[tuple[str, int, int], list[dict[str, Any]]]
) -> Ablation:
    """Summarise the folds of each (variant, seed, table).

    The folds' queries are pooled, the tables are averaged, and the seeds are compared.
    """
    values: dict[str, dict[str, dict[int, list[float]]]] = {}
    heads: dict[str, list[str]] = defaultdict(list)
    for (name, seed, _), folds in runs.items():
        heads[name] += [fold["head"] for fold in folds if fold["head"]]
        for metric in HEADINGS | dict.fromkeys(key for fold in folds for key in fold.get("pretext", ())):
            if scored := [fold for fold in folds if fold.get(metric) is not None]:
                pooled = fmean([fold[metric] for fold in scored], [fold["queries"] for fold in scored])
                values.setdefault(name, {}).setdefault(metric, {}).setdefault(seed, []).append(pooled)

    def score(tables: dict[int, list[float]]) -> Score:
        seeds = {seed: fmean(each) for seed, each in tables.items()}
        return Score(fmean(seeds.values()), stdev(seeds.values()) if len(seeds) > 1 else None, seeds)

    scores = {name: {metric: score(each) for metric, each in row.items()} for name, row in values.items()}
    seeds = sorted({seed for _, seed, _ in runs})
    what = "mean ± standard deviation across seeds" if len(seeds) > 1 else "seed"
    return Ablation(title, [*notes, f"Percent; {what} {', '.join(map(str, seeds))}."], scores, dict(heads))
