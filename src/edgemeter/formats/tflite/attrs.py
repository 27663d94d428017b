"""A TFLite operator's options and constant operands, as the Graph's attributes."""

from collections.abc import Sequence

from edgemeter.formats.tflite.flatbuffer import Table, root
from edgemeter.formats.tflite.ops import ACTIVATIONS
from edgemeter.graph.attrs import (
    Attrs,
    Axis,
    Loop,
    Lrn,
    MatMul,
    Pad,
    Recurrent,
    Reduce,
    Resize,
    Slice,
    Transpose,
    Window,
)
from edgemeter.graph.model import Node, Shape, Tensor, checked_shape
from edgemeter.graph.ops import Op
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


def describe(node: Node, slots: Slots, options: Table | None) -> None:
    options, name = options or _DEFAULTS, node.source_op
    node.attrs = _attrs(node, slots, options)
    if isinstance(node.attrs, Window):
        node.activation = ACTIVATIONS[options.scalar(_WINDOWS.get(name, _POOL)[2], "B")]
    elif name in _ACTIVATION_SLOT:
        node.activation = ACTIVATIONS[options.scalar(_ACTIVATION_SLOT[name], "B")]
    elif name == "SVDF":
        node.macs = node.inputs[0].dims[0] * (node.inputs[1].size + node.inputs[2].size)


def _attrs(node: Node, slots: Slots, options: Table) -> Attrs | None:
    name, op = node.source_op, node.op
    if op.family in ("conv", "pool"):
        return _window(node, options)
    if op.family == "recurrent":
        return _recurrent(node, slots, options)
    if op.family == "reduce":
        return Reduce(_integers(node.inputs[1]))
    if name in _AXIS_SLOT:
        return Axis(options.scalar(_AXIS_SLOT[name], "i"))
    if name == "STRIDED_SLICE":
        return Slice(_integers(node.inputs[3]))
    if op == Op.DENSE:
        return MatMul(node.inputs[1].dims[-1])
    if op == Op.MATMUL:
        return MatMul(node.inputs[0].dims[-2 if options.scalar(0, "B") else -1], bool(options.scalar(1, "B")))
    if op == Op.RESIZE:
        return Resize(True, "linear" if name == "RESIZE_BILINEAR" else "nearest")
    if op == Op.LRN:
        return Lrn(True, 2 * options.scalar(0, "i") + 1)
    if op == Op.PAD:
        return Pad("zeros" if name == "PAD" else "constant" if name == "PADV2" else "mirror")
    if op == Op.TRANSPOSE:
        return Transpose(_integers(node.inputs[1]))
    if op in (Op.SPLIT, Op.CUMSUM):
        return Axis((_integers(node.inputs[-1]) or (-1,))[0])
    return Loop(None) if op == Op.LOOP else None


def shape_detections(node: Node, options: Sequence[int]) -> None:
    """Converters store no shapes for this op's results. Its options give them."""
    from flatbuffers import flexbuffers

    given = flexbuffers.GetRoot(bytes(options)).AsMap
    count = given["max_detections"].AsInt * given["max_classes_per_detection"].AsInt
    for tensor, shape in zip(node.outputs, ((1, count, 4), (1, count), (1, count), (1,)), strict=True):
        tensor.shape = checked_shape(shape)


def _integers(tensor: Tensor) -> Shape | None:
    return None if tensor.value is None else tuple(int(value) for value in tensor.value.flat)


def _window(node: Node, options: Table) -> Window:
    stride_slots, dilation_slots, _ = _WINDOWS.get(node.source_op, _POOL)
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
            groups = max(data[-1] if node.op == Op.DEPTHWISE_CONV else data[-1] // weights[-1], 1)
    pads: Shape = (0,) * 2 * len(strides)
    walked = node.outputs[0].dims if node.op == Op.CONV_TRANSPOSE else data
    if options.scalar(0, "B") == 0 and walked:
        pads = same_pads(walked[1:-1], kernel, strides, dilations)
    return Window(True, kernel, strides, dilations, pads, groups)


def _recurrent(node: Node, slots: Slots, options: Table) -> Recurrent:
    both = node.source_op.startswith("BIDIRECTIONAL")
    data = node.inputs[0].dims
    gates, projection = None, 0
    if node.op == Op.RNN:
        hidden, time_major = node.inputs[1].dims[0], options.scalar(0, "B")
    else:
        forget = slots[2] if len(slots) > 5 else None  # the basic cell has one matrix for all four gates
        hidden = forget.dims[0] if forget else node.outputs[0].dims[-1]
        time_major = options.scalar(4, "B", 1) if both else options.scalar(3, "B")
        if forget:  # without input weights, the input gate is coupled to the forget gate
            gates, projection = 4 if slots[1] else 3, slots[16].dims[0] if slots[16] else 0
    steps, batch = (1, data[0]) if len(data) < 3 else data[:2] if time_major else data[1::-1]
    return Recurrent(hidden, steps, batch, 2 if both else 1, bool(time_major) and len(data) > 2, gates, projection)
