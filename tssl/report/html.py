"""These are the parts of a page that is one file and loads nothing."""

import base64
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

import numpy as np

from tssl._core.artefact import PathLike, write_file
from tssl._core.errors import TsslError, VideoError
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.video import previews
from tssl.video.isolation import isolated_call

_START = '<!doctype html>\n<meta name="generator" content="tssl">'
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } img { max-width: 100% } small { color: #666 }
th, td { padding: 4px 12px; text-align: right; border-bottom: 1px solid #ddd }
:is(th, td):first-child { text-align: left }
.near { width: 100%; table-layout: fixed } .near :is(th, td) { text-align: left; vertical-align: top }
figure { margin: 4px 0 8px; padding-left: 6px; border-left: 4px solid #ccc }
figcaption { font-size: 12px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.gallery figure { display: inline-block; width: 362px; margin-right: 6px }
.summary { padding: 1px 1em; border-left: 4px solid #2a6fd6; background: #f2f6fd; font-size: 16px }
.wide { overflow-x: auto } .near { min-width: 720px } figure { max-width: 100%; box-sizing: border-box }
p, h1 { overflow-wrap: anywhere }
.same { border-color: #2a8f4a } .other { border-color: #d9534f }
"""


def check_target(path: PathLike) -> None:
    if Path(path).exists():
        with open(path, "rb") as file:
            if file.read(len(_START)) != _START.encode():
                raise TsslError(f"{path} exists and is not a tssl report; move it, or choose another name")


def image(data: bytes, kind: str, alt: str) -> str:
    return f'<img alt="{alt}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


def table(header: Iterable[str], rows: Iterable[Iterable[str]], style: str = "") -> str:
    """Return an HTML table. The header is escaped here, but the cells must be HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    names = "".join(f"<th>{escape(name)}</th>" for name in header)
    return f'<div class="wide"><table class="{style}"><tr>{names}</tr>{body}</table></div>'


def figure(picture: str, text: str, style: str = "") -> str:
    caption = f'<figcaption title="{escape(text)}">{escape(text)}</figcaption>'
    return f'<figure class="{style}">{picture}{caption}</figure>'


def strips(cache: FeatureCache, rows: Iterable[Row]) -> dict[Row, str]:
    """Return a picture of the first, the middle and the last frame of each row's video or interval."""

    def strip(row: Row) -> str:
        start, end = np.minimum(row.span, cache.timestamps(row.video)[-1]).tolist()
        times = [start, (start + end) / 2, end]
        try:
            return image(
                isolated_call(previews.poster, cache.source(row.video), times, 120), "jpeg", "three frames"
            )
        except VideoError:
            return "<small>No picture: the video has moved, or its tokens were imported.</small>"

    with ThreadPoolExecutor(worker_count(DECODER_BYTES)) as pool:
        return dict(zip(rows := set(rows), pool.map(strip, rows), strict=True))


def write_page(path: PathLike, title: str, parts: Iterable[str]) -> None:
    start = f'{_START}<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    start += f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_file(Path(path), "\n".join([start, *parts]).encode(errors="backslashreplace"))
