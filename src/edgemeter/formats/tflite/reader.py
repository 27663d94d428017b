"""A TFLite file to a Graph."""

import struct
from math import prod
from typing import Any

import numpy as np

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import Declared, check_batches, renamed, resolve_inputs
from edgemeter.formats.tflite.attrs import arrange_inputs, describe, shape_detections
from edgemeter.formats.tflite.flatbuffer import Bytes, Table, root, step_over
from edgemeter.formats.tflite.ops import BUILTINS, DTYPES, TO_OP
from edgemeter.graph.model import (
    MAX_NESTING,
    MAX_NODES,
    MISFITS,
    DamagedModel,
    Graph,
    Node,
    PastLimit,
    Quantization,
    Tensor,
    check_count,
    checked_shape,
    misfit,
)
from edgemeter.graph.ops import Op
from edgemeter.graph.order import check_order
from edgemeter.records.errors import EdgemeterError, UsageError, some

_SMALL_BYTES = 256
_READABLE = frozenset(("float32", "int32", "int64", "bool"))


def read_tflite(path: str, data: Bytes, options: ReadOptions) -> Graph:
    try:
        return _read(path, data, options)
    except struct.error as error:
        raise DamagedModel("data runs past the end of the file") from error
    except IndexError as error:  # the format is all indices
        raise DamagedModel("it refers to a tensor, a buffer or a subgraph that it lacks") from error


def _read(path: str, data: Bytes, options: ReadOptions) -> Graph:
    input_shapes, signature, known = options
    model = root(data)
    signatures = {table.text(2): table for table in model.tables(7)}
    if signature is not None and signature not in signatures:
        fix = f"Use one of: {some(list(signatures), 10)}" if signatures else "Leave out --signature"
        raise EdgemeterError(path, f"no signature is called {signature!r}", fix)
    notes = []
    if signature is None and signatures:
        signature = "serving_default" if "serving_default" in signatures else next(iter(signatures))
        if len(signatures) > 1:
            notes.append(f"using signature {signature}; --signature chooses among {some(list(signatures))}")
    chosen = signatures[signature] if signature is not None else None
    index = chosen.scalar(4, "I") if chosen else 0

    reader = _Reader(path, data, model)
    tables = reader.subgraphs[index].tables(0)
    tensors = reader.tensors(tables)
    inputs = reader.subgraphs[index].vector(1, "i")
    names = [tensors[i].name for i in inputs]
    for i, name in zip(inputs, names, strict=True):
        if not name or names.count(name) > 1:
            tensors[i].name = f"{name or 'input'}_{i}"
    for entry in chosen.tables(0) if chosen else ():
        given = entry.text(0)  # a signature's own name for an input serves too
        if given in input_shapes:
            name = tensors[entry.scalar(1, "I")].name
            if tuple(input_shapes.get(name, input_shapes[given])) != tuple(input_shapes[given]):
                raise UsageError("--input-shape", f"{given} and {name} are one input, with two shapes", "Give it one")
            input_shapes = renamed(input_shapes, {given: name})

    declared = {tensors[i].name: _declared(tables[i], tensors[i]) for i in inputs}
    shapes = resolve_inputs(path, declared, input_shapes, notes, resizable=True)
    resized = any(tensors[i].shape != shapes[tensors[i].name] for i in inputs)
    for i in inputs:
        tensors[i].shape = shapes[tensors[i].name]
    for key, (shape, _) in (known or {}).items():  # by the tensor's index
        tensors[int(key)].shape = shape

    graph = reader.graph(index, tensors, ())
    check_batches(graph, declared, input_shapes)
    graph.signature, graph.signatures, graph.notes = signature, tuple(signatures), notes
    if known is None:
        free_inside = any(-1 in table.vector(7, "i")[1:] for table in tables)
        graph.settled = not (resized or free_inside or any(map(_stale, graph.nodes)))
    return graph


def _declared(table: Table, tensor: Tensor) -> Declared:
    free = table.vector(7, "i")
    return ["" if dim < 0 else dim for dim in free] if free else tensor.shape


def _stale(node: Node) -> bool:
    """Converters store 1 for a free size, and nothing for what a custom op or an old model computes."""
    if node.op == Op.RESHAPE and node.source_op != "BITCAST":
        return node.inputs[0].size != node.outputs[0].size
    return node.op in (Op.CONV, Op.DEPTHWISE_CONV, Op.DENSE, Op.CONCAT, Op.PACK) and not node.outputs[0].shape


class _Reader:
    def __init__(self, path: str, data: Bytes, model: Table) -> None:
        self.path, self.data, self.nodes_left = path, data, MAX_NODES
        self.subgraphs = model.tables(2)
        check_count(sum(subgraph.span(3, 4)[1] for subgraph in self.subgraphs))
        self.codes = [self._code(table) for table in model.tables(1)]
        self.buffers = [self._buffer(table) for table in model.each_table(4)]

    @staticmethod
    def _code(table: Table) -> tuple[str, Op]:
        code = max(table.scalar(0, "b"), table.scalar(3, "i"))
        name = BUILTINS[code] if 0 <= code < len(BUILTINS) else f"BUILTIN_{code}"
        if name == "CUSTOM":
            name = table.text(1) or name
            return name, Op.CUSTOM if name in BUILTINS else TO_OP.get(name, Op.CUSTOM)
        return name, TO_OP.get(name, Op.UNKNOWN)

    def _buffer(self, table: Table) -> tuple[int, int]:
        offset, size = table.scalar(1, "Q"), table.scalar(2, "Q")
        if offset <= 1:
            offset, size = table.span(0)
        elif offset + size > len(self.data):
            raise DamagedModel("weights run past the end of the file")
        step_over(self.data, size)
        return offset, size

    def tensors(self, tables: list[Table]) -> list[Tensor]:
        return [self._tensor(slot, table) for slot, table in enumerate(tables)]

    def _tensor(self, slot: int, table: Table) -> Tensor:
        code = table.scalar(1, "B")
        dtype = DTYPES[code] if code < len(DTYPES) else "unknown"
        shape = checked_shape(table.vector(0, "i", 64))
        tensor = Tensor(table.text(3), shape, dtype, slot=slot, variable=bool(table.scalar(5, "B")))
        index = table.scalar(2, "I")
        offset, size = self.buffers[index] if index else (0, 0)
        tensor.sparse = table.table(6) is not None
        tensor.constant = bool(size or table.scalar(10, "I")) and not tensor.variable
        if size:
            tensor.offset = offset
            if size <= _SMALL_BYTES and dtype in _READABLE and size == prod(shape) * np.dtype(dtype).itemsize:
                tensor.value = np.frombuffer(self.data[offset : offset + size], dtype).reshape(shape)
            step_over(self.data, size)
        if quantization := table.table(4):
            if scale := quantization.vector(2, "f", 1):
                zero_point = (*quantization.vector(3, "q", 1), 0)[0]
                count, axis = quantization.span(2, 4)[1], quantization.scalar(6, "i")
                tensor.quantization = Quantization(scale[0], zero_point, count, axis)
            elif quantization.scalar(4, "B"):  # block-wise: the scales are in a tensor of their own
                tensor.quantization = Quantization(None)
        return tensor

    def graph(self, index: int, tensors: list[Tensor], callers: tuple[int, ...]) -> Graph:
        subgraph = self.subgraphs[index]
        operators = subgraph.tables(3)
        self.nodes_left -= len(operators) + len(tensors) // 8 + 1
        check_count(MAX_NODES - self.nodes_left)  # a subgraph counts each time that it is called
        nodes = [self._node(table, tensors, (*callers, index)) for table in operators]
        check_order(nodes)
        inputs, outputs = ([tensors[i] for i in subgraph.vector(slot, "i")] for slot in (1, 2))
        return Graph(self.path, "tflite", nodes, inputs, outputs, path=self.path)

    def _node(self, table: Table, tensors: list[Tensor], callers: tuple[int, ...]) -> Node:
        source_op, op = self.codes[table.scalar(0, "I")]
        slots = [tensors[i] if i >= 0 else None for i in table.vector(1, "i")]
        outputs = tuple(tensors[i] for i in table.vector(2, "i") if i >= 0)
        name = outputs[0].name if outputs and outputs[0].name else f"{source_op}_{MAX_NODES - self.nodes_left}"
        node = Node(name, op, source_op, arrange_inputs(source_op, slots), outputs)
        options: Any = table.table(4) or table.table(12)
        try:
            describe(node, slots, options)
            if op == Op.DETECTION_POSTPROCESS:
                shape_detections(node, table.vector(5, "B", 4096))
        except PastLimit:
            raise
        except MISFITS as error:
            raise misfit(source_op, name) from error
        if op in (Op.IF, Op.LOOP, Op.CALL) and options is None:
            raise misfit(source_op, name)
        if op == Op.IF:
            node.bodies = tuple(self._body(options, slot, callers) for slot in (0, 1))
        elif op == Op.LOOP:
            node.bodies = tuple(self._body(options, slot, callers) for slot in (1, 0))
        elif op == Op.CALL:
            node.bodies = (self._body(options, 1, callers),)
        return node

    def _body(self, options: Table, slot: int, callers: tuple[int, ...]) -> Graph:
        index = options.scalar(slot, "i")
        if index in callers or len(callers) > MAX_NESTING:
            cause = f"subgraphs call themselves or nest more than {MAX_NESTING} deep"
            raise EdgemeterError(self.path, cause, "Export the model with simpler control flow")
        return self.graph(index, self.tensors(self.subgraphs[index].tables(0)), callers)
