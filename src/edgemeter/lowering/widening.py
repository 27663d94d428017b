"""A float16 model as a runtime runs it on a processor with no float16 kernels: in float32."""

import dataclasses
from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from edgemeter.graph.model import Graph, Tensor


def widened(model: Graph) -> Graph:
    """Its casts then change nothing. A model with no float16 result is returned as it is."""
    if not any(tensor.dtype == "float16" for node in model.walk() for tensor in node.outputs):
        return model

    @cache
    def wide(tensor: Tensor) -> Tensor:
        return replace(tensor, dtype="float32") if tensor.dtype == "float16" else tensor

    def each(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(map(wide, tensors))

    def copy(graph: Graph) -> Graph:
        nodes = [
            replace(node, inputs=each(node.inputs), outputs=each(node.outputs), bodies=tuple(map(copy, node.bodies)))
            for node in graph.nodes
        ]
        return dataclasses.replace(graph, nodes=nodes, inputs=[*each(graph.inputs)], outputs=[*each(graph.outputs)])

    return copy(model)
