"""An ONNX file to a Graph."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import Declared, arrays_of, check_batches, resolve_inputs
from edgemeter.formats.onnx.attrs import describe
from edgemeter.formats.onnx.messages import READABLE, array_of, attributes_of, dtype_of, fixed_shape, pb
from edgemeter.formats.onnx.ops import is_channels_last, operand_slots, to_op
from edgemeter.formats.onnx.shape_rules import ShapeConflict
from edgemeter.formats.onnx.shapes import infer
from edgemeter.formats.onnx.skim import STRIPPED, skim
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.attrs import Loop
from edgemeter.graph.model import (
    MAX_NODES,
    MISFITS,
    DamagedModel,
    Graph,
    Node,
    Quantization,
    Shape,
    Slots,
    Tensor,
    check_count,
    checked_shape,
    reading_op,
)
from edgemeter.graph.ops import Op
from edgemeter.records.errors import EdgemeterError, brief

Scope = MutableMapping[str, Tensor]

_FEW_OPS_BYTES = 2 * MAX_NODES  # a smaller structure has no room for too many ops


def read_onnx(path: str, data: Bytes, options: ReadOptions) -> Graph:
    return bind(path, _parse(data), "onnx", options)


def _parse(data: Bytes) -> pb.ModelProto:
    """The model without its weights, and with its functions expanded."""
    try:
        model: pb.ModelProto = pb.ModelProto.FromString(structure := skim(data))
    except DecodeError as error:
        raise DamagedModel("not a protobuf message") from error
    if not model.HasField("graph") or (not model.opset_import and model.ir_version >= 3):
        raise DamagedModel("it has no graph or no operator set")
    if model.functions or len(structure) > _FEW_OPS_BYTES:
        check_count(_count_ops(model))
    if model.functions:
        from onnx import checker, inliner

        try:
            model = inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, checker.ValidationError) as error:
            raise DamagedModel(f"its functions cannot be expanded: {brief(error, 80)}") from error
    return model


def bind(path: str, model: pb.ModelProto, model_format: str, options: ReadOptions) -> Graph:
    """The Graph at one size of the inputs."""
    input_shapes, _, known = options
    stored = {tensor.name for tensor in model.graph.initializer}
    stored.update(tensor.values.name for tensor in model.graph.sparse_initializer)
    free = [info for info in model.graph.input if info.name not in stored]
    if not all(isinstance(info.name, str) for info in free):  # protobuf gives such a string as bytes
        raise DamagedModel("an input's name is not UTF-8")
    notes: list[str] = []
    declared = {info.name: _declared(info.type) for info in free}
    shapes = resolve_inputs(path, declared, input_shapes, notes, resizable=False)
    inputs = [Tensor(i.name, shapes[i.name], dtype_of(i.type.tensor_type.elem_type)) for i in free]
    for switch in (tensor for tensor in inputs if tensor.dtype == "bool" and tensor.size == 1):
        switch.value = arrays_of(input_shapes).get(switch.name)  # which may pick a branch
    reader = _Reader(path, model, known or {})
    graph = reader.graph(model.graph, inputs, ChainMap())
    can_ask = known is None and model_format == "onnx"  # the runtime shows no shapes inside an .ort file
    if reader.conflict:
        fix = "Check --input-shape" if input_shapes else "Export the model again"
        graph.conflict = EdgemeterError(path, f"shapes do not fit at {brief(reader.conflict)}", fix)
        if not can_ask:
            raise graph.conflict
    check_batches(graph, declared, input_shapes)
    graph.format, graph.bind = model_format, partial(bind, path, model, model_format)
    graph.notes, graph.external_files = notes, tuple(reader.external)
    is_free = any(dims is None or str in map(type, dims) for dims in declared.values())
    is_stated = [bool(info.type.tensor_type.shape.dim) for info in model.graph.value_info]
    graph.hides_shapes = is_free and sum(is_stated) <= len(is_stated) / 2
    graph.settled = not can_ask or all(t.shape is not None for n in graph.nodes for t in n.outputs)
    return graph


def _declared(kind: pb.TypeProto) -> Declared:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else str(dim.dim_param) for dim in dims]


def _count_ops(model: pb.ModelProto) -> int:
    """With subgraphs, and with functions expanded, which can call each other without bound."""
    functions = {(function.domain, function.name): function for function in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def size(nodes: Sequence[pb.NodeProto]) -> int:
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type)
            if key in functions and key not in sizes:
                sizes[key] = MAX_NODES + 1  # what a recursive call counts as
                sizes[key] = size(functions[key].node)
            total += sizes.get(key, 1) + sum(size(a.g.node) for a in node.attribute if a.HasField("g"))
        return total

    return size(model.graph.node)


class _Reader:
    def __init__(self, path: str, model: pb.ModelProto, known: Mapping[str, tuple[Shape, str]]) -> None:
        self.path, self.known, self.count = path, known, 0
        self.opset = {_domain(entry.domain): entry.version for entry in model.opset_import}.get("", 1)
        self.overridable = model.ir_version >= 4
        self.external: dict[str, None] = {}
        self.conflict: str | None = None  # the main graph's first. Runtimes take more than the schemas allow

    def graph(self, proto: pb.GraphProto, inputs: list[Tensor], outer: ChainMap[str, Tensor]) -> Graph:
        scope = outer.new_child({tensor.name: tensor for tensor in inputs})
        for stored in proto.initializer:
            scope[stored.name] = self._constant(stored.name, stored)
        for sparse in proto.sparse_initializer:
            scope[sparse.values.name] = _sparse(sparse.values.name, sparse)
        for info in proto.input:
            if self.overridable and _lookup(scope, info.name).constant:
                scope[info.name].overridable = True
        hints = {info.name: info.type for info in (*proto.value_info, *proto.output)}
        nodes = []
        for each in _sorted(proto.node):
            with reading_op(each.op_type, each.name):
                if node := self._node(each, scope, hints):
                    nodes.append(node)
        outputs = [_lookup(scope, info.name) for info in proto.output]
        return Graph(self.path, "onnx", nodes, inputs, outputs, path=self.path)

    def _constant(self, name: str, proto: pb.TensorProto) -> Tensor:
        tensor = Tensor(str(name), checked_shape(proto.dims), dtype_of(proto.data_type), constant=True)
        note = str(proto.doc_string)
        if proto.data_location == pb.TensorProto.EXTERNAL:
            self.external.update({str(e.value): None for e in proto.external_data if e.key == "location"})
        elif note.startswith(STRIPPED):
            tensor.offset = int(note.removeprefix(STRIPPED))
        elif tensor.dtype in READABLE:
            try:
                tensor.value = array_of(proto)
            except MISFITS as error:
                raise DamagedModel(f"the data of {name} does not fit its shape") from error
        return tensor

    def _literal(self, name: str, key: str, given: Any) -> Tensor:
        if isinstance(given, pb.TensorProto):
            return self._constant(name, given)
        if isinstance(given, pb.SparseTensorProto):
            return _sparse(name, given)
        value = np.array(given)
        if value.dtype.kind not in "if":
            return Tensor(name, value.shape, "string", constant=True)
        dtype = "float32" if "float" in key else "int64"
        return Tensor(name, value.shape, dtype, constant=True, value=value.astype(dtype))

    def _node(
        self, proto: pb.NodeProto, scope: ChainMap[str, Tensor], hints: Mapping[str, pb.TypeProto]
    ) -> Node | None:
        self.count += 1
        proto.domain, op_type, raw = _domain(proto.domain), str(proto.op_type), attributes_of(proto)
        if op_type == "Constant" and not proto.domain:
            scope[proto.output[0]] = self._literal(proto.output[0], *raw.popitem())
            return None
        if is_channels_last(proto.domain, op_type):
            raw["channels_last"] = 1
        slots = [_lookup(scope, name) if name else None for name in proto.input]
        results = [Tensor(str(name), None, "unknown") if name else None for name in proto.output]
        outputs = tuple(filter(None, results))
        op = to_op(proto.domain, op_type)
        chosen = range(len(slots)) if op == Op.CUSTOM else operand_slots(op_type, len(slots))
        name = str(proto.name) or (outputs[0].name if outputs else f"{op_type}_{self.count}")
        node = Node(name, op, op_type, tuple(filter(None, (slots[slot] for slot in chosen))), outputs)
        node.scope = _module(proto, node) if proto.metadata_props else None
        try:
            if op == Op.IF:
                self._branches(node, raw, scope)
            elif op == Op.LOOP:
                self._loop(node, slots, raw, scope)
            else:
                infer(proto, slots, results, raw, self.opset)
        except ShapeConflict as error:
            conflict = f"{op_type} {name!r}: {error}"
            if len(scope.maps) > 2:  # in a branch or a loop
                raise ShapeConflict(conflict) from error
            for tensor in outputs:
                tensor.shape = None
            if not all(tensor.name in self.known for tensor in outputs):
                self.conflict = self.conflict or conflict
        for tensor in outputs:
            if tensor.shape is None and tensor.name in self.known:
                tensor.shape, tensor.dtype = self.known[tensor.name]
            elif tensor.name in hints and tensor.shape is None:
                tensor.shape = fixed_shape(hints[tensor.name]) if op in (Op.CUSTOM, Op.UNKNOWN) else None
                tensor.dtype = dtype_of(hints[tensor.name].tensor_type.elem_type)
            scope[tensor.name] = tensor
        if all(tensor.shape is not None for tensor in (*node.inputs, *outputs)):
            describe(node, slots, raw, self.opset)
        _mark_quantization(node, slots, raw)
        if not node.bodies:  # equal for nodes that compute the same function of their inputs
            node.settings = b"".join(attribute.SerializeToString() for attribute in proto.attribute)
        return node

    def _branches(self, node: Node, raw: dict[str, Any], scope: ChainMap[str, Tensor]) -> None:
        """Keeps the branches that can run: the one that a known condition picks, or those that fit the shapes."""
        keys = ["then_branch", "else_branch"]
        if (condition := node.inputs[0].value) is not None:
            keys = [keys[0 if condition.any() else 1]]
        bodies, conflict = [], None
        for key in keys:
            try:
                bodies.append(self.graph(_subgraph(raw, key), [], scope))
            except ShapeConflict as error:
                conflict = conflict or error
        if conflict and not bodies:
            raise conflict
        node.bodies = tuple(bodies)
        for tensor, *sources in zip(node.outputs, *(body.outputs for body in bodies), strict=True):
            tensor.dtype = sources[0].dtype
            if len({source.shape for source in sources}) == 1:
                tensor.shape = sources[0].shape
                tensor.value = sources[0].value if len(sources) == 1 else None

    def _loop(self, node: Node, slots: Slots, raw: dict[str, Any], scope: ChainMap[str, Tensor]) -> None:
        proto = _subgraph(raw, "body")
        scans = raw.get("num_scan_inputs", 0)
        shapes: list[Shape | None] = [tensor.shape if tensor else () for tensor in slots]
        trips = None
        for i, axis in enumerate(raw.get("scan_input_axes") or (0,) * scans, len(slots) - scans):
            if (shape := shapes[i]) is not None:
                trips, shapes[i] = shape[axis], shape[:axis] + shape[axis:][1:]
        inputs = [
            Tensor(str(info.name), shape, dtype_of(info.type.tensor_type.elem_type))
            for info, shape in zip(proto.input, shapes, strict=True)
        ]
        body = self.graph(proto, inputs, scope)
        if not scans and (limit := slots[0]) and limit.value is not None and _never_stops(body, slots[1]):
            trips = max(int(limit.value.flat[0]), 0)
        elif not scans and (start := slots[1]) and start.value is not None and not start.value.any():
            trips = 0
        node.bodies, node.attrs = (body,), Loop(trips)
        carried, results = (inputs[: len(inputs) - scans], body.outputs) if scans else (inputs[2:], body.outputs[1:])
        if all(before.shape == after.shape for before, after in zip(carried, results, strict=False)):
            for i, (tensor, result) in enumerate(zip(node.outputs, results, strict=False)):
                tensor.dtype = result.dtype
                if i < len(carried):
                    tensor.shape = result.shape
                elif trips is not None and result.shape is not None and not any(raw.get("scan_output_axes", ())):
                    tensor.shape = checked_shape((trips, *result.shape))


def _module(proto: pb.NodeProto, node: Node) -> str | None:
    """PyTorch's exporter lists the modules around an op. It lists a convolution under the norm that it absorbed."""
    listed = next((each.value for each in proto.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), None)
    if not isinstance(listed, str):
        return None
    if node.op.family == "conv" and len(node.inputs) > 1 and ".weight" in node.inputs[1].name:
        return node.inputs[1].name.rpartition(".weight")[0]
    return ["", "", *listed.split(", ")][-2].strip("[]'")


def _subgraph(raw: dict[str, Any], key: str) -> pb.GraphProto:
    if not isinstance(found := raw.get(key), pb.GraphProto):
        raise DamagedModel(f"a branch or a loop has no {key}")
    return found


def _never_stops(body: Graph, condition: Tensor | None) -> bool:
    if condition is None:
        return True
    sources = {node.outputs[0]: node.inputs[0] for node in body.nodes if node.op == Op.IDENTITY}
    again = sources.get(body.outputs[0], body.outputs[0])
    stays_true = again is body.inputs[1] or (again.value is not None and again.value.all())
    return bool(stays_true and condition.value is not None and condition.value.all())


def _sorted(nodes: Sequence[pb.NodeProto]) -> list[pb.NodeProto]:
    """Running order. The format demands it, but runtimes sort for themselves, so not every file has it."""
    nodes = list(nodes)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in node.input if name in producers} for node in nodes]
    if all(producer < i for i, wanted in enumerate(needs) for producer in wanted):
        return nodes
    from graphlib import CycleError, TopologicalSorter

    try:
        return [nodes[i] for i in TopologicalSorter(dict(enumerate(needs))).static_order()]
    except CycleError as error:
        raise DamagedModel("its nodes form a cycle") from error


def _mark_quantization(node: Node, slots: Slots, raw: dict[str, Any]) -> None:
    """ONNX keeps scales on the ops; the Graph keeps them on the tensors."""
    marks: list[tuple[Tensor | None, int]] = []  # a tensor, and the slot of its scale
    if node.op in (Op.QUANTIZE, Op.DEQUANTIZE):
        marks = [(node.outputs[0] if node.op == Op.QUANTIZE else slots[0], 1)]
    elif node.source_op.startswith("QLinear") or node.source_op == "QGemm":
        operands = operand_slots(node.source_op, len(slots))
        if node.op == Op.CONCAT:
            marks = [(node.outputs[0], 0)]
        else:
            operands = operands[:2]
            marks = [(node.outputs[0], 3 * len(operands) + (node.source_op == "QGemm"))]
        marks += [(slots[slot], slot + 1) for slot in operands]
    for tensor, slot in marks:
        scale, zero_point = (*slots[slot : slot + 2], None, None)[:2]
        if tensor and scale and scale.shape is not None:
            zero = _first(zero_point) if zero_point else 0
            axis = raw.get("axis", 1) if node.op.endswith("quantize") else 0
            tensor.quantization = Quantization(_first(scale), zero, scale.size, axis)


def _first(tensor: Tensor) -> Any:
    return None if tensor.value is None else tensor.value.flat[0].item()


def _sparse(name: str, proto: pb.SparseTensorProto) -> Tensor:
    return Tensor(str(name), checked_shape(proto.dims), dtype_of(proto.values.data_type), True, sparse=True)


def _lookup(scope: Scope, name: str) -> Tensor:
    if name not in scope:
        raise DamagedModel(f"nothing produces the tensor {name!r}")
    return scope[name]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)
