"""Long jobs report their progress here. The library never prints, so callers subclass `Progress`."""

from collections.abc import Iterator, Sequence
from typing import Self


class Progress:
    """This base class ignores every report. Each method is called from the thread that started the job."""

    def note(self, text: str) -> None:
        """Tell the user something, in one sentence."""

    def start(self, label: str, unit: str, total: int, done: int = 0) -> None:
        """Begin a phase of `total` units, of which `done` were finished earlier."""

    def update(self, done: int, total: int) -> None:
        """Report how many units are done. `total` may be a better estimate than before."""

    def finish(self) -> None:
        """End the phase."""


SILENT = Progress()


class Phase:
    """Report one phase of a job in a `with` block. The total may be a guess, and grows if it is passed."""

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
    """Yield the items, and report the loop over them as one phase."""
    with Phase(progress, label, unit, len(items)) as phase:
        for item in items:
            yield item
            phase.advance()
