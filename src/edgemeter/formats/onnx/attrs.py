"""An ONNX node's attributes and constant operands, as the Graph's attributes."""

from math import prod
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.attrs import (
    Attention,
    Attrs,
    Axis,
    BatchNorm,
    Clip,
    Lrn,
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
from edgemeter.graph.model import Node, Shape, Slots
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads, spatial

_ACTIVATIONS = {"Relu": Op.RELU, "Clip": Op.CLIP, "Tanh": Op.TANH, "LeakyRelu": Op.LEAKY_RELU}


def describe(node: Node, slots: Slots, raw: dict[str, Any], opset: int) -> None:
    """Set `node.attrs`, and narrow `node.op` where the attributes decide it. All shapes must be known."""
    if node.source_op == "Einsum":
        describe_einsum(node, raw["equation"])
    elif node.op.family != "control":
        node.attrs = _attrs(node, slots, raw, opset)
    if "activation" in raw and node.op.family in ("conv", "pool", "matmul"):
        node.activation = _ACTIVATIONS.get(raw["activation"], Op.SIGMOID)
    if node.op.family == "matmul" and "K" in raw and "N" in raw:
        node.packed = 1, raw["K"] * raw["N"]
    elif node.source_op == "GatherBlockQuantized" and node.inputs[0].dtype == "uint8":
        node.packed = 0, node.inputs[0].size * 8 // raw.get("bits", 4)
    elif node.source_op == "DeformConv":
        node.macs = node.outputs[0].size * prod(node.inputs[1].dims[1:])


def _attrs(node: Node, slots: Slots, raw: dict[str, Any], opset: int) -> Attrs | None:
    op, family, data = node.op, node.op.family, node.inputs[0].dims if node.inputs else ()

    def operand(slot: int) -> Any:
        tensor = slots[slot] if slot < len(slots) else None
        return None if tensor is None or tensor.value is None else tuple(tensor.value.ravel().tolist())

    if family in ("conv", "pool"):
        return _window(node, raw)
    if family == "matmul":
        rows_axis = 0 if raw.get("transBatchA") else -2
        depth = data[rows_axis if raw.get("transA") and len(data) > 1 else -1]
        unpacks = "K" in raw and raw.get("accuracy_level") != 4
        bits = raw.get("bits", 4) if "K" in raw else 0
        if "K" in raw and bits not in range(2, 9):
            raise ValueError(f"weights of {bits} bits")
        return MatMul(depth, bool(raw.get("transB")), unpacks, bits=bits)
    if family == "recurrent":
        steps, batch = data[1::-1] if raw.get("layout") else data[:2]
        hidden, directions = raw.get("hidden_size") or node.inputs[2].dims[-1], node.inputs[1].dims[0]
        return Recurrent(hidden, steps, batch, directions, time_major=not raw.get("layout"))
    if family == "attention":
        return _attention(node, slots, raw)
    if op in (Op.GLOBAL_AVERAGE_POOL, Op.GLOBAL_MAX_POOL):
        return Reduce(tuple(range(1, len(data) - 1) if raw.get("channels_last") else range(2, len(data))))
    if op in (Op.ARG_MAX, Op.ARG_MIN):
        return Reduce((raw.get("axis", 0),))
    if family == "reduce":
        return Reduce(raw.get("axes") or (operand(1) if len(node.inputs) > 1 else tuple(range(len(data)))))
    if op in (Op.INSTANCE_NORM, Op.GROUP_NORM):
        return Row(prod(data[1:]) // raw.get("num_groups", data[1]))
    if op in (Op.LAYER_NORM, Op.RMS_NORM) or (op in (Op.SOFTMAX, Op.LOG_SOFTMAX) and opset < 13):
        return Row(prod(node.outputs[0].dims[raw.get("axis", -1 if "norm" in op else 1) :]))
    if op == Op.CUMSUM:
        return Axis((operand(1) or (-1,))[0])
    if family == "rows":
        return Axis(raw.get("axis", -2 if op == Op.FFT else -1))
    if op in (Op.CONCAT, Op.SPLIT, Op.GATHER):
        return Axis(raw.get("axis", 0))
    if op == Op.TRANSPOSE:
        return Transpose(raw.get("perm") or tuple(reversed(range(len(data)))))
    if op == Op.SLICE:
        return Slice(operand(4))
    if op == Op.PAD:
        if raw.get("mode", "constant") != "constant":
            return Pad("mirror", raw.get("pads"))
        return Pad("constant" if raw.get("value") or (operand(2) or (0,))[0] else "zeros", raw.get("pads"))
    if op == Op.RESIZE:
        default = "half_pixel" if opset > 10 and node.source_op == "Resize" else "asymmetric"
        plain = raw.get("coordinate_transformation_mode", default) == "asymmetric"
        floor = default == "asymmetric" or raw.get("nearest_mode") == "floor"
        return Resize(bool(raw.get("channels_last")), raw.get("mode", "nearest"), repeats=plain and floor)
    if op == Op.LRN:
        return Lrn(False, raw["size"])
    if op == Op.BATCH_NORM:
        return BatchNorm(False, raw.get("epsilon", 1e-5))
    return Clip(raw["min"], raw["max"]) if op == Op.CLIP and "min" in raw and "max" in raw else None


def _window(node: Node, raw: dict[str, Any]) -> Window:
    data, channels_last = node.inputs[0].dims, bool(raw.get("channels_last"))
    kernel: Shape = raw.get("kernel_shape") or node.inputs[1].dims[2:]
    strides, dilations = (raw.get(key) or (1,) * len(kernel) for key in ("strides", "dilations"))
    pads = raw.get("pads") or (0,) * 2 * len(kernel)
    if raw.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER", "SAME"):
        walked = node.outputs[0].dims if node.op == Op.CONV_TRANSPOSE else data
        pads = same_pads(spatial(walked, channels_last), kernel, strides, dilations)
    groups = raw.get("group", 1)
    if node.op == Op.CONV and groups == data[-1 if channels_last else 1] > 1:
        node.op = Op.DEPTHWISE_CONV
    return Window(channels_last, kernel, strides, dilations, pads, groups)


def _attention(node: Node, slots: Slots, raw: dict[str, Any]) -> Attention:
    data, result = node.inputs[0], node.outputs[0]
    projects = node.source_op in ("Attention", "QAttention") and "num_heads" in raw  # from its input to Q, K and V
    keys = slots[1] if not projects and len(slots) > 1 else None
    present = node.outputs[1].dims if len(node.outputs) > 1 else ()
    fresh = (keys or data).dims  # in five dimensions, K and V are packed: batch, tokens, heads, 2 or 3, depth
    query_size = data.size if keys else result.size
    if sizes := raw.get("qkv_hidden_sizes"):
        query_size = result.size // sizes[2] * sizes[0]
    is_cached = len(present) >= 4 and (projects or len(node.outputs) > 2)  # a lone second output is the scores
    heads = raw.get("num_heads") or raw.get("q_num_heads") or result.dims[1]
    new_keys = fresh[1 if len(fresh) == 5 else -2]
    return Attention(
        heads=heads,
        kv_heads=raw.get("kv_num_heads") or (fresh[1] if keys and len(fresh) == 4 else heads),
        queries=result.dims[-2],
        keys=present[-2] if is_cached else new_keys,
        query_size=query_size,
        cached=max(present[-2] - new_keys, 0) if is_cached else 0,
        causal=bool(raw.get("is_causal") or raw.get("unidirectional")) or node.source_op == "GroupQueryAttention",
        projected_from=data.dims[-1] if projects else 0,
    )
