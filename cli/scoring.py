"""The commands that evaluate."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import tssl
from tssl.ablation.studies import STUDIES

from . import options as o
from . import tables
from .console import ConsoleProgress, show_json

app = typer.Typer()


@app.command()
def evaluate(
    cache: o.Cache,
    dataset: Annotated[Path, Option(help="A CSV with video, label, and split or group.")],
    head: o.Head = None,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Score static, drift, temporal and fused features by retrieval and a linear probe."""
    scores = tssl.evaluate(cache, dataset, head, device=device, progress=ConsoleProgress())
    (show_json if json else tables.show_scores)(scores)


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
    videos: Annotated[
        Path | None, Option(help="Where the videos are, if a study extracts and they moved.")
    ] = None,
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
