"""These routes read and change the marks, and give what is known of each moment of a video."""

from collections import Counter
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Query, Request, Response

from tssl._core.errors import SettingError, TsslError
from tssl.datasets.marks import Conflict, Mark, unreviewed
from tssl.datasets.table import Row, table_bytes
from tssl.web import tasks
from tssl.web.site import Site, answer, parameters

Marks = Annotated[list[Mark], Body(default_factory=list, max_length=200_000, embed=True)]


def _plain(marks: Any) -> list[dict[str, Any]]:
    return list(map(vars, marks))


def _intervals(rows: list[Row]) -> list[dict[str, Any]]:
    return [{"label": row.label, "start": row.start, "end": row.end, "score": row.score} for row in rows]


def routes(site: Site) -> APIRouter:
    router, table = APIRouter(), site.table

    @router.get("/marks")
    def marks(request: Request) -> Response:
        """Sum the table up and, given a `video`, list its marks."""
        found = table.marks()
        labels = Counter(mark.label for own in found.values() for mark in own)
        own = found.get(site.video(request), []) if parameters(request, "video") else []
        about = {"table": str(table.path), "videos": len(found), "labels": list(labels.items())}
        return answer(about | {"marks": _plain(own), "missing": _plain(table.missing())})

    @router.post("/marks")
    def change(remove: Marks, add: Marks, over: Marks, forget: Marks) -> Response:
        """The answer comes once the change is on disk."""
        try:
            if forget:
                table.forget(forget)
            removed, added = table.change(remove, add, over)
        except SettingError, Conflict:
            raise
        except TsslError as error:  # the file is at fault and not the change, so the page tries it again
            raise HTTPException(503, str(error)) from None
        if site.places.cache and "prepare" not in site.worker.jobs:
            site.worker.start("prepare", tasks.prepare)
        return answer({"removed": _plain(removed), "added": _plain(added)})

    @router.get("/tracks")
    def tracks(request: Request) -> Response:
        from tssl.labelling.idle import idle_rows

        video = site.video(request)
        found = {"phases": site.found("discover")[1], "predictions": site.found("fit")[1]}
        rows = {
            name: sorted(by_video.get(video, []), key=lambda r: r.span) for name, by_video in found.items()
        }
        try:
            rows["idle"] = idle_rows(site.cache, video, site.durations[video])
        except TsslError:  # without its cache, a video still plays
            rows["idle"] = []
        return answer({name: _intervals(own) for name, own in rows.items()})

    @router.get("/suggestions")
    def suggestions(request: Request, limit: Annotated[int | None, Query(ge=1)] = None) -> Response:
        """List the latest fit's labels that no mark covers yet, the least certain first."""
        rows, by_video = site.found("fit")
        rows = by_video.get(site.video(request), []) if parameters(request, "video") else rows
        known = (row for row in rows if row.video in site.index and row.label)
        return answer(list(map(site.row, islice(unreviewed(known, table.marks()), limit))))

    @router.get("/predictions")
    def predictions() -> Response:
        rows = sorted(site.found("fit")[0], key=lambda row: (row.video, row.span))
        return Response(table_bytes(rows, "video", "label"), media_type="text/csv")

    return router
