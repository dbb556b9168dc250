"""How long jobs report. The library never prints: callers pass a subclass of `Progress`."""

from collections.abc import Iterator, Sequence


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


def tracked[T](items: Sequence[T], label: str, unit: str, progress: Progress) -> Iterator[T]:
    """The items, as one phase."""
    progress.start(label, unit, len(items))
    try:
        for done, item in enumerate(items, 1):
            yield item
            progress.update(done, len(items))
    finally:
        progress.finish()
