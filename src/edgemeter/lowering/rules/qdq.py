"""A float op between dequantize and quantize nodes becomes an integer op."""

from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Match, Pat
from edgemeter.lowering.rules.rule import Listed, Piece, Rule, then, unary, unbiased
from edgemeter.lowering.rules.switches import KEEPERS

_PROBES: dict[str, Piece] = {
    **{op: KEEPERS[op] for op in ("sigmoid", "leaky_relu", "max_pool", "average_pool", "global_average_pool")},
    "conv": lambda net, x: net.conv(x, 32),
    "matmul": unbiased,
    "dense": unbiased,
    "add": lambda net, x: net.op("add", [x, net.input(x.dims)]),
    "mul": lambda net, x: net.op("mul", [x, net.input(x.dims)]),
    "concat": lambda net, x: net.concat([x, net.input(x.dims)], 1),
    "constant_operand": lambda net, x: net.op("add", [x, net.constant(x.dims)]),
    "shared_input": lambda net, x: net.op("add", [x, net.conv(x, 32)]),
    "softmax": unary("softmax"),
    "reshape": lambda net, x: net.reshape(x, (1, -1)),
    "transpose": lambda net, x: net.transpose(x, (0, 2, 1, 3)),
    "resize": KEEPERS["resize_nearest"],
    "split": lambda net, x: net.split(x, 1, 1)[0],
    "pad": lambda net, x: net.pad_edges(x, 1),
}
_SWITCHES = ("constant_operand", "shared_input")  # which `stays_signed` reads
_ONLY_IN_TFLITE = ("conv_transpose", "sub", "slice", "mean", "tanh", "hard_swish", "relu", "relu6", "clip")


def _as_integer_op(match: Match) -> None:
    """An op can have any number of inputs and results, and share their dequantizing, so they are looked at here.

    A converter sees the integer weights that it would otherwise fold, and TFLite's writes its own integer op.
    A bias that is still float is rounded along with the op.
    """
    graph, kernel = match.graph, match.root
    by_converter = "convert:qdq" in graph.rules
    folded = graph.integers if "convert:reshape" in graph.rules else {}
    floats = [tensor for tensor in kernel.inputs if tensor.dtype.startswith("float") and tensor.size]
    floats = floats[:1] if kernel.op in (Op.RESIZE, Op.PAD, Op.CLIP) else floats
    if kernel.family in ("conv", "matmul") and len(floats) > 2 and floats[2].constant:
        floats = floats[:2]
    producers = [
        producer for tensor in floats if (producer := graph.producer.get(tensor)) and producer.op == Op.DEQUANTIZE
    ]
    tails = [_quantizer(graph, tensor) for tensor in kernel.outputs]
    if not producers or len(producers) + sum(tensor in folded for tensor in floats) < len(floats) or not all(tails):
        return
    ends = [*(producer.inputs[0] for producer in producers), *(tail[-1].outputs[0] for tail in tails)]
    if any(tensor in graph.signed and (kernel.family == "binary" or not tensor.constant) for tensor in ends):
        return
    integers = {tensor: folded[tensor] for tensor in floats if tensor in folded}
    integers |= {producer.outputs[0]: producer.inputs[0] for producer in producers}
    graph.set_inputs(kernel, [integers.get(tensor, tensor) for tensor in kernel.inputs])
    for producer in producers:
        if not producer.dead and not graph.uses[producer.outputs[0]]:
            graph.merge(producer, kernel, take_outputs=False)
    kernel.outputs = tuple(tail[-1].outputs[0] for tail in tails)
    graph.producer.update(dict.fromkeys(kernel.outputs, kernel))
    for absorbed in (each for tail in tails for each in tail):
        graph.merge(absorbed, kernel, take_outputs=False)
    kernel.from_qdq = not by_converter


def _as_dynamic(match: Match) -> None:
    """PyTorch spells dynamic quantization out: the input is rounded by its own range, and made float again."""
    graph, product = match.graph, match.root
    restore = graph.producer.get(product.inputs[0])
    rounding = restore and restore.op == Op.DEQUANTIZE and graph.producer.get(restore.inputs[0])
    ranging = rounding and rounding.op == Op.QUANTIZE and graph.producer.get(rounding.inputs[-1])
    if not (restore and rounding and ranging and ranging.op == Op.REDUCE_MAX and product.inputs[1] in graph.integers):
        return
    graph.set_inputs(product, [rounding.inputs[0], graph.integers[product.inputs[1]], *product.inputs[2:]])
    for kernel in (restore, rounding, ranging):
        if not any(graph.uses.get(tensor) for tensor in kernel.outputs):
            graph.merge(kernel, product, take_outputs=False)


def stays_signed(graph: KernelGraph) -> set[Tensor]:
    """Some runtimes fuse only unsigned data, and convert signed data only where one op reads it."""
    stuck, consumers = set[Tensor](), graph.consumers  # asked for before any rewrite
    for kernel in () if "convert:qdq" in graph.rules else graph.kernels:
        if kernel.op == Op.DEQUANTIZE and (source := kernel.inputs[0]).dtype == "int8":
            readers = sum(len(consumers.get(each.outputs[0], ())) for each in consumers[source])
            if source.constant or readers > 1:
                rule = "qdq:constant_operand" if source.constant else "qdq:shared_input"
                stuck.update(() if rule in graph.rules else (source,))
    return stuck


def _quantizer(graph: KernelGraph, tensor: Tensor) -> list[KernelNode]:
    """The quantize kernel that takes `tensor`, after any clamp that its range makes needless."""
    consumer = graph.consumers[tensor][0] if graph.uses.get(tensor) == 1 else None
    if consumer and consumer.op in (Op.RELU, Op.CLIP) and (rest := _quantizer(graph, consumer.outputs[0])):
        return [consumer, *rest]
    return [consumer] if consumer and consumer.op == Op.QUANTIZE else []


def _rule(op: str) -> Rule:
    probe = None
    if op in _PROBES:  # between two quantized ops, one that stays in float needs a dequantize of its own
        probe = Listed(32, then(_PROBES["conv"], _PROBES[op], unary("sigmoid")), "qdq", "dequantize", range(1, 2))
    patterns = () if op in _SWITCHES else (Pat("conv depthwise_conv" if op == Op.CONV else op, ...),)
    return Rule(f"qdq:{op}", probe, "profiler", "qdq", patterns, _as_integer_op)


RULES = (
    Rule("convert:dynamic", None, "", "qdq", (Pat("dense matmul conv", ...),), _as_dynamic),
    *map(_rule, (*_PROBES, *_ONLY_IN_TFLITE)),
    Rule("convert:qdq", None),
)
