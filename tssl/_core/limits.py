"""Find out how many cores and how much memory this process may use, and share them well with others."""

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tssl._core.launch import under_torchrun

DECODER_BYTES, TRAINER_BYTES = 250_000_000, 1_000_000_000  # that a worker process takes
_OWN_BYTES = 1_500_000_000  # for the main process, with its encoder
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NETWORK_SYSTEMS = ("nfs", "lustre", "cifs", "smb", "gpfs", "beegfs", "ceph")


def _settings(controller: str, *names: str) -> Iterator[list[float]]:
    """Yield the numbers in these files, for this process's cgroup and for each one above it."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for folder in (own := Path(group.lstrip("/")), *own.parents):
                    with suppress(OSError, ValueError):  # the value is "max" where there is no limit
                        texts = [(_CGROUPS / controllers / folder / name).read_text() for name in names]
                        yield list(map(float, " ".join(texts).split()))


@cache
def _quota() -> tuple[float, float]:
    """Return the cores and the bytes that cgroups allow, of either version."""
    times = *_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    sizes = (size for name in names for (size,) in _settings("memory", name))
    return min((quota / period for quota, period in times if quota > 0), default=math.inf), min(
        sizes, default=math.inf
    )


def _ranks() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else 1


def core_count() -> int:
    """Count this process's cores. Slurm, `taskset` and cgroups limit them, and torchrun's ranks share."""
    return max(1, math.ceil(min(os.process_cpu_count() or 1, _quota()[0])) // _ranks())


def worker_count(bytes_each: int, wanted: int | None = None) -> int:
    """Return how many of the wanted processes fit into the memory. By default each core wants one."""
    memory = _quota()[1]
    if sys.platform != "win32":
        memory = min(memory, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return max(1, int(min(wanted or core_count(), (memory / _ranks() - _OWN_BYTES) / bytes_each)))


def is_on_network(path: Path) -> bool:
    """Return whether other machines may have this path's files open."""
    with suppress(OSError):
        lines = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines()
        kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in map(str.split, lines)}
        real = path.resolve()
        mounted = (kinds[folder] for folder in (real, *real.parents) if folder in kinds)
        return next(mounted, "").startswith(_NETWORK_SYSTEMS)
    return False


def _keep_idle_team(library: str) -> None:
    """GNU OpenMP spins only 100 times once it has more threads than cores, so give it some that sleep."""
    import ctypes

    with suppress(OSError, AttributeError):
        linked = ctypes.CDLL(library)
        linked.GOMP_parallel(linked.getpid, None, (os.process_cpu_count() or 1) + 1, 0)
        threading.Event().wait()  # the team ends with this thread


def share_cores() -> None:
    """Set what OpenMP and BLAS read when they are loaded. A value that the user has set stays.

    By default an idle OpenMP thread spins for milliseconds, and so keeps the thread that it waits for off
    the core whenever another process is busy too.
    """
    wanted = {"GOMP_SPINCOUNT": "100", "KMP_BLOCKTIME": "0"} if "OMP_WAIT_POLICY" not in os.environ else {}
    wanted["OPENBLAS_THREAD_TIMEOUT"] = "14"  # 2 to this power of cycles
    if core_count() < (os.process_cpu_count() or 1):
        wanted["OMP_NUM_THREADS"] = str(core_count())
    if (
        sys.platform != "linux"
    ):  # there FAISS and PyTorch each bring an OpenMP, and the second one would abort
        wanted["KMP_DUPLICATE_LIB_OK"] = "TRUE"
    if sys.platform == "darwin":  # there the two also crash as soon as either starts a thread
        wanted["OMP_NUM_THREADS"] = "1"
    wanted = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(wanted)
    if torch := sys.modules.get("torch"):  # it was imported first, and has read those already
        if "OMP_NUM_THREADS" in wanted:
            torch.set_num_threads(min(torch.get_num_threads(), int(wanted["OMP_NUM_THREADS"])))
        if "GOMP_SPINCOUNT" in wanted and sys.platform == "linux":
            threading.Thread(target=_keep_idle_team, args=(torch._C.__file__,), daemon=True).start()
