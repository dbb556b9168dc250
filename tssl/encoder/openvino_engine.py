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

from tssl.encoder.engine import Engine
from tssl.errors import TsslError
from tssl.hardware import has_int8


@contextlib.contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tracing runs the model's own code, and NNCF has errors of many kinds
        cause = " ".join(str(error).split())[:200]
        raise TsslError(
            f"OpenVINO cannot {action} this encoder ({cause}); precision fp32 avoids that"
        ) from None


def convert(encoder: nn.Module, size: int) -> ov.Model:
    """The encoder as a graph for one crop at a time, which keeps its activations in the core's cache."""
    example = torch.zeros(1, size, size, 3, dtype=torch.uint8)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for a CUDA compiler
    with _attempt("convert"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(encoder, example, check_trace=False)
        return ov.convert_model(traced, example_input=example, input=[(example.shape, ov.Type.u8)])


def quantise(graph: ov.Model, crops: Tensor) -> ov.Model:
    """An int8 graph whose ranges are calibrated on `crops`."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    attends = any(op.get_type_name() in ("ScaledDotProductAttention", "Softmax") for op in graph.get_ops())
    with _attempt("quantise"), contextlib.redirect_stdout(io.StringIO()):  # its bars have no switch
        return nncf.quantize(
            graph.clone(),
            nncf.Dataset(list(crops.numpy()[:, None])),
            subset_size=len(crops),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                # On DINO's tokens, 0.7 leaves a third of the error of NNCF's 0.95.
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.7),
                disable_bias_correction=attends,  # a third of the time, for no gain in a transformer
                overflow_fix=nncf.OverflowFix.DISABLE,  # the engine avoids the kernels that overflow
            ),
        )


def from_bytes(xml: bytes, weights: bytes) -> ov.Model:
    return ov.Core().read_model(xml, weights)


class OpenVinoEngine(Engine):
    name = "OpenVINO"

    def __init__(self, graph: ov.Model, precision: str) -> None:
        super().__init__(precision, torch.device("cpu"))
        self.graph = graph
        self._compiled = ov.Core().compile_model(
            graph,
            "CPU",
            {
                # Left alone, OpenVINO picks bf16 or fp16 wherever the CPU has them.
                "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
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
        return np.concatenate(
            [infer(crop[None], share_inputs=True)[0] for crop in crops.contiguous().numpy()]
        )

    def quantised_model(self) -> tuple[bytes, ...] | None:
        if self.precision != "int8":
            return None
        with tempfile.TemporaryDirectory() as folder:
            ov.save_model(self.graph, Path(folder, "model.xml"), compress_to_fp16=False)
            return Path(folder, "model.xml").read_bytes(), Path(folder, "model.bin").read_bytes()
