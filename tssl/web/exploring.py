"""These routes run the slow jobs, give the map and the duplicates, and save lists."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Body, HTTPException, Response
from fastapi.responses import FileResponse

from tssl._core.artefact import fingerprint, is_kind, read_json
from tssl._core.errors import SettingError
from tssl.datasets.table import Row, table_bytes
from tssl.web import tasks
from tssl.web.site import Site, answer

MAX_CLIPS = 5000
JobName = Literal["fit", "discover", "duplicates", "map"]


@dataclass(frozen=True)
class Listed:
    key: str
    label: str = ""
    start: float | None = None
    end: float | None = None
    score: float | None = None


Items = Annotated[list[Listed | int], Body(max_length=2_000_000)]  # a number is a position on the map


def routes(site: Site) -> APIRouter:
    router, places, worker, ids = APIRouter(), site.places, site.worker, site.index.video_ids

    def rows_of(items: list[Listed | int]) -> list[Row]:
        def row(item: Listed | int, line: int) -> Row:
            if isinstance(item, int):
                return Row(ids[item] if 0 <= item < len(ids) else site.checked(str(item)), line=line)
            video = site.checked(unquote(item.key, errors="surrogateescape"))
            return Row(video, item.label, start=item.start, end=item.end, score=item.score, line=line)

        return list(map(row, items, range(1, len(items) + 1), strict=True))

    def stored(name: str) -> Path:
        return places.result(name, ".bin" if name == "map" else ".json")

    @router.get("/jobs/{name}")
    def state(name: str) -> Response:
        if job := worker.jobs.get(name):
            return answer(vars(job))
        return answer({"state": "done" if name.isalpha() and stored(name).exists() else "new"})

    @router.post("/jobs/{name}")
    def start(name: JobName, background: bool = False) -> Response:
        task = {
            "fit": tasks.fit,
            "discover": tasks.discover,
            "duplicates": tasks.duplicates,
            "map": tasks.atlas,
        }
        return answer(vars(worker.start(name, task[name], places, *[background] * (name == "fit"))))  # type: ignore[arg-type]

    @router.delete("/jobs/{name}")
    def stop(name: str) -> Response:
        worker.stop(name)
        return state(name)

    @router.get("/map")
    def points() -> Response:
        if not stored("map").exists():
            raise HTTPException(404, "the map is not made yet")
        return FileResponse(stored("map"), media_type="application/octet-stream")

    @router.get("/map/labels")
    def labels() -> Response:
        """Give each video the label that covers most of it, by its marks or else by the latest fit."""
        found: dict[str, str] = {}
        for source in (site.found("fit")[1], site.table.marks()):
            for video, own in source.items():
                seconds = dict.fromkeys((row.label for row in own), 0.0)
                for row in own:
                    seconds[row.label] += (row.end or 0) - (row.start or 0)
                found[video] = max(seconds, key=seconds.__getitem__)
        numbers = {name: number for number, name in enumerate(sorted(set(found.values()) - {""}))}
        return answer(
            {"names": list(numbers), "of": [numbers.get(found.get(video, ""), -1) for video in ids]}
        )

    @router.get("/duplicates")
    def duplicates() -> Response:
        pairs = read_json(stored("duplicates")) if stored("duplicates").exists() else []
        found = []
        for pair in (pair for pair in pairs if pair["video"] in site.index and pair["other"] in site.index):
            start, end, offset = pair["start"], pair["end"], pair["offset"]
            short = site.described(
                pair["video"], start=start, end=end, kind=pair["kind"], group=pair["group"]
            )
            found.append(
                [short, site.described(pair["other"], start=max(0, start + offset), end=end + offset)]
            )
        return answer(found)

    @router.post("/describe")
    def describe(items: Items) -> Response:
        return answer([site.described(row.video) for row in rows_of(items)])

    @router.post("/table")
    def table(items: Items) -> Response:
        return Response(table_bytes(rows_of(items), "video", "label"), media_type="text/csv")

    @router.post("/clips")
    def clips(items: Items) -> Response:
        """Start to cut the listed clips, and give the job's name."""
        if not 0 < len(items) <= MAX_CLIPS:
            raise SettingError(f"the page cuts 1 to {MAX_CLIPS:,} clips; save a table, and use `tssl cut`")
        rows = rows_of(items)
        rows = [replace(r, start=r.start or 0.0, end=r.end or site.durations[r.video]) for r in rows]
        name, paths = (
            f"clips-{fingerprint(list(map(repr, rows)))}",
            {r.video: site.path(r.video) for r in rows},
        )
        worker.start(name, tasks.clips, places, paths, rows, name)
        return answer({"job": name})

    @router.get("/clips/{name}")
    def zipped(name: str) -> Response:
        if name not in worker.jobs or not is_kind(folder := places.folder / name, "clips"):
            raise HTTPException(404, "there are no such clips; save them again")
        file = shutil.make_archive(str(Path(site.scratch.name, name)), "zip", folder)
        return FileResponse(file, filename="clips.zip")

    return router
