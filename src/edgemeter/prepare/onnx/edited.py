"""An edited Graph as an ONNX file, made from the file of the Graph that it came from."""

from typing import Any

import numpy as np

from edgemeter.editing.resizing import cut, slice_start
from edgemeter.formats.onnx.ops import operand_slots
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.onnx.files import copied, load_onnx, replace_all, serialized


def edited_onnx(original: Graph, edited: Graph) -> bytes:
    import onnx.inliner

    model = load_onnx(original.name, original.files()[0])
    writer = _Writer(onnx.inliner.inline_local_functions(model) if model.functions else model)
    was = {node.outputs[0].name: node for node in original.nodes}
    nodes = [writer.node(was[node.outputs[0].name], node) for node in edited.nodes]
    graph = writer.model.graph
    read = {name for node in nodes for name in node.input}
    read.update(each.name for each in graph.output)
    for name in read.intersection(was).difference(name for node in nodes for name in node.output):
        writer.literal(next(tensor.value for tensor in was[name].outputs), name)  # a size that the original computed
    replace_all(graph.node, nodes)
    replace_all(graph.initializer, [_named(each, name) for name, each in writer.stored.items() if name in read])
    del graph.value_info[:]
    for infos, tensors in ((graph.input, edited.inputs), (graph.output, edited.outputs)):
        for info, tensor in zip(infos, tensors, strict=True):
            if info.type.tensor_type.elem_type:
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, tensor.dims))
    return serialized(original.name, writer.model)


def _named(tensor: Any, name: str) -> Any:
    tensor.name = name
    return tensor


class _Writer:
    def __init__(self, model: Any) -> None:
        from onnx import helper, numpy_helper

        self.model = model
        self.helper = helper
        self.arrays = numpy_helper
        self.protos = {next(filter(None, node.output)): node for node in model.graph.node}
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        for name, node in self.protos.items():
            if node.op_type == "Constant":
                value = helper.get_attribute_value(given := node.attribute[0])
                dtype = "float32" if "float" in given.name else "int64"
                self.stored[name] = value if given.name == "value" else self.arrays.from_array(np.array(value, dtype))

    def literal(self, value: Any, name: str | None = None) -> str:
        name = name or f"edgemeter_constant_{len(self.stored)}"
        self.stored[name] = self.arrays.from_array(np.asarray(value))
        return name

    def _sized(self, name: str, shape: tuple[int, ...], value: Any = None) -> str:
        if name not in self.stored:
            return self.literal(value)
        if tuple(self.stored[name].dims) == shape:
            return name
        if (own := f"{name}_{'x'.join(map(str, shape))}") not in self.stored:
            self.literal(cut(self.arrays.to_array(self.stored[name]), shape), own)
        return own

    def node(self, old: Node, new: Node) -> Any:
        proto = copied(self.protos[old.outputs[0].name])
        if new.source_op != old.source_op:
            relu = self.helper.make_node("Relu", [new.inputs[0].name], proto.output, proto.name)
            relu.metadata_props.extend(proto.metadata_props)
            return relu
        every = range(len(proto.input)) if old.op == Op.CUSTOM else operand_slots(old.source_op, len(proto.input))
        slots = [slot for slot in every if proto.input[slot]]
        for slot, tensor in zip(slots, new.inputs, strict=True):
            proto.input[slot] = self._sized(tensor.name, tensor.dims, tensor.value) if tensor.constant else tensor.name
        if [each.shape for each in old.inputs + old.outputs] != [each.shape for each in new.inputs + new.outputs]:
            self._follow_sizes(proto, old, new)
            axis = 1 if old.op.family == "conv" else -1
            others = set(range(len(proto.input))) - set(slots) if old.op.family in ("conv", "matmul") else ()
            for slot in others:  # scales and zero points for each channel
                if (name := proto.input[slot]) in self.stored and list(self.stored[name].dims) not in ([], [1]):
                    proto.input[slot] = self._sized(name, (new.outputs[0].dims[axis],))
        return proto

    def _set(self, proto: Any, attribute: str, slot: int | None, value: Any) -> None:
        """Older opsets have an attribute where newer ones have an operand."""
        kept = [each for each in proto.attribute if each.name != attribute]
        if len(kept) < len(proto.attribute):
            replace_all(proto.attribute, [*kept, self.helper.make_attribute(attribute, value)])
        elif slot is not None and slot < len(proto.input) and proto.input[slot]:
            proto.input[slot] = self.literal(np.array(value, np.int64))

    def _follow_sizes(self, proto: Any, old: Node, new: Node) -> None:
        kind = proto.op_type
        shape = new.outputs[0].dims
        if kind in ("Reshape", "Expand", "ConstantOfShape"):
            self._set(proto, "shape", int(kind != "ConstantOfShape"), shape)
        elif new.op.family in ("conv", "pool"):
            self._set(proto, "group", None, new.attrs.groups)
            self._set(proto, "kernel_shape", None, new.attrs.kernel)
        elif kind == "Split":
            self._set(proto, "split", 1, [tensor.dims[new.attrs.axis] for tensor in new.outputs])
        elif kind == "Resize" and len(proto.input) > 2:
            axes = next((each.ints for each in proto.attribute if each.name == "axes"), range(len(shape)))
            pairs = zip(old.inputs[0].dims, old.outputs[0].dims, new.inputs[0].dims, shape, strict=True)
            if len(proto.input) > 3 or any(a * d != b * c for a, b, c, d in pairs):
                proto.input[2:] = ["", self.literal(np.array([shape[axis] for axis in axes], np.int64))]
        elif kind == "Range":
            start, _, step = (tensor.value for tensor in new.inputs)
            proto.input[1] = self.literal(np.asarray(start + step * shape[0], start.dtype))
        elif kind == "Slice":
            self._slice(proto, old, new)
        elif kind in ("Gather", "GatherND") and new.inputs[1].constant:
            indices = self.arrays.to_array(self.stored[proto.input[1]])
            table = new.inputs[0].dims
            limits = np.array(table[new.attrs.axis] if kind == "Gather" else table[: indices.shape[-1]])
            proto.input[1] = self.literal(np.clip(indices, -limits, limits - 1).astype(indices.dtype))

    def _slice(self, proto: Any, old: Node, new: Node) -> None:
        def given(attribute: str, slot: int) -> list[int]:
            if slot < len(proto.input) and proto.input[slot]:
                return list(self.arrays.to_array(self.stored[proto.input[slot]]).tolist())
            return next((list(each.ints) for each in proto.attribute if each.name == attribute), [])

        starts = given("starts", 1)
        ends = []
        axes = given("axes", 3) or list(range(len(starts)))
        steps = given("steps", 4) or [1] * len(starts)
        for i, (axis, step) in enumerate(zip(axes, steps, strict=True)):
            span = (new.outputs[0].dims[axis] - 1) * step + 1
            starts[i] = slice_start(starts[i], old.inputs[0].dims[axis], new.inputs[0].dims[axis], span)
            ends.append(starts[i] + span)
        for slot, (attribute, value) in enumerate(
            {"starts": starts, "ends": ends, "axes": axes, "steps": steps}.items()
        ):
            self._set(proto, attribute, slot + 1, value)
