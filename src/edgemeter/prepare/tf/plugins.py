"""Plugin nodes: ops that TensorFlow does not have, and that another runtime will supply."""

from collections.abc import Iterable
from typing import Any

from edgemeter.formats.tensorflow.ends import data_inputs, producer
from edgemeter.formats.tensorflow.shapes import stated_dims
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.edges import op_def, plain, port_of, tensorflow


def is_plugin(graph_def: Any, node: Any) -> bool:
    return op_def(node.op) is None and all(each.signature.name != node.op for each in graph_def.library.function)


def plugin_port(edge: str) -> str:
    """The placeholder that stands in for a plugin's result."""
    return f"{producer(edge)}/result_{port_of(edge)}"


def stand_in_for_plugins(graph_def: Any, outputs: Iterable[str] = ()) -> list[Any]:
    """Takes the plugins out, puts a placeholder for each of their results that is used, and returns them."""
    plugins = {node.name: edges.copied(node) for node in graph_def.node if is_plugin(graph_def, node)}
    if not plugins:
        return []
    used = {plain(edge) for edge in (*outputs, *(e for node in graph_def.node for e in data_inputs(node)))}
    used.update(
        f"{name}:{port}" for name, node in plugins.items() for port in range(len(edges.output_types(node) or [1]))
    )
    edges.delete_nodes(graph_def, plugins)
    for node in (*graph_def.node, *plugins.values()):
        kept = (edge for edge in node.input if edge[0] != "^" or edge[1:] not in plugins)
        node.input[:] = [plugin_port(edge) if producer(edge) in plugins else edge for edge in kept]
    for edge in sorted({plain(edge) for edge in used if producer(edge) in plugins}):
        plugin, port = plugins[producer(edge)], port_of(edge)
        types = (edges.output_types(plugin) or [])[port:] or [tensorflow().float32.as_datatype_enum]
        shapes = plugin.attr["_output_shapes"].list.shape[port:] if "_output_shapes" in plugin.attr else ()
        dims = stated_dims(shapes[0]) if shapes else None
        edges.become_placeholder(
            graph_def.node.add(name=plugin_port(edge)), types[0], dims and [s if s >= 0 else None for s in dims]
        )
    return list(plugins.values())
