"""Pairs of ops that a runtime runs as one kernel: an anchor with the op after it, or with the op before it."""

from functools import partial

from msgspec.structs import replace

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.graph.windows import spatial
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Match, Pat, Var
from edgemeter.lowering.rules.rule import (
    Absorbed,
    Input,
    Listed,
    Piece,
    Rule,
    depthwise,
    second_operand,
    then,
    unary,
    unbiased,
)

_ACTIVATIONS = ("clip", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "relu", "sigmoid", "silu", "tanh")
_AFFINE = ("batch_norm", "bias", "scale")

# For each role, the ops that can have it and its probe.
EPILOGUES: dict[str, tuple[str, Piece]] = {
    **{op: (op, unary(op)) for op in _ACTIVATIONS},
    "clip": ("clip relu6", unary("relu6")),
    "batch_norm": ("batch_norm", blocks.batch_norm),
    "bias": ("add", lambda n, x: n.op("add", [x, n.per_channel(x) if len(x.dims) == 4 else n.constant(x.dims[-1:])])),
    "scale": (
        "mul div",
        lambda n, x: n.op("mul", [x, n.per_channel(x) if len(x.dims) == 4 else blocks.scalar(n, 0.3)]),
    ),
    "residual": ("add", lambda net, x: net.op("add", [x, second_operand(net, x)])),
}
# For each anchor, its ops and its probe's input and op. 30 channels fit no blocked layout; 32 fit them all.
_ANCHORS: dict[str, tuple[str, Input, Piece]] = {
    "conv": ("conv depthwise_conv", 30, depthwise),
    "blocked_conv": ("conv depthwise_conv", 32, depthwise),
    "conv_transpose": ("conv_transpose", 30, lambda net, x: net.conv(x, 30, 2, 2, op="conv_transpose")),
    "dense": ("dense matmul", (256, 4), lambda net, x: net.dense(x, 64)),
    "matmul": ("dense matmul", (4, 64, 4), lambda net, x: net.matmul(x, net.input((4, 4, 64)))),
    "add": ("add", 30, lambda net, x: net.op("add", [x, net.input(x.dims)])),
}
_PADDED: dict[str, tuple[str, Piece]] = {
    "conv": ("conv depthwise_conv", lambda net, x: net.depthwise(x, 3, same=False)),
    "average_pool": ("average_pool", lambda net, x: net.pool(x, "average_pool", 3, 2)),
    "max_pool": ("max_pool", lambda net, x: net.pool(x, "max_pool", 3, 2)),
}


_ROLE_BY_OPERANDS = ops_named("add mul div")
_ADD, _RELU6 = Op.ADD, Op.RELU6


def role(graph: KernelGraph, kernel: KernelNode) -> str:
    """What a kernel is to the op before it: its own op, or a special case of add or mul."""
    op, inputs = kernel.op, kernel.inputs
    if op not in _ROLE_BY_OPERANDS or len(inputs) != 2:
        return "clip" if op is _RELU6 else op
    for tensor in inputs:
        if graph.is_static(tensor):
            return "offset" if tensor.size != max(tensor.dims, default=1) else "bias" if op is _ADD else "scale"
    if inputs[0].shape != inputs[1].shape:
        return f"broadcast_{op}"
    return "residual" if op is _ADD else op


def _product(graph: KernelGraph, kernel: KernelNode) -> str:
    """Which anchor a matrix product is."""
    if kernel.node.source_op == "MatMulInteger":
        return "integer_matmul"
    flat = len(kernel.outputs[0].dims) == 2 or kernel.op == Op.DENSE
    return "dense" if flat and graph.is_static(kernel.inputs[1]) else "matmul"


def _anchor(name: str, ops: str) -> Pat:
    if "matmul" in ops:
        return Pat(ops, ..., name="anchor", where=lambda graph, kernel: _product(graph, kernel) == name)
    if "depthwise_conv" in ops:
        blocked = name == "blocked_conv"
        return Pat(ops, ..., name="anchor", where=lambda _, kernel: (kernel.layout == "blocked") is blocked)
    return Pat(ops, ..., name="anchor")


def _as_epilogue(work: tuple[str, ...], match: Match) -> None:
    """`work` is empty for what is folded into the weights."""
    anchor, root = match.named["anchor"], match.root
    if work == ("residual",):
        anchor.residuals = tuple(tensor for tensor in root.inputs if tensor is not anchor.outputs[0])
    anchor.epilogue += work + root.epilogue
    match.graph.merge(root, anchor, True)


def _keeps_size(match: Match) -> bool:
    return bool(match.named["anchor"].outputs[0].size == match.root.outputs[0].size)


def _fits(what: str, match: Match) -> bool:
    graph, anchor, root = match.graph, match.named["anchor"], match.root
    result = anchor.outputs[0]
    if result.dtype != "float32" or (result.shape != root.outputs[0].shape and not _keeps_size(match)):
        return False
    if what in _ACTIVATIONS:
        return not anchor.epilogue or anchor.epilogue == ("residual",)
    if anchor.epilogue:
        return False
    if what == "residual":
        if anchor.layout != "blocked":
            return root.node.source_op != "Sum"
        return all((producer := graph.producer.get(tensor)) and producer.layout == "blocked" for tensor in root.inputs)
    if anchor.family == "conv":  # the rest are folded into the weights
        for tensor in root.inputs + anchor.inputs[1:]:
            if tensor is not result and not graph.is_static(tensor):
                return False
        return anchor.node.op is anchor.op
    if what == "scale" and anchor.family == "matmul":
        return min(tensor.size for tensor in root.inputs) == 1 or f"{anchor.op}+batch_norm" in graph.rules
    return True


def _epilogue(anchor: str, what: str) -> Rule:
    (ops, second), probe = EPILOGUES[what], None
    if anchor in _ANCHORS:
        _, shape, first = _ANCHORS[anchor]
        first = unbiased if (anchor, what) == ("dense", "bias") else first
        alone = then(first, lambda net, x: (second_operand(net, x), x)[1]) if what == "residual" else first
        # Some fusions skip an op whose result is the model's output, so another follows.
        probe = Absorbed(shape, then(alone, unary("neg")), then(first, second, unary("neg")), second)
    has_role = None if what in ops.split() else lambda graph, kernel: role(graph, kernel) == what
    pattern = Pat(ops, _anchor(anchor, _ANCHORS[anchor][0] if probe else anchor), ..., where=has_role)
    rewrite = partial(_as_epilogue, () if what in _AFFINE else (what,))
    needs = "blocks" if anchor == "blocked_conv" else ""
    return Rule(f"{anchor}+{what}", probe, needs, "epilogue", (pattern,), rewrite, partial(_fits, what))


def _rescaling() -> Rule:
    product, rewrite = _anchor("integer_matmul", "dense matmul"), partial(_as_epilogue, ())
    pattern = Pat("cast mul add", product, ..., where=lambda g, each: each.op is not _ADD or role(g, each) == "bias")
    probe = Listed((8, 64), lambda net, x: net.dense(x, 64), "dynamic", "cast", range(1))
    return Rule("integer_matmul+rescale", probe, "profiler", "epilogue", (pattern,), rewrite, _keeps_size)


def read_in_place(match: Match) -> None:
    """The root reads the input of the op before it."""
    first, root = match.kernels()
    match.graph.set_inputs(root, [first.inputs[0] if tensor is first.outputs[0] else tensor for tensor in root.inputs])
    match.graph.merge(first, root, take_outputs=False)


def absorb_padding(match: Match) -> None:
    """If only the image's edges are padded."""
    pad, root = match.kernels()
    before, after, last = pad.inputs[0].dims, pad.outputs[0].dims, root.attrs.channels_last
    added = [b - a for a, b in zip(spatial(before, last), spatial(after, last), strict=True)]
    channel = -1 if last else 1
    if (before[0], before[channel]) == (after[0], after[channel]) and min(added) >= 0:
        extra = (*(total // 2 for total in added), *(total - total // 2 for total in added))
        root.attrs = replace(root.attrs, pads=tuple(map(sum, zip(root.attrs.pads, extra, strict=True))))
        read_in_place(match)


def _padding(anchor: str, precision: str) -> Rule:
    def pad(net: GraphBuilder, x: Tensor) -> Tensor:
        return net.pad_edges(x, 1)

    def is_wanted(_: KernelGraph, kernel: KernelNode) -> bool:
        return kernel.attrs.mode == "zeros" and (kernel.inputs[0].dtype == "float32") == is_float

    (ops, piece), is_float = _PADDED[anchor], precision == "float32"
    probe, pattern = (
        Absorbed(30, piece, then(pad, piece), pad, precision),
        Pat(ops, Pat("pad", ..., where=is_wanted), ...),
    )
    return Rule(f"{'pad' if is_float else 'integer_pad'}+{anchor}", probe, "", "prologue", (pattern,), absorb_padding)


def swaps_last(_: KernelGraph, kernel: KernelNode) -> bool:
    rank = len(kernel.inputs[0].dims)
    return bool(kernel.attrs.perm == (*range(rank - 2), rank - 1, rank - 2))


def _transposition() -> Rule:
    def rewrite(match: Match) -> None:
        match.root.attrs = replace(match.root.attrs, transposed=True)
        read_in_place(match)

    def flip(net: GraphBuilder, x: Tensor) -> Tensor:
        return net.transpose(x, (0, 2, 1))

    def product(net: GraphBuilder, x: Tensor) -> Tensor:
        return net.matmul(net.input((4, 2, 64)), x)

    swap, probe = Pat("transpose", ..., where=swaps_last), Absorbed((4, 64, 64), product, then(flip, product), flip)
    patterns = Pat("matmul", swap, ...), Pat("matmul", Var("left"), swap, ...)
    return Rule("transpose+matmul", probe, "", "prologue", patterns, rewrite)


RULES = (
    *(_epilogue(anchor, what) for anchor in _ANCHORS for what in EPILOGUES),
    *(_epilogue(anchor, what) for anchor in ("sub", "mul", "max_pool", "average_pool") for what in ("relu", "clip")),
    _rescaling(),
    *(_padding(anchor, precision) for anchor in _PADDED for precision in ("float32", "int8")),
    _transposition(),
)
