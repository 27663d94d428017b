"""A method of an ExecuTorch program to a Graph, with the ops inside its XNNPACK delegates. PyTorch is not needed."""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

from edgemeter.formats.executorch import XNNPACK, portable, schema
from edgemeter.formats.executorch.xnnpack import read_delegate
from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import resolve_inputs
from edgemeter.formats.tflite.flatbuffer import Bytes, Table, root
from edgemeter.graph.model import DamagedModel, Graph, Node, Tensor, check_count, checked_shape
from edgemeter.graph.ops import Op
from edgemeter.graph.order import check_order
from edgemeter.records.errors import EdgemeterError, some

_SCALARS, _PLAIN_LISTS = (
    {schema.INT: "q", schema.BOOL: "?", schema.DOUBLE: "d"},
    {schema.DOUBLES: "d", schema.BOOLS: "?"},
)
_HEADER_AT, _SEGMENTS_START_AT = 8, 24
_LONGEST_LIST = 1 << 12


def read_pte(path: str, data: Bytes, options: ReadOptions) -> Graph:
    try:
        return _read(path, data, options)
    except struct.error as error:
        raise DamagedModel("data runs past the end of the file") from error
    except LookupError as error:
        raise DamagedModel("it refers to a value, an op or a delegate that it lacks") from error


def _read(path: str, data: Bytes, options: ReadOptions) -> Graph:
    program = root(data)
    plans = {plan.text(0): plan for plan in program.tables(1)}
    if not plans:
        raise DamagedModel("it has no method")
    name = options.signature or ("forward" if "forward" in plans else next(iter(plans)))
    if name not in plans:
        raise EdgemeterError(path, f"no method is called {name!r}", f"Use --signature with {some(list(plans), 10)}")
    method = _Method(path, data, program, plans[name])
    inputs = method.tensors_at(plans[name].vector(3, "i"))
    for place, tensor in enumerate(inputs):
        tensor.name, tensor.variable = f"input_{place}", False
    notes: list[str] = []
    resolve_inputs(path, {tensor.name: tensor.shape for tensor in inputs}, options.input_shapes, notes, resizable=False)
    method.run()
    check_order(method.nodes)
    if len(plans) > 1 and not options.signature:
        notes.append(f"using method {name}; --signature chooses among {some(list(plans))}")
    outputs = method.tensors_at(plans[name].vector(4, "i"))
    notes += method.notes()
    return Graph(path, "pte", method.nodes, inputs, outputs, path, signature=name, signatures=tuple(plans), notes=notes)


class _Method:
    """Its instructions read and write numbered values. Each write makes a new Tensor."""

    def __init__(self, path: str, data: Bytes, program: Table, plan: Table) -> None:
        self.path = path
        self.data = data
        self.plan = plan
        self.values = plan.tables(2)
        check_count(len(self.values) // 16)
        self.nodes: list[Node] = []
        self._inline = program.tables(3)
        self._segments = self._segments_of(program)
        self._tensors: dict[int, Tensor] = {}
        self._portable: Counter[str] = Counter()
        self._is_dynamic = False

    def _segments_of(self, program: Table) -> list[int]:
        """Where each starts."""
        has_header = self.data[_HEADER_AT : _HEADER_AT + 2] == b"eh"
        start = struct.unpack_from("<Q", self.data, _SEGMENTS_START_AT)[0] if has_header else 0
        spans = [(start + each.scalar(0, "Q"), each.scalar(1, "Q")) for each in program.tables(4)]
        if any(size and offset + size > len(self.data) for offset, size in spans):
            raise DamagedModel("weights run past the end of the file")
        return [offset for offset, _ in spans]

    def run(self) -> None:
        operators = [each.text(0) for each in self.plan.tables(6)]
        delegates = self.plan.tables(7)
        for instruction in (each for chain in self.plan.tables(5) for each in chain.each_table(2)):
            kind, call = instruction.scalar(0, "B"), _member(instruction)
            if kind == schema.KERNEL_CALL:
                self._call_kernel(operators[call.scalar(0, "I")], call.vector(1, "I", _LONGEST_LIST))
            elif kind == schema.DELEGATE_CALL:
                self._call_delegate(delegates[call.scalar(0, "I")], call.vector(1, "I", _LONGEST_LIST))
            elif kind != schema.FREE_CALL:
                fix = "Give the .pt2 file or the nn.Module that it came from"
                raise EdgemeterError(self.path, "the branches and loops of an ExecuTorch program are not read", fix)
            check_count(len(self.nodes))

    def notes(self) -> list[str]:
        listed = some([f"{count} {name}" for name, count in self._portable.most_common()], 8)
        slow = f"no delegate took {listed}; ExecuTorch's portable kernels can be many times slower than XNNPACK's"
        sizes = "it has dynamic sizes, and is read at their upper bounds"
        return [slow] * bool(self._portable) + [sizes] * self._is_dynamic

    def _call_kernel(self, operator: str, arguments: Sequence[int]) -> None:
        """The arguments end with where the results go, and then with the value that is returned."""
        if not (written := self._tensor_places(arguments[-1])):
            return  # arithmetic on sizes
        given = list(arguments[:-1])
        while len(given) > 1 and set(self._tensor_places(given[-1]) or [-1]) <= set(written):
            given.pop()
        values = list(map(self._value, given))
        inputs = self.tensors_at(given)
        nodes = portable.nodes_of(operator, values, inputs, list(map(self._written, written)))
        self._portable.update(node.source_op for node in nodes if node.op.family != "reshape")
        self.nodes += nodes

    def _call_delegate(self, delegate: Table, arguments: Sequence[int]) -> None:
        backend, blob = delegate.text(0), _member(delegate)
        if backend == XNNPACK:
            index = blob.scalar(1, "I")
            start = self._segments[index] if blob.scalar(0, "b") else self._inline[index].span(0)[0]
            prefix = f"xnnpack_{len(self.nodes)}"
            self.nodes += read_delegate(
                self.data, start, prefix, lambda i: self._tensor(arguments[i]), lambda i: self._written(arguments[i])
            )
            return
        places = [place for each in arguments for place in self._tensor_places(each)]
        results = [place for place in places if self._tensor(place).variable]  # that nothing has written yet
        inputs = tuple(self._tensor(place) for place in places if place not in results)
        outputs = tuple(map(self._written, results))
        self.nodes.append(Node(f"{backend}_{len(self.nodes)}", Op.CUSTOM, backend, inputs, outputs, backend=backend))

    def tensors_at(self, places: Sequence[int]) -> list[Tensor]:
        return [self._tensor(each) for place in places for each in self._tensor_places(place)]

    def _tensor_places(self, place: int) -> list[int]:
        kind = self.values[place].scalar(0, "B")
        if kind not in (schema.TENSORS, schema.OPTIONAL_TENSORS):
            return [place] if kind == schema.TENSOR else []
        listed = _member(self.values[place]).vector(0, "i", _LONGEST_LIST)
        return [each for each in listed if each >= 0 and self.values[each].scalar(0, "B") == schema.TENSOR]

    def _tensor(self, place: int) -> Tensor:
        """One that no op has written holds weights, or else the model's state."""
        if place not in self._tensors:
            table, tensor = _member(self.values[place]), self._written(place)
            extra = table.table(9)
            has_data = bool(table.scalar(5, "I") or (extra and extra.scalar(2, "b")))
            tensor.constant = has_data and table.table(6) is None
            tensor.variable = not tensor.constant
        return self._tensors[place]

    def _written(self, place: int) -> Tensor:
        if self.values[place].scalar(0, "B") != schema.TENSOR:
            raise DamagedModel(f"value {place} is no tensor")
        table = _member(self.values[place])
        self._is_dynamic |= bool(table.scalar(8, "b"))
        name = f"value_{place}" + (f"_{len(self.nodes)}" if place in self._tensors else "")
        shape = checked_shape(table.vector(2, "i", 64))
        self._tensors[place] = Tensor(name, shape, schema.DTYPES.get(table.scalar(0, "b"), "unknown"))
        return self._tensors[place]

    def _value(self, place: int) -> Any:
        """None for what is not a number, a string or a list of numbers."""
        kind = self.values[place].scalar(0, "B")
        table = self.values[place].table(1)
        if table is None:
            return None
        if kind in _SCALARS:
            return table.scalar(0, _SCALARS[kind])
        if kind == schema.INTS:  # each is the place of an integer
            return [_member(self.values[each]).scalar(0, "q") for each in table.vector(0, "q", 64)]
        if kind in _PLAIN_LISTS:
            return list(table.vector(0, _PLAIN_LISTS[kind], 64))
        return table.text(0) if kind == schema.STRING else None


def _member(table: Table) -> Table:
    """Its second field, which is a union's value or a delegate's data."""
    if (found := table.table(1)) is None:
        raise DamagedModel("a value or an instruction is empty")
    return found
