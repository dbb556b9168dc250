"""The `tssl` program starts and ends here. Both take seconds by default once PyTorch is loaded."""

import atexit
import os
import sys
from contextlib import suppress


def _leave(code: list[int]) -> None:
    """End the process without taking its modules apart. Threads and other exit handlers have finished."""
    with suppress(OSError):  # Python reports a failed flush itself
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(*code)


def launch() -> None:
    code = [1]
    atexit.register(_leave, code)  # the first to be registered runs last
    from tssl._core.launch import collect_rarely

    collect_rarely()
    from .main import main

    try:
        main()
    except SystemExit as end:
        code[0] = int(end.code or 0)
