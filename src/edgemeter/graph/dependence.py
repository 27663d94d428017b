"""Shapes that follow the values of a model's inputs, and not just their sizes."""

from typing import NamedTuple

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import HEAVY_FAMILIES, Op, ops_named
from edgemeter.graph.wiring import producers_in

# Their result's shape is in their operands: all of them, or those after the data.
_SIZED_BY_ALL = ops_named("range fill")
_SIZED_BY_LATER = ops_named("reshape broadcast tile pad resize top_k split slice")
_KEEPS_VALUE = ops_named("reshape identity cast")
# As ONNX and TFLite name the ops that keep only some of their input's elements.
_FILTERS = frozenset(("NonZero", "Compress", "Unique", "NonMaxSuppression", "WHERE", "UNIQUE"))


class Sizing(NamedTuple):
    inputs: tuple[str, ...]  # whose values decide a shape
    decides_work: bool  # False: they only pick among results that are computed anyway, as a detector's last ops do


def sizing_of(graph: Graph) -> Sizing:
    origins = {tensor: frozenset([tensor.name]) for tensor in graph.inputs}  # the inputs that each value comes from
    producers = producers_in(graph)
    names: set[str] = set()
    filtered: set[Tensor] = set()  # computed from what a filter kept
    decides_work = False
    for node in graph.nodes:
        own = frozenset[str]().union(*(origins.get(tensor, ()) for tensor in _size_operands(node, producers)))
        names |= own
        if (own and node.source_op in _FILTERS) or not filtered.isdisjoint(node.inputs):
            filtered.update(node.outputs)
            decides_work |= node.op.family in HEAVY_FAMILIES
        else:
            decides_work |= bool(own)
        if node.op is not Op.SHAPE:
            sources = frozenset[str]().union(*(origins.get(tensor, ()) for tensor in _value_operands(node)))
            origins.update(dict.fromkeys(node.outputs, sources))
    return Sizing(tuple(tensor.name for tensor in graph.inputs if tensor.name in names), decides_work)


def _value_operands(node: Node) -> tuple[Tensor, ...]:
    """A result that is known as the model is read comes from no input's values."""
    return () if node.outputs and node.outputs[0].value is not None else node.inputs


def _size_operands(node: Node, producers: dict[Tensor, Node]) -> tuple[Tensor, ...]:
    if node.op in _SIZED_BY_ALL or node.source_op in _FILTERS:
        return node.inputs
    if node.op is Op.SLICE and len(node.inputs) > 2 and _is_window(node.inputs[1], node.inputs[2], producers):
        return ()
    return node.inputs[1:] if node.op in _SIZED_BY_LATER else ()


def _is_window(start: Tensor, end: Tensor, producers: dict[Tensor, Node]) -> bool:
    """Whether a slice ends a fixed count after its start, wherever that is."""

    def origin(tensor: Tensor) -> Tensor:
        while (node := producers.get(tensor)) and node.op in _KEEPS_VALUE:
            tensor = node.inputs[0]
        return tensor

    total = producers.get(origin(end))
    if total is None or total.op is not Op.ADD:
        return False
    return [origin(term) for term in total.inputs if term.value is None] == [origin(start)]


def sizing_warning(names: tuple[str, ...]) -> str:
    return f"some of its sizes depend on the values of the input {', '.join(names)}, which were generated"
