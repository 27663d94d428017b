"""Groups of ops that a runtime replaces with one."""

from math import prod

from edgemeter.graph.model import Tensor
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

# The op that replaces each chain, longest spelling first.
_CHAINS = (
    ("layer_norm", "mean sub pow mean add sqrt div mul add"),
    ("rms_norm", "pow mean add sqrt div mul"),
    ("gelu", "div erf add mul mul"),
    ("gelu", "mul erf add mul mul"),
    ("gelu", "div erf add mul"),
    ("gelu", "pow mul add mul tanh add mul"),
    ("silu", "sigmoid mul"),
    ("hard_swish", "hard_sigmoid mul"),
)


def replace_chains(plan: KernelGraph) -> None:
    """Spelled-out normalizations and activations."""
    chains: dict[str, list[tuple[str, list[str]]]] = {}
    for op, spelling in _CHAINS:
        if f"chain:{op}" in plan.rules:
            first, *rest = spelling.split()
            chains.setdefault(first, []).append((op, rest))
    for step in plan.steps if chains else ():
        for op, rest in chains.get(step.op, ()):
            if not step.dead and step.outputs[0].dtype.startswith("float") and _replace(plan, step, op, rest):
                break


def _replace(plan: KernelGraph, first: KernelNode, op: str, rest: list[str]) -> bool:
    sources = [tensor for tensor in first.inputs if not plan.is_static(tensor)]
    if len(sources) != 1:
        return False
    source, chain = sources[0], [first]
    for wanted in rest:
        follower = next(
            (consumer for consumer in plan.consumers.get(chain[-1].outputs[0], ()) if consumer.op == wanted), None
        )
        if follower is None:
            return False
        chain.append(follower)
    inside = {source, *(step.outputs[0] for step in chain)}
    for tensor in [tensor for step in chain for tensor in step.inputs if tensor not in inside]:
        side = plan.producer.get(tensor)  # such as GELU's halving, written before the rest
        if side and op == "gelu" and side.op == "mul" and source in side.inputs and plan.sole_consumer(tensor):
            chain.insert(1, side)
        elif not (tensor.constant or tensor in plan.static):
            return False
    for step in chain[:-1]:
        if step.outputs[0] in plan.outputs or any(
            consumer not in chain for consumer in plan.consumers[step.outputs[0]]
        ):
            return False
    attrs = {}
    if op.endswith("norm"):
        kept = next(step for step in chain if step.op == "mean").outputs[0]
        if kept.dims[-1:] != (1,):
            return False
        attrs["row"] = source.size // max(prod(kept.dims), 1)
    for step in chain[1:]:
        plan.merge(step, first, take_outputs=step is chain[-1])
    plan.set_inputs(first, [source])
    first.become(op, **attrs)
    return True


def replace_qdq(plan: KernelGraph, *, by_converter: bool = False) -> None:
    """A float op between dequantize and quantize nodes becomes an integer op.

    A converter writes the target's own integer op, and sees the integer weights that a runtime would have folded.
    """
    if "qdq:conv" not in plan.rules or not any(step.op == "dequantize" for step in plan.steps):
        return
    stuck, folded = (set(), plan.integers) if by_converter else (_stays_signed(plan), {})
    for step in plan.steps:
        if step.dead or f"qdq:{'conv' if step.op == 'depthwise_conv' else step.op}" not in plan.rules:
            continue
        floats = [tensor for tensor in step.inputs if tensor.dtype.startswith("float") and tensor.size]
        floats = floats[:1] if step.op in ("resize", "pad") else floats
        producers = [
            producer for tensor in floats if (producer := plan.producer.get(tensor)) and producer.op == "dequantize"
        ]
        tails = [_quantizer(plan, tensor) for tensor in step.outputs]
        if not producers or len(producers) + sum(tensor in folded for tensor in floats) < len(floats) or not all(tails):
            continue
        ends = [*(producer.inputs[0] for producer in producers), *(tail[-1].outputs[0] for tail in tails)]
        if any(tensor in stuck and (step.family == "binary" or not tensor.constant) for tensor in ends):
            continue
        integers = {tensor: folded[tensor] for tensor in floats if tensor in folded}
        integers |= {producer.outputs[0]: producer.inputs[0] for producer in producers}
        plan.set_inputs(step, [integers.get(tensor, tensor) for tensor in step.inputs])
        for producer in producers:
            if (
                not producer.dead
                and not plan.consumers[producer.outputs[0]]
                and producer.outputs[0] not in plan.outputs
            ):
                plan.merge(producer, step, take_outputs=False)
        step.outputs = tuple(tail[-1].outputs[0] for tail in tails)
        plan.producer.update(dict.fromkeys(step.outputs, step))
        for absorbed in (each for tail in tails for each in tail):
            plan.merge(absorbed, step, take_outputs=False)
        if not by_converter:
            step.become(step.op, qdq=True)


def _stays_signed(plan: KernelGraph) -> set[Tensor]:
    """Some runtimes fuse only unsigned data, and convert signed data only where one op reads it."""
    stuck: set[Tensor] = set()
    for step in plan.steps:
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
