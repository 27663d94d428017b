"""Finding out what a runtime fuses, folds and rearranges, by trying it."""

from collections.abc import Callable, Iterator
from functools import partial

from edgemeter.formats.writing import new_builder
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.lowering.fusion import ACTIVATIONS
from edgemeter.records.errors import RunError
from edgemeter.training.bench import AnyBench
from edgemeter.training.probes import blocks
from edgemeter.training.probes.specs import runnable

Piece = Callable[[GraphBuilder, Tensor], Tensor]

_SIDE = 24


def _unary(op: str, net: GraphBuilder, x: Tensor) -> Tensor:
    return net.activation(x, op) if op == "silu" else net.op(op, [x])


def _side(net: GraphBuilder, x: Tensor) -> Tensor:
    """A second operand that shares the layout of a convolution's result."""
    return net.pool(net.input(x.dims), "max_pool", 3, 1, same=True) if len(x.dims) == 4 else net.input(x.dims)


def _along_channels(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.per_channel(x) if len(x.dims) == 4 else net.constant(x.dims[-1:])


def _unbiased(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.matmul(x, net.constant((x.dims[-1], 64)))


_FOLLOWERS: dict[str, Piece] = {
    **{op: partial(_unary, "relu6" if op == "clip" else op) for op in sorted(ACTIVATIONS - {"relu6"})},
    "batch_norm": blocks.batch_norm,
    "bias": lambda net, x: net.op("add", [x, _along_channels(net, x)]),
    "scale": lambda net, x: net.op("mul", [x, net.per_channel(x) if len(x.dims) == 4 else blocks.scalar(net, 0.3)]),
    "residual": lambda net, x: net.op("add", [x, _side(net, x)]),
}
_KEEPERS: dict[str, Piece] = {
    **_FOLLOWERS,
    "mul": lambda net, x: net.op("mul", [x, _side(net, x)]),
    "broadcast_mul": lambda net, x: net.op("mul", [x, net.conv(net.global_pool(x), net.channels(x))]),
    "broadcast_add": lambda net, x: net.op("add", [x, net.conv(net.global_pool(x), net.channels(x))]),
    "concat": lambda net, x: net.concat([x, net.depthwise(x)], 1),
    "max_pool": lambda net, x: net.pool(x, "max_pool", 2, 2),
    "average_pool": lambda net, x: net.pool(x, "average_pool", 2, 2),
    "global_average_pool": lambda net, x: net.global_pool(x),
    "resize_nearest": lambda net, x: net.resize(x, (2 * _SIDE, 2 * _SIDE), "nearest"),
    "resize_linear": lambda net, x: net.resize(x, (2 * _SIDE, 2 * _SIDE), "linear", repeats=False),
}
# Each host, with the shape of its input. 30 channels fit no blocked layout; 32 fit them all.
_HOSTS: dict[str, tuple[int | tuple[int, ...], Piece]] = {
    "conv": (30, lambda net, x: net.depthwise(x, 3)),
    "blocked_conv": (32, lambda net, x: net.depthwise(x, 3)),
    "conv_transpose": (30, lambda net, x: net.conv(x, 30, 2, 2, op="conv_transpose")),
    "dense": ((256, 4), lambda net, x: net.dense(x, 64)),
    "matmul": ((4, 64, 4), lambda net, x: net.matmul(x, net.input((4, 4, 64)))),
    "add": (30, lambda net, x: net.op("add", [x, net.input(x.dims)])),
}
_CHAINS: dict[str, tuple[Piece, Piece]] = {
    "layer_norm": (partial(blocks.layer_norm, spelled=True), blocks.layer_norm),
    "rms_norm": (blocks.spelled_rms_norm, blocks.layer_norm),
    "gelu": (blocks.spelled_gelu, partial(_unary, "gelu")),
    "silu": (partial(_unary, "silu"), lambda net, x: net.op("silu", [x])),
    "hard_swish": (
        lambda net, x: net.op("mul", [x, net.op("hard_sigmoid", [x])]),
        partial(_unary, "hard_swish"),
    ),
}
_QUANTIZED: dict[str, Piece] = {
    **{op: _KEEPERS[op] for op in ("sigmoid", "leaky_relu", "max_pool", "average_pool", "global_average_pool")},
    "conv": lambda net, x: net.conv(x, 32),
    "matmul": _unbiased,
    "dense": _unbiased,
    "add": lambda net, x: net.op("add", [x, net.input(x.dims)]),
    "mul": lambda net, x: net.op("mul", [x, net.input(x.dims)]),
    "concat": lambda net, x: net.concat([x, net.input(x.dims)], 1),
    "constant_operand": lambda net, x: net.op("add", [x, net.constant(x.dims)]),
    "shared_input": lambda net, x: net.op("add", [x, net.conv(x, 32)]),
    "softmax": partial(_unary, "softmax"),
    "reshape": lambda net, x: net.reshape(x, (1, -1)),
    "transpose": lambda net, x: net.transpose(x, (0, 2, 1, 3)),
    "resize": _KEEPERS["resize_nearest"],
    "split": lambda net, x: net.split(x, 1, 1)[0],
    "pad": lambda net, x: net.pad_edges(x, 1),
}


class Discovery:
    """Where the runtime has a profiler, its list of kernels is the evidence. Where not, time is."""

    def __init__(self, bench: AnyBench) -> None:
        self.bench, self.format = bench, bench.target.runtime.format
        self._listed: dict[bytes, list[str] | None] = {}
        self.profiles = self._kernels(self._net(30, _HOSTS["conv"][1])) is not None

    def rules(self) -> list[str]:
        found = [*self._folds(), *self._layouts()]
        blocked = any(rule.startswith("block:") for rule in found)
        tail = partial(_unary, "neg")
        for host, (shape, first) in _HOSTS.items():
            for name, second in _FOLLOWERS.items() if blocked or host != "blocked_conv" else ():
                start = _unbiased if (host, name) == ("dense", "bias") else first
                alone = _then(start, lambda net, x: (_side(net, x), x)[1]) if name == "residual" else start
                # Some fusions skip an op whose result is the model's output, so another follows.
                if self._adds_nothing(shape, _then(alone, tail), _then(start, second, tail), second):
                    found.append(f"{host}+{name}")
        return sorted({*found, *self._absorbed_inputs(), *self._spellings()})

    def _folds(self) -> Iterator[str]:
        """Timed, since an op that works once and then returns at once still shows in a profile."""
        stored = "float16" if self.format == "tflite" else "int8"
        rule = "fold:weights" if self.format == "tflite" else "fold:dequantize"
        for name, op, dtype in (("fold:constants", "sin", "float32"), (rule, "dequantize", stored)):
            times = []
            for fixed, rows in ((True, 512), (False, 512), (False, 1)):
                net = new_builder(self.format)
                source = net.constant((rows, 512), dtype) if fixed else net.input((rows, 512), dtype)
                table = net.op(op, [source], dtype="float32")
                net.op("gather", [table, net.input((1,), "int32")], (1, 512), axis=0)
                times.append(self._time(net))
            if times[0] - times[2] < (times[1] - times[2]) / 20:
                yield name

    def _layouts(self) -> Iterator[str]:
        if not self.profiles:
            return
        conv = _HOSTS["conv"][1]
        for block in (4, 8, 16, 32):  # a pool takes the blocked layout only with whole blocks
            if self._reorders(self._net(block, _KEEPERS["max_pool"])):
                yield f"block:{block}"
                for name, piece in _KEEPERS.items():
                    # The pool keeps the op from fusing into the convolution before it.
                    net = self._net(32, _then(conv, lambda net, x: net.pool(x, "max_pool", 1, 1), piece, conv))
                    if self._reorders(net) == len(net.inputs) + 1:
                        yield f"blocked:{name}"
                break
        if "Transpose" in (self._kernels(self._net(32, conv, "uint8")) or ()):
            yield "layout:integer_last"

    def _absorbed_inputs(self) -> Iterator[str]:
        def pad(net: GraphBuilder, x: Tensor) -> Tensor:
            return net.pad_edges(x, 1)

        pieces: dict[str, Piece] = {
            "conv": lambda net, x: net.depthwise(x, 3, same=False),
            "average_pool": lambda net, x: net.pool(x, "average_pool", 3, 2),
            "max_pool": lambda net, x: net.pool(x, "max_pool", 3, 2),
        }
        for host, piece in pieces.items():
            for prefix, precision in (("pad", "float32"), ("integer_pad", "int8")):
                if self._adds_nothing(30, piece, _then(pad, piece), pad, precision):
                    yield f"{prefix}+{host}"

        def flip(net: GraphBuilder, x: Tensor) -> Tensor:
            return net.transpose(x, (0, 2, 1))

        def product(net: GraphBuilder, x: Tensor) -> Tensor:
            return net.matmul(net.input((4, 2, 64)), x)

        if self._adds_nothing((4, 64, 64), product, _then(flip, product), flip):
            yield "transpose+matmul"

    def _spellings(self) -> Iterator[str]:
        """ONNX spells things out in ways that TFLite's converter has already resolved."""
        if self.format != "onnx" or not self.profiles:
            return
        for name, (spelled, native) in _CHAINS.items():
            if self._adds_nothing((1, 16, 64), native, spelled, spelled):
                yield f"chain:{name}"
        for name, piece in _QUANTIZED.items():
            # Between two convolutions, an op that stays in float needs a dequantize of its own.
            tail = _then(_QUANTIZED["conv"], piece, lambda net, x: net.op("sigmoid", [x]))
            if (self._kernels(self._net(32, tail, "qdq")) or []).count("DequantizeLinear") == 1:
                yield f"qdq:{name}"
        if "Cast" not in (self._kernels(self._net((8, 64), lambda net, x: net.dense(x, 64), "dynamic")) or ["Cast"]):
            yield "integer_matmul+rescale"
        curve = partial(_unary, "sin")
        if self._adds_nothing(30, curve, _then(partial(_unary, "identity"), curve), curve):
            yield "drop:identity"
        doubled = _then(curve, lambda net, x: net.op("sub", [x, x]))
        if self._adds_nothing(30, doubled, lambda net, x: net.op("sub", [curve(net, x), curve(net, x)]), curve):
            yield "drop:duplicates"

    def _adds_nothing(
        self,
        shape: int | tuple[int, ...],
        without: Piece,
        together: Piece,
        extra: Piece,
        precision: str = "float32",
    ) -> bool:
        base, both = (self._net(shape, piece, precision) for piece in (without, together))
        if self.profiles:
            before, after = (self._kernels(net) for net in (base, both))
            return before is not None and after is not None and _work(after) <= _work(before)
        alone = self._net(base.nodes[0].outputs[0].dims, extra, precision)
        return self._time(both) - self._time(base) < 0.3 * self._time(alone)

    def _net(self, shape: int | tuple[int, ...], piece: Piece, precision: str = "float32") -> GraphBuilder:
        net = new_builder(self.format, precision)
        piece(net, net.input(net.image(shape, (_SIDE, _SIDE)) if isinstance(shape, int) else shape))
        return net

    def _kernels(self, net: GraphBuilder) -> list[str] | None:
        """None when the runtime can't run or profile the net."""
        graph, data = runnable(net, "fusion")
        if data not in self._listed:
            try:
                self._listed[data] = self.bench.kernels(graph, data)
            except RunError:
                self._listed[data] = None
        return self._listed[data]

    def _reorders(self, net: GraphBuilder) -> int:
        return sum(name.startswith("Reorder") for name in self._kernels(net) or ())

    def _time(self, net: GraphBuilder) -> float:
        try:
            return self.bench.fastest(*runnable(net, "fusion"))
        except RunError:
            return float("nan")  # every comparison with it is false


def _then(*pieces: Piece) -> Piece:
    def chain(net: GraphBuilder, x: Tensor) -> Tensor:
        for piece in pieces:
            x = piece(net, x)
        return x

    return chain


def _work(kernels: list[str]) -> int:
    return sum(not name.startswith("Reorder") for name in kernels)
