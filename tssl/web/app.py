"""The server is for the one user of this machine. It listens on loopback and refuses other sites' pages."""

import socket
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError, VideoError
from tssl._core.progress import SILENT, Progress
from tssl.datasets.marks import Conflict
from tssl.search.index import VideoIndex
from tssl.web import exploring, marking, media, searching
from tssl.web.site import Site, answer

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' blob: data:; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # another index may be served at this address tomorrow
}
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


class _OwnPagesOnly:
    """Another site may link to the page, and may do nothing else."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        app = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/"
            if foreign or headers.get("origin", own := f"http://{headers['host']}") != own:
                app = answer({"detail": "requests from other sites are refused"}, 403)
        await app(scope, receive, send_with_headers)


def create_app(
    index: PathLike | VideoIndex,
    videos: PathLike | None = None,
    *,
    dataset: PathLike | None = None,
    cache: PathLike | None = None,
) -> FastAPI:
    """Return the app for an index. `videos` and `cache` are needed only if they have moved since indexing.

    Marks go into the table `dataset`, or into marks.csv beside the index.
    """
    site = Site(VideoIndex.open(index), videos, dataset, cache)
    uploads, report = searching.Uploads(Path(site.scratch.name)), site.report
    app = FastAPI(title="tssl", docs_url=None, redoc_url=None)  # those pages would load from a CDN
    app.state.close = weakref.finalize(app, site.close)
    app.add_middleware(_OwnPagesOnly)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"], www_redirect=False)

    def refusal(_: object, error: Any) -> Response:
        if isinstance(error, OSError):
            cause = f"{error.filename or 'a file'}: {error.strerror}; check its rights and the free space"
            return answer({"detail": cause}, 507)
        detail = uploads.named(error) if isinstance(error, VideoError) else str(error)
        return answer({"detail": detail}, 409 if isinstance(error, Conflict) else 400)

    for kind in (TsslError, OSError):
        app.add_exception_handler(kind, refusal)
    routers = searching.routes(site, uploads), media.routes(site, uploads), marking.routes(site)
    for router in (*routers, exploring.routes(site)):
        app.include_router(router, prefix="/api")

    @app.get("/report")
    def show_report() -> Response:
        if not report.is_file():
            raise HTTPException(404, f"there is no {report}; `tssl evaluate --report` writes one")
        return FileResponse(report, headers={"Content-Security-Policy": _REPORT_POLICY})

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def serve(
    index: PathLike | VideoIndex,
    *,
    port: int = 8000,
    videos: PathLike | None = None,
    dataset: PathLike | None = None,
    cache: PathLike | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> None:
    """Serve on 127.0.0.1 until Ctrl-C. Port 0 takes any that is free."""
    opened = VideoIndex.open(index, device=device)
    opened.read_all()  # before a later `tssl index` replaces its folders
    app = create_app(opened, videos, dataset=dataset, cache=cache)
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise TsslError(f"port {port} cannot be used ({error}); choose another with --port") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each answer waits 40 ms for an ACK
    media.keep_a_decoder_ready()
    with listening, suppress(KeyboardInterrupt):
        port = listening.getsockname()[1]
        progress.note(f"Serving {len(opened):,} videos at http://127.0.0.1:{port} until Ctrl-C.")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listening])
    app.state.close()
