"""Running a list of layers in NumPy, in float or in QASYMM8, and making the one from the other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.prepare.weights.layers import Layer, Scale

_KEEP_THEIR_SCALE = ("max_pool", "average_pool")


def activations(layers: Sequence[Layer], image: Array, *, quantized: bool = False) -> Iterator[Array]:
    """Each layer's result, as real numbers. If `quantized`, they are those that its 256 steps can hold."""
    results: list[Array] = []
    for layer in layers:
        inputs = [results[index] for index in layer.inputs]
        if layer.arrays:
            weights, bias = _real(layer, layers[layer.inputs[0]]) if quantized else layer.folded()
            result = _convolve(layer, inputs[0], weights.astype(np.float32)) + bias.astype(np.float32)
        else:
            result = _without_weights(layer, inputs or [image])
        result = np.clip(result, *layer.bounds)
        if quantized and layer.op != "softmax":
            scale, offset = layer.scales["output"]
            result = (_stored(result, (scale, offset)).astype(np.float32) - offset) * np.float32(scale)
        results.append(result)
        yield result


def _real(layer: Layer, before: Layer) -> tuple[Array, Array]:
    scale, offset = layer.scales["weights"]
    return (layer.arrays["weights"].astype(np.float32) - offset) * scale, layer.arrays["bias"] * (
        scale * before.scales["output"][0]
    )


def _windows(layer: Layer, x: Array, fill: float = 0) -> Iterator[tuple[int, int, Array]]:
    """For each place in the window, what it meets as the window slides."""
    top, left, bottom, right = layer.pads
    x = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=fill)
    height, width = x.shape[1] - layer.kernel[0] + 1, x.shape[2] - layer.kernel[1] + 1
    for row, column in np.ndindex(*layer.kernel):
        yield row, column, x[:, row : row + height : layer.strides[0], column : column + width : layer.strides[1]]


def _convolve(layer: Layer, x: Array, weights: Array) -> Array:
    if layer.op == "depthwise_conv":
        return np.asarray(sum(met * weights[0, :, row, column] for row, column, met in _windows(layer, x)))
    return np.asarray(
        sum(np.tensordot(met, weights[:, :, row, column], (3, 1)) for row, column, met in _windows(layer, x))
    )


def _without_weights(layer: Layer, inputs: list[Array]) -> Array:
    x = inputs[0]
    if layer.op == "max_pool":
        return np.asarray(np.max([met for *_, met in _windows(layer, x, -np.inf)], 0))
    if layer.op == "average_pool":
        total, count = (sum(met for *_, met in _windows(layer, each)) for each in (x, np.ones_like(x[..., :1])))
        return np.asarray(total / count)
    if layer.op == "softmax":
        raised = np.exp(x - x.max(-1, keepdims=True))
        return np.asarray(raised / raised.sum(-1, keepdims=True))
    return np.concatenate(inputs, -1) if layer.op == "concat" else np.asarray(sum(inputs))


def _scale_for(low: float, high: float) -> Scale:
    """Zero is always one of the steps."""
    scale = float(np.float32((max(high, 0) - min(low, 0)) / 255)) or 1.0
    return scale, round(-min(low, 0) / scale)


def _stored(values: Array, scale: Scale) -> Array:
    return np.asarray(np.clip(np.rint(values / scale[0]) + scale[1], 0, 255), np.uint8)


def to_qasymm8(layers: Sequence[Layer], images: Sequence[Array]) -> list[Layer]:
    """Scales that the model has are kept. The others come from the ranges that `images` reach."""
    low, high = np.zeros(len(layers)), np.zeros(len(layers))
    for image in images if any("output" not in layer.scales for layer in layers) else ():
        reached = np.array([(each.min(), each.max()) for each in activations(layers, image)])
        low, high = np.minimum(low, reached[:, 0]), np.maximum(high, reached[:, 1])
    found: list[Layer] = []
    for index, layer in enumerate(layers):
        made = (
            found[layer.inputs[0]].scales["output"]
            if layer.op in _KEEP_THEIR_SCALE
            else _scale_for(low[index], high[index])
        )
        found.append(
            new := replace(layer, scales={"output": (1 / 256, 0) if layer.op == "softmax" else made} | layer.scales)
        )
        if layer.arrays:
            weights, bias = layer.folded()
            scale = new.scales.setdefault("weights", _scale_for(weights.min(), weights.max()))
            steps = np.rint(bias / (scale[0] * found[layer.inputs[0]].scales["output"][0]))
            new.arrays = {
                "weights": _stored(weights, scale),
                "bias": np.clip(steps, -(2**31), 2**31 - 1).astype(np.int32),
            }
    return found
