"""A PyTorch export to a Graph, from the JSON in its archive. PyTorch is not needed, and no pickle is opened."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from edgemeter.formats.archives import zip_member, zip_names
from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import InputShapes, check_batches, resolve_inputs
from edgemeter.formats.torch import PYTORCH
from edgemeter.formats.torch import ops as torch_ops
from edgemeter.formats.torch.sizes import bind, size_of, symbols_in
from edgemeter.graph.branches import parallel_convolutions
from edgemeter.graph.model import (
    MAX_NESTING,
    MAX_NODES,
    MISFITS,
    DamagedModel,
    Graph,
    Node,
    Tensor,
    check_count,
    checked_shape,
    reading_op,
)
from edgemeter.graph.ops import Op
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import MAX_TEXT_BYTES

Json = Mapping[str, Any]

_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_INNER_TENSOR = "export.access_subclass_inner_tensor"  # gives the integers or the scales that a quantized weight holds


def read_pt2(path: str, options: ReadOptions) -> Graph:
    member = choose_program(path, zip_names(path), options.signature)
    return read_program(path, zip_member(path, member, MAX_TEXT_BYTES), options.input_shapes)


def choose_program(path: str, names: Sequence[str], signature: str | None) -> str:
    members = PYTORCH.marked_among(names)
    """An archive may hold several programs, which are its signatures."""
    named = {PurePosixPath(member).stem: member for member in members}
    wanted = signature or ("model" if len(named) > 1 else next(iter(named)))
    if wanted not in named:
        raise EdgemeterError(path, f"no program is called {wanted!r}", f"Use --signature with {some(list(named))}")
    return named[wanted]


class _Argument(msgspec.Struct):
    name: str
    arg: dict[str, Any]


class _Entry(msgspec.Struct):
    target: str
    inputs: list[_Argument]
    outputs: list[dict[str, Any]]
    metadata: dict[str, Any] | None = None


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[dict[str, Any]]


class _Body(msgspec.Struct):
    """The types that a graph or a subgraph must have."""

    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    nodes: list[_Entry]
    tensor_values: dict[str, _TensorMeta]


def _checked(graph: Json) -> Json:
    try:
        msgspec.convert(graph, _Body)
    except msgspec.ValidationError as error:
        raise DamagedModel(str(error)) from error
    return graph


def read_program(name: str, document: bytes, shapes: InputShapes) -> Graph:
    import json  # it takes the Infinity and NaN that PyTorch writes

    check_count(document.count(b'"target"'))
    try:
        module = json.loads(document)["graph_module"]
        graph, signature = _checked(module["graph"]), module["signature"]
        fed = [spec["user_input"]["arg"] for spec in signature["input_specs"] if "user_input" in spec]
        results = [spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec]
        sizes = {key: graph["tensor_values"][key]["sizes"] for key in _tensor_names(fed)}
        declared = {key: [n.get("as_int", "".join(symbols_in(n))) for n in dims] for key, dims in sizes.items()}
    except MISFITS as error:
        raise DamagedModel(f"its program is incomplete: {brief(error, 80)}") from error
    reader = _Reader(name)
    for key, shape in resolve_inputs(name, declared, shapes, reader.notes, resizable=False).items():
        with reading_op("input", key):
            fits = all(bind(size, wanted, reader.symbols) for size, wanted in zip(sizes[key], shape, strict=True))
        if not fits:
            cause = f"input {key} was not exported to take the shape {list(shape)}"
            raise EdgemeterError(name, cause, "Check --input-shape")
    with reading_op("program", name):
        scope = {key: reader.tensor(graph, key) for key in _tensor_names(graph["inputs"])}
        for key, tensor in scope.items():
            tensor.constant = key not in sizes
        nodes, _ = reader.walk(graph, scope, 0)
        inputs, outputs = ([scope[key] for key in keys] for keys in (sizes, _tensor_names(results)))
    found = Graph(name, "pytorch", nodes, inputs, outputs, notes=reader.notes)
    check_batches(found, declared, shapes)
    if count := parallel_convolutions(found):
        cause = f"it seems to be in its training form: {count} sums join convolutions that could be one"
        found.notes.append(f"{cause}; merging them (re-parameterizing) can make it several times faster")
    return found


def _tensor_names(arguments: Sequence[Json]) -> Iterator[str]:
    for argument in arguments:
        if not isinstance(argument, dict):
            raise DamagedModel(f"{argument!r:.40} is not an op's argument")
        if "as_tensor" in argument:
            yield argument["as_tensor"]["name"]
        yield from (each["name"] for each in argument.get("as_tensors", ()))
        yield from _tensor_names(argument.get("as_optional_tensors", ()))


def _module(entry: Json) -> str:
    """The innermost of the modules that were being called, which are listed as `key,path,class;key,path,class`."""
    innermost = str((entry.get("metadata") or {}).get("nn_module_stack", "")).rpartition(";")[2].split(",")
    return innermost[1] if len(innermost) > 2 else ""


class _Reader:
    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0
        self.symbols: dict[str, int] = {}
        self.notes: list[str] = []

    def tensor(self, graph: Json, key: str) -> Tensor:
        meta = graph["tensor_values"][key]
        dims = [size_of(size, self.symbols) for size in meta["sizes"]]
        return Tensor(
            key, None if None in dims else checked_shape(dims), torch_ops.DTYPES.get(meta["dtype"], "unknown")
        )

    def walk(self, graph: Json, scope: dict[str, Tensor], depth: int) -> tuple[list[Node], list[Tensor]]:
        self.count += len(graph["nodes"])
        if self.count > MAX_NODES or depth > MAX_NESTING:
            raise EdgemeterError(self.name, f"more than {MAX_NODES:,} ops or {MAX_NESTING} levels", "Split the model")
        nodes: list[Node] = []
        for entry in graph["nodes"]:
            if not (keys := list(_tensor_names(entry["outputs"]))):
                continue  # a check, or arithmetic on sizes
            kind, arguments = torch_ops.short_name(entry["target"]), [each["arg"] for each in entry["inputs"]]
            inputs = [scope[key] for key in _tensor_names(arguments)]
            bodies = [_checked(argument["as_graph"]["graph"]) for argument in arguments if "as_graph" in argument]
            if kind in _WRAPPERS:
                inner, outputs = self._enter(bodies[0], inputs, depth)
                nodes += inner
            elif kind == _INNER_TENSOR and inputs[0].constant:
                outputs = [replace(self.tensor(graph, keys[0]), constant=True)]
            else:
                outputs = [self.tensor(graph, key) for key in keys]
                nodes.append(
                    Node(keys[0], torch_ops.to_op(kind), kind, tuple(inputs), tuple(outputs), scope=_module(entry))
                )
                if kind == "cond":
                    operands = inputs["as_tensor" in arguments[0] :]
                    branches = [self._enter(body, operands, depth) for body in bodies]
                    nodes[-1].op = Op.IF
                    nodes[-1].bodies = tuple(Graph(self.name, "pytorch", n, [], ends) for n, ends in branches)
                elif all(tensor.shape is not None for tensor in (*inputs, *outputs)):
                    given = {each["name"]: _value(each["arg"], scope) for each in entry["inputs"]}
                    with reading_op(kind, keys[0]):
                        nodes += described(nodes.pop(), given)
            scope.update(zip(keys, outputs, strict=False))
        return nodes, [scope[key] for key in _tensor_names(graph["outputs"])]

    def _enter(self, body: Json, operands: Sequence[Tensor], depth: int) -> tuple[list[Node], list[Tensor]]:
        return self.walk(body, dict(zip(_tensor_names(body["inputs"]), operands, strict=True)), depth + 1)


def described(node: Node, given: Json) -> list[Node]:
    """The op with its attributes, as one node or as several."""
    if node.op == Op.UNKNOWN:
        torch_ops.count_unpriced(node)
        return [node]
    if not torch_ops.lacks_batch(node):
        _describe(node, given)
        return list(_layers(node, given["num_layers"])) if "num_layers" in given else [node]
    ends = node.inputs[0], node.outputs[0]
    source, result = (replace(each, name=f"{each.name}/batched", shape=(1, *each.dims)) for each in ends)
    node.inputs, node.outputs = (source, *node.inputs[1:]), (result,)
    _describe(node, given)
    return [
        Node(source.name, Op.RESHAPE, "unsqueeze", ends[:1], (source,)),
        node,
        Node(result.name, Op.RESHAPE, "squeeze", (result,), ends[1:]),
    ]


def _describe(node: Node, given: Json) -> None:
    torch_ops.describe(node, given)
    if node.op.family == "binary" and len(node.inputs) == 1:  # the other operand is a plain number
        number = given.get("other", given.get("exponent"))
        value = np.array(number, np.float32) if isinstance(number, int | float) else None
        node.inputs += (Tensor(f"{node.name}/number", (), node.inputs[0].dtype, constant=True, value=value),)
    elif not node.inputs:  # made from numbers alone, so a converter computes it once
        node.inputs = (Tensor(f"{node.name}/size", (), "int64", constant=True),)


def _layers(stack: Node, count: int) -> Iterator[Node]:
    """A stack of recurrent layers is one op in PyTorch."""
    data, *weights = stack.inputs
    if not 0 < count <= len(weights):
        raise ValueError(f"{stack.name} has more layers than weights")
    each = len(weights) // count
    for index in range(count):
        last = index == count - 1
        outputs = stack.outputs if last else (replace(stack.outputs[0], name=f"{stack.name}/{index}"),)
        yield replace(stack, name=outputs[0].name, inputs=(data, *weights[index * each :][:each]), outputs=outputs)
        data = outputs[0]


def _value(argument: Json, scope: Mapping[str, Tensor]) -> Any:
    ((kind, value),) = argument.items()
    if kind == "as_tensors":
        return [scope[each["name"]] for each in value]
    if kind == "as_sym_ints":
        return [each.get("as_int", 1) for each in value]
    return None if kind == "as_none" or isinstance(value, dict) else value
