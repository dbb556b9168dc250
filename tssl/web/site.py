"""A site is what all routes share: the index, the marks, the jobs, and what those have found."""

import json
import os
import tempfile
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs, quote

from fastapi import HTTPException, Query, Request, Response

from tssl._core.artefact import PathLike, fingerprint, located, read_json
from tssl._core.settings import given
from tssl.cache.reader import FeatureCache, read_spec
from tssl.datasets.marks import MarkTable
from tssl.datasets.table import Row, by_video
from tssl.search.index import VideoIndex
from tssl.web.tasks import Places, rows_of
from tssl.web.worker import Worker

Seconds = Annotated[float | None, Query(ge=0, lt=1e9)]


def answer(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")  # ASCII, whatever a name holds


def parameters(request: Request, name: str) -> list[str]:
    """Return a parameter's values. An id may hold bytes that are no UTF-8, which Starlette would replace."""
    return parse_qs(request.url.query, errors="surrogateescape").get(name, [])


@lru_cache(4)
def _stored_rows(path: Path, changed: int) -> tuple[list[Row], dict[str, list[Row]]]:
    return (rows := rows_of(read_json(path))), by_video(rows)


class Site:
    def __init__(
        self, index: VideoIndex, videos: PathLike | None, dataset: PathLike | None, cache: PathLike | None
    ) -> None:
        self.index, self.worker, self._videos = index, Worker(), videos
        self.scratch = tempfile.TemporaryDirectory(prefix="tssl-")
        path, stored = index.path.resolve(), index.videos
        if cache is not None:
            read_spec(cache := located(cache, "cache"))  # this refuses any other folder
        self.durations = dict(zip(stored.videos, stored.durations, strict=True))
        self.table = MarkTable(Path(dataset or path.with_name("marks.csv")), self.durations)
        home = path.parent if os.access(path.parent, os.W_OK) else Path(self.scratch.name)
        self.report = path.with_name("report.html")
        self.places = Places(
            path,
            index.find_cache() if cache is None else Path(cache).absolute(),
            self.table.path,
            home / f"{path.name}-workbench",
            fingerprint([stored.key, stored.crc32]),
        )

    def close(self) -> None:
        self.worker.close()
        self.scratch.cleanup()

    @cached_property
    def cache(self) -> FeatureCache:
        return self.places.open_cache()

    def checked(self, video: str) -> str:
        """Refuse any name but an indexed id, since a search would take it for a path."""
        if video not in self.index:
            raise HTTPException(404, f"the index has no video {video!r}")
        return video

    def video(self, request: Request) -> str:
        if not (videos := parameters(request, "video")):
            raise HTTPException(404, "name one of the index's videos with video=")
        return self.checked(videos[0])

    def path(self, video: str) -> Path:
        return self.index.source(video) if self._videos is None else Path(self._videos, video).absolute()

    def described(self, video: str, **more: Any) -> dict[str, Any]:
        """Return a video as the API gives it. `key` is its id as it stands in a URL."""
        key = quote(video, errors="surrogateescape")
        return {"video": video, "key": key, "duration": self.durations[video]} | given(more)

    def row(self, row: Row) -> dict[str, Any]:
        return self.described(row.video, label=row.label, score=row.score, start=row.start, end=row.end)

    def found(self, job: str) -> tuple[list[Row], dict[str, list[Row]]]:
        """Return the rows that a job has stored, if it has run: all of them, and those of each video."""
        path = self.places.result(job)
        return _stored_rows(path, path.stat().st_mtime_ns) if path.exists() else ([], {})
