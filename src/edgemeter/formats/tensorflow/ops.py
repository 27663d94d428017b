"""TensorFlow's ops and their attributes, in our vocabulary. nn-Meter's IR uses the same names."""

import re
from collections.abc import Mapping
from functools import lru_cache
from operator import index
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.ops import OPS
from edgemeter.graph.windows import same_pads, spatial

# Only where the name is not ours in CamelCase. The first name of a row is the one that IR is written with.
ALIASES = {
    "conv": "Conv2D Conv3D Conv",
    "depthwise_conv": "DepthwiseConv2dNative",
    "conv_transpose": "Conv2DBackpropInput Conv3DBackpropInputV2",
    "dense": "MatMul",
    "matmul": "BatchMatMulV2 BatchMatMul BatchMatMulV3 Einsum",
    "max_pool": "MaxPool MaxPool3D",
    "average_pool": "AvgPool AvgPool3D",
    "lrn": "LRN",
    "add": "Add AddV2 AddN BiasAdd BiasAddV1",
    "mul": "Mul MulNoNan",
    "div": "RealDiv Div DivNoNan",
    "mod": "FloorMod Mod TruncateMod",
    "select": "SelectV2 Select",
    "bitwise": "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift",
    "batch_norm": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 BatchNormWithGlobalNormalization",
    "clip": "ClipByValue",
    "round": "Round Rint",
    "exp": "Exp Expm1",
    "log": "Log Log1p",
    "erf": "Erf Erfc",
    "is_inf": "IsInf IsFinite",
    "reciprocal": "Reciprocal Inv",
    "quantize": "FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVarsPerChannel "
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QuantizeV2",
    "top_k": "TopKV2",
    "fft": "RFFT RFFT2D IRFFT FFT IFFT",
    "reduce_max": "Max",
    "reduce_min": "Min",
    "reduce_prod": "Prod",
    "reduce_any": "Any",
    "reduce_all": "All",
    "resize": "ResizeBilinear ResizeNearestNeighbor ResizeBicubic",
    "space_to_batch": "SpaceToBatchND",
    "batch_to_space": "BatchToSpaceND",
    "reverse": "ReverseV2 ReverseSequence",
    "reshape": "Reshape Squeeze ExpandDims Bitcast",
    "identity": "Identity StopGradient Snapshot PreventGradient CheckNumerics EnsureShape",
    "shape": "Shape ShapeN Size Rank BroadcastArgs",
    "slice": "Slice StridedSlice",
    "concat": "ConcatV2 Concat",
    "split": "Split SplitV",
    "pad": "Pad PadV2 MirrorPad",
    "gather": "GatherV2 Gather ResourceGather",
    "broadcast": "BroadcastTo",
    "fill": "Fill ZerosLike OnesLike",
    "trilu": "MatrixBandPart",
    "scatter": "ScatterNd TensorScatterUpdate SparseToDense",
}
_TO_OP = {name: op for op, names in ALIASES.items() for name in names.split()}
_NOT_IN_FILES = frozenset(("control", "opaque", "run", "reorder", "recurrent", "attention", "detection"))

_LAYOUTS = ("NHWC", "NDHWC", "CHANNELS_LAST", "NCHW", "NCDHW", "CHANNELS_FIRST")

# Ops whose data is not their first input.
_ORDER = {"Conv2DBackpropInput": (2, 1), "Conv3DBackpropInputV2": (2, 1), "Split": (1, 0)}


@lru_cache(maxsize=1024)
def to_op(name: str) -> str:
    if name in _TO_OP:
        return _TO_OP[name]
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return snake if snake in OPS and OPS[snake].family not in _NOT_IN_FILES and name != "Variable" else "unknown"


def from_op(op: str) -> str:
    return ALIASES[op].split()[0] if op in ALIASES else op.title().replace("_", "")


def arrange(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """Data first, and any axis last."""
    if name == "Concat":
        return inputs[1:] + inputs[:1]
    return [inputs[slot] for slot in _ORDER[name]] if name in _ORDER else inputs


def describe(node: Node, raw: Mapping[str, Any]) -> None:
    """Set `node.attrs` from TensorFlow's attributes and constant operands. All shapes must be known."""
    op, family, attrs = node.op, OPS[node.op].family, node.attrs

    def operand(slot: int) -> Shape | None:
        value = node.inputs[slot].value if -len(node.inputs) <= slot < len(node.inputs) else None
        return None if value is None else tuple(value.ravel().tolist())

    last = _word(raw, "data_format", _LAYOUTS) in _LAYOUTS[:3]
    if family in ("conv", "pool"):
        _window(node, raw, last)
    elif node.source_op == "Einsum":
        describe_einsum(node, raw["equation"])
    elif family == "matmul":
        attrs["depth"] = node.inputs[0].dims[-2 if raw.get("transpose_a") or raw.get("adj_x") else -1]
        attrs["transposed"] = bool(raw.get("transpose_b") or raw.get("adj_y"))
    elif op == "batch_norm":
        attrs.update(channels_last=last, epsilon=raw.get("epsilon", 1e-4))
    elif family == "reduce":
        attrs["axes"] = raw.get("axes") or operand(1)
    elif op in ("concat", "split"):
        attrs["axis"] = (raw.get("axes") or operand(-1) or (-1,))[0]
        if op == "concat" and not raw.get("axes"):
            node.inputs = node.inputs[:-1]
    elif op in ("gather", "cumsum"):
        attrs["axis"] = (raw.get("axes") or operand(2 if op == "gather" else 1) or (0,))[0]
    elif op in ("pack", "unpack"):
        attrs["axis"] = (raw.get("axes") or (raw.get("axis", 0),))[0]
    elif op == "transpose":
        attrs["perm"] = raw.get("perm") or operand(1)
    elif node.source_op == "StridedSlice":
        attrs["steps"] = operand(3)
    elif op == "pad":
        attrs["mode"] = "mirror" if node.source_op == "MirrorPad" else "constant" if any(operand(2) or ()) else "zeros"
    elif op == "resize":
        mode = {"ResizeBilinear": "linear", "ResizeBicubic": "cubic"}.get(node.source_op, "nearest")
        attrs.update(mode=mode, channels_last=True, repeats=not raw.get("align_corners"))
    elif op == "lrn":
        attrs.update(size=2 * raw.get("depth_radius", 5) + 1, channels_last=True)


def _word(raw: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    word = str(raw.get(key) or choices[0]).strip().upper()
    if word not in choices:
        raise ValueError(f"{key} is {raw[key]!r}, not one of {', '.join(choices)}")
    return word


def _window(node: Node, raw: Mapping[str, Any], last: bool) -> None:
    source, result = node.inputs[0].dims, node.outputs[0].dims
    count = len(source) - 2

    def inner(key: str) -> Shape:
        given = tuple(map(index, raw.get(key) or (1,) * count))
        return given if len(given) == count else spatial(given, last)

    strides, dilations, groups = inner("strides"), inner("dilations"), 1
    if OPS[node.op].family == "pool":
        kernel = inner("ksize")
    else:
        weights, channels = node.inputs[1].dims, source[-1 if last else 1]
        kernel = weights[:count]
        if node.op != "conv_transpose":
            groups = channels if node.op == "depthwise_conv" else channels // weights[-2]
        if groups == channels > 1:
            node.op = "depthwise_conv"
    if len(kernel) != count or len(strides) != count or min(*kernel, *strides, *dilations, groups) < 1:
        raise ValueError(f"{node.name} has an impossible window")
    pads: Shape = (0,) * 2 * count
    if _word(raw, "padding", ("VALID", "SAME", "EXPLICIT")) == "SAME":
        pads = same_pads(spatial(result if node.op == "conv_transpose" else source, last), kernel, strides, dilations)
    elif given := tuple(raw.get("explicit_paddings") or ()):
        pads = spatial(given[::2], last) + spatial(given[1::2], last)
    elif len(raw.get("pads") or ()) == 2 * count:  # IR: the two ends of each axis in turn
        pads = (*raw["pads"][::2], *raw["pads"][1::2])
    node.attrs.update(
        channels_last=last,
        kernel=kernel,
        strides=strides,
        dilations=dilations,
        pads=tuple(map(index, pads)),
        groups=groups,
    )
