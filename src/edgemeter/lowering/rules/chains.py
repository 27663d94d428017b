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


def _is_activation(match: Match) -> bool:
    return not match.graph.is_static(match.named["x"])


def _is_float_activation(match: Match) -> bool:
    return match.named["first"].outputs[0].dtype.startswith("float") and _is_activation(match)


def _keeps_last_axis(_: KernelGraph, kernel: KernelNode) -> bool:
    return kernel.outputs[0].dims[-1:] == (1,)


def _normalized(data: Operand, first: str | None) -> tuple[Pat, ...]:
    """Divided by its root mean square. PyTorch multiplies by the reciprocal instead."""
    mean = Pat("mean", Pat("pow", data, _C, name=first), name="mean", where=_keeps_last_axis)
    root = Pat("sqrt", Pat("add", mean, _C))
    return Pat("mul", Pat("div", data, root), _C), Pat("mul", data, Pat("div", _C, root))


def _reduces_last_axis(_: KernelGraph, kernel: KernelNode) -> bool:
    return not {-1, len(kernel.inputs[0].dims) - 1}.isdisjoint(kernel.attrs.axes or ())


def _reshaped(statistic: Pat) -> Either:
    """Converters drop a statistic's last axis, and put it back for each use."""
    return Either(statistic, Pat("reshape", statistic))


def _row_mean(data: Operand, name: str | None = None) -> Pat:
    return Pat("mean", data, name=name, where=_reduces_last_axis)


def _other_layer_norms() -> tuple[Pat, ...]:
    """As TensorFlow, Keras and PyTorch's converter to TFLite spell it. The longest come first."""
    centre = _row_mean(_X, "first")
    centred, centred_again = Pat("sub", _X, centre), Pat("sub", _X, centre)
    variance = _row_mean(Either(Pat("squared_difference", _X, _reshaped(centre)), Pat("square", centred)), "mean")
    corrected = Pat("sub", variance, Pat("square", _row_mean(centred)))  # for the rounding error of the mean
    inverse = Pat("rsqrt", Pat("add", Either(variance, corrected, Pat("maximum", corrected, _C)), _C))
    scale, data = Pat("mul", inverse, _C), Either(centred, centred_again)
    plain = (
        Pat("add", Pat("mul", _X, _reshaped(inverse)), _reshaped(Pat("sub", _C, Pat("mul", centre, inverse)))),
        Pat("mul", data, inverse),
    )
    return (
        Pat("add", Either(Pat("mul", Either(*plain), _C), Pat("mul", data, scale)), _C),
        Pat("add", Pat("mul", _X, scale), Pat("sub", _C, Pat("mul", centre, scale))),
        *plain,
    )


def _other_rms_norms() -> tuple[Pat, ...]:
    squares = Either(Pat("mul", _X, _X, name="first"), Pat("square pow", _X, name="first"))
    power = _reshaped(Pat("add", _row_mean(squares, "mean"), _C))
    plain = Pat("mul", _X, Either(_reshaped(Pat("rsqrt", power)), Pat("reciprocal", Pat("sqrt", power))))
    return Pat("mul", plain, _C), plain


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
    return Rule(f"chain:{op}", probe, "profiler", "chain", patterns, partial(_fuse, Op(op)), _is_float_activation)


_SILU = Pat("mul", Pat("sigmoid", _X, name="first"), _X)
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
    _chain("silu", (_SILU,), unary("silu"), lambda n, x: n.op("silu", [x])),
    _chain(
        "hard_swish",
        (Pat("mul", Pat("hard_sigmoid", _X, name="first"), _X),),
        lambda net, x: net.op("mul", [x, net.op("hard_sigmoid", [x])]),
        unary("hard_swish"),
    ),
    Rule("convert:hard_swish", None, "", "chain", _hard_swishes(), partial(_fuse, Op.HARD_SWISH)),
    # No runtime makes these. They give a norm one cost, however it is spelled, on a predictor fitted to a table.
    Rule("unify:layer_norm", None, "", "chain", _other_layer_norms(), partial(_fuse, Op.LAYER_NORM)),
    Rule("unify:rms_norm", None, "", "chain", _other_rms_norms(), partial(_fuse, Op.RMS_NORM)),
    # A compiler makes one table of the two ops of a quantized SiLU.
    Rule("unify:silu", None, "", "chain", (_SILU,), partial(_fuse, Op.SILU), _is_activation),
)
