"""The commands that make and keep a cache."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import tssl

from . import options as o
from . import tables
from .console import ConsoleProgress, show_json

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
    device: o.Device = "auto",
) -> None:
    """Embed every frame with a frozen encoder. A rerun does only what is new, changed or failed."""
    tokens = o.given(encoder=encoder, image_size=image_size, views=views, frame_step=frame_step, fps=fps)
    tokens |= o.given(fit=fit, precision=precision, decoder=decoder, seed=seed)
    result = tssl.extract(videos, out, like=like, device=device, progress=ConsoleProgress(), **tokens)
    tables.show_extraction(result)
    o.exit_if_skipped(result.skipped)


@app.command()
def info(cache: o.Cache, json: o.Json = False) -> None:
    """Show what a cache holds, and how it was made."""
    (show_json if json else tables.show_info)(tssl.FeatureCache.open(cache).info())
