"""A GraphDef's edges, and the small edits that all the surgery shares."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from edgemeter.formats.extras import need
from edgemeter.formats.tensorflow.ends import producer

NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")
INITIALIZER = "init_all_tables"
COLOCATED = b"loc:@"


def tensorflow() -> Any:
    return need("tensorflow", "a TensorFlow graph")


def op_def(op: str) -> Any:
    """None for an op that this TensorFlow does not have."""
    return need("tensorflow.python.framework.op_def_registry", "a TensorFlow graph").get(op)


def port_of(edge: str) -> int:
    return int(edge.rpartition(":")[2]) if ":" in edge else 0


def plain(edge: str) -> str:
    """One spelling for the first port."""
    return edge.removesuffix(":0")


def tensor_name(edge: str) -> str:
    return edge if ":" in edge else f"{edge}:0"


def renamed(edge: str, names: Mapping[str, str]) -> str:
    """With its node's new name, if it has one."""
    return edge.replace(producer(edge), names.get(producer(edge), producer(edge)), 1)


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def delete_nodes(graph_def: Any, names: Container[str]) -> None:
    """Edges from them are left as they are."""
    for index in reversed([index for index, node in enumerate(graph_def.node) if node.name in names]):
        del graph_def.node[index]


def nodes_by_name(graph_def: Any) -> dict[str, Any]:
    return {node.name: node for node in graph_def.node}


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """Those in functions too."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def consumers_of(graph_def: Any) -> dict[str, list[Any]]:
    """For each node, those that read its data."""
    found: dict[str, list[Any]] = {}
    for node in graph_def.node:
        for name in dict.fromkeys(producer(edge) for edge in node.input if not edge.startswith("^")):
            found.setdefault(name, []).append(node)
    return found


def upstream(nodes: Mapping[str, Any], roots: Iterable[str], stop: Container[str] = ()) -> set[str]:
    """The nodes of `roots` and all that they wait for. Nothing before a node in `stop` is taken."""
    found: set[str] = set()
    pending = [producer(edge) for edge in roots]
    while pending:
        if (name := pending.pop()) not in found and name in nodes:
            found.add(name)
            pending.extend(() if name in stop else map(producer, nodes[name].input))
    return found


def attr_functions(attrs: Any) -> Iterator[Any]:
    """Each mention of a function among some attributes."""
    for value in attrs.values():
        kind = value.WhichOneof("value")
        for mention in (value.func,) if kind == "func" else value.list.func if kind == "list" else ():
            yield mention
            yield from attr_functions(mention.attr)


def pruned(graph_def: Any, roots: Iterable[str]) -> Any:
    """A copy with only the nodes and functions that `roots` need."""
    kept = upstream(nodes_by_name(graph_def), roots)
    result = type(graph_def)()
    result.node.extend(node for node in graph_def.node if node.name in kept)
    if graph_def.HasField("versions"):
        result.versions.CopyFrom(graph_def.versions)
    functions = {function.signature.name: function for function in graph_def.library.function}
    called: set[str] = set()
    pending = list(result.node) if functions else []
    while pending:
        node = pending.pop()
        for name in (node.op, *(mention.name for mention in attr_functions(node.attr))):
            if name in functions and name not in called:
                called.add(name)
                pending.extend(functions[name].node_def)
    for name in filter(called.__contains__, functions):
        result.library.function.append(functions[name])
    drop_lost_colocations(result)
    return result


def drop_lost_colocations(graph_def: Any) -> None:
    names = {COLOCATED + node.name.encode() for node in graph_def.node}
    for node in graph_def.node:
        if "_class" in node.attr:
            values = node.attr["_class"].list.s
            values[:] = list(filter(names.__contains__, values))
            if not values:
                del node.attr["_class"]


def set_inputs(node: Any, edges: Iterable[str]) -> None:
    """Control edges go last, once each, as TensorFlow demands."""
    edges = list(edges)
    node.input[:] = [*(e for e in edges if e[:1] != "^"), *dict.fromkeys(e for e in edges if e[:1] == "^")]


def fresh_name(wanted: str, taken: set[str]) -> str:
    """Adds the name to `taken`."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    taken.add(name)
    return name


def become(node: Any, op: str, inputs: Iterable[str] = (), **types: int) -> Any:
    """Make `node` another op under the same name. `types` are its type attributes."""
    inputs = list(inputs)
    node.op = op
    node.ClearField("attr")
    node.ClearField("experimental_type")
    set_inputs(node, inputs)
    for key, code in types.items():
        node.attr[key].type = code
    return node


def become_constant(node: Any, value: Any, dtype: Any = None) -> Any:
    """It keeps its control inputs, which hold it inside a loop or a branch."""
    tensor = tensorflow().make_tensor_proto(value, dtype)
    become(node, "Const", controls(node), dtype=tensor.dtype).attr["value"].tensor.CopyFrom(tensor)
    return node


def become_placeholder(node: Any, dtype: int, dims: Iterable[int | None] | None) -> Any:
    become(node, "Placeholder", dtype=dtype).attr["shape"].shape.CopyFrom(tensorflow().TensorShape(dims).as_proto())
    return node


def controls(node: Any) -> list[str]:
    return [edge for edge in node.input if edge.startswith("^")]


def origin(nodes: Mapping[str, Any], edge: str) -> Any:
    """The node that made a value, before any that only hand it on."""
    node, seen = nodes[producer(edge)], set()
    while node.op.removeprefix("Ref") in ("Identity", "Enter", "Switch", "ReadVariableOp") and node.name not in seen:
        seen.add(node.name)
        node = nodes[producer(node.input[0])]
    return node


def output_types(node: Any) -> list[int] | None:
    """The type of each port. None for an op that TensorFlow does not have, unless the node lists them."""
    if (definition := op_def(node.op)) is None:
        return list(node.attr["_output_types"].list.type) if "_output_types" in node.attr else None
    values = {each.name: each.default_value for each in definition.attr} | dict(node.attr)
    found: list[int] = []
    for argument in definition.output_arg:
        if argument.type_list_attr:
            found += values[argument.type_list_attr].list.type
        else:
            count = min(values[argument.number_attr].i, 1 << 16) if argument.number_attr else 1
            found += [values[argument.type_attr].type if argument.type_attr else argument.type] * count
    return found
