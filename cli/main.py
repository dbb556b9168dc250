"""This is the entry point. Each command calls one function of `tssl`, which is imported only then."""

import signal
import sys

from tssl._core.errors import SettingError, TsslError

from . import caching, chains, labelling, propagating, scoring, searching, training  # noqa: F401
from .command import app
from .console import warn

FAILED, WRONG_USAGE = 1, 2

app.add_typer(propagating.app, rich_help_panel="Label")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # like Ctrl-C, it stores finished work first
    try:
        app()
    except TsslError as error:
        warn(f"Error: {error}", "red")
        sys.exit(WRONG_USAGE if isinstance(error, SettingError) else FAILED)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        warn(
            f"Error: {prefix}{error.strerror or error}; check the path, its rights and the free space", "red"
        )
        sys.exit(FAILED)
