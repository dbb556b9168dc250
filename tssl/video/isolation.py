"""Decode in child processes, so that a file which hangs or crashes FFmpeg costs that file alone."""

import atexit
import faulthandler
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from tssl._core.errors import TsslError, VideoError, one_line
from tssl._core.limits import core_count

PATIENCE_SECONDS = 120  # without a single frame
_PIPE_BYTES = 2**23  # for all decoders; Linux allows 64 MB for all pipes of a user
_HUNG = 1  # the exit code of a child that its timer has ended

_idle: list[subprocess.Popen[bytes]] = []
_patience, _renewed = 0, -math.inf  # Only a child process sets these.


def alive() -> None:
    """Restart the timer that ends a stuck child, even inside C code. Decoders call this at each frame."""
    global _renewed
    if _patience and time.monotonic() > _renewed + _patience / 20:
        faulthandler.dump_traceback_later(_patience, exit=True)
        _renewed = time.monotonic()


def _start() -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, sys.path))
    child: Any = subprocess.Popen(
        [sys.executable, "-P", "-c", "from tssl.video.isolation import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent; a child ends when its pipes close
    )
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # a small pipe is only slower
            fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, min(2**20, max(2**16, _PIPE_BYTES // core_count())))
    return child


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:
        child.kill()


atexit.register(lambda: list(map(_stop, _idle)))
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)


def _take() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _stop(child)
        return child
    return _start()


def isolated[T](function: Callable[..., Iterator[T]], path: Path, *more: Any, **options: Any) -> Generator[T]:
    """Yield what `function(path, ...)` yields in a child process. A child that finishes is reused."""
    child: Any = _take()
    kind = None
    try:
        pickle.dump((function, path, more, options, os.getcwd(), PATIENCE_SECONDS), child.stdin)
        child.stdin.flush()
        while True:
            kind, value = pickle.load(child.stdout)
            if kind != "item":
                break
            yield value
    except EOFError, BrokenPipeError, pickle.UnpicklingError:
        hung = child.wait() == _HUNG
        fault = f"gave no frame for {PATIENCE_SECONDS} s" if hung else f"crashed (code {child.returncode})"
        raise VideoError(path, f"the decoder {fault}; try again, or re-encode it") from None
    finally:
        (_idle.append if kind in ("end", "error") else _stop)(child)
    if kind == "error":
        raise value


def _imported(_: Path, *modules: str) -> Iterator[None]:
    for module in modules:
        import_module(module)
    yield


def keep_ready(*modules: str) -> None:
    """Leave an idle child that has imported these modules, so that the next call need not wait for one."""
    if not _idle:
        list(isolated(_imported, Path(), *modules))


def _only[T](path: Path, function: Callable[..., T], *more: Any) -> Iterator[T]:
    yield function(path, *more)


def isolated_call[T](function: Callable[..., T], path: Path, *more: Any) -> T:
    (result,) = isolated(_only, path, function, *more)
    return result


def serve() -> None:
    global _patience
    replies = os.fdopen(os.dup(1), "wb")
    sys.excepthook = lambda *_: os._exit(2)  # so that only a hang gives that code
    os.dup2(2, 1)  # what a library prints must not land among the replies

    def reply(kind: str, value: Any) -> None:
        global _renewed
        faulthandler.cancel_dump_traceback_later()  # the parent may be slow to read
        _renewed = -math.inf
        pickle.dump((kind, value), replies, protocol=5)
        replies.flush()

    while True:
        function, path, more, options, folder, _patience = pickle.load(sys.stdin.buffer)
        try:
            os.chdir(folder)
            alive()
            for item in function(path, *more, **options):
                reply("item", item)
                alive()
            reply("end", None)
        except TsslError as error:
            reply("error", error)
        except Exception as error:  # an odd file makes a decoder's bindings fail in many ways
            reply("error", VideoError(path, f"the decoder failed ({one_line(error)}); re-encode it"))
