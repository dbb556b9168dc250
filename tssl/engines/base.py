"""Define the interface of an inference engine, and implement it in PyTorch."""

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
from tssl._core.hardware import torch_threads
from tssl._core.limits import core_count

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class ConversionError(TsslError):
    """An engine cannot take an encoder that PyTorch can run."""


def whole_groups(count: int, group: int) -> int:
    """Round `count` up to a multiple of `group`."""
    return -(-count // group) * group


class Engine(ABC):
    """An engine runs an encoder. On a CPU, a single-threaded worker per core beats one parallel batch."""

    name: str

    def __init__(self, precision: str, device: torch.device, group_crops: int) -> None:
        """Every `group_crops` consecutive crops stay in one batch, as a video model's clip must."""
        self.precision, self.device, self.group_crops = precision, device, group_crops
        self.workers = {"cpu": core_count(), "cuda": 3}.get(device.type, 1)
        self.batch_crops = whole_groups(8 if device.type == "cpu" else 256, group_crops)
        self._worker = threading.local()

    @abstractmethod
    def run(self, crops: Tensor) -> Tensor:
        """Map [crop, size, size, 3] uint8 to [crop, ...] on the device. Workers call this concurrently."""

    def embed(self, crops: Tensor) -> np.ndarray:
        return self.run(crops).float().cpu().numpy()

    def quantised_model(self) -> tuple[bytes, ...] | None:
        """Return what must be stored to run this engine again, if the encoder's weights are not enough."""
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
        """Embed the crops, divided among the workers."""
        if crops.is_cuda:  # the workers' streams would not wait for the caller's to write them
            torch.cuda.current_stream(crops.device).synchronize()
        with self.pool() as pool:
            shares = crops.split(whole_groups(-(-len(crops) // self.workers), self.group_crops))
            return np.concatenate(list(pool.map(lambda share: self.embed(share.to(self.device)), shares)))

    def __str__(self) -> str:
        return f"{self.name} {self.precision} on {self.device.type.upper()}"


class TorchEngine(Engine):
    """In fp32 this is the reference for every other engine. In half precision it is the engine for CUDA."""

    name = "PyTorch"

    def __init__(self, encoder: nn.Module, precision: str, device: torch.device) -> None:
        super().__init__(precision, device, getattr(encoder, "frames", 1))
        self._loaded, self._copies, self._copying = encoder, dict[str, nn.Module](), threading.Lock()
        self.encoder = self._in(precision)

    def _in(self, precision: str) -> nn.Module:
        if precision == "fp32" and self.device.type == "cpu":
            return self._loaded
        with self._copying, torch.inference_mode(False):
            if precision not in self._copies:
                self._copies[precision] = copy.deepcopy(self._loaded).to(self.device, _DTYPES[precision])
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)  # the workers' streams do not wait for this copy
            return self._copies[precision]

    def _batch(self, crops: Tensor) -> Tensor:
        """fp16 can overflow on any frame, however many were tried before. Such a batch runs again in fp32."""
        found = self.encoder(crops)
        return self._in("fp32")(crops) if self.precision == "fp16" and not found.isfinite().all() else found

    @torch.inference_mode()
    def run(self, crops: Tensor) -> Tensor:
        return torch.cat(list(map(self._batch, crops.split(self.batch_crops))))
