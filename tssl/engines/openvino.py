"""Run encoders on a CPU with OpenVINO in fp32, bf16 or int8. No other module may import OpenVINO or NNCF."""

import contextlib
import copy
import io
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

# Both libraries send usage reports from their import on, unless these are set.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"

import numpy as np
import openvino as ov
import openvino.opset16 as ops
import torch
from openvino.utils import replace_node
from torch import Tensor, nn

from tssl._core.errors import one_line
from tssl._core.hardware import has_bf16, has_int8
from tssl.engines.base import ConversionError, Engine, whole_groups

_BATCH_PIXELS = 4 * 224 * 224
_EXPORTING = threading.Lock()  # an export patches PyTorch for the whole process, so only one may run


@contextlib.contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # exporting runs the model's own code, and NNCF has errors of many kinds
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
    with _attempt("convert"), _EXPORTING, torch.no_grad():
        program = torch.export.export(copy.deepcopy(encoder, weights), (example,))
        return _with_splits(ov.convert_model(program, input=[(example.shape, ov.Type.u8)]))


def _with_splits(graph: ov.Model) -> ov.Model:
    """Separate queries, keys and values by one Split, where the conversion has written three Gathers.

    NNCF moves a quantiser up through a Gather, so all three would share one range and lose precision.
    """
    splits: dict[ov.Output, ov.Node] = {}
    for gather in _operations(graph, "Gather"):
        if "aten.unbind" in gather.get_friendly_name():
            joined, *constants = gather.input_values()
            index, axis = (constant.get_node().data.item() for constant in constants)
            split = splits.setdefault(joined, ops.split(joined, axis, list(joined.shape)[axis]))
            replace_node(gather, ops.squeeze(split.output(index), axis))
    return graph


def _batches(graph: ov.Model, crops: Tensor) -> list[np.ndarray]:
    """Split the crops into batches of the graph's size, and pad the last one with copies."""
    size = graph.input().shape[0]
    batches = np.split(crops.contiguous().numpy(), range(size, len(crops), size))
    return [*batches[:-1], np.resize(batches[-1], (size, *crops.shape[1:]))]


def _operations(graph: ov.Model, *kinds: str) -> list[ov.Node]:
    """Return the operations of these kinds, in the order in which they run."""
    return [op for op in graph.get_ordered_ops() if op.get_type_name() in kinds]


def _kept_exact(graph: ov.Model) -> list[str]:
    """Return the names of the layer that reads the pixels and of those that see one row for each crop.

    They are 2% of a ViT's work, and would give three quarters of its int8 error.
    """
    layers = _operations(graph, "Convolution", "MatMul")
    shapes = [op.get_output_partial_shape(0) for op in layers]
    return [
        op.get_friendly_name()
        for op, shape in zip(layers, shapes, strict=True)
        if op is layers[0]
        or (op.get_type_name() == "MatMul" and len(shape) > 2 and shape[len(shape) - 2] == 1)
    ]


def _attention(graph: ov.Model) -> list[str]:
    """Return the names of the operations that multiply activations by activations, not by weights."""
    products = _operations(graph, "ScaledDotProductAttention", "MatMul")
    return [op.get_friendly_name() for op in products if len(op.get_input_partial_shape(1)) > 2]


def quantise(graph: ov.Model, crops: Tensor) -> ov.Model:
    """Return an int8 graph whose ranges are calibrated on `crops`.

    A CPU without int8 dot products adds pairs of products in 16 bits, which 8-bit factors can overflow.
    For such a CPU the weights get 7 bits, and attention stays in floating point.
    """
    import nncf

    nncf.set_log_level(logging.ERROR)
    attention = _attention(graph)
    exact = _kept_exact(graph) + ([] if has_int8() else attention)
    batches = _batches(graph, crops)
    with _attempt("quantise"), contextlib.redirect_stdout(io.StringIO()):  # its bars have no switch
        quantised = nncf.quantize(
            graph.clone(),
            nncf.Dataset(batches),
            subset_size=len(batches),
            ignored_scope=nncf.Scope(names=exact),
            model_type=nncf.ModelType.TRANSFORMER if attention else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                # On DINO's tokens, 0.6 leaves about half of the error of NNCF's 0.95.
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.6),
                disable_bias_correction=bool(attention),  # a third of the time, for no gain in a transformer
                overflow_fix=nncf.OverflowFix.DISABLE if has_int8() else nncf.OverflowFix.ENABLE,
            ),
        )

    # Storing a graph changes its rounding a little, so the first videos get the stored one too.
    return from_bytes(*_to_bytes(quantised))


def _has_7_bit_weights(graph: ov.Model) -> bool:
    weights = (op.data for op in _operations(graph, "Constant") if op.get_element_type() == ov.Type.i8)
    return all(values.min() >= -64 and values.max() <= 64 for values in weights)


def _with_convolutions(graph: ov.Model) -> ov.Model:
    """Return a copy of an int8 graph in which each quantised linear layer is a 1 x 1 convolution.

    With AVX2 alone, OpenVINO's int8 convolutions are twice as fast as its matrix products in any precision.
    """
    graph = graph.clone()
    for layer in _operations(graph, "MatMul"):
        rows, weights = layer.input_values()
        # NNCF writes quantised weights as Multiply(Convert(integers), scales), each [output, input or 1].
        sources = [value.get_node() for value in weights.get_node().input_values()]
        kinds = [op.get_type_name() for op in (weights.get_node(), *sources)]
        is_quantised = kinds == ["Multiply", "Convert", "Constant"]
        if not (is_quantised and len(weights.shape) == 2 and layer.get_transpose_b()):
            continue
        integers = ops.constant(sources[0].input_value(0).get_node().data[:, :, None, None])
        scales = ops.constant(sources[1].data[:, :, None, None])
        kernels = ops.multiply(ops.convert(integers, ov.Type.f32), scales)
        image = ops.transpose(ops.reshape(rows, [1, 1, -1, weights.shape[1]], False), [0, 3, 1, 2])
        image = ops.convolution(image, kernels, [1, 1], [0, 0], [0, 0], [1, 1])
        replace_node(layer, ops.reshape(ops.transpose(image, [0, 2, 3, 1]), list(layer.shape), False))
    return graph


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
        emulated = False
        if precision == "int8" and not has_int8():
            # Another CPU's 8-bit weights would overflow here. In fp32 they give that machine's tokens.
            emulated = not _has_7_bit_weights(graph)
            graph = graph if emulated else _with_convolutions(graph)
        config = {
            # Left alone, OpenVINO picks bf16 or fp16 wherever the CPU has them.
            "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
            "NUM_STREAMS": self.workers,
            "INFERENCE_NUM_THREADS": self.workers,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
            **({"LP_TRANSFORMS_MODE": False} if emulated else {}),
        }
        self._compiled = ov.Core().compile_model(graph, "CPU", config)

    def run(self, crops: Tensor) -> Tensor:
        if not hasattr(self._worker, "request"):
            self._worker.request = self._compiled.create_infer_request()
        infer = self._worker.request.infer
        outputs = [infer(batch, share_inputs=True)[0] for batch in _batches(self.graph, crops)]
        return torch.from_numpy(np.concatenate(outputs)[: len(crops)])

    def quantised_model(self) -> tuple[bytes, ...] | None:
        return _to_bytes(self.graph) if self.precision == "int8" else None
