"""The commands that index and search."""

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
    window: Annotated[
        float | None, Option(help="The seconds of a moment; 0 for none.", show_default="2")
    ] = None,
    recall: Annotated[float | None, Option(help="Recall@10 of a large index.", show_default="0.95")] = None,
    exact: Annotated[bool | None, Option("--exact/--no-exact", help="Search exactly at any size.")] = None,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Start again, instead of adding and removing.")
    ] = False,
    device: o.Device = "auto",
) -> None:
    """Index a cache's videos and moments. Run it again to follow the cache's changes."""
    options = o.given(window=window, recall=recall, exact=exact, rebuild=rebuild)
    built = tssl.build_index(cache, out, head, device=device, progress=ConsoleProgress(), **options)
    moments = f" and {len(built.moments.store):,} moments" if built.window else ""
    say(f"{built.path}: {len(built):,} videos{moments}.")


@app.command()
def retrieve(
    queries: Annotated[list[str], Argument(metavar="QUERY...", help="Indexed ids, or any videos or images.")],
    index: o.Index,
    k: Annotated[int, Option("-k", help="How many neighbours.")] = 10,
    start: Annotated[float | None, Option(help="Use the query from this second on.")] = None,
    end: Annotated[float | None, Option(help="Use the query up to this second.")] = None,
    moments: Annotated[
        bool | None,
        Option("--moments/--whole", help="What to find.", show_default="moments for a range or an image"),
    ] = None,
    motion: Annotated[
        float | None,
        Option(help="From 0 (appearance alone) to 1 (motion alone).", show_default="the index's"),
    ] = None,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """List the nearest videos or moments, with their cosines."""
    opened = tssl.VideoIndex.open(index, device=device, progress=ConsoleProgress())
    found = opened.retrieve_many(
        [tssl.Query(query, start, end) for query in queries], k, moments=moments, motion=motion
    )
    if json:
        lists = [[o.given(**vars(hit)) for hit in hits] for hits in found]
        return show_json(lists[0] if len(queries) == 1 else dict(zip(queries, lists, strict=True)))
    for query, hits in zip(queries, found, strict=True):
        if len(queries) > 1:
            say(query, "bold")
        tables.show_hits(hits)


@app.command()
def duplicates(
    cache: o.Cache,
    dataset: Annotated[
        Path | None, Option(help="A table: mark the pairs that leak across its splits.")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="The lowest score of a pair.", show_default="0.18")
    ] = None,
    json: o.Json = False,
) -> None:
    """Find re-encoded, rescaled and trimmed copies."""
    pairs = tssl.find_duplicates(cache, dataset, progress=ConsoleProgress(), **o.given(threshold=threshold))
    if json:
        return show_json(list(map(vars, pairs)))
    for pair in pairs:
        say(
            f"{pair.score:.2f}  {pair.video}  =  {pair.other} from {pair.offset:.1f} s"
            + f"  LEAK {pair.leak}" * bool(pair.leak)
        )
    leaks = f", of which {sum(bool(pair.leak) for pair in pairs):,} leak across splits" if dataset else ""
    say(f"{len(pairs):,} pairs{leaks}.")


@app.command()
def serve(
    index: Annotated[Path, Option(help="A folder made by `tssl index`.")] = Path("out/index"),
    port: Annotated[int, Option(help="On 127.0.0.1; 0 takes any that is free.")] = 8000,
    videos: o.MovedVideos = None,
    device: o.Device = "auto",
) -> None:
    """Browse and search in a web page, with a JSON API."""
    tssl.serve(index, port=port, videos=videos, device=device, progress=ConsoleProgress())
