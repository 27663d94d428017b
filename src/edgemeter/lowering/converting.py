"""What a converter does to a model on its way to another format, so that a network costs the same from each."""

from dataclasses import replace

from edgemeter.graph.images import follows_layout, images, layout_permutation, permuted, permuted_attrs, permuted_perm
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.windows import same_pads, spatial
from edgemeter.lowering.fusion import absorb_padding
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

_FOLDED = ("batch_norm", "bias", "scale", "relu", "clip")
RULES = frozenset(
    (
        *(
            "fold:constants",
            "fold:weights",
            "fold:dequantize",
            "fold:defaults",
            "drop:identity",
            "drop:neutral",
            "chain:gelu",
            "chain:hard_swish",
        ),
        *(f"{anchor}+{op}" for anchor in ("conv", "conv_transpose", "dense") for op in _FOLDED),
        *(f"qdq:{op}" for op in ("conv", "matmul", "dense", "add", "mul", "max_pool", "average_pool")),
    )
)
# TFLite's arithmetic ops and pools carry an activation of their own.
TFLITE_RULES = RULES | {
    *(f"{anchor}+{op}" for anchor in ("add", "sub", "mul", "max_pool", "average_pool") for op in ("relu", "clip")),
    *(f"qdq:{op}" for op in ("conv_transpose", "sub", "concat", "reshape", "transpose", "pad", "resize", "slice")),
    *(f"qdq:{op}" for op in ("global_average_pool", "mean", "softmax", "sigmoid", "tanh", "leaky_relu", "hard_swish")),
}


def convert(plan: KernelGraph, target: str) -> None:
    """Respell the steps as `target`'s converter would. Chains of ops must have been replaced already."""
    for step in plan.steps:
        if not step.dead and (rewrite := _REWRITES.get(step.op)):
            rewrite(plan, step, target)
    _turn_images(plan, to_last=target == "tflite")


def _is_scalar(plan: KernelGraph, tensor: Tensor, value: float) -> bool:
    """A format that keeps no values gets the benefit of the doubt."""
    if not plan.is_static(tensor) or tensor.size != 1:
        return False
    return tensor.value is None or abs(float(tensor.value.flat[0]) / value - 1) < 1e-3


def _other(step: KernelNode, tensor: Tensor) -> Tensor:
    return step.inputs[step.inputs[0] is tensor]


def _hard_swish(plan: KernelGraph, first: KernelNode, target: str) -> None:
    """x * relu6(x + 3) / 6, with its two products in any order."""
    offsets = [tensor for tensor in first.inputs if _is_scalar(plan, tensor, 3)]
    if len(first.inputs) != 2 or len(offsets) != 1:
        return
    source, chain = _other(first, offsets[0]), [first]
    if first.epilogue != ("relu6",):
        clamp = plan.sole_consumer(first.outputs[0])
        if first.epilogue or clamp is None or clamp.op not in ("relu6", "clip"):
            return
        chain.append(clamp)
    missing = {"gate", "sixth"}
    while missing:
        step = plan.sole_consumer(chain[-1].outputs[0])
        if (
            step is None
            or step.op not in ("mul", "div")
            or len(step.inputs) != 2
            or chain[-1].epilogue[first is chain[-1] :]
        ):
            return
        other = _other(step, chain[-1].outputs[0])
        side = plan.producer.get(other)
        if other is source and step.op == "mul":
            found = {"gate"}
        elif _is_sixth(plan, step, other):
            found = {"sixth"}
        elif side and source in side.inputs and plan.sole_consumer(other) and _is_sixth(plan, side, side.inputs[-1]):
            found = {"gate", "sixth"}
            chain.append(side)
        else:
            return
        if not found <= missing:
            return
        missing -= found
        chain.append(step)
    for step in chain[1:]:
        plan.merge(step, first, take_outputs=step is chain[-1])
    plan.set_inputs(first, [source])
    first.become("hard_swish")
    first.epilogue = ()


def _is_sixth(plan: KernelGraph, step: KernelNode, operand: Tensor) -> bool:
    if step.op == "div":
        return operand is step.inputs[1] and _is_scalar(plan, operand, 6)
    return step.op == "mul" and _is_scalar(plan, operand, 1 / 6)


def _spell_out(plan: KernelGraph, step: KernelNode, ops: tuple[str, str], operand: Shape) -> KernelNode:
    """Make `step` two binary ops with constant operands. Returns the first."""
    data, result = step.inputs[0], step.outputs[0]
    middle = replace(result, name=f"{result.name}/half")
    constant = Tensor(f"{result.name}/constant", operand, data.dtype, constant=True)
    first = KernelNode(Node(step.node.name, ops[0], f"({ops[0]})", (), (middle,)), step.times)
    plan.set_inputs(first, [data, constant])
    plan.set_inputs(step, [middle, constant])
    plan.producer[middle] = first
    step.become(ops[1])
    step.attrs.pop("channels_last", None)
    step.before = first
    return first


def _batch_norm(plan: KernelGraph, step: KernelNode, target: str) -> None:
    """TFLite has no such op. One that no weights can absorb becomes a product and a sum."""
    data = step.inputs[0]
    anchor = plan.producer.get(data)
    absorbed = anchor and anchor.family in ("conv", "matmul") and plan.sole_consumer(data) and not anchor.epilogue
    if target == "tflite" and not absorbed:
        shape = data.dims[-1:] if step.attrs["channels_last"] else data.dims[1:2] + (1,) * (len(data.dims) - 2)
        _spell_out(plan, step, ("mul", "add"), shape)


def _hard_sigmoid(plan: KernelGraph, step: KernelNode, target: str) -> None:
    if target == "tflite":
        _spell_out(plan, step, ("add", "mul"), ()).epilogue = ("relu6",)


def _pad(plan: KernelGraph, step: KernelNode, target: str) -> None:
    """Converters write padding into the next convolution, where the format can say it there."""
    before, after = step.inputs[0], step.outputs[0]
    consumer = plan.sole_consumer(after)
    if not consumer or consumer.op not in ("conv", "depthwise_conv") or consumer.inputs[0] is not after:
        return
    attrs = consumer.attrs
    sizes, padded = (spatial(tensor.dims, attrs["channels_last"]) for tensor in (before, after))
    pads = same_pads(sizes, attrs["kernel"], attrs["strides"], attrs["dilations"])
    same = all(b - a == sum(pads[i :: len(sizes)]) for i, (a, b) in enumerate(zip(sizes, padded, strict=True)))
    if step.attrs["mode"] == "zeros" and (same or target == "onnx") and absorb_padding(consumer, before, after):
        plan.set_inputs(consumer, [before, *consumer.inputs[1:]])
        plan.merge(step, consumer, take_outputs=False)


def _dilation(plan: KernelGraph, step: KernelNode, target: str) -> None:
    """TensorFlow spells a dilated convolution with a plain one between two rearrangements."""
    conv = plan.sole_consumer(step.outputs[0])
    back = plan.sole_consumer(conv.outputs[0]) if conv and conv.op in ("conv", "depthwise_conv") else None
    block = step.inputs[1].value if len(step.inputs) > 1 else None
    if conv and back and back.op == "batch_to_space" and block is not None and block.size == len(conv.attrs["kernel"]):
        kernel, rates = conv.attrs["kernel"], tuple(block.tolist())
        sizes = spatial(step.inputs[0].dims, True)
        same = sizes == spatial(back.outputs[0].dims, True)
        pads = same_pads(sizes, kernel, conv.attrs["strides"], rates) if same else conv.attrs["pads"]
        plan.set_inputs(conv, [step.inputs[0], *conv.inputs[1:]])
        plan.merge(step, conv, take_outputs=False)
        plan.merge(back, conv, take_outputs=True)
        conv.become(conv.op, dilations=rates, pads=pads)


def _product(plan: KernelGraph, step: KernelNode, target: str) -> None:
    if target == "tflite" and plan.is_static(step.inputs[1]) and len(step.inputs[1].dims) == 2:
        step.become("dense", transposed=False)


def _global_pool(plan: KernelGraph, step: KernelNode, target: str) -> None:
    if target == "tflite":
        step.become("mean" if step.op == "global_average_pool" else "reduce_max")


def _mean(plan: KernelGraph, step: KernelNode, target: str) -> None:
    if target == "onnx" and len(step.inputs[0].dims) == 4 and step.attrs["axes"] == (1, 2):
        step.become("global_average_pool")


def _resize(plan: KernelGraph, step: KernelNode, target: str) -> None:
    if target == "tflite":
        step.become("resize", repeats=False)  # it has one kernel for every way of placing the samples


def _reshape(plan: KernelGraph, step: KernelNode, target: str) -> None:
    """Adding or removing axes of size 1 moves no data, and each format does it in other places."""
    before, after = ([size for size in tensor.dims if size != 1] for tensor in (step.inputs[0], step.outputs[0]))
    if before == after:
        plan.drop(step)


_REWRITES = {
    "add": _hard_swish,
    "batch_norm": _batch_norm,
    "hard_sigmoid": _hard_sigmoid,
    "pad": _pad,
    "space_to_batch": _dilation,
    "dense": _product,
    "matmul": _product,
    "global_average_pool": _global_pool,
    "global_max_pool": _global_pool,
    "mean": _mean,
    "resize": _resize,
    "reshape": _reshape,
}


def _turn_images(plan: KernelGraph, *, to_last: bool) -> None:
    """Mark the steps whose images the converter keeps in the other layout, and drop the transpositions to it."""
    plan.steps = [each for step in plan.steps for each in (step.before, step) if each]
    live = [step for step in plan.steps if not step.dead]
    flipped = images(live, not to_last)
    for step in live if flipped else ():
        if step.op == "transpose":
            perm = permuted_perm(step, flipped, to_last)
            if perm == tuple(range(len(perm))):
                plan.drop(step)
            elif step.inputs[0] in flipped or step.outputs[0] in flipped:
                step.become("transpose", perm=perm)
                step.order = layout_permutation(len(perm), to_last) if step.inputs[0] in flipped else None
        elif follows_layout(step.op) and (image := next((t for t in step.inputs if t in flipped), None)):
            step.order = layout_permutation(len(image.dims), to_last)


def as_converted(step: KernelNode) -> KernelNode:
    """A copy of `step` with the shapes and axes that it has in the converted model, to size it by."""
    order = step.order or ()

    def turn(tensor: Tensor) -> Tensor:
        fits = len(tensor.dims) == len(order) or (step.family == "binary" and len(tensor.dims) < len(order))
        return replace(tensor, shape=permuted(tensor.dims, order)) if fits else tensor

    view = KernelNode(step.node, step.times)
    view.op, view.family, view.layout = step.op, step.family, step.layout
    view.inputs, view.outputs = tuple(map(turn, step.inputs)), tuple(map(turn, step.outputs))
    view.attrs = permuted_attrs(step.attrs, order)
    return view
