"""The public builder of networks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec

from edgemeter.formats.input_shapes import InputShapes, resolve_inputs
from edgemeter.formats.network import calls
from edgemeter.formats.network.calls import Addition, Mistake, Pair
from edgemeter.formats.network.layers import INPUT, Block, Layers
from edgemeter.graph.model import Graph, Shape
from edgemeter.records.errors import UsageError

Call = Callable[..., Addition]  # of the input's shape, how many layers back that was made, and the caller's arguments
MOST_REMEMBERED = 1 << 16
_remembered: dict[tuple[Call, Shape, int, tuple[Any, ...]], Addition] = {}  # a search makes the same calls again
_NOTHING = Addition((), (), 0, 0, (), 0, "")


class Value(msgspec.Struct, eq=False, gc=False):
    """What a layer gives. `shape` is (batch, height, width, channels), or (batch, features)."""

    shape: Shape
    channels: int
    index: int  # of the layer that made it
    kind: str  # of that layer
    owner: object  # stands for its network

    @property
    def name(self) -> str:
        """As the layer is called in the IR, and among a prediction's kernels."""
        return f"{self.kind}_{self.index}"

    def __repr__(self) -> str:
        return f"Value(name={self.name!r}, shape={self.shape})"


class Network:
    """Each method adds a layer and returns its result. Results that no layer reads are the outputs.

    A convolution has a bias, and stands for one with a batch norm too, since every runtime folds that in.
    """

    def __init__(self, name: str = "network") -> None:
        self.name = name
        self._blocks: list[Block] = [()]
        self._count = 0  # of layers
        self._token = object()
        self._ir: tuple[int, dict[str, Any]] = 0, {}

    def __repr__(self) -> str:
        return f"<Network {self.name!r}: {self._count} layers>"

    @property
    def ir(self) -> dict[str, Any]:
        """The network as nn-Meter's IR."""
        from edgemeter.formats.nn_meter.writer import write_ir

        if self._ir[0] != self._count:
            self._ir = self._count, write_ir(Layers(self.name, tuple(self._blocks)).graph())[0]
        return self._ir[1]

    def input(self, height: int, width: int, channels: int = 3, *, batch: int = 1) -> Value:
        return self._add(calls.image, Value((), 0, self._count, INPUT, self._token), (batch, height, width, channels))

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
        given = "Conv2D", channels, groups, kernel, stride, dilation, padding, activation
        return self._add(calls.conv, x, given)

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
        kind = "DepthwiseConv2dNative"
        given = kind, x.channels, x.channels, kernel, stride, dilation, padding, activation
        return self._add(calls.conv, x, given)

    def dense(self, x: Value, units: int, *, activation: str | None = None) -> Value:
        """An image is flattened first."""
        return self._add(calls.dense, x, (units, activation))

    def max_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        """The stride is the kernel's size, unless it is given."""
        return self._add(calls.pool, x, ("MaxPool", kernel, stride or kernel, padding))

    def average_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        return self._add(calls.pool, x, ("AvgPool", kernel, stride or kernel, padding))

    def global_pool(self, x: Value) -> Value:
        """The mean of each channel, as an image of one pixel."""
        return self._add(calls.global_pool, x, ())

    def add(self, a: Value, b: Value, *, activation: str | None = None) -> Value:
        return self._add(calls.binary, a, ("Add", b.shape, self._back(b), activation))

    def multiply(self, a: Value, b: Value) -> Value:
        """As with `add`, one of the two may be an image of one pixel."""
        return self._add(calls.binary, a, ("Mul", b.shape, self._back(b), None))

    def concat(self, parts: Sequence[Value]) -> Value:
        """Along the channels."""
        if len(parts) < 2:
            raise UsageError(self.name, f"shapes {[x.shape for x in parts]} can't be joined", "Give two or more")
        return self._add(calls.concat, parts[0], tuple([(part.shape, self._back(part)) for part in parts[1:]]))

    def softmax(self, x: Value) -> Value:
        return self._add(calls.softmax, x, ())

    def activation(self, x: Value, name: str | None) -> Value:
        """relu, relu6, sigmoid, tanh, hard_swish, hard_sigmoid or silu. None adds nothing."""
        return x if name is None else self._add(calls.activation, x, (name,))

    def block(self, function: Callable[..., Value], x: Value, *arguments: Any) -> Value:
        """The same as `function(self, x, *arguments)`, which is called only once for each shape and arguments.

        The function must add the same layers whenever those are the same, and read no result but `x`.
        """
        count = self._count
        result = self._add(_calls_of_block, x, (function, arguments))
        return result if self._count > count else function(self, x, *arguments)

    def _back(self, x: Value) -> int:
        if x.owner is not self._token:
            raise UsageError(self.name, f"{x.name} is another network's", "Use results of this one")
        return self._count - x.index

    def _add(self, call: Call, x: Value, arguments: tuple[Any, ...]) -> Value:
        """A search spends much of its time here, so it calls nothing where it can help it."""
        back = self._count - x.index if x.owner is self._token else self._back(x)
        try:
            added = _remembered.get((call, x.shape, back, arguments)) or self._work_out(call, x.shape, back, arguments)
        except TypeError:  # a list can be no key
            is_block = call is _calls_of_block
            added = _NOTHING if is_block else self._work_out(call, x.shape, back, _hashable(arguments))
        blocks = self._blocks
        if added.joining:
            while len(blocks[-1]) + 1 < added.reach:  # its input was alive where the last block was cut off
                blocks[-2:] = [blocks[-2] + blocks[-1]]
            blocks[-1] += added.joining
        blocks += added.blocks
        self._count += added.count
        return Value(added.shape, added.channels, self._count - 1, added.kind, self._token)

    def _work_out(self, call: Call, shape: Shape, back: int, arguments: tuple[Any, ...]) -> Addition:
        if len(_remembered) > MOST_REMEMBERED:
            _remembered.clear()
        try:
            return _remembered.setdefault((call, shape, back, arguments), call(shape, back, *arguments))
        except Mistake as mistake:
            raise UsageError(self.name, *mistake.args) from None


def _hashable(argument: Any) -> Any:
    if isinstance(argument, Sequence) and not isinstance(argument, str):
        return tuple(map(_hashable, argument))
    if hasattr(argument, "tolist"):
        return _hashable(argument.tolist())
    return argument if isinstance(argument, Hashable) else repr(argument)


def _calls_of_block(shape: Shape, back: int, function: Callable[..., Value], arguments: tuple[Any, ...]) -> Addition:
    """Nothing if its layers can't stand alone, or if its result is not the last of them."""
    if back > 1:
        return _NOTHING
    net = Network()
    net._count = 1  # for the input
    try:
        last = function(net, Value(shape, shape[-1], 0, INPUT, net._token), *arguments)
    except UsageError:
        return _NOTHING
    if not (isinstance(last, Value) and last.owner is net._token and 0 < last.index == net._count - 1):
        return _NOTHING
    return Addition(net._blocks[0], tuple(net._blocks[1:]), 1, last.index, last.shape, last.channels, last.kind)


def layers_of(network: Network) -> Layers:
    first, *rest = network._blocks
    if not rest and not any(layer.sources for layer in first):
        raise UsageError(network.name, "it has no layers", "Add one")
    if len(first) == 1:  # the input is no block of its own
        first += rest.pop(0)
    return Layers(network.name, (first, *rest))


def read_network(name: str, network: Network, shapes: InputShapes) -> Graph:
    graph = layers_of(network).graph()
    if shapes:  # its sizes are fixed, so others can only be refused
        declared = {tensor.name: tensor.dims for tensor in graph.inputs}
        resolve_inputs(name, declared, shapes, graph.notes, resizable=False)
    return graph
