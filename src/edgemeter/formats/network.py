"""A network described layer by layer, with no file and no framework."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeVar

from edgemeter.graph.attrs import Attrs, Axis, MatMul, Reduce, Window
from edgemeter.graph.model import Graph, Node, Shape, Tensor, unread_results
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads
from edgemeter.records.errors import UsageError

Pair = int | Sequence[int]
T = TypeVar("T")

ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "hard_swish", "hard_sigmoid", "silu")
_INSIDE_LAYERS: dict[str | None, Op | None] = {None: None, "relu": Op.RELU, "relu6": Op.RELU6}
# Layers are named as in nn-Meter's IR.
_OPS = {
    "Conv2D": Op.CONV,
    "DepthwiseConv2dNative": Op.DEPTHWISE_CONV,
    "MatMul": Op.DENSE,
    "MaxPool": Op.MAX_POOL,
    "AvgPool": Op.AVERAGE_POOL,
    "Mean": Op.MEAN,
    "ConcatV2": Op.CONCAT,
    **{name.title().replace("_", ""): Op(name) for name in ("add", "mul", "reshape", "softmax", *ACTIVATIONS)},
}
_NAMES = {op.value: name for name, op in _OPS.items()}
_OVER_PIXELS = Reduce((1, 2))


class Value(Tensor, eq=False, gc=False):
    """What a layer gives. `shape` is (batch, height, width, channels), or (batch, features)."""

    shape: Shape

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def __repr__(self) -> str:
        return f"Value(name={self.name!r}, shape={self.shape})"


class _Mistake(Exception):
    """A cause and a fix, from code that does not know the network's name."""


class Network:
    """Each method adds a layer and returns its result. Results that no layer reads are the outputs.

    A convolution has a bias, and stands for one with a batch norm too, since every runtime folds that in.
    """

    def __init__(self, name: str = "network") -> None:
        self.name = name
        self._nodes: list[Node] = []
        self._inputs: list[Tensor] = []
        self._values: set[Tensor] = set()
        self._ir: tuple[int, dict[str, Any]] = 0, {}

    def __repr__(self) -> str:
        return f"<Network {self.name!r}: {len(self._values)} layers>"

    @property
    def ir(self) -> dict[str, Any]:
        """The network as nn-Meter's IR."""
        from edgemeter.formats.nn_meter.writer import write_ir

        if self._ir[0] != len(self._values):
            self._ir = len(self._values), write_ir(Graph(self.name, "", self._nodes, self._inputs, []))[0]
        return self._ir[1]

    def input(self, height: int, width: int, channels: int = 3, *, batch: int = 1) -> Value:
        shape = tuple(self._checked(_count, size, "a size") for size in (batch, height, width, channels))
        self._inputs.append(value := Value(f"Placeholder_{len(self._values)}", shape, "float32"))
        self._values.add(value)
        return value

    def conv(
        self,
        x: Value,
        channels: int,
        kernel: Pair = 1,
        stride: Pair = 1,
        *,
        activation: str | None = None,
        groups: int = 1,
        dilation: Pair = 1,
        padding: str = "same",
    ) -> Value:
        """`padding` is "same" or "valid"."""
        layer = self._checked(_conv, x.shape, channels, groups, kernel, stride, dilation, padding)
        return self._weighted("Conv2D", x, layer, activation)

    def depthwise(
        self,
        x: Value,
        kernel: Pair = 3,
        stride: Pair = 1,
        *,
        activation: str | None = None,
        dilation: Pair = 1,
        padding: str = "same",
    ) -> Value:
        shape = x.shape
        layer = self._checked(_conv, shape, shape[-1], shape[-1], kernel, stride, dilation, padding)
        return self._weighted("DepthwiseConv2dNative", x, layer, activation)

    def dense(self, x: Value, units: int, *, activation: str | None = None) -> Value:
        """An image is flattened first."""
        units, batch, depth = self._checked(_count, units, "units"), x.shape[0], prod(x.shape[1:])
        if len(x.shape) > 2:
            x = self._layer("Reshape", (x,), (batch, depth))
        return self._weighted("MatMul", x, ((batch, units), MatMul(depth), (depth, units)), activation)

    def max_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        """The stride is the kernel's size, unless it is given."""
        return self._pool("MaxPool", x, kernel, stride or kernel, padding)

    def average_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        return self._pool("AvgPool", x, kernel, stride or kernel, padding)

    def global_pool(self, x: Value) -> Value:
        """The mean of each channel, as an image of one pixel."""
        batch, _, _, channels = self._checked(_image, x.shape)
        return self._layer("Mean", (x,), (batch, 1, 1, channels), _OVER_PIXELS)

    def add(self, a: Value, b: Value, *, activation: str | None = None) -> Value:
        return self.activation(self._binary("Add", a, b), activation)

    def multiply(self, a: Value, b: Value) -> Value:
        """As with `add`, one of the two may be an image of one pixel."""
        return self._binary("Mul", a, b)

    def concat(self, parts: Sequence[Value]) -> Value:
        """Along the channels."""
        if len(parts) < 2 or len({part.shape[:-1] for part in parts}) > 1:
            cause = f"shapes {[part.shape for part in parts]} can't be joined"
            raise UsageError(self.name, cause, "Give two or more of one size")
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        return self._layer("ConcatV2", tuple(parts), shape, Axis(len(shape) - 1))

    def softmax(self, x: Value) -> Value:
        return self._layer("Softmax", (x,), x.shape)

    def activation(self, x: Value, name: str | None) -> Value:
        """relu, relu6, sigmoid, tanh, hard_swish, hard_sigmoid or silu. None adds nothing."""
        if name is None:
            return x
        if name not in ACTIVATIONS:
            raise UsageError(self.name, f"no activation is called {name!r}", f"Use {', '.join(ACTIVATIONS)}")
        if name == "silu":
            return self.multiply(x, self.activation(x, "sigmoid"))
        return self._layer(_NAMES[name], (x,), x.shape)

    def _pool(self, kind: str, x: Value, kernel: Pair, stride: Pair, padding: str) -> Value:
        shape, window, _ = self._checked(_conv, x.shape, x.shape[-1], 1, kernel, stride, 1, padding)
        return self._layer(kind, (x,), shape, window)

    def _binary(self, kind: str, a: Value, b: Value) -> Value:
        large, small = (a.shape, b.shape) if a.shape >= b.shape else (b.shape, a.shape)
        if small != large and (len(large) != 4 or small != (large[0], 1, 1, large[3])):
            cause = f"shapes {a.shape} and {b.shape} don't match"
            raise UsageError(self.name, cause, "Give equal ones, or one of a single pixel")
        return self._layer(kind, (a, b), large)

    def _weighted(self, kind: str, x: Value, layer: tuple[Shape, Attrs, Shape], activation: str | None) -> Value:
        """`layer` is the result's shape, the attributes, and the weights' shape."""
        y = self._layer(kind, (x,), layer[0], layer[1])
        node = self._nodes[-1]
        node.inputs = x, Tensor("weights", layer[2], "float32", True)
        if activation in _INSIDE_LAYERS:
            node.activation = _INSIDE_LAYERS[activation]
            return y
        return self.activation(y, activation)

    def _layer(self, kind: str, inputs: tuple[Tensor, ...], shape: Shape, attrs: Attrs | None = None) -> Value:
        values = self._values
        for x in inputs:
            if x not in values:
                raise UsageError(self.name, f"{x.name} is another network's", "Use results of this one")
        name = f"{kind}_{len(values)}"
        values.add(y := Value(name, shape, "float32"))
        self._nodes.append(Node(name, _OPS[kind], kind, inputs, (y,), attrs))
        return y

    def _checked(self, work_out: Callable[..., T], *given: Any) -> T:
        try:
            try:
                return work_out(*given)
            except TypeError:  # a list can be no key of a cache
                return getattr(work_out, "__wrapped__", work_out)(*given)
        except _Mistake as mistake:
            raise UsageError(self.name, *mistake.args) from None


@lru_cache(1 << 14, typed=True)
def _conv(
    shape: Shape, channels: int, groups: int, kernel: Pair, stride: Pair, dilation: Pair, padding: str
) -> tuple[Shape, Window, Shape]:
    """The result's shape, the window, and the weights' shape."""
    (batch, height, width, depth), channels, groups = (
        _image(shape),
        _count(channels, "channels"),
        _count(groups, "groups"),
    )
    if channels % groups or depth % groups:
        raise _Mistake(f"{groups} groups don't divide {depth} and {channels} channels", "Use a common divisor")
    taps, steps, gaps = _pair(kernel, "a kernel"), _pair(stride, "a stride"), _pair(dilation, "a dilation")
    sizes, pads = _slide((height, width), taps, steps, gaps, padding)
    window = Window(True, taps, steps, gaps, pads, groups, padding == "same")
    return (batch, *sizes, channels), window, (*taps, depth // groups, channels)


@lru_cache(1 << 12)
def _slide(sizes: Shape, taps: Shape, steps: Shape, gaps: Shape, padding: str) -> tuple[Shape, Shape]:
    """The result's height and width, and the padding."""
    if padding not in ("same", "valid"):
        raise _Mistake(f"no padding is called {padding!r}", 'Use "same" or "valid"')
    pads = same_pads(sizes, taps, steps, gaps) if padding == "same" else (0, 0, 0, 0)
    room = [sizes[i] + pads[i] + pads[i + 2] - (taps[i] - 1) * gaps[i] for i in (0, 1)]
    if min(room) < 1:
        raise _Mistake(f"a window of {list(taps)} is larger than its image, {sizes}", 'Use padding="same"')
    return (-(-room[0] // steps[0]), -(-room[1] // steps[1])), pads


def _image(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise _Mistake(f"a result of shape {shape} is not an image", "Put this layer before `dense`")
    return shape


def _pair(given: Pair, what: str) -> Shape:
    if type(given) is not int and isinstance(given, Sequence) and len(given) == 2:
        return _count(given[0], what), _count(given[1], what)
    return (_count(given, what),) * 2


def _count(given: Any, what: str) -> int:
    if not hasattr(given, "__index__") or given < 1:
        raise _Mistake(f"{given!r} won't do for {what}", "Give a whole number, 1 or more")
    return int(given)


def graph_of(network: Network) -> Graph:
    """Its format is the IR's, since it too has no weights and is converted before it runs."""
    if not (nodes := network._nodes.copy()):
        raise UsageError(network.name, "it has no layers", "Add one")
    return Graph(network.name, "nn-meter-ir", nodes, network._inputs.copy(), unread_results(nodes))


def runnable_bytes(network: Network, model_format: str) -> bytes:
    """The network as a TFLite or ONNX file, with seeded weights."""
    from edgemeter.formats.writing import new_builder, write_model

    graph, net = graph_of(network), new_builder(model_format)
    readers = [tensor for node in graph.nodes for tensor in node.inputs]
    made = {x: net.input(net.image(x.dims[-1], x.dims[1:3], x.dims[0])) for x in graph.inputs}
    for node in graph.nodes:
        op, window, shape = node.op, node.attrs, node.outputs[0].dims
        x, *others = (made[tensor] for tensor in node.inputs if not tensor.constant)
        if op.family == "conv":
            more = {"dilation": window.dilations, "groups": window.groups, "same": window.same}
            y = net.conv(x, shape[-1], window.kernel, window.strides, op=op, **more)
        elif op.family == "pool":
            y = net.pool(x, op, window.kernel, window.strides, same=window.same)
        elif op in (Op.RELU, Op.RELU6) and readers.count(node.inputs[0]) == 1:
            y = net.activation(x, op)
        elif op == Op.HARD_SIGMOID and net.channels_last:
            y = net.activation(net.op("add", [x, net.constant((), value=3)]), "relu6")
            y = net.op("mul", [y, net.constant((), value=1 / 6)])
        elif op == Op.RESHAPE:
            y = net.reshape(x, shape)
        elif op == Op.DENSE:
            y = net.dense(x, shape[-1])
        elif op == Op.MEAN:
            y = net.global_pool(x)
        elif op == Op.CONCAT:
            y = net.concat([x, *others], net.channel_axis if len(shape) == 4 else 1)
        else:
            y = net.op(op, [x, *others])
        made[node.outputs[0]] = net.activation(y, node.activation)
    return write_model(net)
