"""Run encoders on a CPU with OpenVINO in fp32, bf16 or int8."""

import copy
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from tssl._core.errors import one_line
from tssl._core.hardware import has_int8
from tssl.engines.base import ConversionError, Engine, whole_groups
from tssl.engines.graphs import compiled, has_7_bit_weights, to_bytes

_BATCH_PIXELS = 4 * 224 * 224
_EXPORTING = threading.Lock()  # an export patches PyTorch for the whole process, so only one may run


@contextmanager
def attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # exporting runs the model's own code, which fails in many ways
        raise ConversionError(f"OpenVINO cannot {action} this encoder ({one_line(error)})") from None


def convert(encoder: nn.Module, size: int | tuple[int, int]) -> ov.Model:
    """Convert the encoder to a graph for a fixed, small batch, whose activations stay in a core's cache."""
    height, width = (size, size) if isinstance(size, int) else size
    pixels = _BATCH_PIXELS // 4 if getattr(encoder, "sparse", False) else _BATCH_PIXELS
    batch = whole_groups(min(4, max(1, pixels // (height * width))), getattr(encoder, "frames", 1))
    example = torch.zeros(batch, height, width, 3, dtype=torch.uint8)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for a CUDA compiler
    # An export puts fake tensors into its module, and other threads may be using the encoder. So it gets a
    # copy of the modules, which shares their weights.
    weights = {id(tensor): tensor for tensor in (*encoder.parameters(), *encoder.buffers())}
    with attempt("convert"), _EXPORTING, torch.no_grad():
        program = torch.export.export(copy.deepcopy(encoder, weights), (example,))
        return ov.convert_model(program, input=[(example.shape, ov.Type.u8)])


def _batches(graph: ov.Model, crops: Tensor) -> list[np.ndarray]:
    """Split the crops into batches of the graph's size, and pad the last one with copies."""
    size = graph.input().shape[0]
    batches = np.split(crops.contiguous().numpy(), range(size, len(crops), size))
    return [*batches[:-1], np.resize(batches[-1], (size, *crops.shape[1:]))]


class OpenVinoEngine(Engine):
    name = "OpenVINO"

    def __init__(self, graph: ov.Model, precision: str, ready: ov.CompiledModel | None = None) -> None:
        """`ready` is the graph, if it has been compiled already."""
        super().__init__(precision, torch.device("cpu"), graph.input().shape[0])
        # Another CPU's 8-bit weights would overflow here. In fp32 they give that machine's tokens.
        emulated = precision == "int8" and not has_int8() and not has_7_bit_weights(graph)
        self.graph = graph
        self._compiled = compiled(graph, precision, emulated) if ready is None or emulated else ready

    def run(self, crops: Tensor) -> Tensor:
        if not hasattr(self._worker, "request"):
            self._worker.request = self._compiled.create_infer_request()
        infer = self._worker.request.infer
        outputs = [infer(batch, share_inputs=True)[0] for batch in _batches(self.graph, crops)]
        return torch.from_numpy(np.concatenate(outputs)[: len(crops)])

    def quantised_model(self) -> tuple[bytes, ...] | None:
        return to_bytes(self.graph) if self.precision == "int8" else None
