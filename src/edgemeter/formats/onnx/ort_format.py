"""ONNX Runtime's `.ort` files, which hold an optimized ONNX graph in FlatBuffers. It is read as that ONNX model."""

import struct

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.onnx.messages import pb
from edgemeter.formats.onnx.reader import bind
from edgemeter.formats.onnx.skim import SMALL_BYTES, STRIPPED
from edgemeter.formats.tflite.flatbuffer import Bytes, Table, root
from edgemeter.graph.model import MAX_NESTING, DamagedModel, Graph, PastLimit, check_count

_TENSOR_TYPE, _VALUE, _NAMED = 1, 1, 2  # a member of the union of types, and the two kinds of dimension
# Bytes copied for each byte of the file. Tables may share their data, so a small file could stand for any size.
_BUDGET = 4


def read_ort(path: str, data: Bytes, options: ReadOptions) -> Graph:
    try:
        model = _Converter(data).model(_needed(root(data).table(1)))
    except (struct.error, ValueError, OverflowError) as error:
        raise DamagedModel("a table is cut short or out of range") from error
    return bind(path, model, "ort", options)


def _needed(table: Table | None) -> Table:
    if table is None:
        raise DamagedModel("it has no graph")
    return table


class _Converter:
    """Fields are addressed by their position in ONNX Runtime's schema, `ort.fbs`."""

    def __init__(self, data: Bytes) -> None:
        self.data, self.nodes, self.left = data, 0, _BUDGET * len(data) + (1 << 20)

    def spend(self, size: int) -> None:
        self.left -= size + 4
        if self.left < 0:
            raise DamagedModel("its tables refer to each other without end")

    def text(self, table: Table, slot: int) -> str:
        self.spend(len(text := table.text(slot)) // 16)  # names are stored once and used often
        return text

    def texts(self, table: Table, slot: int) -> list[str]:
        found = []
        for text in table.texts(slot):
            self.spend(len(text) // 16)
            found.append(text)
        return found

    def numbers(self, table: Table, slot: int, code: str) -> tuple[int, ...]:
        self.spend(4 * table.span(slot)[1])
        return table.vector(slot, code)

    def model(self, table: Table) -> pb.ModelProto:
        model = pb.ModelProto(ir_version=table.scalar(0, "q"))
        for each in table.each_table(1):
            model.opset_import.add(domain=self.text(each, 0), version=each.scalar(1, "q"))
        self.graph(_needed(table.table(7)), model.graph, 0)
        return model

    def graph(self, table: Table, graph: pb.GraphProto, depth: int) -> None:
        if depth > MAX_NESTING:
            raise PastLimit(f"subgraphs nest more than {MAX_NESTING} deep")
        for each in table.each_table(0):
            self.tensor(each, graph.initializer.add())
        for each in table.each_table(7):
            sparse = graph.sparse_initializer.add(dims=self.numbers(each, 2, "q"))
            self.tensor(_needed(each.table(0)), sparse.values)
        types = {self.text(each, 0): each.table(2) for each in table.each_table(1)}
        inputs, outputs = self.texts(table, 5), self.texts(table, 6)
        for listed, names in ((graph.input, inputs), (graph.output, outputs), (graph.value_info, types)):
            for name in names:
                self.describe(types.get(name), listed.add(name=name).type)
        for each in table.each_table(2):
            self.nodes += 1
            check_count(self.nodes)
            node = graph.node.add(name=self.text(each, 0), domain=self.text(each, 2), op_type=self.text(each, 5))
            node.input.extend(self.texts(each, 8))
            node.output.extend(self.texts(each, 9))
            for attribute in each.each_table(10):
                self.attribute(attribute, node.attribute.add(), depth)

    def describe(self, table: Table | None, kind: pb.TypeProto) -> None:
        if not (table and table.scalar(1, "B") == _TENSOR_TYPE and (tensor := table.table(2))):
            return
        kind.tensor_type.elem_type = tensor.scalar(0, "i")
        if shape := tensor.table(1):
            kind.tensor_type.shape.SetInParent()
            for each in shape.each_table(0):
                self.spend(0)
                dim, value = kind.tensor_type.shape.dim.add(), each.table(0)
                if value and value.scalar(0, "b") == _VALUE:
                    dim.dim_value = value.scalar(1, "q")
                elif value and value.scalar(0, "b") == _NAMED:
                    dim.dim_param = self.text(value, 2)

    def tensor(self, table: Table, tensor: pb.TensorProto) -> None:
        tensor.name, tensor.data_type = self.text(table, 0), table.scalar(3, "i")
        tensor.dims.extend(self.numbers(table, 2, "q"))
        start, size = table.span(4)
        if size > SMALL_BYTES or table.scalar(6, "q", -1) >= 0:  # the second has its data in another file
            tensor.doc_string = f"{STRIPPED}{start}"
        else:
            self.spend(size)
            tensor.raw_data = self.data[start : start + size]

    def attribute(self, table: Table, found: pb.AttributeProto, depth: int) -> None:
        """Its kinds have ONNX's numbers."""
        found.name, found.type = self.text(table, 0), table.scalar(2, "i")
        match found.type:
            case found.FLOAT:
                found.f = table.scalar(3, "f")
            case found.INT:
                found.i = table.scalar(4, "q")
            case found.STRING:
                found.s = self.text(table, 5).encode()
            case found.TENSOR:
                self.tensor(_needed(table.table(6)), found.t)
            case found.GRAPH:
                self.graph(_needed(table.table(7)), found.g, depth + 1)
            case found.FLOATS:
                found.floats.extend(self.numbers(table, 8, "f"))
            case found.INTS:
                found.ints.extend(self.numbers(table, 9, "q"))
            case found.STRINGS:
                found.strings.extend(text.encode() for text in self.texts(table, 10))
