"""Whole ONNX models, weights included."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from edgemeter.formats.format import MAX_PROTOBUF_BYTES
from edgemeter.graph.order import running_order
from edgemeter.records.errors import EdgemeterError, brief

LARGE = 1024  # elements of a weight that is worth not copying


def load_onnx(subject: str, path: str) -> Any:
    """External data is read in, and weights that are listed as inputs too become plain constants."""
    import onnx

    try:
        model = onnx.load_model(os.path.abspath(path), format="protobuf")
    except Exception as error:  # protobuf's, and the checker's for a path outside the folder
        raise EdgemeterError(subject, f"its weights cannot be read ({brief(error, 160)})", "Copy it again") from error
    stored = {tensor.name for tensor in model.graph.initializer}
    fed = [each for each in model.graph.input if each.name not in stored]
    if len(fed) < len(model.graph.input):
        model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input
        replace_all(model.graph.input, fed)
    return model


def serialized(subject: str, model: Any) -> bytes:
    """One file, with its nodes in running order, as the checker demands."""
    from google.protobuf.message import EncodeError

    sort_nodes(model.graph)
    try:
        if len(data := model.SerializeToString()) <= MAX_PROTOBUF_BYTES:
            return bytes(data)
    except (EncodeError, ValueError):
        pass
    raise EdgemeterError(subject, "the result is past the limit of 2 GB for one ONNX file", "Split the model")


def sort_nodes(main: Any) -> None:
    for graph in graphs_in(main):
        _sort(graph)


def _sort(graph: Any) -> None:
    nodes = {str(index): node for index, node in enumerate(graph.node)}
    producers = {name: key for key, node in nodes.items() for name in node.output if name}
    order = running_order(nodes, lambda key: [producers[name] for name in _reads(nodes[key]) if name in producers])
    if order != list(nodes):
        replace_all(graph.node, (nodes[key] for key in order))


def _reads(node: Any) -> list[str]:
    inner = [each for attribute in node.attribute if attribute.HasField("g") for each in attribute.g.node]
    return [*node.input, *(name for each in inner for name in _reads(each))]


def graphs_in(graph: Any) -> Iterator[Any]:
    """A graph, and the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: Any) -> Iterator[Any]:
    return (node for each in graphs_in(graph) for node in each.node)


def inferred_graph(model: Any, *, data_prop: bool = False) -> Any:
    """The main graph with its tensors' shapes. Large weights, which would only be copied, are left out."""
    from onnx import helper, shape_inference

    graph = model.graph
    declared = {each.name for each in graph.input}
    small = [each for each in graph.initializer if math.prod(each.dims) < LARGE]
    large = (each for each in graph.initializer if math.prod(each.dims) >= LARGE and each.name not in declared)
    inputs = [*graph.input, *(helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in large)]
    outline = helper.make_graph(graph.node, graph.name, inputs, graph.output, small, value_info=graph.value_info)
    light = helper.make_model(outline, ir_version=model.ir_version, opset_imports=model.opset_import)
    return shape_inference.infer_shapes(light, data_prop=data_prop).graph


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Set a repeated field. The messages may be its own."""
    kept = list(map(copied, messages))
    del field[:]
    field.extend(kept)
