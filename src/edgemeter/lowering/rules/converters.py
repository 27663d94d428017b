"""What a converter does to a model on its way to another format, so that a network costs the same from each."""

from collections.abc import Callable
from dataclasses import replace

from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.windows import same_pads, spatial
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Match, Pat
from edgemeter.lowering.rules.pairs import absorb_padding
from edgemeter.lowering.rules.rule import Rule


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


def _batch_norm(match: Match) -> None:
    """TFLite has no such op. One that no weights can absorb becomes a product and a sum."""
    plan, step = match.graph, match.root
    anchor = plan.producer.get(data := step.inputs[0])
    if not (anchor and anchor.family in ("conv", "matmul") and plan.sole_consumer(data) and not anchor.epilogue):
        shape = data.dims[-1:] if step.attrs["channels_last"] else data.dims[1:2] + (1,) * (len(data.dims) - 2)
        _spell_out(plan, step, ("mul", "add"), shape)


def _hard_sigmoid(match: Match) -> None:
    _spell_out(match.graph, match.root, ("add", "mul"), ()).epilogue = ("relu6",)


def _is_same_padding(match: Match) -> bool:
    """The only padding that a TFLite convolution can state."""
    pad, attrs = match.nodes[0], match.root.attrs
    sizes, padded = (spatial(tensor.dims, attrs["channels_last"]) for tensor in (pad.inputs[0], pad.outputs[0]))
    pads = same_pads(sizes, attrs["kernel"], attrs["strides"], attrs["dilations"])
    return all(b - a == sum(pads[i :: len(sizes)]) for i, (a, b) in enumerate(zip(sizes, padded, strict=True)))


def _dilation(match: Match) -> None:
    """TensorFlow spells a dilated convolution with a plain one between two rearrangements."""
    plan, (forth, conv, back) = match.graph, match.nodes
    block, kernel = forth.inputs[1].value if len(forth.inputs) > 1 else None, conv.attrs["kernel"]
    if block is not None and block.size == len(kernel):
        rates, sizes = tuple(block.tolist()), spatial(forth.inputs[0].dims, True)
        same = sizes == spatial(back.outputs[0].dims, True)
        pads = same_pads(sizes, kernel, conv.attrs["strides"], rates) if same else conv.attrs["pads"]
        plan.set_inputs(conv, [forth.inputs[0], *conv.inputs[1:]])
        plan.merge(forth, conv, take_outputs=False)
        plan.merge(back, conv, take_outputs=True)
        conv.become(conv.op, dilations=rates, pads=pads)


def _has_weight_matrix(plan: KernelGraph, step: KernelNode) -> bool:
    return plan.is_static(step.inputs[1]) and len(step.inputs[1].dims) == 2


def _is_image_mean(_: KernelGraph, step: KernelNode) -> bool:
    return len(step.inputs[0].dims) == 4 and step.attrs["axes"] == (1, 2)


def _moves_no_data(_: KernelGraph, step: KernelNode) -> bool:
    """It adds or removes axes of size 1, which each format does in other places."""
    before, after = ([size for size in tensor.dims if size != 1] for tensor in (step.inputs[0], step.outputs[0]))
    return before == after


def _becomes(op: str, **attrs: object) -> Callable[[Match], None]:
    return lambda match: match.root.become(op, **attrs)


def _rule(
    name: str, pattern: Pat, rewrite: Callable[[Match], None], when: Callable[[Match], bool] | None = None
) -> Rule:
    return Rule(f"convert:{name}", None, "", "convert", (pattern,), rewrite, when)


_CONV = "conv depthwise_conv"
_PADDED = Pat(_CONV, Pat("pad", ..., where=lambda _, step: step.attrs["mode"] == "zeros"), ...)
_OF_BOTH = (
    _rule("dilation", Pat("batch_to_space", Pat(_CONV, Pat("space_to_batch", ...), ...), ...), _dilation),
    _rule("reshape", Pat("reshape", ..., where=_moves_no_data), lambda match: match.graph.drop(match.root)),
)
_OF_TFLITE = (
    _rule("batch_norm", Pat("batch_norm", ...), _batch_norm),
    _rule("hard_sigmoid", Pat("hard_sigmoid", ...), _hard_sigmoid),
    _rule("same_padding", _PADDED, absorb_padding, _is_same_padding),
    _rule("dense", Pat("dense matmul", ..., where=_has_weight_matrix), _becomes("dense", transposed=False)),
    _rule("global_average_pool", Pat("global_average_pool", ...), _becomes("mean")),
    _rule("global_max_pool", Pat("global_max_pool", ...), _becomes("reduce_max")),
    _rule("resize", Pat("resize", ...), _becomes("resize", repeats=False)),  # one kernel, however samples are placed
)
_OF_ONNX = (
    _rule("padding", _PADDED, absorb_padding),
    _rule("mean", Pat("mean", ..., where=_is_image_mean), _becomes("global_average_pool")),
)
RULES = (*_OF_BOTH, *_OF_TFLITE, *_OF_ONNX)

_FOLDED = ("batch_norm", "bias", "scale", "relu", "clip")
_ALWAYS = (
    *("fold:constants", "fold:weights", "fold:dequantize", "fold:defaults", "drop:identity", "drop:neutral"),
    *("chain:gelu", "chain:hard_swish", "convert:hard_swish"),
    *(f"{anchor}+{op}" for anchor in ("conv", "conv_transpose", "dense") for op in _FOLDED),
    *(f"qdq:{op}" for op in ("conv", "matmul", "dense", "add", "mul", "max_pool", "average_pool")),
    *(rule.name for rule in _OF_BOTH),
)
_TO_TFLITE = (  # whose arithmetic ops and pools carry an activation of their own
    *(f"{anchor}+{op}" for anchor in ("add", "sub", "mul", "max_pool", "average_pool") for op in ("relu", "clip")),
    *(f"qdq:{op}" for op in ("conv_transpose", "sub", "concat", "reshape", "transpose", "pad", "resize", "slice")),
    *(f"qdq:{op}" for op in ("global_average_pool", "mean", "softmax", "sigmoid", "tanh", "leaky_relu", "hard_swish")),
    "convert:qdq",
)
# The names of the rules that each format's converter follows.
CONVERTERS = {
    "tflite": frozenset((*_ALWAYS, *_TO_TFLITE, *(rule.name for rule in _OF_TFLITE))),
    "onnx": frozenset((*_ALWAYS, *(rule.name for rule in _OF_ONNX))),
}
