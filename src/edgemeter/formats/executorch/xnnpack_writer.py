"""The ops of one delegate, as the graph that ExecuTorch's XNNPACK backend loads."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemeter.formats.executorch import xnnpack
from edgemeter.formats.executorch.packing import Blob, Fields, Scalar, packed, union
from edgemeter.formats.probe_values import values_for
from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op

_FLOAT, _INT8 = 1, 3  # datatypes
_INT8_BY_CHANNEL, _INT32_BY_CHANNEL, _INT4_BY_CHANNEL, _DYNAMIC, _INT4_IN_BLOCKS = range(6, 11)
_PER_TOKEN, _PER_BLOCK = 3, 4  # kinds of quantization, after those that the reader names
_BLOCK = 32  # weights with one scale
_KEEP_DIMS, _FIRST_VALUE = 0x40, 1  # a flag, and a kind of value
_HEADER = struct.Struct("<4x4sHIIIQ")
_HEADER_ROOM = 64
_LIMITS = {Op.RELU: (0.0, math.inf), Op.RELU6: (0.0, 6.0), Op.CLIP: (-1.0, 1.0)}
_SPELLED = {
    **dict.fromkeys(_LIMITS, Op.CLIP),
    **dict.fromkeys((Op.QUANTIZE, Op.DEQUANTIZE), Op.CAST),
    Op.GLOBAL_AVERAGE_POOL: Op.MEAN,
}


def delegate_parts(nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
    """Bytes and arrays, to be stored end to end. The delegate's arguments are `inputs` and then `outputs`."""
    graph = _Graph(inputs, outputs)
    for node in nodes:
        graph.add(node)
    ids = [_numbers([graph.ids[tensor] for tensor in side]) for side in (inputs, outputs)]
    fields = {0: "0", 1: graph.nodes, 2: graph.values, 3: len(inputs) + len(outputs), 4: ids[0], 5: ids[1]}
    table = packed(fields | {8: graph.places}, b"XN01")
    padding = -len(table) % _HEADER_ROOM
    sizes = _HEADER_ROOM, len(table), _HEADER_ROOM + len(table) + padding, graph.constants.size
    header = _HEADER.pack(b"XH00", _HEADER.size, *sizes).ljust(_HEADER_ROOM, b"\0")
    return [header, table, bytes(padding), *graph.constants.parts]


def _numbers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.uint32)


class _Graph:
    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.nodes: list[Fields] = []
        self.values: list[Fields] = []
        self.ids: dict[Tensor, int] = {}
        self.constants = Blob()
        self.places: list[Fields] = [{}]  # of the constants. The first stands for none
        flags = [xnnpack.IS_INPUT] * len(inputs) + [xnnpack.IS_OUTPUT] * len(outputs)
        for place, (tensor, flag) in enumerate(zip((*inputs, *outputs), flags, strict=True)):
            self._id(tensor, {4: place, 5: flag})

    def add(self, node: Node) -> None:
        is_weighted = node.op.family in WEIGHTED_FAMILIES and node.op != Op.MATMUL
        ids = self._weighted_operands(node) if is_weighted else list(map(self._id, node.inputs))
        self._emit(node.op, ids, self._id(node.outputs[0]), _fields(node), node.activation or node.op)

    def _emit(self, op: Op, ids: list[int], result: int, fields: Fields, clamp: Op) -> None:
        op = _SPELLED.get(op, op)
        kinds = ((number, kind) for number, kind in enumerate(xnnpack.KINDS, 1) if kind.op == op)
        number, kind = next(each for each in kinds if op != Op.CONCAT or len(each[1].inputs) == len(ids))
        operands = dict(zip(kind.inputs, [*ids, xnnpack.NO_VALUE], strict=False))
        entry = union(number, {**fields, **operands, kind.output: result})
        if clamp in _LIMITS:
            entry[3] = {slot: Scalar("Float32", limit) for slot, limit in enumerate(_LIMITS[clamp])}
        self.nodes.append(entry)

    def _weighted_operands(self, node: Node) -> list[int]:
        data, weights, *biases = node.inputs
        if "float" in weights.dtype:
            return list(map(self._id, node.inputs))
        scale = (weights.quantization and weights.quantization.scale) or 1.0
        axis = 3 if node.op == Op.DEPTHWISE_CONV else 0
        ids = [
            self._id(data),
            self._in_blocks(weights, scale) if weights.dtype == "int4" else self._by_channel(weights, scale, axis),
        ]
        if data.quantization:
            return ids + [self._by_channel(bias, scale * (data.quantization.scale or 1), 0) for bias in biases]
        # The input is rounded as it runs, with a scale for each row or image.
        rounded = self._value(data, _DYNAMIC, {}, (_PER_TOKEN, {0: 1 if node.op == Op.DENSE else 3}))
        self._emit(Op.CAST, ids[:1], rounded, {}, Op.CAST)
        return [rounded, ids[1], *map(self._id, biases)]

    def _by_channel(self, tensor: Tensor, scale: float, axis: int) -> int:
        scales = {0: np.full(tensor.dims[axis], scale, np.float32), 1: axis}
        datatype = _INT32_BY_CHANNEL if tensor.dtype == "int32" else _INT8_BY_CHANNEL
        return self._value(tensor, datatype, {3: self._constant(values_for(tensor))}, (xnnpack.PER_CHANNEL, scales))

    def _in_blocks(self, tensor: Tensor, scale: float) -> int:
        pairs = values_for(Tensor(tensor.name, (tensor.dims[0], -(-tensor.dims[1] // 2)), "int8"))
        if tensor.dims[-1] % _BLOCK:
            scales = xnnpack.PER_CHANNEL, {0: np.full(tensor.dims[0], scale, np.float32)}
            return self._value(tensor, _INT4_BY_CHANNEL, {3: self._constant(pairs)}, scales)
        count = tensor.size // _BLOCK
        in_bfloat16 = (np.full(count, scale, np.float32).view(np.uint32) >> 16).astype(np.uint16)
        blocks = {0: np.zeros(0, np.float32), 2: _BLOCK, 4: self._constant(in_bfloat16), 5: count}
        return self._value(tensor, _INT4_IN_BLOCKS, {3: self._constant(pairs)}, (_PER_BLOCK, blocks))

    def _constant(self, values: np.ndarray) -> int:
        start = self.constants.add(np.ascontiguousarray(values).reshape(-1))
        self.places.append({0: Scalar("Uint64", start), 1: Scalar("Uint64", values.nbytes)})
        return len(self.places) - 1

    def _id(self, tensor: Tensor, fields: Fields | None = None) -> int:
        if tensor not in self.ids:
            fields = {3: self._constant(values_for(tensor))} if tensor.constant else fields or {}
            if (given := tensor.quantization) and "int" in tensor.dtype:
                scales = xnnpack.PER_TENSOR, {0: Scalar("Float32", given.scale or 1.0)}
                self.ids[tensor] = self._value(tensor, _INT8, fields, scales)
            else:
                self.ids[tensor] = self._value(tensor, _FLOAT, fields, None)
        return self.ids[tensor]

    def _value(self, tensor: Tensor, datatype: int, fields: Fields, scales: tuple[int, Fields] | None) -> int:
        dims = tensor.dims or (1,)
        plain = {
            0: Scalar("Int16", datatype),
            1: len(dims),
            2: _numbers(dims),
            4: xnnpack.NO_VALUE,
            6: len(self.values),
        }
        plain |= fields
        if scales:
            quantized = {0: plain, 1: Scalar("Uint8", scales[0]), 2: scales[1]}
            self.values.append(union(xnnpack.QUANTIZED_VALUE, quantized))
        else:
            self.values.append(union(_FIRST_VALUE, plain))
        return len(self.values) - 1


def _fields(node: Node) -> Fields:
    """All but its operands."""
    attrs, source, result = node.attrs, node.inputs[0].dims, node.outputs[0].dims or (1,)
    if node.op.family in ("conv", "pool"):
        top, left, bottom, right = attrs.pads
        sizes = [top, right, bottom, left, *attrs.kernel, *attrs.strides, *attrs.dilations]
        if node.op.family == "conv":
            sizes += source[-1] // attrs.groups, result[-1] // attrs.groups, attrs.groups
        return dict(enumerate(sizes))
    match node.op:
        case Op.TRANSPOSE:
            return {0: len(source), 1: _numbers(attrs.perm)}
        case Op.RESHAPE:
            return {0: len(result), 1: _numbers(result)}
        case Op.SLICE:
            return {0: len(source), 1: _numbers(attrs.starts), 2: _numbers(result)}
        case Op.PAD:
            return {0: _numbers(attrs.amounts[: len(source)]), 1: _numbers(attrs.amounts[len(source) :])}
        case Op.RESIZE:
            return {0: result[1], 1: result[2]}
        case Op.CONCAT:
            return {0: attrs.axis % len(result)}
        case Op.GLOBAL_AVERAGE_POOL:
            return {2: _KEEP_DIMS}
        case Op.LEAKY_RELU:
            return {0: Scalar("Float32", 0.1)}
    return {}
