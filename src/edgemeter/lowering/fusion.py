"""Pairs of ops that a runtime runs as one kernel."""

from edgemeter.graph.model import Tensor
from edgemeter.graph.windows import spatial
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

ACTIVATIONS = frozenset(
    ("relu", "relu6", "clip", "leaky_relu", "sigmoid", "tanh", "hard_sigmoid", "hard_swish", "silu", "gelu")
)
_AFFINE = ("batch_norm", "bias", "scale")


def role(plan: KernelGraph, step: KernelNode) -> str:
    """What a step is to the op before it: its own op, or a special case of add or mul."""
    if step.op not in ("add", "mul", "div") or len(step.inputs) != 2:
        return "clip" if step.op == "relu6" else step.op
    fixed = [tensor for tensor in step.inputs if plan.is_static(tensor)]
    if fixed:
        if fixed[0].size != max(fixed[0].dims, default=1):
            return "offset"
        return "bias" if step.op == "add" else "scale"
    if step.inputs[0].shape != step.inputs[1].shape:
        return f"broadcast_{step.op}"
    return "residual" if step.op == "add" else step.op


def _anchor(plan: KernelGraph, step: KernelNode) -> str:
    if step.layout == "blocked" and step.family == "conv":
        return "blocked_conv"
    if step.family == "matmul":
        if step.node.source_op == "MatMulInteger":
            return "integer_matmul"
        flat = len(step.outputs[0].dims) == 2 or step.op == "dense"
        return "dense" if flat and plan.is_static(step.inputs[1]) else "matmul"
    return "conv" if step.op == "depthwise_conv" else step.op


def merge_backward(plan: KernelGraph, step: KernelNode) -> bool:
    """Let the step that makes one of `step`'s inputs do its work too."""
    if step.family not in ("unary", "binary"):
        return False
    what = role(plan, step)
    for tensor in step.inputs[: 2 if step.op in ("add", "mul") else 1]:
        anchor = plan.producer.get(tensor)
        if (
            anchor is None
            or anchor.dead
            or plan.sole_consumer(tensor) is not step
            or tensor.size != step.outputs[0].size
        ):
            continue
        name = _anchor(plan, anchor)
        if name == "integer_matmul":
            fits = "integer_matmul+rescale" in plan.rules and (step.op in ("cast", "mul") or what == "bias")
        else:
            fits = f"{name}+{what}" in plan.rules and tensor.dtype == "float32" and _fits(plan, anchor, step, what)
        if fits:
            anchor.epilogue += (what,) * (what in ACTIVATIONS or what == "residual") + step.epilogue
            plan.merge(step, anchor, take_outputs=True)
            return True
    return False


def _fits(plan: KernelGraph, anchor: KernelNode, step: KernelNode, what: str) -> bool:
    if anchor.epilogue and (anchor.epilogue != ("residual",) or what not in ACTIVATIONS):
        return False
    if what == "residual":
        producers = (plan.producer.get(tensor) for tensor in step.inputs)
        if anchor.layout != "blocked":
            return step.node.source_op != "Sum"
        return all(producer and producer.layout == "blocked" for producer in producers)
    if what in _AFFINE and anchor.family == "conv":  # these are folded into the weights
        fixed = [tensor for tensor in (*step.inputs, *anchor.inputs[1:]) if tensor is not anchor.outputs[0]]
        return anchor.node.op == anchor.op and all(map(plan.is_static, fixed))
    if what == "scale" and anchor.family == "matmul":
        return min(tensor.size for tensor in step.inputs) == 1 or f"{anchor.op}+batch_norm" in plan.rules
    return True


def merge_forward(plan: KernelGraph, step: KernelNode) -> bool:
    """Let the one user of a padding or a transposition read its input in place."""
    if step.op not in ("pad", "transpose") or (consumer := plan.sole_consumer(step.outputs[0])) is None:
        return False
    before, after = step.inputs[0], step.outputs[0]
    if step.op == "transpose":
        rank = len(before.dims)
        swaps_last = step.attrs.get("perm") == (*range(rank - 2), rank - 1, rank - 2)
        if not (swaps_last and consumer.op == "matmul" and "transpose+matmul" in plan.rules):
            return False
        consumer.become(consumer.op, transposed=True)
    else:
        anchor = "conv" if consumer.op == "depthwise_conv" else consumer.op
        rule = f"{'pad' if before.dtype == 'float32' else 'integer_pad'}+{anchor}"
        if rule not in plan.rules or step.attrs["mode"] != "zeros" or consumer.inputs[0] is not after:
            return False
        if not absorb_padding(consumer, before, after):
            return False
    plan.set_inputs(consumer, [before if tensor is after else tensor for tensor in consumer.inputs])
    plan.merge(step, consumer, take_outputs=False)
    return True


def absorb_padding(consumer: KernelNode, before: Tensor, after: Tensor) -> bool:
    last = consumer.attrs["channels_last"]
    channel = -1 if last else 1
    if (before.dims[0], before.dims[channel]) != (after.dims[0], after.dims[channel]):
        return False
    added = [b - a for a, b in zip(spatial(before.dims, last), spatial(after.dims, last), strict=True)]
    extra = (*(total // 2 for total in added), *(total - total // 2 for total in added))
    if min(added) >= 0:
        consumer.become(consumer.op, pads=tuple(map(sum, zip(consumer.attrs["pads"], extra, strict=True))))
    return min(added) >= 0
