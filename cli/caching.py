"""These commands make a cache and keep it in order."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import tssl
from tssl._core.launch import under_torchrun

from . import console, tables
from . import options as o
from .command import Keywords, command
from .console import say, show_json
from .options import flag, option


@command(*o.TOKENS, o.Device)
def extract(
    keywords: Keywords,
    videos: o.Videos,
    out: Annotated[Path, option("The cache to create, or to bring up to date.")],
    seed: Annotated[int | None, option("The seed of the augmented views.", "0")] = None,
    like: Annotated[Path | None, option("Take every setting, and the int8 model, from this cache.")] = None,
    shard: Annotated[str | None, option("Do share I of N, counted from 0.", metavar="I/N")] = None,
) -> object:
    """Store the tokens and the motion of videos. A rerun does only what is new, changed or failed."""
    console.speak_on_every_rank()
    tables.show_extraction(result := tssl.extract(**keywords))
    return not under_torchrun() and result.faults  # torchrun stops the other ranks at any exit code but 0


@command()
def info(_: Keywords, cache: o.Cache, json: o.Json = False) -> None:
    """Show what a cache holds, and how it was made."""
    (show_json if json else tables.show_info)(tssl.FeatureCache.open(cache).info())


@command()
def verify(keywords: Keywords, cache: o.Cache, json: o.Json = False) -> None:
    """Check every checksum of a cache. The next `tssl extract` redoes what is damaged."""
    result = tssl.verify(**keywords)
    if json:
        show_json(vars(result))
    elif result.sound:
        say(f"{cache}: all {result.videos:,} videos are sound.")
    else:
        for name in (*(f"part {part}" for part in result.damaged_parts), *result.damaged):
            say(f"Damaged: {name}")
        say("Run `tssl extract` (or `tssl import`) again to redo them.")
    if not result.sound:
        raise typer.Exit(1)


@command()
def drop(
    _: Keywords,
    cache: o.Cache,
    videos: Annotated[list[str] | None, Argument(help="The ids of the videos.")] = None,
    missing: Annotated[bool, flag("--missing", "Drop every video whose source is gone.")] = False,
) -> None:
    """Take videos out of a cache. `tssl index` then follows, and `tssl compact` frees their space."""
    if not videos and not missing:
        raise typer.BadParameter("give the ids to drop, or --missing")
    say(f"{cache}: {len(tssl.drop(cache, videos or (), missing=missing)):,} dropped.")


@command()
def compact(keywords: Keywords, cache: o.Cache) -> None:
    """Join a cache's small parts, and free the space of dropped and replaced tokens."""
    infos = tssl.FeatureCache.open(cache).info(), tssl.compact(**keywords).info()
    before, after = (f"{info['parts']:,} parts of {info['bytes'] / 1e6:,.1f} MB" for info in infos)
    say(f"{cache}: {before}, now {after}")


@command(o.Device)
def export(
    keywords: Keywords,
    cache: o.Cache,
    out: Annotated[Path, option("A file that ends in .h5, .npz, .npy or .parquet.")],
    head: o.Head = None,
    feature: Annotated[
        str | None,
        option("tokens, static, drift, temporal or fused.", "tokens for .h5 without a head, else fused"),
    ] = None,
    moments: Annotated[bool, flag("--moments", "Write a vector for each window, with its times.")] = False,
    overwrite: o.Replace = False,
) -> None:
    """Write frame tokens, or a vector for each video, for other tools."""
    say(f"Written to {tssl.export(**keywords)}.")


@command()
def import_(
    keywords: Keywords,
    source: Annotated[
        Path, Argument(help="An HDF5 file of videos, or a folder with a .npy or .h5 for each.")
    ],
    out: Annotated[Path, option("The cache to create, or to add to.")],
    fps: Annotated[float, option("Features per second, where they have no timestamps.")] = 25.0,
    key: Annotated[str | None, option("The name of the features, if a video has several arrays.")] = None,
    name: Annotated[str, option("What made the features. A head serves one name.")] = "imported",
) -> object:
    """Make a cache from per-frame features that you already have."""
    tables.show_extraction(result := tssl.import_features(**keywords), "imported")
    return result.skipped
