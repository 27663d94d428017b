"""An edited Graph as a TFLite file, made from the file of the Graph that it came from."""

from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.editing.resizing import cut, slice_start
from edgemeter.formats.tflite.ops import BUILTINS, DTYPES
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.prepare.tflite.files import load_tflite, packed, with_appended_files

_SHAPE_SLOTS = {"RESHAPE": 1, "BROADCAST_TO": 1, "FILL": 0, "TRANSPOSE_CONV": 0}


def edited_tflite(original: Graph, edited: Graph) -> bytes:
    writer = _Writer(load_tflite(Path(original.files()[0]).read_bytes()))
    main = writer.model.subgraphs[0]
    was = {node.outputs[0].slot: (node, op) for node, op in zip(original.nodes, main.operators, strict=True)}
    ends = {tensor.slot: writer.index(tensor) for tensor in (*edited.inputs, *edited.outputs)}
    main.operators = [writer.operator(*was[node.outputs[0].slot], node) for node in edited.nodes]
    main.inputs, main.outputs = ([ends[slot] for slot in side] for side in (main.inputs, main.outputs))
    main.tensors = writer.tensors
    for signature in writer.model.signatureDefs or ():
        for entry in (*signature.inputs, *signature.outputs):
            entry.tensorIndex = ends[entry.tensorIndex]
    return with_appended_files(packed(writer.model), original.files()[0])


class _Writer:
    def __init__(self, model: Any) -> None:
        from ai_edge_litert import schema_py_generated

        self.schema = schema_py_generated
        self.model = model
        self.old = model.subgraphs[0].tensors
        self.tensors: list[Any] = []
        self._indices: dict[Any, int] = {}

    def _stored(self, array: Any) -> int:
        self.model.buffers.append(self.schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return len(self.model.buffers) - 1

    def _array(self, table: Any) -> Any:
        return np.frombuffer(bytes(self.model.buffers[table.buffer].data), DTYPES[table.type]).reshape(table.shape)

    def index(self, tensor: Tensor) -> int:
        if (key := (tensor.slot, tensor.dims)) not in self._indices:
            old = self.old[tensor.slot]
            self._indices[key] = len(self.tensors)
            table = copy(old)
            self.tensors.append(table)
            table.shape = list(tensor.dims)
            table.shapeSignature = None
            if tensor.constant and tuple(() if old.shape is None else old.shape) != tensor.dims:
                table.buffer = self._stored(cut(self._array(old), tensor.dims))
                table.name += str(list(tensor.dims)).encode()
                if tensor.quantization and tensor.quantization.scales > 1:
                    table.quantization = scales = copy(old.quantization)
                    count = (tensor.dims[min(scales.quantizedDimension, len(tensor.dims) - 1)],)
                    scales.scale, scales.zeroPoint = (cut(np.array(x), count) for x in (scales.scale, scales.zeroPoint))
                    scales.min = scales.max = None
        return self._indices[key]

    def _literal(self, values: Any, dtype: str = "int32") -> int:
        array = np.array(values, dtype)
        name = f"edgemeter_constant_{len(self.tensors)}".encode()
        self.tensors.append(self.schema.TensorT(list(array.shape), DTYPES.index(dtype), self._stored(array), name))
        return len(self.tensors) - 1

    def operator(self, old: Node, operator: Any, new: Node) -> Any:
        outputs = list(map(self.index, new.outputs))
        if new.source_op != old.source_op:
            code = BUILTINS.index(new.op.upper())
            self.model.operatorCodes.append(self.schema.OperatorCodeT(code, None, 1, code))
            return self.schema.OperatorT(len(self.model.operatorCodes) - 1, [self.index(new.inputs[0])], outputs)
        now = {before.slot: after for before, after in zip(old.inputs, new.inputs, strict=True)}
        operator.inputs = [self.index(now[slot]) if slot >= 0 else -1 for slot in operator.inputs]
        operator.outputs = outputs
        intermediates = [] if operator.intermediates is None else list(operator.intermediates)
        operator.intermediates = list(range(len(self.tensors), len(self.tensors) + len(intermediates)))
        self.tensors += [self.old[slot] for slot in intermediates]
        if [each.shape for each in old.inputs + old.outputs] != [each.shape for each in new.inputs + new.outputs]:
            self._follow_sizes(operator, old, new)
        return operator

    def _follow_sizes(self, operator: Any, old: Node, new: Node) -> None:
        kind = new.source_op
        shape = new.outputs[0].dims
        inputs = operator.inputs
        options = operator.builtinOptions
        if kind in _SHAPE_SLOTS:
            inputs[_SHAPE_SLOTS[kind] : _SHAPE_SLOTS[kind] + 1] = [self._literal(shape)]
            if kind == "RESHAPE" and options:
                options.newShape = list(shape)
        elif new.op.family == "pool":
            options.filterHeight, options.filterWidth = new.attrs.kernel
        elif new.op == Op.RESIZE:
            inputs[1] = self._literal(shape[1:3])
        elif kind == "SPLIT_V":
            inputs[1] = self._literal([tensor.dims[new.attrs.axis] for tensor in new.outputs])
        elif new.op == Op.SLICE:
            inputs[1:3] = map(self._literal, self._bounds(old, new, options if kind == "STRIDED_SLICE" else None))
        elif kind in ("GATHER", "GATHER_ND") and new.inputs[1].constant:
            indices = self._array(self.tensors[inputs[1]])
            table = new.inputs[0].dims
            limits = np.array(table[new.attrs.axis] if kind == "GATHER" else table[: indices.shape[-1]])
            inputs[1] = self._literal(np.minimum(indices, limits - 1), indices.dtype.name)

    def _bounds(self, old: Node, new: Node, strided: Any) -> tuple[list[int], list[int]]:
        """The starts, and the sizes. A strided slice has ends in place of those."""
        starts = old.inputs[1].value.tolist()
        counts = list(new.outputs[0].dims)
        steps = list(new.attrs.steps) if strided else [1] * len(starts)
        for axis in (axis for axis in range(len(starts)) if strided and strided.shrinkAxisMask >> axis & 1):
            counts.insert(axis, 1)
        spans = [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=False)]
        starts = list(map(slice_start, starts, old.inputs[0].dims, new.inputs[0].dims, spans))
        return starts, [start + span for start, span in zip(starts, spans, strict=True)] if strided else counts
