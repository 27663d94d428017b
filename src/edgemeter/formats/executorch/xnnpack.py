"""The graph inside an XNNPACK delegate. Its images and weights are laid out as TFLite's."""

import math
from collections.abc import Callable
from struct import unpack_from
from typing import NamedTuple

from edgemeter.formats.executorch import VIEW, XNNPACK
from edgemeter.formats.tflite.flatbuffer import Bytes, Table
from edgemeter.graph.attrs import Attrs, Axis, MatMul, Pad, Reduce, Resize, Slice, Transpose, Window
from edgemeter.graph.model import DamagedModel, Node, Quantization, Tensor, checked_shape, reading_op
from edgemeter.graph.ops import Op

NO_VALUE = 0xFFFFFFFF
IS_INPUT, IS_OUTPUT = 1, 2  # a value's flags
QUANTIZED_VALUE = 2
PER_CHANNEL, PER_TENSOR = 1, 2
_DTYPES = "unknown float32 float16 int8 uint8 int32 int8 int32 int4 dynamic int4 dynamic int32 float32 bfloat16"
_CLAMPS = {(0.0, math.inf): Op.RELU, (0.0, 6.0): Op.RELU6}


class _Kind(NamedTuple):
    name: str
    op: Op
    inputs: tuple[int, ...] = (0,)  # the places of its operands' ids among its fields
    output: int = 1


def _binary(name: str, op: Op) -> _Kind:
    return _Kind(name, op, (0, 1), 2)


def _conv(name: str, op: Op) -> _Kind:
    return _Kind(name, op, (15, 16, 17), 18)


def _concat(count: int) -> _Kind:
    return _Kind(f"Concatenate{count}", Op.CONCAT, (1, 2, 3, 4, 7)[:count], 5)


# In the order of the schema's union.
KINDS = (
    _binary("Add", Op.ADD),
    _Kind("FullyConnected", Op.DENSE, (0, 1, 2), 3),
    _Kind("Softmax", Op.SOFTMAX),
    _Kind("Sigmoid", Op.SIGMOID),
    _Kind("StaticTranspose", Op.TRANSPOSE, (2,), 3),
    _Kind("Clamp", Op.CLIP),
    _conv("Conv2d", Op.CONV),
    _binary("Div", Op.DIV),
    _Kind("StaticResizeBilinear2D", Op.RESIZE, (2,), 3),
    _Kind("StaticConstantPad", Op.PAD, (3,), 4),
    _Kind("AvgPooling2d", Op.AVERAGE_POOL, (10,), 11),
    _binary("Minimum", Op.MINIMUM),
    _conv("DepthwiseConv2d", Op.DEPTHWISE_CONV),
    _Kind("MaxPooling2d", Op.MAX_POOL, (10,), 11),
    _binary("Multiply", Op.MUL),
    _binary("Subtract", Op.SUB),
    _Kind("Floor", Op.FLOOR),
    _Kind("Convert", Op.CAST),
    _Kind("GlobalAvgPooling2d", Op.MEAN),
    _Kind("StaticReshape", Op.RESHAPE, (2,), 3),
    _Kind("ArgMaxPooling2d", Op.UNKNOWN, (6,), 7),
    _Kind("SquareRoot", Op.SQRT),
    _Kind("Ceiling", Op.CEIL),
    _Kind("Hardswish", Op.HARD_SWISH),
    _Kind("LeakyReLU", Op.LEAKY_RELU, (1,), 2),
    _binary("Maximum", Op.MAXIMUM),
    _Kind("Negate", Op.NEG),
    _Kind("Square", Op.SQUARE),
    _Kind("ELU", Op.ELU, (1,), 2),
    _Kind("Abs", Op.ABS),
    _binary("PReLU", Op.PRELU),
    *map(_concat, (2, 3, 4)),
    _Kind("StaticSlice", Op.SLICE, (3,), 4),
    _Kind("ScaledDotProductAttention", Op.UNKNOWN, (0, 1, 2), 5),
    _binary("BatchMatrixMultiply", Op.MATMUL),
    _concat(5),
    _conv("ConvTranspose2d", Op.CONV_TRANSPOSE),
    _Kind("ReciprocalSquareRoot", Op.RSQRT),
    _Kind("Log", Op.LOG),
    _Kind("Gelu", Op.GELU),
    _Kind("Tanh", Op.TANH),
    _Kind("Exp", Op.EXP),
    _Kind("Sin", Op.SIN),
    _Kind("Copy", Op.RESHAPE),
    _Kind("Cos", Op.COS),
)

Argument = Callable[[int], Tensor]  # the program's tensor, by its place among the delegate's arguments


def read_delegate(data: Bytes, start: int, prefix: str, read: Argument, write: Argument) -> list[Node]:
    if data[start + 4 : start + 8] == b"XH00":
        start += unpack_from("<I", data, start + 10)[0]
    if data[start + 4 : start + 7] != b"XN0":
        raise DamagedModel("an XNNPACK delegate holds no graph")
    graph = Table(data, start + unpack_from("<I", data, start)[0])
    tensors: dict[int, Tensor] = {}
    entering: list[Node] = []
    leaving: list[Node] = []
    for value in graph.each_table(2):
        table, tensor = _tensor(value, prefix)
        flags, place = table.scalar(5, "I"), table.scalar(4, "I")
        if flags & (IS_INPUT | IS_OUTPUT):
            outer = read(place) if flags & IS_INPUT else write(place)
            outer.quantization = tensor.quantization or outer.quantization
            if outer.shape == tensor.shape:
                tensor = outer
            elif flags & IS_INPUT:  # the program's has its channels last in memory
                entering.append(Node(tensor.name, Op.RESHAPE, VIEW, (outer,), (tensor,)))
            else:
                leaving.append(Node(outer.name, Op.RESHAPE, VIEW, (tensor,), (outer,)))
        tensors[table.scalar(6, "I")] = tensor
    return [*entering, *filter(None, (_node(each, tensors) for each in graph.each_table(1))), *leaving]


def _tensor(value: Table, prefix: str) -> tuple[Table, Tensor]:
    member = value.table(1)
    is_quantized = value.scalar(0, "B") == QUANTIZED_VALUE
    if not member or not (table := member.table(0) if is_quantized else member):
        raise DamagedModel("a value of an XNNPACK delegate is empty")
    dtype = dict(enumerate(_DTYPES.split())).get(table.scalar(0, "h"), "unknown")
    shape, name = checked_shape(table.vector(2, "I", 64)), f"{prefix}/{table.scalar(6, 'I')}"
    tensor = Tensor(name, shape, dtype, constant=bool(table.scalar(3, "I")))
    if is_quantized and (scales := member.table(2)):
        tensor.quantization = _quantization(member.scalar(1, "B"), scales)
    return table, tensor


def _quantization(kind: int, table: Table) -> Quantization:
    if kind == PER_TENSOR:
        return Quantization(table.scalar(0, "f"), table.scalar(1, "i"))
    if kind == PER_CHANNEL:
        return Quantization(None, 0, table.span(0, 4)[1] or table.scalar(3, "I"), table.scalar(1, "i"))
    return Quantization(None)


def _node(entry: Table, tensors: dict[int, Tensor]) -> Node | None:
    """None for rounding a product's input as it runs, which elsewhere is part of that product."""
    number, table = entry.scalar(0, "B"), entry.table(1)
    if not table or not 0 < number <= len(KINDS):
        raise DamagedModel(f"an XNNPACK delegate has an op of kind {number}, which may be from a later ExecuTorch")
    kind = KINDS[number - 1]
    ids = (table.scalar(slot, "I") for slot in kind.inputs)
    inputs, output = tuple(tensors[each] for each in ids if each != NO_VALUE), table.scalar(kind.output, "I")
    if tensors[output].dtype == "dynamic":
        tensors[output] = inputs[0]
        return None
    node = Node(tensors[output].name, kind.op, f"XNN{kind.name}", inputs, (tensors[output],), backend=XNNPACK)
    limits = entry.table(3)
    clamp = _CLAMPS.get((limits.scalar(0, "f"), limits.scalar(1, "f")), Op.CLIP) if limits else None
    with reading_op(node.source_op, node.name):
        node.attrs = _attrs(node, table)
        if node.op == Op.CLIP:
            node.op = clamp or Op.CLIP
        elif node.op == Op.CAST and (node.outputs[0].quantization or inputs[0].quantization):
            node.op = Op.QUANTIZE if node.outputs[0].quantization else Op.DEQUANTIZE
        else:
            node.activation = clamp
    return node


def _attrs(node: Node, table: Table) -> Attrs | None:
    source = node.inputs[0].dims
    if node.op.family in ("conv", "pool"):
        return _window(node, table)
    match node.op:
        case Op.DENSE | Op.MATMUL:
            return MatMul(source[-1])
        case Op.TRANSPOSE:
            return Transpose(table.vector(1, "I", 64))
        case Op.MEAN:
            return Reduce((1, 2))
        case Op.RESIZE:
            return Resize(True, "linear")
        case Op.PAD:
            return Pad(
                "constant" if table.scalar(2, "f") else "zeros", table.vector(0, "I", 64) + table.vector(1, "I", 64)
            )
        case Op.SLICE:
            return Slice((1,))
        case Op.CONCAT:
            return Axis(table.scalar(0, "I"))
        case Op.SOFTMAX:
            return Axis(-1)
    return None


def _window(node: Node, table: Table) -> Window:
    top, right, bottom, left, *sizes = (table.scalar(slot, "I") for slot in range(10))
    kernel, strides, dilations = (tuple(max(size, 1) for size in sizes[at : at + 2]) for at in (0, 2, 4))
    groups = table.scalar(12, "I") if node.op.family == "conv" else 1
    return Window(True, kernel, strides, dilations, (top, left, bottom, right), groups)
