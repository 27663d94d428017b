"""Renaming all that is internal to a graph, by its structure."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from edgemeter.formats.extras import need
from edgemeter.formats.tensorflow.ends import Ends, data_inputs, producer
from edgemeter.formats.tensorflow.messages import SAVERS, VARIABLES
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.document import Document
from edgemeter.records.errors import EdgemeterError, UsageError, some

# Attributes whose text only has to match among the nodes that share it.
_LABELS = frozenset(
    ("frame_name", "shared_name", "container", "tensor_array_name", "tensor_name", "api_implements", "_XlaScope")
) | {"forward_function_name", "backward_function_name"}
_REMARKS = frozenset(("message", "debug_name", "description", "display_name"))
_TRACES = frozenset(("_user_specified_name", "_gradient_op_type", "_xla_original_oc_node_name", "_wrapped_name"))
_LETTERS, _DIGITS = "abcdefghijklmnopqrstuvwxyz", "0123456789"
_SHORTEST_LEAK = 4  # shorter names are everyone's words


def interface(document: Document, ends: Ends) -> dict[str, str]:
    """The names that callers know: inputs, inputs with a default, outputs and the tables' initializer."""
    known = {producer(edge) for side in ends for edge in side.values()} | {edges.INITIALIZER}
    nodes = document.graph_def.node
    stored = {item.name for item in document.items}
    return {
        n.name: n.name
        for n in nodes
        if n.name in known or (n.op.startswith("Placeholder") and _is_public(n, stored, ends))
    }


def _is_public(node: Any, stored: set[str], ends: Ends) -> bool:
    """A saver's file name has a default too, and is no caller's business."""
    return (
        node.name not in stored
        and bool(ends.outputs)
        and (node.op == "Placeholder" or node.attr["dtype"].type != edges.tensorflow().string)
    )


def parse_keeps(keeps: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Each is NAME or OLD:NEW. A port after a name is not a new name."""
    if isinstance(keeps, Mapping):
        return dict(keeps)
    parts = (re.sub(r":\d+$", "", each).partition(":") for each in ([keeps] if isinstance(keeps, str) else keeps))
    return {old: new or old for old, _, new in parts}


class Renamer:
    """A name has one replacement wherever it stands, so the mapping is flat."""

    def __init__(self, document: Document, kept: dict[str, str]) -> None:
        graph_def, nodes = document.graph_def, edges.nodes_by_name(document.graph_def)
        if absent := [name for name in kept if name not in nodes]:
            raise EdgemeterError(document.name, f"no node is called {some(absent)}", "See `edgemeter graph list MODEL`")
        if bad := [new for old, new in kept.items() if new != old and not edges.NODE_NAME.fullmatch(new)]:
            raise UsageError("--keep", f"{bad[0]!r} can't be a node's name", "Use letters, digits and _ . - /")
        if len(set(kept.values())) < len(kept):
            raise UsageError("--keep", "two nodes would have one name", "Give each its own")
        self.kept, self.given = kept, dict[str, str]()
        self.functions = {function.signature.name for function in graph_def.library.function}
        self.old = {node.name for node in edges.all_nodes(graph_def)} | self.functions
        taken = self.old | set(kept.values())
        self._fresh = (name for name in _names() if name not in taken)
        for node in graph_def.node:
            self.node(node.name)

    def label(self, old: str) -> str:
        if old and old not in self.given:
            self.given[old] = next(self._fresh)
        return old and self.given[old]

    def node(self, old: str) -> str:
        return self.kept.get(old) or self.label(old)

    def edge(self, edge: str, *, inner: bool = False) -> str:
        name, colon, port = edge.removeprefix("^").partition(":")
        return ("^" if edge.startswith("^") else "") + (self.label if inner else self.node)(name) + colon + port

    def mapping(self) -> dict[str, str]:
        return self.given | self.kept


def _names() -> Iterator[str]:
    """In lower case, so that none is an op's type."""
    for number in count():
        number, first = divmod(number, len(_LETTERS))
        name = _LETTERS[first]
        while number:
            number, digit = divmod(number - 1, len(_LETTERS + _DIGITS))
            name += (_LETTERS + _DIGITS)[digit]
        yield name


def obfuscate(document: Document, ends: Ends, names: Renamer) -> Document:
    result = document.copy()
    graph_def = result.graph_def
    graph_def.ClearField("debug_info")
    _rename_nodes(graph_def.node, names, inner=False)
    for function in graph_def.library.function:
        _rename_function(function, names)
    for gradient in graph_def.library.gradient:
        gradient.function_name, gradient.gradient_func = map(
            names.label, (gradient.function_name, gradient.gradient_func)
        )
    if graph_def.library.registered_gradients:
        graph_def.library.ClearField("registered_gradients")
    for item in result.items:
        item.name = names.node(item.name)
    result.gradients = {_joined(key, names): _joined(value, names) for key, value in result.gradients.items()}
    _rename_collections(result, names)
    result.checkpoint = None
    result.stated = Ends(*({key: names.edge(edge) for key, edge in side.items()} for side in ends))
    return result


def _joined(tensors: str, names: Renamer) -> str:
    return ";".join(map(names.edge, tensors.split(";")))


def _rename_nodes(nodes: Any, names: Renamer, *, inner: bool) -> None:
    rename = names.label if inner else names.node
    _rename_texts(nodes, names)
    for node in nodes:
        node.name = rename(node.name)
        node.input[:] = [names.edge(edge, inner=inner) for edge in node.input]
        node.op = names.label(node.op) if node.op in names.functions else node.op
        node.ClearField("experimental_debug_info")
        _rename_attrs(node.attr, names, rename)
        for mention in edges.attr_functions(node.attr):
            mention.name = names.label(mention.name) if mention.name in names.functions else mention.name


def _rename_attrs(attrs: Any, names: Renamer, rename: Callable[[str], str]) -> None:
    for key in list(attrs):
        if key in _TRACES:
            del attrs[key]
        elif key == "_class":
            old = (each.removeprefix(edges.COLOCATED).decode(errors="replace") for each in attrs[key].list.s)
            attrs[key].list.s[:] = [edges.COLOCATED + rename(name).encode() for name in old]
        elif key in _LABELS:
            attrs[key].s = names.label(attrs[key].s.decode(errors="replace")).encode()
        elif key in _REMARKS and attrs[key].s:
            attrs[key].s = b""


def _rename_texts(nodes: Any, names: Renamer) -> None:
    """Assertions quote names, summaries are tagged with them, and savers use them as keys."""
    texts = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const" and "value" in node.attr}
    roles: dict[str, set[str]] = {name: set() for name, tensor in texts.items() if tensor.string_val}
    for node in nodes if roles else ():
        for slot, name in enumerate(map(producer, data_inputs(node))):
            keys = node.op.startswith(("Save", "Restore")) and slot == 1
            role = "key" if keys or (node.op.endswith("Summary") and not slot) else "data"
            roles.get(name, set()).add("remark" if node.op in ("Assert", "PrintV2") else role)
    for name, found in roles.items():
        values = texts[name].string_val
        if found == {"key"}:
            values[:] = [names.node(value.decode(errors="replace")).encode() for value in values]
        elif found <= {"remark"} and name not in names.kept:
            values[:] = [b""] * len(values)


def _rename_function(function: Any, names: Renamer) -> None:
    signature = function.signature
    signature.name, signature.summary, signature.description = names.label(signature.name), "", ""
    for argument in (*signature.input_arg, *signature.output_arg):
        argument.name, argument.description = names.label(argument.name), ""
    signature.control_output[:] = map(names.label, list(signature.control_output))
    for results in (function.ret, function.control_ret):
        renamed = {names.label(key): names.edge(results[key], inner=True) for key in sorted(results)}
        results.clear()
        results.update(renamed)
    _rename_nodes(function.node_def, names, inner=True)
    for attrs in (function.attr, *(each.attr for each in function.arg_attr.values())):
        _rename_attrs(attrs, names, names.label)


def _rename_collections(result: Document, names: Renamer) -> None:
    """What can't be renamed is left out: the object graph, and collections of Python's own objects."""
    meta = result.meta
    variable = need("tensorflow.core.framework.variable_pb2", result.name).VariableDef

    def renamed(message: Any) -> Any:
        for field, value in message.ListFields():
            if field.name.endswith("_name") or field.name == "name":
                setattr(message, field.name, names.edge(value))
            elif field.name == "save_slice_info_def":
                value.full_name = names.node(value.full_name)
        return message

    for field in ("object_graph_def", "meta_info_def"):
        meta.ClearField(field)
    renamed(meta.saver_def)
    for info in (i for each in meta.signature_def.values() for i in (*each.inputs.values(), *each.outputs.values())):
        renamed(renamed(info).coo_sparse)
    for asset in meta.asset_file_def:
        renamed(asset.tensor_info)
    for key, held in list(meta.collection_def.items()):
        kind = type(meta.saver_def) if key == SAVERS else variable if key.endswith((VARIABLES, "_step")) else None
        if held.WhichOneof("kind") == "node_list":
            held.node_list.value[:] = map(names.edge, list(held.node_list.value))
        elif kind and held.WhichOneof("kind") == "bytes_list":
            held.bytes_list.value[:] = [renamed(kind.FromString(x)).SerializeToString() for x in held.bytes_list.value]
        else:
            del meta.collection_def[key]


def leaks(result: Document, names: Renamer) -> list[str]:
    """Old names that remain as text that the graph computes with."""
    secret = {name for name in names.old - set(names.kept.values()) if len(name) >= _SHORTEST_LEAK}
    found: dict[str, None] = {}
    for node in edges.all_nodes(result.graph_def):
        for value in node.attr.values():
            for text in (value.s, *value.list.s, *value.tensor.string_val):
                words = re.findall(r"[\w./\-]+", text.decode(errors="replace")) if text else ()
                found.update(dict.fromkeys(filter(secret.__contains__, words)))
    return list(found)
