"""The commands that evaluate."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tssl
from tssl.ablation.studies import STUDIES
from tssl.datasets.official import READERS

from . import options as o
from . import tables
from .console import ConsoleProgress, say, show_json, warn

app = typer.Typer()


@app.command()
def dataset(
    name: Annotated[str, Argument(help=f"One of {', '.join(READERS)}.")],
    annotations: Annotated[Path, Argument(help="The official files or their folder; or the videos' folder.")],
    out: Annotated[Path, Option(help="The CSV to write.")],
    split: Annotated[int, Option(help="Which of the three splits of UCF101, HMDB51 or JHMDB.")] = 1,
    overwrite: o.Replace = False,
) -> None:
    """Turn a data set's own annotations into a dataset table."""
    table = tssl.make_table(
        name, annotations, out, split=split, overwrite=overwrite, progress=ConsoleProgress()
    )
    counts = ", ".join(
        f"{count:,} {split or 'rows to cross-validate'}" for split, count in table.splits.items()
    )
    say(f"{out}: {counts}; {len(table.labels):,} labels.")


@app.command()
def evaluate(
    cache: o.Cache,
    dataset: o.Table,
    head: o.Head = None,
    report: Annotated[
        Path | None, Option(help="The HTML report.", show_default="tssl-report.html; none with --json")
    ] = None,
    per_class: Annotated[bool, Option("--per-class", help="Also list each class's scores.")] = False,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Score static, drift, temporal and fused features by retrieval and a linear probe."""
    report = report or (None if json else Path("tssl-report.html"))
    scores = tssl.evaluate(cache, dataset, head, report=report, device=device, progress=ConsoleProgress())
    (show_json if json else tables.show_scores)(scores)
    if per_class and not json:
        tables.show_classes(scores)
    if report:
        warn(f"The report is {report}.")


@app.command()
def robustness(
    cache: o.Cache,
    dataset: o.Table,
    head: o.Head = None,
    out: Annotated[Path, Option(help="The folder for the perturbed caches.")] = Path("robustness"),
    kind: Annotated[
        list[str] | None, Option(help="translation, gaussian or jpeg.", show_default="all")
    ] = None,
    severity: Annotated[list[int] | None, Option(help="From 1 to 5.", show_default="3")] = None,
    videos: o.MovedVideos = None,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Score retrieval under per-frame translation, noise and JPEG. Each is an extraction of view 0."""
    options = o.given(kinds=kind or None, severities=severity or None, videos=videos)
    scores = tssl.robustness(cache, dataset, out, head, device=device, progress=ConsoleProgress(), **options)
    (show_json if json else tables.show_robustness)(scores)


@app.command()
def ablate(
    cache: o.Cache,
    dataset: Annotated[list[Path], Option(help="A table. Several are averaged, with a head for each.")],
    out: Annotated[Path, Option(help="The folder for results and shared work.")] = Path("ablation"),
    study: Annotated[str | None, Option(help=f"A named study: {', '.join(STUDIES)}.")] = None,
    grid: Annotated[
        list[str] | None, Option(metavar="NAME=A,B", help="Values to compare, as in layers=1,3.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of variants, a grid and seeds.")] = None,
    seeds: Annotated[
        str | None, Option(metavar="N|A,B", help="A number of seeds, or a list.", show_default="3")
    ] = None,
    folds: Annotated[
        int | None, Option(help="Cross-validate on the train rows; test rows stay unread.")
    ] = None,
    videos: o.MovedVideos = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at a time.", show_default="one per core")] = None,
    preset: Annotated[o.Preset | None, Option(help="The preset that variants change.")] = None,
    steps: o.Steps = None,
    settings: o.Set = None,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Compare settings across seeds; write a table and a plot. Run it again to resume."""
    result = tssl.ablate(
        cache,
        dataset,
        out,
        study=study,
        grid=o.parse_values(grid),
        config=config,
        seeds=o.parse_settings([f"seeds={seeds}"])["seeds"] if seeds else None,
        folds=folds,
        videos=videos,
        jobs=jobs,
        device=device,
        progress=ConsoleProgress(),
        **o.given(preset=preset, steps=steps) | o.ablation_settings(settings),
    )
    if json:
        show_json(asdict(result))
    else:
        tables.show_ablation(result, out)
