"""Describing a network op by op, for the writers in `formats` to make runnable."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from edgemeter.graph.attrs import Attrs, Axis, MatMul, Pad, Reduce, Resize, Transpose, Window
from edgemeter.graph.model import Graph, Node, Quantization, Shape, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads, slide, spatial

# "dynamic" is int8 weights with float activations. "qdq" is int8, spelled as float ops between
# quantize and dequantize nodes. "int4" and "int4_float" are 4-bit weights in dense layers, which multiply in integers
# and in floats.
ACTIVATION_DTYPE = {
    "float32": "float32",
    "dynamic": "float32",
    "int8": "int8",
    "uint8": "uint8",
    "qdq": "int8",
    "int4": "float32",
    "int4_float": "float32",
}

Pair = int | Sequence[int]


class GraphBuilder:
    """Shapes are worked out here. Constants get their values from the writer unless they are given."""

    def __init__(
        self, model_format: str, *, channels_last: bool, precision: str = "float32", narrows_depthwise: bool = False
    ) -> None:
        self.format = model_format
        self.narrows_depthwise = narrows_depthwise  # in the precision "dynamic", whatever its size
        self.channels_last = channels_last
        self.precision = precision
        self.dtype = ACTIVATION_DTYPE[precision]
        self.quantized = self.dtype != "float32"
        self.channel_axis = -1 if channels_last else 1
        self.nodes: list[Node] = []
        self.inputs: list[Tensor] = []
        self._tensors = 0

    def graph(self) -> Graph:
        """Whatever no op consumes is an output."""
        used = {tensor for node in self.nodes for tensor in node.inputs}
        outputs = [tensor for node in self.nodes for tensor in node.outputs if tensor not in used]
        inputs = [tensor for tensor in self.inputs if tensor in used]
        return Graph("probe", self.format, self.nodes, inputs, outputs, precision=self.precision)

    def tensor(self, shape: Sequence[int], dtype: str | None = None, scale: float = 1 / 16) -> Tensor:
        if min(shape, default=1) < 1:
            raise ValueError(f"empty tensor {shape}")
        self._tensors += 1
        tensor = Tensor(f"t{self._tensors}", tuple(int(size) for size in shape), dtype or self.dtype)
        if tensor.dtype in ("int8", "uint8"):
            tensor.quantization = Quantization(scale, 128 if tensor.dtype == "uint8" else 0)
        return tensor

    def input(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        self.inputs.append(self.tensor(shape, dtype))
        return self.inputs[-1]

    def constant(self, shape: Sequence[int], dtype: str | None = None, value: Any = None) -> Tensor:
        tensor = self.tensor(shape, dtype, 1 / 128)
        tensor.constant = True
        if value is not None:
            tensor.value = np.broadcast_to(np.asarray(value, tensor.dtype), tensor.dims).copy()
        return tensor

    def image(self, channels: int, sizes: Sequence[int], batch: int = 1) -> Shape:
        return (batch, *sizes, channels) if self.channels_last else (batch, channels, *sizes)

    def channels(self, x: Tensor) -> int:
        return x.dims[self.channel_axis]

    def sizes(self, x: Tensor) -> Shape:
        return spatial(x.dims, self.channels_last)

    def per_channel(self, x: Tensor) -> Tensor:
        count = self.channels(x)
        return self.constant((count,) if self.channels_last else (count, *(1,) * (len(x.dims) - 2)), x.dtype)

    def op(
        self,
        op: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
        attrs: Attrs | None = None,
    ) -> Tensor:
        """Any op with one output. By default that has the first input's type, and the inputs' broadcast shape."""
        if shape is None:
            shape = np.broadcast_shapes(*(tensor.dims for tensor in inputs))
        return self.multi(op, inputs, [self.tensor(shape, dtype or inputs[0].dtype)], attrs)[0]

    def multi(
        self, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: Attrs | None = None
    ) -> list[Tensor]:
        self.nodes.append(Node(outputs[0].name, Op(op), op, tuple(inputs), tuple(outputs), attrs))
        return list(outputs)

    def activation(self, x: Tensor, name: str | None) -> Tensor:
        """As a converter would write it: inside the last op where TFLite allows that, else as ops of its own."""
        if name is None or (name in ("relu", "relu6") and self.quantized and not self.channels_last):
            return x  # ONNX quantizers fold a clamp into the output range
        last = self.nodes[-1] if self.nodes else None
        if self.channels_last and name in ("relu", "relu6") and last and last.outputs[0] is x:  # noqa: SIM102
            if last.op in ("conv", "depthwise_conv", "dense", "add") and not last.activation:
                last.activation = Op(name)
                return x
        if name == "silu":
            return self.op("mul", [x, self.op("sigmoid", [x])])
        return self.op(name, [x])

    def conv(
        self,
        x: Tensor,
        channels: int,
        kernel: Pair = 1,
        stride: Pair = 1,
        *,
        dilation: Pair = 1,
        groups: int = 1,
        same: bool = True,
        op: str = "conv",
    ) -> Tensor:
        attrs, sizes = self._window(x, kernel, stride, dilation, same)
        depth = self.channels(x) // groups
        taps = attrs.kernel
        if op == "conv_transpose":
            steps = zip(self.sizes(x), taps, attrs.strides, strict=True)
            sizes = tuple(size * step if same else (size - 1) * step + width for size, width, step in steps)
            if same:
                attrs = replace(attrs, pads=same_pads(sizes, taps, attrs.strides, attrs.dilations))
        if self.channels_last:
            shape = (1, *taps, channels) if op == "depthwise_conv" else (channels, *taps, depth)
        else:
            shape = (depth, channels, *taps) if op == "conv_transpose" else (channels, depth, *taps)
        axis = 3 if self.channels_last and op == "depthwise_conv" else 0
        is_narrowed = op == "conv" or (self.channels_last and prod(shape) > 1024)
        is_narrowed = is_narrowed or (op == "depthwise_conv" and self.narrows_depthwise)
        keep_float = (self.precision == "dynamic" and not is_narrowed) or self.precision.startswith("int4")
        operands = self.weights(x, shape, channels, depth * prod(taps), axis, keep_float=keep_float)
        return self.op(op, [x, *operands], self.image(channels, sizes, x.dims[0]), attrs=replace(attrs, groups=groups))

    def depthwise(self, x: Tensor, kernel: Pair = 3, stride: Pair = 1, multiplier: int = 1, **more: Any) -> Tensor:
        count = self.channels(x)
        return self.conv(x, count * multiplier, kernel, stride, groups=count, op="depthwise_conv", **more)

    def pool(self, x: Tensor, op: str, kernel: Pair, stride: Pair, *, same: bool = False) -> Tensor:
        attrs, sizes = self._window(x, kernel, stride, 1, same)
        return self.op(op, [x], self.image(self.channels(x), sizes, x.dims[0]), attrs=attrs)

    def global_pool(self, x: Tensor, *, by_mean: bool = False) -> Tensor:
        """TFLite has only the mean, and PyTorch's newer exporter writes one to ONNX too."""
        axes = tuple(range(1, len(x.dims) - 1) if self.channels_last else range(2, len(x.dims)))
        return self.reduce(x, "mean" if self.channels_last or by_mean else "global_average_pool", axes)

    def dense(self, x: Tensor, units: int, *, transposed: bool = True) -> Tensor:
        depth = x.dims[-1]
        transposed = self.channels_last or (transposed and len(x.dims) == 2 and self.precision == "float32")
        operands = self.weights(x, (units, depth) if transposed else (depth, units), units, depth, 1 - transposed)
        return self.op("dense", [x, *operands], (*x.dims[:-1], units), attrs=MatMul(depth, transposed))

    def matmul(self, a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
        shape = (*a.dims[:-1], b.dims[-2 if transposed else -1])
        return self.op("matmul", [a, b], shape, attrs=MatMul(a.dims[-1], transposed))

    def reduce(self, x: Tensor, op: str, axes: Sequence[int], dtype: str | None = None) -> Tensor:
        axes = tuple(axis % len(x.dims) for axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.dims)]
        if op == "arg_max" and self.channels_last:
            del shape[axes[0]]
        return self.op(op, [x], shape, dtype, Reduce(axes))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        rest = x.size // abs(prod(shape))
        return self.op("reshape", [x], [rest if size == -1 else size for size in shape])

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return self.op("transpose", [x], [x.dims[axis] for axis in perm], attrs=Transpose(tuple(perm)))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = list(parts[0].dims)
        shape[axis] = sum(part.dims[axis] for part in parts)
        return self.op("concat", parts, shape, attrs=Axis(axis % len(shape)))

    def split(self, x: Tensor, count: int, axis: int) -> list[Tensor]:
        shape = list(x.dims)
        shape[axis] //= count
        return self.multi("split", [x], [self.tensor(shape, x.dtype) for _ in range(count)], Axis(axis % len(shape)))

    def pad(self, x: Tensor, pads: Sequence[tuple[int, int]], mode: Literal["zeros", "mirror"] = "zeros") -> Tensor:
        shape = [size + before + after for size, (before, after) in zip(x.dims, pads, strict=True)]
        return self.op("pad", [x], shape, attrs=Pad(mode, (*(each[0] for each in pads), *(each[1] for each in pads))))

    def pad_edges(self, x: Tensor, amount: int) -> Tensor:
        edges = [(amount, amount)] * len(self.sizes(x))
        return self.pad(x, [(0, 0), *edges, (0, 0)] if self.channels_last else [(0, 0), (0, 0), *edges])

    def resize(self, x: Tensor, sizes: Sequence[int], mode: str, *, repeats: bool = True) -> Tensor:
        shape = self.image(self.channels(x), sizes, x.dims[0])
        return self.op("resize", [x], shape, attrs=Resize(self.channels_last, mode, repeats))

    def weights(
        self, x: Tensor, shape: Shape, units: int, fan_in: int, axis: int = 0, *, keep_float: bool = False
    ) -> tuple[Tensor, Tensor]:
        """A matrix and its bias. The scale says how large the values may be for outputs to stay in range."""
        if self.precision == "float32" or keep_float:
            matrix = self.constant(shape, "float32")
        elif self.precision.startswith("int4"):
            matrix = self.constant(shape, "int4")
        else:
            matrix = self.constant(shape, "uint8" if self.precision == "uint8" and self.channels_last else "int8")
        per_channel = self.channels_last and matrix.dtype in ("int8", "int4")
        scale = float(np.float32(2 / fan_in**0.5 / (7 if matrix.dtype == "int4" else 127)))
        matrix.quantization = Quantization(
            scale, 128 if matrix.dtype == "uint8" else 0, units if per_channel else 1, axis
        )
        bias = self.constant((units,), "int32" if x.quantization else "float32")
        if x.quantization and x.quantization.scale:
            bias.quantization = Quantization(x.quantization.scale * scale, 0, matrix.quantization.scales)
        return matrix, bias

    def _window(self, x: Tensor, kernel: Pair, stride: Pair, dilation: Pair, same: bool) -> tuple[Window, Shape]:
        sizes = self.sizes(x)
        taps, strides, dilations = (
            (pair,) * len(sizes) if isinstance(pair, int) else tuple(pair) for pair in (kernel, stride, dilation)
        )
        pads, result = slide(sizes, taps, strides, dilations, same=same)
        return Window(self.channels_last, taps, strides, dilations, pads, same=same), result
