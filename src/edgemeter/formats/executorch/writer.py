"""A builder's Graph to a program that ExecuTorch runs, in a few milliseconds and with no PyTorch."""

import struct
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from edgemeter.formats.executorch import XNNPACK, schema
from edgemeter.formats.executorch.exporting import as_exported
from edgemeter.formats.executorch.packing import Blob, Fields, Scalar, packed, union
from edgemeter.formats.executorch.portable_calls import OptionalTensors, call_of
from edgemeter.formats.executorch.xnnpack_writer import delegate_parts
from edgemeter.formats.probe_values import values_for
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op

_TYPE_CODES = {name: code for code, name in reversed(schema.DTYPES.items())}
_HEADER = struct.Struct("<4sIQQQ")  # it follows the file's first eight bytes
_SEGMENT_ALIGNMENT, _TENSOR_ALIGNMENT = 128, 64
_ARENA = 1  # the id of the one buffer that all tensors are planned in


def write_pte(graph: Graph) -> bytes:
    exported = as_exported(graph)
    nodes = [node for node in exported.nodes if node.op != Op.IDENTITY]
    reads = Counter([*exported.outputs, *(tensor for node in nodes for tensor in node.inputs)])
    program = _Program(exported.inputs, reads)
    for backend, run in groupby(nodes, lambda node: node.backend):
        if backend:
            program.call_delegate(list(run))
        else:
            for node in run:
                program.call_kernel(node)
    return program.file(exported.inputs, exported.outputs)


def _places(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int32)


class _Arena:
    """Gives each tensor the first gap that holds it."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[Tensor, tuple[int, int]] = {}

    def take(self, tensor: Tensor) -> int:
        length = -(-int(tensor.nbytes) // _TENSOR_ALIGNMENT) * _TENSOR_ALIGNMENT
        start = 0
        for begin, end in sorted(self._taken.values()):
            if begin - start >= length:
                break
            start = end
        self._taken[tensor] = start, start + length
        self.size = max(self.size, start + length)
        return start

    def release(self, tensor: Tensor) -> None:
        self._taken.pop(tensor, None)


class _Program:
    """The inputs keep their memory, so that a probe runs again without being fed."""

    def __init__(self, inputs: list[Tensor], reads: Counter[Tensor]) -> None:
        self._reads_left = reads + Counter(inputs)
        self._values: list[Fields] = []
        self._places: dict[Tensor, int] = {}
        self._arena = _Arena()
        self._instructions: list[Fields] = []
        self._operators: dict[str, int] = {}
        self._delegates: list[list[Any]] = []
        self._constants = Blob()
        self._constant_starts = [0]  # the first stands for none
        for tensor in inputs:
            self._value(tensor)

    def call_delegate(self, nodes: list[Node]) -> None:
        reads = Counter(tensor for node in nodes for tensor in node.inputs if not tensor.constant)
        made = dict.fromkeys(node.outputs[0] for node in nodes)
        inputs = [tensor for tensor in reads if tensor not in made]
        outputs = [tensor for tensor in made if self._reads_left[tensor] > reads[tensor]]
        arguments = _places(list(map(self._value, inputs + outputs)))
        self._instructions.append(union(schema.DELEGATE_CALL, {0: len(self._delegates), 1: arguments}))
        self._delegates.append(delegate_parts(nodes, inputs, outputs))
        self._have_read(reads)

    def call_kernel(self, node: Node) -> None:
        """The arguments end with where the results go, and then with the value that is returned."""
        operator, arguments, spare = call_of(node)
        results = [*node.outputs, *spare]
        is_listed = node.op == Op.SPLIT
        arguments += [results] if is_listed else results
        arguments.append(results if is_listed or len(results) > 1 else results[0])
        number = self._operators.setdefault(operator, len(self._operators))
        places = _places(list(map(self._value, arguments)))
        self._instructions.append(union(schema.KERNEL_CALL, {0: number, 1: places}))
        self._have_read(Counter([*node.inputs, *spare]))

    def _have_read(self, reads: Counter[Tensor]) -> None:
        self._reads_left.subtract(reads)
        for tensor in reads:
            if self._reads_left[tensor] <= 0:
                self._arena.release(tensor)

    def _value(self, given: Any) -> int:
        """The place of a tensor, a list of tensors, a tuple of integers, a number, a string or None."""
        if isinstance(given, Tensor) and given in self._places:
            return self._places[given]
        self._values.append(union(*self._member(given)))
        if isinstance(given, Tensor):
            self._places[given] = len(self._values) - 1
        return len(self._values) - 1

    def _member(self, given: Any) -> tuple[int, Fields]:
        match given:
            case Tensor():
                return schema.TENSOR, self._tensor(given)
            case list():
                kind = schema.OPTIONAL_TENSORS if isinstance(given, OptionalTensors) else schema.TENSORS
                return kind, {0: _places([-1 if each is None else self._value(each) for each in given])}
            case tuple():
                return schema.INTS, {0: np.array(list(map(self._value, given)), np.int64)}
            case bool():
                return schema.BOOL, {0: Scalar("Bool", given)}
            case int():
                return schema.INT, {0: Scalar("Int64", given)}
            case float():
                return schema.DOUBLE, {0: Scalar("Float64", given)}
            case str():
                return schema.STRING, {0: given}
        return schema.NULL, {}

    def _tensor(self, tensor: Tensor) -> Fields:
        order = np.arange(len(tensor.dims), dtype=np.uint8)
        fields = {0: Scalar("Int8", _TYPE_CODES.get(tensor.dtype, 0)), 2: _places(list(tensor.dims)), 3: order}
        if not tensor.constant:
            return fields | {6: {0: _ARENA, 1: self._arena.take(tensor)}}
        self._constant_starts.append(self._constants.add(np.ascontiguousarray(values_for(tensor)).reshape(-1)))
        return fields | {5: len(self._constant_starts) - 1}

    def file(self, inputs: list[Tensor], outputs: list[Tensor]) -> bytes:
        """Its first segment holds the portable ops' constants, and each of the others a delegate."""
        ends = [_places(list(map(self._value, side))) for side in (inputs, outputs)]
        blob = Blob()
        segments = []
        for parts in (self._constants.parts, *self._delegates):
            start = blob.add(*parts)
            segments.append({0: Scalar("Uint64", start), 1: Scalar("Uint64", blob.size - start)})
        in_segment = Scalar("Int8", 1)
        plan = {
            0: "forward",
            2: self._values,
            3: ends[0],
            4: ends[1],
            5: [{0: ends[0], 1: ends[1], 2: self._instructions}],
            6: [dict(enumerate(operator.split("."))) for operator in self._operators],
            7: [{0: XNNPACK, 1: {0: in_segment, 1: index}, 2: []} for index in range(1, len(segments))],
            8: np.array([0, self._arena.size], np.int64),
        }
        table = packed({1: [plan], 4: segments, 5: {1: np.array(self._constant_starts, np.uint64)}}, b"ET12")
        length = len(table) + _HEADER.size
        padding = -length % _SEGMENT_ALIGNMENT
        root = struct.pack("<I", struct.unpack_from("<I", table)[0] + _HEADER.size)
        header = _HEADER.pack(b"eh00", _HEADER.size, length, length + padding, blob.size)
        return b"".join([root, table[4:8], header, table[8:], bytes(padding), *blob.parts])
