"""A Graph with other sizes."""

from collections.abc import Mapping
from dataclasses import replace as with_fields
from typing import Any

import numpy as np
from msgspec.structs import replace

from edgemeter.editing.axes import Axes
from edgemeter.editing.rewiring import pruned
from edgemeter.graph.model import Graph, Shape, Tensor
from edgemeter.graph.ops import Op


def obstacle_to_editing(graph: Graph) -> str | None:
    if any(node.bodies for node in graph.nodes):
        return "it has branches or loops"
    if any(node.op is Op.VARIABLE for node in graph.nodes):
        return "it keeps state in variables"
    if len(graph.signatures) > 1:
        return "it has several signatures"
    is_open = any(tensor.shape is None for node in graph.nodes for tensor in (*node.inputs, *node.outputs))
    return "some of its shapes depend on the data" if is_open or graph.sized_by else None


def editable(graph: Graph) -> Graph:
    """Sizes that the model computes become constants, and each use of a constant becomes a tensor of its own."""
    nodes, folded = [], set[Tensor]()
    for node in graph.nodes:
        if node.outputs and all(tensor.value is not None and tensor not in graph.outputs for tensor in node.outputs):
            folded.update(node.outputs)
        else:
            inputs = (
                replace(tensor, constant=True, overridable=False) if tensor.constant or tensor in folded else tensor
                for tensor in node.inputs
            )
            nodes.append(replace(node, inputs=tuple(inputs)))
    return pruned(with_fields(graph, nodes=nodes, bind=None, hides_shapes=False))


def cut(array: Any, shape: Shape) -> Any:
    """The first elements along each axis. Where there are too few, they repeat."""
    for axis, size in enumerate(shape):
        array = array if array.shape[axis] == size else np.take(array, np.arange(size), axis, mode="wrap")
    return array


def resized(graph: Graph, axes: Axes, sizes: Mapping[int, int]) -> Graph:
    """`sizes` has the dimensions that change."""
    twins: dict[Tensor, Tensor] = {}
    constants: dict[Any, Tensor] = {}  # those that were one are one again, if their shapes still agree

    def size(number: int) -> int:
        return sizes.get(axes.find(number), axes.sizes[number])

    for tensor, numbers in axes.numbers.items():
        twin = tensor
        if not sizes.keys().isdisjoint(numbers):
            shape = tuple(map(sizes.get, numbers, tensor.dims))
            twin = replace(tensor, shape=shape, value=None if tensor.value is None else cut(tensor.value, shape))
        twins[tensor] = constants.setdefault((twin.name, twin.slot, twin.shape), twin) if tensor.constant else twin
    nodes = []
    for node in graph.nodes:
        inputs, outputs = (tuple(map(twins.get, side, side)) for side in (node.inputs, node.outputs))
        attrs = replace(node.attrs, **axes.attrs[node](size)) if node in axes.attrs else node.attrs
        nodes.append(replace(node, inputs=inputs, outputs=outputs, attrs=attrs))
    ends = ([twins[each] for each in side] for side in (graph.inputs, graph.outputs))
    return with_fields(graph, nodes=nodes, inputs=next(ends), outputs=next(ends))


def slice_start(start: int, old_size: int, size: int, span: int) -> int:
    """Where a slice of `span` elements starts in an axis that has changed its size."""
    start = min(start, old_size) if start >= 0 else max(start + old_size, 0)
    return max(min(-(-start * size // old_size), size - span), 0)
