"""Pairs of ops that a runtime runs as one kernel: an anchor with the op after it, or with the op before it."""

from functools import partial

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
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


def _anchor_pattern(name: str, ops: str) -> Pat:
    return Pat(ops, ..., name="anchor", where=lambda graph, node: _anchor(graph, node) == name)


def _as_epilogue(match: Match) -> None:
    anchor, what = match.named["anchor"], role(match.graph, match.root)
    if what in _ACTIVATIONS or what == "residual":
        anchor.epilogue += (what,)
    anchor.epilogue += match.root.epilogue
    match.graph.merge(match.root, anchor, take_outputs=True)


def _keeps_size(match: Match) -> bool:
    return match.named["anchor"].outputs[0].size == match.root.outputs[0].size


def _fits(what: str, match: Match) -> bool:
    graph, anchor, step = match.graph, match.named["anchor"], match.root
    if anchor.outputs[0].dtype != "float32" or not _keeps_size(match):
        return False
    if anchor.epilogue and (anchor.epilogue != ("residual",) or what not in _ACTIVATIONS):
        return False
    if what == "residual":
        if anchor.layout != "blocked":
            return step.node.source_op != "Sum"
        return all((producer := graph.producer.get(each)) and producer.layout == "blocked" for each in step.inputs)
    if what in _AFFINE and anchor.family == "conv":  # these are folded into the weights
        fixed = [tensor for tensor in (*step.inputs, *anchor.inputs[1:]) if tensor is not anchor.outputs[0]]
        return anchor.node.op == anchor.op and all(map(graph.is_static, fixed))
    if what == "scale" and anchor.family == "matmul":
        return min(tensor.size for tensor in step.inputs) == 1 or f"{anchor.op}+batch_norm" in graph.rules
    return True


def _epilogue(anchor: str, what: str) -> Rule:
    (ops, second), probe = EPILOGUES[what], None
    if anchor in _ANCHORS:
        _, shape, first = _ANCHORS[anchor]
        first = unbiased if (anchor, what) == ("dense", "bias") else first
        alone = then(first, lambda net, x: (second_operand(net, x), x)[1]) if what == "residual" else first
        # Some fusions skip an op whose result is the model's output, so another follows.
        probe = Absorbed(shape, then(alone, unary("neg")), then(first, second, unary("neg")), second)
    inner = _anchor_pattern(anchor, _ANCHORS[anchor][0] if probe else anchor)
    pattern = Pat(ops, inner, ..., where=lambda graph, node: role(graph, node) == what)
    needs = "blocks" if anchor == "blocked_conv" else ""
    return Rule(f"{anchor}+{what}", probe, needs, "epilogue", (pattern,), _as_epilogue, partial(_fits, what))


def _rescaling() -> Rule:
    product = _anchor_pattern("integer_matmul", "dense matmul")
    pattern = Pat("cast mul add", product, ..., where=lambda g, node: node.op != "add" or role(g, node) == "bias")
    probe = Listed((8, 64), lambda net, x: net.dense(x, 64), "dynamic", "Cast", range(1))
    return Rule("integer_matmul+rescale", probe, "onnx profiler", "epilogue", (pattern,), _as_epilogue, _keeps_size)


def _read_in_place(match: Match) -> None:
    """The root reads the input of the op before it."""
    first, root = match.nodes
    match.graph.set_inputs(root, [first.inputs[0] if each is first.outputs[0] else each for each in root.inputs])
    match.graph.merge(first, root, take_outputs=False)


def absorb_padding(match: Match) -> None:
    """If only the image's edges are padded."""
    pad, root = match.nodes
    before, after, last = pad.inputs[0].dims, pad.outputs[0].dims, root.attrs["channels_last"]
    added = [b - a for a, b in zip(spatial(before, last), spatial(after, last), strict=True)]
    channel = -1 if last else 1
    if (before[0], before[channel]) == (after[0], after[channel]) and min(added) >= 0:
        extra = (*(total // 2 for total in added), *(total - total // 2 for total in added))
        root.become(root.op, pads=tuple(map(sum, zip(root.attrs["pads"], extra, strict=True))))
        _read_in_place(match)


def _padding(anchor: str, precision: str) -> Rule:
    def pad(net: GraphBuilder, x: Tensor) -> Tensor:
        return net.pad_edges(x, 1)

    def is_wanted(_: KernelGraph, node: KernelNode) -> bool:
        return node.attrs["mode"] == "zeros" and (node.inputs[0].dtype == "float32") == is_float

    (ops, piece), is_float = _PADDED[anchor], precision == "float32"
    probe, pattern = (
        Absorbed(30, piece, then(pad, piece), pad, precision),
        Pat(ops, Pat("pad", ..., where=is_wanted), ...),
    )
    return Rule(f"{'pad' if is_float else 'integer_pad'}+{anchor}", probe, "", "prologue", (pattern,), absorb_padding)


def _transposition() -> Rule:
    def swaps_last(_: KernelGraph, node: KernelNode) -> bool:
        rank = len(node.inputs[0].dims)
        return node.attrs.get("perm") == (*range(rank - 2), rank - 1, rank - 2)

    def rewrite(match: Match) -> None:
        match.root.become("matmul", transposed=True)
        _read_in_place(match)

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
