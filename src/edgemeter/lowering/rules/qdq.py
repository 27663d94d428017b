"""A float op between dequantize and quantize nodes becomes an integer op."""

from edgemeter.graph.model import Tensor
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
_ONLY_IN_TFLITE = ("conv_transpose", "sub", "slice", "mean", "tanh", "hard_swish")


def _as_integer_op(match: Match) -> None:
    """An op can have any number of inputs and results, and share their dequantizing, so they are looked at here.

    TFLite's converter writes its own integer op, and sees the integer weights that a runtime would have folded.
    """
    plan, step = match.graph, match.root
    by_converter = "convert:qdq" in plan.rules
    folded = plan.integers if by_converter else {}
    floats = [tensor for tensor in step.inputs if tensor.dtype.startswith("float") and tensor.size]
    floats = floats[:1] if step.op in ("resize", "pad") else floats
    producers = [
        producer for tensor in floats if (producer := plan.producer.get(tensor)) and producer.op == "dequantize"
    ]
    tails = [_quantizer(plan, tensor) for tensor in step.outputs]
    if not producers or len(producers) + sum(tensor in folded for tensor in floats) < len(floats) or not all(tails):
        return
    ends = [*(producer.inputs[0] for producer in producers), *(tail[-1].outputs[0] for tail in tails)]
    if any(tensor in plan.signed and (step.family == "binary" or not tensor.constant) for tensor in ends):
        return
    integers = {tensor: folded[tensor] for tensor in floats if tensor in folded}
    integers |= {producer.outputs[0]: producer.inputs[0] for producer in producers}
    plan.set_inputs(step, [integers.get(tensor, tensor) for tensor in step.inputs])
    for producer in producers:
        if not producer.dead and not plan.consumers[producer.outputs[0]] and producer.outputs[0] not in plan.outputs:
            plan.merge(producer, step, take_outputs=False)
    step.outputs = tuple(tail[-1].outputs[0] for tail in tails)
    plan.producer.update(dict.fromkeys(step.outputs, step))
    for absorbed in (each for tail in tails for each in tail):
        plan.merge(absorbed, step, take_outputs=False)
    if not by_converter:
        step.become(step.op, qdq=True)


def stays_signed(plan: KernelGraph) -> set[Tensor]:
    """Some runtimes fuse only unsigned data, and convert signed data only where one op reads it."""
    stuck: set[Tensor] = set()
    for step in () if "convert:qdq" in plan.rules else plan.steps:
        if step.op == "dequantize" and (source := step.inputs[0]).dtype == "int8":
            readers = sum(len(plan.consumers.get(each.outputs[0], ())) for each in plan.consumers[source])
            if source.constant or readers > 1:
                rule = "qdq:constant_operand" if source.constant else "qdq:shared_input"
                stuck.update(() if rule in plan.rules else (source,))
    return stuck


def _quantizer(plan: KernelGraph, tensor: Tensor) -> list[KernelNode]:
    """The quantize step that takes `tensor`, after any clamp that its range makes needless."""
    consumer = plan.sole_consumer(tensor)
    if consumer and consumer.op in ("relu", "clip") and (rest := _quantizer(plan, consumer.outputs[0])):
        return [consumer, *rest]
    return [consumer] if consumer and consumer.op == "quantize" else []


def _rule(op: str) -> Rule:
    probe = None
    if op in _PROBES:  # between two quantized ops, one that stays in float needs a dequantize of its own
        probe = Listed(32, then(_PROBES["conv"], _PROBES[op], unary("sigmoid")), "qdq", "DequantizeLinear", range(1, 2))
    patterns = () if op in _SWITCHES else (Pat("conv depthwise_conv" if op == "conv" else op, ...),)
    return Rule(f"qdq:{op}", probe, "onnx profiler", "qdq", patterns, _as_integer_op)


RULES = (*map(_rule, (*_PROBES, *_ONLY_IN_TFLITE)), Rule("convert:qdq", None))
