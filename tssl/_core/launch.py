"""Find out how this process was started, and speed its start, without importing torch."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tssl._core.errors import SettingError


def under_torchrun() -> bool:
    """Return whether torchrun started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def check_alone(command: str) -> None:
    if under_torchrun():
        raise SettingError(f"`tssl {command}` is one process's work; start it without torchrun")


def collect_rarely() -> None:
    """Spare the garbage collector from scanning each import's objects again and again.

    This holds for the whole process, so only tssl's own programs call it.
    """
    gc.set_threshold(100_000)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan the many objects that the block makes again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
