"""PyTorch's ATen ops and their arguments, in our vocabulary."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.counts import GATES
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.ops import OPS
from edgemeter.graph.windows import same_pads

# Only where the name is not ours. A rank such as `2d` and the mark of an in-place op are removed first.
_ALIASES = {
    "conv": "convolution _convolution",
    "dense": "linear addmm",
    "matmul": "mm bmm baddbmm einsum mv addmv dot vdot inner tensordot linalg_matmul linalg_vecdot _int_mm",
    "lstm": "lstm_cell",
    "gru": "gru_cell",
    "rnn": "rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell",
    "attention": "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    "max_pool": "max_pool_with_indices adaptive_max_pool",
    "average_pool": "avg_pool adaptive_avg_pool _adaptive_avg_pool",
    "sub": "rsub",
    "div": "true_divide",
    "floor_div": "floor_divide",
    "mod": "remainder fmod",
    "batch_norm": "_native_batch_norm_legit_no_training _native_batch_norm_legit native_batch_norm",
    "select": "where masked_fill",
    "greater": "gt",
    "less": "lt",
    "equal": "eq",
    "not_equal": "ne",
    "greater_equal": "ge",
    "less_equal": "le",
    "bitwise": "bitwise_and bitwise_or bitwise_xor __and__ __or__",
    "logical_not": "bitwise_not __invert__",
    "clip": "hardtanh clamp clamp_min clamp_max",
    "relu": "threshold",
    "hard_swish": "hardswish",
    "hard_sigmoid": "hardsigmoid",
    "log": "log1p log2 log10",
    "exp": "expm1 exp2",
    "cast": "to _to_copy type_as",
    "is_nan": "isnan",
    "is_inf": "isinf isfinite",
    "trilu": "tril triu",
    "softmax": "_softmax _safe_softmax",
    "log_softmax": "_log_softmax",
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "top_k": "topk",
    "reduce_max": "amax max",
    "reduce_min": "amin min",
    "reduce_prod": "prod",
    "reduce_any": "any",
    "reduce_all": "all",
    "reduce_norm": "linalg_vector_norm norm var std",
    "arg_max": "argmax",
    "arg_min": "argmin",
    "resize": "upsample_nearest upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic",
    "transpose": "permute t numpy_T swapaxes movedim",
    "depth_to_space": "pixel_shuffle channel_shuffle",
    "space_to_depth": "pixel_unshuffle",
    "reverse": "flip roll",
    "reshape": "view _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as",
    "identity": "dropout feature_dropout alpha_dropout clone contiguous detach alias lift_fresh_copy",
    "slice": "select narrow",
    "concat": "cat concatenate",
    "pack": "stack",
    "unpack": "unbind",
    "split": "chunk split_with_sizes tensor_split",
    "pad": "constant_pad_nd reflection_pad replication_pad",
    "tile": "repeat repeat_interleave",
    "gather": "embedding index_select index",
    "gather_elements": "gather",
    "broadcast": "expand expand_as broadcast_to",
    "fill": "zeros ones full empty zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor",
    "range": "arange",
    "scatter": "index_put scatter_add",
    "update_slice": "slice_scatter select_scatter copy",
}
_TO_OP = {name: op for op, names in _ALIASES.items() for name in names.split()}
_NOT_IN_FILES = frozenset(("control", "opaque", "run", "reorder", "detection"))
_RESIZE_MODES = ("nearest", "cubic", "linear")

# By the codes of the export schema.
_DTYPES = "unknown uint8 int8 int16 int32 int64 float16 float32 float64 unknown complex64 complex128 bool bfloat16"
DTYPES = dict(enumerate(_DTYPES.split()))


def short_name(target: str) -> str:
    """`torch.ops.aten.relu_.default` is `relu_`. Another library's op keeps its namespace."""
    parts = target.removeprefix("torch.ops.").split(".")
    return parts[1] if parts[0] in ("aten", "higher_order") and len(parts) > 1 else ".".join(parts[:2])


def to_op(name: str) -> str:
    plain = re.sub(r"[123]d(?=_|$)", "", name if name.endswith("__") else name.removesuffix("_"))
    return _TO_OP.get(plain) or (plain if plain in OPS and OPS[plain].family not in _NOT_IN_FILES else "unknown")


def describe(node: Node, given: Mapping[str, Any]) -> None:
    """Set `node.attrs` from the op's arguments, and narrow `node.op` where they decide it. All shapes must be known."""
    op, family, attrs, name = node.op, OPS[node.op].family, node.attrs, node.source_op
    source, result = (node.inputs or node.outputs)[0].dims, node.outputs[0].dims
    if family == "conv":
        _conv(node, given)
    elif family == "pool":
        _pool(node, given)
    elif name == "einsum":
        describe_einsum(node, given["equation"])
    elif family == "matmul":
        _matmul(node, given)
    elif family == "recurrent":
        _recurrent(node, given)
    elif op == "attention":
        heads = prod(result[1:-2])
        query_size = prod(result[:-1]) * source[-1]
        node.outputs = node.outputs[:1]
        attrs.update(heads=heads, queries=result[-2], keys=node.inputs[1].dims[-2], projected_from=0)
        attrs.update(query_size=query_size, kv_heads=prod(node.inputs[1].dims[1:-2]))
    elif op == "batch_norm":
        attrs["channels_last"] = False
    elif op == "clip" and (given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))) == (0, 6):
        node.op = "relu6"
    elif name in ("max", "min") and len(node.inputs) == 2:
        node.op = f"{name}imum"
    elif family == "reduce":
        axes = given.get("dim")
        attrs["axes"] = (axes,) if isinstance(axes, int) else tuple(axes or range(len(source)))
    elif op in ("layer_norm", "rms_norm"):
        attrs["row"] = prod(source[-len(given["normalized_shape"]) :])
    elif op in ("group_norm", "instance_norm"):
        attrs["row"] = prod(source[1:]) // (given.get("num_groups") or given.get("group") or source[1])
    elif family == "rows":
        attrs["axis"] = given.get("dim", -1)
    elif op == "transpose":
        attrs["perm"] = _perm(name, given, len(source))
    elif op == "pad":
        constant = given.get("mode", "constant") == "constant" and not name.startswith(("reflection", "replication"))
        attrs["mode"] = ("constant" if given.get("value") else "zeros") if constant else "mirror"
    elif op == "resize":
        attrs.update(mode=next(m for m in _RESIZE_MODES if m in name), channels_last=False, repeats=True)
    elif op == "slice":
        attrs["steps"] = (given.get("step") or 1,)
    elif family == "copy":
        attrs["axis"] = given.get("dim", 0)


def lacks_batch(node: Node) -> bool:
    """Whether this is a convolution or a pool of one image, which PyTorch takes without a batch axis."""
    family, rank = OPS[node.op].family, len(node.inputs[0].dims) if node.inputs else 0
    if family == "conv":
        return rank < len(node.inputs[1].dims)
    return family == "pool" and f"{rank - 1}d" in node.source_op


def count_unpriced(node: Node) -> None:
    """The multiply-adds of ops that have no cost model."""
    name, result = node.source_op, node.outputs[0]
    if name == "bilinear":
        _, first, second = node.inputs[2].dims
        node.attrs["macs"] = result.size * (first + 1) * second
    elif name == "addbmm":
        node.attrs["macs"] = node.inputs[1].size * result.dims[-1]
    elif name == "torchvision.deform_conv2d":
        node.attrs["macs"] = result.size * prod(node.inputs[1].dims[1:])
    elif name == "conv_tbc":
        node.attrs["macs"] = result.size * prod(node.inputs[1].dims[:2])


def _matmul(node: Node, given: Mapping[str, Any]) -> None:
    name = node.source_op.removesuffix("_")
    if name in ("addmm", "baddbmm", "addmv"):
        node.inputs = (*node.inputs[1:], node.inputs[0])
    source = node.inputs[0].dims or (1,)
    axes = given["dims_self"] if name == "tensordot" else [given.get("dim", -1)]
    node.attrs.update(depth=prod(source[axis] for axis in axes), transposed=name in ("linear", "inner"))


def _each(value: Any, count: int, default: int) -> Shape:
    sizes = (value,) if isinstance(value, int) else tuple(value or (default,))
    return sizes * count if len(sizes) == 1 else sizes


def _conv(node: Node, given: Mapping[str, Any]) -> None:
    kernel, groups = node.inputs[1].dims[2:], given.get("groups", 1)
    source, count = node.inputs[0].dims, len(kernel)
    strides, dilations = (_each(given.get(key), count, 1) for key in ("stride", "dilation"))
    padding = given.get("padding")
    pads = _each(None if isinstance(padding, str) else padding, count, 0) * 2
    if padding == "same":
        pads = same_pads(source[2:], kernel, strides, dilations)
    if given.get("transposed"):
        node.op = "conv_transpose"
    elif node.op == "conv" and groups == source[1] > 1:
        node.op = "depthwise_conv"
    node.attrs.update(
        channels_last=False, kernel=kernel, strides=strides, dilations=dilations, pads=pads, groups=groups
    )


def _pool(node: Node, given: Mapping[str, Any]) -> None:
    node.outputs = node.outputs[:1]
    sizes, kept = node.inputs[0].dims[2:], node.outputs[0].dims[2:]
    count = len(sizes)
    if "adaptive" in node.source_op:
        if prod(kept) == 1:
            node.op, node.attrs["axes"] = f"global_{node.op}", tuple(range(2, count + 2))
            return
        if kept == sizes:
            node.op = "identity"
            return
        strides = tuple(max(a // b, 1) for a, b in zip(sizes, kept, strict=True))
        kernel = tuple(-(-a // b) for a, b in zip(sizes, kept, strict=True))
    else:
        kernel = _each(given["kernel_size"], count, 1)
        strides = _each(given.get("stride") or kernel, count, 1)
    dilations, pads = _each(given.get("dilation"), count, 1), _each(given.get("padding"), count, 0) * 2
    node.attrs.update(channels_last=False, kernel=kernel, strides=strides, dilations=dilations, pads=pads, groups=1)


def _recurrent(node: Node, given: Mapping[str, Any]) -> None:
    source, directions = node.inputs[0].dims, 1 + bool(given.get("bidirectional"))
    weights: list[Tensor] = given.get("params") or list(node.inputs[3 if node.op == "lstm" else 2 :])
    hidden, fed_back = weights[0].dims[0] // GATES[node.op], weights[1].dims[1]
    if is_cell := node.source_op.endswith("cell"):
        steps, batch = 1, prod(source[:-1])
        node.inputs = (node.inputs[0], *weights, *node.inputs[1 : -len(weights)])  # its state comes from other ops
    else:
        steps, batch = (source[0], 1) if len(source) == 2 else source[1::-1] if given.get("batch_first") else source[:2]
        node.inputs = (node.inputs[0], *weights)
    node.attrs.update(steps=steps, batch=batch, hidden=hidden, directions=directions)
    node.attrs["projection"] = fed_back if fed_back != hidden else 0
    node.attrs["time_major"] = not is_cell and (len(source) == 2 or not given.get("batch_first"))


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
