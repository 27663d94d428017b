"""A TFLite operator's options and constant operands, as the Graph's attributes."""

from collections.abc import Sequence
from typing import Any

from edgemeter.formats.tflite.flatbuffer import Table, root
from edgemeter.formats.tflite.ops import ACTIVATIONS
from edgemeter.graph.model import Node, Shape, Tensor, checked_shape
from edgemeter.graph.ops import OPS
from edgemeter.graph.windows import same_pads

Slots = Sequence[Tensor | None]

_DEFAULTS = root(b"\x08\0\0\0\x04\0\x04\0\x04\0\0\0")  # a table with no fields

# Operators whose data is not their first input.
_ORDER = {
    "TRANSPOSE_CONV": (2, 1, 3),
    "CONV_3D_TRANSPOSE": (2, 1, 3),
    "SPLIT": (1, 0),
    "EMBEDDING_LOOKUP": (1, 0),
}
# Slots of (strides, dilations, activation), outermost axis first.
_WINDOWS: dict[str, tuple[Shape, Shape, int]] = {
    "CONV_2D": ((2, 1), (5, 4), 3),
    "DEPTHWISE_CONV_2D": ((2, 1), (6, 5), 4),
    "TRANSPOSE_CONV": ((2, 1), (), 3),
    "CONV_3D": ((1, 3, 2), (5, 7, 6), 4),
    "CONV_3D_TRANSPOSE": ((1, 3, 2), (5, 7, 6), 4),
}
_POOL: tuple[Shape, Shape, int] = ((2, 1), (), 5)
_ACTIVATION_SLOT = {"ADD": 0, "SUB": 0, "MUL": 0, "DIV": 0, "FULLY_CONNECTED": 0, "CONCATENATION": 1}
_AXIS_SLOT = {"CONCATENATION": 0, "GATHER": 0, "PACK": 1, "UNPACK": 1}


def arrange_inputs(source_op: str, slots: Slots) -> tuple[Tensor, ...]:
    if source_op in _ORDER:
        slots = [slots[i] for i in _ORDER[source_op] if i < len(slots)]
    return tuple(tensor for tensor in slots if tensor is not None)


def read_attrs(node: Node, slots: Slots, options: Table | None) -> dict[str, Any]:
    options = options or _DEFAULTS
    name, family = node.source_op, OPS[node.op].family
    attrs: dict[str, Any] = {}
    if family in ("conv", "pool"):
        return _window(node, options)
    if family == "recurrent":
        return _recurrent(node, slots, options)
    if name in _ACTIVATION_SLOT:
        attrs["activation"] = ACTIVATIONS[options.scalar(_ACTIVATION_SLOT[name], "B")]
    if name in _AXIS_SLOT:
        attrs["axis"] = options.scalar(_AXIS_SLOT[name], "i")
    elif node.op == "dense":
        attrs["depth"] = node.inputs[1].dims[-1]
    elif node.op == "matmul":
        attrs["transposed"] = bool(options.scalar(1, "B"))
        attrs["depth"] = node.inputs[0].dims[-2 if options.scalar(0, "B") else -1]
    elif node.op == "resize":
        attrs.update(mode="linear" if name == "RESIZE_BILINEAR" else "nearest", channels_last=True)
    elif node.op == "lrn":
        attrs.update(size=2 * options.scalar(0, "i") + 1, channels_last=True)
    elif node.op == "pad":
        attrs["mode"] = {"PAD": "zeros", "PADV2": "constant"}.get(name, "mirror")
    elif name == "STRIDED_SLICE":
        attrs["steps"] = _integers(node.inputs[3])
    elif node.op == "transpose":
        attrs["perm"] = _integers(node.inputs[1])
    elif family == "reduce":
        attrs["axes"] = _integers(node.inputs[1])
    elif node.op in ("split", "cumsum"):
        attrs["axis"] = (_integers(node.inputs[-1]) or (-1,))[0]
    elif name == "SVDF":
        attrs["macs"] = node.inputs[0].dims[0] * (node.inputs[1].size + node.inputs[2].size)
    elif node.op == "loop":
        attrs["trips"] = None
    return attrs


def shape_detections(node: Node, options: Sequence[int]) -> None:
    """Converters store no shapes for this op's results. Its options give them."""
    from flatbuffers import flexbuffers

    given = flexbuffers.GetRoot(bytes(options)).AsMap
    count = given["max_detections"].AsInt * given["max_classes_per_detection"].AsInt
    for tensor, shape in zip(node.outputs, ((1, count, 4), (1, count), (1, count), (1,)), strict=True):
        tensor.shape = checked_shape(shape)


def _integers(tensor: Tensor) -> Shape | None:
    return None if tensor.value is None else tuple(int(value) for value in tensor.value.flat)


def _window(node: Node, options: Table) -> dict[str, Any]:
    stride_slots, dilation_slots, activation_slot = _WINDOWS.get(node.source_op, _POOL)
    data = node.inputs[0].dims
    strides = tuple(max(options.scalar(slot, "i"), 1) for slot in stride_slots)
    dilations = tuple(max(options.scalar(slot, "i"), 1) for slot in dilation_slots) or (1, 1)
    groups = 1
    if node.source_op not in _WINDOWS:
        kernel: Shape = (options.scalar(4, "i"), options.scalar(3, "i"))
    elif len(strides) == 3:
        kernel = node.inputs[1].dims[:3]
    else:
        weights = node.inputs[1].dims
        kernel = weights[1:3]
        if data:
            groups = max(data[-1] if node.op == "depthwise_conv" else data[-1] // weights[-1], 1)
    pads: Shape = (0,) * 2 * len(strides)
    walked = node.outputs[0].dims if node.op == "conv_transpose" else data
    if options.scalar(0, "B") == 0 and walked:
        pads = same_pads(walked[1:-1], kernel, strides, dilations)
    return {
        "channels_last": True,
        "kernel": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "groups": groups,
        "activation": ACTIVATIONS[options.scalar(activation_slot, "B")],
    }


def _recurrent(node: Node, slots: Slots, options: Table) -> dict[str, Any]:
    both = node.source_op.startswith("BIDIRECTIONAL")
    data = node.inputs[0].dims
    attrs = {}
    if node.op == "rnn":
        hidden, time_major = node.inputs[1].dims[0], options.scalar(0, "B")
    else:
        forget = slots[2] if len(slots) > 5 else None  # the basic cell has one matrix for all four gates
        hidden = forget.dims[0] if forget else node.outputs[0].dims[-1]
        time_major = options.scalar(4, "B", 1) if both else options.scalar(3, "B")
        if forget:  # without input weights, the input gate is coupled to the forget gate
            attrs = {"gates": 4 if slots[1] else 3, "projection": slots[16].dims[0] if slots[16] else 0}
    steps, batch = (1, data[0]) if len(data) < 3 else data[:2] if time_major else data[1::-1]
    attrs.update(steps=steps, batch=batch, hidden=hidden, directions=2 if both else 1)
    return attrs | {"time_major": bool(time_major) and len(data) > 2}
