"""Share a training step among the processes of torchrun.

Each rank runs the costly part on its share of a batch. The results are gathered, and every rank computes the
loss of the whole batch, so BatchNorm and contrastive negatives see what one process would.
"""

import atexit
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tssl._core.hardware import pick_device
from tssl._core.launch import under_torchrun

_PATIENCE = timedelta(hours=12)  # for a rank that lives; the end of one that dies is noticed at once


def join(device_name: str) -> torch.device:
    """Return this process's device. Under torchrun, also join the group of ranks."""
    device = pick_device(device_name)
    if under_torchrun():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            # Objects go through Gloo, so no rank waits in NCCL while the first one works alone.
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
            )
            atexit.register(dist.destroy_process_group)
    return device


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def on_first(write: Callable[[], object]) -> None:
    """Call `write` on rank 0 alone, after every rank has finished reading and before any reads again."""
    collect(None)
    if rank() == 0:
        write()
    collect(None)


def collect[T](value: T) -> list[T]:
    """Return every rank's value, in order of rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def own_rows(total: int) -> list[int]:
    """Return this rank's rows of a batch. All shares are equal, so the last may wrap round to row 0."""
    size = -(-total // count())
    return [row % total for row in range(rank() * size, (rank() + 1) * size)]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor) -> Tensor:
        shares = [torch.empty_like(share) for _ in range(count())]
        dist.all_gather(shares, share)
        return torch.cat(shares)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)  # DDP's mean over ranks undoes this sum
        return summed.chunk(count())[rank()]


def gather(share: Tensor, total: int) -> Tensor:
    """Join what each rank computed for its `own_rows` into the whole batch. Gradients flow back to each."""
    return _Gather.apply(share.contiguous())[:total] if count() > 1 else share


def shared(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Compute `function(rows)` across the ranks. All must hold the rows, and rows must not interact."""
    return gather(function(rows[own_rows(len(rows))]), len(rows)) if count() > 1 else function(rows)
