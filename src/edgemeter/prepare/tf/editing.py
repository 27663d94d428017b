"""Editing a GraphDef by name: what `graph rewrite` and a user's `preprocess(graph)` work with."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from edgemeter.formats.tensorflow.ends import data_inputs, producer
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.document import Document
from edgemeter.prepare.tf.edges import nodes_by_name, op_def, plain, port_of, set_inputs, tensorflow
from edgemeter.prepare.tf.plugins import is_plugin, plugin_port, stand_in_for_plugins
from edgemeter.prepare.tf.session import start_session
from edgemeter.records.errors import EdgemeterError, RunError, brief

_KINDS = {bool: "bool", int: "int", float: "float", str: "string", bytes: "string"}


class Editor:
    """A name is a node's, or a scope's: `a/b` also stands for all that is under `a/b/`. A node stands for its name."""

    def __init__(self, document: Document) -> None:
        self._document = document

    @property
    def graph_def(self) -> Any:
        """The GraphDef itself, which may be edited directly too."""
        return self._document.graph_def

    @property
    def inputs(self) -> list[str]:
        """The tensors that the outputs need fed, as the graph now stands."""
        return list(self._document.ends().inputs.values())

    @property
    def outputs(self) -> list[str]:
        """The tensors that are taken for its results, as the graph now stands."""
        return list(self._document.ends().outputs.values())

    def find(self, op: str | None = None, name: str | None = None) -> list[Any]:
        """The nodes of a type, whose whole name matches a regular expression."""
        return [node for node in self.graph_def.node if op in (None, node.op) and re.fullmatch(name or ".*", node.name)]

    def add(self, name: str, op: str, inputs: Sequence[str] = (), /, **attrs: Any) -> Any:
        """A new node. An op that TensorFlow does not have is a plugin."""
        if not edges.NODE_NAME.fullmatch(name) or name in nodes_by_name(self.graph_def):
            raise self._error(f"a new node can't be called {name!r}", "Use a free name of letters, digits and _ . - /")
        return self._define(self.graph_def.node.add(name=name, input=inputs), op, attrs)

    def replace(self, name: Any, op: str, /, **attrs: Any) -> Any:
        """Give a node another op. It keeps the inputs and attributes that the new op takes."""
        node = self._node(name)
        types, shapes = edges.output_types(node), self._shapes([node.name])
        if op in ("Placeholder", "Const"):
            node.ClearField("input")
            attrs = ({"dtype": tensorflow().as_dtype(types[0])} if types else {}) | attrs
            attrs = ({"shape": shapes[0]} if op == "Placeholder" and shapes[0] is not None else {}) | attrs
        definition = op_def(op)
        for key in set(node.attr) - {each.name for each in (definition.attr if definition else ())}:
            del node.attr[key]
        if definition is None and types:
            self._state_results(node, types[:1], shapes)
        return self._define(node, op, attrs)

    def remove(self, *names: Any) -> None:
        """Delete nodes, with the control edges from them. Whatever read their data must be rewired or removed."""
        self._delete({node.name for name in _flat(names) for node in self._scope(name)})

    def bypass(self, *names: Any) -> None:
        """Delete nodes, and hand each one's first input to what read it."""
        for node in map(self._node, _flat(names)):
            if not data_inputs(node):
                raise self._error(f"{node.name} has no input to hand on", "Replace or remove it")
            self.rewire(node.name, node.input[0])
            self._delete({node.name})

    def rewire(self, old: str, new: str, *, only: Any = None) -> None:
        """What read the tensor `old` reads `new`: everywhere but in `new`'s own node, or in the scope `only`."""
        self._document.check_edge(nodes_by_name(self.graph_def), new)
        users = [node for node in (self._scope(only) if only else self.graph_def.node) if node.name != producer(new)]
        moved = {plain(old): plain(new)} | ({f"^{plain(old)}": f"^{producer(new)}"} if not port_of(old) else {})
        users = [node for node in users if not moved.keys().isdisjoint(map(plain, node.input))]
        if not users and producer(old) not in nodes_by_name(self.graph_def):
            raise self._error(f"nothing reads {old!r}", "See `edgemeter graph list MODEL`")
        for node in users:
            set_inputs(node, [moved.get(plain(edge), edge) for edge in node.input])
        for side in self._document.stated[1:] if self._document.stated and not only else ():
            side.update({key: plain(new) for key, edge in side.items() if plain(edge) == plain(old)})

    def collapse(self, scopes: Any, op: str, name: str | None = None, /, **attrs: Any) -> Any:
        """One node in place of a scope, or of several. Its inputs and ports are the edges that crossed the border."""
        scopes = _flat([scopes])
        inside = {node.name: node for scope in scopes for node in self._scope(scope)}
        name = name or getattr(scopes[0], "name", scopes[0]).rstrip("/")
        outside = [node for node in self.graph_def.node if node.name not in inside]
        taken = dict.fromkeys(plain(e) for node in inside.values() for e in node.input if producer(e) not in inside)
        read = [edge for node in outside for edge in data_inputs(node)] + self._known_outputs()
        given = list(dict.fromkeys(plain(edge) for edge in read if producer(edge) in inside))
        types = [
            (edges.output_types(inside[producer(edge)]) or [1] * (port_of(edge) + 1))[port_of(edge)] for edge in given
        ]
        shapes = self._shapes(given)
        moved = {edge: plain(f"{name}:{port}") for port, edge in enumerate(given)} | {
            f"^{old}": f"^{name}" for old in inside
        }
        for node in outside:
            set_inputs(node, [moved.get(plain(edge), edge) for edge in node.input])
        for side in self._document.stated or ():
            side.update({key: moved.get(plain(edge), edge) for key, edge in side.items()})
        self._delete(inside.keys() - {name})
        node = self._node(name) if name in inside else self.add(name, "NoOp")
        edges.become(node, op, () if op in ("Placeholder", "Const") else taken)
        if op == "Placeholder" and given:
            edges.become_placeholder(node, types[0], shapes[0])
        elif op_def(op) is None:
            self._state_results(node, types, shapes)
        return self._define(node, op, attrs)

    def prune(self, *outputs: Any) -> None:
        """Keep only what these outputs, and the tables that they use, need."""
        document = self._document
        document.choose_outputs([getattr(each, "name", each) for each in _flat(outputs)])
        roots, nodes = list(document.ends().outputs.values()), nodes_by_name(self.graph_def)
        if any("HashTable" in nodes[name].op for name in edges.upstream(nodes, roots)):
            roots += document.initializers()
        self.graph_def.CopyFrom(edges.pruned(self.graph_def, roots))

    def _known_outputs(self) -> list[str]:
        try:
            return self.outputs
        except EdgemeterError:
            return []

    def _shapes(self, tensors: list[str]) -> list[list[int | None] | None]:
        """As TensorFlow infers them, or as a plugin states them."""
        nodes, graph_def = nodes_by_name(self.graph_def), edges.pruned(self.graph_def, tensors)
        stand_in_for_plugins(graph_def)
        try:
            with start_session(self._document.name, graph_def) as session:
                names = (plugin_port(edge) if is_plugin(graph_def, nodes[producer(edge)]) else edge for edge in tensors)
                shapes = [session.graph.get_tensor_by_name(edges.tensor_name(name)).shape for name in names]
        except (RunError, KeyError):
            return [None] * len(tensors)
        return [None if shape.rank is None else shape.as_list() for shape in shapes]

    @staticmethod
    def _state_results(node: Any, types: list[int], shapes: list[list[int | None] | None]) -> None:
        node.attr["_output_types"].list.type[:] = types
        node.attr["_output_shapes"].list.shape.extend(tensorflow().TensorShape(shape).as_proto() for shape in shapes)

    def _define(self, node: Any, op: str, attrs: dict[str, Any]) -> Any:
        if not re.fullmatch(r"[A-Za-z_][\w>.\-]*", op, re.ASCII):
            raise self._error(f"{op!r} can't be an op's type", "Use letters, digits and _")
        definition, node.op = op_def(op), op
        kinds = {each.name: each.type for each in (definition.attr if definition else ())}
        try:
            if op == "Const" and "value" in attrs:
                return edges.become_constant(node, attrs["value"], attrs.get("dtype"))
            for key, value in attrs.items():
                node.attr[key].CopyFrom(_attribute(value, kinds.get(key) or _kind_of(key, value)))
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise self._error(
                f"an attribute of {node.name} is wrong ({brief(error, 120)})", "Check its value"
            ) from error
        nodes = nodes_by_name(self.graph_def)
        for argument, edge in zip(definition.input_arg if definition else (), data_inputs(node), strict=False):
            types = edges.output_types(nodes[producer(edge)]) if producer(edge) in nodes else None
            if argument.type_attr and argument.type_attr not in node.attr and types and port_of(edge) < len(types):
                node.attr[argument.type_attr].type = types[port_of(edge)] % 100  # a reference is 100 more
            if argument.number_attr:
                node.attr[argument.number_attr].i = len(data_inputs(node)) - len(definition.input_arg) + 1
                break
        return node

    def _delete(self, names: set[str]) -> None:
        edges.delete_nodes(self.graph_def, names)
        for node in self.graph_def.node:
            node.input[:] = [edge for edge in node.input if edge[0] != "^" or edge[1:] not in names]
        edges.drop_lost_colocations(self.graph_def)

    def _node(self, name: Any) -> Any:
        nodes, name = nodes_by_name(self.graph_def), getattr(name, "name", name)
        if name not in nodes:
            raise self._document.no_such_node(name)
        return nodes[name]

    def _scope(self, name: Any) -> list[Any]:
        if not isinstance(name, str):
            return [self._node(name)]
        found = [node for node in self.graph_def.node if f"{node.name}/".startswith(f"{name.rstrip('/')}/")]
        return found or [self._node(name)]

    def _error(self, cause: str, fix: str) -> EdgemeterError:
        return EdgemeterError(self._document.name, cause, fix)


def _flat(names: Iterable[Any]) -> list[Any]:
    return [each for name in names for each in (name if isinstance(name, list | tuple | set) else [name])]


def _kind_of(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        kinds = {_kind_of(key, each) for each in value} or {"int"}
        return f"list({'float' if kinds == {'int', 'float'} else kinds.pop()})"
    if isinstance(value, np.ndarray):
        return "tensor"
    if key == "dtype" or isinstance(value, tensorflow().DType | np.dtype | type):
        return "type"
    return _KINDS[type(value.item() if isinstance(value, np.generic) else value)]


def _attribute(value: Any, kind: str) -> Any:
    tf = tensorflow()
    many, kind = kind.startswith("list("), kind.removeprefix("list(").removesuffix(")")
    field, convert = {
        "type": ("type", lambda each: tf.as_dtype(each).as_datatype_enum),
        "shape": ("shape", lambda each: tf.TensorShape(each and [None if s == -1 else s for s in each]).as_proto()),
        "tensor": ("tensor", tf.make_tensor_proto),
        "string": ("s", lambda each: each if isinstance(each, bytes) else str(each).encode()),
    }.get(kind, (kind[0], lambda each: each))
    return tf.compat.v1.AttrValue(**({"list": {field: list(map(convert, value))}} if many else {field: convert(value)}))
