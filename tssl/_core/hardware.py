"""Find out which devices and number formats this machine offers."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from tssl._core.errors import SettingError, TsslError, one_line
from tssl._core.launch import under_torchrun


@cache
def _fault(device: torch.device) -> str:
    """Say why a device that PyTorch lists cannot compute, or return "" if it can."""
    try:
        (ones := torch.ones(2, 2, device=device)).matmul(ones).sum().item()
    except RuntimeError as error:  # this build has no kernels for it, its driver is old, or it is full
        return one_line(error)
    return ""


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto" and accelerator and not under_torchrun() and (fault := _fault(accelerator)):
        warnings.warn(f"The GPU cannot be used ({fault}), so tssl runs on the CPU.", stacklevel=1)
        return torch.device("cpu")
    if under_torchrun() and name in ("auto", "cuda") and accelerator and accelerator.type == "cuda":
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise SettingError(f"unknown device {name!r}; use auto, cpu, cuda, cuda:N or mps") from None
    available = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= available:
        raise SettingError(f"PyTorch finds no device {name!r} on this machine; check its driver, or use cpu")
    if device.type != "cpu" and (fault := _fault(device)):
        raise TsslError(f"{name} cannot be used ({fault}); install a PyTorch and a driver for it, or use cpu")
    return device


def _cpu_has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def has_bf16(device: torch.device) -> bool:
    """Return whether bf16 runs in hardware. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _cpu_has("avx512_bf16", "amx_bf16")


def has_int8() -> bool:
    """Return whether the CPU has int8 dot products. They add in 32 bits, so 8-bit weights cannot overflow."""
    return _cpu_has("avx512_vnni", "avx_vnni", "amx_int8", "dot")


def has_fast_int8() -> bool:
    """Return whether int8 is faster than floating point. With AVX2 alone it is, by way of convolutions."""
    return has_int8() or _cpu_has("avx2")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Limit PyTorch's CPU threads, for this thread and those that start inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
