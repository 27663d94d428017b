"""What a runtime makes of the ops that PyTorch's exporters write for attention, linear layers and norms."""

from msgspec.structs import replace

from edgemeter.graph import blocks
from edgemeter.graph.attrs import Axis, Transpose
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Const, Match, Pat, Var
from edgemeter.lowering.rules.pairs import read_in_place, role, swaps_last
from edgemeter.lowering.rules.rule import Listed, Piece, Rule, then, unary, unbiased

_TOKENS, _HEADS = (1, 16, 64), (1, 4, 16, 8)


def _is_linear(graph: KernelGraph, kernel: KernelNode) -> bool:
    """A linear layer over tokens, which is a MatMul where one over a matrix is a Gemm."""
    data, weights = kernel.inputs[:2]
    return data.dtype == "float32" and len(data.dims) > 2 and len(weights.dims) == 2 and graph.is_static(weights)


def _take_bias(match: Match) -> None:
    match.graph.merge(match.root, match.named["linear"], take_outputs=True)


def _is_skip(_: KernelGraph, kernel: KernelNode) -> bool:
    shapes = [tensor.shape for tensor in kernel.inputs]
    return shapes == [kernel.outputs[0].shape] * 2 and len(kernel.outputs[0].dims) == 3


def _take_skip(match: Match) -> None:
    add, norm = match.kernels()
    match.graph.set_inputs(norm, [*add.inputs, *norm.inputs[1:]])
    match.graph.merge(add, norm, take_outputs=False)
    norm.epilogue = ("residual",)


def _is_scaling(graph: KernelGraph, kernel: KernelNode) -> bool:
    factors = kernel.inputs[kernel.op == Op.DIV :]
    return kernel.outputs[0].dtype == "float32" and any(t.size == 1 and graph.is_static(t) for t in factors)


def _take_scale(match: Match) -> None:
    scale, product, data = match.named["scale"], match.root, match.named["x"]
    match.graph.set_inputs(product, [data if tensor is scale.outputs[0] else tensor for tensor in product.inputs])
    match.graph.merge(scale, product, take_outputs=False)


def _keeps_matrices(match: Match) -> bool:
    """The last reshape changes only the leading axes."""
    _, swap, restore = match.kernels()
    return len(swap.outputs[0].dims) > 1 and swap.outputs[0].dims[-2:] == restore.outputs[0].dims[-2:]


def _swap_last(match: Match) -> None:
    """Both reshapes are done before the transposition, where they often undo each other."""
    graph, (flatten, swap, restore) = match.graph, match.kernels()
    *leading, columns, rows = restore.outputs[0].dims
    source = flatten.inputs[0]
    if source.shape == (*leading, rows, columns):
        graph.merge(flatten, swap, take_outputs=False)
    else:
        source = replace(flatten.outputs[0], shape=(*leading, rows, columns))
        flatten.outputs, graph.producer[source] = (source,), flatten
    graph.set_inputs(swap, [source])
    graph.merge(restore, swap, take_outputs=True)
    swap.attrs = Transpose((*range(len(leading)), len(leading) + 1, len(leading)))


def _compose(match: Match) -> None:
    first, second = match.kernels()
    match.root.attrs = Transpose(tuple(first.attrs.perm[axis] for axis in second.attrs.perm))
    read_in_place(match)


def _states_perm(_: KernelGraph, kernel: KernelNode) -> bool:
    return kernel.attrs.perm is not None


def _join_slices(match: Match) -> None:
    """Slices that take a whole tensor apart along one axis."""
    graph, source = match.graph, match.root.inputs[0]
    readers = (each for each in graph.consumers.get(source, ()) if each.op == Op.SLICE and not each.dead)
    parts = [each for each in readers if each.inputs[0] is source and len(each.outputs[0].dims) == len(source.dims)]
    cut = {i for part in parts for i, size in enumerate(part.outputs[0].dims) if size != source.dims[i]}
    is_plain = all(part.attrs and set(part.attrs.steps or (1,)) == {1} for part in parts)
    if len(parts) > 1 and len(cut) == 1 and is_plain and sum(part.outputs[0].size for part in parts) == source.size:
        first, *others = parts
        graph.set_inputs(first, [source])
        graph.recast(first, Op.SPLIT, Axis(*cut))
        for each in others:
            graph.merge(each, first, take_outputs=False)
            first.outputs += each.outputs
            graph.producer[each.outputs[0]] = first


def _split_first(match: Match) -> None:
    """Each part then has a transposition of its own."""
    graph, (whole, split) = match.graph, match.kernels()
    attrs, source, results = whole.attrs, whole.inputs[0], split.outputs
    back = sorted(range(len(attrs.perm)), key=attrs.perm.__getitem__)
    split.outputs = tuple(replace(result, shape=tuple(result.dims[axis] for axis in back)) for result in results)
    split.attrs = Axis(attrs.perm[split.attrs.axis])
    graph.set_inputs(split, [source, *split.inputs[1:]])
    for index, (part, result) in enumerate(zip(split.outputs, results, strict=True)):
        node = Node(whole.node.name, Op.TRANSPOSE, "(transpose)", (), (), attrs)
        kernel = graph.add(node, 0, whole.times) if index else whole
        graph.set_inputs(kernel, [part])
        kernel.outputs, kernel.place = (result,), split.place + 0.1
        graph.producer |= {part: split, result: kernel}


def _unbinds(_: KernelGraph, kernel: KernelNode) -> bool:
    """Each part is one slice thick."""
    return bool(kernel.attrs) and len(kernel.outputs) == kernel.inputs[0].dims[kernel.attrs.axis] > 1


def _unbind_heads(net: GraphBuilder, x: Tensor) -> Tensor:
    parts = net.split(net.transpose(net.op("sin", [x]), (2, 0, 3, 1, 4)), 2, 0)
    return net.op("sub", [unbiased(net, part) for part in parts])


def _halves(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.op("sub", blocks.slices(net, x, 2, 2))


def _linear(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.dense(x, 64)


def _skip_norm(net: GraphBuilder, x: Tensor) -> Tensor:
    return blocks.layer_norm(net, net.op("add", [x, net.input(x.dims)]))


def _scaled_product(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.matmul(net.op("mul", [x, blocks.scalar(net, 0.3)]), net.input((*x.dims[:2], x.dims[3], 16)))


def _split_heads(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.transpose(x, (0, 2, 1, 3))


def _lacks(shape: tuple[int, ...], piece: Piece, kernel: str, but: int = 0) -> Listed:
    """Some fusions skip an op whose result is the model's output, so another follows."""
    return Listed(shape, then(piece, unary("neg")), "float32", kernel, range(but + 1))


NEED_SHAPES = frozenset(("residual+layer_norm", "linear+bias"))  # a runtime must know the shapes as it loads
_SCALED = Pat("mul div", Var("x"), Const(), name="scale", where=_is_scaling)
_ANY_TRANSPOSE = Pat("transpose", ..., where=_states_perm)

RULES = (
    Rule(
        "reshape+transpose+reshape",
        _lacks(_HEADS, blocks.flattened_swap, "reshape", but=1),
        "profiler",
        "simplify",
        (Pat("reshape", Pat("transpose", Pat("reshape", ...), ..., where=swaps_last), ...),),
        _swap_last,
        _keeps_matrices,
    ),
    Rule("slices:split", _lacks(_TOKENS, _halves, "slice"), "profiler", "simplify", (Pat("slice", ...),), _join_slices),
    Rule(
        "scale+matmul",
        _lacks(_HEADS, _scaled_product, "mul"),
        "profiler",
        "simplify",
        (Pat("matmul", _SCALED, ...), Pat("matmul", Var("left"), _SCALED, ...)),
        _take_scale,
    ),
    Rule(
        "transpose+transpose",
        _lacks(_HEADS, then(_split_heads, lambda net, x: net.transpose(x, (0, 1, 3, 2))), "transpose", but=1),
        "profiler",
        "prologue",
        (Pat("transpose", _ANY_TRANSPOSE, ..., where=_states_perm),),
        _compose,
    ),
    Rule(
        "transpose+split",
        Listed((1, 16, 2, 4, 8), _unbind_heads, "float32", "transpose", range(2, 3)),
        "profiler",
        "prologue",
        (Pat("split", _ANY_TRANSPOSE, ..., where=_unbinds),),
        _split_first,
    ),
    Rule(
        "residual+layer_norm",
        _lacks(_TOKENS, _skip_norm, "add"),
        "profiler",
        "prologue",
        (Pat("layer_norm", Pat("add", ..., where=_is_skip), ...),),
        _take_skip,
    ),
    Rule(
        "linear+bias",
        _lacks(_TOKENS, _linear, "add"),
        "profiler",
        "epilogue",
        (
            Pat(
                "add", Pat("matmul", ..., name="linear", where=_is_linear), ..., where=lambda g, k: role(g, k) == "bias"
            ),
        ),
        _take_bias,
    ),
)
