"""Sharing a step among the processes of torchrun.

Each rank runs the costly part on its share of a batch. The results are gathered, and every rank computes the
loss of the whole batch, so BatchNorm and contrastive negatives see what one process would.
"""

import atexit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tssl._core.hardware import pick_device
from tssl._core.launch import under_torchrun


def join(device_name: str) -> torch.device:
    """This process's device. Under torchrun it also meets the other ranks."""
    device = pick_device(device_name)
    if under_torchrun():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
    return device


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def on_first(write: Callable[[], object]) -> None:
    """Let rank 0 write, once all have read what was there, and before any reads again."""
    collect(None)
    if rank() == 0:
        write()
    collect(None)


def collect[T](value: T) -> list[T]:
    """Every rank's value, in order of rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def own_rows(total: int) -> list[int]:
    """This rank's share of a batch. Shares are equal, so the last rows may start the batch again."""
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
    """The whole batch, from what each rank made of its `own_rows`. Gradients flow back to each."""
    return _Gather.apply(share.contiguous())[:total] if count() > 1 else share


def shared(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`function(rows)`, for rows that every rank holds and a function that treats each row alone."""
    return gather(function(rows[own_rows(len(rows))]), len(rows)) if count() > 1 else function(rows)
