"""The interface of an inference engine, and the PyTorch one."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tssl._core.errors import TsslError
from tssl._core.hardware import core_count, torch_threads

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class ConversionError(TsslError):
    """An engine cannot take an encoder that PyTorch can run."""


def whole_groups(count: int, group: int) -> int:
    """`count`, rounded up to a multiple of `group`."""
    return -(-count // group) * group


class Engine(ABC):
    """Runs an encoder. On a CPU, one single-threaded worker per core beats one batch on all cores."""

    name: str

    def __init__(self, precision: str, device: torch.device, together: int) -> None:
        """`together`: how many consecutive crops may not be parted, such as those of a video model's clip."""
        self.precision, self.device, self.together = precision, device, together
        self.workers = {"cpu": core_count(), "cuda": 3}.get(device.type, 1)
        self.batch_crops = whole_groups(8 if device.type == "cpu" else 256, together)
        self._worker = threading.local()

    @abstractmethod
    def embed(self, crops: Tensor) -> np.ndarray:
        """[crop, size, size, 3] uint8 to [crop, ...] float32. Workers call it at the same time."""

    def quantised_model(self) -> tuple[bytes, ...] | None:
        """What must be stored to run this engine again, if the encoder's weights are not enough."""
        return None

    def upload(self, frames: list[np.ndarray]) -> Tensor:
        """Stack frames on the engine's device."""
        stacked = torch.empty(
            (len(frames), *frames[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        np.stack(frames, out=stacked.numpy())
        return stacked.to(self.device, non_blocking=self.device.type == "cuda")

    def _start_worker(self) -> None:
        if self.device.type == "cuda":  # a stream each, so that one's copies overlap another's kernels
            torch.cuda.set_stream(torch.cuda.Stream(self.device))

    @contextmanager
    def pool(self) -> Iterator[ThreadPoolExecutor]:
        with torch_threads(1):
            pool = ThreadPoolExecutor(self.workers, "tssl-engine", self._start_worker)
            try:
                yield pool
            finally:
                pool.shutdown(cancel_futures=True)

    def embed_all(self, crops: Tensor) -> np.ndarray:
        """`embed`, shared among the workers."""
        with self.pool() as pool:
            shares = crops.split(whole_groups(-(-len(crops) // self.workers), self.together))
            return np.concatenate(list(pool.map(lambda share: self.embed(share.to(self.device)), shares)))

    def __str__(self) -> str:
        return f"{self.name} {self.precision} on {self.device.type.upper()}"


class TorchEngine(Engine):
    """In fp32 the reference for every other engine; in half precision the engine for CUDA."""

    name = "PyTorch"

    def __init__(self, encoder: nn.Module, precision: str, device: torch.device) -> None:
        super().__init__(precision, device, getattr(encoder, "frames", 1))
        as_loaded = precision == "fp32" and device.type == "cpu"
        self.encoder = encoder if as_loaded else copy.deepcopy(encoder).to(device, _DTYPES[precision])
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the workers' streams do not wait for this copy

    @torch.inference_mode()
    def embed(self, crops: Tensor) -> np.ndarray:
        return (
            torch.cat([self.encoder(batch) for batch in crops.split(self.batch_crops)]).float().cpu().numpy()
        )
