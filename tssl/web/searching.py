"""These routes list the videos and search them, and keep the files that are uploaded as queries."""

import hashlib
import re
import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from tssl._core.errors import VideoError
from tssl.search import queries
from tssl.search.subindex import Hit
from tssl.video.isolation import isolated_call
from tssl.video.reader import header
from tssl.video.sources import IMAGE_SUFFIXES, is_image
from tssl.web.site import Seconds, Site, answer, parameters

MAX_UPLOAD_BYTES, MAX_UPLOAD_SECONDS, MAX_K = 500 * 2**20, 120.0, 1000
_KEPT_UPLOADS = 8
_RANGED = re.compile(r"(\d+\.?\d*),(\d+\.?\d*),(.*)", re.DOTALL)


async def _options(
    k: Annotated[int, Query(ge=1, le=MAX_K)] = 10,
    motion: Annotated[float | None, Query(ge=0, le=1)] = None,
    moments: bool | None = None,
    start: Seconds = None,
    end: Seconds = None,
) -> dict[str, Any]:
    return {"k": k, "motion": motion, "moments": moments, "start": start, "end": end}


Options = Annotated[dict, Depends(_options)]


class Uploads:
    """The latest uploads are kept under digests of their content, so that a search can name one again."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, OrderedDict[str, str]()

    async def receive(self, request: Request, name: str) -> str:
        """Store the request's body. The suffix of `name` tells an image from a video."""
        too_large = HTTPException(
            413, f"the file is over {MAX_UPLOAD_BYTES // 2**20} MB; cut it, or use `tssl retrieve`"
        )
        if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            raise too_large
        digest, suffix = hashlib.sha256(), Path(name).suffix.lower()
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                    raise too_large
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            upload = digest.hexdigest()[:16] + suffix * (suffix in IMAGE_SUFFIXES)
            if self._names.pop(upload, None) is None:
                (self._folder / upload).hardlink_to(file.name)
        self._names[upload] = name or "the upload"
        if len(self._names) > _KEPT_UPLOADS:
            (self._folder / self._names.popitem(last=False)[0]).unlink()
        return upload

    def path(self, upload: str) -> Path:
        if upload not in self._names:
            raise HTTPException(404, "the server no longer has that file; choose it again")
        return self._folder / upload

    def named(self, error: VideoError) -> str:
        """Return an error's message with the name that the user knows, if it is about an upload."""
        if (stored := Path(str(error.path)).name) not in self._names:
            return str(error)
        return f"{self._names[stored]}: {error.cause.replace(stored, self._names[stored])}"


def routes(site: Site, uploads: Uploads) -> APIRouter:
    router, index, longest = APIRouter(), site.index, max(site.durations.values())

    def listed(hits: list[Hit]) -> Response:
        return answer([site.described(**vars(hit)) for hit in hits])

    def example(value: str) -> queries.Query:
        """Read an id, or START,END,ID."""
        if value in index or not (found := _RANGED.fullmatch(value)):
            return queries.Query(site.checked(value))
        return queries.Query(site.checked(found[3]), float(found[1]), float(found[2]))

    def search(request: Request, options: dict[str, Any], text: str | None, upload: str | None) -> Response:
        start, end = options.pop("start"), options.pop("end")
        asked = [queries.Query(site.checked(video), start, end) for video in parameters(request, "video")]
        if upload is not None:
            if options["moments"] is None:
                options["moments"] = bool(index.window and (is_image(uploads.path(upload)) or start or end))
            end = min(end or 1e9, (start or 0) + MAX_UPLOAD_SECONDS)
            asked.insert(0, queries.Query(uploads.path(upload), start, end))
        asked += map(example, parameters(request, "like"))
        options |= {"unlike": list(map(example, parameters(request, "not")))}
        options |= {"within": next(map(site.checked, parameters(request, "within")), None)}
        if text is not None:
            return listed(index.retrieve_text(text, like=asked, **options))
        if not asked:
            raise HTTPException(404, "name one of the index's videos with video=, or give text=")
        return listed(index.retrieve_many(asked[:1], like=asked[1:], **options)[0])

    @router.get("/videos")
    def browse(
        text: str = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_K)] = 48,
        positions: bool = False,
    ) -> Response:
        """List a page of the videos whose ids hold `text`, or the `positions` of them all."""
        wanted, ids = text.strip().casefold(), index.video_ids
        found = (
            [n for n, video in enumerate(ids) if wanted in video.casefold()] if wanted else range(len(ids))
        )
        about = {"total": len(found), "motion": index.videos.motion, "window": index.window}
        about |= {"text": index.has_text, "longest": longest, "report": site.report.is_file()}
        page = [site.described(ids[n]) for n in found[offset : offset + limit]]
        return answer(about | ({"positions": list(found)} if positions else {"videos": page}))

    @router.get("/search")
    def by_parameters(
        request: Request, options: Options, text: str | None = None, upload: str | None = None
    ) -> Response:
        return search(request, options, text, upload)

    @router.post("/search")
    async def by_body(request: Request, options: Options, name: str = "") -> Response:
        return await run_in_threadpool(search, request, options, None, await uploads.receive(request, name))

    @router.post("/uploads")
    async def keep(request: Request, name: str = "") -> Response:
        upload = await uploads.receive(request, name)
        frames, fps = await run_in_threadpool(isolated_call, header, uploads.path(upload))
        return answer(
            {"upload": upload, "duration": 0 if is_image(uploads.path(upload)) else max(1, frames) / fps}
        )

    @router.get("/classify")
    def by_names(request: Request, labels: str) -> Response:
        """Label every video from names alone or, given a `video`, each of its moments."""
        from tssl.labelling.names import checked_labels, label_index

        video = site.video(request) if parameters(request, "video") else None
        return answer(list(map(site.row, label_index(index, checked_labels(labels), video).rows)))

    return router
