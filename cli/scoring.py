"""These commands evaluate."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

import tssl
from tssl.ablation.studies import STUDIES
from tssl.datasets.convert import READERS

from . import options as o
from . import tables
from .command import Keywords, command, parse_settings, parse_values
from .console import say, show_json, warn
from .options import flag, option


def _ablation_settings() -> list[str]:
    from tssl.ablation.plan import SETTING_NAMES

    return SETTING_NAMES


@command()
def dataset(
    keywords: Keywords,
    name: Annotated[str, Argument(help=f"One of {', '.join(READERS)}.")],
    annotations: Annotated[Path, Argument(help="The official files or their folder; or the videos' folder.")],
    out: Annotated[Path, option("The CSV to write.")],
    split: Annotated[int, option("Which of the three splits of UCF101, HMDB51 or JHMDB.")] = 1,
    overwrite: o.Replace = False,
) -> None:
    """Turn a data set's own annotations into a dataset table."""
    table = tssl.make_table(**keywords)
    counts = (f"{count:,} {split or 'rows to cross-validate'}" for split, count in table.splits.items())
    say(f"{out}: {', '.join(counts)}; {len(table.labels):,} labels.")


@command(o.Device)
def evaluate(
    keywords: Keywords,
    cache: o.Cache,
    dataset: o.Table,
    head: o.Head = None,
    report: Annotated[Path | None, option("The HTML report.", "tssl-report.html; none with --json")] = None,
    background: o.Background = False,
    per_class: Annotated[bool, flag("--per-class", "Also list each class's scores.")] = False,
    json: o.Json = False,
) -> None:
    """Score static, drift, temporal and fused features by retrieval and a probe, or as timelines."""
    del keywords["per_class"]
    keywords["report"] = report = report or (None if json else Path("tssl-report.html"))
    (show_json if json else tables.show_scores)(scores := tssl.evaluate(**keywords))
    if per_class and not json:
        tables.show_classes(scores)
    if report:
        warn(f"The report is {report}.")


@command(o.Device)
def robustness(
    keywords: Keywords,
    cache: o.Cache,
    dataset: o.Table,
    head: o.Head = None,
    out: Annotated[Path, option("The folder for the perturbed caches.")] = Path("robustness"),
    kinds: Annotated[list[str] | None, option("translation, gaussian or jpeg.", "all", "--kind")] = None,
    severities: Annotated[list[int] | None, option("From 1 to 5.", "3", "--severity")] = None,
    videos: o.MovedVideos = None,
    json: o.Json = False,
) -> None:
    """Score retrieval under per-frame translation, noise and JPEG. Each is an extraction of view 0."""
    (show_json if json else tables.show_robustness)(tssl.robustness(**keywords))


@command(o.Recipe, o.Changes, o.Device, settings=_ablation_settings)
def ablate(
    keywords: Keywords,
    cache: o.Cache,
    dataset: Annotated[list[Path], option("A table. Several are averaged, with a head for each.")],
    out: Annotated[Path, option("The folder for results and shared work.")] = Path("ablation"),
    study: Annotated[str | None, option(f"A named study: {', '.join(STUDIES)}.")] = None,
    grid: Annotated[list[str] | None, option("Values to try, as in layers=1,3.", metavar="NAME=A,B")] = None,
    config: Annotated[Path | None, option("A TOML file of variants, a grid and seeds.")] = None,
    seeds: Annotated[str | None, option("A number of seeds, or a list.", "3", metavar="N|A,B")] = None,
    folds: Annotated[int | None, option("Cross-validate on the train rows; test rows stay unread.")] = None,
    videos: o.MovedVideos = None,
    jobs: Annotated[int | None, option("Runs at a time.", "one per core", min=1)] = None,
    json: o.Json = False,
) -> None:
    """Compare settings across seeds; write a table and a plot. Run it again to resume."""
    keywords |= {"grid": parse_values(grid)} | parse_settings([f"seeds={seeds}"] if seeds else [])
    result = tssl.ablate(**keywords)
    show_json(asdict(result)) if json else tables.show_ablation(result, out)
