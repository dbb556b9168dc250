"""These commands learn labels, apply them, and find structure without any."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import tssl
from tssl._core.text import some
from tssl.metrics.names import heading

from . import options as o
from .command import Keywords, command
from .console import say, show_json
from .options import option
from .tables import show_table

if TYPE_CHECKING:
    from tssl.datasets.table import Row

_LISTED = 20
VideosOrCache = Annotated[Path, Argument(help="A run or a cache; or videos, as for `tssl extract`.")]


def _interval(row: Row) -> str:
    return row.video + ("" if row.end is None else f"  {row.start:.1f} to {row.end:.1f} s")


def _show_fit(scores: dict[str, Any]) -> None:
    say(f"Cross-validated on {scores['protocol']}, in percent:")
    groups = scores["per_group"] if len(scores["per_group"]) <= _LISTED else {}
    rows = (
        [name, *(f"{v:.1f}" for v in row.values())]
        for name, row in [*groups.items(), ("mean", scores["mean"])]
    )
    show_table(("group", *map(heading, scores["mean"])), rows)
    rows = (
        [c, f"{r['queries']:,}", f"{r['recall']:.1f}", f"{r['precision']:.1f}"]
        for c, r in scores["per_class"].items()
    )
    show_table(("class", "examples", "recall", "precision"), rows)
    if scores["needs_labels"]:
        say(f"More labels would help most for: {some(scores['needs_labels'], 10)}")


@command(o.Device)
def fit(
    keywords: Keywords,
    cache: o.Cache,
    dataset: Annotated[Path, option("A CSV with video and label; for a timeline, start and end too.")],
    out: Annotated[Path, option("The folder for the model.")],
    head: o.Head = None,
    background: o.Background = False,
    folds: Annotated[int, option("Folds that score and calibrate the model; 0 for none.")] = 4,
    seed: o.Seed = 0,
    overwrite: o.Replace = False,
    json: o.Json = False,
) -> None:
    """Learn to label whole videos, or to say what happens when, from a cache and a few labels."""
    model = tssl.fit(**keywords)
    if json:
        return show_json(model.scores)
    if model.scores:
        _show_fit(model.scores)
    else:
        say("With no cross-validation, its scores are not calibrated.")


@command(o.Device)
def classify(
    keywords: Keywords,
    videos: VideosOrCache,
    model: Annotated[Path | None, option("A folder made by `tssl fit` or `tssl finetune`.")] = None,
    labels: Annotated[
        str | None, option("Names to choose from, instead of a model.", metavar="A,B,C")
    ] = None,
    head: Annotated[Path | None, option("With --labels: a head, whose feature improves them.")] = None,
    timeline: Annotated[bool, o.flag("--timeline", "With --labels: label each moment.")] = False,
    text_model: Annotated[str | None, option("With --labels, for videos: a SigLIP or CLIP model.")] = None,
    out: Annotated[Path | None, option("A CSV to write. Correct it, and give it to `tssl fit`.")] = None,
    vtt: Annotated[
        Path | None, option("A folder for timelines as subtitles, such as the videos' own.")
    ] = None,
    ribbons: Annotated[Path | None, option("A PNG of the timelines.")] = None,
    k: Annotated[int, option("How many labels to show for each whole video.", True, "-k", min=1)] = 3,
    overwrite: o.Replace = False,
    json: o.Json = False,
) -> object:
    """Label videos, or each moment of them, with a model or from names alone."""
    del keywords["k"]
    result = tssl.classify(**keywords)
    best = {video: dict(list(ranked.items())[:k]) for video, ranked in result.chances.items()}
    if json:
        columns = "video", "start", "end", "label", "score"
        show_json(best or [{name: getattr(row, name) for name in columns} for row in result.rows])
        return result.skipped
    if out:
        say(f"{out}: {len(result.rows):,} rows.")
    for row in () if out else result.rows:
        say(
            f"{_interval(row)}  "
            + ", ".join(f"{c} {p:.2f}" for c, p in best.get(row.video, {row.label: row.score}).items())
        )
    if out or not best:
        say("The model is least sure of:")
        for row in result.least_sure:
            say(f"  {_interval(row)}  {row.label} {row.score:.2f}")
    return result.skipped


@command(o.Device)
def discover(
    keywords: Keywords,
    cache: o.Cache,
    out: Annotated[Path, option("The folder for the tables and the page.")],
    head: o.Head = None,
    clusters: Annotated[
        int | None, option("How many phases, and clusters of videos.", "8, and as many as fit")
    ] = None,
    seed: o.Seed = 0,
    overwrite: o.Replace = False,
) -> None:
    """Without labels, find recurring phases, idle time, clusters of videos, and the odd ones."""
    found = tssl.discover(**keywords)
    for label, (example, *_) in found.examples.items():
        say(f"{label}: for example {_interval(example)}")
    idle = sum(row.span[1] - row.span[0] for row in found.idle)
    say(f"{len(found.idle):,} idle stretches, {idle:,.0f} s in all.")
    say(f"{max(facts.cluster for facts in found.videos):,} clusters of videos. The oddest videos:")
    for facts in found.oddest[:3]:
        say(f"  {facts.video}: {facts.outlier:.1f} standard deviations in its {facts.reason}")
    say(f"phases.csv, idle.csv and videos.csv are in {out}. Look at {out / 'report.html'}.")


@command()
def cut(
    keywords: Keywords,
    videos: VideosOrCache,
    dataset: Annotated[Path, option("A CSV with video, start and end.")],
    out: Annotated[Path, option("The folder for the clips.")],
) -> object:
    """Write a clip file for each interval of a table."""
    result = tssl.cut(**keywords)
    say(f"{out}: {len(result.rows):,} clips, which clips.csv lists; {len(result.skipped):,} skipped.")
    return result.skipped
