"""These routes give pictures of a video, and the video itself in a form that a browser plays."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse

from tssl._core.artefact import fingerprint, write_file
from tssl._core.errors import VideoError
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl.video import previews
from tssl.video.frames import DEFAULT_FPS
from tssl.video.isolation import isolated, isolated_call, keep_ready
from tssl.web.searching import Uploads
from tssl.web.site import Seconds, Site, answer, parameters

MAX_PART_SECONDS = 30.0
_KEPT_PREVIEWS = 2000
Container = Literal["webm", "mp4"]


def keep_a_decoder_ready() -> None:
    threading.Thread(target=keep_ready, args=(previews.__name__,), daemon=True).start()


def routes(site: Site, uploads: Uploads) -> APIRouter:
    router, decoding, made = APIRouter(), threading.Semaphore(worker_count(DECODER_BYTES)), deque[Path]()

    def source(request: Request) -> tuple[Path, float]:
        """Return the file that a request names, and the second before which a frame is sought."""
        for upload in parameters(request, "upload"):
            return uploads.path(upload), 1e9
        if not (path := site.path(video := site.video(request))).exists():
            raise HTTPException(
                404, f"{video!r} has moved; start `tssl serve` with --videos and its new folder"
            )
        return path, site.durations[video]

    def decoded(function: Callable[..., bytes], path: Path, *arguments: Any) -> Path:
        file = Path(site.scratch.name, fingerprint([str(path), function.__name__, arguments]))
        if not file.exists():
            with decoding:
                write_file(file, isolated_call(function, path, *arguments))
            made.append(file)
            if len(made) > _KEPT_PREVIEWS:
                made.popleft().unlink(missing_ok=True)
        return file

    def before(start: float | None, duration: float) -> float:
        return max(
            0.0, min(start or 0.0, duration - 0.1)
        )  # past its end, a video would be read from its start

    @router.get("/poster")
    def poster(request: Request, start: Seconds = None) -> Response:
        path, duration = source(request)
        file = decoded(previews.poster, path, [before(start, duration)], 320)
        return FileResponse(file, media_type="image/jpeg")

    @router.get("/preview")
    def preview(
        request: Request, start: Seconds = None, end: Seconds = None, container: Container = "webm"
    ) -> Response:
        path, duration = source(request)
        file = decoded(previews.preview, path, before(start, duration), min(end or 1e9, duration), container)
        return FileResponse(file, media_type=f"video/{container}")

    @router.get("/playback")
    def playback(request: Request) -> Response:
        """Say how a video can be played, and which come before and after it."""
        ids, facts = site.index.video_ids, {"fps": DEFAULT_FPS}
        at = bisect_left(ids, video := site.video(request))
        with suppress(VideoError):  # its tracks can still be shown, and the player will say what is wrong
            facts = isolated_call(previews.playback, site.path(video))
        sides = {"previous": at - 1, "next": at + 1}
        facts |= {name: site.described(ids[n])["key"] for name, n in sides.items() if 0 <= n < len(ids)}
        return answer(site.described(video, **facts))

    @router.get("/file")
    def file(request: Request) -> Response:
        """Give the file itself, but never under a type that a browser would show as a page."""
        if not (path := source(request)[0]).is_file():
            raise HTTPException(404, "that video is a folder of frames")
        return FileResponse(path, media_type="video/webm" if path.suffix.lower() == ".webm" else "video/mp4")

    @router.get("/part")
    async def part(
        request: Request,
        seconds: Annotated[float, Query(gt=0, le=MAX_PART_SECONDS)],
        start: Seconds = None,
        container: Container = "webm",
    ) -> Response:
        """Send a part of a video while it is being encoded."""
        path, duration = source(request)
        first = before(start, duration)
        chunks = isolated(previews.played, path, first, min((start or 0) + seconds, duration), container)
        opening = await run_in_threadpool(next, chunks, b"")  # so that an error still gets a status

        async def body(chunk: bytes | None = opening) -> AsyncIterator[bytes]:
            try:
                while chunk is not None:
                    yield chunk
                    chunk = await run_in_threadpool(next, chunks, None)
            finally:
                chunks.close()  # if the viewer has moved on, this ends the decoder
                keep_a_decoder_ready()

        return StreamingResponse(body(), media_type=f"video/{container}")

    return router
