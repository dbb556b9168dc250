"""The CPU engine: OpenVINO in fp32, bf16 or int8. Nothing else may import OpenVINO or NNCF."""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

# Both libraries send usage reports from their import on, unless these are set.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from tssl.encoder.engine import Engine, whole_groups
from tssl.errors import TsslError, first_line
from tssl.hardware import has_bf16, has_int8

_BATCH_PIXELS = 4 * 224 * 224


@contextlib.contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tracing runs the model's own code, and NNCF has errors of many kinds
        raise TsslError(
            f"OpenVINO cannot {action} this encoder ({first_line(error)}); precision fp32 avoids that"
        ) from None


def convert(encoder: nn.Module, size: int | tuple[int, int]) -> ov.Model:
    """The encoder as a graph for a fixed, small batch, whose activations stay in the core's cache."""
    height, width = (size, size) if isinstance(size, int) else size
    batch = whole_groups(min(4, max(1, _BATCH_PIXELS // (height * width))), getattr(encoder, "frames", 1))
    example = torch.zeros(batch, height, width, 3, dtype=torch.uint8)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for a CUDA compiler
    with _attempt("convert"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(encoder, example, check_trace=False)
        return ov.convert_model(traced, example_input=example, input=[(example.shape, ov.Type.u8)])


def _batches(graph: ov.Model, crops: Tensor) -> list[np.ndarray]:
    """Batches of the graph's size. The last is filled up with copies."""
    size = graph.input().shape[0]
    batches = np.split(crops.contiguous().numpy(), range(size, len(crops), size))
    return [*batches[:-1], np.resize(batches[-1], (size, *crops.shape[1:]))]


def _kept_exact(graph: ov.Model) -> list[str]:
    """The layer that reads the pixels, and those that see one row for each crop.

    They are 2% of a ViT's work, and would give three quarters of its int8 error.
    """
    layers = [op for op in graph.get_ordered_ops() if op.get_type_name() in ("Convolution", "MatMul")]
    shapes = [op.get_output_partial_shape(0) for op in layers]
    return [
        op.get_friendly_name()
        for op, shape in zip(layers, shapes, strict=True)
        if op is layers[0]
        or (op.get_type_name() == "MatMul" and len(shape) > 2 and shape[len(shape) - 2] == 1)
    ]


def quantise(graph: ov.Model, crops: Tensor) -> ov.Model:
    """An int8 graph whose ranges are calibrated on `crops`."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    attends = any(op.get_type_name() in ("ScaledDotProductAttention", "Softmax") for op in graph.get_ops())
    batches = _batches(graph, crops)
    with _attempt("quantise"), contextlib.redirect_stdout(io.StringIO()):  # its bars have no switch
        quantised = nncf.quantize(
            graph.clone(),
            nncf.Dataset(batches),
            subset_size=len(batches),
            ignored_scope=nncf.Scope(names=_kept_exact(graph)),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                # On DINO's tokens, 0.6 leaves about half of the error of NNCF's 0.95.
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.6),
                disable_bias_correction=attends,  # a third of the time, for no gain in a transformer
                overflow_fix=nncf.OverflowFix.DISABLE,  # the engine avoids the kernels that overflow
            ),
        )

    # Storing a graph changes its rounding a little, so the first videos get the stored one too.
    return from_bytes(*_to_bytes(quantised))


def _to_bytes(graph: ov.Model) -> tuple[bytes, ...]:
    with tempfile.TemporaryDirectory() as folder:
        ov.save_model(graph, Path(folder, "model.xml"), compress_to_fp16=False)
        return Path(folder, "model.xml").read_bytes(), Path(folder, "model.bin").read_bytes()


def from_bytes(xml: bytes, weights: bytes) -> ov.Model:
    return ov.Core().read_model(xml, weights)


class OpenVinoEngine(Engine):
    name = "OpenVINO"

    def __init__(self, graph: ov.Model, precision: str) -> None:
        super().__init__(precision, torch.device("cpu"), graph.input().shape[0])
        self.graph = graph
        half = precision != "fp32" and has_bf16(self.device)  # in int8, for what lies between the layers
        self._compiled = ov.Core().compile_model(
            graph,
            "CPU",
            {
                # Left alone, OpenVINO picks bf16 or fp16 wherever the CPU has them.
                "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
                "NUM_STREAMS": self.workers,
                "INFERENCE_NUM_THREADS": self.workers,
                "ENABLE_HYPER_THREADING": True,
                "ENABLE_CPU_PINNING": False,
                # Without int8 dot products the integer kernels saturate, and are no faster. The same
                # arithmetic in fp32 gives the tokens of the machine that made the cache.
                **({"LP_TRANSFORMS_MODE": False} if precision == "int8" and not has_int8() else {}),
            },
        )

    def embed(self, crops: Tensor) -> np.ndarray:
        if not hasattr(self._worker, "request"):
            self._worker.request = self._compiled.create_infer_request()
        infer = self._worker.request.infer
        outputs = [infer(batch, share_inputs=True)[0] for batch in _batches(self.graph, crops)]
        return np.concatenate(outputs)[: len(crops)]

    def quantised_model(self) -> tuple[bytes, ...] | None:
        return _to_bytes(self.graph) if self.precision == "int8" else None
