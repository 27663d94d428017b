"""PyTorch's ATen ops and their arguments, in our vocabulary."""

import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.attrs import (
    Attention,
    Attrs,
    Axis,
    BatchNorm,
    MatMul,
    Pad,
    Recurrent,
    Reduce,
    Resize,
    Row,
    Slice,
    Transpose,
    Window,
)
from edgemeter.graph.counts import GATES
from edgemeter.graph.model import Node, Quantization, Shape, Tensor
from edgemeter.graph.ops import OPS, Op
from edgemeter.graph.windows import same_pads

# Only where the name is not ours. A rank such as `2d` and the mark of an in-place op are removed first.
_ALIASES = {
    Op.CONV: "convolution _convolution",
    Op.DENSE: "linear addmm _grouped_mm transformers.grouped_mm_fallback",
    Op.MATMUL: "mm bmm baddbmm einsum mv addmv dot vdot inner tensordot linalg_matmul linalg_vecdot _int_mm",
    Op.LSTM: "lstm_cell",
    Op.GRU: "gru_cell",
    Op.RNN: "rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell",
    Op.ATTENTION: "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    Op.MAX_POOL: "max_pool_with_indices adaptive_max_pool",
    Op.AVERAGE_POOL: "avg_pool adaptive_avg_pool _adaptive_avg_pool",
    Op.SUB: "rsub",
    Op.DIV: "true_divide",
    Op.FLOOR_DIV: "floor_divide",
    Op.MOD: "remainder fmod",
    Op.BATCH_NORM: "_native_batch_norm_legit_no_training _native_batch_norm_legit native_batch_norm",
    Op.SELECT: "where masked_fill",
    Op.GREATER: "gt",
    Op.LESS: "lt",
    Op.EQUAL: "eq",
    Op.NOT_EQUAL: "ne",
    Op.GREATER_EQUAL: "ge",
    Op.LESS_EQUAL: "le",
    Op.BITWISE: "bitwise_and bitwise_or bitwise_xor __and__ __or__",
    Op.LOGICAL_NOT: "bitwise_not __invert__",
    Op.CLIP: "hardtanh clamp clamp_min clamp_max",
    Op.RELU: "threshold",
    Op.HARD_SWISH: "hardswish",
    Op.HARD_SIGMOID: "hardsigmoid",
    Op.LOG: "log1p log2 log10",
    Op.EXP: "expm1 exp2",
    Op.CAST: "to _to_copy type_as",
    Op.IS_NAN: "isnan",
    Op.IS_INF: "isinf isfinite",
    Op.TRILU: "tril triu",
    Op.SOFTMAX: "_softmax _safe_softmax",
    Op.LOG_SOFTMAX: "_log_softmax",
    Op.LAYER_NORM: "native_layer_norm",
    Op.GROUP_NORM: "native_group_norm",
    Op.TOP_K: "topk sort argsort",
    Op.CUMSUM: "cumprod diff",
    Op.SUM: "histc bincount",
    Op.REDUCE_MAX: "amax max",
    Op.REDUCE_MIN: "amin min",
    Op.REDUCE_PROD: "prod",
    Op.REDUCE_ANY: "any",
    Op.REDUCE_ALL: "all",
    Op.REDUCE_NORM: "linalg_vector_norm norm var std",
    Op.ARG_MAX: "argmax",
    Op.ARG_MIN: "argmin",
    Op.RESIZE: "upsample_nearest upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic",
    Op.TRANSPOSE: "permute t numpy_T swapaxes movedim",
    Op.DEPTH_TO_SPACE: "pixel_shuffle channel_shuffle col2im",
    Op.SPACE_TO_DEPTH: "pixel_unshuffle im2col",
    Op.REVERSE: "flip roll",
    Op.RESHAPE: "view _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as",
    Op.IDENTITY: "dropout feature_dropout alpha_dropout clone contiguous detach alias lift_fresh_copy",
    Op.SLICE: "select narrow as_strided",
    Op.CONCAT: "cat concatenate",
    Op.PACK: "stack",
    Op.UNPACK: "unbind",
    Op.SPLIT: "chunk split_with_sizes tensor_split",
    Op.PAD: "constant_pad_nd reflection_pad replication_pad",
    Op.TILE: "repeat repeat_interleave",
    Op.GATHER: "embedding index_select index",
    Op.GATHER_ELEMENTS: "gather",
    Op.BROADCAST: "expand expand_as broadcast_to meshgrid",
    Op.FILL: "zeros ones full empty zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor eye",
    Op.RANGE: "arange linspace",
    Op.SCATTER: "index_put scatter_add",
    Op.UPDATE_SLICE: "slice_scatter select_scatter copy",
}
_TO_OP = {name: op for op, names in _ALIASES.items() for name in names.split()}
# The ops of PyTorch's quantizers, by the start of their names.
_QUANTIZING = {"quantize_": Op.QUANTIZE, "dequantize_": Op.DEQUANTIZE, "choose_qparams": Op.REDUCE_MAX}
_QUANTIZERS = ("quantized_decomposed", "torchao", "quant", "pt2e_quant")
_NOT_IN_FILES = frozenset(("control", "opaque", "run", "reorder", "detection"))
_RESIZE_MODES = ("nearest", "cubic", "linear")

# By the codes of the export schema.
_DTYPES = "unknown uint8 int8 int16 int32 int64 float16 float32 float64 unknown complex64 complex128 bool bfloat16"
DTYPES = dict(enumerate(_DTYPES.split()))


def short_name(target: str) -> str:
    """`torch.ops.aten.relu_.default` is `relu_`. Another library's op keeps its namespace."""
    parts = target.removeprefix("torch.ops.").split(".")
    return parts[1] if parts[0] in ("aten", "higher_order") and len(parts) > 1 else ".".join(parts[:2])


def to_op(name: str) -> Op:
    library, _, own = name.partition(".")
    if library in _QUANTIZERS:
        return next((op for start, op in _QUANTIZING.items() if own.startswith(start)), Op.UNKNOWN)
    plain = re.sub(r"[123]d(?=_|$)", "", name if name.endswith("__") else name.removesuffix("_"))
    op = _TO_OP.get(plain) or OPS.get(plain, Op.UNKNOWN)
    return Op.UNKNOWN if op.family in _NOT_IN_FILES else op


def describe(node: Node, given: Mapping[str, Any]) -> None:
    """Set `node.attrs` from the op's arguments, and narrow `node.op` where they decide it. All shapes must be known."""
    op, name = node.op, node.source_op
    if name == "einsum":
        describe_einsum(node, given["equation"])
    elif op == Op.CLIP and (given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))) == (0, 6):
        node.op = Op.RELU6
    elif op in (Op.QUANTIZE, Op.DEQUANTIZE):
        _mark_quantization(node, given)
    elif name in ("max", "min") and len(node.inputs) == 2:
        node.op = Op(f"{name}imum")
    else:
        node.attrs = _BY_FAMILY.get(op.family, _attrs)(node, given)


def _mark_quantization(node: Node, given: Mapping[str, Any]) -> None:
    """The Graph keeps a scale on the integers. One that is itself a tensor has no value here."""
    integers = node.outputs[0] if node.op == Op.QUANTIZE else node.inputs[0]
    scale, zero_point = given.get("scale"), given.get("zero_point")
    integers.quantization = Quantization(scale, zero_point) if isinstance(scale, float) else Quantization(None)


def _attrs(node: Node, given: Mapping[str, Any]) -> Attrs | None:
    op, name, source = node.op, node.source_op, (node.inputs or node.outputs)[0].dims
    if op == Op.BATCH_NORM:
        return BatchNorm(channels_last=False)
    if op.family == "reduce":
        axes = given.get("dim")
        return Reduce((axes,) if isinstance(axes, int) else tuple(axes or range(len(source))))
    if op in (Op.LAYER_NORM, Op.RMS_NORM):
        return Row(prod(source[-len(given["normalized_shape"]) :]))
    if op in (Op.GROUP_NORM, Op.INSTANCE_NORM):
        return Row(prod(source[1:]) // (given.get("num_groups") or given.get("group") or source[1]))
    if op.family == "rows":
        return Axis(given.get("dim", -1))
    if op == Op.TRANSPOSE:
        return Transpose(_perm(name, given, len(source)))
    if op == Op.PAD:
        constant = given.get("mode", "constant") == "constant" and not name.startswith(("reflection", "replication"))
        return Pad(("constant" if given.get("value") else "zeros") if constant else "mirror")
    if op == Op.RESIZE:
        return Resize(False, next(mode for mode in _RESIZE_MODES if mode in name), repeats=True)
    if op == Op.SLICE:
        return Slice((given.get("step") or 1,))
    return Axis(given.get("dim") or 0) if op.family == "copy" else None


def _attention(node: Node, given: Mapping[str, Any]) -> Attention:
    queries, keys, result = node.inputs[0].dims, node.inputs[1].dims, node.outputs[0].dims
    node.outputs = node.outputs[:1]
    return Attention(
        heads=prod(result[1:-2]),
        kv_heads=prod(keys[1:-2]),
        queries=result[-2],
        keys=keys[-2],
        query_size=prod(result[:-1]) * queries[-1],
        causal=bool(given.get("is_causal")),
    )


def lacks_batch(node: Node) -> bool:
    """Whether this is a convolution or a pool of one image, which PyTorch takes without a batch axis."""
    family, rank = node.op.family, len(node.inputs[0].dims) if node.inputs else 0
    if family == "conv":
        return rank < len(node.inputs[1].dims)
    return family == "pool" and f"{rank - 1}d" in node.source_op


def count_unpriced(node: Node) -> None:
    """The multiply-adds of ops that have no cost model."""
    name, result = node.source_op, node.outputs[0]
    if name == "bilinear":
        _, first, second = node.inputs[2].dims
        node.macs = result.size * (first + 1) * second
    elif name == "addbmm":
        node.macs = node.inputs[1].size * result.dims[-1]
    elif name == "torchvision.deform_conv2d":
        node.macs = result.size * prod(node.inputs[1].dims[1:])
    elif name == "conv_tbc":
        node.macs = result.size * prod(node.inputs[1].dims[:2])


def _matmul(node: Node, given: Mapping[str, Any]) -> MatMul:
    name = node.source_op.removesuffix("_")
    if name in ("addmm", "baddbmm", "addmv"):
        node.inputs = (*node.inputs[1:], node.inputs[0])
    source = node.inputs[0].dims or (1,)
    if "grouped_mm" in name:  # each row goes through one of a stack of matrices. The third operand says which
        node.inputs = node.inputs[:2]
        return MatMul(source[-1], experts=min(node.inputs[1].dims[0], prod(source[:-1])))
    axes = given["dims_self"] if name == "tensordot" else [given.get("dim", -1)]
    return MatMul(prod(source[axis] for axis in axes), transposed=name in ("linear", "inner"))


def _each(value: Any, count: int, default: int) -> Shape:
    sizes = (value,) if isinstance(value, int) else tuple(value or (default,))
    return sizes * count if len(sizes) == 1 else sizes


def _conv(node: Node, given: Mapping[str, Any]) -> Window:
    kernel, groups = node.inputs[1].dims[2:], given.get("groups", 1)
    source, count = node.inputs[0].dims, len(kernel)
    strides, dilations = (_each(given.get(key), count, 1) for key in ("stride", "dilation"))
    padding = given.get("padding")
    pads = _each(None if isinstance(padding, str) else padding, count, 0) * 2
    if padding == "same":
        pads = same_pads(source[2:], kernel, strides, dilations)
    if given.get("transposed"):
        node.op = Op.CONV_TRANSPOSE
    elif node.op == Op.CONV and groups == source[1] > 1:
        node.op = Op.DEPTHWISE_CONV
    return Window(False, kernel, strides, dilations, pads, groups)


def _pool(node: Node, given: Mapping[str, Any]) -> Window | Reduce | None:
    node.outputs = node.outputs[:1]
    sizes, kept = node.inputs[0].dims[2:], node.outputs[0].dims[2:]
    count = len(sizes)
    if "adaptive" in node.source_op:
        if prod(kept) == 1:
            node.op = Op(f"global_{node.op}")
            return Reduce(tuple(range(2, count + 2)))
        if kept == sizes:
            node.op = Op.IDENTITY
            return None
        strides = tuple(max(a // b, 1) for a, b in zip(sizes, kept, strict=True))
        kernel = tuple(-(-a // b) for a, b in zip(sizes, kept, strict=True))
    else:
        kernel = _each(given["kernel_size"], count, 1)
        strides = _each(given.get("stride") or kernel, count, 1)
    dilations, pads = _each(given.get("dilation"), count, 1), _each(given.get("padding"), count, 0) * 2
    counts_pads, rounds_up = given.get("count_include_pad", True), given.get("ceil_mode", False)
    return Window(False, kernel, strides, dilations, pads, counts_pads=counts_pads, rounds_up=rounds_up)


def _recurrent(node: Node, given: Mapping[str, Any]) -> Recurrent:
    source, directions = node.inputs[0].dims, 1 + bool(given.get("bidirectional"))
    weights: list[Tensor] = given.get("params") or list(node.inputs[3 if node.op == Op.LSTM else 2 :])
    hidden, fed_back = weights[0].dims[0] // GATES[node.op], weights[1].dims[1]
    if is_cell := node.source_op.endswith("cell"):
        steps, batch = 1, prod(source[:-1])
        node.inputs = (node.inputs[0], *weights, *node.inputs[1 : -len(weights)])  # its state comes from other ops
    else:
        steps, batch = (source[0], 1) if len(source) == 2 else source[1::-1] if given.get("batch_first") else source[:2]
        node.inputs = (node.inputs[0], *weights)
    time_major = not is_cell and (len(source) == 2 or not given.get("batch_first"))
    return Recurrent(hidden, steps, batch, directions, time_major, projection=fed_back if fed_back != hidden else 0)


_BY_FAMILY: dict[str, Callable[[Node, Mapping[str, Any]], Attrs | None]] = {
    "conv": _conv,
    "pool": _pool,
    "matmul": _matmul,
    "recurrent": _recurrent,
    "attention": _attention,
}


def _perm(name: str, given: Mapping[str, Any], rank: int) -> Shape:
    perm = list(range(rank))
    if name == "permute":
        return tuple(axis % rank for axis in given["dims"])
    if name == "movedim":
        moves = zip(_each(given["destination"], 1, 0), _each(given["source"], 1, 0), strict=True)
        places = {place % rank: axis % rank for place, axis in moves}
        rest = iter(axis for axis in perm if axis not in places.values())
        return tuple(places[place] if place in places else next(rest) for place in perm)
    if name in ("t", "t_", "numpy_T"):
        return tuple(perm[::-1])
    a, b = (given.get(f"dim{i}", given.get(f"axis{i}")) for i in (0, 1))
    perm[a], perm[b] = perm[b], perm[a]
    return tuple(perm)
