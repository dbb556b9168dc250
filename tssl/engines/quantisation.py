"""Quantise an OpenVINO graph to int8, with ranges that are calibrated on a few crops.

NNCF does this job too, but it takes longer to import and to run than a short extraction does.
"""

import numpy as np
import openvino as ov
import openvino.opset16 as ops
from openvino.utils import replace_node
from torch import Tensor

from tssl._core.hardware import has_int8
from tssl.engines.graphs import from_bytes, operations, to_bytes
from tssl.engines.openvino import OpenVinoEngine, attempt

_SMOOTHING = 0.7  # SmoothQuant's alpha: the share of a channel's range that moves into the weights
_TINY = 1e-6


def _weighted_layers(graph: ov.Model) -> list[ov.Node]:
    """Return the layers to quantise: not the first or the last, nor those with one row for each crop.

    Those are 5% of a ViT's work, and would give most of its int8 error.
    """

    def is_wanted(layer: ov.Node) -> bool:
        weights = layer.input_value(1)
        if weights.get_node().get_type_name() != "Constant":
            return False
        if layer.get_type_name() == "Convolution":
            return True
        return len(weights.shape) == 2 and layer.get_transpose_b() and list(layer.shape)[1:-1] != [1]

    return list(filter(is_wanted, operations(graph, "Convolution", "MatMul")[1:]))[:-1]


def _statistics(graph: ov.Model, values: list[ov.Output], crops: Tensor) -> list[np.ndarray]:
    """Return the lowest, the highest and the mean of each value along its last axis, as [3, channel]."""
    rows = [ops.reshape(value, [-1, list(value.shape)[-1]], False) for value in values]
    reductions = ops.reduce_min, ops.reduce_max, ops.reduce_mean
    joined = ops.concat([reduce(each, [0], True) for reduce in reductions for each in rows], 1)
    engine = OpenVinoEngine(ov.Model([joined], graph.get_parameters()), "fp32")
    low, high, mean = np.split(engine.embed_all(crops), 3, axis=1)
    found = np.stack([low.min(0), high.max(0), mean.mean(0)])
    return np.split(found, np.cumsum([each.shape[1] for each in rows])[:-1], axis=1)


def _rounded_weights(weights: np.ndarray) -> tuple[ov.Node, np.ndarray]:
    """Return a node of integers times a scale for each output, and the values that it stands for.

    A CPU without int8 dot products adds pairs of products in 16 bits, so it gets weights of 7 bits.
    """
    largest = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    scales = np.maximum(largest, _TINY**2) / (127 if has_int8() else 63)
    integers = np.rint(weights / scales).astype(np.int8)
    return ops.multiply(ops.convert(ops.constant(integers), ov.Type.f32), scales), integers * scales


def _round_input(port: ov.Input, low: float, high: float) -> None:
    """Round a layer's input to 256 levels, one of which is zero."""
    step = (max(high, 0) - min(low, 0) + _TINY) / 255
    ends = (step * (np.rint(min(low, 0) / step) + np.array([0, 255, 0, 255]))).astype(np.float32)
    port.replace_source_output(ops.fake_quantize(port.get_source_output(), *ends, 256).output(0))


def _quantise_linear(layer: ov.Node, low: np.ndarray, high: np.ndarray, mean: np.ndarray) -> None:
    """Give each input channel its own centre and step, and move both into the weights and the bias."""
    weights, middle, reach = layer.input_value(1).get_node().data, (low + high) / 2, (high - low) / 2 + _TINY
    reach = np.maximum(reach, np.median(reach))  # a channel that was quiet may not be so on other frames
    steps = reach**_SMOOTHING / (np.abs(weights).max(0) + _TINY) ** (1 - _SMOOTHING)
    steps *= (reach / steps).max() / 127
    # FakeQuantize could take these ranges itself, but OpenVINO then fuses it wrongly with a norm before it.
    scaled = ops.add(ops.multiply(layer.input_value(0), 1 / steps), -middle / steps)
    integers, rounded = _rounded_weights(weights * steps)
    ends = np.array([-128, 127, -128, 127], np.float32)
    product = ops.matmul(ops.fake_quantize(scaled, *ends, 256), integers, False, True)
    # This bias makes the mean output right, in spite of the rounding of the weights.
    replace_node(layer, ops.add(product, weights @ mean - rounded @ ((mean - middle) / steps)))


@attempt("quantise")
def quantise(graph: ov.Model, crops: Tensor) -> ov.Model:
    """Return an int8 copy of the graph. Queries and keys are rounded only where the CPU gains by that."""
    graph = graph.clone()
    attention = operations(graph, "ScaledDotProductAttention") if has_int8() else []
    ports = [layer.input(0) for layer in _weighted_layers(graph)]
    ports += [layer.input(index) for layer in attention for index in (0, 1)]
    found = _statistics(graph, [port.get_source_output() for port in ports], crops) if ports else []
    for port, (low, high, mean) in zip(ports, found, strict=True):
        if (layer := port.get_node()).get_type_name() == "MatMul":
            _quantise_linear(layer, low, high, mean)
            continue
        _round_input(port, low.min(), high.max())
        if layer.get_type_name() == "Convolution":
            layer.set_argument(1, _rounded_weights(layer.input_value(1).get_node().data)[0].output(0))
    # Storing a graph changes its rounding a little, so the first videos get the stored one too.
    return from_bytes(*to_bytes(graph))
