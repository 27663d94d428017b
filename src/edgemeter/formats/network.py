"""A network described layer by layer, with no file and no framework."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from edgemeter.records.errors import UsageError

Pair = int | Sequence[int]

_ONE_OP = {"relu": "Relu", "relu6": "Relu6", "sigmoid": "Sigmoid", "tanh": "Tanh"}
ACTIVATIONS = (*_ONE_OP, "hard_swish", "hard_sigmoid", "silu")


class Value(NamedTuple):
    """What a layer gives. `shape` is (batch, height, width, channels), or (batch, features)."""

    name: str
    shape: tuple[int, ...]

    @property
    def channels(self) -> int:
        return self.shape[-1]


class Network:
    """Each method adds a layer and returns its result. Results that no layer reads are the outputs.

    A convolution has a bias, and stands for one with a batch norm too, since every runtime folds that in.
    """

    def __init__(self, name: str = "network") -> None:
        self.name = name
        self.ir: dict[str, Any] = {}  # nn-Meter's
        self._calls: list[tuple[str, Value, tuple[Any, ...]]] = []

    def __repr__(self) -> str:
        return f"<Network {self.name!r}: {len(self._calls)} layers>"

    def input(self, height: int, width: int, channels: int = 3, *, batch: int = 1) -> Value:
        shape = tuple(self._count(size, "a size") for size in (batch, height, width, channels))
        return self._called("input", self._node("Placeholder", (), shape, {"shape": list(shape)}))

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
        channels, groups = self._count(channels, "channels"), self._count(groups, "groups")
        if channels % groups or x.shape[-1] % groups:
            raise self._error(
                f"{groups} groups don't divide {x.shape[-1]} and {channels} channels", "Use a common divisor"
            )
        sizes, attrs = self._window(x, kernel, stride, dilation, padding)
        attrs["weight_shape"] = [*attrs["kernel_shape"], x.shape[-1] // groups, channels]
        y = self._node("Conv2D", (x,), (*sizes, channels), attrs)
        return self.activation(self._called("conv", y, x, attrs, groups), activation)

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
        sizes, attrs = self._window(x, kernel, stride, dilation, padding)
        attrs["weight_shape"] = [*attrs["kernel_shape"], x.shape[-1], 1]
        y = self._node("DepthwiseConv2dNative", (x,), (*sizes, x.shape[-1]), attrs)
        return self.activation(self._called("depthwise_conv", y, x, attrs, x.shape[-1]), activation)

    def dense(self, x: Value, units: int, *, activation: str | None = None) -> Value:
        """An image is flattened first."""
        if len(x.shape) > 2:
            flat = x.shape[0], x.shape[1] * x.shape[2] * x.shape[3]
            x = self._called("flatten", self._node("Reshape", (x,), flat, {"shape": list(flat)}), x)
        y = self._node("MatMul", (x,), (x.shape[0], self._count(units, "units")), {})
        return self.activation(self._called("dense", y, x), activation)

    def max_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        """The stride is the kernel's size, unless it is given."""
        return self._pool("max_pool", "MaxPool", x, kernel, stride or kernel, padding)

    def average_pool(self, x: Value, kernel: Pair = 2, stride: Pair | None = None, *, padding: str = "valid") -> Value:
        return self._pool("average_pool", "AvgPool", x, kernel, stride or kernel, padding)

    def global_pool(self, x: Value) -> Value:
        """The mean of each channel, as an image of one pixel."""
        shape = self._image(x)[0], 1, 1, x.shape[-1]
        return self._called("global_pool", self._node("Mean", (x,), shape, {"reduction_indices": [1, 2]}), x)

    def add(self, a: Value, b: Value, *, activation: str | None = None) -> Value:
        return self.activation(self._binary("add", "Add", a, b), activation)

    def multiply(self, a: Value, b: Value) -> Value:
        """As with `add`, one of the two may be an image of one pixel."""
        return self._binary("mul", "Mul", a, b)

    def concat(self, parts: Sequence[Value]) -> Value:
        """Along the channels."""
        if len(parts) < 2 or len({part.shape[:-1] for part in parts}) > 1:
            raise self._error(
                f"shapes {[part.shape for part in parts]} can't be joined", "Give two or more of one size"
            )
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        return self._called("concat", self._node("ConcatV2", parts, shape, {"axis": [len(shape) - 1]}), *parts)

    def softmax(self, x: Value) -> Value:
        return self._called("softmax", self._node("Softmax", (x,), x.shape, {}), x)

    def activation(self, x: Value, name: str | None) -> Value:
        """relu, relu6, sigmoid, tanh, hard_swish, hard_sigmoid or silu. None adds nothing."""
        if name is None:
            return x
        if name in _ONE_OP:
            return self._called(name, self._node(_ONE_OP[name], (x,), x.shape, {}), x)
        if name not in ACTIVATIONS:
            raise self._error(f"no activation is called {name!r}", f"Use {', '.join(ACTIVATIONS)}")
        if name == "silu":
            return self.multiply(x, self.activation(x, "sigmoid"))
        y = self._node("Relu6", (self._node("Add", (x, self._scalar(3.0)), x.shape, {}),), x.shape, {})
        y = self._node("Mul", (y, self._scalar(1 / 6)), x.shape, {})
        return self._called(name, self._node("Mul", (x, y), x.shape, {}) if name == "hard_swish" else y, x)

    def _pool(self, op: str, kind: str, x: Value, kernel: Pair, stride: Pair, padding: str) -> Value:
        sizes, attrs = self._window(x, kernel, stride, 1, padding)
        attrs["ksize"] = attrs.pop("kernel_shape")
        return self._called(op, self._node(kind, (x,), (*sizes, x.shape[-1]), attrs), x, attrs)

    def _binary(self, op: str, kind: str, a: Value, b: Value) -> Value:
        large, small = (a.shape, b.shape) if a.shape >= b.shape else (b.shape, a.shape)
        if small != large and (len(large) != 4 or small != (large[0], 1, 1, large[3])):
            raise self._error(
                f"shapes {a.shape} and {b.shape} don't match", "Give equal ones, or one of a single pixel"
            )
        return self._called(op, self._node(kind, (a, b), large, {}), a, b)

    def _window(
        self, x: Value, kernel: Pair, stride: Pair, dilation: Pair, padding: str
    ) -> tuple[tuple[int, int, int], dict[str, Any]]:
        batch, height, width, _ = self._image(x)
        taps, steps, gaps = (
            self._pair(kernel, "a kernel"),
            self._pair(stride, "a stride"),
            self._pair(dilation, "a dilation"),
        )
        if padding == "valid":
            height, width = height - (taps[0] - 1) * gaps[0], width - (taps[1] - 1) * gaps[1]
        elif padding != "same":
            raise self._error(f"no padding is called {padding!r}", 'Use "same" or "valid"')
        if height < 1 or width < 1:
            raise self._error(f"a window of {taps} is larger than its image, {x.shape[1:3]}", 'Use padding="same"')
        attrs = {"kernel_shape": taps, "strides": steps, "dilations": gaps, "padding": padding.upper()}
        return (batch, -(-height // steps[0]), -(-width // steps[1])), attrs

    def _image(self, x: Value) -> tuple[int, ...]:
        if len(x.shape) != 4:
            raise self._error(f"{x.name} of shape {x.shape} is not an image", "Put this layer before `dense`")
        return x.shape

    def _pair(self, given: Pair, what: str) -> list[int]:
        if type(given) is int and given > 0:
            return [given, given]
        pair = list(given) if isinstance(given, Sequence) and len(given) == 2 else [given, given]
        return [self._count(each, what) for each in pair]

    def _count(self, given: Any, what: str) -> int:
        if not hasattr(given, "__index__") or given < 1:
            raise self._error(f"{given!r} won't do for {what}", "Give a whole number, 1 or more")
        return int(given)

    def _scalar(self, value: float) -> Value:
        return self._node("Const", (), (), {"tensor_shape": [], "constant": [value]})

    def _node(self, kind: str, inputs: Sequence[Value], shape: tuple[int, ...], attrs: dict[str, Any]) -> Value:
        ir, inbounds, shapes = self.ir, [], []
        name = f"{kind}_{len(ir)}"
        for source, dims in inputs:
            shapes.append(list(dims))
            if source not in ir or ir[source]["attr"]["output_shape"] != shapes[-1:]:
                raise self._error(f"{source} is another network's", "Use results of this one")
            inbounds.append(source)
        for source in inbounds:
            ir[source]["outbounds"].append(name)
        given = {"name": name, "type": kind, "attr": attrs, "input_shape": shapes, "output_shape": [list(shape)]}
        ir[name] = {"attr": given, "inbounds": inbounds, "outbounds": []}
        return Value(name, shape)

    def _called(self, op: str, result: Value, *arguments: Any) -> Value:
        self._calls.append((op, result, arguments))
        return result

    def _error(self, cause: str, fix: str) -> UsageError:
        return UsageError(self.name, cause, fix)


def runnable_bytes(network: Network, model_format: str) -> bytes:
    """The network as a TFLite or ONNX file, with seeded weights."""
    from edgemeter.formats.writing import new_builder, write_model

    net, made = new_builder(model_format), dict[str, Any]()
    if all(op == "input" for op, *_ in network._calls):
        raise UsageError(network.name, "it has no layers", "Add one")
    for op, result, arguments in network._calls:
        inputs = [made[each.name] for each in arguments if isinstance(each, Value)]
        window, *groups = [each for each in arguments if not isinstance(each, Value)] or [{}]
        same, x = window.get("padding") == "SAME", inputs[0] if inputs else None
        if x is None:
            y = net.input(net.image(result.channels, result.shape[1:3], result.shape[0]))
        elif groups:
            y = net.conv(
                x,
                result.channels,
                window["kernel_shape"],
                window["strides"],
                dilation=window["dilations"],
                groups=groups[0],
                same=same,
                op=op,
            )
        elif window:
            y = net.pool(x, op, window["ksize"], window["strides"], same=same)
        elif op in ("relu", "relu6") and len(network.ir[arguments[0].name]["outbounds"]) == 1:
            y = net.activation(x, op)
        elif op == "hard_sigmoid" and net.channels_last:
            y = net.activation(net.op("add", [x, net.constant((), value=3)]), "relu6")
            y = net.op("mul", [y, net.constant((), value=1 / 6)])
        elif op in ("flatten", "dense", "global_pool", "concat"):
            axis = net.channel_axis if len(result.shape) == 4 else 1
            spelled = {
                "flatten": (net.reshape, x, result.shape),
                "dense": (net.dense, x, result.channels),
                "global_pool": (net.global_pool, x),
                "concat": (net.concat, inputs, axis),
            }
            method, *given = spelled[op]
            y = method(*given)  # type: ignore[operator]
        else:
            y = net.op(op, inputs)
        made[result.name] = y
    return write_model(net)
