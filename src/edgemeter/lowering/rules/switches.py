"""The rules that the folding and the layout pass follow. They are not local, so they have probes but no patterns."""

from edgemeter.graph.attrs import Window
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.lowering.rules.pairs import EPILOGUES
from edgemeter.lowering.rules.rule import (
    SIDE,
    Absorbed,
    Folded,
    KeepsBlocks,
    Listed,
    Piece,
    Rule,
    depthwise,
    second_operand,
    then,
    unary,
)

# The ops that may keep a blocked layout, by their roles.
KEEPERS: dict[str, Piece] = {
    **{what: piece for what, (_, piece) in EPILOGUES.items()},
    "mul": lambda net, x: net.op("mul", [x, second_operand(net, x)]),
    "broadcast_mul": lambda net, x: net.op("mul", [x, net.conv(net.global_pool(x), net.channels(x))]),
    "broadcast_add": lambda net, x: net.op("add", [x, net.conv(net.global_pool(x), net.channels(x))]),
    "concat": lambda net, x: net.concat([x, net.depthwise(x)], 1),
    "max_pool": lambda net, x: net.pool(x, "max_pool", 2, 2),
    "average_pool": lambda net, x: net.pool(x, "average_pool", 2, 2),
    "global_average_pool": lambda net, x: net.global_pool(x),
    "resize_nearest": lambda net, x: net.resize(x, (2 * SIDE, 2 * SIDE), "nearest"),
    "resize_linear": lambda net, x: net.resize(x, (2 * SIDE, 2 * SIDE), "linear", repeats=False),
}

_curve = unary("sin")
_once, _twice = (
    then(_curve, lambda n, x: n.op("sub", [x, x])),
    then(lambda n, x: n.op("sub", [_curve(n, x), _curve(n, x)])),
)


def _gate(net: GraphBuilder, x: Tensor) -> Tensor:
    y = depthwise(net, x)
    return depthwise(net, net.op("mul", [y, net.conv(net.global_pool(y, by_mean=True), 32)]))


def _half_conv(net: GraphBuilder, x: Tensor) -> Tensor:
    operands = [net.op("cast", [x], dtype="float16"), net.constant((32, 32, 1, 1), "float16")]
    return net.op("conv", operands, x.dims, attrs=Window(False, (1, 1), (1, 1), (1, 1), (0, 0, 0, 0)))


RULES = (
    Rule("fold:constants", Folded("sin", "float32")),
    Rule("fold:weights", Folded("dequantize", "float16")),
    Rule("fold:dequantize", Folded("dequantize", "int8")),
    Rule("fold:defaults", None),
    Rule("drop:identity", Absorbed(30, _curve, then(unary("identity"), _curve), _curve), "profiler"),
    Rule("drop:duplicates", Absorbed(30, _once, _twice, _curve), "profiler"),
    Rule("drop:neutral", None),
    Rule("keep:padding", None),  # that a converter would make part of a convolution
    Rule("layout:integer_last", Listed(32, depthwise, "uint8", "transpose", range(1, 100)), "profiler"),
    Rule("layout:mean_last", Listed(32, _gate, "uint8", "transpose", range(1, 3)), "profiler"),
    # Only float32 convolutions take the blocked layout.
    Rule("float16:as_float32", Listed(32, _half_conv, "float32", "from_blocked", range(1, 2)), "blocks"),
    *(Rule(f"blocked:{what}", KeepsBlocks(piece), "blocks") for what, piece in KEEPERS.items()),
)
