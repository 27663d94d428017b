"""An ONNX node's attributes and constant operands, as the Graph's attributes."""

from collections.abc import Sequence
from math import prod
from typing import Any

from edgemeter.formats.einsum import describe_einsum
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.ops import OPS
from edgemeter.graph.windows import same_pads

Slots = Sequence[Tensor | None]


def describe(node: Node, slots: Slots, raw: dict[str, Any], opset: int) -> None:
    """Set `node.attrs`, and narrow `node.op` where the attributes decide it. All shapes must be known."""
    family, attrs, op = OPS[node.op].family, node.attrs, node.op

    def operand(slot: int) -> Any:
        tensor = slots[slot] if slot < len(slots) else None
        return None if tensor is None or tensor.value is None else tuple(tensor.value.ravel().tolist())

    rank = len(node.inputs[0].dims) if node.inputs else 0
    if family in ("conv", "pool"):
        _window(node, raw)
    elif node.source_op == "Einsum":
        describe_einsum(node, raw["equation"])
    elif family == "matmul":
        data = node.inputs[0].dims
        rows_axis = 0 if raw.get("transBatchA") else -2
        attrs.update(depth=data[rows_axis if raw.get("transA") and len(data) > 1 else -1])
        attrs["transposed"] = bool(raw.get("transB"))
        if "K" in raw and "N" in raw:
            attrs["packed"] = 1, raw["K"] * raw["N"]
        attrs["activation"] = _activation(raw)
    elif family == "recurrent":
        steps, batch = node.inputs[0].dims[:2]
        steps, batch = (batch, steps) if raw.get("layout") else (steps, batch)
        hidden, directions = raw.get("hidden_size") or node.inputs[2].dims[-1], node.inputs[1].dims[0]
        attrs.update(steps=steps, batch=batch, hidden=hidden, directions=directions, time_major=not raw.get("layout"))
    elif node.source_op == "DeformConv":
        attrs["macs"] = node.outputs[0].size * prod(node.inputs[1].dims[1:])
    elif node.source_op == "GatherBlockQuantized" and node.inputs[0].dtype == "uint8":
        attrs["packed"] = 0, node.inputs[0].size * 8 // raw.get("bits", 4)
    elif op == "attention":
        _attention(node, slots, raw)
    elif op in ("global_average_pool", "global_max_pool"):
        attrs["axes"] = tuple(range(2, rank))
    elif op in ("arg_max", "arg_min"):
        attrs["axes"] = (raw.get("axis", 0),)
    elif family == "reduce":
        attrs["axes"] = raw.get("axes") or (operand(1) if len(node.inputs) > 1 else tuple(range(rank)))
    elif op in ("instance_norm", "group_norm"):
        attrs["row"] = prod(node.inputs[0].dims[1:]) // raw.get("num_groups", node.inputs[0].dims[1])
    elif op in ("layer_norm", "rms_norm") or (op in ("softmax", "log_softmax") and opset < 13):
        attrs["row"] = prod(node.outputs[0].dims[raw.get("axis", -1 if "norm" in op else 1) :])
    elif op == "cumsum":
        attrs["axis"] = (operand(1) or (-1,))[0]
    elif family == "rows":
        attrs["axis"] = raw.get("axis", -2 if op == "fft" else -1)
    elif op in ("concat", "split", "gather"):
        attrs["axis"] = raw.get("axis", 0)
    elif op == "transpose":
        attrs["perm"] = raw.get("perm") or tuple(reversed(range(rank)))
    elif op == "slice":
        attrs["steps"] = operand(4)
    elif op == "pad":
        value = raw.get("value") or (operand(2) or (0,))[0]
        attrs["amounts"] = raw.get("pads")
        constant = raw.get("mode", "constant") == "constant"
        attrs["mode"] = ("constant" if value else "zeros") if constant else "mirror"
    elif op == "resize":
        default = "half_pixel" if opset > 10 and node.source_op == "Resize" else "asymmetric"
        plain = raw.get("coordinate_transformation_mode", default) == "asymmetric"
        floor = default == "asymmetric" or raw.get("nearest_mode") == "floor"
        attrs.update(mode=raw.get("mode", "nearest"), channels_last=False, repeats=plain and floor)
    elif op == "lrn":
        attrs.update(size=raw["size"], channels_last=False)
    elif op == "batch_norm":
        attrs.update(channels_last=False, epsilon=raw.get("epsilon", 1e-5))
    elif op == "clip" and "min" in raw and "max" in raw:
        attrs["bounds"] = raw["min"], raw["max"]


def _activation(raw: dict[str, Any]) -> str | None:
    names = {"Relu": "relu", "Clip": "clip", "Tanh": "tanh", "LeakyRelu": "leaky_relu"}
    return names.get(raw["activation"], "sigmoid") if "activation" in raw else None


def _window(node: Node, raw: dict[str, Any]) -> None:
    data = node.inputs[0].dims
    kernel: Shape = raw.get("kernel_shape") or node.inputs[1].dims[2:]
    strides, dilations = (raw.get(key) or (1,) * len(kernel) for key in ("strides", "dilations"))
    pads = raw.get("pads") or (0,) * 2 * len(kernel)
    if raw.get("auto_pad", "").startswith("SAME"):
        walked = node.outputs[0].dims if node.op == "conv_transpose" else data
        pads = same_pads(walked[2:], kernel, strides, dilations)
    groups = raw.get("group", 1)
    if node.op == "conv" and groups == data[1] > 1:
        node.op = "depthwise_conv"
    node.attrs.update(channels_last=False, kernel=kernel, strides=strides, dilations=dilations, pads=pads)
    node.attrs.update(groups=groups, activation=_activation(raw))


def _attention(node: Node, slots: Slots, raw: dict[str, Any]) -> None:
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
    node.attrs.update(
        heads=heads,
        kv_heads=raw.get("kv_num_heads") or (fresh[1] if keys and len(fresh) == 4 else heads),
        queries=result.dims[-2],
        keys=present[-2] if is_cached else fresh[1 if len(fresh) == 5 else -2],
        query_size=query_size,
        projected_from=data.dims[-1] if projects else 0,
    )
