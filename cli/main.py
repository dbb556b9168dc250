"""The entry point. Each command calls one function of `tssl`, whose slow imports wait until it is used."""

import signal
import sys

from tssl._core.errors import SettingError, TsslError

from . import chains, caching, training, searching, scoring, propagating  # noqa: F401  # isort: skip  (the order of --help)
from .command import app
from .console import warn

FAILED, WRONG_USAGE = 1, 2

app.add_typer(propagating.app, name="propagate")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: finished work is stored first
    try:
        app()
    except TsslError as error:
        warn(f"Error: {error}", "red")
        sys.exit(WRONG_USAGE if isinstance(error, SettingError) else FAILED)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        warn(f"Error: {place}{error.strerror or error}; check the path, its rights and the free space", "red")
        sys.exit(FAILED)
