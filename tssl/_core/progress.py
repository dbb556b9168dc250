"""How long jobs report. The library never prints: callers pass a subclass of `Progress`."""

from collections.abc import Iterator, Sequence
from typing import Self


class Progress:
    """Ignores everything. Every method is called from the thread that started the job."""

    def note(self, text: str) -> None:
        """Something that the user should know, as one sentence."""

    def start(self, label: str, unit: str, total: int, done: int = 0) -> None:
        """A phase of `total` units begins, of which `done` were finished earlier."""

    def update(self, done: int, total: int) -> None:
        """The phase has moved on. `total` may be a better estimate than before."""

    def finish(self) -> None:
        """The phase is over."""


SILENT = Progress()


class Phase:
    """One phase of a job, for a `with` block. Its count never passes its total, which may be a guess."""

    def __init__(self, progress: Progress, label: str, unit: str, total: int, done: int = 0) -> None:
        self.progress, self.total, self.done = progress, total, done
        progress.start(label, unit, total, done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.finish()

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.progress.update(self.done, max(self.done, self.total))


def tracked[T](items: Sequence[T], label: str, unit: str, progress: Progress) -> Iterator[T]:
    """Yield the items as one phase."""
    with Phase(progress, label, unit, len(items)) as phase:
        for item in items:
            yield item
            phase.advance()
