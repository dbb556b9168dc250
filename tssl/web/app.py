"""The server is for the one user of this machine. It listens on loopback and refuses other sites' pages."""

import json
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, quote

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tssl._core.artefact import PathLike, fingerprint, write_file
from tssl._core.errors import TsslError, VideoError
from tssl._core.hardware import core_count
from tssl._core.progress import SILENT, Progress
from tssl._core.settings import given
from tssl.search.index import Query as IndexQuery
from tssl.search.index import VideoIndex
from tssl.search.subindex import Hit
from tssl.video import previews
from tssl.video.isolation import isolated_call
from tssl.video.sources import IMAGE_SUFFIXES

MAX_UPLOAD_BYTES, MAX_UPLOAD_SECONDS, MAX_K = 500 * 2**20, 120.0, 1000
_KEPT_PREVIEWS = 2000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' blob: data:; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
Seconds = Annotated[float | None, Query(ge=0, lt=1e9)]


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")  # ASCII, whatever a name holds


def _options(
    k: Annotated[int, Query(ge=1, le=MAX_K)] = 10,
    motion: Annotated[float | None, Query(ge=0, le=1)] = None,
    moments: bool | None = None,
    start: Seconds = None,
    end: Seconds = None,
) -> dict[str, Any]:
    return {"k": k, "motion": motion, "moments": moments, "start": start, "end": end}


Options = Annotated[dict, Depends(_options)]


def create_app(index: PathLike | VideoIndex, videos: PathLike | None = None) -> FastAPI:
    """Return the app for an index. `videos` is the collection's folder, if it has moved since indexing."""
    opened = VideoIndex.open(index)
    scratch, decoding = tempfile.TemporaryDirectory(prefix="tssl-"), threading.Semaphore(core_count())
    made: deque[Path] = deque()
    app = FastAPI(title="tssl", docs_url=None, redoc_url=None)  # those pages would load from a CDN

    @app.middleware("http")
    async def own_pages_only(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        own = f"http://{request.headers['host']}"
        site = request.headers.get("sec-fetch-site")
        foreign = site in ("cross-site", "same-site") and request.url.path != "/"
        if foreign or request.headers.get("origin", own) != own:
            return _json({"detail": "requests from other sites are refused"}, 403)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"], www_redirect=False)
    app.add_exception_handler(TsslError, lambda _, error: _json({"detail": str(error)}, 400))

    def named(request: Request, parameter: str) -> list[str]:
        """Return the ids under a parameter. Others are refused, since a search would take them for paths."""
        videos = parse_qs(request.url.query, errors="surrogateescape").get(parameter, [])
        for video in filterfalse(opened.__contains__, videos):
            raise HTTPException(404, f"the index has no video {video!r}")
        return videos

    async def indexed(request: Request) -> str:
        if not (videos := named(request, "video")):
            raise HTTPException(404, "name one of the index's videos with video=")
        return videos[0]

    def described(video: str) -> dict[str, Any]:
        key = quote(video, "", errors="surrogateescape")
        return {"video": video, "key": key, "duration": opened.duration(video)}

    def listed(hits: list[Hit]) -> Response:
        return _json([described(hit.video) | given(asdict(hit)) for hit in hits])

    def decoded(function: Callable[..., bytes], video: str, *arguments: Any) -> Path:
        path = opened.source(video) if videos is None else Path(videos, video)
        if not path.exists():
            raise HTTPException(
                404, f"{video!r} has moved; start `tssl serve` with --videos and its new folder"
            )
        file = Path(scratch.name, fingerprint([video, function.__name__, arguments]))
        if not file.exists():
            with decoding:
                write_file(file, isolated_call(function, path, *arguments))
            made.append(file)
            if len(made) > _KEPT_PREVIEWS:
                made.popleft().unlink(missing_ok=True)
        return file

    @app.get("/api/videos")
    def browse(
        text: str = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_K)] = 48,
    ) -> Response:
        wanted, ids = text.casefold(), opened.video_ids
        found = [video for video in ids if wanted in video.casefold()] if text else ids
        about = {"total": len(found), "motion": opened.videos.motion, "window": opened.window}
        about["text"] = opened.has_text
        return _json(about | {"videos": list(map(described, found[offset : offset + limit]))})

    @app.get("/api/search")
    def by_id_or_words(request: Request, options: Options, text: str | None = None) -> Response:
        """Search by a `video`, or by `text`, for which each `video` is an example and each `not` is none."""
        like, unlike = named(request, "video"), named(request, "not")
        if text is None:
            if not like:
                raise HTTPException(404, "name one of the index's videos with video=, or give text=")
            return listed(opened.retrieve(like[0], **options))
        span = options.pop("start"), options.pop("end")
        examples = [IndexQuery(video, *span) for video in like]
        return listed(opened.retrieve_text(text, like=examples, unlike=unlike, **options))

    @app.get("/api/classify")
    def by_names(request: Request, labels: str) -> Response:
        """Label every video from names alone or, given a `video`, each of its moments."""
        from tssl.labelling.names import checked_labels, label_index

        rows = label_index(opened, checked_labels(labels), next(iter(named(request, "video")), None)).rows
        columns = "label", "score", "start", "end"
        return _json([described(row.video) | given({c: getattr(row, c) for c in columns}) for row in rows])

    @app.post("/api/search")
    async def by_upload(request: Request, options: Options, name: str = "") -> Response:
        """Search by the file in the request's body. The suffix of `name` tells an image from a video."""
        suffix = Path(name).suffix.lower() if Path(name).suffix.lower() in IMAGE_SUFFIXES else ""
        too_large = HTTPException(
            413, f"the file is over {MAX_UPLOAD_BYTES // 2**20} MB; cut it, or use `tssl retrieve`"
        )
        if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            raise too_large
        if options["moments"] is None:
            options["moments"] = bool(opened.window and (suffix or options["start"] or options["end"]))
        options["end"] = min(options["end"] or 1e9, (options["start"] or 0) + MAX_UPLOAD_SECONDS)
        with tempfile.NamedTemporaryFile(suffix=suffix, dir=scratch.name) as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                    raise too_large
                file.write(chunk)
            file.flush()
            try:
                return listed(await run_in_threadpool(opened.retrieve, file.name, **options))
            except VideoError as error:
                cause = error.cause.replace(Path(file.name).name, name)
                return _json({"detail": f"{name or 'the upload'}: {cause}"}, 400)

    @app.get("/api/poster")
    def poster(video: Annotated[str, Depends(indexed)], start: Seconds = None) -> Response:
        return FileResponse(decoded(previews.poster, video, [start or 0.0], 320), media_type="image/jpeg")

    @app.get("/api/preview")
    def preview(
        video: Annotated[str, Depends(indexed)],
        start: Seconds = None,
        end: Seconds = None,
        container: Literal["webm", "mp4"] = "webm",
    ) -> Response:
        file = decoded(previews.preview, video, start or 0.0, end or 1e9, container)
        return FileResponse(file, media_type=f"video/{container}")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def serve(
    index: PathLike | VideoIndex,
    *,
    port: int = 8000,
    videos: PathLike | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> None:
    """Serve on 127.0.0.1 until Ctrl-C. Port 0 takes any that is free."""
    opened = VideoIndex.open(index, device=device)
    opened.read_all()  # before a later `tssl index` replaces its folders
    app = create_app(opened, videos)
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise TsslError(f"port {port} cannot be used ({error}); choose another with --port") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each answer waits 40 ms for an ACK
    with listening, suppress(KeyboardInterrupt):
        port = listening.getsockname()[1]
        progress.note(f"Serving {len(opened):,} videos at http://127.0.0.1:{port} until Ctrl-C.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening])
