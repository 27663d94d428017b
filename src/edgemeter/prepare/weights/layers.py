"""A convolutional network as a list of layers that NumPy can run, whichever format it came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgemeter.graph.attrs import Window
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Array
from edgemeter.prepare.weights.stored import Weight
from edgemeter.records.errors import EdgemeterError

EPSILON = 0.001  # of every batch norm here, as Compute Library's examples fix it

Scale = tuple[float, int]  # real = scale * (stored - offset)

_BOUNDS = {"relu": (0.0, np.inf), "relu6": (0.0, 6.0), None: (-np.inf, np.inf)}
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_UNCHANGED = frozenset(("identity", "cast", "dequantize", "quantize", "densify"))


@dataclass(slots=True, eq=False)
class Layer:
    """`inputs` are positions in the list, where the first layer is the network's input. Images are NHWC."""

    op: str  # input, conv, depthwise_conv, add, concat, max_pool, average_pool or softmax
    name: str
    inputs: tuple[int, ...] = ()
    kernel: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    bounds: tuple[float, float] = _BOUNDS[None]
    dense: bool = False  # a convolution over the whole image, which the model spells as a matrix product
    # `weights` is OIHW, or 1CHW for a depthwise layer. With it come `bias`, or `mean`, `variance`, `gamma` and `beta`.
    arrays: dict[str, Array] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)  # of `weights` and `output`

    def affine(self) -> tuple[Array, Array]:
        """What follows the product, as a factor and an offset for each channel."""
        held = {key: array.astype(np.float64) for key, array in self.arrays.items() if key != "weights"}
        if "bias" in held:
            return np.ones_like(held["bias"]), held["bias"]
        factor = held["gamma"] / np.sqrt(held["variance"] + EPSILON)
        return factor, held["beta"] - held["mean"] * factor

    def folded(self) -> tuple[Array, Array]:
        factor, offset = self.affine()
        return self.arrays["weights"] * factor.reshape(
            (1, -1, 1, 1) if self.op == "depthwise_conv" else (-1, 1, 1, 1)
        ), offset


def read_layers(graph: Graph, weights: Mapping[Any, Weight]) -> list[Layer]:
    """Raises EdgemeterError at an op that such a list can't hold."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1 or len(graph.inputs[0].dims) != 4:
        raise EdgemeterError(
            graph.name, "this is not a network from one image to one output", "Leave out --for and --to"
        )
    reader = _Reader(graph, weights)
    for node in graph.nodes:
        if not reader.read(node):
            cause = f"its {node.source_op} at {node.name!r} is not among the layers that are exported"
            raise EdgemeterError(graph.name, cause, "Cut it off with --output, or leave out --for and --to")
    return reader.layers


class _Reader:
    def __init__(self, graph: Graph, weights: Mapping[Any, Weight]) -> None:
        self.weights, self.layers = weights, [Layer("input", graph.inputs[0].name)]
        self.place = {graph.inputs[0]: 0}
        self.constants: dict[Tensor, Weight] = {}
        self.padded: dict[Tensor, tuple[int, ...]] = {}
        self.images: dict[int, tuple[int, ...]] = {}  # height and width, of the layers that have them
        self.readers: dict[Tensor, int] = {}
        self.first = {graph.inputs[0]: graph.inputs[0].dims[3] not in (1, 3, 4)}  # whether channels come first
        for tensor in (tensor for node in graph.nodes if node.op != Op.SHAPE for tensor in node.inputs):
            self.readers[tensor] = self.readers.get(tensor, 0) + 1
        self._note_scale(self.layers[0], graph.inputs[0])

    def constant(self, tensor: Tensor) -> Weight | None:
        found = self.constants.get(tensor) or self.weights.get(tensor.name if tensor.slot is None else (0, tensor.slot))
        return found or (None if tensor.value is None else Weight(tensor.name, tensor.value))

    def read(self, node: Node) -> bool:
        known, result = [self.constant(tensor) for tensor in node.inputs], node.outputs[0]
        if result.value is not None or node.op == Op.SHAPE:
            return True
        if all(known):
            return self._on_constants(node, [each for each in known if each])
        data = [tensor for tensor, weight in zip(node.inputs, known, strict=True) if not weight]
        if any(tensor not in self.place for tensor in data) or (
            data[0] in self.padded and not isinstance(node.attrs, Window) and node.op != Op.TRANSPOSE
        ):
            return False
        values, last = [each.real() for each in known if each], self.layers[self.place[data[0]]]
        self.first[result] = self.first[data[0]] != (node.op == Op.TRANSPOSE)
        alone = self.readers[data[0]] == 1 and last is self.layers[-1] and last.op != "input"
        if node.op in (Op.CONV, Op.DEPTHWISE_CONV, Op.DENSE, Op.MATMUL) and len(data) == 1 and known[1]:
            done = self._product(node, known[1], values[1:])
        elif len(data) == 1 and node.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.BATCH_NORM):
            done = alone and last.bounds == _BOUNDS[None] and _absorb(last, node, values, data[0] is node.inputs[0])
        elif node.op in (Op.RELU, Op.RELU6, Op.CLIP):
            stated = node.attrs and (node.attrs.low, node.attrs.high)
            bounds = _BOUNDS.get(node.op) or stated or tuple(float(value.item()) for value in values)
            last.bounds, done = (bounds[0], bounds[-1]), alone and len(bounds) == 2 and last.bounds == _BOUNDS[None]
        elif node.op in _UNCHANGED or node.op in (Op.RESHAPE, Op.TRANSPOSE, Op.PAD):
            done = self._hand_on(node, data[0], values)
            self.place[result] = self.place[data[0]]
            self.readers[result] = self.readers.get(result, 0) + self.readers[data[0]] - 1
            return done
        else:
            done = self._without_weights(node, data)
        self.place[result] = len(self.layers) - 1
        if activation := node.activation:
            self.layers[-1].bounds = _BOUNDS.get(activation, _BOUNDS[None])
        self._note_scale(self.layers[-1], result)
        return done and activation in _BOUNDS

    def _note_scale(self, layer: Layer, tensor: Tensor) -> None:
        """A quantized model's activation may be no more than the range of its result."""
        if (given := tensor.quantization) and given.scale and tensor.dtype in ("uint8", "int8"):
            offset = (given.zero_point or 0) + (128 if tensor.dtype == "int8" else 0)
            layer.scales["output"] = given.scale, offset
            layer.bounds = (
                max(layer.bounds[0], -offset * given.scale),
                min(layer.bounds[1], (255 - offset) * given.scale),
            )

    def _on_constants(self, node: Node, known: list[Weight]) -> bool:
        result, values = node.outputs[0], [each.real() for each in known]
        if node.op in _UNCHANGED and not node.source_op.startswith("FakeQuant"):
            self.constants[result] = known[0]
        elif node.op in (Op.RESHAPE, Op.TRANSPOSE) or node.op in _ON_CONSTANTS:
            rule = _ON_CONSTANTS.get(node.op)
            moved = values[0].transpose(node.attrs.perm) if node.op == Op.TRANSPOSE else values[0]
            self.constants[result] = Weight(known[0].name, rule(*values) if rule else moved.reshape(result.dims))
        return result in self.constants

    def _hand_on(self, node: Node, source: Tensor, values: list[Array]) -> bool:
        result = node.outputs[0]
        if node.op == Op.PAD:
            amounts = np.asarray(node.attrs.amounts or values[0])
            sides = amounts.reshape(2, 4) if amounts.ndim == 1 else amounts.T
            self.padded[result] = tuple((sides[:, 2:] if self.first[source] else sides[:, 1:3]).ravel().tolist())
            return bool(node.attrs.mode == "zeros" and sum(self.padded[result]) == sides.sum())
        self.padded |= {result: self.padded[source]} if source in self.padded else {}
        if node.op == Op.TRANSPOSE:
            return tuple(node.attrs.perm) == ((0, 2, 3, 1) if self.first[source] else (0, 3, 1, 2))
        if node.op == Op.RESHAPE and len(source.dims) == 4 and len(result.dims) == 2:
            self.images[self.place[source]] = (*self._size(source), self.first[source])
            return True
        self.first[result] = (
            result.dims[1] > 1 if node.op == Op.RESHAPE and len(result.dims) == 4 else self.first[result]
        )
        same = node.op != Op.RESHAPE or max(source.dims) == source.size or source.dims == result.dims
        return same and not node.source_op.startswith("FakeQuant")

    def _size(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.dims[2:] if self.first[tensor] else tensor.dims[1:3]

    def _add(self, op: str, node: Node, data: Sequence[Tensor], **fields: Any) -> Layer:
        if isinstance(node.attrs, Window):
            pads = np.add(node.attrs.pads, self.padded.get(data[0], 0))
            fields |= {"kernel": node.attrs.kernel, "strides": node.attrs.strides, "pads": tuple(pads.tolist())}
        self.layers.append(Layer(op, node.name, tuple(self.place[tensor] for tensor in data), **fields))
        return self.layers[-1]

    def _product(self, node: Node, stored: Weight, bias: list[Array]) -> bool:
        weights, source, attrs = stored.real().astype(np.float32), node.inputs[0], node.attrs
        if node.op in (Op.DENSE, Op.MATMUL):
            weights = weights if attrs.transposed or node.source_op == "FULLY_CONNECTED" else weights.T
            height, width, first = (
                (*self._size(source), False)
                if len(source.dims) == 4
                else self.images.get(self.place[source], (1, 1, False))
            )
            shaped = weights.reshape(len(weights), *((-1, height, width) if first else (height, width, -1)))
            weights = shaped if first else shaped.transpose(0, 3, 1, 2)
            layer = self._add("conv", node, [source], kernel=(height, width), dense=True)
        else:
            if set(attrs.dilations) != {1} or weights.ndim != 4 or (node.op == Op.CONV and attrs.groups != 1):
                return False
            order = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "Conv": (0, 1, 2, 3)}
            weights = weights.transpose(order.get(node.source_op, (3, 2, 0, 1)))
            depthwise = node.op == Op.DEPTHWISE_CONV and attrs.groups > 1  # on one channel it is a plain convolution
            weights = weights.reshape(1, -1, *weights.shape[2:]) if depthwise else weights
            layer = self._add("depthwise_conv" if depthwise else "conv", node, [source])
        channels = weights.shape[layer.op == "depthwise_conv"]
        layer.name, layer.arrays = (
            stored.name,
            {"weights": weights, "bias": np.ravel(bias[0]) if bias else np.zeros(channels)},
        )
        if (
            stored.array.dtype == np.uint8
            and stored.scales is not None
            and stored.zero_points is not None
            and stored.axis is None
        ):
            layer.scales["weights"] = float(stored.scales[0]), int(stored.zero_points[0])
        return layer.op == "conv" or bool(channels == attrs.groups)

    def _without_weights(self, node: Node, data: list[Tensor]) -> bool:
        source, first = data[0], self.first[data[0]]
        if node.op in (Op.MEAN, Op.GLOBAL_AVERAGE_POOL) and len(source.dims) == 4:
            self._add("average_pool", node, data, kernel=self._size(source))
            return sorted(axis % 4 for axis in node.attrs.axes) == ([2, 3] if first else [1, 2])
        self._add(node.op, node, data)
        if node.op == Op.CONCAT:
            return len(data) == len(node.inputs) and bool(
                node.attrs.axis % len(source.dims) == (1 if first else len(source.dims) - 1)
            )
        return node.op in (Op.MAX_POOL, Op.AVERAGE_POOL, Op.SOFTMAX) or (
            node.op == Op.ADD and source.size == data[-1].size
        )


def _absorb(layer: Layer, node: Node, values: list[Array], data_first: bool) -> bool:
    """Takes an op that scales or shifts each channel into the convolution before it."""
    if not layer.arrays or not (data_first or node.op in (Op.ADD, Op.MUL)):
        return False
    factor, offset = layer.affine()
    values = [value.ravel().astype(np.float64) for value in values]
    if any(value.size not in (1, factor.size) for value in values):
        return False
    if node.op == Op.BATCH_NORM:
        gamma, beta, mean, variance = values
        variance = variance + (node.attrs.epsilon - np.float32(EPSILON).item())
        held = {"gamma": gamma * factor, "beta": beta, "mean": (mean - offset) / factor, "variance": variance}
    elif "bias" in layer.arrays and node.op in (Op.ADD, Op.SUB):
        held = {"bias": _ON_CONSTANTS[node.op](offset, values[0])}
    else:
        rule = _ON_CONSTANTS[node.op]
        held = as_batch_norm(
            rule(factor, values[0]) if node.op in (Op.MUL, Op.DIV) else factor, rule(offset, values[0])
        )
    layer.arrays = {"weights": layer.arrays["weights"], **held}
    return True


def as_batch_norm(factor: Array, offset: Array) -> dict[str, Array]:
    return {
        "gamma": factor,
        "beta": offset,
        "mean": np.zeros_like(factor),
        "variance": np.full_like(factor, 1 - EPSILON),
    }
