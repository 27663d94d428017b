"""What a converter does to a model on its way to another format, so that a network costs the same from each."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from edgemeter.graph.attrs import Attrs, Reduce
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads, spatial
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Const, Either, Match, Pat, Var
from edgemeter.lowering.rules.pairs import absorb_padding
from edgemeter.lowering.rules.rule import Rule


def _step(
    graph: KernelGraph, kernel: KernelNode, op: Op, shape: Shape | None, *inputs: Tensor, attrs: Attrs | None = None
) -> Tensor:
    """The result of a new kernel that does part of the work of `kernel`. Such kernels run in the order made."""
    result = replace(kernel.outputs[0], name=f"{kernel.outputs[0].name}/{op}", shape=shape)
    node = Node(kernel.node.name, op, f"({op})", (), (result,), scope=kernel.node.module)
    added = graph.add(node, kernel.place - 0.5, kernel.times)
    graph.recast(added, op, attrs)
    graph.set_inputs(added, inputs)
    return result


def _put_before(
    graph: KernelGraph, kernel: KernelNode, op: Op, shape: Shape | None, *operands: Tensor, attrs: Attrs | None = None
) -> KernelNode:
    """A new kernel that takes the data of `kernel`, which then reads its result."""
    middle = _step(graph, kernel, op, shape, kernel.inputs[0], *operands, attrs=attrs)
    graph.set_inputs(kernel, [middle, *kernel.inputs[1:]])
    return graph.producer[middle]


def _constant(kernel: KernelNode, shape: Shape) -> Tensor:
    return Tensor(f"{kernel.outputs[0].name}/constant", shape, kernel.inputs[0].dtype, constant=True)


def _spell_out(graph: KernelGraph, kernel: KernelNode, ops: tuple[Op, Op], operand: Shape) -> KernelNode:
    """Make `kernel` two binary ops with constant operands. Returns the first."""
    constant = _constant(kernel, operand)
    first = _put_before(graph, kernel, ops[0], kernel.outputs[0].shape, constant)
    graph.set_inputs(kernel, [kernel.inputs[0], constant])
    graph.recast(kernel, ops[1])
    return first


def _group_norm(match: Match) -> None:
    """PyTorch's exporter makes each group a channel for an instance norm, and then scales and shifts."""
    graph, kernel = match.graph, match.root
    dims, length = kernel.inputs[0].dims, kernel.attrs.length
    grouped = (dims[0], kernel.inputs[0].size // dims[0] // length, length)
    _put_before(graph, kernel, Op.RESHAPE, grouped)
    _put_before(graph, kernel, Op.INSTANCE_NORM, grouped, attrs=kernel.attrs)
    _put_before(graph, kernel, Op.RESHAPE, dims)
    _spell_out(graph, kernel, (Op.MUL, Op.ADD), dims[1:2] + (1,) * (len(dims) - 2))


def _has_scale(_: KernelGraph, kernel: KernelNode) -> bool:
    return len(kernel.inputs) > 1 and kernel.inputs[0].size > 0


def _has_no_anchor(graph: KernelGraph, kernel: KernelNode) -> bool:
    anchor = graph.producer.get(data := kernel.inputs[0])
    return not (anchor and anchor.family in ("conv", "matmul") and graph.uses[data] == 1 and not anchor.epilogue)


def _batch_norm(match: Match) -> None:
    """TFLite has no such op. One that no weights can absorb becomes a product and a sum."""
    dims = match.root.inputs[0].dims
    shape = dims[-1:] if match.root.attrs.channels_last else dims[1:2] + (1,) * (len(dims) - 2)
    _spell_out(match.graph, match.root, (Op.MUL, Op.ADD), shape)


def _hard_sigmoid(match: Match) -> None:
    _spell_out(match.graph, match.root, (Op.ADD, Op.MUL), ()).epilogue = (Op.RELU6,)


def _silu(match: Match) -> None:
    graph, kernel, data = match.graph, match.root, match.root.inputs[0]
    graph.set_inputs(kernel, [data, _step(graph, kernel, Op.SIGMOID, data.shape, data)])
    graph.recast(kernel, Op.MUL)


def _is_plain_norm(graph: KernelGraph, kernel: KernelNode) -> bool:
    """Not one of ONNX Runtime's own, which also add a residual or look up embeddings."""
    data, *parameters = kernel.inputs
    is_alone = all(map(graph.is_static, parameters)) and not any(map(graph.uses.get, kernel.outputs[1:]))
    return bool(is_alone and data.dims and data.size and data.shape == kernel.outputs[0].shape)


def _norm(match: Match) -> None:
    """Statistics for each row, a product and a sum that apply them, and then the gain and the offset."""
    graph, kernel = match.graph, match.root
    data, *parameters = kernel.inputs
    length = getattr(kernel.attrs, "length", None) or data.dims[-1]
    is_last_axis, step = length == data.dims[-1], partial(_step, graph, kernel)
    x = data if is_last_axis else step(Op.RESHAPE, (data.size // length, length), data)
    rows, scalar = (*x.dims[:-1], 1), _constant(kernel, ())

    def mean(tensor: Tensor) -> Tensor:
        return step(Op.MEAN, rows, tensor, attrs=Reduce((len(rows) - 1,)))

    centre = None if kernel.op == Op.RMS_NORM else mean(x)
    squares = step(Op.SQUARED_DIFFERENCE, x.shape, x, centre) if centre else step(Op.MUL, x.shape, x, x)
    inverse = step(Op.RSQRT, rows, step(Op.ADD, rows, mean(squares), scalar))
    steps = [(Op.MUL, inverse)]
    if centre:
        steps.append((Op.ADD, step(Op.SUB, rows, scalar, step(Op.MUL, rows, inverse, centre))))
    if kernel.op in (Op.LAYER_NORM, Op.RMS_NORM):  # the others' gain and offset become part of the statistics
        steps += [(op, _constant(kernel, (length,))) for op, _ in zip((Op.MUL, Op.ADD), parameters, strict=False)]
    for op, operand in steps[:-1] if is_last_axis else steps:
        x = step(op, x.shape, x, operand)
    graph.set_inputs(kernel, [x, steps[-1][1]] if is_last_axis else [x])
    graph.recast(kernel, steps[-1][0] if is_last_axis else Op.RESHAPE)
    kernel.outputs = kernel.outputs[:1]


def _is_for_each_feature(graph: KernelGraph, kernel: KernelNode) -> bool:
    return not kernel.epilogue and any(graph.is_static(tensor) and len(tensor.dims) == 1 for tensor in kernel.inputs)


def _absorb_affine(match: Match) -> None:
    """The dense layer's weights take the gain, and its bias the offset."""
    *affine, dense = match.kernels()
    match.graph.set_inputs(dense, [match.named["x"], *dense.inputs[1:]])
    for kernel in affine:
        match.graph.merge(kernel, dense, take_outputs=False)


def _is_same_padding(match: Match) -> bool:
    """The only padding that a TFLite convolution can state."""
    if "keep:padding" in match.graph.rules:
        return False
    pad, attrs = match.kernels()[0], match.root.attrs
    sizes, padded = (spatial(tensor.dims, attrs.channels_last) for tensor in (pad.inputs[0], pad.outputs[0]))
    pads = same_pads(sizes, attrs.kernel, attrs.strides, attrs.dilations)
    return all(b - a == sum(pads[i :: len(sizes)]) for i, (a, b) in enumerate(zip(sizes, padded, strict=True)))


def _dilation(match: Match) -> None:
    """TensorFlow spells a dilated convolution with a plain one between two rearrangements."""
    graph, (forth, conv, back) = match.graph, match.kernels()
    block, kernel = forth.inputs[1].value if len(forth.inputs) > 1 else None, conv.attrs.kernel
    if block is not None and block.size == len(kernel):
        rates, sizes = tuple(block.tolist()), spatial(forth.inputs[0].dims, True)
        same = sizes == spatial(back.outputs[0].dims, True)
        pads = same_pads(sizes, kernel, conv.attrs.strides, rates) if same else conv.attrs.pads
        graph.set_inputs(conv, [forth.inputs[0], *conv.inputs[1:]])
        graph.merge(forth, conv, take_outputs=False)
        graph.merge(back, conv, take_outputs=True)
        conv.attrs = replace(conv.attrs, dilations=rates, pads=pads)


def _has_weight_matrix(graph: KernelGraph, kernel: KernelNode) -> bool:
    return graph.is_static(kernel.inputs[1]) and len(kernel.inputs[1].dims) == 2


def _is_image_mean(_: KernelGraph, kernel: KernelNode) -> bool:
    return len(kernel.inputs[0].dims) == 4 and kernel.attrs.axes == (1, 2)


def _moves_no_data(_: KernelGraph, kernel: KernelNode) -> bool:
    """It adds or removes axes of size 1, which each format does in other places."""
    before, after = ([size for size in tensor.dims if size != 1] for tensor in (kernel.inputs[0], kernel.outputs[0]))
    return before == after


def _becomes(op: Op, **changes: object) -> Callable[[Match], None]:
    return lambda match: match.graph.recast(match.root, op, replace(match.root.attrs, **changes))


def _rule(
    name: str, pattern: Pat, rewrite: Callable[[Match], None], when: Callable[[Match], bool] | None = None
) -> Rule:
    return Rule(f"convert:{name}", None, "", "convert", (pattern,), rewrite, when)


_CONV = "conv depthwise_conv"
_PADDED = Pat(_CONV, Pat("pad", ..., where=lambda _, kernel: kernel.attrs.mode == "zeros"), ...)
_OF_BOTH = (
    _rule("dilation", Pat("batch_to_space", Pat(_CONV, Pat("space_to_batch", ...), ...), ...), _dilation),
    _rule("reshape", Pat("reshape", ..., where=_moves_no_data), lambda match: match.graph.drop(match.root)),
)
_OF_TFLITE = (
    _rule("batch_norm", Pat("batch_norm", ..., where=_has_no_anchor), _batch_norm),
    _rule("hard_sigmoid", Pat("hard_sigmoid", ...), _hard_sigmoid),
    _rule("same_padding", _PADDED, absorb_padding, _is_same_padding),
    _rule("dense", Pat("dense matmul", ..., where=_has_weight_matrix), _becomes(Op.DENSE, transposed=False)),
    _rule("global_average_pool", Pat("global_average_pool", ...), _becomes(Op.MEAN)),
    _rule("global_max_pool", Pat("global_max_pool", ...), _becomes(Op.REDUCE_MAX)),
    _rule("resize", Pat("resize", ...), _becomes(Op.RESIZE, repeats=False)),  # one kernel, however samples are placed
)
_OF_ONNX = (
    _rule("padding", _PADDED, absorb_padding),
    _rule("group_norm", Pat("group_norm", ..., where=_has_scale), _group_norm),
    _rule("mean", Pat("mean", ..., where=_is_image_mean), _becomes(Op.GLOBAL_AVERAGE_POOL)),
)
_GAIN = Pat("mul", Var("x"), Const(), where=_is_for_each_feature)
_AFFINE = Either(Pat("add", _GAIN, Const(), where=_is_for_each_feature), _GAIN)
# TFLite has no op for these. A predictor that was fitted to a table has costs for the norms, and keeps them whole.
_SPELLING = (
    _rule("silu", Pat("silu", ...), _silu),
    _rule("norms", Pat("layer_norm rms_norm group_norm instance_norm", ..., where=_is_plain_norm), _norm),
    Rule("convert:affine+dense", None, "", "simplify", (Pat("dense", _AFFINE, Const()),), _absorb_affine),
)
RULES = (*_OF_BOTH, *_OF_TFLITE, *_OF_ONNX, *_SPELLING)

_FOLDED = ("batch_norm", "bias", "scale", "relu", "clip")
_ALWAYS = (
    *("fold:constants", "fold:weights", "fold:dequantize", "fold:defaults", "drop:identity", "drop:neutral"),
    *("chain:gelu", "chain:hard_swish", "convert:hard_swish", "convert:dynamic"),
    *(f"{anchor}+{op}" for anchor in ("conv", "conv_transpose", "dense") for op in _FOLDED),
    *(f"qdq:{op}" for op in ("conv", "matmul", "dense", "add", "mul", "max_pool", "average_pool")),
    *(rule.name for rule in _OF_BOTH),
)
_TO_TFLITE = (  # whose arithmetic ops and pools carry an activation of their own
    *(f"{anchor}+{op}" for anchor in ("add", "sub", "mul", "max_pool", "average_pool") for op in ("relu", "clip")),
    *(f"qdq:{op}" for op in ("conv_transpose", "sub", "concat", "reshape", "transpose", "pad", "resize", "slice")),
    *(f"qdq:{op}" for op in ("global_average_pool", "mean", "softmax", "sigmoid", "tanh", "leaky_relu", "hard_swish")),
    *(f"qdq:{op}" for op in ("split", "relu", "relu6", "clip")),
    "convert:qdq",
)
# The names of the rules that each converter follows. The first is for predictors that were fitted to a table.
TO_ANY = frozenset((*_ALWAYS, *_TO_TFLITE, *(rule.name for rule in _OF_TFLITE)))
TO_TFLITE = TO_ANY | {rule.name for rule in _SPELLING}
TO_ONNX = frozenset((*_ALWAYS, "chain:silu", *(rule.name for rule in _OF_ONNX)))
