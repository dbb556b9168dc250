"""These commands index and search."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter

import tssl
from tssl._core.artefact import check_replaceable, located, write_file
from tssl._core.settings import given
from tssl.datasets.table import Row, table_bytes

from . import options as o
from . import tables
from .command import Keywords, command
from .console import say, show_json, warn
from .options import flag, option


@command(o.Device)
def index(
    keywords: Keywords,
    cache: o.Cache,
    out: Annotated[Path, option("The index to create, or to bring up to date.")],
    head: o.Head = None,
    window: Annotated[float | None, option("The seconds of a moment; 0 for none.", "2")] = None,
    recall: Annotated[float | None, option("Recall@10 of a large index.", "0.95")] = None,
    exact: Annotated[bool | None, flag("--exact/--no-exact", "Search exactly at any size.")] = None,
    rebuild: Annotated[bool, flag("--rebuild", "Start again, instead of adding and removing.")] = False,
) -> None:
    """Index a cache's videos and moments. Run it again to follow the cache's changes."""
    keywords["out"] = located(out, "index")
    built = tssl.build_index(**keywords)
    moments = f" and {len(built.moments.store):,} moments" if built.window else ""
    say(f"{built.path}: {len(built):,} videos{moments}.")


@command(o.Device)
def retrieve(
    keywords: Keywords,
    index: o.Index,
    queries: Annotated[
        list[str] | None, Argument(metavar="[QUERY]...", help="Indexed ids, or any videos or images.")
    ] = None,
    text: Annotated[
        str | None, option("Search by these words. Any QUERY is then an example of them.")
    ] = None,
    like: Annotated[list[str] | None, option("One more example of what is wanted.", False)] = None,
    unlike: Annotated[list[str] | None, option("An example of what is not wanted.", False, "--not")] = None,
    k: Annotated[int, flag("-k", "How many neighbours.")] = 10,
    start: Annotated[float | None, option("Use the query from this second on.")] = None,
    end: Annotated[float | None, option("Use the query up to this second.")] = None,
    every: Annotated[bool, flag("--all", "Find every moment that is like it, instead of -k.")] = False,
    within: Annotated[str | None, option("Look in this indexed video alone.")] = None,
    moments: Annotated[
        bool | None, option("What to find.", "moments for a range or an image", "--moments/--whole")
    ] = None,
    motion: Annotated[float | None, option("From 0 (appearance) to 1 (motion).", "the index's")] = None,
    out: Annotated[Path | None, option("Also write the hits as a table, with the query as label.")] = None,
    overwrite: o.Replace = False,
    json: o.Json = False,
) -> None:
    """List the videos or moments that are nearest to an example, or that match words."""
    if text is None and not queries:
        raise BadParameter("give a video, an image or an id, or --text")
    if not queries and (start, end) != (None, None):
        raise BadParameter("--start and --end are times in an example; give one, or use --within")
    opened = tssl.VideoIndex.open(index, device=keywords["device"], progress=keywords["progress"])
    requests = [tssl.Query(query, start, end) for query in queries or ()]
    how: Keywords = {"k": None if every else k, "within": within, "moments": moments, "motion": motion}
    how |= {"like": [*(like or ()), *(() if text is None else requests)], "unlike": unlike or ()}
    if text is None:
        found = dict(zip(queries or (), opened.retrieve_many(requests, **how), strict=True))
    else:
        from tssl.search.words import MATCH

        found = {text: opened.retrieve_text(text, **how)}
        if not any(hit.score >= MATCH for hit in found[text]):
            warn(f"Nothing here matches those words: every score is under {MATCH}.")
    if out:
        rows = [Row(label=query, **vars(hit)) for query, hits in found.items() for hit in hits]
        check_replaceable(out, overwrite, table := table_bytes(rows, "video", "label", "score"))
        write_file(out, table)
    several = text is None and len(requests) > 1
    if json:
        lists = {query: [given(vars(hit)) for hit in hits] for query, hits in found.items()}
        return show_json(lists if several else lists.popitem()[1])
    for query, hits in found.items():
        if several:
            say(query, "bold")
        tables.show_hits(hits)


@command()
def duplicates(
    keywords: Keywords,
    cache: o.Cache,
    dataset: Annotated[Path | None, option("A table: mark the pairs that leak across its splits.")] = None,
    threshold: Annotated[float | None, option("The lowest score of a pair.", "0.5")] = None,
    parts: Annotated[bool, flag("--parts", "Also list pairs that share only a part.")] = False,
    json: o.Json = False,
) -> None:
    """Find copies and excerpts, however they were encoded, resized, mirrored or darkened."""
    keywords["parts"] = parts or not json  # a program may delete what is listed, so it must ask for those
    pairs = tssl.find_duplicates(**keywords)
    if json:
        return show_json(list(map(vars, pairs)))
    tables.show_duplicates(pairs, parts, dataset is not None)


@command(o.Device)
def serve(
    keywords: Keywords,
    index: o.Index = Path("out/index"),
    port: Annotated[int, option("On 127.0.0.1; 0 takes any that is free.")] = 8000,
    videos: o.MovedVideos = None,
    dataset: Annotated[Path | None, option("The table of your marks.", "marks.csv beside the index")] = None,
    cache: Annotated[Path | None, option("The index's cache, if it has moved.")] = None,
) -> None:
    """Watch, search, map and label in a web page, with a JSON API."""
    tssl.serve(**keywords)
