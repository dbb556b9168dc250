"""Progress and messages go to standard error, and results go to standard output."""

import json
import os
import sys
import time
from datetime import timedelta
from typing import Any

import rich.progress
from rich.console import Console
from rich.text import Text

from tssl._core.launch import under_torchrun
from tssl._core.progress import Progress

# Under torchrun the trainers' ranks all have the same to say, so only errors come from more than one.
_FOLLOWS = under_torchrun() and os.environ["RANK"] != "0"

# File names are text: nothing in them is markup, an emoji code or a place to wrap.
out = Console(
    width=None if sys.stdout.isatty() else 1000, quiet=_FOLLOWS, markup=False, emoji=False, highlight=False
)
err = Console(stderr=True, markup=False, emoji=False, highlight=False)

_LOG_SECONDS = 30


def speak_on_every_rank() -> None:
    out.quiet = False


def plain(text: object) -> str:
    """Spell out control characters and undecodable bytes, so that the text cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(text: object, style: str = "") -> None:
    out.print(Text(plain(text), style), soft_wrap=True)


def warn(text: object, style: str = "") -> None:
    err.print(Text(plain(text), style), soft_wrap=True)


def show_json(value: Any) -> None:
    if not out.quiet:
        sys.stdout.write(json.dumps(value, indent=1) + "\n")


class ConsoleProgress(Progress):
    """Show a bar with the speed and the time left on a terminal, or log a line every half minute."""

    _drawn = err.is_terminal and not _FOLLOWS
    _bar: rich.progress.Progress | None = None

    def note(self, text: str) -> None:
        if not out.quiet:
            warn(text)

    def start(self, label: str, unit: str, total: int, done: int = 0) -> None:
        self.finish()
        self._label, self._unit, self._first = label, unit, done
        self._started = self._logged = time.monotonic()
        self._bar = rich.progress.Progress(
            label,
            rich.progress.BarColumn(),
            "{task.description}",
            console=err,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        if self._drawn:
            self._bar.start()

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        speed = (done - self._first) / max(now - self._started, 1e-9)
        left = timedelta(seconds=round((total - done) / speed)) if speed else "?"
        status = f"{done:,}/{total:,} {self._unit}, {speed:,.1f}/s, {left} left"
        assert self._bar is not None
        self._bar.update(self._task, completed=done, total=total, description=status)
        if not self._drawn and now - self._logged > _LOG_SECONDS:
            self._logged = now
            self.note(f"{self._label}: {status}")

    def finish(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()
