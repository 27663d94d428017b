"""TensorFlow's ops and their attributes, in our vocabulary. nn-Meter's IR uses the same names."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.attrs import Attrs, Axis, BatchNorm, Lrn, MatMul, Pad, Reduce, Resize, Slice, Transpose, Window
from edgemeter.graph.model import DamagedModel, Node, Shape, Tensor, whole_numbers
from edgemeter.graph.ops import OPS, Op
from edgemeter.graph.windows import same_pads, spatial

# Only where the name is not ours in CamelCase. The first name of a row is the one that IR is written with.
ALIASES = {
    Op.CONV: "Conv2D Conv3D Conv",
    Op.DEPTHWISE_CONV: "DepthwiseConv2dNative",
    Op.CONV_TRANSPOSE: "Conv2DBackpropInput Conv3DBackpropInputV2",
    Op.DENSE: "MatMul",
    Op.MATMUL: "BatchMatMulV2 BatchMatMul BatchMatMulV3 Einsum",
    Op.MAX_POOL: "MaxPool MaxPool3D",
    Op.AVERAGE_POOL: "AvgPool AvgPool3D",
    Op.LRN: "LRN",
    Op.ADD: "Add AddV2 AddN BiasAdd BiasAddV1",
    Op.MUL: "Mul MulNoNan",
    Op.DIV: "RealDiv Div DivNoNan",
    Op.MOD: "FloorMod Mod TruncateMod",
    Op.SELECT: "SelectV2 Select",
    Op.BITWISE: "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift",
    Op.BATCH_NORM: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 BatchNormWithGlobalNormalization",
    Op.CLIP: "ClipByValue",
    Op.ROUND: "Round Rint",
    Op.EXP: "Exp Expm1",
    Op.LOG: "Log Log1p",
    Op.ERF: "Erf Erfc",
    Op.IS_INF: "IsInf IsFinite",
    Op.RECIPROCAL: "Reciprocal Inv",
    Op.QUANTIZE: "FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVarsPerChannel "
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QuantizeV2",
    Op.TOP_K: "TopKV2",
    Op.FFT: "RFFT RFFT2D IRFFT FFT IFFT",
    Op.REDUCE_MAX: "Max",
    Op.REDUCE_MIN: "Min",
    Op.REDUCE_PROD: "Prod",
    Op.REDUCE_ANY: "Any",
    Op.REDUCE_ALL: "All",
    Op.RESIZE: "ResizeBilinear ResizeNearestNeighbor ResizeBicubic",
    Op.SPACE_TO_BATCH: "SpaceToBatchND",
    Op.BATCH_TO_SPACE: "BatchToSpaceND",
    Op.REVERSE: "ReverseV2 ReverseSequence",
    Op.RESHAPE: "Reshape Squeeze ExpandDims Bitcast",
    Op.IDENTITY: "Identity StopGradient Snapshot PreventGradient CheckNumerics EnsureShape",
    Op.SHAPE: "Shape ShapeN Size Rank BroadcastArgs",
    Op.SLICE: "Slice StridedSlice",
    Op.CONCAT: "ConcatV2 Concat",
    Op.SPLIT: "Split SplitV",
    Op.PAD: "Pad PadV2 MirrorPad",
    Op.GATHER: "GatherV2 Gather ResourceGather",
    Op.BROADCAST: "BroadcastTo",
    Op.FILL: "Fill ZerosLike OnesLike",
    Op.TRILU: "MatrixBandPart",
    Op.SCATTER: "ScatterNd TensorScatterUpdate SparseToDense",
}
_TO_OP = {name: op for op, names in ALIASES.items() for name in names.split()}
_NOT_IN_FILES = frozenset(("control", "opaque", "run", "reorder", "recurrent", "attention", "detection"))

_LAYOUTS = ("NHWC", "NDHWC", "CHANNELS_LAST", "NCHW", "NCDHW", "CHANNELS_FIRST")
_BATCH_NORM, _DEPTHWISE, _TRANSPOSED = Op.BATCH_NORM, Op.DEPTHWISE_CONV, Op.CONV_TRANSPOSE  # faster than from the enum

# Ops whose data is not their first input.
_ORDER = {"Conv2DBackpropInput": (2, 1), "Conv3DBackpropInputV2": (2, 1), "Split": (1, 0)}


@lru_cache(maxsize=1024)
def to_op(name: str) -> Op:
    if name in _TO_OP:
        return _TO_OP[name]
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    op = OPS.get(snake, Op.UNKNOWN)
    return Op.UNKNOWN if op.family in _NOT_IN_FILES or name == "Variable" else op


def from_op(op: Op) -> str:
    return ALIASES[op].split()[0] if op in ALIASES else op.title().replace("_", "")


def arrange(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """Data first, and any axis last."""
    if name == "Concat":
        return inputs[1:] + inputs[:1]
    return [inputs[slot] for slot in _ORDER[name]] if name in _ORDER else inputs


def describe(node: Node, raw: Mapping[str, Any]) -> None:
    """Set `node.attrs` from TensorFlow's attributes and constant operands. All shapes must be known."""
    family = node.op.family
    if family in ("conv", "pool"):
        _window(node, raw)
    elif node.op is _BATCH_NORM:
        node.attrs = _batch_norm(raw.get("data_format"), raw.get("epsilon", 1e-4))
    elif node.source_op == "Einsum":
        describe_einsum(node, raw["equation"])
    elif family not in ("unary", "binary", "reshape"):
        node.attrs = _attrs(node, raw)


@lru_cache(64)
def _batch_norm(data_format: str | None, epsilon: float) -> BatchNorm:
    return BatchNorm(_is_last(data_format), float(epsilon))


def _attrs(node: Node, raw: Mapping[str, Any]) -> Attrs | None:
    op = node.op

    def operand(slot: int) -> Shape | None:
        value = node.inputs[slot].value if -len(node.inputs) <= slot < len(node.inputs) else None
        return None if value is None else tuple(value.ravel().tolist())

    axes = whole_numbers(raw.get("axes") or ())
    if op.family == "matmul":
        depth = node.inputs[0].dims[-2 if raw.get("transpose_a") or raw.get("adj_x") else -1]
        return MatMul(depth, bool(raw.get("transpose_b") or raw.get("adj_y")))
    if op.family == "reduce":
        return Reduce(axes or operand(1))
    if op in (Op.CONCAT, Op.SPLIT):
        axis = (axes or operand(-1) or (-1,))[0]
        if op == Op.CONCAT and not axes:
            node.inputs = node.inputs[:-1]
        return Axis(int(axis))
    if op in (Op.GATHER, Op.CUMSUM):
        return Axis(int((axes or operand(2 if op == Op.GATHER else 1) or (0,))[0]))
    if op in (Op.PACK, Op.UNPACK):
        return Axis((axes or (raw.get("axis", 0),))[0])
    if op == Op.TRANSPOSE:
        return Transpose(whole_numbers(raw.get("perm") or ()) or operand(1))
    if node.source_op == "StridedSlice":
        return Slice(operand(3))
    if op == Op.PAD:
        return Pad("mirror" if node.source_op == "MirrorPad" else "constant" if any(operand(2) or ()) else "zeros")
    if op == Op.RESIZE:
        mode = {"ResizeBilinear": "linear", "ResizeBicubic": "cubic"}.get(node.source_op, "nearest")
        return Resize(True, mode, repeats=not raw.get("align_corners"))
    return Lrn(True, 2 * raw.get("depth_radius", 5) + 1) if op == Op.LRN else None


def _word(key: str, given: object, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    word = str(given or choices[0]).strip().upper()
    if word not in choices:
        raise DamagedModel(f"{key} is {given!r}, not one of {', '.join(choices)}")
    return word


@lru_cache(64)
def _is_last(data_format: str | None) -> bool:
    return _word("data_format", data_format, _LAYOUTS) in _LAYOUTS[:3]


def _window(node: Node, raw: Mapping[str, Any]) -> None:
    get, op, source, groups = raw.get, node.op, node.inputs[0].dims, 1
    last = _is_last(get("data_format"))
    if op.family == "pool":
        kernel = tuple(get("ksize") or ())
    else:
        weights, channels = node.inputs[1].dims, source[-1 if last else 1]
        kernel = weights[: len(source) - 2]
        if op is _TRANSPOSED:
            source = node.outputs[0].dims
        elif (groups := channels if op is _DEPTHWISE else channels // weights[-2]) == channels > 1:
            node.op = _DEPTHWISE
    node.attrs = _window_of(
        last,
        source[1:-1] if last else source[2:],
        kernel,
        tuple(get("strides") or ()),
        tuple(get("dilations") or ()),
        groups,
        get("padding"),
        tuple(get("explicit_paddings") or ()),
        tuple(get("pads") or ()),
    )


@lru_cache(1 << 14)
def _window_of(
    last: bool,
    sizes: Shape,
    kernel: Shape,
    strides: Shape,
    dilations: Shape,
    groups: int,
    padding: str | None,
    explicit: Shape,
    pairs: Shape,
) -> Window:
    """`pairs` are the IR's padding: the two ends of each axis in turn."""
    count = len(sizes)
    kernel, strides, dilations = (
        whole_numbers(given if len(given) == count else spatial(given, last)) if given else (1,) * count
        for given in (kernel, strides, dilations)
    )
    if {len(kernel), len(strides), len(dilations)} != {count} or min(*kernel, *strides, *dilations, groups) < 1:
        raise DamagedModel("a convolution or a pool has an impossible window")
    pads: Shape = (0,) * 2 * count
    if _word("padding", padding, ("VALID", "SAME", "EXPLICIT")) == "SAME":
        pads = same_pads(sizes, kernel, strides, dilations)
    elif explicit:
        pads = spatial(explicit[::2], last) + spatial(explicit[1::2], last)
    elif len(pairs) == 2 * count:
        pads = pairs[::2] + pairs[1::2]
    return Window(last, kernel, strides, dilations, whole_numbers(pads), groups)
