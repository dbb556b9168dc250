"""A stretch of video is too small a job for PyTorch to divide, so each core reads its own."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, starmap
from typing import Any

from threadpoolctl import threadpool_limits

from tssl._core.hardware import torch_threads
from tssl._core.limits import core_count


def in_threads[T](function: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """Yield what `starmap` would. A single call, such as a query's, keeps all cores to itself."""
    first = list(islice(rest := iter(arguments), 2))
    if len(first) < 2:
        yield from starmap(function, first)
        return
    with torch_threads(1), threadpool_limits(1, "blas"), ThreadPoolExecutor(cores := core_count()) as pool:
        yield from pool.map(lambda given: function(*given), chain(first, rest), buffersize=2 * cores)
