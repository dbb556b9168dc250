"""An output folder has one writer at a time. Only a cache takes several, and needs no lock for that."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from itertools import takewhile
from pathlib import Path
from typing import Any

from tssl._core.artefact import LOCK
from tssl._core.errors import TsslError
from tssl._core.launch import under_torchrun


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Hold a lock file, which a kill releases too. Yield False if another holds it.

    Where no lock can be had, as in a folder that is read-only, the block runs without one.
    """
    import filelock

    lock, free = filelock.FileLock(path, blocking=wait, poll_interval=0.005), True
    try:
        lock.acquire()
    except OSError as error:
        free = not isinstance(error, filelock.Timeout)
    try:
        yield free
    finally:
        if lock.is_locked:
            with suppress(OSError):
                path.unlink()
            lock.release()


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def sole_writer[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make a function refuse to run while another call, in any process, writes into its folder `out`."""
    position = function.__code__.co_varnames.index("out")

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        out: Any = arguments[position] if position < len(arguments) else options.get("out")
        with ExitStack() as stack:
            if out is not None and not (under_torchrun() and int(os.environ["RANK"])):
                folder = Path(out).absolute()
                new = takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents))
                stack.callback(_remove_empty, list(new))
                with suppress(OSError):  # the function will say what is wrong with the path
                    folder.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(locked(folder / LOCK)):
                    raise TsslError(
                        f"another tssl is writing into {out}; wait for it, or choose another folder"
                    )
            return function(*arguments, **options)

    return call
