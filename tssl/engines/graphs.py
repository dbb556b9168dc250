"""Store and compile OpenVINO graphs. This needs no PyTorch, so it can go on while PyTorch is imported."""

import tempfile
from pathlib import Path

import openvino as ov
import openvino.opset16 as ops
from openvino.passes import ConstantFolding, Manager
from openvino.utils import replace_node

from tssl._core.limits import core_count


def operations(graph: ov.Model, *kinds: str) -> list[ov.Node]:
    """Return the operations of these kinds, in the order in which they run."""
    return [op for op in graph.get_ordered_ops() if op.get_type_name() in kinds]


def has_7_bit_weights(graph: ov.Model) -> bool:
    weights = (op.data for op in operations(graph, "Constant") if op.get_element_type() == ov.Type.i8)
    return all(values.min() >= -64 and values.max() <= 64 for values in weights)


def _with_convolutions(graph: ov.Model) -> ov.Model:
    """Return a copy of an int8 graph in which each quantised linear layer is a 1 x 1 convolution.

    With AVX2 alone, OpenVINO's int8 convolutions are twice as fast as its matrix products in any precision.
    """
    graph = graph.clone()
    for layer in operations(graph, "MatMul"):
        rows, weights = layer.input_values()
        # Quantised weights are Multiply(Convert(integers), scales), each [output, input or 1].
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


def _with_float_weights(graph: ov.Model) -> ov.Model:
    """Return a copy of an int8 graph in which the weights are multiplied out.

    If that is left to the compiler, its workers race to do it, and now and then one gets wrong weights.
    """
    passes, graph = Manager(), graph.clone()
    passes.register_pass(ConstantFolding())
    passes.run_passes(graph)
    return graph


def to_bytes(graph: ov.Model) -> tuple[bytes, ...]:
    with tempfile.TemporaryDirectory() as folder:
        ov.save_model(graph, Path(folder, "model.xml"), compress_to_fp16=False)
        return Path(folder, "model.xml").read_bytes(), Path(folder, "model.bin").read_bytes()


def from_bytes(xml: bytes, weights: bytes) -> ov.Model:
    return ov.Core().read_model(xml, weights)


def _has_bf16() -> bool:
    """Ask OpenVINO, since `hardware.has_bf16` would wait for PyTorch."""
    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compiled(graph: ov.Model, precision: str, emulated: bool = False) -> ov.CompiledModel:
    """Compile a graph for a worker on each core. An `emulated` int8 graph computes in fp32."""
    workers, half = core_count(), precision != "fp32" and _has_bf16()  # in int8, for what lies between layers
    config = {
        # Left alone, OpenVINO picks bf16 or fp16 wherever the CPU has them.
        "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
        "NUM_STREAMS": workers,
        "INFERENCE_NUM_THREADS": workers,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    if emulated:
        graph, config["LP_TRANSFORMS_MODE"] = _with_float_weights(graph), False
    elif precision == "int8" and has_7_bit_weights(graph):
        graph = _with_convolutions(graph)
    return ov.Core().compile_model(graph, "CPU", config)
