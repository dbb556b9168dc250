"""The commands that make and keep a cache."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tssl
from tssl._core.launch import under_torchrun

from . import console, tables
from . import options as o
from .console import ConsoleProgress, say, show_json

app = typer.Typer()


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
    shard: Annotated[str | None, Option(metavar="I/N", help="Do share I of N, counted from 0.")] = None,
    device: o.Device = "auto",
) -> None:
    """Embed every frame with a frozen encoder. A rerun does only what is new, changed or failed."""
    console.speak_on_every_rank()
    tokens = o.given(encoder=encoder, image_size=image_size, views=views, frame_step=frame_step, fps=fps)
    tokens |= o.given(fit=fit, precision=precision, decoder=decoder, seed=seed)
    result = tssl.extract(
        videos, out, like=like, shard=shard, device=device, progress=ConsoleProgress(), **tokens
    )
    tables.show_extraction(result)
    if not under_torchrun():  # which would stop the other ranks at any exit code but 0
        o.exit_if_skipped(result.skipped)


@app.command()
def info(cache: o.Cache, json: o.Json = False) -> None:
    """Show what a cache holds, and how it was made."""
    (show_json if json else tables.show_info)(tssl.FeatureCache.open(cache).info())


@app.command()
def verify(cache: o.Cache, json: o.Json = False) -> None:
    """Check every checksum of a cache. The next `tssl extract` redoes what is damaged."""
    result = tssl.verify(cache, progress=ConsoleProgress())
    if json:
        show_json(vars(result))
    elif result.sound:
        say(f"{cache}: all {result.videos:,} videos are sound.")
    else:
        for name in (*(f"part {part}" for part in result.damaged_parts), *result.damaged):
            say(f"Damaged: {name}")
        say("Run `tssl extract` (or `tssl import`) again to redo them.")
    raise typer.Exit(0 if result.sound else 1)


@app.command()
def drop(
    cache: o.Cache,
    videos: Annotated[list[str] | None, Argument(help="The ids of the videos.")] = None,
    missing: Annotated[bool, Option("--missing", help="Drop every video whose source is gone.")] = False,
) -> None:
    """Take videos out of a cache. `tssl index` then follows, and `tssl compact` frees their space."""
    if not videos and not missing:
        raise typer.BadParameter("give the ids to drop, or --missing")
    say(f"{cache}: {len(tssl.drop(cache, videos or (), missing=missing)):,} dropped.")


@app.command()
def compact(cache: o.Cache) -> None:
    """Join a cache's small parts, and free the space of dropped and replaced tokens."""
    opened = tssl.FeatureCache.open(cache)
    before, after = opened.info(), tssl.compact(opened, progress=ConsoleProgress()).info()
    say(
        f"{cache}: "
        + ", now ".join(f"{one['parts']:,} parts of {one['bytes'] / 1e6:,.1f} MB" for one in (before, after))
    )


@app.command()
def export(
    cache: o.Cache,
    out: Annotated[Path, Option(help="A file that ends in .h5, .npz, .npy or .parquet.")],
    head: o.Head = None,
    feature: Annotated[
        str | None,
        Option(
            help="tokens, static, drift, temporal or fused.",
            show_default="tokens for .h5 without a head, else fused",
        ),
    ] = None,
    overwrite: o.Replace = False,
    device: o.Device = "auto",
) -> None:
    """Write frame tokens, or a vector for each video, for other tools."""
    tssl.export(
        cache, out, head, feature=feature, overwrite=overwrite, device=device, progress=ConsoleProgress()
    )
    say(f"Written to {out}.")


@app.command("import")
def import_features(
    source: Annotated[
        Path, Argument(help="An HDF5 file of videos, or a folder with a .npy or .h5 for each.")
    ],
    out: Annotated[Path, Option(help="The cache to create, or to add to.")],
    fps: Annotated[float, Option(help="Features per second, where they have no timestamps.")] = 25.0,
    key: Annotated[
        str | None, Option(help="The name of the features, if a video has several arrays.")
    ] = None,
    name: Annotated[str, Option(help="What made the features. A head serves one name.")] = "imported",
) -> None:
    """Make a cache from per-frame features that you already have."""
    result = tssl.import_features(source, out, fps=fps, key=key, name=name, progress=ConsoleProgress())
    tables.show_extraction(result, "imported")
    o.exit_if_skipped(result.skipped)
