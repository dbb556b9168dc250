"""The commands. Each calls one function of `tssl`, whose slow imports wait until it is used."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import tssl
from tssl.ablation.studies import STUDIES
from tssl.errors import SettingError, TsslError

from . import options as o
from . import tables
from .console import ConsoleProgress, say, show_json, warn

if TYPE_CHECKING:
    from tssl.cache.extract import Extraction
    from tssl.pipeline import Run

FAILED, WRONG_USAGE, SKIPPED = 1, 2, 3

app = typer.Typer(
    help="Self-supervised video representations: cache frame tokens, train a temporal head, search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _exit_if_skipped(extraction: "Extraction") -> None:
    if extraction.skipped:
        raise typer.Exit(SKIPPED)


def _show_run(result: "Run") -> None:
    tables.show_extraction(result.extraction)
    tables.show_head(result.head)
    if result.scores:
        tables.show_scores(result.scores)
    say(
        "Next: "
        + shlex.join(["tssl", "retrieve", result.index.video_ids[0], "--index", str(result.index.path)])
    )
    _exit_if_skipped(result.extraction)


@app.command()
def demo(
    out: Annotated[Path, Option(help="The folder for the clips and the results.")] = Path("tssl-demo"),
    encoder: o.Encoder = None,
    device: o.Device = "auto",
) -> None:
    """Run everything on synthetic clips whose classes differ only in motion."""
    _show_run(tssl.demo(out, encoder=encoder, device=device, progress=ConsoleProgress()))
    say("These scores are for synthetic clips. Try `tssl run` on your own videos.")


@app.command()
def run(
    videos: o.Videos,
    out: Annotated[Path, Option(help="The folder for the cache, the head and the index.")],
    dataset: Annotated[Path | None, Option(help="A table: train on its train rows, then evaluate.")] = None,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    views: o.Views = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    fit: o.FitOption = None,
    precision: o.PrecisionOption = None,
    decoder: o.DecoderOption = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Extract, train, index and, given a table, evaluate. Run it again to resume."""
    tokens = o.given(encoder=encoder, image_size=image_size, views=views, frame_step=frame_step, fps=fps)
    tokens |= o.given(fit=fit, precision=precision, decoder=decoder)
    result = tssl.run(
        videos,
        out,
        dataset=dataset,
        overwrite=overwrite,
        tensorboard=tensorboard,
        device=device,
        progress=ConsoleProgress(),
        **tokens | o.training(preset, steps, seed, settings),
    )
    _show_run(result)


@app.command()
def extract(
    videos: o.Videos,
    out: Annotated[Path, Option(help="The cache to create, or to bring up to date.")],
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    views: o.Views = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    fit: o.FitOption = None,
    precision: o.PrecisionOption = None,
    decoder: o.DecoderOption = None,
    seed: Annotated[int | None, Option(help="The seed of the augmented views.", show_default="0")] = None,
    like: Annotated[
        Path | None, Option(help="Take every setting, and the int8 model, from this cache.")
    ] = None,
    device: o.Device = "auto",
) -> None:
    """Embed every frame with a frozen encoder. A rerun does only what is new, changed or failed."""
    tokens = o.given(encoder=encoder, image_size=image_size, views=views, frame_step=frame_step, fps=fps)
    tokens |= o.given(fit=fit, precision=precision, decoder=decoder, seed=seed)
    result = tssl.extract(videos, out, like=like, device=device, progress=ConsoleProgress(), **tokens)
    tables.show_extraction(result)
    _exit_if_skipped(result)


@app.command()
def info(cache: o.Cache, json: o.Json = False) -> None:
    """Show what a cache holds, and how it was made."""
    (show_json if json else tables.show_info)(tssl.FeatureCache.open(cache).info())


@app.command()
def pretrain_temporal(
    cache: o.Cache,
    out: Annotated[Path, Option(help="The folder for the head.")],
    dataset: Annotated[Path | None, Option(help="A table: use only its train rows, and no label.")] = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Train the temporal head on cached tokens. Run it again to resume."""
    head = tssl.pretrain_temporal(
        cache,
        out,
        dataset=dataset,
        overwrite=overwrite,
        tensorboard=tensorboard,
        device=device,
        progress=ConsoleProgress(),
        **o.training(preset, steps, seed, settings),
    )
    tables.show_head(head)


@app.command()
def index(
    cache: o.Cache,
    out: Annotated[Path, Option(help="The index to create, or to bring up to date.")],
    head: o.Head = None,
    device: o.Device = "auto",
) -> None:
    """Build a search index of a cache's videos."""
    built = tssl.build_index(cache, out, head, device=device, progress=ConsoleProgress())
    say(f"{built.path}: {len(built):,} videos.")


@app.command()
def retrieve(
    query: Annotated[str, Argument(help="The id of an indexed video, or the path of any video.")],
    index: Annotated[Path, Option(help="A folder made by `tssl index`.")],
    k: Annotated[int, Option("-k", help="How many neighbours.")] = 10,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """List a video's nearest neighbours, with their cosines."""
    hits = tssl.retrieve(query, index, k, device=device, progress=ConsoleProgress())
    if json:
        show_json([asdict(hit) for hit in hits])
    else:
        tables.show_hits(hits)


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


def main() -> None:
    try:
        app()
    except TsslError as error:
        warn(f"Error: {error}", "red")
        sys.exit(WRONG_USAGE if isinstance(error, SettingError) else FAILED)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        warn(f"Error: {place}{error.strerror or error}; check the path, its rights and the free space", "red")
        sys.exit(FAILED)
