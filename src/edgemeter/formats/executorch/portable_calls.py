"""A probe's op as a call to one of ExecuTorch's portable kernels."""

from math import prod
from typing import Any

from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op, ops_named

# An operator with its overload, the arguments before its results, and the results that the Graph has no use for.
Call = tuple[str, list[Any], list[Tensor]]

_OF_ONE_TENSOR = ops_named("relu sigmoid tanh erf exp sqrt reciprocal neg logical_not")
_OF_TWO = {
    **{op: str(op) for op in ops_named("add sub mul div")},
    Op.GREATER: "gt",
    Op.EQUAL: "eq",
    Op.BITWISE: "bitwise_and",
}
_REDUCTIONS = {Op.MEAN: "mean.out", Op.SUM: "sum.IntList_out"}


def call_of(node: Node) -> Call:
    """An op that is not listed here gets a name that the runtime refuses, and a build then goes on without it."""
    name, arguments, *spare = _elementwise(node) or _along_axes(node) or _moving(node) or _weighted(node) or [None, []]
    if name is None:
        return f"unprobed::{node.op}.out", list(node.inputs), []
    return name if "::" in name else f"aten::{name}", arguments, spare


def _elementwise(node: Node) -> list[Any] | None:
    op, inputs = node.op, list(node.inputs)
    number = inputs[-1].value.item() if inputs[-1].value is not None and not inputs[-1].dims else None
    if op in _OF_ONE_TENSOR:
        return [f"{op}.out", inputs]
    if op in _OF_TWO:
        has_one_overload = op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
        overload = "Scalar_out" if number is not None else "out" if has_one_overload else "Tensor_out"
        operands = inputs if number is None else [inputs[0], number]
        return [f"{_OF_TWO[op]}.{overload}", operands + [1] * (op in (Op.ADD, Op.SUB))]
    return {
        Op.POW: ["pow.Tensor_Scalar_out", [inputs[0], number or 2.0]],
        Op.RELU6: ["hardtanh.out", [inputs[0], 0.0, 6.0]],
        Op.GELU: ["gelu.out", [inputs[0], "none"]],
        Op.ELU: ["elu.out", [inputs[0], 1.0, 1.0, 1.0]],
        Op.IS_NAN: ["isnan.out", inputs],
        Op.SELECT: ["where.self_out", inputs],
        Op.FILL: ["full_like.out", [inputs[0], 0, None]],
        Op.CAST: ["dim_order_ops::_to_dim_order_copy.out", [inputs[0], False, None]],
    }.get(op)


def _along_axes(node: Node) -> list[Any] | None:
    op, attrs, (data, *others) = node.op, node.attrs, node.inputs

    def statistics(*shape: int) -> list[Tensor]:
        return [Tensor(f"{node.name}/{name}", shape, data.dtype) for name in ("mean", "deviation")]

    if op in _REDUCTIONS:
        return [_REDUCTIONS[op], [data, attrs.axes, True, None]]
    match op:
        case Op.REDUCE_MAX:
            return ["amax.out", [data, attrs.axes, True]]
        case Op.ARG_MAX | Op.REDUCE_ANY:
            return ["argmax.out" if op == Op.ARG_MAX else "any.out", [data, attrs.axes[0], True]]
        case Op.SOFTMAX | Op.LOG_SOFTMAX:
            return [f"_{op}.out", [data, attrs.axis, False]]
        case Op.CUMSUM:
            return ["cumsum.out", [data, attrs.axis, None]]
        case Op.TOP_K:
            return ["topk.values", [data, node.outputs[0].dims[-1], -1, True, True]]
        case Op.LAYER_NORM:
            return ["native_layer_norm.out", [data, data.dims[-1:], *others, 1e-5], *statistics(*data.dims[:-1], 1)]
        case Op.GROUP_NORM:
            batch, channels, *sizes = data.dims
            groups = data.size // batch // attrs.length
            arguments = [data, *others, batch, channels, prod(sizes), groups, 1e-5]
            return ["native_group_norm.out", arguments, *statistics(batch, groups)]
        case Op.BATCH_NORM:
            return ["_native_batch_norm_legit_no_training.out", [data, *others, 0.1, 1e-5], *statistics(0)]
    return None


def _moving(node: Node) -> list[Any] | None:
    attrs, (data, *others), result = node.attrs, node.inputs, node.outputs[0].dims
    changed = next((axis for axis, (a, b) in enumerate(zip(data.dims, result, strict=False)) if a != b), 0)
    match node.op:
        case Op.RESHAPE:
            return ["alias_copy.out", [data]] if data.dims == result else ["view_copy.out", [data, result]]
        case Op.BROADCAST:
            return ["expand_copy.out", [data, result, False]]
        case Op.TILE:
            return ["repeat.out", [data, tuple(a // b for a, b in zip(result, data.dims, strict=True))]]
        case Op.TRANSPOSE:
            return ["permute_copy.out", [data, attrs.perm]]
        case Op.CONCAT:
            return ["cat.out", [list(node.inputs), attrs.axis]]
        case Op.SPLIT:
            return ["split_with_sizes_copy.out", [data, tuple(x.dims[attrs.axis] for x in node.outputs), attrs.axis]]
        case Op.SLICE:
            start, step = attrs.starts[changed], attrs.steps[changed]
            return ["slice_copy.Tensor_out", [data, changed, start, start + step * result[changed], step]]
        case Op.PAD if len(result) > 2 and result[:-2] == data.dims[:-2]:
            (top, left), (bottom, right) = attrs.amounts[len(result) - 2 : len(result)], attrs.amounts[-2:]
            return ["reflection_pad2d.out", [data, (left, right, top, bottom)]]
        case Op.REVERSE:
            return ["flip.out", [data, (attrs.axis,)]]
        case Op.GATHER if data.constant:
            return ["embedding.out", [data, *others, -1, False, False]]
        case Op.GATHER:
            return ["index.Tensor_out", [data, OptionalTensors([None] * attrs.axis + others)]]
        case Op.GATHER_ELEMENTS:
            return ["gather.out", [data, attrs.axis, *others, False]]
        case Op.RESIZE:
            return ["upsample_nearest2d.vec_out", [data, result[2:], None]]
        case Op.DEPTH_TO_SPACE | Op.SPACE_TO_DEPTH:
            return ["pixel_shuffle.out" if node.op == Op.DEPTH_TO_SPACE else "pixel_unshuffle.out", [data, 2]]
    return None


def _weighted(node: Node) -> list[Any] | None:
    window, (data, *others) = node.attrs, node.inputs
    if node.op.family in ("conv", "pool"):
        pads = window.pads[len(window.kernel) :]
    match node.op:
        case Op.CONV | Op.DEPTHWISE_CONV:
            none = (0,) * len(pads)
            return [
                "convolution.out",
                [data, *others, window.strides, pads, window.dilations, False, none, window.groups],
            ]
        case Op.AVERAGE_POOL:
            return ["avg_pool2d.out", [data, window.kernel, window.strides, pads, False, True, None]]
        case Op.MAX_POOL:
            indices = Tensor(f"{node.name}/indices", node.outputs[0].shape, "int64")
            return ["max_pool2d_with_indices.out", [data, window.kernel, window.strides, pads, (1, 1), False], indices]
        case Op.DENSE if len(data.dims) == 2:
            return ["addmm.out", [others[1], data, others[0], 1, 1]]
        case Op.MATMUL if len(data.dims) == len(others[0].dims) == 3:
            return ["bmm.out", [data, *others]]
    return None


class OptionalTensors(list[Tensor | None]):
    """A list of tensors, of which any could be left out."""
