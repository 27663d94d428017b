"""Normalizations and activations that exporters spell out, and that a runtime or a converter makes one op again."""

from functools import partial

from edgemeter.graph import blocks
from edgemeter.graph.attrs import Row
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.matching import Const, Either, Match, Operand, Pat, Var
from edgemeter.lowering.rules.rule import Absorbed, Piece, Rule, unary

# In every pattern, the op that is named "first" becomes the kernel.
_X, _C = Var("x"), Const()


def _fuse(op: Op, match: Match) -> None:
    graph, first, source = match.graph, match.named["first"], match.named["x"]
    mean = match.named.get("mean")
    attrs = Row(source.size // max(mean.outputs[0].size, 1)) if mean else None
    for kernel in match.kernels():
        if kernel is not first:
            graph.merge(kernel, first, take_outputs=kernel is match.root)
    graph.set_inputs(first, [source])
    graph.recast(first, op, attrs)
    first.epilogue = ()


def _is_float_activation(match: Match) -> bool:
    is_float = match.named["first"].outputs[0].dtype.startswith("float")
    return is_float and not match.graph.is_static(match.named["x"])


def _keeps_last_axis(_: KernelGraph, kernel: KernelNode) -> bool:
    return kernel.outputs[0].dims[-1:] == (1,)


def _normalized(data: Operand, first: str | None) -> tuple[Pat, ...]:
    """Divided by its root mean square. PyTorch multiplies by the reciprocal instead."""
    mean = Pat("mean", Pat("pow", data, _C, name=first), name="mean", where=_keeps_last_axis)
    root = Pat("sqrt", Pat("add", mean, _C))
    return Pat("mul", Pat("div", data, root), _C), Pat("mul", data, Pat("div", _C, root))


def _gelus() -> tuple[Pat, ...]:
    """0.5 * x * (1 + curve), with its two products in any order."""

    def erf(scaling: str) -> Pat:
        return Pat("add", Pat("erf", Pat(scaling, _X, _C, name="first")), _C)

    cubic = Pat("add", _X, Pat("mul", Pat("pow", _X, _C, name="first"), _C))
    tanh, gate = Pat("add", Pat("tanh", Pat("mul", cubic, _C)), _C), Either(Pat("mul", _X, _C), _X, _C)
    return Pat("mul", Pat("mul", erf("div mul"), gate), Either(_X, _C)), Pat("mul", Either(erf("div"), tanh), gate)


def _hard_swishes() -> tuple[Pat, ...]:
    """x * relu6(x + 3) / 6, with its two products in any order. In TFLite, the sum may hold the clamp."""

    def plain(_: KernelGraph, kernel: KernelNode) -> bool:
        return not kernel.epilogue

    def sixths(data: Operand, *, is_inner: bool = True) -> tuple[Pat, Pat]:
        where = plain if is_inner else None
        return Pat("mul", data, Const(1 / 6), where=where), Pat("div", data, Const(6), where=where)

    clamped = Either(
        Pat("add", _X, Const(3), name="first", where=lambda _, kernel: kernel.epilogue == ("relu6",)),
        Pat("relu6 clip", Pat("add", _X, Const(3), name="first", where=plain), ...),
    )
    return (
        Pat("mul", Either(*sixths(clamped)), _X),
        Pat("mul", clamped, Either(*sixths(_X))),
        *sixths(Pat("mul", clamped, _X, where=plain), is_inner=False),
    )


def _chain(op: str, patterns: tuple[Pat, ...], spelled: Piece, native: Piece) -> Rule:
    probe = Absorbed((1, 16, 64), native, spelled, spelled)
    return Rule(f"chain:{op}", probe, "onnx profiler", "chain", patterns, partial(_fuse, Op(op)), _is_float_activation)


_CENTRED = Pat("sub", _X, Pat("mean", _X, name="first", where=_keeps_last_axis))

RULES = (
    _chain(
        "layer_norm",
        (Pat("add", Either(*_normalized(_CENTRED, None)), _C),),
        partial(blocks.layer_norm, spelled=True),
        blocks.layer_norm,
    ),
    _chain("rms_norm", _normalized(_X, "first"), blocks.spelled_rms_norm, blocks.layer_norm),
    _chain("gelu", _gelus(), blocks.spelled_gelu, unary("gelu")),
    _chain("silu", (Pat("mul", Pat("sigmoid", _X, name="first"), _X),), unary("silu"), lambda n, x: n.op("silu", [x])),
    _chain(
        "hard_swish",
        (Pat("mul", Pat("hard_sigmoid", _X, name="first"), _X),),
        lambda net, x: net.op("mul", [x, net.op("hard_sigmoid", [x])]),
        unary("hard_swish"),
    ),
    Rule("convert:hard_swish", None, "", "chain", _hard_swishes(), partial(_fuse, Op.HARD_SWISH)),
)
