"""The commands that index and search."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tssl

from . import options as o
from . import tables
from .console import ConsoleProgress, say, show_json

app = typer.Typer()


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
